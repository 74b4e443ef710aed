#include "ir/plan_text.h"

#include <algorithm>

namespace meshwright {
namespace {

constexpr size_t kBoxingKinds = static_cast<size_t>(BoxingKind::kOffload) + 1;

void buffer_attributes(auto& io, auto& buffer, const Mesh& usual) {
  io.attribute("mesh", buffer.mesh, usual);
  io.attribute("layout", buffer.layout, Layout(buffer.mesh.axes.size()));
  io.attribute("micro_batch", buffer.micro_batch);
  io.attribute("strides", buffer.strides);
  io.attribute("block", buffer.block, -1);
  io.flag("offloaded", buffer.offloaded);
}

void compute_attributes(auto& io, auto& compute) {
  io.flag("view", compute.view);
  io.attribute("flops", compute.flops);
  io.attribute("seconds", compute.seconds);
}

void boxing_attributes(auto& io, auto& boxing) {
  io.attribute("axis", boxing.axis);
  io.attribute("lane", boxing.lane);
  io.attribute("window", boxing.window);
  io.attribute("scratch_block", boxing.scratch_block, -1);
}

void instruction_attributes(auto& io, auto& instruction) {
  io.flag("last_micro_batch_only", instruction.last_micro_batch_only);
  io.attribute("dying", instruction.dying);
}

void stage_attributes(auto& io, auto& stage) {
  io.attribute("arena", stage.arena_bytes);
  io.attribute("scratch", stage.scratch_bytes);
  io.attribute("send_order", stage.send_order);
}

void block_attributes(auto& io, auto& block) {
  io.attribute("bytes", block.bytes);
  io.attribute("offset", block.offset);
  io.attribute("copies", block.copies, 1);
  io.attribute("input", block.input, -1);
}

void pass_attributes(auto& io, auto& pass) {
  io.attribute("begin", pass.begin);
  io.attribute("end", pass.end);
  io.attribute("micro_batch", pass.micro_batch);
}

void binding_attributes(auto& io, auto& binding) {
  io.flag("weight", binding.weight);
  io.flag("kept", binding.kept);
  io.attribute("cast_of", binding.cast_of, -1);
}

}  // namespace

void PlanWriter::describe(const Buffer& buffer) {
  out.value(buffer.type);
  buffer_attributes(out, buffer, mesh_);
}

void PlanWriter::write_header() {
  if (plan_.micro_batches != 1) out.word("micro_batches "), out.value(plan_.micro_batches), out.end_line();
}

void PlanWriter::write_stage(const Stage& stage) {
  out.word("stage "), out.value(mesh_ = stage.mesh);
  stage_attributes(out, stage), out.end_line();
}

void PlanWriter::write_bindings(std::string_view kind, const std::vector<Binding>& bindings) {
  for (const Binding& binding : bindings) {
    out.word(kind), out.space(), write_id(out, binding.buffer);
    if (&bindings == &plan_.inputs) out.word(": "), describe(plan_.buffers[binding.buffer]);
    binding_attributes(out, binding), out.end_line();
  }
}

void PlanWriter::write(const Compute& compute) {
  write_op(out, compute.op, [&](BufferId id) { describe(plan_.buffers[id]); });
  compute_attributes(out, compute);
  for (const SizeArg& size : compute.size_args)
    out.attribute("size_arg", std::vector{size.factor, size.arg, size.element});
  if (compute.loops != Buffer{.mesh = mesh_}) out.word("loops "), describe(compute.loops);
}

void PlanWriter::write(const Boxing& boxing) {
  out.word(name_of(boxing.kind));
  for (const Conversion& each : boxing.conversions) {
    out.raw(&each == boxing.conversions.data() ? " " : ", ");
    write_id(out, each.from), out.word("-> "), write_id(out, each.to), out.word(": ");
    describe(plan_.buffers[each.to]);
  }
  boxing_attributes(out, boxing);
}

void PlanWriter::write(const Wait& wait) { out.word("wait "), out.value(wait.instruction); }

Stage& PlanReader::stage() {
  if (plan.stages.empty()) in.refuse("a stage");
  return plan.stages.back();
}

void PlanReader::describe(Buffer& buffer) {
  in.value(buffer.type);
  buffer_attributes(in, buffer, stage().mesh);
}

void PlanReader::describe(BufferId id) {
  if (id == kNoValue) in.refuse("a buffer");
  describe(item_at(plan.buffers, id));
}

bool PlanReader::read_declaration() {
  if (in.take("micro_batches")) {
    in.value(plan.micro_batches);
  } else if (in.take("stage")) {
    stage_attributes(in, plan.stages.emplace_back(Stage{in.read<Mesh>()}));
  } else if (in.take("input")) {
    Binding& input = plan.inputs.emplace_back(Binding{read_id(in)});
    in.expect(":"), describe(input.buffer);
    binding_attributes(in, input);
  } else if (in.take("output")) {
    binding_attributes(in, plan.outputs.emplace_back(Binding{read_id(in)}));
  } else if (in.take("block")) {
    if (in.read<size_t>() != stage().blocks.size()) in.refuse("blocks in their order");
    block_attributes(in, stage().blocks.emplace_back());
  } else if (in.take("pass")) {
    pass_attributes(in, stage().passes.emplace_back());
  } else {
    return false;
  }
  return true;
}

Compute PlanReader::read_compute() {
  Compute compute{read_op(in, [&](BufferId id) { describe(id); }), {.mesh = stage().mesh}};
  compute_attributes(in, compute);
  while (in.take("size_arg=")) {
    const auto numbers = in.read<std::vector<int>>();
    if (numbers.size() != 3) in.refuse("a factor, an argument and an element");
    compute.size_args.push_back({numbers[0], numbers[1], numbers[2]});
  }
  if (in.take("loops")) describe(compute.loops);
  return compute;
}

std::optional<Boxing> PlanReader::read_boxing() {
  for (size_t kind = 0; kind < kBoxingKinds; ++kind) {
    Boxing boxing{static_cast<BoxingKind>(kind)};
    if (!in.take(name_of(boxing.kind))) continue;
    do {
      Conversion& conversion = boxing.conversions.emplace_back(Conversion{read_id(in)});
      in.expect("->"), conversion.to = read_id(in);
      in.expect(":"), describe(conversion.to);
    } while (in.take(","));
    boxing_attributes(in, boxing);
    return boxing;
  }
  return std::nullopt;
}

std::string to_text(const Plan& plan) {
  PlanWriter writer(plan);
  TextWriter& out = writer.out;
  writer.write_header();
  for (const Stage& stage : plan.stages) {
    writer.write_stage(stage);
    if (&stage == plan.stages.data()) writer.write_inputs();
    for (int position = 0; const Instruction& instruction : stage.instructions) {
      out.value(position++), out.raw(":");
      std::visit([&](const auto& action) { writer.write(action); }, instruction.action);
      instruction_attributes(out, instruction), out.end_line();
    }
    for (const Pass& pass : stage.passes) out.word("pass"), pass_attributes(out, pass), out.end_line();
    for (int number = 0; const Block& block : stage.blocks)
      out.word("block "), out.value(number++), block_attributes(out, block), out.end_line();
  }
  writer.write_outputs();
  return std::move(out).finish();
}

Plan parse_plan(std::string_view text) {
  PlanReader reader(text);
  for (TextReader& in = reader.in; in.next_line(); in.end_line()) {
    if (reader.read_declaration()) continue;
    if (reader.plan.stages.empty()) in.refuse("a stage");
    std::vector<Instruction>& instructions = reader.plan.stages.back().instructions;
    if (in.read<size_t>() != instructions.size()) in.refuse("instructions in their order");
    in.expect(":");
    if (in.take("wait")) {
      instructions.push_back({Wait{in.read<int>()}});
    } else if (std::optional<Boxing> boxing = reader.read_boxing()) {
      instructions.push_back({std::move(*boxing)});
    } else {
      instructions.push_back({reader.read_compute()});
    }
    instruction_attributes(in, instructions.back());
  }
  return std::move(reader.plan);
}

}  // namespace meshwright
