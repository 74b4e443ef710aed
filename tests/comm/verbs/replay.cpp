// Gives real workers, joined by RDMA, the orders that a daemon gave its workers in a recorded job. Fails unless they
// hand back the very bytes that those did.
//
//   verbs_replay WORKER (INTERFACE ORDERS ANSWERS)...    with three words for each rank
#include <fcntl.h>

#include <future>
#include <iostream>

#include "base/error.h"
#include "comm/control/worker_link.h"
#include "tests/comm/conformance/fences.h"

namespace meshwright {
namespace {

std::optional<Message> next_message(const WorkerLink& link) {
  return link.receive([](const Message&, size_t size) { return Blob::allocate(size); });
}

WorkerLink open_recording(const char* path) {
  Descriptor file(open(path, O_RDONLY | O_CLOEXEC));
  require(file.valid(), "cannot read ", path);
  return WorkerLink(std::move(file));
}

void give_orders(const WorkerLink& recording, const WorkerLink& worker, const char* interface) {
  while (std::optional<Message> order = next_message(recording)) {
    // Their answers have gone into the recorded plans already.
    if (order->kind() == wire::Body::Measure || order->kind() == wire::Body::MeasureScratch) continue;
    if (order->kind() == wire::Body::Save) continue;  // The guest has no folder for it.
    if (wire::ConfigureT* settings = order->envelope.body.AsConfigure()) {
      require(settings->transport == "mpi", "the recorded job did not use MPI");
      settings->transport = "rdma";
      settings->interface = interface;
    }
    worker.send(*order);
  }
}

std::optional<Message> next_result(const WorkerLink& link) {
  while (std::optional<Message> answer = next_message(link)) {
    if (const auto* failure = answer->as<wire::FailureT>()) fail("rank ", answer->rank(), ": ", failure->text);
    if (answer->kind() == wire::Body::Piece || answer->kind() == wire::Body::Done) return answer;
  }
  return std::nullopt;
}

// A read may be answered before the end of its run or after it, so each kind of answer is compared in its own order.
std::string compare_answers(const WorkerLink& recording, const WorkerLink& worker) {
  std::vector<Message> expected;
  std::vector<Message> actual;
  while (std::optional<Message> recorded = next_result(recording)) {
    std::optional<Message> answer = next_result(worker);
    require(answer.has_value(), "rank ", recorded->rank(), " has ended");
    expected.push_back(std::move(*recorded));
    actual.push_back(std::move(*answer));
  }
  for (auto* answers : {&expected, &actual}) std::ranges::stable_sort(*answers, {}, &Message::kind);
  size_t fetched = 0;
  int64_t sent = 0;
  for (size_t index = 0; index < actual.size(); ++index) {
    const Message& answer = actual[index];
    require(answer.kind() == expected[index].kind() &&
                std::ranges::equal(answer.payload.bytes, expected[index].payload.bytes),
            "rank ", answer.rank(), " differs in a ", answer.name(), " after ", fetched, " equal bytes");
    fetched += answer.payload.bytes.size();
    if (const auto* done = answer.as<wire::DoneT>()) sent = done->sent_bytes;
  }
  return concat("fetched ", fetched, " sent ", sent);
}

// Another thread may be waiting for a worker that will never answer, so a failure ends the process. Its workers follow.
template <class Work>
auto in_background(Work work) {
  return std::async(std::launch::async, [work] {
    try {
      return work();
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
      std::_Exit(1);
    }
  });
}

void replay(const char* program, std::span<char*> words) {
  const int ranks = static_cast<int>(words.size() / 3);
  Fences fences;
  std::vector<std::unique_ptr<Process>> workers;
  std::vector<std::future<void>> ordering;
  std::vector<std::future<std::string>> comparing;
  for (int rank = 0; rank < ranks; ++rank) {
    auto [ours, theirs] = Descriptor::socket_pair();
    Command command{.words = {program}, .descriptors = {{kWorkerDescriptor, theirs.get()}}};
    fences.admit(command);
    workers.push_back(std::make_unique<Process>(command));
    const auto link = std::make_shared<const WorkerLink>(std::move(ours));
    const std::span<char*> own = words.subspan(3 * rank, 3);
    ordering.push_back(in_background([=] { give_orders(open_recording(own[1]), *link, own[0]); }));
    comparing.push_back(in_background([=] { return compare_answers(open_recording(own[2]), *link); }));
  }
  fences.serve();
  for (int rank = 0; rank < ranks; ++rank) std::cout << "rank " << rank << " " << comparing[rank].get() << '\n';
}

}  // namespace
}  // namespace meshwright

int main(int count, char** words) {
  if (count < 5 || count % 3 != 2) {
    std::cerr << "usage: verbs_replay WORKER (INTERFACE ORDERS ANSWERS)...\n";
    return 2;
  }
  meshwright::replay(words[1], std::span(words + 2, count - 2));
}
