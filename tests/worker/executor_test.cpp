// Runs random plans with all ranks as threads, under ThreadSanitizer, while every queue dawdles at random.
#include "worker/executor.h"

#include <ATen/Parallel.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>
#include <c10/core/InferenceMode.h>

#include "comm/collectives/polled_queues.h"
#include "comm/transports/nccl/nccl_queues.h"
#include "kernels/cpu/target.h"
#include "tests/comm/doubles/nccl_double.h"
#include "tests/comm/doubles/thread_streams.h"
#include "tests/comm/thread_ranks.h"
#include "tests/planning.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void __tsan_read_range(void* start, size_t size);
extern "C" void __tsan_write_range(void* start, size_t size);
// The sanitizer cannot see libtorch count references. So if its dispatcher drops the last one to an argument, freeing
// the count seems to race with the queue that has just lowered it.
// The sanitizer's library finds this only if it is exported.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:std::vector<c10::IValue*>::_M_erase\n";
}
// NOLINTEND(bugprone-reserved-identifier)

namespace meshwright {

// The build gives this name to the one in slot.cpp.
void unwatched_compute_into(const Kernel& kernel, Tensors& inputs, Scalars scalars, const std::vector<Slot*>& targets);

// The sanitizer cannot see into libtorch, so it is told what each kernel touches.
void compute_into(const Kernel& kernel, Tensors& inputs, Scalars scalars, const std::vector<Slot*>& targets) {
  dawdle();
  for (const at::Tensor& input : inputs) {
    if (input.defined() && input.is_non_overlapping_and_dense()) __tsan_read_range(input.data_ptr(), input.nbytes());
  }
  unwatched_compute_into(kernel, inputs, scalars, targets);
  for (const Slot* target : targets) {
    if (target != nullptr && target->has_place()) __tsan_write_range(target->place().address, target->bytes());
  }
}

namespace {

// Between threads. A message is copied at some poll of its receiver's, straight from the sender's memory.
class ThreadTransport final : public Transport {
 public:
  struct Letter {
    explicit Letter(std::span<const std::byte> bytes) : bytes(bytes) {}

    std::span<const std::byte> bytes;
    std::atomic<bool> taken = false;
  };
  struct Mail {
    std::mutex mutex;
    std::map<std::array<int, 3>, std::deque<std::shared_ptr<Letter>>> boxes;  // By lane, sender and receiver.
  };

  ThreadTransport(Mail& mail, int rank) : mail_(mail), rank_(rank) {}

  int rank() const override { return rank_; }
  std::unique_ptr<Exchange> begin(int lane, const std::vector<Send>& sends,
                                  const std::vector<Receive>& receives) override {
    auto exchange = std::make_unique<Swap>(*this, lane, receives);
    const std::lock_guard lock(mail_.mutex);
    for (const Send& send : sends) {
      exchange->sent.push_back(
          mail_.boxes[{lane, rank_, send.peer}].emplace_back(std::make_shared<Letter>(send.bytes)));
    }
    return exchange;
  }

 private:
  struct Swap final : Exchange {
    Swap(ThreadTransport& own, int in_lane, const std::vector<Receive>& receives)
        : transport(own), lane(in_lane), awaited(receives.begin(), receives.end()) {}

    bool poll() override {
      dawdle();
      for (; !awaited.empty(); awaited.pop_front()) {
        const std::lock_guard lock(transport.mail_.mutex);
        auto& box = transport.mail_.boxes[{lane, awaited.front().peer, transport.rank_}];
        if (box.empty()) return false;
        require(box.front()->bytes.size() == awaited.front().bytes.size(), "two ends disagree on a message's size");
        std::ranges::copy(box.front()->bytes, awaited.front().bytes.begin());
        box.front()->taken = true;
        box.pop_front();
      }
      return std::ranges::all_of(sent, [](const auto& letter) { return letter->taken.load(); });
    }

    ThreadTransport& transport;
    int lane;
    std::deque<Receive> awaited;
    std::vector<std::shared_ptr<Letter>> sent;
  };

