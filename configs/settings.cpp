#include "configs/settings.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "configs/setting.h"

namespace meshwright {
namespace {

using Json = nlohmann::json;

std::optional<Schedule> read_schedule(const Reading& value) {
  return value.kind_or_auto<Schedule>({name_of(Schedule::kGpipe), name_of(Schedule::kOneForwardOneBackward),
                                       name_of(Schedule::kZeroBubble), name_of(Schedule::kInterleaved)});
}

Recompute read_recompute(const Reading& value) {
  return value.kind_or_auto({"never", "always"}, Recompute::kNever).value_or(Recompute::kAuto);
}

Offload read_offload(const Reading& value) {
  return value.kind_or_auto({"never", "always"}, Offload::kNever).value_or(Offload::kAuto);
}

// Gives `visit` each key, its member, and what reads its value from a job file.
void each_key(auto& s, auto visit) {
  using R = const Reading;
  visit("parallel.data", s.pins.data, &Reading::count_or_auto);
  visit("parallel.tensor", s.pins.tensor, &Reading::count_or_auto);
  visit("parallel.expert", s.pins.expert, &Reading::count_or_auto);
  visit("parallel.context", s.pins.context, &Reading::count_or_auto);
  visit("parallel.pipeline", s.pins.pipeline, &Reading::count_or_auto);
  visit("parallel.micro_batches", s.pins.micro_batches, &Reading::count_or_auto);
  visit("parallel.schedule", s.pins.schedule, read_schedule);
  visit("parallel.zero", s.pins.zero, [](R& value) { return value.index_or_auto(3); });
  visit("parallel.random_plan", s.pins.random_plan, [](R& value) { return value.integer(0, UINT32_MAX); });
  visit("memory.limit", s.pins.memory_limit, &Reading::capacity_or_auto);
  visit("memory.recompute", s.pins.recompute, read_recompute);
  visit("memory.offload", s.pins.offload, read_offload);
  visit("memory.host_limit", s.host_bytes,
        [](R& value) { return value.text() == "0" ? std::optional<int64_t>(0) : value.capacity_or_auto(); });
  visit("memory.saved_activations", s.saved_activation_bytes, &Reading::bytes_or_auto);
  visit("plans.cached_ops", s.cached_ops, [](R& value) { return value.integer(0, INT32_MAX); });
  visit("kernels.tuned", s.tuned_kernels, &Reading::flag);
  visit("data.on_nodes", s.loads_on_nodes, &Reading::flag);
  visit("recovery.spare_nodes", s.recovery.spare_nodes,
        [](R& value) { return static_cast<int>(value.integer(0, INT32_MAX)); });
  visit("recovery.timeout", s.recovery.timeout, [](R& value) { return value.duration(1); });
  visit("recovery.stall_timeout", s.recovery.stall_timeout, [](R& value) { return value.duration_or_auto(1); });
  visit("recovery.snapshot_every", s.recovery.snapshot_every, [](R& value) { return value.duration_or_auto(0.001); });
  visit("recovery.max_restarts", s.recovery.max_restarts,
        [](R& value) { return static_cast<int>(value.integer(0, INT32_MAX - 1)); });
  visit("recovery.journal_limit", s.recovery.journal_limit,
        [](R& value) { return value.capacity_or_auto().value_or(RecoveryConfig().journal_limit); });
}

void each_member(auto& s, auto visit) {
  each_key(s, [&](const char* key, auto& member, auto) { visit(key, member); });
  visit("purpose", s.purpose);
  visit("traces", s.traces);
  visit("wants_page", s.wants_page);
  visit("dumps_passes", s.dumps_passes);
}

template <class T>
Json json_of(const T& member) {
  return member;
}
template <class T>
Json json_of(const std::optional<T>& member) {
  return member ? Json(*member) : Json();
}

template <class T>
void assign(T& member, const Json& json) {
  json.get_to(member);
}
template <class T>
void assign(std::optional<T>& member, const Json& json) {
  member = json.is_null() ? std::nullopt : std::optional(json.get<T>());
}

}  // namespace

std::vector<std::string> Settings::keys() {
  std::vector<std::string> keys;
  const Settings any;
  each_key(any, [&](const char* key, auto&, auto) { keys.emplace_back(key); });
  return keys;
}

void Settings::set(const std::string& key, const Reading& value) {
  each_key(*this, [&](const char* each, auto& member, auto read) {
    if (key == each) member = std::invoke(read, value);
  });
}

std::string Settings::text() const {
  Json json;
  each_member(*this, [&](const char* key, const auto& member) { json[key] = json_of(member); });
  return json.dump();
}

Settings Settings::parse(const std::string& text) try {
  const Json json = Json::parse(text);
  Settings settings;
  each_member(settings, [&](const char* key, auto& member) { assign(member, json.at(key)); });
  return settings;
} catch (const Json::exception& error) {
  fail("the job's settings are malformed: ", error.what());
}

}  // namespace meshwright
