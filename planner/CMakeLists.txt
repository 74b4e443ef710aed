add_subdirectory(packing)

meshwright_library(planner
  SOURCES accumulation.cpp arena.cpp blocks.cpp boxing.cpp casts.cpp census.cpp choice.cpp details.cpp draft.cpp folding.cpp forecast.cpp
          fusion.cpp lifetimes.cpp lower.cpp order.cpp page.cpp phases.cpp planner.cpp precedent.cpp recompute.cpp reorder.cpp
          repeats.cpp rewrite.cpp saved_chains.cpp schedule.cpp scratch.cpp shortage.cpp space.cpp stages.cpp summary.cpp timeline.cpp
          trials.cpp verify.cpp verify_memory.cpp verify_order.cpp
          narrowing.cpp send_order.cpp views.cpp widenings.cpp
  USES ir autoparallel packing)
