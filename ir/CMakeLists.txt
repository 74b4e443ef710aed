meshwright_library(ir
  SOURCES channels_last.cpp conversion.cpp graph.cpp graph_text.cpp layout.cpp op_name.cpp plan.cpp plan_text.cpp
          region.cpp sizing.cpp strides.cpp tensor_type.cpp text.cpp wire.cpp
  USES base)
meshwright_schema(meshwright_ir ir)
# The tests under ThreadSanitizer link their own build of it in this one's place.
set_source_files_properties(region.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
