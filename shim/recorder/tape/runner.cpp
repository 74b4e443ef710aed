#include "shim/recorder/tape/runner.h"

#include "base/text.h"
#include "ops/definition.h"

#include <unistd.h>
#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace meshwright {
namespace {

// `meshwright plan` gives up on a repeat after so many updates of the weights.
constexpr int64_t kMostPlannedLaps = 16;
// It also gives up after so many reads and cuts without one, or once those after the first few have taken so long. A
// long pause between two of them is the script's own business.
constexpr int64_t kMostDetourEvents = 20'000;
constexpr int64_t kFreeDetourEvents = 64;
constexpr std::chrono::seconds kLongestDetour{30};
constexpr std::chrono::seconds kLongestCountedPause{1};
// It plans only so many kinds of segment that are no part of training. Generating text has one for each token.
constexpr int64_t kMostPlansWithoutGradients = 16;
// Of the memory that the state leaves, so much may go to kept activations. Some of them will be broadcast.
constexpr int64_t kActivationShare = 4;
constexpr int64_t kSmallValuesShare = 1024;
// Until a step has shown better: a weight, its gradient, and Adam's two moments.
constexpr int64_t kStatePerWeight = 4;
// The number of a run that has none yet.
constexpr int64_t kUnsent = INT64_MAX;

std::shared_ptr<const Program> program_of(const Graph& graph, int64_t id, const Sizing& sizing = {}) {
  auto program = std::make_shared<Program>(Program{id, Blob::of(encode(graph))});
  for (const GraphInput& input : graph.inputs)
    program->inputs.push_back({graph.values[input.value], input.weight, input.kept});
  for (const GraphOutput& output : graph.outputs)
    program->outputs.push_back({graph.values[output.value], output.weight});
  program->sizing = sizing;
  if (!sizing.formulas.empty()) program->port_sizing = {sizing.formulas, uses_in_ports(graph, sizing)};
  return program;
}

}  // namespace

Session& Runner::session() {
  if (failure_) fail(*failure_);
  if (session_) return *session_;
  if (!computes()) std::ignore = access(kSealingPath, F_OK);
  session_ = std::make_shared<Session>(ticket_, arithmetic_);
  if (spares_script_) session_->spare_script();
  return *session_;
}

void Runner::spare_script() {
  if (!std::exchange(spares_script_, true) && session_) session_->spare_script();
}

ValuePtr Runner::adopt(const TensorType& type, Handle handle) {
  auto value = std::make_shared<Value>(intern(Geometry::row_major(type)));
  value->resident = {session_, handle};
  value->parked = true;
  return value;
}

void Runner::synchronize() {
  if (session_) session().synchronize();
}

// Unless a budget is pinned, activations are kept for a backward pass either all or hardly any. What is deferred is
// planned with that pass, within the limit, but what is kept is an input that no plan can do without.
int64_t Runner::activation_budget(int64_t wanted_bytes, bool under_autograd) {
  const int ranks = session_ ? session_->ranks() : ticket_.ranks;
  auto on_all_ranks = [&](int64_t bytes) { return std::min(bytes, INT64_MAX / ranks) * ranks; };
  if (const auto pinned = ticket_.settings.saved_activation_bytes) return on_all_ranks(*pinned);
  const int64_t memory = on_all_ranks(ticket_.memory_bytes);
  if (!under_autograd) return memory / kActivationShare;
  const int64_t room = (memory - state_bytes_.value_or(kStatePerWeight * Cell::all_weight_bytes())) / kActivationShare;
  return wanted_bytes <= room ? room : memory / kSmallValuesShare;
}

