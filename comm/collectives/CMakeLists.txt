meshwright_library(collectives
  SOURCES mover.cpp polled_queues.cpp reduce.cpp rendezvous.cpp route.cpp transport.cpp
  USES control)
# A module takes only the objects that it needs.
set_target_properties(meshwright_collectives PROPERTIES UNITY_BUILD OFF)
set_source_files_properties(reduce.cpp PROPERTIES COMPILE_OPTIONS -O3)
