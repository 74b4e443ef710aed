#include "kernels/backends.h"

#include <algorithm>
#include <array>

namespace meshwright {

std::span<const BackendInfo> all_backends() {
  static const std::array table = {cpu_backend(), cuda_backend()};
  return table;
}

const BackendInfo& find_backend(std::string_view name) {
  const auto found = std::ranges::find(all_backends(), name, &BackendInfo::name);
  require(found != all_backends().end(), "there is no back end ", name);
  return *found;
}

}  // namespace meshwright
