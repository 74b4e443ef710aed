#include "daemon/loader.h"

#include <unistd.h>

#include "base/error.h"
#include "comm/control/worker_link.h"

namespace meshwright {

namespace {

constexpr size_t kMostOutputBytes = 4096;
constexpr int kKeptHeapBytes = 1 << 30;

}  // namespace

Loader::Loader(EventLoop& loop, Shelf& shelf, std::shared_ptr<Channel> script, double patience,
               std::function<void()> on_end)
    : shelf_(shelf), patience_(patience) {
  auto [ours, theirs] = Descriptor::socket_pair();
  auto [output, their_output] = Descriptor::socket_pair();
  const char* python = std::getenv(kPythonVariable);
  Command command{{python == nullptr ? "python3" : python, "-P", "-m", "meshwright.data._node",
                   concat(kWorkerDescriptor), shelf.folder() / stem_}};
  command.descriptors = {
      {kWorkerDescriptor, theirs.get()}, {STDOUT_FILENO, their_output.get()}, {STDERR_FILENO, their_output.get()}};
  command.detached = true;
  // Each batch then takes the memory of the last, which need not be faulted in again.
  command.environment.insert({{"MALLOC_MMAP_MAX_", "0"}, {"MALLOC_TRIM_THRESHOLD_", concat(kKeptHeapBytes)}});
  process_ = std::make_unique<Process>(command);
  reading_output_ = loop.read(std::move(output), [this](std::string_view text) {
    output_ += text;
    output_.erase(0, output_.size() - std::min(output_.size(), kMostOutputBytes));
  });
  python_ = OwnedChannel(adopt_socket(loop, std::move(ours)));
  python_->start([this](Message message) { from_python(std::move(message)); },
                 [this](const std::string&) { report_end(); });
  script_ = OwnedChannel(std::move(script));
  script_->set_patience(2 * patience);
  auto from_script = [this](const Message& message) {
    const auto* data = message.as<wire::LoaderDataT>();
    require(data != nullptr, "a loader takes no ", message.name());
    buddy_ = data->buddy;
    python_->send(Message(wire::LoaderDataT(), -1, message.payload));
  };
  script_->start(from_script, [on_end = std::move(on_end)](const std::string&) { on_end(); });
}

// The script will never hear of these batches, nor of the one that is being written.
Loader::~Loader() {
  process_.reset();
  wire::DiscardT order;
  for (int64_t number = messages_ - std::ssize(held_); number <= messages_; ++number) {
    order.name = concat(stem_, '-', number);
    shelf_.discard(order);
  }
}

void Loader::from_python(Message message) {
  const std::string name = concat(stem_, '-', messages_++);
  Held& held = held_.emplace_back(Held{Message(wire::LoaderDataT(), -1, std::move(message.payload))});
  wire::LoaderDataT& data = *held.message.envelope.body.AsLoaderData();
  std::error_code is_missing;
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(shelf_.folder() / name, is_missing));
  if (!is_missing) data.file = name;
  if (is_missing || buddy_.empty()) return pass_on();
  held.copying = shelf_.replicate(name, bytes, Endpoint::parse(buddy_), patience_,
                                  [this, &held, &data, buddy = buddy_](const std::string& problem) {
                                    if (problem.empty()) data.buddy = buddy;
                                    held.copying.reset();
                                    pass_on();
                                  });
}

void Loader::pass_on() {
  for (; !held_.empty() && !held_.front().copying; held_.pop_front()) script_->send(std::move(held_.front().message));
}

void Loader::report_end() {
  const std::string how = process_->wait(kTick).describe();
  script_->send(Message(failure_of(concat("its process ", how, output_.empty() ? "" : ", and said:\n", output_))));
}

}  // namespace meshwright
