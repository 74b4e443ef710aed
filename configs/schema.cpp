#include "configs/schema.h"

#include <algorithm>
#include <charconv>
#include <numeric>
#include <regex>
#include <utility>

#include "ir/error.h"

namespace meshwright {
namespace {

constexpr int64_t kLargestCount = 1 << 15;
constexpr std::string_view kEnvPrefix = "env.";

// One setting on its way into a JobConfig.
class Reading {
 public:
  Reading(const std::string& key, const Setting& value) : key_(key), value_(value) {}

  bool is_list() const { return value_.index() == 1; }

  const std::string& text() const {
    require(!is_list(), key_, " takes one value, not a list");
    return std::get<std::string>(value_);
  }

  std::vector<std::string> list() const {
    require(is_list(), key_, " takes a list, such as [--epochs, 3]");
    return std::get<1>(value_);
  }

  std::optional<std::string> text_or_auto() const { return text() == "auto" ? std::nullopt : std::optional(text()); }

  int64_t integer(int64_t least, int64_t most) const {
    int64_t number = 0;
    const auto [end, error] = std::from_chars(text().data(), text().data() + text().size(), number);
    const bool whole = error == std::errc() && *end == '\0';
    require(whole && number >= least && number <= most, key_, " is '", text(), "', but must be a whole number from ",
            least, " to ", most);
    return number;
  }

  int count() const { return static_cast<int>(integer(1, kLargestCount)); }
  std::optional<int> count_or_auto() const { return text_or_auto() ? std::optional(count()) : std::nullopt; }

  void one_of(const std::vector<std::string>& choices) const {
    require(std::ranges::count(choices, text()) > 0, key_, " is '", text(), "', but must be ", join(choices, " or "));
  }

  bool flag() const {
    static const std::regex yes("true|yes|on", std::regex::icase);
    static const std::regex no("false|no|off", std::regex::icase);
    if (std::regex_match(text(), yes)) return true;
    require(std::regex_match(text(), no), key_, " is '", text(), "', but must be true or false");
    return false;
  }

  std::optional<int64_t> bytes_or_auto() const {
    if (!text_or_auto()) return std::nullopt;
    static const std::regex form(R"((\d{1,12}(?:\.\d+)?) ?(?:([KMGT])(i?))?B?)");
    std::smatch parts;
    require(std::regex_match(text(), parts, form), key_, " is '", text(), "', but must be auto or a size like 512MiB");
    double bytes = std::stod(parts[1]);
    const size_t power = parts[2].matched ? std::string_view("KMGT").find(*parts[2].first) + 1 : 0;
    for (size_t step = 0; step < power; ++step) bytes *= parts[3].length() > 0 ? 1024 : 1000;
    return static_cast<int64_t>(std::min(bytes, 1e18));
  }

