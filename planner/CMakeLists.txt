meshwright_library(planner
  SOURCES boxing.cpp lifetimes.cpp order.cpp planner.cpp rewrite.cpp schedule.cpp specialise.cpp summary.cpp
          verify.cpp
  USES ir autoparallel)
