#include "configs/hostfile.h"

#include <algorithm>

#include <regex>
#include "base/error.h"
#include "configs/schema.h"

namespace meshwright {
namespace {

constexpr size_t kLongestLine = 4096;

struct HostLine {
  std::string host;
  std::optional<int> slots;
};

// A line may end with a carriage return alone.
bool next_line(std::istream& text, std::string& line) {
  line.clear();
  char letter = 0;
  while (line.size() <= kLongestLine && text.get(letter) && letter != '\n' && letter != '\r') line += letter;
  if (letter == '\r' && text.peek() == '\n') text.ignore();
  return !text.fail() || !line.empty();
}

std::optional<HostLine> read_host_line(std::string line) {
  require(line.find('\0') == std::string::npos, "this is not UTF-8 text. If it is UTF-16, save it as UTF-8.");
  require(line.size() <= kLongestLine, "the line is longer than ", kLongestLine, " characters");
  line.erase(std::min(line.find('#'), line.size()));
  std::string spaced;
  for (const char letter : line) spaced += letter == '=' ? " = " : std::string(1, letter);
  std::istringstream words(spaced);
  HostLine entry;
  if (!(words >> entry.host)) return std::nullopt;
  check_host(entry.host);
  for (std::string key, equals, value; words >> key;) {
    const bool is_known = key == "slots" || key == "max_slots" || key == "max-slots";
    require(is_known && words >> equals >> value && equals == "=", "'", key,
            "' follows the host, where only slots=N may");
    const int count = Reading(key, Setting(value)).count();
    if (key == "slots") entry.slots = count;
  }
  // Daemons hardly ever listen on the ports that only root may use, and no node has more workers than that.
  static const std::regex low_number(R"((.*):0*([0-9]{1,3}))");
  std::smatch parts;
  if (!entry.slots && std::regex_match(entry.host, parts, low_number))
    fail("'", entry.host, "' may be MPICH's count of processes, or a port. For a count write `", parts[1],
         " slots=", parts[2], "`, and for a port add slots=N.");
  return entry;
}

}  // namespace

void read_hostfile(JobConfig& config, std::istream& text, const std::string& name, bool keeps_devices) {
  std::vector<HostLine> hosts;
  int number = 0;
  for (std::string line; next_line(text, line);) {
    if (++number == 1 && line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
    try {
      const std::optional<HostLine> entry = read_host_line(line);
      if (!entry) continue;
      const auto known = std::ranges::find(hosts, entry->host, &HostLine::host);
      if (known == hosts.end()) {
        hosts.push_back(*entry);
      } else {  // Each line of a host adds to its slots.
        known->slots = std::min(known->slots.value_or(1) + entry->slots.value_or(1), kLargestCount);
      }
      require(hosts.size() <= kLargestCount, "there are more than ", kLargestCount, " hosts");
    } catch (const Error& error) {
      fail(name, ':', number, ": ", error.what());
    }
  }
  require(!hosts.empty(), name, ": it names no host");
  config.hosts.clear();
  for (const HostLine& entry : hosts) config.hosts.push_back(entry.host);
  config.nodes = static_cast<int>(hosts.size());
  config.origins["cluster.nodes"] = name;
  const auto first = std::ranges::find_if(hosts, [](const HostLine& entry) { return entry.slots.has_value(); });
  if (keeps_devices || first == hosts.end()) return;
  for (const HostLine& entry : hosts) {
    require(entry.slots.value_or(1) == first->slots, name, ": ", first->host, " has ", *first->slots, " slots and ",
            entry.host, " has ", entry.slots.value_or(1), entry.slots ? "" : " (each line without slots=N is one)",
            ", but every node runs as many workers. Choose one number with --devices-per-node.");
  }
  config.devices_per_node = first->slots;
  config.origins["cluster.devices_per_node"] = name;
}

}  // namespace meshwright
