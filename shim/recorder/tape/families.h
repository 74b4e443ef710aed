#pragma once

#include <list>
#include <map>

#include <set>
#include "client/dispatch/order.h"
#include "shim/recorder/tape/segment.h"
#include "shim/recorder/tape/slice_log.h"

namespace meshwright {

// Notices graphs that differ only in their sizes, and finds how all their numbers follow from a few. Those then become
// inputs of the run, and the whole family is one segment.
//
// The formulas are a guess, so every graph is compared with them in full before it is taken for a member.
class Families {
 public:
  struct Family {
    Sizing sizing;
    Ints numbers;                // Of one member.
    std::vector<size_t> places;  // By size: one that has it.
    int64_t segment = -1;        // In the plan cache, once it is there.
  };
  struct Member {
    Family* family = nullptr;  // It lasts until the next call.
    Ints sizes;
  };

  // The segment's graph, and its family unless it should have plans of its own.
  std::pair<Graph, std::optional<Member>> find(const Segment& segment);
  // The plan on which the last member has run. Without a range it holds for that member alone.
  void note_plan(int plan, bool has_range);
  void forget(int64_t segment);

 private:
  struct Outline {
    uint64_t hash = 0;
    std::vector<Ints> samples;  // The newest is last.
    std::optional<Family> family;
    std::map<Ints, int64_t> runs;  // By sizes.
    int64_t all_runs = 0;
    int fits = 0;
    std::set<int> lone_plans;
    bool has_had_range = false;
  };

  Outline& outline_for(uint64_t hash);
  std::optional<Member> find(Graph& graph, int spelling);

  std::list<Outline> by_use_;            // The latest is first.
  std::map<uint64_t, SliceLog> slices_;  // By the segment's ops and weights.
};

// For a graph of that sizing: how the shapes of its inputs and outputs follow from the sizes.
std::vector<Sizing::Use> uses_in_ports(Graph graph, const Sizing& sizing);

}  // namespace meshwright
