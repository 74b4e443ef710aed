#include "comm/transports/mpi/pmix_server.h"

#include <pmix.h>
#include <pmix_server.h>
#include <unistd.h>

#include <cstring>
#include <list>
#include <numeric>

#include "base/error.h"
#include "base/shared_library.h"

namespace meshwright {
namespace {

namespace fs = std::filesystem;

// PMIx's callbacks carry no context of their own.
PmixServer::OnFence fence_handler;

constexpr const char* kPmixFile = "libpmix.so.2";

// From PMIx 5 on, a node's ranks reach each other only if the server has their host's name and number. One server
// outlives many jobs, so in each job its own node has these.
constexpr const char* kOwnHost = "meshwright-node";
constexpr uint32_t kOwnNode = 0;

#define MESHWRIGHT_PMIX(name) pmix_library().find<decltype(name)>(#name)

// An OpenMPI that links a PMIx of its own brings that in first.
const SharedLibrary& pmix_library() {
  static const SharedLibrary mpi(sibling_program(kMpiModule));
  static const SharedLibrary library(kPmixFile);
  return library;
}

void check(pmix_status_t status, const char* what) {
  if (status == PMIX_SUCCESS || status == PMIX_OPERATION_SUCCEEDED) return;
  fail("PMIx could not ", what, ": ", MESHWRIGHT_PMIX(PMIx_Error_string)(status));
}

// It fills PMIx's structures itself, as the functions for that differ between releases.
class InfoList {
 public:
  template <class Number>
  void add(const char* key, Number number, pmix_data_type_t type) {
    std::memcpy(&append(key, type).data, &number, sizeof number);
  }
  void add(const char* key, std::string text) {
    append(key, PMIX_STRING).data.string = texts_.emplace_back(std::move(text)).data();
  }
  // `nested` must outlive this.
  void add(const char* key, InfoList& nested) {
    append(key, PMIX_DATA_ARRAY).data.darray =
        &arrays_.emplace_back(pmix_data_array_t{PMIX_INFO, nested.size(), nested.data()});
  }

  pmix_info_t* data() { return items_.data(); }
  size_t size() const { return items_.size(); }

 private:
  pmix_value_t& append(const char* key, pmix_data_type_t type) {
    pmix_info_t& info = items_.emplace_back();
    std::string_view(key).copy(info.key, PMIX_MAX_KEYLEN);
    info.value.type = type;
    return info.value;
  }

