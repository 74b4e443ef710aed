#include "planner/choosing/forecast.h"

#include <algorithm>

#include "ops/routing.h"

namespace meshwright {
namespace {

Price routing_price(const Plan& plan, const Op& op, const CostModel& costs) {
  const std::optional<int> axis = ops::routed_axis(plan.buffers, op);
  if (!axis) return {};
  double bytes = 0;
  for (const BufferId id : ops::routed_operands(op))
    bytes += costs.bytes(plan.buffers[id].type, plan.buffers[id].layout, plan.buffers[id].micro_batch);
  return costs.routing(bytes, *axis);
}

// Of its communication.
Price price_of(const Plan& plan, const Instruction& instruction, const CostModel& costs) {
  if (const auto* compute = std::get_if<Compute>(&instruction.action)) return routing_price(plan, compute->op, costs);
  Price total;
  const auto* boxing = std::get_if<Boxing>(&instruction.action);
  if (boxing == nullptr) return total;
  for (const auto& [from, to] : boxing->conversions) {
    const Buffer& source = plan.buffers[from];
    const Buffer& result = plan.buffers[to];
    const Price price =
        boxing->joins_stages()
            ? costs.transfer(costs.bytes(source.type, source.layout, source.micro_batch), source.mesh.first,
                             result.mesh.first)
            : costs.boxing(source.type, source.micro_batch, boxing->kind, boxing->axis, source.layout, result.layout);
    const double latency = std::max(total.latency, price.latency);
    total += price;
    total.latency = latency;
  }
  return total;
}

// Moments, by a small number and a micro-batch, which is -1 for what happens once.
class Moments {
 public:
  std::optional<double>& operator[](std::pair<int, int> key) {
    if (key.first >= std::ssize(rows_)) rows_.resize(key.first + 1);
    std::vector<std::optional<double>>& row = rows_[key.first];
    if (key.second + 1 >= std::ssize(row)) row.resize(key.second + 2);
    return row[key.second + 1];
  }

 private:
  std::vector<std::vector<std::optional<double>>> rows_;
};

// The sends between stages, by lane.
struct Arrivals {
  Moments times;
  Moments expected;  // Their receives have begun.
};

class Player {
 public:
  Player(const Plan& plan, const Stage& stage, const CostModel& costs)
      : plan_(plan), stage_(stage), at_(stage, plan.micro_batches) {
    for (const Instruction& instruction : stage.instructions) {
      const auto* compute = std::get_if<Compute>(&instruction.action);
      costs_.emplace_back(price_of(plan, instruction, costs),
                          compute == nullptr ? std::nullopt : std::optional(compute->seconds));
    }
  }

  bool done() const { return at_.done(); }
  double end() const { return std::max(clock_, sending_until_); }

  // Goes on until it needs a send that has not been made. Says whether it got anywhere.
  bool play(Arrivals& arrivals) {
    bool moved = false;
    for (; !at_.done(); at_.advance(), moved = true) {
      const auto& [price, seconds] = costs_[at_.position()];
      const double start = clock_;
      if (seconds) {
        clock_ += *seconds;
        time.computing += *seconds - price.seconds();
        time.communicating += price.seconds();
        sent_bytes += static_cast<int64_t>(price.sent_bytes);
      } else if (const auto* wait = std::get_if<Wait>(&at_.instruction().action)) {
        if (!await(wait->instruction, arrivals)) break;
      } else if (!begin(std::get<Boxing>(at_.instruction().action), price, arrivals)) {
        break;
      }
      if (intervals != nullptr && clock_ > start) note_spell(start);
    }
    return moved;
  }

  TimeSpent time;
  int64_t sent_bytes = 0;
  std::vector<Interval>* intervals = nullptr;

 private:
  void note_spell(double start) {
    const auto& action = at_.instruction().action;
    const auto* wait = std::get_if<Wait>(&action);
    if (wait != nullptr && std::get<Boxing>(stage_.instructions[wait->instruction].action).joins_stages()) return;
    Interval interval{Interval::Kind::kCommunicating, at_.micro_batch(), start, clock_};
    if (const auto* compute = std::get_if<Compute>(&action))
      interval.kind = compute->op.backward ? Interval::Kind::kBackward : Interval::Kind::kForward;
    Interval* last = intervals->empty() ? nullptr : &intervals->back();
    if (last == nullptr || last->kind != interval.kind || last->micro_batch != interval.micro_batch ||
        last->end < start)
      return intervals->push_back(interval);
    last->end = clock_;
  }

