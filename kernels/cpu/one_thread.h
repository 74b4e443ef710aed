#pragma once

namespace meshwright {

// While it lives, this thread's parallel loops stay on this thread.
class OneThread {
 public:
  OneThread();
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;
  ~OneThread();

 private:
  int threads_;
  int blas_threads_;
};

}  // namespace meshwright
