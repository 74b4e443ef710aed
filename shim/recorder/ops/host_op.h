#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace meshwright {

// Reads the operands, runs the op on this process's CPU, and uploads what it gave or changed. The launcher is told.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace meshwright
