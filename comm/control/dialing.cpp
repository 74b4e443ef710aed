#include "comm/control/dialing.h"

#include <algorithm>

namespace meshwright {
namespace {

constexpr size_t kMostDialsAtOnce = 64;

void dial_last(EventLoop& loop, const std::shared_ptr<std::vector<Dial>>& left) {
  if (left->empty()) return;
  const Dial dial = std::move(left->back());
  left->pop_back();
  connect(loop, dial.endpoint, dial.secret,
          [&loop, left, done = dial.done](std::shared_ptr<Channel> channel, const Refusal& refusal) {
            dial_last(loop, left);
            done(std::move(channel), refusal);
          });
}

}  // namespace

void connect_all(EventLoop& loop, std::vector<Dial> dials) {
  std::ranges::reverse(dials);
  const auto left = std::make_shared<std::vector<Dial>>(std::move(dials));
  for (size_t begun = 0; begun < kMostDialsAtOnce; ++begun) dial_last(loop, left);
}

}  // namespace meshwright
