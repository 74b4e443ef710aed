meshwright_library(ir
  SOURCES conversion.cpp formula.cpp graph.cpp graph_builder.cpp layout.cpp plan.cpp probe.cpp region.cpp spellings.cpp
          strides.cpp tensor_type.cpp wire.cpp)
meshwright_schema(meshwright_ir ir)
