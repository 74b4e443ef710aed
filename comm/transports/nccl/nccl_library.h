#pragma once

#include <nccl.h>

namespace meshwright {

// The calls of the NCCL that this process has loaded already, which in a worker is PyTorch's. A second copy of another
// version would bind to half of that one's symbols.
struct NcclLibrary {
  // Throws if there is none, or one that is too old.
  NcclLibrary();

  int version = 0;
  decltype(&ncclGetErrorString) error_string;
  decltype(&ncclGetLastError) last_error;
  decltype(&ncclGetUniqueId) unique_id;
  decltype(&ncclCommInitRankConfig) init;
  decltype(&ncclCommGetAsyncError) async_error;
  decltype(&ncclCommAbort) abort;
  decltype(&ncclGroupStart) group_start;
  decltype(&ncclGroupEnd) group_end;
  decltype(&ncclSend) send;
  decltype(&ncclRecv) receive;
  decltype(&ncclAllReduce) all_reduce;
  decltype(&ncclAllGather) all_gather;
  decltype(&ncclReduceScatter) reduce_scatter;
};

}  // namespace meshwright
