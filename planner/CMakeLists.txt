add_subdirectory(memory/packing)

meshwright_library(planner
  SOURCES choosing/choice.cpp choosing/forecast.cpp choosing/lower.cpp choosing/mesh_policy.cpp choosing/passes.cpp
          choosing/ranges.cpp
          choosing/segment_plan.cpp choosing/space.cpp choosing/step_planning.cpp choosing/strategy_cache.cpp
          choosing/trials.cpp explain/details.cpp explain/memory_breakdown.cpp explain/page.cpp explain/shortage.cpp
          explain/summary.cpp graph/accumulation.cpp graph/casts.cpp graph/decompose.cpp graph/order.cpp
          graph/repeats.cpp graph/unsorting.cpp graph/widening.cpp
          graph/widest_stretch.cpp lowering/absences.cpp lowering/offload.cpp lowering/accumulating_matmuls.cpp lowering/boxing.cpp
          lowering/carried_casts.cpp lowering/chunks.cpp lowering/loops.cpp lowering/draft.cpp lowering/draft_text.cpp lowering/fusion.cpp lowering/growth.cpp
          lowering/lifetimes.cpp lowering/narrowing.cpp lowering/recompute.cpp lowering/reorder.cpp
          lowering/saved_chains.cpp lowering/schedule.cpp lowering/send_order.cpp lowering/small_updates.cpp lowering/tables.cpp
          lowering/views.cpp lowering/widenings.cpp memory/arena.cpp memory/blocks.cpp memory/folding.cpp
          memory/scratch.cpp planner.cpp stages/forward_order.cpp stages/phases.cpp stages/stages.cpp
          verify/verify.cpp verify/verify_memory.cpp verify/verify_order.cpp
  USES autoparallel packing)
