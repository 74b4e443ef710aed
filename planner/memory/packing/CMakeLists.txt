meshwright_library(packing
  SOURCES backtracking.cpp compression.cpp greedy.cpp packing.cpp problem.cpp repair.cpp skyline.cpp stacking.cpp
          waiting.cpp)
