#include "tests/comm/doubles/nccl_double.h"

#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <random>
#include <set>

#include "base/error.h"
#include "comm/collectives/reduce.h"
#include "tests/comm/doubles/thread_streams.h"

namespace meshwright {
namespace {

enum class Verb : uint8_t { kSend, kReceive, kAllReduce, kAllGather, kReduceScatter };

struct NcclCall {
  Verb verb;
  const std::byte* source;
  std::byte* result;
  size_t count;
  ncclDataType_t type;
  int peer = -1;
  int64_t number = 0;  // Among the collectives, or the messages one way between two ranks.
  bool done = false;

  DType dtype() const {
    const std::map<ncclDataType_t, DType> types = {{ncclUint8, DType::kUInt8},
                                                   {ncclFloat16, DType::kFloat16},
                                                   {ncclFloat32, DType::kFloat32},
                                                   {ncclFloat64, DType::kFloat64},
                                                   {ncclBfloat16, DType::kBFloat16}};
    return types.at(type);
  }
  size_t bytes() const { return count * item_size(dtype()); }
};

struct NcclGroup {
  ThreadStream* stream = nullptr;
  std::vector<NcclCall> calls;
};

// A sender and a receiver, or -1 twice for the collectives.
using Wire = std::pair<int, int>;

struct Clique {
  std::vector<ncclComm*> members;
  std::map<std::pair<Wire, int64_t>, std::map<int, NcclCall*>> meetings;  // By place, or for a message by its end.
};

}  // namespace
}  // namespace meshwright

struct ncclComm {
  meshwright::Clique* clique;
  int place;
  std::thread::id owner = std::this_thread::get_id();
  bool joined = false;
  bool aborted = false;
  bool in_open_group = false;
  ncclResult_t error = ncclSuccess;
  std::optional<meshwright::NcclGroup> pending;
  std::map<std::pair<meshwright::Wire, meshwright::Verb>, int64_t> counts;
  int64_t launched = 0;
  int64_t finished = 0;
};

