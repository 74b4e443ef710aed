#include "comm/transports/nccl/nccl_library.h"

#include <dlfcn.h>

#include "base/error.h"

namespace meshwright {

NcclLibrary::NcclLibrary() {
  auto find = []<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(RTLD_DEFAULT, name));
    require(function != nullptr, "it lacks NCCL: this node's PyTorch has loaded no library with ", name,
            ". Install a CUDA build of PyTorch that comes with libnccl.so.2.");
  };
  decltype(&ncclGetVersion) get_version = nullptr;
  find(get_version, "ncclGetVersion");
  get_version(&version);
  require(version >= NCCL_VERSION(2, 18, 0), "it lacks NCCL 2.18 or newer: its PyTorch has loaded version ", version);
  find(error_string, "ncclGetErrorString");
  find(last_error, "ncclGetLastError");
  find(unique_id, "ncclGetUniqueId");
  find(init, "ncclCommInitRankConfig");
  find(async_error, "ncclCommGetAsyncError");
  find(abort, "ncclCommAbort");
  find(group_start, "ncclGroupStart");
  find(group_end, "ncclGroupEnd");
  find(send, "ncclSend");
  find(receive, "ncclRecv");
  find(all_reduce, "ncclAllReduce");
  find(all_gather, "ncclAllGather");
  find(reduce_scatter, "ncclReduceScatter");
}

}  // namespace meshwright
