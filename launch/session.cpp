#include "launch/session.h"

#include <cstdio>
#include <numeric>

#include "ir/region.h"
#include "launch/connections.h"

namespace meshwright {
namespace {

// One run computing and one waiting keeps the workers busy, and bounds the inputs that are on their way.
constexpr size_t kRunsAhead = 2;

}  // namespace

Session::Session(Ticket ticket)
    : ticket_(std::move(ticket)),
      mesh_{{ticket_.ranks()}},
      channels_(connect_all(loop_, ticket_.nodes, Secret::read(ticket_.secret_file))) {
  wire::AttachT attach;
  attach.job = ticket_.job;
  for (size_t node = 0; node < channels_.size(); ++node) {
    channels_[node]->start([this, node](Message message) { receive(node, std::move(message)); },
                           [this, node](const std::string& reason) {
                             const std::lock_guard lock(mutex_);
                             record_failure(concat("lost the connection to ", ticket_.name(node), ": ", reason));
                           });
    channels_[node]->send(Message(attach));
  }
  thread_ = std::thread([this] { loop_.run(); });
}

Session::~Session() {
  loop_.post([this] { loop_.stop(); });
  thread_.join();
}

void Session::send(size_t node, Message message) {
  loop_.post(
      [this, node, held = std::make_shared<Message>(std::move(message))] { channels_[node]->send(std::move(*held)); });
}

void Session::send_to_rank(Message message) {
  const size_t node = ticket_.node_of(message.rank());
  send(node, std::move(message));
}

void Session::record_failure(const std::string& text) {
  if (!failure_) failure_ = text;
  changed_.notify_all();
}

void Session::wait(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done) {
  changed_.wait(lock, [&] { return failure_ || done(); });
  if (failure_) fail(*failure_);
}

void Session::receive(size_t node, Message message) {
  if (message.kind() == wire::Body::Load) {  // At once, so that it arrives ahead of the plan's first run.
    const OwnedChannel& home = channels_[ticket_.node_of(message.rank())];
    return home->send(std::move(message));
  }
  const std::lock_guard lock(mutex_);
  if (const auto* done = message.as<wire::DoneT>()) {
    if (--running_.at(done->run).ranks_left == 0) running_.erase(done->run);
  } else if (const auto* ready = message.as<wire::PlanReadyT>()) {
    planned_ = {ready->plan, from_wire(ready->inputs), from_wire(ready->outputs)};
  } else if (message.kind() == wire::Body::Piece) {
    pieces_[message.rank()] = std::move(message.payload);
  } else if (const auto* failure = message.as<wire::FailureT>(); failure != nullptr && !failure_) {
    std::string text = concat(ticket_.name(node, message.rank()), ": ", failure->text);
    if (failure->origin >= 0) {
      text += concat("\n  The op was recorded at ", running_.at(failure->run).locate(failure->origin));
      // Only this process knows the line, and the script may never ask for a result again.
      std::fprintf(stderr, "meshwright: %s\n", text.c_str());
    }
    record_failure(text);
  }
  changed_.notify_all();
}

PlanInfo Session::plan(int64_t segment, const Graph* graph, const std::vector<Layout>& inputs) {
  wire::PlanRequestT request;
  request.segment = segment;
  request.inputs = to_wire(inputs);
  send(0, Message(std::move(request), -1, graph == nullptr ? Blob() : Blob::of(encode(*graph))));
  std::unique_lock lock(mutex_);
  wait(lock, [&] { return planned_.has_value(); });
  return *std::exchange(planned_, std::nullopt);
}

Handle Session::upload(const TensorType& type, const Layout& layout, const Blob& data) {
  wire::UploadT upload;
  upload.handle = next_handle_++;
  upload.dtype = static_cast<uint8_t>(type.dtype);
  for (int rank = 0; rank < mesh_.ranks(); ++rank) {
    const Region piece = piece_of(type.shape, layout, mesh_, rank);
    const Slice slice(whole_region(type.shape), piece, type.dtype);
    const std::optional<size_t> offset = slice.contiguous_offset();
    const Blob payload = offset ? data.part(*offset, slice.bytes()) : Blob::allocate(slice.bytes());
    if (!offset) slice.pack(data.bytes.data(), payload.bytes.data());
    upload.shape = shape_of(piece);
    send_to_rank(Message(upload, rank, payload));
  }
  return upload.handle;
}

std::vector<Handle> Session::run(const PlanInfo& plan, std::vector<Handle> inputs, const std::vector<Scalar>& scalars,
                                 Locate locate) {
  wire::RunT run;
  run.run = next_run_++;
  run.plan = plan.id;
  run.inputs = std::move(inputs);
  run.outputs.resize(plan.outputs.size());
  std::iota(run.outputs.begin(), run.outputs.end(), next_handle_);
  next_handle_ += std::ssize(run.outputs);
  run.scalars = to_wire(scalars);
  {
    std::unique_lock lock(mutex_);
    wait(lock, [&] { return running_.size() < kRunsAhead; });
    running_[run.run] = {mesh_.ranks(), std::move(locate)};
  }
  send_releases();
  for (int rank = 0; rank < mesh_.ranks(); ++rank) send_to_rank(Message(run, rank));
  return run.outputs;
}

std::vector<Blob> Session::read(Handle handle, const TensorType& type, const Layout& layout) {
  const Sbp& state = layout.at(0);
  const int holders = state.is_broadcast() ? 1 : mesh_.ranks();
  wire::FetchT fetch;
  fetch.handle = handle;
  for (int rank = 0; rank < holders; ++rank) send_to_rank(Message(fetch, rank));

  std::unique_lock lock(mutex_);
  // Every rank must be done, so that a read never succeeds after an error that it should have shown.
  wait(lock, [&] { return std::ssize(pieces_) == holders && running_.empty(); });
  const std::map<int, Blob> pieces = std::exchange(pieces_, {});
  lock.unlock();

  std::vector<Blob> terms;
  if (state.is_split()) terms.push_back(Blob::allocate(type.bytes()));
  for (const auto& [rank, piece] : pieces) {
    const Slice slice(whole_region(type.shape), piece_of(type.shape, layout, mesh_, rank), type.dtype);
    require(slice.bytes() == piece.bytes.size(), "rank ", rank, " sent a piece of the wrong size");
    if (state.is_split()) {
      slice.unpack(piece.bytes.data(), terms[0].bytes.data());
    } else {
      terms.push_back(piece);
    }
  }
  return terms;
}

void Session::release(Handle handle) {
  const std::lock_guard lock(release_mutex_);
  released_.push_back(handle);
}

void Session::send_releases() {
  wire::ReleaseT release;
  {
    const std::lock_guard lock(release_mutex_);
    release.handles.swap(released_);
  }
  if (release.handles.empty()) return;
  for (int rank = 0; rank < mesh_.ranks(); ++rank) send_to_rank(Message(release, rank));
}

void Session::synchronize() {
  send_releases();
  std::unique_lock lock(mutex_);
  wait(lock, [&] { return running_.empty(); });
}

void Session::note_host_op(const std::string& name) {
  wire::HostOpT op;
  op.name = name;
  send(0, Message(std::move(op)));
}

}  // namespace meshwright
