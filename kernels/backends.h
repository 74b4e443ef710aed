#pragma once

#include "kernels/common/backend_info.h"

namespace meshwright {

std::span<const BackendInfo> all_backends();
const BackendInfo& find_backend(std::string_view name);

}  // namespace meshwright
