#pragma once

#include <map>
#include <set>

#include "comm/collectives/queues.h"
#include "ir/sizing.h"
#include "worker/constant_cache.h"
#include "worker/copies.h"
#include "worker/offload/foresight.h"
#include "worker/offload/offloader.h"
#include "worker/op_error.h"
#include "worker/routing/router.h"
#include "worker/slot.h"

namespace meshwright {

// Follows a run, on the thread that makes it.
class RunObserver {
 public:
  virtual ~RunObserver() = default;

  // Null for the wait for all transfers, which ends a run.
  virtual void begin(const Instruction* instruction, int position, int micro_batch) = 0;
  // For the Boxing that has just begun. It may be empty.
  virtual std::function<void()> on_transfer_end() = 0;
  // The input that lies there is about to be overwritten or freed.
  virtual void claim(const void* input) = 0;
};

// Runs one rank's part of a plan, on its queues.
class Executor {
 public:
  // An input that the plan appends to. It must lie as if it had this length along that dimension.
  struct Growth {
    int64_t dim = 0;
    int64_t capacity = 0;
  };

  // With a sizing, the plan has this rank's stage alone, and is written for the upper bound of its sizes.
  Executor(Plan plan, int rank, const Target& target, Queues& queues, Sizing sizing = {},
           Offloader* offloader = nullptr);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  const Plan& plan() const { return plan_; }
  const Stage& stage() const { return stage_; }
  bool holds(BufferId buffer) const { return plan_.buffers[buffer].mesh.contains(rank_); }
  // By buffer.
  const std::map<BufferId, Growth>& growing_inputs() const { return growing_; }
  // For an output that such an input becomes.
  std::optional<int64_t> grown_along(BufferId output) const;
  // Of those that it reads through caches.
  int64_t table_bytes() const { return table_bytes_; }
  int64_t least_cache_bytes() const { return least_cache_bytes_; }
  // Of the last run.
  int64_t flops() const;
  int64_t sent_bytes() const;

  // For the runs that follow. Only the instructions that depend on the sizes are prepared again.
  void resize(const Ints& sizes);
  // All ranks do so together, before the plan's first run at these sizes.
  void connect();
  // All ranks run it together. On a GPU, the work has only been queued when it returns.
  //
  // An input or output that this rank does not hold is undefined, and the others are row-major, but for those that
  // grow. An output that the plan puts in the arena only points into it, and any other owns its memory.
  Tensors run(Tensors inputs, Scalars scalars, std::byte* arena = nullptr, RunObserver* observer = nullptr);
  // For an output that is one number, such as a loss: where the last run had made it. It may be null.
  Mark take_mark(BufferId output);
  // During a run, for such an output: its tensor once the last micro-batch has made it, or else null.
  const at::Tensor* early_result(BufferId output) const;
  // For its offloaded tables, in its next run. It takes no more scratch memory than a lookup does.
  void prefetch_rows(const Foresight::Inputs& inputs) const;

 private:
  // An instruction in one micro-batch.
  struct Step {
    std::function<void(Scalars)> run;
    std::vector<Slot*> dying;
    std::vector<BufferId> marked;
    std::vector<int> claims;  // The inputs that it is the first to overwrite, if it does.
    int position = 0;
    int micro_batch = 0;
    int64_t flops = 0;
    std::shared_ptr<const Route> route;  // If it communicates.
    std::shared_ptr<Router> router;      // With one, `flops` is for each row that it has taken.
  };
  // The micro-batches share one where they can, so that many micro-batches take little memory.
  struct Work {
    Compute::Share share;
    Seat seat;
    bool copies_differ = false;
    Kernel kernel;  // It is made in the first run, where a failure can be traced to the script's line.
  };

  // Copies between tiers that are under way, with their ends.
  struct Crossing {
    std::vector<Offloader::Copy> copies;
    std::future<void> ended;
  };

  void find_claims();
  void find_resized();
  Work& work_for(const Compute& compute, int position, Seat seat);
  Step prepare(int position, int micro_batch);
  std::function<void(Scalars)> prepare(const Compute& compute, Step& step);
  void route_rows(const Compute& compute, Step& step);
  std::function<void(Scalars)> prepare(const Boxing& boxing, Step& step);
  std::function<void(Scalars)> prepare_offloaded(const Compute& compute, Work& work, const Step& step);
  std::function<void(Scalars)> prepare_crossing(const Boxing& boxing, const Step& step);
  std::function<void(Scalars)> prepare(const Wait& wait, const Step& step);
  std::pair<int, int> key_of(int position, int micro_batch) const;
  Offloader& offloader() const;
  std::optional<Queues::Receipt>& receipt(int position, int micro_batch);
  void await(std::optional<Queues::Receipt>& receipt);
  Slot* slot(BufferId buffer, int micro_batch);
  Slot new_slot(BufferId buffer, int micro_batch);
  const Block* block_of(BufferId buffer) const;
  at::Tensor take_output(BufferId buffer, const Tensors& inputs);

  Plan plan_;
  const Stage& stage_;
  int rank_;
  const Target& target_;
  Queues& queues_;
  Offloader* offloader_;
  int64_t table_bytes_ = 0;
  int64_t least_cache_bytes_ = 0;
  std::byte* arena_ = nullptr;
  RunObserver* observer_ = nullptr;
  std::vector<std::byte*> input_memory_;
  std::map<std::pair<BufferId, int>, Slot> slots_;
  std::map<std::pair<int, int>, std::optional<Queues::Receipt>> running_;  // By instruction and micro-batch.
  std::map<std::pair<int, int>, Crossing> crossing_;                       // Likewise.
  std::map<std::tuple<int, int, Shape>, Work> work_;  // By position, micro-batch if that matters, and loops.
  std::optional<ConstantCache> constants_;            // A GPU would have to count the copies against its memory.
  std::optional<Copies> copies_;
  std::vector<Step> steps_;
  std::map<BufferId, Mark> marks_;
  std::set<BufferId> finished_;  // Of those, in this run.
  std::optional<Foresight> foresight_;
  std::map<BufferId, Growth> growing_;
  std::map<BufferId, int64_t> grown_;

  Sizing sizing_;
  Ints sizes_;
  Numbers numbers_;
  std::vector<bool> resized_buffers_;
  std::vector<bool> resized_instructions_;
};

}  // namespace meshwright
