// NCCL between the host GPUs of several processes, over local sockets.
//
// - Nothing is buffered: a group holds up its hardware queue until each of its peers is running the matching one.
// - A communicator's groups run in the order of their issue, whatever their streams.
// - The first message to or from a peer holds up the caller too, and takes memory for each channel.
// - A group whose peer has gone waits until its communicator is aborted.
//
// Each communicator, and each peer that it connects to, is a line in the file that NCCL_DEBUG_FILE names.
#include <nccl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <map>
#include <random>
#include <set>
#include <thread>

#include <unistd.h>
#include "base/descriptor.h"
#include "base/error.h"
#include "comm/collectives/reduce.h"
#include "tests/gpu/host/memory.h"
#include "tests/gpu/host/queues.h"

using namespace meshwright;
using namespace meshwright::host_gpu;

// NOLINTNEXTLINE(readability-identifier-naming)
struct ncclComm {
  int place = 0;
  int channels = 0;
  std::vector<std::array<Descriptor, 2>> wires;  // By peer: the one to it, and the one from it.
  std::set<std::pair<int, int>> connected;       // Peers and directions.
  Ticket last;
  std::atomic<ncclResult_t> error = ncclSuccess;
  std::atomic<bool> aborted = false;
};

namespace {

constexpr int kChannels = 32;
constexpr int64_t kChannelBytes = int64_t{12} << 20;

enum Direction : int { kOut, kIn };

// What a receiver asks for.
struct Request {
  size_t kind;
  size_t bytes;

