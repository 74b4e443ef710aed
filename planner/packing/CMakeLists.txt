meshwright_library(packing SOURCES packing.cpp problem.cpp skyline.cpp waiting.cpp)
