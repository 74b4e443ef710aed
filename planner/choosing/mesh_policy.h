#pragma once

#include <map>

#include "autoparallel/analysis/step.h"
#include "autoparallel/search/candidate.h"

namespace meshwright {

// What a step does, as far as its mesh depends on that.
struct StepProfile {
  double work_seconds = 0;
  int weighty_segments = 0;  // Those with weights or work.
  bool updates = false;
  bool trains = false;  // It has a forward pass, a backward pass, and an update.
};
StepProfile profile_of(const std::vector<StepSegment>& segments, const Rates& rates);

// A mesh that a search has put weights on.
struct KeptMesh {
  Candidate candidate;
  double trained_seconds = 0;  // The work of the training step that it was chosen for, if any.
  std::vector<std::string> runners_up;
  std::string effort;
  bool saw_gradients = false;
  double work_seconds = 0;  // Of whatever it was chosen for.
};

// The first graph that uses a set of weights chooses the mesh and the stages. Later graphs, such as an evaluation or a
// batch of another shape, run on the weights where they lie. The choice is made again only with better knowledge: for
// the first training step after an evaluation, and for a step that has begun to repeat and is unlike the one that it
// was made for. One device alone is also given up for any graph with much more work.
class MeshPolicy {
 public:
  struct Verdict {
    std::optional<KeptMesh> kept;  // Otherwise any mesh will do.
    bool reconsiders = false;      // The weights lie on one, which a fresh search is to put in question.
    bool needs_no_plan = false;    // The segments of a repeating step are best left with their own plans.
  };

  explicit MeshPolicy(int ranks) : ranks_(ranks) {}

  Verdict judge(const Step& step, const StepProfile& profile, bool repeats);
  void keep(KeptMesh mesh);

 private:
  std::optional<KeptMesh> mesh_under(const Step& step, bool has_work) const;

  int ranks_;
  std::vector<KeptMesh> meshes_;              // The latest first.
  std::map<std::string, int> module_stages_;  // The pins that a search has seen. A new one calls for another.
};

}  // namespace meshwright
