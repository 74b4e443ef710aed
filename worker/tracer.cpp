#include "worker/tracer.h"

#include "worker/activity.h"

namespace meshwright {

int Tracer::number_of(const std::string& name) {
  return names_.try_emplace(name, static_cast<int>(names_.size())).first->second;
}

void Tracer::begin(const Instruction* instruction, int position) {
  position_ = position;
  if (instruction == nullptr)
    return steps_.push_back({number_of("last transfers"), wire::Doing::Waiting, backend_.stamp()});
  const auto* wait = std::get_if<Wait>(&instruction->action);
  if (wait != nullptr && !unawaited_[wait->instruction].empty()) {
    transfers_[unawaited_[wait->instruction].front()].wait = steps_.size();
    unawaited_[wait->instruction].pop_front();
  }
  steps_.push_back({number_of(name_in(stage_, *instruction)),
                    wait != nullptr ? wire::Doing::Waiting : wire::Doing::Computing, backend_.stamp()});
}

std::function<void()> Tracer::on_transfer_end() {
  unawaited_[position_].push_back(transfers_.size());
  transfers_.push_back({steps_.size() - 1, std::get<Boxing>(stage_.instructions[position_].action).lane});
  return [this, &end = transfers_.back().end] { end = backend_.stamp(); };
}

wire::SpansT Tracer::spans(int64_t run, double seconds, bool last) const {
  wire::SpansT spans;
  spans.run = run;
  spans.last = last;
  spans.epoch = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count() - seconds;
  spans.names.resize(names_.size());
  for (const auto& [name, number] : names_) spans.names[number] = name;
  std::vector<double> starts;
  for (const Step& step : steps_) starts.push_back(step.start());
  starts.push_back(seconds);
  for (size_t at = 0; at < steps_.size(); ++at)
    spans.spans.emplace_back(steps_[at].name, 0, steps_[at].doing, starts[at], starts[at + 1] - starts[at]);
  std::map<int, double> busy_until;  // A lane takes its transfers in turn.
  for (const Transfer& transfer : transfers_) {
    if (!transfer.end && !transfer.wait) continue;
    const double start = std::max(starts[transfer.step], busy_until[transfer.lane]);
    const double end = std::max(start, transfer.end ? transfer.end() : starts[*transfer.wait + 1]);
    busy_until[transfer.lane] = end;
    spans.spans.emplace_back(steps_[transfer.step].name, transfer.lane + 1, wire::Doing::Waiting, start, end - start);
  }
  return spans;
}

}  // namespace meshwright
