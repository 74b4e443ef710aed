#include "worker/routing/router.h"

#include <ATen/ops/empty.h>

#include "ops/routing.h"
#include "worker/routing/peer_wait.h"

namespace meshwright {
namespace {

at::Tensor rows_of(const at::Tensor& tensor, Run run) { return tensor.narrow(0, run.start, run.length); }

}  // namespace

Router::Router(const KernelSpec& spec, int axis, Queues& queues)
    : queues_(queues),
      place_(spec.output().mesh.coordinate(spec.seat.rank, axis)),
      capacity_(ops::routing_capacity(ops::routed_rows(spec.buffers, spec.op, spec.seat.micro_batches))) {
  const Mesh& mesh = spec.output().mesh;
  for (int place = 0; place < mesh.axes[axis]; ++place)
    ranks_.push_back(spec.seat.rank + (place - place_) * mesh.stride(axis));
}

at::Tensor Router::with_rows(const at::Tensor& model, int64_t rows) {
  Shape shape = model.sizes().vec();
  shape[0] = rows;
  return at::empty(shape, model.options());
}

std::shared_ptr<const Route> Router::widest_route() const {
  std::vector<Route::Message> messages;
  for (const int rank : ranks_) messages.push_back({0, rank, {0, 1}});
  return std::make_shared<const Route>(Boxing::kActivationLane, messages, messages);
}

void Router::exchange(const Tensors& sources, const std::vector<Run>& sent, const Tensors& results,
                      const std::vector<Run>& received) {
  Route::Memory memory;
  std::vector<Route::Message> outgoing;
  std::vector<Route::Message> incoming;
  for (size_t index = 0; index < sources.size(); ++index) {
    const at::Tensor& source = sources[index];
    memory.sources.push_back(static_cast<const std::byte*>(source.const_data_ptr()));
    memory.results.push_back(static_cast<std::byte*>(results[index].data_ptr()));
    const int64_t width = product(source.sizes().slice(1).vec()) * source.element_size();
    for (int place = 0; place < std::ssize(ranks_); ++place) {
      if (place == place_) continue;
      outgoing.push_back({index, ranks_[place], {sent[place].start * width, sent[place].length * width}});
      incoming.push_back({index, ranks_[place], {received[place].start * width, received[place].length * width}});
    }
    rows_of(results[index], received[place_]).copy_(rows_of(source, sent[place_]));
  }
  const auto route = std::make_shared<const Route>(Boxing::kActivationLane, outgoing, incoming);
  figures_.sent_bytes += static_cast<int64_t>(route->sent_bytes());
  const PeerWait waiting;
  queues_.wait(queues_.submit({route, std::move(memory)}, false));
}

// An owner takes all ranks' rows for it, one rank's after another's, and each round has the next so many of those.
std::vector<Router::Round> Router::agree_on_rounds(const at::Tensor& ends) {
  figures_ = {};
  const auto places = std::ssize(ranks_);
  std::vector<Run> each;
  for (int64_t place = 0; place < places; ++place) each.push_back({place, 1});
  at::Tensor all = at::empty({places, places}, ends.options());
  exchange({ends.unsqueeze(0)}, std::vector(places, Run{0, 1}), {all}, each);
  {
    const PeerWait waiting;  // On a GPU the exchange has only been queued.
    all = all.cpu();
  }
  const auto ends_at = all.accessor<int64_t, 2>();

  std::vector<Round> rounds;
  for (int64_t owner = 0; owner < places; ++owner) {
    int64_t queued = 0;
    for (int64_t sender = 0; sender < places; ++sender) {
      for (int64_t row = owner == 0 ? 0 : ends_at[sender][owner - 1]; row < ends_at[sender][owner];) {
        if (queued / capacity_ == std::ssize(rounds))
          rounds.push_back({std::vector<Run>(places), std::vector<Run>(places)});
        Round& round = rounds[queued / capacity_];
        const int64_t length = std::min(ends_at[sender][owner] - row, capacity_ - queued % capacity_);
        if (sender == place_) round.own[owner] = {row, length};
        if (owner == place_) round.taken[sender] = {queued % capacity_, length};
        row += length;
        queued += length;
      }
    }
  }
  return rounds;
}

Tensors Router::deliver(const Tensors& sorted, const Round& round) {
  const int64_t rows = std::ranges::max(round.taken, {}, &Run::end).end();
  Tensors taken;
  for (const at::Tensor& each : sorted) taken.push_back(with_rows(each, rows));
  exchange(sorted, round.own, taken, round.taken);
  figures_.rows += rows;
  return taken;
}

void Router::send_back(const at::Tensor& results, const Round& round, const at::Tensor& into) {
  exchange({results}, round.taken, {into}, round.own);
}

}  // namespace meshwright