  bool operator==(const Request&) const = default;
};

struct Parcel {
  Request request;
  std::byte* start;
};

struct Group {
  ncclComm* comm = nullptr;
  cudaStream_t stream = nullptr;
  std::map<std::pair<int, int>, std::vector<Parcel>> parcels;  // By peer and direction.
  std::vector<std::function<void()>> endings;
  bool connects = false;
};

int group_depth = 0;
Group open_group;
std::atomic<bool> any_failed = false;

void log_line(const std::string& line) {
  if (const char* file = std::getenv("NCCL_DEBUG_FILE")) std::ofstream(file, std::ios::app) << line + '\n';
}

// A file, as the ranks may be in different network namespaces.
sockaddr_un address_of(const ncclUniqueId& id, int place) {
  sockaddr_un address{AF_UNIX};
  concat("/tmp/", id.internal, '-', place).copy(address.sun_path, sizeof address.sun_path - 1);
  return address;
}

template <class Value>
std::span<std::byte> bytes_of(Value& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

void carry(const Descriptor& wire, Direction direction, const std::vector<Parcel>& parcels) {
  const Access access;
  for (auto [request, start] : parcels) {
    Request theirs{};
    if (direction == kIn) wire.write_all(bytes_of(request));
    require(wire.read_all(direction == kIn ? std::span(start, request.bytes) : bytes_of(theirs)), "a peer has gone");
    if (direction == kIn) continue;
    if (theirs != request) throw std::invalid_argument("matching calls differ");
    wire.write_all({start, request.bytes});
  }
}

void run(const Group& group) {
  std::vector<std::future<void>> carrying;
  for (const auto& [end, parcels] : group.parcels) {
    carrying.push_back(std::async(std::launch::async, [&comm = *group.comm, end = end, &parcels = parcels] {
      try {
        carry(comm.wires[end.first].at(end.second), static_cast<Direction>(end.second), parcels);
      } catch (const std::exception& error) {
        comm.error = dynamic_cast<const std::invalid_argument*>(&error) == nullptr ? ncclRemoteError : ncclInvalidUsage;
        any_failed = true;
      }
    }));
  }
  carrying.clear();
  if (group.comm->error != ncclSuccess) return group.comm->aborted.wait(false);
  for (const auto& ending : group.endings) ending();
}

Group& group_for(ncclComm* comm, cudaStream_t stream) {
  require(group_depth > 0 && (open_group.comm == nullptr || open_group.comm == comm), "a group needs one communicator");
  open_group.comm = comm;
  open_group.stream = stream;
  return open_group;
}

ncclResult_t add_message(ncclComm* comm, cudaStream_t stream, int peer, Direction direction, const void* start,
                         size_t bytes) {
  Group& group = group_for(comm, stream);
  if (space_of(start) != Space::kDevice || peer == comm->place) return ncclInvalidArgument;
  group.parcels[{peer, direction}].push_back({{0, bytes}, static_cast<std::byte*>(const_cast<void*>(start))});
  if (!comm->connected.emplace(peer, direction).second) return ncclSuccess;
  group.connects = true;
  log_line(concat("peer ", comm->channels));
  return charge(comm->channels * kChannelBytes / 2) ? ncclSuccess : ncclUnhandledCudaError;
}

DType dtype_for(ncclDataType_t type) {
  static const std::map<ncclDataType_t, DType> types = {{ncclUint8, DType::kUInt8},
                                                        {ncclFloat16, DType::kFloat16},
                                                        {ncclBfloat16, DType::kBFloat16},
                                                        {ncclFloat32, DType::kFloat32},
                                                        {ncclFloat64, DType::kFloat64}};
  return types.at(type);
}

enum Kind : size_t { kAllGather = 1, kAllReduce, kReduceScatter };

// Each rank gets a part from each, and then puts them side by side or adds them up.
ncclResult_t add_collective(Kind kind, const void* source, void* result, size_t count, ncclDataType_t type,
                            ncclComm* comm, cudaStream_t stream) {
  Group& group = group_for(comm, stream);
  const size_t bytes = count * item_size(dtype_for(type));
  const auto ranks = static_cast<int>(comm->wires.size());
  const bool aligned = (reinterpret_cast<size_t>(source) | reinterpret_cast<size_t>(result)) % (bytes / count) == 0;
  if (space_of(source) != Space::kDevice || space_of(result) != Space::kDevice || !aligned) return ncclInvalidArgument;
  auto part_for = [=](int place) {
    return static_cast<std::byte*>(const_cast<void*>(source)) + (kind == kReduceScatter ? place * bytes : 0);
  };
  const auto parts = std::make_shared<std::vector<std::byte>>(ranks * bytes);
  std::vector<const std::byte*> terms;
  for (int peer = 0; peer < ranks; ++peer) {
    terms.push_back(&(*parts)[peer * bytes]);
    if (peer == comm->place) continue;
    const Request request{kind << 8 | type, bytes};
    group.parcels[{peer, kOut}].push_back({request, part_for(peer)});
    group.parcels[{peer, kIn}].push_back({request, &(*parts)[peer * bytes]});
  }
  group.endings.emplace_back([=] {
    std::memcpy(&(*parts)[comm->place * bytes], part_for(comm->place), bytes);
    if (kind == kAllGather) return void(std::memcpy(result, parts->data(), parts->size()));
    reduce(terms, {static_cast<std::byte*>(result), bytes}, dtype_for(type), Reduction::kSum);
  });
  return ncclSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  concat("host-gpu-", random(), '-', random()).copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int ranks, ncclUniqueId id, int place, ncclConfig_t* config) try {
  ncclComm& comm = *(*made = new ncclComm{place, config->maxCTAs > 0 ? config->maxCTAs : kChannels});
  comm.wires.resize(ranks);
  log_line(concat("communicator ", ranks, ' ', comm.channels));
  if (!charge(comm.channels * kChannelBytes)) return ncclUnhandledCudaError;
  auto open_socket = [] { return Descriptor(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)); };
  const Descriptor listener = open_socket();
  const sockaddr_un own = address_of(id, place);
  require(bind(listener.get(), reinterpret_cast<const sockaddr*>(&own), sizeof own) == 0 &&
              listen(listener.get(), ranks) == 0,
          "it cannot listen");
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer == place) continue;
    const Descriptor& wire = comm.wires[peer][kOut] = open_socket();
    const sockaddr_un theirs = address_of(id, peer);
    while (connect(wire.get(), reinterpret_cast<const sockaddr*>(&theirs), sizeof theirs) != 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    wire.write_all(bytes_of(place));
  }
  for (int count = 1; count < ranks; ++count) {
    Descriptor wire(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    int peer = 0;
    require(wire.read_all(bytes_of(peer)), "a peer has gone");
    comm.wires.at(peer)[kIn] = std::move(wire);
  }
  unlink(own.sun_path);
  return ncclSuccess;
} catch (const Error&) {
  return ncclSystemError;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  for (const auto& pair : comm->wires) {
    for (const Descriptor& wire : pair) shutdown(wire.get(), SHUT_RDWR);
  }
  comm->aborted = true;
  comm->aborted.notify_all();
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group_depth > 0 || open_group.comm == nullptr) return ncclSuccess;
  const Group group = std::exchange(open_group, {});
  const Ticket end = group.comm->last = enqueue(group.stream, [group, earlier = group.comm->last] {
    if (earlier.valid()) earlier.wait();
    run(group);
  });
  // The caller must get the chance to abort.
  for (bool waits = group.connects || launches_block(); waits && !any_failed;)
    waits = end.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready;
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t on) {
  return add_message(comm, on, peer, kOut, from, count * item_size(dtype_for(type)));
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t on) {
  return add_message(comm, on, peer, kIn, to, count * item_size(dtype_for(type)));
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t on) {
  return add_collective(kAllGather, from, to, count, type, comm, on);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t comm, cudaStream_t on) {
  return reduction == ncclSum ? add_collective(kAllReduce, from, to, count, type, comm, on) : ncclInvalidArgument;
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                               ncclComm_t comm, cudaStream_t on) {
  return reduction == ncclSum ? add_collective(kReduceScatter, from, to, count, type, comm, on) : ncclInvalidArgument;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
