// The readers of what comes from outside, for libFuzzer. FUZZ_TARGET chooses one. Each may throw an Error, and nothing
// else.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "base/descriptor.h"
#include "comm/control/message_parts.h"
#include "configs/hostfile.h"
#include "ir/graph_text.h"
#include "ops/allowed_ops.h"

namespace meshwright {
namespace {

using Input = std::span<const std::byte>;

template <class Read>
void tolerating_errors(Read read) {
  try {
    read();
  } catch (const Error&) {
    return;
  }
}

void read_wire(Input input) {
  FrameHeader header;
  if (input.size() < sizeof header) return;
  std::memcpy(&header, input.data(), sizeof header);
  tolerating_errors([&] { decode_header(header); });
  Message message;
  message.envelope = decode_envelope(Bytes(input.begin() + sizeof header, input.end()));
  if (const auto* request = message.as<wire::PlanRequestT>()) from_wire(request->inputs);
  if (const auto* moves = message.as<wire::MoveRequestT>()) from_wire(*moves);
  if (const auto* step = message.as<wire::StepRequestT>()) from_wire(*step);
  if (const auto* hardware = message.as<wire::HardwareT>()) from_wire(*hardware);
  if (const auto* run = message.as<wire::RunT>()) from_wire(run->scalars);
  if (const auto* spec = message.as<wire::StartJobT>()) Settings::parse(spec->settings);
  encode_head(Message(message));  // As a daemon passes it on.
}

void read_graph(Input input) {
  const Bytes aligned(input.begin(), input.end());
  tolerating_errors([&] { decode_plan(aligned); });
  const Graph graph = decode_graph(aligned);
  to_text(graph);
  encode(graph);
  for (const Op& op : graph.ops) require_allowed(op, [](const std::string&) { return false; });
}

void read_job(Input input) {
  tolerating_errors([&] {
    JobConfig config;
    std::istringstream text({reinterpret_cast<const char*>(input.data()), input.size()});
    read_hostfile(config, text, "hosts", false);
  });
  const Descriptor file(memfd_create("job", 0));
  file.write_all(input);
  validate(read_job_file(concat("/proc/self/fd/", file.get())));
}

// Those that a recorded job does not give.
void write_seeds(const std::filesystem::path& folder) {
  Graph graph;
  graph.inputs = {{graph.add_value({DType::kFloat32, {4, 3}})}, {graph.add_value({DType::kFloat32, {4, 3}})}};
  graph.scalar_inputs = 1;
  graph.modules = {{"layers.0", 1, "job.yaml:3"}};
  const std::vector<Arg> args = {TensorListArg{1}, TensorArg(), ScalarInput(), Ints{1, 2}, 0.5, std::string("tanh")};
  graph.ops.push_back({"aten::cat", args, {0, 1}, {graph.add_value({DType::kFloat32, {8, 3}})}, 0, 0, 0});
  graph.outputs = {{2, true}};
  const Placement placement{{{2}}, {Sbp::split(0, 1, 4)}};
  wire::PlanRequestT request;
  request.inputs = to_wire(std::vector{placement});
  wire::StartJobT spec;
  spec.settings = Settings().text();
  const std::vector seeds = {encode(graph),
                             encode_head(Message(request)),
                             encode_head(Message(spec)),
                             encode_head(Message(to_wire(Hardware()))),
                             encode_head(Message(to_wire(StepTrace{{{}}, {{}}, {1}}))),
                             encode_head(Message(to_wire(std::vector{Move{graph.values[0], placement, placement}})))};
  for (size_t index = 0; index < seeds.size(); ++index)
    std::ofstream(folder / concat("made-", index))
        .write(reinterpret_cast<const char*>(seeds[index].data()), std::ssize(seeds[index]));
}

}  // namespace
}  // namespace meshwright

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int*, char***) {
  if (const char* folder = std::getenv("FUZZ_SEEDS")) meshwright::write_seeds(folder);
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace meshwright;
  static const std::map<std::string, void (*)(Input)> targets = {
      {"wire", read_wire}, {"graph", read_graph}, {"job", read_job}};
  static const char* chosen = std::getenv("FUZZ_TARGET");
  tolerating_errors([&] { targets.at(chosen == nullptr ? "" : chosen)(std::as_bytes(std::span(data, size))); });
  return 0;
}
