#include "ir/wire.h"

#include <limits>

#include "base/overloaded.h"
#include "ir_generated.h"

namespace meshwright {
namespace {

using Builder = flatbuffers::FlatBufferBuilder;

template <class Items, class Convert>
auto each(const Items& items, Convert convert) {
  std::vector<decltype(convert(*items.begin()))> converted;
  converted.reserve(items.size());
  for (const auto& item : items) converted.push_back(convert(item));
  return converted;
}

template <class T>
std::vector<T> plain(const flatbuffers::Vector<T>* items) {
  return items == nullptr ? std::vector<T>() : std::vector<T>(items->begin(), items->end());
}

template <class Enum>
Enum checked(uint8_t raw, Enum last) {
  require(raw <= static_cast<uint8_t>(last), "a message holds an unknown enumerator");
  return static_cast<Enum>(raw);
}

flatbuffers::Offset<wire::Type> write(Builder& builder, const TensorType& type) {
  return wire::CreateTypeDirect(builder, static_cast<uint8_t>(type.dtype), &type.shape);
}

TensorType read(const wire::Type* type) { return {static_cast<DType>(type->dtype()), plain(type->shape())}; }

Sbp read(const wire::Sbp* sbp) {
  return {checked(sbp->kind(), Sbp::Kind::kPartial),
          checked(sbp->reduction(), Reduction::kMin),
          sbp->sole(),
          sbp->dim(),
          sbp->outer(),
          sbp->extent()};
}

flatbuffers::Offset<wire::Arg> write(Builder& builder, const Arg& arg) {
  wire::ArgT flat;
  flat.kind = static_cast<wire::ArgKind>(arg.index());  // ArgKind lists Arg's alternatives in order.
  std::visit(Overloaded{
                 [&](bool flag) { flat.integer = flag ? 1 : 0; },
                 [&](int64_t number) { flat.integer = number; },
                 [&](double number) { flat.real = number; },
                 [&](std::complex<double> number) { flat.real = number.real(), flat.imaginary = number.imag(); },
                 [&](const std::string& text) { flat.text = text; },
                 [&](const Ints& list) { flat.ints = list; },
                 [&](const std::vector<double>& list) { flat.reals = list; },
                 [&](TensorListArg list) { flat.integer = list.count; },
                 [&](ScalarInput scalar) { flat.integer = scalar.slot; },
                 [](const auto&) {},
             },
             arg);
  return wire::CreateArg(builder, &flat);
}

Arg read(const wire::Arg* arg) {
  switch (arg->kind()) {
    case wire::ArgKind::None:
      return {};
    case wire::ArgKind::Bool:
      return arg->integer() != 0;
    case wire::ArgKind::Int:
      return arg->integer();
    case wire::ArgKind::Real:
      return arg->real();
    case wire::ArgKind::Complex:
      return std::complex<double>(arg->real(), arg->imaginary());
    case wire::ArgKind::Text:
      return flatbuffers::GetString(arg->text());
    case wire::ArgKind::Ints:
      return plain(arg->ints());
    case wire::ArgKind::Reals:
      return plain(arg->reals());
    case wire::ArgKind::Tensor:
      return TensorArg{};
    case wire::ArgKind::TensorList:
      return TensorListArg{static_cast<int>(arg->integer())};
    case wire::ArgKind::ScalarInput:
      return ScalarInput{static_cast<int>(arg->integer())};
    case wire::ArgKind::Device:
      return DeviceArg{};
  }
  fail("an op has an argument of an unknown kind");
}

flatbuffers::Offset<wire::Op> write(Builder& builder, const Op& op) {
  const auto args = each(op.args, [&](const Arg& arg) { return write(builder, arg); });
  return wire::CreateOp(builder, builder.CreateSharedString(op.name.text()), builder.CreateVector(args),
                        builder.CreateVector(op.inputs), builder.CreateVector(op.outputs), op.seed_slot, op.origin,
                        op.module, op.backward);
}

Op read(const wire::Op* op) {
  return {op->name()->str(),   each(*op->args(), [](const wire::Arg* arg) { return read(arg); }),
          plain(op->inputs()), plain(op->outputs()),
          op->seed_slot(),     op->origin(),
          op->module_(),       op->backward()};
}

flatbuffers::Offset<wire::Module> write(Builder& builder, const Module& module) {
  return wire::CreateModuleDirect(builder, module.path.c_str(), module.stage, module.pin.c_str(),
                                  static_cast<uint8_t>(module.recompute));
}

Module read(const wire::Module* module) {
  return {module->path()->str(), module->stage(), module->pin()->str(),
          checked(module->recompute(), Recompute::kAlways)};
}

wire::Sbp flatten(const Sbp& sbp) {
  return {
      static_cast<uint8_t>(sbp.kind), static_cast<uint8_t>(sbp.reduction), sbp.sole, sbp.dim, sbp.outer, sbp.extent};
}

flatbuffers::Offset<wire::Buffer> write(Builder& builder, const Buffer& buffer) {
  const wire::PlacementT placement = to_wire(buffer.placement());
  const wire::Sbp micro_batch = flatten(buffer.micro_batch.value_or(Sbp()));
  return wire::CreateBufferDirect(builder, write(builder, buffer.type), wire::CreatePlacement(builder, &placement),
                                  buffer.micro_batch ? &micro_batch : nullptr,
                                  buffer.strides.empty() ? nullptr : &buffer.strides, buffer.block, buffer.offloaded);
}

Buffer read(const wire::Buffer* buffer) {
  wire::PlacementT flat;
  buffer->placement()->UnPackTo(&flat);
  Placement placement = from_wire(flat);
  return {read(buffer->type()),
          std::move(placement.layout),
          std::move(placement.mesh),
          buffer->micro_batch() == nullptr ? std::nullopt : std::optional(read(buffer->micro_batch())),
          plain(buffer->strides()),
          buffer->block(),
          buffer->offloaded()};
}

flatbuffers::Offset<wire::Instruction> write(Builder& builder, const Instruction& instruction) {
  const Overloaded write_action{
      [&](const Compute& compute) {
        const auto sizes = each(compute.size_args, [](SizeArg s) { return wire::SizeArg(s.factor, s.arg, s.element); });
        return wire::CreateComputeDirect(builder, write(builder, compute.op), write(builder, compute.loops), &sizes,
                                         compute.flops, compute.view, compute.seconds)
            .Union();
      },
      [&](const Boxing& boxing) {
        const auto pairs = each(boxing.conversions, [](Conversion c) { return wire::Conversion(c.from, c.to); });
        return wire::CreateBoxingDirect(builder, static_cast<uint8_t>(boxing.kind), boxing.axis, &pairs, boxing.lane,
                                        boxing.window, boxing.scratch_block)
            .Union();
      },
      [&](const Wait& wait) { return wire::CreateWait(builder, wait.instruction).Union(); },
  };
  const auto kind = static_cast<wire::Action>(instruction.action.index() + 1);
  return wire::CreateInstructionDirect(builder, kind, std::visit(write_action, instruction.action), &instruction.dying,
                                       instruction.last_micro_batch_only);
}

Instruction read(const wire::Instruction* flat) {
  Instruction instruction{{}, plain(flat->dying()), flat->last_micro_batch_only()};
  if (const auto* compute = flat->action_as_Compute()) {
    auto size_arg = [](const wire::SizeArg* size) { return SizeArg{size->factor(), size->arg(), size->element()}; };
    instruction.action = Compute{read(compute->op()), read(compute->loops()), each(*compute->size_args(), size_arg),
                                 compute->flops(),    compute->view(),        compute->seconds()};
  } else if (const auto* boxing = flat->action_as_Boxing()) {
    auto conversion = [](const wire::Conversion* pair) { return Conversion{pair->from(), pair->to()}; };
    instruction.action = Boxing{checked(boxing->kind(), BoxingKind::kOffload),
                                boxing->axis(),
                                each(*boxing->conversions(), conversion),
                                boxing->lane(),
                                boxing->window(),
                                boxing->scratch_block()};
  } else if (const auto* wait = flat->action_as_Wait()) {
    instruction.action = Wait{wait->instruction()};
  } else {
    fail("a plan has an instruction of an unknown kind");
  }
  return instruction;
}

Stage read(const wire::Stage* stage) {
  return {{plain(stage->axes()), stage->first()},
          each(*stage->instructions(), [](const wire::Instruction* instruction) { return read(instruction); }),
          each(*stage->passes(),
               [](const wire::Pass* pass) {
                 return Pass{pass->begin(), pass->end(), pass->micro_batch()};
               }),
          each(*stage->blocks(),
               [](const wire::Block* block) {
                 return Block{block->bytes(), block->offset(), block->copies(), block->input()};
               }),
          stage->arena_bytes(),
          stage->scratch_bytes(),
          plain(stage->send_order())};
}

template <class Root>
Bytes finish(Builder& builder, flatbuffers::Offset<Root> root) {
  builder.Finish(root);
  const auto bytes = std::as_bytes(std::span(builder.GetBufferPointer(), builder.GetSize()));
  return {bytes.begin(), bytes.end()};
}

template <class Root>
const Root& open(std::span<const std::byte> bytes, const char* what) {
  constexpr int kMaxDepth = 16;
  constexpr size_t kLargest = size_t{1} << 30;
  require(bytes.size() <= kLargest, "the ", what, " takes ", bytes.size() >> 20, " MiB, and the limit is ",
          kLargest >> 20);
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), kMaxDepth,
                                 std::numeric_limits<int32_t>::max());
  require(verifier.VerifyBuffer<Root>(nullptr), "the encoded ", what, " is damaged");
  const Root& root = *flatbuffers::GetRoot<Root>(bytes.data());
  require(root.version() == kWireVersion, "the ", what, " has version ", root.version(), ", not ", kWireVersion);
  return root;
}