  Mail& mail_;
  int rank_;
};

at::Tensor piece_of(const at::Tensor& whole, const Buffer& buffer, int rank) {
  at::Tensor piece = at::empty(buffer.local_shape({rank}), whole.options());
  Slice(whole_region(buffer.type.shape), buffer.piece({rank}), buffer.type.dtype)
      .pack(static_cast<const std::byte*>(whole.const_data_ptr()), static_cast<std::byte*>(piece.data_ptr()));
  return piece;
}

// Twice, as the second run finds the first one's queues and memory. Gives the pieces of the outputs.
Tensors run_twice(const Plan& plan, const Tensors& wholes, int rank, Queues& queues) {
  const c10::InferenceMode no_autograd;
  at::set_num_threads(1);
  const CpuTarget target(false);
  Executor executor(plan, rank, target, queues);
  executor.connect();
  std::vector<std::byte> arena(executor.stage().arena_bytes);
  Tensors outputs;
  for (int run = 0; run < 2; ++run) {
    Tensors inputs;
    for (const Binding& input : plan.inputs) {
      const bool holds = executor.holds(input.buffer);
      inputs.push_back(holds ? piece_of(wholes.at(inputs.size()), plan.buffers[input.buffer], rank) : at::Tensor());
    }
    outputs = executor.run(inputs, {}, arena.data());
    for (at::Tensor& output : outputs) output = output.defined() ? output.clone() : output;
  }
  return outputs;
}

using WithQueues = std::function<Tensors(Queues&)>;

// `open` makes a rank's queues, and calls its second argument with them.
void check_random_plans(const std::function<Tensors(Rendezvous&, const WithQueues&)>& open) {
  int staged = 0;
  int turned = 0;
  for (int64_t seed = 0; seed < 24; ++seed) {
    const Graph graph = seed % 3 == 0 ? training_step(128, 160, 4) : training_step(9, 10, 4);
    Tensors wholes;
    for (const GraphInput& input : graph.inputs) wholes.push_back(at::randn(graph.values[input.value].shape).mul(0.1));
    auto run = [&](const Plan& plan, int ranks) {
      return on_threads(ranks, [&](Rendezvous& rendezvous) {
        return open(rendezvous, [&](Queues& queues) {
          Tensors outputs = run_twice(plan, wholes, rendezvous.rank(), queues);
          rendezvous.share({});
          return outputs;
        });
      });
    };
    const Tensors expected = run(plan_of(graph, unfused({1, 1})).segment.plan, 1)[0];
    const Plan plan = plan_of(graph, unfused({2, 2}), {.random_plan = seed}).segment.plan;
    staged += plan.stages.size() > 1 ? 1 : 0;
    turned += plan.micro_batches > 1 ? 1 : 0;
    const std::vector<Tensors> results = run(plan, 4);
    for (size_t index = 0; index < expected.size(); ++index) {
      const Buffer& buffer = plan.buffers[plan.outputs[index].buffer];
      for (int rank = buffer.mesh.first; buffer.mesh.contains(rank); ++rank) {
        EXPECT_TRUE(at::allclose(results[rank][index], piece_of(expected[index], buffer, rank), 1e-4, 1e-4))
            << "seed " << seed << ", output " << index << ", rank " << rank;
      }
    }
  }
  EXPECT_GE(staged, 3);
  EXPECT_GE(turned, 3);
}

TEST(Executor, RandomPlansGiveOneRanksResultOnPolledQueues) {
  ThreadTransport::Mail mail;
  check_random_plans([&](Rendezvous& rendezvous, const WithQueues& body) {
    ThreadTransport transport(mail, rendezvous.rank());
    PolledQueues queues(transport);
    return body(queues);
  });
}

TEST(Executor, RandomPlansGiveOneRanksResultOnStreamsAndNccl) {
  check_random_plans([](Rendezvous& rendezvous, const WithQueues& body) {
    ThreadStreams streams(/*queued_compute=*/false);
    return body(*open_nccl_queues(streams, rendezvous));
  });
  EXPECT_THAT(take_nccl_violations(), testing::IsEmpty());
}

}  // namespace
}  // namespace meshwright
