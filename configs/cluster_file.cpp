#include "configs/cluster_file.h"

#include <algorithm>
#include <iomanip>
#include <set>

#include "base/error.h"
#include "configs/yaml_reader.h"

namespace meshwright {
namespace {

constexpr int kVersion = 1;
constexpr double kLargestRate = 1e20;

struct Figure {
  std::string section;
  std::string name;
  double* value;
  double least;
  double most;

  std::string key() const { return section + '.' + name; }
};

std::vector<Figure> figures_of(Hardware& hardware) {
  std::vector<Figure> figures;
  for (const NamedRate& each : kRates)
    figures.push_back({"per_second", each.name, &(hardware.per_second.*each.rate), 1, kLargestRate});
  for (const auto& [name, link] : {std::pair("within_node", &hardware.within_node),
                                   {"between_nodes", &hardware.between_nodes},
                                   {"from_script", &hardware.from_script}}) {
    figures.push_back({name, "latency_seconds", &link->latency_seconds, 0, 100});
    figures.push_back({name, "bytes_per_second", &link->bytes_per_second, 1, kLargestRate});
    figures.push_back({name, "overlap", &link->overlap, 0, 1});
  }
  return figures;
}

// A file that gives only the rates of matmuls and of memory gets the others in their usual proportions.
void fill_in(Hardware& hardware, const std::set<std::string>& given) {
  const Rates usual;
  Rates& rates = hardware.per_second;
  for (const NamedRate& each : kRates) {
    if (given.contains(concat("per_second.", each.name)) || each.rate == &Rates::ops) continue;
    const auto model = std::string_view(each.name).ends_with("_flops") ? &Rates::matmul_flops : &Rates::memory_bytes;
    rates.*each.rate = usual.*each.rate * (rates.*model / usual.*model);
  }
}

}  // namespace

Hardware read_cluster_file(const std::filesystem::path& file) {
  Hardware hardware;
  const std::vector<Figure> figures = figures_of(hardware);
  std::vector<std::string> keys = {"version", "nodes", "devices_per_node", "memory", "device"};
  for (const Figure& figure : figures) keys.insert(keys.end(), {figure.section, figure.key()});
  auto classify = [&](const std::string& key) {
    if (std::ranges::count(keys, key) == 0) refuse_key(key, keys);
    return std::ranges::count(figures, key, &Figure::section) > 0 ? Schema::Holds::kKeys : Schema::Holds::kValue;
  };
  std::set<std::string> given;
  auto apply = [&](const std::string& key, const Setting& setting, const std::string&) {
    require(classify(key) == Schema::Holds::kValue, key, " is a section, which holds keys and no value of its own");
    const Reading value(key, setting);
    given.insert(key);
    if (key == "version") value.one_of({concat(kVersion)});
    if (key == "nodes") hardware.nodes = value.count();
    if (key == "devices_per_node") hardware.devices_per_node = value.count();
    if (key == "device") value.one_of({"cpu", "cuda"}), hardware.has_gpus = value.text() == "cuda";
    if (key == "memory") hardware.memory_bytes = value.bytes();
    const auto figure = std::ranges::find(figures, key, &Figure::key);
    if (figure != figures.end()) *figure->value = value.number(figure->least, figure->most);
  };
  read_yaml_file(file, {"cluster file", "nodes: 8", classify, apply});

  std::vector<std::string> missing = {"nodes", "devices_per_node", "memory", "per_second.matmul_flops",
                                      "per_second.memory_bytes"};
  if (hardware.devices_per_node > 1) missing.emplace_back("within_node.bytes_per_second");
  if (hardware.nodes > 1) missing.emplace_back("between_nodes.bytes_per_second");
  std::erase_if(missing, [&](const std::string& key) { return given.contains(key); });
  require(missing.empty(), file.string(), ": the cluster file lacks ", join(missing));
  fill_in(hardware, given);
  return hardware;
}

std::string cluster_file_text(const Hardware& hardware) {
  std::ostringstream text;
  text << "version: " << kVersion << "\nnodes: " << hardware.nodes
       << "\ndevices_per_node: " << hardware.devices_per_node << "\nmemory: " << hardware.memory_bytes
       << (hardware.has_gpus ? "\ndevice: cuda" : "") << std::setprecision(std::numeric_limits<double>::max_digits10);
  Hardware copy = hardware;
  std::string section;
  for (const Figure& figure : figures_of(copy)) {
    if (*figure.value < figure.least) continue;  // A rate that follows from the others.
    if (figure.section != section) text << '\n' << (section = figure.section) << ':';
    text << "\n  " << figure.name << ": " << *figure.value;
  }
  return text.str() + '\n';
}

}  // namespace meshwright