constexpr auto kRead = [](const auto* flat) { return read(flat); };

}  // namespace

Bytes encode(const Graph& graph) {
  Builder builder;
  auto write_item = [&](const auto& item) { return write(builder, item); };
  const auto values = each(graph.values, write_item);
  const auto ops = each(graph.ops, write_item);
  const auto modules = each(graph.modules, write_item);
  const auto inputs = each(graph.inputs, [](const GraphInput& input) {
    return wire::GraphInput(input.value, input.successor, static_cast<uint8_t>(input.source), input.weight, input.kept);
  });
  const auto outputs =
      each(graph.outputs, [](GraphOutput out) { return wire::Binding(out.value, out.weight, true, -1); });
  return finish(builder, wire::CreateGraphDirect(builder, kWireVersion, &values, &inputs, &ops, &outputs,
                                                 graph.scalar_inputs, &modules));
}

Graph decode_graph(std::span<const std::byte> bytes) {
  const auto& flat = open<wire::Graph>(bytes, "graph");
  auto read_input = [](const wire::GraphInput* input) {
    return GraphInput{input->value(), checked(input->source(), GraphInput::Source::kResident), input->weight(),
                      input->kept(), input->successor()};
  };
  auto read_output = [](const wire::Binding* output) { return GraphOutput{output->id(), output->weight()}; };
  Graph graph{each(*flat.values(), kRead), each(*flat.inputs(), read_input),
              each(*flat.ops(), kRead),    each(*flat.outputs(), read_output),
              flat.scalar_inputs(),        each(*flat.modules(), kRead)};
  validate(graph);
  return graph;
}