 private:
  const std::string& key_;
  const Setting& value_;
};

void set_nodes(JobConfig& config, const Reading& value) {
  config.hosts.clear();
  if (value.is_list()) {
    config.hosts = value.list();
  } else if (value.text().find_first_not_of("-0123456789") == std::string::npos) {
    config.nodes = value.count();
    return;
  } else {
    std::istringstream names(std::regex_replace(value.text(), std::regex(","), " "));
    for (std::string name; names >> name;) config.hosts.push_back(name);
  }
  require(!config.hosts.empty(), "cluster.nodes names no host");
  for (const std::string& host : config.hosts) {
    require(std::ranges::count(config.hosts, host) == 1, "cluster.nodes names ", host, " twice");
  }
  config.nodes = static_cast<int>(config.hosts.size());
}

using Setter = void (*)(JobConfig&, const Reading&);

const std::map<std::string, Setter>& setters() {
  using C = JobConfig;
  using R = const Reading;
  static const std::map<std::string, Setter> table = {
      {"script", [](C& c, R& value) { c.script = value.text(); }},
      {"args", [](C& c, R& value) { c.args = value.list(); }},
      {"cluster.nodes", set_nodes},
      {"cluster.devices_per_node", [](C& c, R& value) { c.devices_per_node = value.count_or_auto().value_or(1); }},
      {"cluster.device",
       [](C&, R& value) {
         value.one_of({"auto", "cpu"});
       }},
      {"cluster.threads_per_device", [](C& c, R& value) { c.threads_per_device = value.count_or_auto(); }},
      {"cluster.interface", [](C& c, R& value) { c.interface = value.text_or_auto(); }},
      {"cluster.transport",
       [](C&, R& value) {
         value.one_of({"auto", "mpi"});
       }},
      {"parallel.data", [](C& c, R& value) { c.pins.data = value.count_or_auto(); }},
      {"parallel.tensor", [](C& c, R& value) { c.pins.tensor = value.count_or_auto(); }},
      {"parallel.random_plan", [](C& c, R& value) { c.pins.random_plan = value.integer(0, UINT32_MAX); }},
      {"memory.saved_activations", [](C& c, R& value) { c.saved_activation_bytes = value.bytes_or_auto(); }},
      {"kernels.tuned", [](C& c, R& value) { c.tuned_kernels = value.flag(); }},
  };
  return table;
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

std::string_view last_part(std::string_view key) { return key.substr(key.rfind('.') + 1); }

// A key may be misspelt, or spelt right in the wrong section.
std::string nearest_key(const std::string& key) {
  std::vector<std::string> known = {"env"};
  for (const auto& entry : setters()) {
    known.push_back(entry.first);
    known.push_back(entry.first.substr(0, entry.first.find('.')));
  }
  return std::ranges::min(known, {}, [&](const std::string& other) {
    return std::min(edit_distance(key, other), 1 + 2 * edit_distance(last_part(key), last_part(other)));
  });
}

}  // namespace

bool is_section(const std::string& key) {
  return key == "env" ||
         std::ranges::any_of(setters(), [&](auto& entry) { return entry.first.starts_with(key + "."); });
}

void check_key(const std::string& key) {
  if (key.starts_with(kEnvPrefix)) {
    require(key != kEnvPrefix && key.find('=') == std::string::npos, "'", key, "' names no environment variable");
  } else if (!is_section(key) && !setters().contains(key)) {
    fail("unknown key '", key, "'. The nearest valid key is '", nearest_key(key), "'.");
  }
}

void apply(JobConfig& config, const std::string& key, const Setting& value) {
  check_key(key);
  require(!is_section(key), key, " is a section, which holds keys and no value of its own");
  if (key.starts_with(kEnvPrefix)) {
    config.env[key.substr(kEnvPrefix.size())] = Reading(key, value).text();
  } else {
    setters().at(key)(config, Reading(key, value));
  }
}

void validate(const JobConfig& config) {
  const Pins& pins = config.pins;
  if (!pins.data && !pins.tensor) return;
  const char* key = pins.tensor ? "parallel.tensor" : "parallel.data";
  const std::string place = config.origins.contains(key) ? config.origins.at(key) + ": " : "";
  const int ranks = config.ranks();
  require(!pins.random_plan, place, key, " cannot be pinned together with parallel.random_plan");
  if (pins.data && pins.tensor) {
    require(*pins.data * *pins.tensor == ranks, place, "parallel.tensor (", *pins.tensor, ") x parallel.data (",
            *pins.data, ") is ", *pins.data * *pins.tensor, " ranks, but the cluster has ", ranks);
  }
  const int degree = pins.tensor ? *pins.tensor : *pins.data;
  require(ranks % degree == 0, place, key, " (", degree, ") does not divide the cluster's ", ranks, " ranks");
  require(degree == 1 || degree == ranks, place, key, " (", degree, ") on ", ranks,
          " ranks needs a mesh of two axes, but meshes have one. Use 1, ", ranks, " or auto.");
}

}  // namespace meshwright
