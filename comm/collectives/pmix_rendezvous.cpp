#include <pmix.h>

#include "comm/collectives/rendezvous.h"
#include "ir/error.h"

namespace meshwright {
namespace {

void check_pmix(pmix_status_t status, const char* what) {
  require(status == PMIX_SUCCESS, "PMIx could not ", what, ": ", PMIx_Error_string(status));
}

// There is no PMIx_Finalize, as a job ends by its daemons stopping the workers.
class PmixRendezvous final : public Rendezvous {
 public:
  explicit PmixRendezvous(int ranks) : ranks_(ranks) { check_pmix(PMIx_Init(&self_, nullptr, 0), "reach the daemon"); }

  int rank() const override { return static_cast<int>(self_.rank); }
  int ranks() const override { return ranks_; }

  std::vector<Note> share(const Note& own) override {
    // A key of its own, or a slow rank could read a quick one's next note.
    const std::string key = concat("meshwright.", rounds_++);
    put(key, own);
    pmix_proc_t everyone = self_;
    everyone.rank = PMIX_RANK_WILDCARD;
    pmix_info_t collects{};
    const bool yes = true;
    PMIx_Info_load(&collects, PMIX_COLLECT_DATA, &yes, PMIX_BOOL);
    check_pmix(PMIx_Fence(&everyone, 1, &collects, 1), "meet the other workers");
    std::vector<Note> notes;
    for (int peer = 0; peer < ranks_; ++peer) notes.push_back(peer == rank() ? own : get(key, peer));
    return notes;
  }

 private:
  // With one more byte, as PMIx drops an empty value.
  static void put(const std::string& key, Note note) {
    note.emplace_back();
    pmix_value_t value{};
    value.type = PMIX_BYTE_OBJECT;
    value.data.bo = {reinterpret_cast<char*>(note.data()), note.size()};
    check_pmix(PMIx_Put(PMIX_GLOBAL, key.c_str(), &value), "keep an address");
    check_pmix(PMIx_Commit(), "send an address");
  }

  Note get(const std::string& key, int peer) const {
    pmix_proc_t owner = self_;
    owner.rank = peer;
    pmix_value_t* value = nullptr;
    check_pmix(PMIx_Get(&owner, key.c_str(), nullptr, 0, &value), "find another worker's address");
    const auto* start = reinterpret_cast<const std::byte*>(value->data.bo.bytes);
    Note note(start, start + value->data.bo.size - 1);
    PMIx_Value_destruct(value);
    std::free(value);
    return note;
  }

  pmix_proc_t self_{};
  int ranks_;
  int64_t rounds_ = 0;
};

}  // namespace

std::unique_ptr<Rendezvous> meet_at_daemons(int ranks) { return std::make_unique<PmixRendezvous>(ranks); }

}  // namespace meshwright