Bytes encode(const Plan& plan, size_t stage) {
  Builder builder;
  auto write_item = [&](const auto& item) { return write(builder, item); };
  const Stage& own = plan.stages.at(stage);
  const auto buffers = each(plan.buffers, write_item);
  const auto instructions = each(own.instructions, write_item);
  const auto passes = each(own.passes, [](Pass pass) { return wire::Pass(pass.begin, pass.end, pass.micro_batch); });
  const auto blocks =
      each(own.blocks, [](Block block) { return wire::Block(block.bytes, block.offset, block.copies, block.input); });
  const std::vector stages = {wire::CreateStageDirect(builder, &own.mesh.axes, own.mesh.first, &instructions, &passes,
                                                      &blocks, own.arena_bytes, own.scratch_bytes, &own.send_order)};
  auto bind = [](const Binding& binding) {
    return wire::Binding(binding.buffer, binding.weight, binding.kept, binding.cast_of);
  };
  const auto inputs = each(plan.inputs, bind);
  const auto outputs = each(plan.outputs, bind);
  return finish(
      builder, wire::CreatePlanDirect(builder, kWireVersion, plan.micro_batches, &buffers, &inputs, &stages, &outputs));
}

Plan decode_plan(std::span<const std::byte> bytes) {
  const auto& flat = open<wire::Plan>(bytes, "plan");
  auto bind = [](const wire::Binding* item) {
    return Binding{item->id(), item->weight(), item->kept(), item->cast_of()};
  };
  return {flat.micro_batches(), each(*flat.buffers(), kRead), each(*flat.inputs(), bind), each(*flat.stages(), kRead),
          each(*flat.outputs(), bind)};
}

wire::TypeT to_wire(const TensorType& type) {
  wire::TypeT flat;
  flat.dtype = static_cast<uint8_t>(type.dtype);
  flat.shape = type.shape;
  return flat;
}

TensorType from_wire(const wire::TypeT& type) {
  const auto dtype = static_cast<DType>(type.dtype);
  require(is_known(dtype) && std::ranges::all_of(type.shape, [](int64_t size) { return size >= 0; }),
          "a tensor's type is malformed");
  return {dtype, type.shape};
}

wire::PlacementT to_wire(const Placement& placement) {
  wire::PlacementT flat;
  flat.axes = placement.mesh.axes;
  flat.first = placement.mesh.first;
  flat.layout = each(placement.layout, flatten);
  return flat;
}

Placement from_wire(const wire::PlacementT& placement) {
  return {{placement.axes, placement.first}, each(placement.layout, [](const wire::Sbp& sbp) { return read(&sbp); })};
}

std::vector<wire::Scalar> to_wire(const std::vector<Scalar>& scalars) {
  return each(scalars, [](const Scalar& scalar) {
    const auto kind = static_cast<uint8_t>(scalar.index());
    return std::visit(Overloaded{
                          [&](double real) { return wire::Scalar(kind, 0, real, 0); },
                          [&](std::complex<double> both) { return wire::Scalar(kind, 0, both.real(), both.imag()); },
                          [&](auto whole) { return wire::Scalar(kind, whole, 0, 0); },
                      },
                      scalar);
  });
}

std::vector<Scalar> from_wire(const std::vector<wire::Scalar>& scalars) {
  return each(scalars, [](const wire::Scalar& scalar) -> Scalar {
    switch (scalar.kind()) {
      case 0:
        return scalar.integer() != 0;
      case 1:
        return scalar.integer();
      case 2:
        return scalar.real();
      default:
        return std::complex<double>(scalar.real(), scalar.imaginary());
    }
  });
}

}  // namespace meshwright
