meshwright_library(autoparallel
  SOURCES candidate.cpp cost_model.cpp factor_classes.cpp options.cpp provenance.cpp refine.cpp rule_builder.cpp
          fusing.cpp rules.cpp search.cpp shape_rules.cpp signature.cpp step.cpp ties.cpp widening.cpp
          rules/indexing.cpp rules/layers.cpp rules/layouts.cpp rules/matrices.cpp rules/pointwise.cpp
          rules/reductions.cpp rules/spatial.cpp
  USES ir solver)

meshwright_library(solver
  SOURCES solver.cpp solver/assignment.cpp solver/blend.cpp solver/choice_problem.cpp solver/exhaustive.cpp
          solver/frugal.cpp solver/link_graph.cpp solver/message_passing.cpp solver/model.cpp solver/neighbourhood.cpp
          solver/priced_search.cpp solver/prices.cpp solver/reduction.cpp solver/reduction_rules.cpp solver/timeline.cpp
          solver/tree_search.cpp)
