meshwright_library(planner
  SOURCES boxing.cpp lifetimes.cpp planner.cpp rewrite.cpp schedule.cpp specialise.cpp summary.cpp verify.cpp
  USES ir autoparallel)
