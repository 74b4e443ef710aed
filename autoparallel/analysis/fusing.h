#pragma once

#include "autoparallel/analysis/step.h"

namespace meshwright {

// A pointwise op joins a chain only if that ended at most so many ops earlier, as the chain's inputs must live on.
constexpr int kFusionReach = 48;

// What an op will be spared by fusion, provided that its neighbours take the same layout.
struct Fusing {
  uint8_t inputs_at_hand = 0;  // A bit for each that its chain has made or read already.
  bool result_stays = false;   // Only its chain uses it, so it is never written out.
};

// By op.
std::vector<Fusing> foresee_fusion(const Step& step);

}  // namespace meshwright
