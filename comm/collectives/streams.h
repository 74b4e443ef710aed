#pragma once

#include <memory>

#include "comm/collectives/mover.h"

namespace meshwright {

// A point in a stream's work. Any thread may ask about it.
class Event {
 public:
  virtual ~Event() = default;

  // Throws if the device has failed.
  virtual bool has_passed() const = 0;
};
using Mark = std::shared_ptr<const Event>;

// A device's queue. Each call only adds to its work, which runs in order, and beside that of other streams.
class Stream : public Mover {
 public:
  // What NCCL knows it by.
  virtual void* handle() const = 0;
  // Passes when all that has been added so far has finished.
  virtual Mark mark() = 0;
  // What is added from now on begins only once the mark has passed.
  virtual void await(const Mark& mark) = 0;
};

// One device's streams.
class Streams {
 public:
  virtual ~Streams() = default;

  // The one on which kernels run.
  virtual Stream& compute() = 0;
  virtual std::unique_ptr<Stream> open() = 0;
};

}  // namespace meshwright
