#include "ir/graph_text.h"

#include <array>

#include "base/overloaded.h"

namespace meshwright {
namespace {

constexpr ValueId kMostIds = 1 << 26;
constexpr std::array kRecomputeNames = {"auto", "never", "always"};
constexpr std::array kSourceNames = {"upload", "resident"};

void op_attributes(auto& io, auto& op) {
  io.flag("backward", op.backward);
  io.attribute("module", op.module, -1);
  io.attribute("origin", op.origin, -1);
  io.attribute("seed", op.seed_slot, -1);
}

void input_attributes(auto& io, auto& input) {
  io.flag("weight", input.weight);
  io.flag("kept", input.kept);
  io.choice("source", input.source, kSourceNames);
  io.attribute("successor", input.successor, -1);
}

void module_attributes(auto& io, auto& module) {
  io.attribute("stage", module.stage, -1);
  io.attribute("pin", module.pin);
  io.choice("recompute", module.recompute, kRecomputeNames);
}

Arg read_arg(TextReader& in, std::vector<ValueId>& inputs) {
  if (in.is_next("%") || in.is_next("_")) return inputs.push_back(read_id(in)), TensorArg{};
  if (in.is_next("{")) {
    TensorListArg list;
    in.list("{", "}", [&] { inputs.push_back(read_id(in)), ++list.count; });
    return list;
  }
  if (in.take("$")) return ScalarInput{in.read<int>()};
  if (in.is_next("[")) return in.read<Ints>();
  if (in.is_next("\"")) return in.read<std::string>();
  if (in.take("reals")) return in.read<std::vector<double>>();
  if (in.take("complex")) {
    const auto parts = in.read<std::vector<double>>();
    if (parts.size() != 2) in.refuse("two parts");
    return std::complex(parts[0], parts[1]);
  }
  for (const auto& [word, arg] :
       {std::pair("none", Arg()), {"true", true}, {"false", false}, {"device", DeviceArg{}}}) {
    if (in.take(word)) return arg;
  }
  const bool is_whole = TextReader(in).name().find_first_of(".en") == std::string_view::npos;
  return is_whole ? Arg(in.read<int64_t>()) : Arg(in.read<double>());
}

}  // namespace

void write_id(TextWriter& out, ValueId id) { out.raw(id == kNoValue ? "_" : concat('%', id)); }

ValueId read_id(TextReader& in) {
  if (in.take("_")) return kNoValue;
  in.expect("%");
  const auto id = in.read<ValueId>();
  if (id < 0 || id > kMostIds) in.refuse(concat("a number from 0 to ", kMostIds));
  return id;
}

void write_op(TextWriter& out, const Op& op, const std::function<void(ValueId)>& describe) {
  auto write_ids = [&](std::span<const ValueId> ids) {
    for (const ValueId& id : ids) out.raw(&id == ids.data() ? "" : ", "), write_id(out, id);
  };
  std::span<const ValueId> inputs = op.inputs;
  auto write_inputs = [&](size_t count) { write_ids(inputs.first(count)), inputs = inputs.subspan(count); };
  const Overloaded write_arg{
      [&](std::monostate) { out.raw("none"); },
      [&](bool flag) { out.raw(flag ? "true" : "false"); },
      [&](std::complex<double> number) {
        out.raw("complex"), out.value(std::vector{number.real(), number.imag()});
      },
      [&](const std::vector<double>& list) { out.raw("reals"), out.value(list); },
      [&](TensorArg) { write_inputs(1); },
      [&](TensorListArg list) { out.raw("{"), write_inputs(list.count), out.raw("}"); },
      [&](ScalarInput scalar) { out.raw("$"), out.value(scalar.slot); },
      [&](DeviceArg) { out.raw("device"); },
      [&](const auto& plain) { out.value(plain); },
  };
  out.space();
  write_ids(op.outputs);
  out.word("="), out.word(op.name.text()), out.raw("(");
  for (const Arg& arg : op.args) out.raw(&arg == op.args.data() ? "" : ", "), std::visit(write_arg, arg);
  out.raw(")");
  for (const ValueId id : op.outputs) {
    if (id != kNoValue) out.word(": "), describe(id);
  }
  op_attributes(out, op);
}

Op read_op(TextReader& in, const std::function<void(ValueId)>& describe) {
  Op op;
  while (!in.take("=")) op.outputs.push_back(read_id(in)), in.take(",");
  op.name = in.name();
  in.list("(", ")", [&] { op.args.push_back(read_arg(in, op.inputs)); });
  for (const ValueId id : op.outputs) {
    if (id != kNoValue) in.expect(":"), describe(id);
  }
  op_attributes(in, op);
  return op;
}

std::string to_text(const Graph& graph) {
  TextWriter out;
  auto describe = [&](ValueId id) { out.value(graph.values[id]); };
  if (graph.scalar_inputs > 0) out.word("scalars "), out.value(graph.scalar_inputs), out.end_line();
  for (const Module& module : graph.modules) {
    out.word("module "), out.value(module.path);
    module_attributes(out, module), out.end_line();
  }
  for (const GraphInput& input : graph.inputs) {
    out.word("input "), write_id(out, input.value), out.word(": "), describe(input.value);
    input_attributes(out, input), out.end_line();
  }
  for (const Op& op : graph.ops) write_op(out, op, describe), out.end_line();
  for (const GraphOutput& output : graph.outputs) {
    out.word("output "), write_id(out, output.value);
    out.flag("weight", output.weight), out.end_line();
  }
  return std::move(out).finish();
}

Graph parse_graph(std::string_view text) {
  Graph graph;
  TextReader in(text);
  auto describe = [&](ValueId id) {
    if (id == kNoValue) in.refuse("a value");
    in.value(item_at(graph.values, id));
  };
  for (; in.next_line(); in.end_line()) {
    if (in.take("scalars")) {
      in.value(graph.scalar_inputs);
    } else if (in.take("module")) {
      module_attributes(in, graph.modules.emplace_back(Module{in.read<std::string>()}));
    } else if (in.take("input")) {
      GraphInput& input = graph.inputs.emplace_back(GraphInput{read_id(in)});
      in.expect(":"), describe(input.value);
      input_attributes(in, input);
    } else if (in.take("output")) {
      in.flag("weight", graph.outputs.emplace_back(GraphOutput{read_id(in)}).weight);
    } else {
      graph.ops.push_back(read_op(in, describe));
    }
  }
  validate(graph);
  return graph;
}

}  // namespace meshwright