int64_t Runner::run(Cut cut) try {
  Session& job = session();
  drop_finished();
  const auto undo = std::make_shared<const Undo>(cut);
  const Segment& segment = undo->segment();
  Sent& sent = sent_.emplace_back(Sent{kUnsent, undo, {}, std::move(cut.inputs)});
  trim_cache();
  if (!computes()) note_detour();
  auto [found, sizes] = entry_for(*undo);
  const PlanCache::Entry& entry = *found;
  if (!entry.program) return settled_;

  std::vector<Session::Input> inputs;
  for (const ValuePtr& input : sent.unsent) {
    inputs.push_back(input->resident ? Session::Input(input->resident->handle) : input->upload.value_or(Upload()));
  }
  Order order = job.prepare(entry.program, std::move(inputs), std::move(cut.scalars), cut.math);
  order.sizes = std::move(sizes);
  sent.run = order.run;
  const Session::Ran ran = job.run(order, [undo](int origin) {
    const Module* module = undo->segment().scopes.at(origin).module;
    const bool names_table =
        module != nullptr && !module->path.empty() && has(undo->segment().steps[origin]->op, Trait::kLooksUp);
    return undo->note(origin).site.describe() +
           (names_table ? concat(", in the table '", printable(module->path), '\'') : "");
  });
  if (!order.sizes.empty()) families_.note_plan(ran.plan->id, ran.plan->has_range);

  sent.inputs = order.inputs;
  std::vector<StepTrace::Port> sources;
  for (int index = 0; const ValuePtr& input : std::exchange(sent.unsent, {})) {
    if (!computes() && input->upload && !input->weight && product(input->geometry->sizes) <= Value::kMostGuessed)
      input->guess = input->upload->whole;
    input->upload.reset();
    input->parked = false;
    input->resident = {session_, order.inputs[index]};
    if (!segment.inputs[index].kept) input->resident.reset();
    sources.push_back(std::exchange(input->last_seen, {entry.id, index++}));
    ++input->runs;
  }
  for (int index = 0; index < std::ssize(order.outputs); ++index) {
    cut.outputs[index]->resident = {session_, order.outputs[index]};
    cut.outputs[index]->last_seen = {entry.id, index, true};
  }
  note_run(segment, entry.id, ran, sources);
  return settled_;
} catch (const RunFailure&) {
  throw;
} catch (const std::exception& error) {
  failure_ = error.what();
  throw;
}

std::pair<PlanCache::Entry*, Ints> Runner::entry_for(const Undo& cut) {
  const Segment& segment = cut.segment();
  PlanCache::Entry* entry = cache_.find(segment);
  if (entry != nullptr && entry->program) return {entry, {}};
  if (!computes() && !is_worth_planning(cut)) return {&cache_.use(segment), {}};
  auto [graph, member] =
      computes() ? families_.find(segment) : std::pair(build_graph(segment), std::optional<Families::Member>());
  if (!member) {
    entry = &cache_.use(segment);
    entry->program = program_of(graph, entry->id);
    return {entry, {}};
  }
  Families::Family& family = *member->family;
  entry = family.segment < 0 ? &cache_.add_family(segment) : &cache_.use_family(family.segment);
  family.segment = entry->id;
  if (!entry->program) entry->program = program_of(graph, entry->id, family.sizing);
  return {entry, std::move(member->sizes)};
}

void Runner::drop_finished() {
  for (; !sent_.empty() && !session_->may_fail(sent_.front().run); sent_.pop_front())
    settled_ = std::max(settled_, sent_.front().undo->complete_before());
}

Tape::Retraction Runner::retract(const RunFailure& failure) {
  const int64_t first = failure.is_refusal() ? sent_.back().run : failure.run;
  const auto begin = std::ranges::lower_bound(sent_, first, {}, &Sent::run);
  Tape::Retraction retraction;
  if (!failure.is_refusal()) retraction.failed = begin->undo->note(failure.origin).sequence;
  std::set<Handle> released;
  std::set<const Value*> revived;
  for (auto sent = begin; sent != sent_.end(); ++sent) {
    std::vector<ValuePtr> inputs;
    std::ranges::move(sent->undo->restore(retraction.versions, inputs), std::back_inserter(retraction.steps));
    for (size_t index = 0; index < sent->inputs.size(); ++index) {
      Value& input = *inputs[index];
      const Handle handle = sent->inputs[index];
      if (const auto whole = failure.uploads.find(handle); whole != failure.uploads.end()) {
        input.resident.reset();
        input.upload = whole->second;
      } else if (!input.producer && (!input.resident || revived.contains(&input))) {
        // The script has dropped it since. That released it, unless its last run was to take it over.
        revived.insert(&input);
        input.resident = {session_, handle};
        sent->undo->segment().inputs[index].kept ? void(released.insert(handle)) : void(released.erase(handle));
      }
    }
  }
  for (const Handle handle : released) session_->retain(handle);
  sent_.erase(begin, sent_.end());
  drop_finished();
  retraction.settled = settled_;
  return retraction;
}

