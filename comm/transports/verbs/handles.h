#pragma once

#include <infiniband/verbs.h>

#include <cstring>
#include <memory>

#include "base/error.h"

namespace meshwright::verbs {

struct Releaser {
  void operator()(ibv_device** list) const { ibv_free_device_list(list); }
  void operator()(ibv_context* context) const { ibv_close_device(context); }
  void operator()(ibv_pd* domain) const { ibv_dealloc_pd(domain); }
  void operator()(ibv_cq* queue) const { ibv_destroy_cq(queue); }
  void operator()(ibv_qp* pair) const { ibv_destroy_qp(pair); }
  void operator()(ibv_mr* region) const { ibv_dereg_mr(region); }
};

// Verbs refuses to release an object while another refers to it, so the order of members matters.
template <class Object>
using Handle = std::unique_ptr<Object, Releaser>;

// For the verbs that return 0 or a value of errno.
inline void check_verb(int code, const char* what) {
  if (code != 0) fail("RDMA could not ", what, ": ", std::strerror(code));
}

}  // namespace meshwright::verbs
