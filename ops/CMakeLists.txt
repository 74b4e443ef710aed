# The names of ATen's ops, from the PyTorch that is built against.
file(READ ${TORCH_INCLUDE_DIR}/ATen/core/aten_interned_strings.h aten_symbols)
string(REGEX MATCHALL "_\\(aten, [A-Za-z0-9_]+\\)" aten_names "${aten_symbols}")
list(TRANSFORM aten_names REPLACE "_\\(aten, (.+)\\)" "\"\\1\"")
list(JOIN aten_names ",\n" aten_names)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/aten_names.inc CONTENT "${aten_names}\n")

meshwright_library(ops
  SOURCES allowed_ops.cpp attention.cpp batched.cpp constants.cpp convolutions.cpp costs.cpp decomposer.cpp formula.cpp
          fused.cpp graph_builder.cpp indexing.cpp layouts.cpp losses.cpp matrices.cpp micro_batches.cpp norms.cpp
          offloading.cpp offsets.cpp pointwise.cpp probe.cpp reductions.cpp registry.cpp routing.cpp rule.cpp
          rule_builder.cpp sources.cpp spatial.cpp
  USES ir)
