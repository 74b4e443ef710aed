// Stands in for a one-rank daemon. It runs each graph that a script sends op by op, and checks every signature of
// every op: the pieces, computed apart and put together, must equal the op's whole result. When the script leaves, it
// prints each rule's name and how many signatures of it, other than all-broadcast, it has checked.
//
// Usage: rule_checker SECRET_FILE. The first line of output is the address to attach to.
#include <ATen/ops/allclose.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/randint.h>
#include <c10/core/InferenceMode.h>

#include <iostream>

#include "autoparallel/analysis/signature.h"
#include "client/dispatch/roster.h"
#include "client/dispatch/ticket.h"
#include "comm/collectives/polled_queues.h"
#include "comm/control/channel.h"
#include "comm/control/message_parts.h"
#include "daemon/fan_out.h"
#include "kernels/cpu/target.h"
#include "planner/choosing/passes.h"
#include "worker/executor.h"

namespace meshwright {
namespace {

std::byte* bytes_of(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

Slice slice_of(const Buffer& buffer, int rank) {
  return {whole_region(buffer.type.shape), buffer.piece({rank}), buffer.type.dtype};
}

Tensors scatter(const at::Tensor& whole, const Buffer& buffer) {
  Tensors pieces;
  for (int rank = 0; rank < buffer.mesh.ranks(); ++rank) {
    pieces.push_back(at::empty(buffer.local_shape({rank}), whole.options()));
    slice_of(buffer, rank).pack(bytes_of(whole), bytes_of(pieces.back()));
    if (buffer.layout[0].is_partial() && rank > 0) {
      pieces[0].sub_(pieces.back().copy_(at::randint(4, whole.sizes(), at::kLong)));
    }
  }
  return pieces;
}

at::Tensor gather(const Tensors& pieces, const Buffer& buffer) {
  const Sbp& state = buffer.layout[0];
  at::Tensor whole = state.is_split() ? at::empty(buffer.type.shape, pieces[0].options()) : pieces[0];
  for (int rank = 0; rank < buffer.mesh.ranks(); ++rank) {
    if (state.is_split()) slice_of(buffer, rank).unpack(bytes_of(pieces[rank]), bytes_of(whole));
    if (!state.is_partial() || rank == 0) continue;
    if (state.reduction == Reduction::kSum) whole = whole.add(pieces[rank]);
    if (state.reduction == Reduction::kMax) whole = at::maximum(whole, pieces[rank]);
    if (state.reduction == Reduction::kMin) whole = at::minimum(whole, pieces[rank]);
  }
  return whole;
}

class NoTransport : public Transport {
 public:
  int rank() const override { return 0; }
  std::unique_ptr<Exchange> begin(int, const std::vector<Send>&, const std::vector<Receive>&) override {
    fail("an op alone sends nothing");
  }
};

class Checker {
 public:
  Tensors run(const Graph& graph, const Tensors& inputs, Scalars scalars) {
    Tensors values(graph.values.size());
    for (size_t index = 0; index < inputs.size(); ++index) values[graph.inputs[index].value] = inputs[index];
    const RefinedRules refined = analyse(graph);
    for (const int ranks : {1, 2, 3}) {
      for (size_t index = 0; index < graph.ops.size(); ++index) {
        std::vector<Signature> signatures = signatures_of(graph, refined, index, ranks);
        if (ranks == 1) signatures.resize(1);
        for (const Signature& signature : signatures) {
          check(graph, graph.ops[index], refined.rules[index], signature, ranks, values, scalars);
        }
        if (ranks > 1) checked[rule_name(graph.ops[index])] += signatures.size() - 1;
      }
    }
    Tensors outputs;
    for (const GraphOutput& output : graph.outputs) outputs.push_back(values[output.value]);
    return outputs;
  }

  std::map<std::string, size_t> checked;

 private:
  // On one rank this computes the op's values, and on more it compares with them.
  void check(const Graph& graph, const Op& op, const std::optional<Rule>& rule, const Signature& signature, int ranks,
             Tensors& values, Scalars scalars) {
    const Mesh mesh{{ranks}};
    Plan shared;
    Op bound = op;
    auto bind = [&](std::vector<ValueId>& operands, const std::vector<Sbp>& states, std::vector<Binding>& bindings) {
      std::vector<ValueId> present;
      for (size_t index = 0; index < operands.size(); ++index) {
        if (operands[index] == kNoValue) continue;
        present.push_back(operands[index]);
        shared.buffers.push_back({graph.values[operands[index]], {states[index]}, mesh});
        bindings.push_back({operands[index] = static_cast<BufferId>(shared.buffers.size() - 1)});
      }
      return present;
    };
    const std::vector<ValueId> inputs = bind(bound.inputs, signature.inputs, shared.inputs);
    const std::vector<ValueId> outputs = bind(bound.outputs, signature.outputs, shared.outputs);
    shared.stages.push_back({mesh, {{compute_of(bound, rule, {signature}, mesh)}}, {{0, 1}}});
    const std::string what =
        concat(op.name, " as ", signature.inputs, " -> ", signature.outputs, " on ", ranks, " ranks");

    std::vector<Tensors> arguments(ranks);
    for (size_t index = 0; index < inputs.size(); ++index) {
      const Tensors pieces = scatter(values[inputs[index]], shared.buffers[shared.inputs[index].buffer]);
      for (int rank = 0; rank < ranks; ++rank) arguments[rank].push_back(pieces[rank]);
    }
    std::vector<Tensors> results(outputs.size());
    for (int rank = 0; rank < ranks; ++rank) {
      try {
        const Tensors pieces = Executor(shared, rank, target_, queues_).run(arguments[rank], scalars);
        for (size_t index = 0; index < outputs.size(); ++index) results[index].push_back(pieces[index]);
      } catch (const Error& error) {
        fail(what, ": ", error.what());
      }
    }
    for (size_t index = 0; index < outputs.size(); ++index) {
      const at::Tensor whole = gather(results[index], shared.buffers[shared.outputs[index].buffer]);
      if (ranks == 1) values[outputs[index]] = whole;
      const double tolerance = whole.scalar_type() == at::kFloat ? 1e-4 : 1e-10;
      require(at::allclose(whole, values[outputs[index]], tolerance, tolerance, true), what, " gives another result");
    }
  }

  NoTransport transport_;
  const CpuTarget target_{false};
  PolledQueues queues_{transport_};
};

class StandIn {
 public:
  void handle(Channel& script, const Message& message) {
    if (const auto* request = message.as<wire::PlanRequestT>()) {
      if (!graphs_.contains(request->segment))
        run_graph_passes(graphs_[request->segment] = decode_graph(message.payload.bytes));
      const Graph& graph = graphs_[request->segment];
      const Placement alone{{{1}}, Layout(1)};
      wire::PlanReadyT ready;
      ready.plan = static_cast<int>(request->segment);
      ready.inputs = to_wire(std::vector(graph.inputs.size(), alone));
      ready.outputs = to_wire(std::vector(graph.outputs.size(), alone));
      script.send(Message(std::move(ready)));
    } else if (message.kind() == wire::Body::StepRequest) {
      wire::PlanReadyT unchanged;
      unchanged.plan = -1;
      script.send(Message(std::move(unchanged)));
    } else if (const auto* upload = message.as<wire::UploadT>()) {
      values_[upload->handle] = at::empty(upload->shape, static_cast<at::ScalarType>(upload->dtype));
      std::ranges::copy(message.payload.bytes, bytes_of(values_[upload->handle]));
    } else if (const auto* run = message.as<wire::RunT>()) {
      Tensors inputs;
      for (const Handle handle : run->inputs) inputs.push_back(values_.at(handle));
      const Tensors outputs = checker.run(graphs_.at(run->plan), inputs, from_wire(run->scalars));
      for (size_t index = 0; index < outputs.size(); ++index) values_[run->outputs[index]] = outputs[index];
      wire::DoneT done;
      done.run = run->run;
      script.send(Message(done, 0));
    } else if (const auto* fetch = message.as<wire::FetchT>()) {
      const at::Tensor& value = values_.at(fetch->handle);
      script.send(Message(wire::PieceT(), 0, {nullptr, {bytes_of(value), value.nbytes()}}));
    }
  }

  Checker checker;

 private:
  using Handle = int64_t;
  std::map<int64_t, Graph> graphs_;
  std::map<Handle, at::Tensor> values_;
};

// It stands in for the launcher too.
void serve() {
  const c10::InferenceMode no_autograd;
  EventLoop loop;
  StandIn stand_in;
  auto accept = [&](const std::shared_ptr<Channel>& script) {
    auto handle = [&, channel = script.get()](const Message& message) {
      try {
        for (const Message& order : FanOut(0, 1).spread(message)) stand_in.handle(*channel, order);
      } catch (const std::exception& error) {
        channel->send(Message(failure_of(error.what())));
      }
    };
    script->start(handle, [&](const std::string&) { loop.stop(); });
  };
  const Secret key = Secret::random("job");
  const Listener listener(loop, {"127.0.0.1", 0}, key, accept, [](const std::string&) {});
  wire::RosterT roster = to_wire(Roster{0, 0, {listener.endpoint()}, {0}});
  roster.job = key.job;
  roster.key = key.bytes();
  const Ticket ticket{.link = random_hex(16),
                      .memory_bytes = int64_t{1} << 40,
                      .settings = {.cached_ops = 1 << 30, .recovery = {.max_restarts = 0}}};
  const Subscription link = listen_locally(loop, ticket.link, [&](const std::shared_ptr<Channel>& script) {
    script->start([](const Message&) {}, [](const std::string&) {});
    script->send(Message(roster));
  });
  std::cout << ticket.text() << std::endl;
  loop.run();
  for (const std::string& name : rule_names()) {
    const auto count = stand_in.checker.checked.find(name);
    std::cout << name << ' ' << (count == stand_in.checker.checked.end() ? "never" : concat(count->second)) << '\n';
  }
}

}  // namespace
}  // namespace meshwright

int main() { meshwright::serve(); }
