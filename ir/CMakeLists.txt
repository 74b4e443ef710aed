# The names of ATen's ops, from the PyTorch that is built against.
file(READ ${TORCH_INCLUDE_DIR}/ATen/core/aten_interned_strings.h aten_symbols)
string(REGEX MATCHALL "_\\(aten, [A-Za-z0-9_]+\\)" aten_names "${aten_symbols}")
list(TRANSFORM aten_names REPLACE "_\\(aten, (.+)\\)" "\"\\1\"")
list(JOIN aten_names ",\n" aten_names)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/aten_names.inc CONTENT "${aten_names}\n")

meshwright_library(ir
  SOURCES allowed_ops.cpp channels_last.cpp constants.cpp conversion.cpp formula.cpp graph.cpp graph_builder.cpp layout.cpp plan.cpp
          probe.cpp region.cpp spellings.cpp strides.cpp tensor_type.cpp wire.cpp)
meshwright_schema(meshwright_ir ir)
# The tests under ThreadSanitizer link their own build of it in this one's place.
set_source_files_properties(region.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