  std::pair<int, int> key(int number, const Boxing& boxing) const {
    return {number, plan_.buffers[boxing.conversions[0].to].micro_batch ? at_.micro_batch() : -1};
  }

  bool begin(const Boxing& boxing, const Price& price, Arrivals& arrivals) {
    const bool sends = stage_.mesh.contains(plan_.buffers[boxing.conversions[0].from].mesh.first);
    const int earlier = at_.micro_batch() - boxing.window;
    if (sends && boxing.window > 0 && earlier >= 0 && !arrivals.expected[{boxing.lane, earlier}]) return false;
    if (sends) sent_bytes += static_cast<int64_t>(price.sent_bytes);
    if (boxing.joins_stages()) {
      if (sends) {
        sending_until_ = std::max(clock_, sending_until_) + price.busy + price.waiting;
        arrivals.times[key(boxing.lane, boxing)] = sending_until_ + price.latency;
      } else {
        arrivals.expected[key(boxing.lane, boxing)] = clock_;
      }
      ends_[key(at_.position(), boxing)] = 0;
    } else if (crosses_tiers(boxing.kind)) {
      double& lane = lane_ends_.at(boxing.lane);
      ends_[key(at_.position(), boxing)] = lane = std::max(clock_, lane) + price.seconds();
    } else if (communicates(boxing.kind)) {
      double& lane = lane_ends_.at(boxing.lane);
      double& link = link_ends_.at(boxing.axis);
      ends_[key(at_.position(), boxing)] = lane = link = std::max({clock_, lane, link}) + price.seconds();
    }
    // The link's figures are for a rank that sends and receives at once, so each end of a send pays half.
    const double busy = boxing.joins_stages() ? price.busy / 2 : price.busy;
    clock_ += busy;
    time.communicating += busy;
    return true;
  }

  bool await(int position, Arrivals& arrivals) {
    const auto& boxing = std::get<Boxing>(stage_.instructions[position].action);
    std::optional<double>& running = ends_[key(position, boxing)];
    if (!running) return true;
    const std::optional<double> arrival = boxing.joins_stages() ? arrivals.times[key(boxing.lane, boxing)] : running;
    if (!arrival) return false;
    const double end = *arrival;
    running.reset();
    if (!boxing.joins_stages()) time.communicating += std::max(end - clock_, 0.0);
    clock_ = std::max(clock_, end);
    return true;
  }

  const Plan& plan_;
  const Stage& stage_;
  Cursor at_;
  std::vector<std::pair<Price, std::optional<double>>> costs_;  // By position, with the seconds of a Compute.
  double clock_ = 0;
  double sending_until_ = 0;
  std::array<double, Boxing::kFirstSendLane> lane_ends_{};
  std::array<double, kMostAxes> link_ends_{};
  Moments ends_;  // Of running boxings, by position.
};

}  // namespace

std::optional<Forecast> forecast(const Plan& plan, const CostModel& costs,
                                 std::vector<std::vector<Interval>>* intervals) {
  std::vector<Player> players;
  for (const Stage& stage : plan.stages) players.emplace_back(plan, stage, costs.on(stage.mesh));
  if (intervals != nullptr) intervals->assign(players.size(), {});
  for (size_t stage = 0; intervals != nullptr && stage < players.size(); ++stage)
    players[stage].intervals = &(*intervals)[stage];
  Arrivals arrivals;
  while (!std::ranges::all_of(players, &Player::done)) {
    bool moved = false;
    for (Player& player : players) moved = player.play(arrivals) || moved;
    if (!moved) return std::nullopt;
  }
  Forecast result;
  double end = 0;
  const auto count = static_cast<double>(players.size());
  for (const Player& player : players) {
    end = std::max(end, player.end());
    result.time.computing += player.time.computing / count;
    result.time.communicating += player.time.communicating / count;
    result.stages.push_back({player.sent_bytes, player.time.computing});
  }
  result.time.idle = std::max(end - result.time.total(), 0.0);
  return result;
}

double seconds_on_link(const Plan& plan, const Hardware& hardware, Link Hardware::*link) {
  constexpr double kSlowdown = 8;  // Enough to bring out transfers that computing hides.
  auto seconds = [&](const Hardware& each) {
    return forecast(plan, CostModel(each, plan.stages[0].mesh, plan.micro_batches)).value().time.total();
  };
  Hardware slower = hardware;
  slower.*link = (hardware.*link).scaled(1 / kSlowdown);
  return (seconds(slower) - seconds(hardware)) / (kSlowdown - 1);
}

}  // namespace meshwright
