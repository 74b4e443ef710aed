#pragma once

#include "autoparallel/analysis/provenance.h"

namespace meshwright {

// A step's embedding tables with sparse gradients. Each has the ops that serve it alone: those that prepare its ids,
// pool its rows and update it, with the ports of its optimizer's state.
class Tables {
 public:
  Tables(const Step& step, const RefinedRules& refined, const std::vector<Provenance>& provenance);

  size_t count() const { return tables_.size(); }
  // -1 for an op that serves none, or several.
  int table_of(size_t op) const { return table_of_[op]; }
  // By table: the place of the rank that it would lie on if it were whole, on a mesh of one axis. -1 for those that
  // would leave the ranks with unequal shares.
  std::vector<int> deal(const Mesh& mesh) const;

 private:
  struct Load {
    double bytes = 0;
    double row_bytes = 0;  // That the step touches.

    void operator+=(const Load& other) { bytes += other.bytes, row_bytes += other.row_bytes; }
  };
  struct Table {
    Load load;
    Placement now;
  };

  void spread_forwards(const Step& step, const RefinedRules& refined, const std::vector<Provenance>& provenance);
  void spread_backwards(const Step& step, const RefinedRules& refined, const std::vector<Provenance>& provenance);

  std::vector<int> table_of_;
  std::vector<Table> tables_;
};

}  // namespace meshwright
