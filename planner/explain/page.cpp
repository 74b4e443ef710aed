#include "planner/explain/page.h"

#include <algorithm>
#include <array>
#include <iomanip>

#include "planner/explain/details.h"
#include "planner/explain/summary.h"

namespace meshwright {
namespace {

// In pixels.
constexpr double kChartLeft = 76;
constexpr double kChartWidth = 900;
constexpr double kRowHeight = 26;
constexpr double kCurveHeight = 180;

constexpr std::array kSpellNames = {"forward and update", "backward", "communicating"};
constexpr std::array kPalette = {"#3b78c4", "#e08a2e", "#3f9d6b", "#b54f9c",
                                 "#c94a45", "#7a6bd1", "#8a7248", "#2fa3b1"};

constexpr const char* kPageHead = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Meshwright plan</title><style>
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1200px; margin: 2em auto; padding: 0 1em }
pre { font-size: 12.5px; overflow-x: auto; background: #8881; padding: .8em; margin: .3em 0 }
pre.summary { white-space: pre-wrap }
p.lead { font-size: 18px; margin: .2em 0 }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { text-align: left; padding: .25em 1.4em .25em 0; border-bottom: 1px solid #8884; white-space: nowrap }
svg { width: 100% } svg text { font-size: 12px; fill: currentColor } line { stroke: #8886 }
i { display: inline-block; width: .8em; height: .8em; margin: 0 .35em 0 1em } summary { cursor: pointer }
</style></head><body>
)";

std::string as_html(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    const bool special = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    safe += special ? concat("&#", int{letter}, ';') : std::string(1, letter);
  }
  return safe;
}

std::string size_text(int64_t bytes) { return spell_bytes(static_cast<double>(bytes)); }

void draw_key(std::ostream& out, size_t colour, const std::string& name) {
  out << "<i style='background:" << kPalette.at(colour % kPalette.size()) << "'></i>" << name;
}

void draw_label(std::ostream& out, double x, double y, const char* anchor, const std::string& text) {
  out << "<text x='" << x << "' y='" << y << "' text-anchor='" << anchor << "'>" << text << "</text>";
}

void open_chart(std::ostream& out, const char* name, double height) {
  out << "<svg class='" << name << "' role='img' aria-label='" << name << "' viewBox='0 0 1000 " << height << "'>";
}

// The summary's line with that label, if it has one.
void draw_lead(std::ostream& out, std::string_view summary, const char* label) {
  const std::string start = concat("\n  ", label, ' ');
  if (summary.find(start) == std::string_view::npos) return;
  summary.remove_prefix(summary.find_first_not_of(' ', summary.find(start) + start.size()));
  out << "<p class='lead'>" << as_html(summary.substr(0, summary.find('\n'))) << "</p>";
}

// The first and the last of its forward pass.
std::string modules_of(const Stage& stage, const std::vector<Module>& modules) {
  std::vector<std::string> paths;
  for (const Instruction& instruction : stage.instructions) {
    const auto* compute = std::get_if<Compute>(&instruction.action);
    if (compute != nullptr && compute->flops > 0 && !compute->op.backward && compute->op.module >= 0)
      paths.push_back(modules.at(compute->op.module).path);
  }
  std::erase(paths, "");
  if (paths.empty()) return "";
  return paths.front() == paths.back() ? paths.front() : concat(paths.front(), " to ", paths.back());
}

void draw_stages(std::ostream& out, const SegmentPlan& segment, const std::vector<Module>& modules) {
  out << "<h3>Stages</h3><table><tr><th>Stage<th>Ranks<th>Mesh<th>Modules<th>Weights<th>Arena<th>Peak<th>Sent";
  const Plan& plan = segment.plan;
  for (size_t index = 0; index < plan.stages.size(); ++index) {
    const Stage& stage = plan.stages[index];
    int64_t weights = 0;
    for (const Binding& input : plan.inputs) {
      const Buffer& buffer = plan.buffers[input.buffer];
      if (input.weight && input.cast_of < 0 && stage.mesh.contains(buffer.mesh.first))
        weights += buffer.largest_bytes(1);
    }
    out << "<tr><td>" << index << "<td>" << stage.mesh << "<td>" << join(stage.mesh.axes, " &times; ") << "<td>"
        << as_html(modules_of(stage, modules)) << "<td>" << size_text(weights) << "<td>" << size_text(stage.arena_bytes)
        << "<td>" << size_text(segment.footprints[index].total()) << "<td>"
        << size_text(segment.forecast.stages.at(index).sent_bytes);
  }
  out << "</table><p>Sizes are predicted, for each device.</p>\n";
}

void draw_timeline(std::ostream& out, const Plan& plan, const Hardware& hardware) {
  std::vector<std::vector<Interval>> rows;
  forecast(plan, CostModel(hardware, plan.stages[0].mesh, plan.micro_batches), &rows);
  double end = 1e-9;
  for (const std::vector<Interval>& row : rows) end = std::max(end, row.empty() ? 0 : row.back().end);
  const double height = kRowHeight * static_cast<double>(rows.size());
  out << "<h3>Timeline</h3><p>Predicted. Gaps are waits for other stages.";
  for (size_t kind = 0; kind < kSpellNames.size(); ++kind) draw_key(out, kind, kSpellNames.at(kind));
  out << "</p>";
  open_chart(out, "timeline", height + 20);
  for (const double part : {0.0, 0.25, 0.5, 0.75, 1.0}) {
    const double x = kChartLeft + part * kChartWidth;
    out << "<line x1='" << x << "' x2='" << x << "' y2='" << height << "'/>";
    draw_label(out, x, height + 15, part < 1 ? "middle" : "end", spell_seconds(part * end));
  }
  for (size_t stage = 0; stage < rows.size(); ++stage) {
    const double top = kRowHeight * static_cast<double>(stage);
    draw_label(out, kChartLeft - 8, top + 16, "end", concat("stage ", stage));
    for (const Interval& interval : rows[stage]) {
      const double width = (interval.end - interval.start) / end * kChartWidth;
      if (width < 0.05) continue;
      const auto kind = static_cast<size_t>(interval.kind);
      out << "<rect x='" << kChartLeft + interval.start / end * kChartWidth << "' y='" << top << "' width='" << width
          << "' height='" << kRowHeight - 4 << "' fill='" << kPalette.at(kind) << "' opacity='"
          << (interval.micro_batch % 2 == 0 ? 1 : 0.7) << "'><title>" << kSpellNames.at(kind) << ", micro-batch "
          << interval.micro_batch << ", " << spell_seconds(interval.end - interval.start) << "</title></rect>";
    }
  }
  out << "</svg>\n";
}

void draw_memory(std::ostream& out, const SegmentPlan& segment, int64_t limit) {
  const auto top = static_cast<double>(std::max<int64_t>(segment.peak_bytes(), 1));
  auto height_of = [&](double bytes) { return 10 + kCurveHeight * (1 - bytes / top); };
  out << "<h3>Memory</h3><p>In use on each device, by instruction. The limit is " << size_text(limit) << '.';
  for (size_t stage = 0; stage < std::min(segment.footprints.size(), kPalette.size()); ++stage)
    draw_key(out, stage, concat("stage ", stage));
  out << "</p>";
  open_chart(out, "memory", kCurveHeight + 20);
  for (const double part : {0.0, 0.5, 1.0}) {
    const double y = height_of(part * top);
    out << "<line x1='" << kChartLeft << "' x2='" << kChartLeft + kChartWidth << "' y1='" << y << "' y2='" << y
        << "'/>";
    draw_label(out, kChartLeft - 8, y + 4, "end", spell_bytes(part * top));
  }
  for (size_t stage = 0; stage < segment.footprints.size(); ++stage) {
    const Footprint& footprint = segment.footprints[stage];
    const std::vector<int64_t>& live = footprint.in_arena;
    const int64_t besides = footprint.total() - segment.plan.stages[stage].arena_bytes;
    out << "<polyline fill='none' stroke-width='1.5' stroke='" << kPalette.at(stage % kPalette.size()) << "' points='";
    const size_t stride = live.size() / static_cast<size_t>(kChartWidth) + 1;
    for (size_t at = 0; at < live.size(); at += stride) {
      const int64_t most = std::ranges::max(std::span(live).subspan(at, std::min(stride, live.size() - at)));
      out << kChartLeft + kChartWidth * static_cast<double>(at) / static_cast<double>(live.size()) << ','
          << height_of(static_cast<double>(besides + most)) << ' ';
    }
    out << "'><title>stage " << stage << "</title></polyline>";
  }
  out << "</svg>\n";
}

}  // namespace

std::string draw_page(const std::string& summary, const std::vector<const SegmentPlan*>& segments,
                      const std::vector<Module>& modules, const Hardware& hardware) {
  std::ostringstream out;
  out << std::setprecision(5) << kPageHead << "<h1>Meshwright plan</h1>";
  for (const char* label : {"layout", "speed"}) draw_lead(out, summary, label);
  out << "<pre class='summary'>The plan has " << as_html(summary) << "</pre>\n";
  for (size_t index = 0; index < segments.size(); ++index) {
    const SegmentPlan& segment = *segments[index];
    if (segments.size() > 1) out << "<h2>Segment " << index + 1 << " of " << segments.size() << "</h2>";
    draw_stages(out, segment, modules);
    draw_timeline(out, segment.plan, hardware);
    draw_memory(out, segment, hardware.memory_bytes);
    out << "<h3>Layouts by module</h3><p>For each mesh axis, S is split along a dimension, B is broadcast and P is "
           "partial. A slash adds the state over micro-batches.</p>\n";
    for (const auto& [title, lines] : list_by_module(segment, modules))
      out << "<details><summary>" << as_html(title) << "</summary><pre>" << as_html(lines) << "</pre></details>\n";
  }
  out << "</body></html>\n";
  return out.str();
}

}  // namespace meshwright
