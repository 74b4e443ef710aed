#include "shim/recorder/runner.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>

namespace meshwright {
namespace {

// `meshwright plan` gives up on a repeat after so many updates of the weights.
constexpr int64_t kMostPlannedLaps = 16;
// Of the memory that the state leaves, so much may go to kept activations. Some of them will be broadcast.
constexpr int64_t kActivationShare = 4;
constexpr int64_t kSmallValuesShare = 1024;
// Until a step has shown better: a weight, its gradient, and Adam's two moments.
constexpr int64_t kStatePerWeight = 4;

std::shared_ptr<const Program> program_of(const Segment& segment, int64_t id, const Cut& cut) {
  auto program = std::make_shared<Program>(Program{id, Blob::of(encode(build_graph(segment)))});
  for (const Segment::Input& input : segment.inputs)
    program->inputs.push_back({input.geometry->type(), input.weight, input.kept});
  for (size_t index = 0; index < cut.outputs.size(); ++index)
    program->outputs.push_back({cut.outputs[index]->geometry->type(), segment.outputs[index].weight});
  return program;
}

}  // namespace

Session& Runner::session() {
  if (failure_) fail(*failure_);
  if (!session_) session_ = std::make_shared<Session>(ticket_, combine_);
  return *session_;
}

void Runner::synchronize() {
  if (session_) session().synchronize();
}

// Unless a budget is pinned, activations are kept for a backward pass either all or hardly any. What is deferred is
// planned with that pass, within the limit, but what is kept is an input that no plan can do without.
int64_t Runner::activation_budget(int64_t wanted_bytes, bool under_autograd) {
  const int ranks = session_ ? session_->ranks() : ticket_.ranks;
  auto on_all_ranks = [&](int64_t bytes) { return std::min(bytes, INT64_MAX / ranks) * ranks; };
  if (ticket_.saved_activation_bytes >= 0) return on_all_ranks(ticket_.saved_activation_bytes);
  const int64_t memory = on_all_ranks(ticket_.memory_bytes);
  if (!under_autograd) return memory / kActivationShare;
  const int64_t room = (memory - state_bytes_.value_or(kStatePerWeight * Cell::all_weight_bytes())) / kActivationShare;
  return wanted_bytes <= room ? room : memory / kSmallValuesShare;
}

void Runner::run(Cut cut) try {
  Session& job = session();
  trim_cache();
  PlanCache::Entry& entry = cache_.use(std::move(cut.segment));
  const Segment& segment = *entry.segment;
  if (!entry.program) entry.program = program_of(segment, entry.id, cut);
  std::vector<Session::Input> inputs;
  for (const ValuePtr& input : cut.inputs) {
    if (input->upload) {
      inputs.emplace_back(*std::exchange(input->upload, std::nullopt));
    } else {
      inputs.emplace_back(input->resident.value().handle);
    }
  }
  auto locate = [sites = std::move(cut.sites)](int origin) { return sites.at(origin).describe(); };
  const Session::Ran ran =
      job.run(entry.program, std::move(inputs), std::move(cut.scalars), cut.math, std::move(locate));

  std::vector<StepTrace::Port> sources;
  for (int index = 0; index < std::ssize(cut.inputs); ++index) {
    Value& input = *cut.inputs[index];
    input.resident = {session_, ran.inputs[index]};
    if (!segment.inputs[index].kept) input.resident.reset();
    sources.push_back(std::exchange(input.last_seen, {entry.id, index}));
    ++input.runs;
  }
  for (int index = 0; index < std::ssize(ran.outputs); ++index) {
    cut.outputs[index]->resident = {session_, ran.outputs[index]};
    cut.outputs[index]->last_seen = {entry.id, index, true};
  }
  note_run(segment, entry.id, ran, sources);
} catch (const std::exception& error) {
  failure_ = error.what();
  throw;
}

void Runner::note_run(const Segment& segment, int64_t id, const Session::Ran& ran,
                      const std::vector<StepTrace::Port>& sources) {
  if (std::exchange(planner_, ran.planner) != ran.planner) {
    steps_ = {};
    least_held_.clear();
  }
  least_held_.resize(ran.held_bytes.size(), INT64_MAX);
  std::ranges::transform(ran.held_bytes, least_held_, least_held_.begin(), std::ranges::min);
  if (ran.has_work) std::tie(last_plan_, last_segment_) = std::pair(ran.plan, id);
  steps_.note_run(id, ran.plan, sources);
  if (!last_plan_ || !std::ranges::any_of(segment.outputs, &Segment::Output::weight)) return;
  if (std::ranges::any_of(segment.scopes, &Scope::backward)) state_bytes_ = session().held_bytes();
  end_lap();
}

void Runner::trim_cache() {
  const std::vector<int64_t> evicted = cache_.evict(last_segment_);
  if (evicted.empty()) return;
  session().forget(evicted);
  for (const int64_t segment : evicted) steps_.forget(segment);
}

void Runner::end_lap() {
  std::optional<StepTrace> step = steps_.end_lap();
  if (step) step->held_bytes = least_held_;
  least_held_.clear();
  const std::shared_ptr<const KnownPlan> first = step ? session().plan_step(*step) : nullptr;
  if (session().computes()) return;
  if (first && first->has_work) last_plan_ = first->id;
  if (step) print_plan_and_exit(nullptr);
  if (steps_.laps() >= kMostPlannedLaps) print_plan_and_exit("it keeps changing");
}

std::optional<wire::DescriptionT> Runner::describe_last_plan(bool with_page) {
  return last_plan_ ? session().describe(*last_plan_, with_page) : std::nullopt;
}

void Runner::print_plan(const char* why) {
  // A process that never used the device may be a child of the script's, and so keeps quiet.
  if (!session_ || session().computes()) return;
  std::fputs("meshwright: nothing was computed, and the script's reads got placeholder values.\n", stderr);
  const std::optional<wire::DescriptionT> plan = describe_last_plan(!ticket_.page_file.empty());
  if (why != nullptr) {
    std::fprintf(stderr, "meshwright: the script's step has not repeated, as %s. %s\n", why,
                 plan ? "This is its last plan." : "It ran no matmul, convolution or attention to plan.");
  }
  if (!plan) return;
  std::printf("The plan has %s\n", plan->summary.c_str());
  if (ticket_.purpose == Ticket::Purpose::kPrintDetails) std::printf("\n%s\n", plan->details.c_str());
  std::fflush(stdout);
  if (ticket_.page_file.empty() || std::ofstream(ticket_.page_file) << plan->page << std::flush) return;
  std::fprintf(stderr, "meshwright: cannot write the page %s: %s\n", ticket_.page_file.c_str(), std::strerror(errno));
  std::_Exit(1);
}

void Runner::print_plan_and_exit(const char* why) {
  print_plan(why);
  std::_Exit(0);
}

}  // namespace meshwright