  std::vector<pmix_info_t> items_;
  std::list<std::string> texts_;
  std::list<pmix_data_array_t> arrays_;
};

pmix_status_t fence(const pmix_proc_t* procs, size_t, const pmix_info_t*, size_t, char* data, size_t size,
                    pmix_modex_cbfunc_t done, void* context) {
  const auto part = std::as_bytes(std::span(data, size));
  fence_handler(procs[0].nspace, {part.begin(), part.end()}, [done, context](const Bytes& all_parts) {
    auto* kept = new Bytes(all_parts);
    done(
        PMIX_SUCCESS, reinterpret_cast<const char*>(kept->data()), kept->size(), context,
        [](void* bytes) { delete static_cast<Bytes*>(bytes); }, kept);
  });
  return PMIX_SUCCESS;
}

pmix_proc_t process_name(const std::string& job, int rank) {
  pmix_proc_t name{};
  job.copy(name.nspace, PMIX_MAX_NSLEN);
  name.rank = rank;
  return name;
}

// Shared memory is the better home for the files, as OpenMPI maps some of them.
fs::path shared_memory_folder() { return access("/dev/shm", W_OK) == 0 ? "/dev/shm" : fs::temp_directory_path(); }

}  // namespace

std::string lack_of_mpi() try {
  pmix_library();
  return {};
} catch (const Error& error) {
  return error.what();
}

PmixServer::PmixServer(OnFence on_fence) : folder_(shared_memory_folder()) {
  fence_handler = std::move(on_fence);
  // The default store shares memory and locks with the workers, and one that is killed could leave them held.
  setenv("PMIX_MCA_gds", "hash", 1);
  static pmix_server_module_t module = [] {
    pmix_server_module_t callbacks{};
    callbacks.fence_nb = fence;
    return callbacks;
  }();
  InfoList info;
  info.add(PMIX_SERVER_TMPDIR, folder().string());
  info.add(PMIX_SYSTEM_TMPDIR, folder().string());
  info.add(PMIX_HOSTNAME, kOwnHost);
  info.add(PMIX_NODEID, kOwnNode, PMIX_UINT32);
  check(MESHWRIGHT_PMIX(PMIx_server_init)(&module, info.data(), info.size()), "start its server");
}

PmixServer::~PmixServer() { MESHWRIGHT_PMIX(PMIx_server_finalize)(); }

PmixWorld::PmixWorld(const PmixServer& server, std::string job, const Shape& shape)
    : job_(std::move(job)), folder_(server.folder() / job_) {
  fs::create_directory(folder_);
  const auto ranks = static_cast<uint32_t>(shape.nodes * shape.ranks_per_node);
  std::vector<int> local_ranks(shape.ranks_per_node);
  std::iota(local_ranks.begin(), local_ranks.end(), shape.node * shape.ranks_per_node);

  InfoList info;
  info.add(PMIX_JOBID, job_);
  for (const char* key : {PMIX_UNIV_SIZE, PMIX_JOB_SIZE, PMIX_MAX_PROCS}) info.add(key, ranks, PMIX_UINT32);
  info.add<uint32_t>(PMIX_JOB_NUM_APPS, 1, PMIX_UINT32);
  info.add<uint32_t>(PMIX_NUM_NODES, shape.nodes, PMIX_UINT32);
  info.add<uint32_t>(PMIX_LOCAL_SIZE, shape.ranks_per_node, PMIX_UINT32);
  info.add(PMIX_LOCAL_PEERS, join(local_ranks, ","));
  info.add(PMIX_TMPDIR, folder_.string());
  info.add(PMIX_NSDIR, folder_.string());
  std::vector<InfoList> processes(ranks);
  for (uint32_t rank = 0; rank < ranks; ++rank) {
    const uint32_t node = (rank / shape.ranks_per_node + shape.nodes - shape.node) % shape.nodes;
    InfoList& process = processes[rank];
    process.add<pmix_rank_t>(PMIX_RANK, rank, PMIX_PROC_RANK);
    process.add<uint32_t>(PMIX_APPNUM, 0, PMIX_UINT32);
    process.add<uint16_t>(PMIX_LOCAL_RANK, rank % shape.ranks_per_node, PMIX_UINT16);
    process.add<uint16_t>(PMIX_NODE_RANK, rank % shape.ranks_per_node, PMIX_UINT16);
    process.add(PMIX_NODEID, node, PMIX_UINT32);
    // OpenMPI uses the loopback interface only for a peer whose host name is a local address.
    process.add(PMIX_HOSTNAME, node == kOwnNode ? kOwnHost : (shape.loopback ? "127.0.0.1" : concat("node", node)));
    info.add(PMIX_PROC_DATA, process);
  }
  check(MESHWRIGHT_PMIX(PMIx_server_register_nspace)(process_name(job_, 0).nspace, shape.ranks_per_node, info.data(),
                                                     info.size(), nullptr, nullptr),
        "register the job");
}

PmixWorld::~PmixWorld() {
  MESHWRIGHT_PMIX(PMIx_server_deregister_nspace)(process_name(job_, 0).nspace, nullptr, nullptr);
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

void PmixWorld::admit(int rank, Environment& environment) const {
  const pmix_proc_t name = process_name(job_, rank);
  check(MESHWRIGHT_PMIX(PMIx_server_register_client)(&name, geteuid(), getegid(), nullptr, nullptr, nullptr),
        "register a worker");
  char** settings = nullptr;
  check(MESHWRIGHT_PMIX(PMIx_server_setup_fork)(&name, &settings), "prepare a worker");
  for (char** setting = settings; *setting != nullptr; ++setting) {
    const char* equals = std::strchr(*setting, '=');
    environment[std::string(*setting, equals - *setting)] = equals + 1;
    std::free(*setting);
  }
  std::free(settings);
  // Without this, OpenMPI 4 takes each worker for a world of one.
  environment["OMPI_MCA_schizo"] = "ompi";
  environment["OMPI_MCA_btl_vader_backing_directory"] = folder_;
}

}  // namespace meshwright
