meshwright_library(autoparallel
  SOURCES cost_model.cpp factor_classes.cpp message_passing.cpp options.cpp refine.cpp rule_builder.cpp rules.cpp
          search.cpp shape_rules.cpp signature.cpp solver.cpp
  USES ir)
