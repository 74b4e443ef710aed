// Streams without a GPU: each is a thread that dawdles at random.
#pragma once

#include <functional>
#include <future>

#include "base/task_thread.h"
#include "comm/collectives/streams.h"

namespace meshwright {

// Now and then, sleeps for up to a millisecond.
void dawdle();

class ThreadStream final : public Stream {
 public:
  // One that is not `queued` does its work at once, on the caller's thread.
  explicit ThreadStream(bool queued);
  ~ThreadStream() override;

  // Any thread may call it.
  void add(std::function<void()> work);
  void finish();

  void* handle() const override { return const_cast<ThreadStream*>(this); }
  Mark mark() override;
  void await(const Mark& mark) override;
  void pack(const Slice& slice, const std::byte* piece, std::byte* packed) override;
  void unpack(const Slice& slice, const std::byte* packed, std::byte* piece) override;
  void reduce(std::span<const std::byte* const> terms, std::span<std::byte> result, DType dtype,
              Reduction reduction) override;
  void fill_neutral(std::span<std::byte> result, DType dtype, Reduction reduction) override;

 private:
  std::optional<TaskThread> thread_;
};

class ThreadStreams final : public Streams {
 public:
  explicit ThreadStreams(bool queued_compute) : compute_(queued_compute) {}

  ThreadStream& compute() override { return compute_; }
  std::unique_ptr<Stream> open() override { return std::make_unique<ThreadStream>(true); }

 private:
  ThreadStream compute_;
};

}  // namespace meshwright
