// Takes the place of meshwright-worker, and answers its orders without computing, so that a machine can have a
// thousand.
#include <filesystem>

#include "comm/control/worker_link.h"
#include "comm/files/shelf_files.h"

namespace meshwright {

namespace {

std::optional<Message> answer_to(const Message& order, std::filesystem::path& shelf) {
  if (const auto* setup = order.as<wire::ConfigureT>()) {
    shelf = setup->folder;
    return Message(wire::WorkerReadyT());
  }
  if (const auto* run = order.as<wire::RunT>()) {
    wire::DoneT done;
    done.run = run->run;
    done.plan = run->plan;
    done.ends_step = run->ends_step;
    return Message(done);
  }
  if (const auto* wanted = order.as<wire::FetchT>()) return Message(wire::PieceT(), -1, Blob::of(Bytes(wanted->bytes)));
  if (order.kind() == wire::Body::Lookup) return Message(wire::FoundT());
  if (const auto* save = order.as<wire::SaveT>()) {
    open_on_shelf(shelf, snapshot_name(save->snapshot, order.rank()), Access::kWrite)
        .write_at(0, Bytes(save->replicated_bytes));
    wire::SavedT saved;
    saved.snapshot = save->snapshot;
    saved.written = true;
    return Message(saved);
  }
  if (order.kind() != wire::Body::MeasureScratch) return std::nullopt;
  wire::ScratchMeasuredT measured;
  measured.scratch_bytes.resize(decode_plan(order.payload.bytes).stages.at(0).instructions.size());
  return Message(measured);
}

}  // namespace

}  // namespace meshwright

int main() try {
  using namespace meshwright;
  const WorkerLink link{Descriptor(kWorkerDescriptor)};
  std::filesystem::path shelf;
  while (const auto order = link.receive([](const Message&, size_t size) { return Blob::allocate(size); })) {
    if (const std::optional<Message> answer = answer_to(*order, shelf)) link.send(*answer);
  }
  return 0;
} catch (const std::exception&) {
  return 1;
}
