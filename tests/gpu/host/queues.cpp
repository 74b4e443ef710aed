#include "tests/gpu/host/queues.h"

#include <list>
#include <map>
#include <random>

#include "base/task_thread.h"
#include "tests/gpu/host/memory.h"

namespace meshwright::host_gpu {
namespace {

struct StreamState {
  TaskThread* queue = nullptr;
  Ticket last;
};

struct Scheduler {
  std::mutex mutex;
  std::list<char> handles;
  std::map<cudaStream_t, StreamState> streams;  // Those that have been used.
  std::map<size_t, TaskThread> queues;
}& scheduler = *new Scheduler();

size_t number_in(const char* variable, size_t otherwise) {
  const char* text = std::getenv(variable);
  return text == nullptr ? otherwise : std::stoul(text);
}

void linger() {
  thread_local std::minstd_rand random(std::random_device{}());
  if (random() % 32 == 0) std::this_thread::sleep_for(std::chrono::microseconds(1 << random() % 11));
}

}  // namespace

cudaStream_t open_stream() {
  const std::lock_guard lock(scheduler.mutex);
  return reinterpret_cast<cudaStream_t>(&scheduler.handles.emplace_back());
}

Ticket enqueue(cudaStream_t stream, std::function<void()> work) {
  static const size_t connections = number_in("CUDA_DEVICE_MAX_CONNECTIONS", 8);
  const auto done = std::make_shared<std::promise<void>>();
  const std::lock_guard lock(scheduler.mutex);
  StreamState& state = scheduler.streams[stream];
  if (state.queue == nullptr) state.queue = &scheduler.queues[scheduler.streams.size() % connections];
  state.last = done->get_future();
  state.queue->post([done, work = std::move(work)] {
    linger();
    const Access access;
    work();
    done->set_value();
  });
  return state.last;
}

void spin_until(const Ticket& ticket) {
  while (ticket.wait_for(std::chrono::milliseconds(10)) == std::future_status::timeout) continue;
}

void finish(cudaStream_t stream) {
  std::unique_lock lock(scheduler.mutex);
  const auto state = scheduler.streams.find(stream);
  if (state == scheduler.streams.end()) return;
  const Ticket last = state->second.last;
  lock.unlock();
  spin_until(last);
}

void finish_all() {
  std::unique_lock lock(scheduler.mutex);
  const std::map<cudaStream_t, StreamState> streams = scheduler.streams;
  lock.unlock();
  for (const auto& entry : streams) spin_until(entry.second.last);
}

bool launches_block() {
  static const bool blocks = number_in("CUDA_LAUNCH_BLOCKING", 0) == 1;
  return blocks;
}

}  // namespace meshwright::host_gpu
