#include "ops/allowed_ops.h"

#include "ops/fused.h"
#include "ops/sources.h"
#include "tests/support.h"

namespace meshwright {
namespace {

void check_allowed(const Op& op) {
  require_allowed(op, [](const std::string& name) { return name == "torchvision::nms"; });
}

TEST(AllowedOps, AreThoseThatComputeAndThoseOfTheNodesLibraries) {
  for (const char* name :
       {"aten::add_.Tensor", "aten::__and__.Tensor", "aten::mm", ops::Fused::kPlain, "torchvision::nms"})
    EXPECT_NO_THROW(check_allowed({name})) << name;
  for (const char* name : {"aten::from_file", "aten::from_file.out", "aten::_print", "aten::save", "c10d::send", ""})
    EXPECT_THAT([&] { check_allowed({name}); }, fails_with("is not among the ops"));
}

TEST(AllowedOps, AProbeIsJudgedByTheOpThatItRuns) {
  EXPECT_NO_THROW(check_allowed({ops::Probe::kName, {std::string("aten::_unique2")}}));
  EXPECT_THAT(
      [] {
        check_allowed({ops::Probe::kName, {std::string("aten::from_file")}});
      },
      fails_with("aten::from_file is not"));
}

}  // namespace
}  // namespace meshwright
