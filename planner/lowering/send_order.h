#pragma once

#include "ir/plan.h"

namespace meshwright {

// Fills in each stage's send_order. A send takes its place by the predicted time at which both its ends have begun it.
void order_sends(Plan& plan);

}  // namespace meshwright
