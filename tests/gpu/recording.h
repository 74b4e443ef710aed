#pragma once

#include "kernels/common/kernel.h"

// The plans in a file of what one worker was sent.
namespace meshwright {

void for_each_plan(const char* orders, const std::function<void(const Plan&, int rank)>& visit);

// Calls the op's kernel on new tensors, and checks the shapes of its results.
void run_on_blanks(const Plan& plan, const Compute& compute, Seat seat, const Target& target);

}  // namespace meshwright
