#include "tests/comm/doubles/thread_streams.h"

#include <atomic>
#include <random>

#include "comm/collectives/reduce.h"

namespace meshwright {
namespace {

struct ThreadEvent final : Event {
  bool has_passed() const override { return passed; }

  std::atomic<bool> passed = false;
};

void wait_for(const Mark& mark) { static_cast<const ThreadEvent&>(*mark).passed.wait(false); }

}  // namespace

void dawdle() {
  static std::atomic<unsigned> threads;
  thread_local std::mt19937 random(threads.fetch_add(1, std::memory_order_relaxed));
  if (random() % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds(1 << random() % 11));
}

ThreadStream::ThreadStream(bool queued) {
  if (queued) thread_.emplace();
}

ThreadStream::~ThreadStream() { finish(); }

void ThreadStream::add(std::function<void()> work) {
  auto delayed = [work = std::move(work)] {
    dawdle();
    work();
  };
  thread_ ? thread_->post(std::move(delayed)) : delayed();
}

void ThreadStream::finish() { wait_for(mark()); }

Mark ThreadStream::mark() {
  const auto event = std::make_shared<ThreadEvent>();
  add([event] {
    event->passed = true;
    event->passed.notify_all();
  });
  return event;
}

void ThreadStream::await(const Mark& mark) {
  add([mark] { wait_for(mark); });
}

void ThreadStream::pack(const Slice& slice, const std::byte* piece, std::byte* packed) {
  add([=] { slice.pack(piece, packed); });
}

void ThreadStream::unpack(const Slice& slice, const std::byte* packed, std::byte* piece) {
  add([=] { slice.unpack(packed, piece); });
}

void ThreadStream::reduce(std::span<const std::byte* const> terms, std::span<std::byte> result, DType dtype,
                          Reduction reduction) {
  add([=, kept = std::vector(terms.begin(), terms.end())] { meshwright::reduce(kept, result, dtype, reduction); });
}

void ThreadStream::fill_neutral(std::span<std::byte> result, DType dtype, Reduction reduction) {
  add([=] { meshwright::fill_neutral(result, dtype, reduction); });
}

}  // namespace meshwright
