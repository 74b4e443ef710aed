#pragma once

#include <memory>

#include "planner/choosing/stopwatch.h"
#include "planner/graph/accumulation.h"
#include "planner/stages/stages.h"

namespace meshwright {

// A step in one of its two forms: whole, or with its batch laid out in time.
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
  const Form& form(const Candidate& candidate) { return candidate.micro_batches > 1 ? *chained() : whole_; }
  bool has_work() const { return work_seconds_ > 0; }
  bool has_backward() const { return has_backward_; }
  // Of the matmuls and their like, on one device.
  double work_seconds() const { return work_seconds_; }

  // Each with one micro-batch.
  std::vector<Candidate> meshes();
  // The variants of a mesh, by micro-batches. With `saving_memory`, also those that serve only that.
  std::vector<Candidate> variants(const Candidate& mesh, bool saving_memory);
  int most_micro_batches(const Candidate& mesh);
  Candidate draw(std::mt19937_64& random);
  Stages stages(const Candidate& candidate);

  // The pins that `chosen` does not honour, and why.
  std::vector<std::string> relaxations(const Candidate& chosen);

 private:
  // Null if the step cannot be laid out in time.
  const Form* chained();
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
};

}  // namespace meshwright
