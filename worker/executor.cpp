#include "worker/executor.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "ir/channels_last.h"
#include "ops/layouts.h"
#include "ops/offloading.h"
#include "ops/routing.h"
#include "worker/routing/group_router.h"
#include "worker/routing/id_router.h"

namespace meshwright {
namespace {

std::byte* bytes_of(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

// A value is partial in one way at most, on however many axes.
Reduction reduction_of(const Buffer& buffer) {
  const auto partial = std::ranges::find_if(buffer.layout, &Sbp::is_partial);
  return partial == buffer.layout.end() ? buffer.micro_batch.value_or(Sbp()).reduction : partial->reduction;
}

const Stage& stage_of(const Plan& plan, int rank) {
  const auto stage = std::ranges::find_if(plan.stages, [&](const Stage& each) { return each.mesh.contains(rank); });
  require(stage != plan.stages.end(), "the plan has no stage for rank ", rank);
  return *stage;
}

}  // namespace

Executor::Executor(Plan plan, int rank, const Target& target, Queues& queues, Sizing sizing, Offloader* offloader)
    : plan_(std::move(plan)),
      stage_(stage_of(plan_, rank)),
      rank_(rank),
      target_(target),
      queues_(queues),
      offloader_(offloader),
      input_memory_(plan_.inputs.size()),
      sizing_(std::move(sizing)) {
  for (const Binding& output : plan_.outputs) {
    const TensorType& type = plan_.buffers[output.buffer].type;
    if (type.elements() == 1 && is_floating(type.dtype) && !output.weight) marks_[output.buffer];
  }
  for (const Instruction& instruction : stage_.instructions) {
    const auto* compute = std::get_if<Compute>(&instruction.action);
    if (compute == nullptr || !ops::is<ops::Append>(compute->op)) continue;
    const Op& op = compute->op;
    const int64_t dim = ops::Append{{op}}.dim();
    growing_[op.inputs.at(0)] = {dim, plan_.buffers[op.outputs.at(0)].type.shape.at(dim)};
    grown_[op.outputs[0]] = dim;
  }
  for (const BufferId table : ops::offloaded_tables(plan_, stage_)) {
    if (const int sole = plan_.buffers[table].sole_rank(); sole >= 0 && sole != rank) continue;
    table_bytes_ += plan_.buffers[table].largest_bytes(1);
    least_cache_bytes_ += ops::least_cache_bytes(plan_.buffers[table]);
  }
  if (table_bytes_ > 0 && sizing_.formulas.empty()) foresight_.emplace(plan_, stage_, rank, target);
  if (target.can.folds_constants) constants_.emplace(plan_, stage_);
  if (target.can.copies_may_differ) copies_.emplace(stage_.mesh, rank, queues);
  for (Cursor at(stage_, plan_.micro_batches); !at.done(); at.advance())
    steps_.push_back(prepare(at.position(), at.micro_batch()));
  find_claims();
  if (!sizing_.formulas.empty()) find_resized();
}

void Executor::find_resized() {
  auto use = sizing_.uses.begin();
  auto has_uses = [&](auto& part) {
    numbers_.add(part);
    const auto first = use;
    while (use != sizing_.uses.end() && use->place < numbers_.size()) ++use;
    return use != first;
  };
  for (Buffer& buffer : plan_.buffers) resized_buffers_.push_back(has_uses(buffer));
  auto is_resized = [&](BufferId id) { return resized_buffers_[id]; };
  for (Instruction& instruction : plan_.stages.at(0).instructions) {
    resized_instructions_.push_back(has_uses(instruction) || std::ranges::any_of(instruction.reads(), is_resized) ||
                                    std::ranges::any_of(instruction.writes(), is_resized));
  }
}

void Executor::resize(const Ints& sizes) {
  if (sizing_.formulas.empty() || sizes == sizes_) return;
  require(sizing_.covers(sizes), "a run's sizes lie outside its plan's range");
  sizing_.apply(sizes_ = sizes, numbers_);
  for (auto& [key, own] : slots_) {
    if (resized_buffers_[key.first]) own = new_slot(key.first, key.second);
  }
  std::erase_if(work_, [&](const auto& entry) { return resized_instructions_[std::get<0>(entry.first)]; });
  for (Step& step : steps_) {
    if (!resized_instructions_[step.position]) continue;
    std::vector<int> claims = std::move(step.claims);
    step = prepare(step.position, step.micro_batch);
    step.claims = std::move(claims);
  }
  if (constants_) constants_->forget();
}

void Executor::connect() {
  std::vector<std::shared_ptr<const Route>> routes;
  if (copies_) routes = copies_->routes();
  for (const Step& step : steps_) {
    if (step.route) routes.push_back(step.route);
  }
  queues_.connect(routes);
}

int64_t Executor::flops() const {
  return std::transform_reduce(steps_.begin(), steps_.end(), int64_t{0}, std::plus(), [](const Step& step) {
    return step.flops * (step.router ? step.router->figures().rows : 1);
  });
}

int64_t Executor::sent_bytes() const {
  return std::transform_reduce(steps_.begin(), steps_.end(), int64_t{0}, std::plus(), [](const Step& step) {
    if (step.router) return step.router->figures().sent_bytes;
    return step.route ? static_cast<int64_t>(step.route->sent_bytes()) : 0;
  });
}

// A kernel may work in place on an operand that dies in it, wherever its result belongs.
void Executor::find_claims() {
  std::vector<bool> claimed(plan_.inputs.size());
  std::map<BufferId, int> offloaded_inputs;
  for (int index = 0; index < std::ssize(plan_.inputs); ++index) {
    if (plan_.buffers[plan_.inputs[index].buffer].offloaded) offloaded_inputs[plan_.inputs[index].buffer] = index;
  }
  auto input_under = [&](BufferId id) {
    if (!holds(id)) return -1;
    if (const auto found = offloaded_inputs.find(id); found != offloaded_inputs.end()) return found->second;
    return block_of(id) != nullptr ? block_of(id)->input : -1;
  };
  for (Step& step : steps_) {
    const Instruction& instruction = stage_.instructions[step.position];
    const auto* compute = std::get_if<Compute>(&instruction.action);
    if (compute != nullptr && compute->view) continue;
    for (const std::vector<BufferId>& buffers : {instruction.writes(), instruction.dying}) {
      for (const BufferId id : buffers) {
        const int input = input_under(id);
        if (input < 0 || plan_.inputs.at(input).kept || claimed[input]) continue;
        claimed[input] = true;
        step.claims.push_back(input);
      }
    }
  }
}

std::optional<int64_t> Executor::grown_along(BufferId output) const {
  const auto found = grown_.find(output);
  return found == grown_.end() ? std::nullopt : std::optional(found->second);
}

Mark Executor::take_mark(BufferId output) {
  const auto found = marks_.find(output);
  return found == marks_.end() ? nullptr : std::move(found->second);
}

const at::Tensor* Executor::early_result(BufferId output) const {
  return finished_.contains(output) ? &slots_.at({output, 0}).tensor : nullptr;
}

const Block* Executor::block_of(BufferId buffer) const {
  return plan_.buffers[buffer].block < 0 ? nullptr : &stage_.blocks.at(plan_.buffers[buffer].block);
}

// Null for an absent operand, and for a buffer on other ranks.
Slot* Executor::slot(BufferId buffer, int micro_batch) {
  if (buffer == kNoValue || !holds(buffer)) return nullptr;
  const std::pair key(buffer, plan_.buffers[buffer].micro_batch ? micro_batch : 0);
  const auto known = slots_.find(key);
  return &(known != slots_.end() ? known : slots_.emplace(key, new_slot(buffer, key.second)).first)->second;
}

Slot Executor::new_slot(BufferId buffer, int micro_batch) {
  const Block* block = block_of(buffer);
  std::byte* const* base = block == nullptr ? nullptr : (block->input < 0 ? &arena_ : &input_memory_.at(block->input));
  return {plan_.buffers[buffer], {rank_, micro_batch, plan_.micro_batches}, block, base, target_};
}

std::pair<int, int> Executor::key_of(int position, int micro_batch) const {
  return {position, plan_.buffers[stage_.instructions[position].writes().at(0)].micro_batch ? micro_batch : 0};
}

std::optional<Queues::Receipt>& Executor::receipt(int position, int micro_batch) {
  return running_[key_of(position, micro_batch)];
}

void Executor::await(std::optional<Queues::Receipt>& receipt) {
  if (receipt) queues_.wait(*std::exchange(receipt, std::nullopt));
}

Executor::Step Executor::prepare(int position, int micro_batch) {
  const Instruction& instruction = stage_.instructions[position];
  Step step{.position = position, .micro_batch = micro_batch};
  for (const BufferId id : instruction.dying) {
    if (holds(id) && (plan_.buffers[id].micro_batch || micro_batch == plan_.micro_batches - 1))
      step.dying.push_back(slot(id, micro_batch));
  }
  const auto* compute = std::get_if<Compute>(&instruction.action);
  for (const BufferId id : instruction.writes()) {
    if (compute != nullptr && marks_.contains(id)) step.marked.push_back(id);
    if (!holds(id) || block_of(id) == nullptr || (compute != nullptr && compute->view)) continue;
    const Block& block = *block_of(id);
    const size_t room = block.input < 0 ? block.bytes : slot(plan_.inputs.at(block.input).buffer, 0)->bytes();
    require(slot(id, micro_batch)->bytes() <= room, "the plan's block for ", plan_.buffers[id].type,
            " is too small on rank ", rank_);
  }
  step.run = std::visit([&](const auto& action) { return prepare(action, step); }, instruction.action);
  if (constants_ && compute != nullptr) {
    std::vector<Slot*> results;
    for (const BufferId id : compute->op.outputs) results.push_back(slot(id, micro_batch));
    step.run = constants_->fold(position, *compute, results, std::move(step.run));
  }
  return step;
}

Executor::Work& Executor::work_for(const Compute& compute, int position, Seat seat) {
  // The operands' shapes follow from the loops'. A fused op or a copy has no loops, and takes any shapes.
  const auto [entry, added] = work_.try_emplace(
      {position, has(compute.op, Trait::kPositional) ? seat.micro_batch : 0, compute.loops.local_shape(seat)});
  Work& work = entry->second;
  if (added) work = {compute.share(seat), seat};
  if (const int sole = ops::sole_rank(plan_.buffers, compute.op); sole >= 0) work.share.idle = sole != rank_;
  return work;
}

// A rank without rows still takes those of others, unless its share of another loop is empty, as theirs then is.
void Executor::route_rows(const Compute& compute, Step& step) {
  const std::optional<int> axis = ops::routed_axis(plan_.buffers, compute.op);
  if (!axis) return;
  const KernelSpec spec{plan_.buffers, compute.op, {rank_, step.micro_batch, plan_.micro_batches}, target_};
  if (const auto grouped = ops::as<ops::Grouped>(compute.op)) {
    step.flops = grouped->row_flops(spec.input_shape(0), spec.input_shape(1));
    if (step.flops == 0) return;
    step.router = std::make_shared<GroupRouter>(spec, *axis, queues_);
  } else {
    step.router = std::make_shared<IdRouter>(spec, *axis, queues_);
  }
  step.route = step.router->widest_route();
}

std::function<void(Scalars)> Executor::prepare(const Compute& compute, Step& step) {
  const int micro_batch = step.micro_batch;
  Work& work = work_for(compute, step.position, {rank_, micro_batch, plan_.micro_batches});
  step.flops = work.share.flops;
  route_rows(compute, step);
  if (ops::has_offloaded_operands(plan_, compute.op) &&
      (!work.share.idle || plan_.buffers[compute.op.outputs.at(0)].offloaded))
    return prepare_offloaded(compute, work, step);
  std::vector<Slot*> sources;
  std::vector<Slot*> targets;
  for (const BufferId id : compute.op.inputs) sources.push_back(slot(id, micro_batch));
  for (const BufferId id : compute.op.outputs) targets.push_back(slot(id, micro_batch));
  if (has(compute.op, Trait::kAccumulates)) sources.push_back(targets.at(0));

  if (work.share.idle && !step.router) {
    if (has(compute.op, Trait::kAccumulates) && micro_batch > 0) return [](Scalars) {};
    return [this, &outputs = compute.op.outputs, targets](Scalars) {
      for (size_t index = 0; index < outputs.size(); ++index) {
        if (targets[index] == nullptr) continue;
        const Buffer& buffer = plan_.buffers[outputs[index]];
        const at::Tensor& tensor = targets[index]->make();
        queues_.mover().fill_neutral({bytes_of(tensor), tensor.nbytes()}, buffer.type.dtype, reduction_of(buffer));
      }
    };
  }
  return [this, &work, sources, targets, dying = step.dying, view = compute.view, router = step.router,
          fills = fills_results(compute.op)](Scalars scalars) {
    const Op& op = work.share.op;
    Kernel& kernel = work.kernel;
    blaming(op, [&] {
      if (!kernel) kernel = make_kernel({plan_.buffers, op, work.seat, target_, &work.copies_differ});
      Tensors inputs;
      inputs.reserve(sources.size() + (fills ? targets.size() : 0));
      for (const Slot* source : sources) inputs.push_back(source == nullptr ? at::Tensor() : source->tensor);
      if (view) return targets[0]->borrow(std::move(kernel(inputs, scalars).at(0)));
      if (fills) {
        for (Slot* target : targets) inputs.push_back(target->make());
        return void(kernel(inputs, scalars));
      }
      for (Slot* gone : dying) gone->tensor.reset();  // So that the kernel may overwrite them.
      const auto routed = [&](Tensors& operands, Scalars numbers) { return router->run(kernel, operands, numbers); };
      router ? compute_into(routed, inputs, scalars, targets) : compute_into(kernel, inputs, scalars, targets);
      for (size_t index = 0; work.copies_differ && index < targets.size(); ++index) {
        if (targets[index] != nullptr)
          copies_.value().equalise(plan_.buffers[op.outputs[index]], targets[index]->tensor);
      }
    });
  };
}

std::function<void(Scalars)> Executor::prepare(const Wait& wait, const Step& step) {
  if (!crosses_tiers(std::get<Boxing>(stage_.instructions.at(wait.instruction).action).kind))
    return [this, &running = receipt(wait.instruction, step.micro_batch)](Scalars) { await(running); };
  return [&crossing = crossing_[key_of(wait.instruction, step.micro_batch)]](Scalars) {
    if (crossing.ended.valid()) crossing.ended.get();
    crossing.copies.clear();
  };
}

std::function<void(Scalars)> Executor::prepare(const Boxing& boxing, Step& step) {
  if (crosses_tiers(boxing.kind)) return prepare_crossing(boxing, step);
  const int position = step.position;
  const int micro_batch = step.micro_batch;
  const auto route = std::make_shared<const Route>(plan_.buffers, boxing, Seat{rank_, micro_batch, plan_.micro_batches},
                                                   queues_.style());
  if (communicates(boxing.kind)) step.route = route;
  std::vector<std::tuple<Slot*, Slot*, at::MemoryFormat>> ends;
  for (const auto& [from, to] : boxing.conversions) {
    const bool images = moves_channels_last(plan_.buffers[from], plan_.buffers[to]);
    ends.emplace_back(slot(from, micro_batch), slot(to, micro_batch),
                      images ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous);
  }
  const bool last = position + 1 == std::ssize(stage_.instructions);
  const auto* next = last ? nullptr : std::get_if<Wait>(&stage_.instructions[position + 1].action);
  const bool awaited_next = next != nullptr && next->instruction == position && !boxing.joins_stages();
  const bool waits = boxing.window > 0 && micro_batch >= boxing.window && holds(boxing.conversions[0].from);
  auto* earlier = waits ? &receipt(position, micro_batch - boxing.window) : nullptr;
  const Block* block = boxing.scratch_block < 0 ? nullptr : &stage_.blocks.at(boxing.scratch_block);
  const auto scratch_bytes = static_cast<int64_t>(route->scratch_bytes());
  if (block != nullptr && block->bytes < scratch_bytes) block = nullptr;

  return [=, this, &boxing, &running = receipt(position, micro_batch)](Scalars) {
    if (earlier != nullptr) await(*earlier);
    // While the queue holds a source, no kernel will overwrite it.
    const auto held = std::make_shared<Tensors>();
    auto hold = [&](const at::Tensor& tensor) { return bytes_of(held->emplace_back(tensor)); };
    Route::Memory memory;
    memory.scratch = block != nullptr ? arena_ + block->offset_in(micro_batch)
                                      : hold(at::empty(scratch_bytes, target_.options(at::kByte)));
    for (const auto& [from, to, order] : ends) {
      memory.sources.push_back(from == nullptr ? nullptr : hold(from->tensor.contiguous(order)));
      memory.results.push_back(to == nullptr ? nullptr : hold(to->make()));
    }
    if (!communicates(boxing.kind)) return route->run_locally(memory, queues_.mover());
    running = queues_.submit(
        {route, std::move(memory), held, observer_ == nullptr ? nullptr : observer_->on_transfer_end()}, !awaited_next);
  };
}

at::Tensor Executor::take_output(BufferId buffer, const Tensors& inputs) {
  const at::Tensor& tensor = slot(buffer, 0)->tensor;
  const Block* block = block_of(buffer);
  auto copy = [&] {
    take_mark(buffer);
    return tensor.clone(at::MemoryFormat::Contiguous);
  };
  if (tensor.numel() > 0 && grown_.contains(buffer)) return tensor;
  if (block == nullptr) return tensor.is_contiguous() ? tensor : copy();
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.options());
  // A piece that is smaller than the plan's largest may not be as easy to view.
  std::byte* start = block->input < 0 ? arena_ + block->offset : input_memory_[block->input];
  if (bytes_of(tensor) != start || !tensor.is_contiguous()) return copy();
  return block->input < 0 ? tensor : tensor_in(inputs[block->input].storage(), tensor.sizes(), tensor.scalar_type());
}

Tensors Executor::run(Tensors inputs, Scalars scalars, std::byte* arena, RunObserver* observer) {
  require(inputs.size() == plan_.inputs.size(), "a run has the wrong number of inputs");
  arena_ = arena;
  observer_ = observer;
  finished_.clear();
  if (foresight_) foresight_->note_tables(inputs);
  if (constants_) constants_->begin_run(scalars);
  queues_.expect_sends(stage_.send_order);
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Binding& input = plan_.inputs[index];
    Slot* home = slot(input.buffer, 0);
    if (home == nullptr) continue;
    input_memory_[index] = bytes_of(inputs[index]);
    home->borrow(inputs[index]);
    // So that its room in the tier is free once it has been fetched.
    if (plan_.buffers[input.buffer].offloaded) inputs[index].reset();
    // A tensor of its own over the same memory is one that a kernel can find itself alone with.
    if (!input.kept && home->has_place() && !growing_.contains(input.buffer)) home->make();
  }
  for (const Step& step : steps_) {
    if (observer != nullptr) {
      observer->begin(&stage_.instructions[step.position], step.position, step.micro_batch);
      for (const int input : step.claims) observer->claim(input_memory_[input]);
    }
    step.run(scalars);
    for (const BufferId id : step.marked) {
      marks_[id] = queues_.mark();
      if (step.micro_batch == plan_.micro_batches - 1) finished_.insert(id);
    }
    for (Slot* gone : step.dying) gone->tensor.reset();
  }
  if (observer != nullptr) observer->begin(nullptr, 0, 0);
  queues_.drain();
  if (constants_) constants_->end_run();
  for (size_t index = 0; observer != nullptr && index < inputs.size(); ++index) {
    if (!plan_.inputs[index].kept) observer->claim(input_memory_[index]);
  }
  Tensors outputs;
  for (const Binding& output : plan_.outputs) {
    outputs.push_back(holds(output.buffer) ? take_output(output.buffer, inputs) : at::Tensor());
  }
  for (const auto* bindings : {&plan_.inputs, &plan_.outputs}) {
    for (const Binding& binding : *bindings) {
      if (Slot* home = slot(binding.buffer, 0)) home->tensor.reset();
    }
  }
  return outputs;
}

}  // namespace meshwright
