#pragma once

#include <memory>

#include "planner/choosing/stopwatch.h"
#include "planner/graph/accumulation.h"
#include "planner/stages/stages.h"

namespace meshwright {

// A step in one of its forms: whole, with its batch laid out in time, or with only its widest stretch so.
struct Form {
  Form(Step step, const Hardware& hardware, const Pins& pins);

  StepAnalysis analysis;
  ForwardOrder forward_order;
};

// The candidates that one step allows, within the pins.
class Space {
 public:
  // With `settled`, the weights stay on that mesh, and only the micro-batches are open.
  Space(Step step, const Hardware& hardware, const Pins& pins, std::optional<Candidate> settled);

  const Form& whole() const { return whole_; }
  const Form& form(const Candidate& candidate);
  bool has_work() const { return work_seconds_ > 0; }
  bool has_backward() const { return has_backward_; }
  // Of the matmuls and their like, on one device.
  double work_seconds() const { return work_seconds_; }

  // Each with one micro-batch.
  std::vector<Candidate> meshes();
  // The whole step on one of several devices, unless a pin or the weights' place rules that out.
  std::optional<Candidate> one_device() const;
  // The variants of a mesh, by micro-batches. With `saving_memory`, also those that serve only that.
  std::vector<Candidate> variants(const Candidate& mesh, bool saving_memory);
  // Those whose widest stretch runs in chunks, from the fewest that could fit in `room` bytes on.
  std::vector<Candidate> chunked_variants(const Candidate& mesh, int64_t room);
  int most_micro_batches(const Candidate& mesh);
  // Whether the weights are yet to be placed, and are enough for each stage in so many laps.
  bool can_interleave(const Candidate& candidate, int laps) const;
  Candidate draw(std::mt19937_64& random);
  Stages stages(const Candidate& candidate);

  // The pins that `chosen` does not honour, and why.
  std::vector<std::string> relaxations(const Candidate& chosen);

 private:
  // Null if the step cannot be laid out in time.
  const Form* chained();
  struct Chunked {
    std::unique_ptr<Form> form;  // Null if there is no such stretch.
    int64_t rows = 0;
    int64_t bytes = 0;
  };
  const Chunked& chunked();
  std::optional<int> wanted_stages() const;
  std::vector<int> stage_counts() const;
  std::optional<size_t> pinned_axes() const;

  const Hardware& hardware_;
  const Pins& pins_;
  std::optional<Candidate> settled_;
  Form whole_;
  double work_seconds_ = 0;
  bool has_backward_ = false;
  std::optional<std::unique_ptr<Form>> chained_;
  std::string obstacle_;
  std::optional<Chunked> chunked_;
};

}  // namespace meshwright
