meshwright_library(solver
  SOURCES solver/assignment.cpp solver/blend.cpp solver/choice_problem.cpp solver/exhaustive.cpp solver/frugal.cpp
          solver/link_graph.cpp solver/message_passing.cpp solver/model.cpp solver/priced_search.cpp solver/prices.cpp
          solver/reduction.cpp solver/reduction_rules.cpp solver/solver.cpp solver/timeline.cpp solver/tree_search.cpp)

meshwright_library(autoparallel
  SOURCES analysis/factor_classes.cpp analysis/fusing.cpp analysis/provenance.cpp analysis/refine.cpp
          analysis/signature.cpp analysis/step.cpp analysis/tables.cpp analysis/ties.cpp cost/cost_model.cpp search/candidate.cpp
          search/options.cpp search/search.cpp
  USES ops solver)