namespace meshwright {
namespace {

struct NcclWorld {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<int, Clique> cliques;
  std::list<ncclComm> communicators;
  // For each thread and each other: the cliques of the collectives that they share, in the order of the first's issue.
  std::map<std::pair<std::thread::id, std::thread::id>, std::deque<const Clique*>> orders;
  std::vector<std::string> violations;
  std::minstd_rand random;
} world;

thread_local int depth = 0;
thread_local std::map<ncclComm*, NcclGroup> open_groups;

ncclResult_t violation(std::string rule) {
  world.violations.push_back(std::move(rule));
  return ncclInvalidUsage;
}

Wire wire_of(const ncclComm& comm, const NcclCall& call) {
  if (call.verb == Verb::kSend) return {comm.place, call.peer};
  return call.verb == Verb::kReceive ? Wire(call.peer, comm.place) : Wire(-1, -1);
}

void perform(const std::map<int, NcclCall*>& calls) {
  const NcclCall& first = *calls.at(0);
  const size_t bytes = first.bytes();
  if (first.verb == Verb::kSend) return void(std::memcpy(calls.at(1)->result, first.source, bytes));
  std::vector<std::byte> all(first.verb == Verb::kAllReduce ? bytes : bytes * calls.size());
  std::vector<const std::byte*> terms;
  for (const auto& [place, call] : calls) {
    terms.push_back(call->source);
    if (first.verb == Verb::kAllGather) std::memcpy(&all[place * bytes], call->source, bytes);
  }
  if (first.verb != Verb::kAllGather) reduce(terms, all, first.dtype(), Reduction::kSum);
  const bool scatters = first.verb == Verb::kReduceScatter;
  for (const auto& [place, call] : calls)
    std::memcpy(call->result, &all[scatters ? place * bytes : 0], scatters ? bytes : all.size());
}

void meet(ncclComm& comm, NcclCall& call) {
  const bool collective = call.peer < 0;
  const auto key = std::pair(wire_of(comm, call), call.number);
  auto& calls = comm.clique->meetings[key];
  calls[collective ? comm.place : (call.verb == Verb::kSend ? 0 : 1)] = &call;
  if (calls.size() < (collective ? comm.clique->members.size() : 2)) return;
  auto matches = [&](const auto& other) {
    return other.second->count == call.count && other.second->type == call.type &&
           (!collective || other.second->verb == call.verb);
  };
  if (!std::ranges::all_of(calls, matches)) {
    comm.error = violation("matching calls differ in their kind, count or type");
    return;
  }
  perform(calls);
  for (const auto& each : calls) each.second->done = true;
  comm.clique->meetings.erase(key);
}

void run_group(ncclComm& comm, NcclGroup group, int64_t turn) {
  std::unique_lock lock(world.mutex);
  world.changed.wait(lock, [&] { return comm.finished == turn; });
  for (NcclCall& call : group.calls) {
    if (!comm.aborted) meet(comm, call);
  }
  world.changed.notify_all();
  world.changed.wait(lock, [&] { return comm.aborted || std::ranges::all_of(group.calls, &NcclCall::done); });
  for (const NcclCall& call : group.calls) {
    if (!call.done) comm.clique->meetings.erase({wire_of(comm, call), call.number});
  }
  ++comm.finished;
  world.changed.notify_all();
}

// The other end has at least begun to use the connection.
bool is_connected(const ncclComm& comm, const NcclCall& call) {
  const Wire wire = wire_of(comm, call);
  auto uses = [&](const ncclComm* other, Verb verb) { return other->counts.contains({wire, verb}); };
  if (call.peer < 0)
    return std::ranges::all_of(comm.clique->members,
                               [&](const ncclComm* each) { return uses(each, Verb::kAllReduce); });
  return uses(comm.clique->members[call.peer], call.verb == Verb::kSend ? Verb::kReceive : Verb::kSend);
}

ncclResult_t advance(ncclComm& comm) {
  const std::vector<ncclComm*>& members = comm.clique->members;
  if (comm.error != ncclSuccess) return comm.error;
  if (std::ranges::count(members, nullptr) > 0) return ncclInProgress;
  if ((comm.pending || comm.finished < comm.launched) && std::ranges::any_of(members, &ncclComm::aborted))
    return ncclRemoteError;
  comm.joined = true;
  if (!comm.pending) return ncclSuccess;
  if (world.random() % 2 == 0 ||
      !std::ranges::all_of(comm.pending->calls, std::bind_front(is_connected, std::cref(comm))))
    return ncclInProgress;
  comm.pending->stream->add([&comm, group = *comm.pending, turn = comm.launched++] { run_group(comm, group, turn); });
  comm.pending.reset();
  return ncclSuccess;
}

bool keeps_order(const ncclComm& comm) {
  for (const ncclComm* other : comm.clique->members) {
    if (other->owner == comm.owner) continue;
    auto& theirs = world.orders[{other->owner, comm.owner}];
    if (theirs.empty()) {
      world.orders[{comm.owner, other->owner}].push_back(comm.clique);
    } else if (theirs.front() == comm.clique) {
      theirs.pop_front();
    } else {
      return false;
    }
  }
  return true;
}

// Other than in place.
bool overlaps(const ncclComm& comm, const NcclCall& call) {
  const size_t bytes = call.bytes();
  const size_t all = bytes * comm.clique->members.size();
  const bool gathers = call.verb == Verb::kAllGather;
  const bool scatters = call.verb == Verb::kReduceScatter;
  if (call.source + (scatters ? comm.place * bytes : 0) == call.result + (gathers ? comm.place * bytes : 0))
    return false;
  return call.source < call.result + (gathers ? all : bytes) && call.result < call.source + (scatters ? all : bytes);
}

ncclResult_t enqueue(ncclComm* comm, NcclCall call, cudaStream_t stream) {
  ncclGroupStart();
  auto add = [&] {
    const std::lock_guard lock(world.mutex);
    const bool collective = call.verb != Verb::kSend && call.verb != Verb::kReceive;
    if (comm->aborted) return violation("a communicator is used after its abort");
    if (!comm->joined || comm->pending) return violation("a communicator is used while a call on it is in progress");
    if (!collective && (call.peer < 0 || call.peer >= std::ssize(comm->clique->members)))
      return violation("a peer is out of range");
    if (collective && overlaps(*comm, call)) return violation("a collective's buffers overlap");
    if (collective && !keeps_order(*comm)) return violation("two ranks use their communicators in different orders");
    call.number = comm->counts[{wire_of(*comm, call), collective ? Verb::kAllReduce : call.verb}]++;
    comm->in_open_group = true;
    open_groups[comm].stream = reinterpret_cast<ThreadStream*>(stream);
    open_groups[comm].calls.push_back(call);
    return ncclSuccess;
  };
  const ncclResult_t added = add();
  const ncclResult_t ended = ncclGroupEnd();
  return added == ncclSuccess ? ended : added;
}

NcclCall call_of(Verb verb, const void* source, void* result, size_t count, ncclDataType_t type, int peer = -1) {
  return {verb, static_cast<const std::byte*>(source), static_cast<std::byte*>(result), count, type, peer};
}

}  // namespace

std::vector<std::string> take_nccl_violations() {
  const std::lock_guard lock(world.mutex);
  world.orders.clear();
  return std::exchange(world.violations, {});
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) { return result == ncclRemoteError ? "a peer has gone" : "misuse"; }

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::lock_guard lock(world.mutex);
  const int number = static_cast<int>(world.cliques.size());
  world.cliques[number];
  std::memcpy(id->internal, &number, sizeof number);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int place, ncclConfig_t* config) {
  const std::lock_guard lock(world.mutex);
  int number = 0;
  std::memcpy(&number, id.internal, sizeof number);
  Clique& clique = world.cliques.at(number);
  if (clique.members.empty()) clique.members.resize(ranks);
  if (config->blocking != 0) return violation("a communicator that blocks cannot be aborted safely");
  if (std::ssize(clique.members) != ranks || clique.members.at(place) != nullptr)
    return violation("the ranks of a communicator disagree on its size or their places");
  *comm = clique.members[place] = &world.communicators.emplace_back(ncclComm{&clique, place});
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const std::lock_guard lock(world.mutex);
  if (comm->aborted) return violation("a communicator is used after its abort");
  *state = advance(*comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const std::lock_guard lock(world.mutex);
  if (comm->aborted) return violation("a communicator is used after its abort");
  if (comm->in_open_group) return violation("a communicator is aborted during a call on it");
  comm->aborted = true;
  world.changed.notify_all();
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const std::lock_guard lock(world.mutex);
  if (depth == 0) return violation("a group ends that has not begun");
  if (--depth > 0 || open_groups.empty()) return ncclSuccess;
  for (auto& [comm, group] : std::exchange(open_groups, {})) {
    comm->in_open_group = false;
    comm->pending = std::move(group);
  }
  return ncclInProgress;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t on) {
  return enqueue(comm, call_of(Verb::kSend, from, nullptr, count, type, peer), on);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t on) {
  return enqueue(comm, call_of(Verb::kReceive, nullptr, to, count, type, peer), on);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t comm, cudaStream_t on) {
  return reduction != ncclSum ? ncclInvalidArgument
                              : enqueue(comm, call_of(Verb::kAllReduce, from, to, count, type), on);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t on) {
  return enqueue(comm, call_of(Verb::kAllGather, from, to, count, type), on);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                               ncclComm_t comm, cudaStream_t on) {
  if (reduction != ncclSum) return ncclInvalidArgument;
  return enqueue(comm, call_of(Verb::kReduceScatter, from, to, count, type), on);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace meshwright
