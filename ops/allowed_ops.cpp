#include "ops/allowed_ops.h"

#include <set>

#include "ops/registry.h"
#include "ops/sources.h"

namespace meshwright {
namespace {

bool is_allowed_in_aten(std::string_view name) {
  static const std::set<std::string_view> allowed = [] {
    std::set<std::string_view> names(ops::aten_names().begin(), ops::aten_names().end());
    // By their words, so that a later PyTorch's are left out too.
    std::erase_if(names, [](std::string_view each) {
      const std::string words = concat('_', each, '_');
      return words.find("_file_") != std::string::npos || words.find("_print_") != std::string::npos ||
             each == "save" || each == "load";
    });
    return names;
  }();
  return allowed.contains(name.substr(0, name.find('.')));
}

}  // namespace

void require_allowed(const Op& op, const std::function<bool(const std::string&)>& from_library) {
  constexpr std::string_view kAten = "aten::";
  const bool probes = ops::is<ops::Probe>(op);
  const std::string& name = ops::reported_name(op).text();
  if (!probes && name.starts_with("meshwright::")) return;
  require(
      name.starts_with(kAten) ? is_allowed_in_aten(std::string_view(name).substr(kAten.size())) : from_library(name),
      name, " is not among the ops that a worker may run");
}

}  // namespace meshwright
