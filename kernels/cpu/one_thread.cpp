#include "kernels/cpu/one_thread.h"

#include <dlfcn.h>
#include <omp.h>

namespace meshwright {
namespace {

// MKL, where PyTorch has it, keeps a count of its own. at::set_num_threads sets both, but also rebuilds a thread pool.
int exchange_blas_threads(int threads) {
  static const auto exchange = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "MKL_Set_Num_Threads_Local"));
  return exchange == nullptr ? 0 : exchange(threads);
}

}  // namespace

OneThread::OneThread() : threads_(omp_get_max_threads()), blas_threads_(exchange_blas_threads(1)) {
  omp_set_num_threads(1);
}

OneThread::~OneThread() {
  omp_set_num_threads(threads_);
  exchange_blas_threads(blas_threads_);
}

}  // namespace meshwright