bool Runner::is_worth_planning(const Undo& cut) {
  const Segment& segment = cut.segment();
  for (int step = 0; step < std::ssize(segment.steps); ++step) {
    if (cut.note(step).differentiable || segment.scopes[step].backward) return true;
  }
  return std::ranges::any_of(segment.outputs, &Segment::Output::weight) ||
         planned_without_gradients_++ < kMostPlansWithoutGradients;
}

void Runner::note_detour() {
  const auto now = std::chrono::steady_clock::now();
  const auto pause = now - std::exchange(detour_.last, now);
  if (++detour_.events > kFreeDetourEvents)
    detour_.time += std::min<decltype(detour_.time)>(pause, kLongestCountedPause);
  if (detour_.events > kMostDetourEvents || detour_.time > kLongestDetour)
    print_plan_and_exit("it goes on and on without updating its weights");
}

void Runner::note_placeholder(const Value& value) {
  // It is saving its model, which may be far larger than this machine's memory or disk.
  if (value.weight && state_bytes_) print_plan_and_exit("it reads a weight");
  note_detour();
}

void Runner::note_run(const Segment& segment, int64_t id, const Session::Ran& ran,
                      const std::vector<StepTrace::Port>& sources) {
  if (std::exchange(planner_, ran.planner) != ran.planner) {
    steps_ = {};
    least_held_.clear();
  }
  least_held_.resize(ran.held_bytes.size(), INT64_MAX);
  std::ranges::transform(ran.held_bytes, least_held_, least_held_.begin(), std::ranges::min);
  if (ran.plan->has_work) std::tie(last_plan_, last_segment_) = std::pair(ran.plan->id, id);
  steps_.note_run(id, ran.plan->id, sources);
  if (!last_plan_ || !std::ranges::any_of(segment.outputs, &Segment::Output::weight)) return;
  if (std::ranges::any_of(segment.scopes, &Scope::backward)) state_bytes_ = session().held_bytes();
  end_lap();
}

void Runner::trim_cache() {
  const std::vector<int64_t> evicted = cache_.evict(last_segment_);
  if (evicted.empty()) return;
  session().forget(evicted);
  for (const int64_t segment : evicted) {
    steps_.forget(segment);
    families_.forget(segment);
  }
}

void Runner::end_lap() {
  if (session().pass_on_correction()) steps_.give_again();
  std::optional<StepTrace> step = steps_.end_lap();
  const bool gives_up = !step && !computes() && steps_.laps() >= kMostPlannedLaps;
  if (gives_up) step = steps_.last_lap();
  if (step) step->held_bytes = least_held_;
  least_held_.clear();
  const std::shared_ptr<const KnownPlan> first = step ? session().plan_step(*step) : nullptr;
  if (computes()) return;
  detour_ = {};
  if (first && first->has_work) last_plan_ = first->id;
  if (gives_up) print_plan_and_exit("it keeps changing");
  if (step) print_plan_and_exit(nullptr);
}

std::optional<wire::DescriptionT> Runner::describe_last_plan(bool with_page) {
  return last_plan_ ? session().describe(*last_plan_, with_page) : std::nullopt;
}

void Runner::print_plan(const char* why) {
  // A process that never used the device may be a child of the script's, and so keeps quiet.
  if (!session_ || computes()) return;
  std::fputs("meshwright: nothing was computed, and the script's reads got placeholder values.\n", stderr);
  const std::optional<wire::DescriptionT> plan = describe_last_plan(ticket_.settings.wants_page);
  if (why != nullptr) {
    std::fprintf(stderr, "meshwright: the script's step has not repeated, as %s. %s\n", why,
                 plan ? "This is its last plan." : "It ran no matmul, convolution or attention to plan.");
  }
  if (!plan) return;
  std::printf("The plan has %s\n", plan->summary.c_str());
  if (ticket_.settings.purpose == Purpose::kPrintDetails) std::printf("\n%s\n", plan->details.c_str());
  std::fflush(stdout);
}

void Runner::print_plan_and_exit(const char* why) {
  print_plan(why);
  std::_Exit(0);
}

}  // namespace meshwright
