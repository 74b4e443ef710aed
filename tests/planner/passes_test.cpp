// Each pass has a file in tests/planner/passes: a line of options, a recorded graph, and after a rule the text that the
// pass must leave. With MESHWRIGHT_REWRITE_TEXTS=1 the tests write that text instead, for a person to review.
#include "planner/choosing/passes.h"

#include <filesystem>
#include <fstream>
#include <random>
#include <regex>

#include "ir/graph_text.h"
#include "ir/plan_text.h"
#include "ir/wire.h"
#include "planner/lowering/draft_text.h"
#include "tests/planning.h"

namespace meshwright {
namespace {

constexpr std::string_view kRuleBetweenTexts = "-----\n";

struct PassText {
  std::string pass;
  std::string text;
};

// Each number that is `size`, or one more, follows a run's one size.
Sizing sizing_of(Graph graph, int64_t size) {
  Sizing sizing{{{.size = 0, .least = size, .most = size}, {.times = {0, -1, -1}, .constant = 1}}};
  const Ints numbers = Numbers(graph).values();
  for (size_t place = 0; place < numbers.size(); ++place) {
    if (numbers[place] == size || numbers[place] == size + 1)
      sizing.uses.push_back({place, static_cast<int>(numbers[place] - size)});
  }
  return sizing;
}

std::vector<PassText> texts_of_passes(const Graph& graph, const Hardware& hardware, const Pins& pins,
                                      const Ints& sizes = {}) {
  std::vector<PassText> texts;
  Planner planner(hardware, pins);
  planner.tolerate_shortage();
  planner.dump_passes([&](const std::string&, const std::string& file, std::string text) {
    texts.push_back({std::filesystem::path(file).stem().string().substr(3), std::move(text)});
  });
  planner.add_segment(0, graph, sizes.empty() ? Sizing() : sizing_of(graph, sizes[0]));
  planner.plan(0, std::vector<Placement>(graph.inputs.size()), {}, sizes);
  return texts;
}

std::vector<PassText> texts_of_case(std::string_view given) {
  const size_t graph_begins = given.find('\n', given.find("options")) + 1;
  TextReader in(given.substr(0, graph_begins));
  Hardware hardware;
  Pins pins;
  bool recomputes = false;
  bool chunks = false;
  bool offloads = false;
  Ints sizes;
  in.next_line(), in.expect("options");
  in.attribute("data", pins.data, {1});
  in.attribute("pipeline", pins.pipeline, {1});
  in.attribute("micro_batches", pins.micro_batches, {1});
  in.attribute("zero", pins.zero, {0});
  in.attribute("memory", hardware.memory_bytes, Hardware().memory_bytes);
  in.attribute("sizes", sizes);
  in.flag("recompute", recomputes);
  in.flag("chunks", chunks);
  in.flag("offload", offloads);
  in.end_line();
  if (offloads) pins.offload = Offload::kAlways;
  if (chunks) pins.micro_batches.reset();
  if (recomputes) pins.recompute = Recompute::kAlways;
  hardware.devices_per_node = pins.data.value_or(1) * pins.pipeline.value_or(1);
  return texts_of_passes(parse_graph(given.substr(graph_begins)), hardware, pins, sizes);
}

std::vector<std::string> names_of_passes() {
  std::vector<std::string> names;
  for (const GraphPass& pass : graph_passes()) names.emplace_back(pass.name);
  for (const LoweringPass& pass : lowering_passes()) names.emplace_back(pass.name);
  for (const FinalPass& pass : final_passes()) names.emplace_back(pass.name);
  return names;
}

// So that a change to the cost model rewrites no file.
std::string without_costs(const std::string& text) {
  return std::regex_replace(text, std::regex(R"( (flops|seconds)=\S+)"), "");
}

using EveryPass = testing::TestWithParam<std::string>;

TEST_P(EveryPass, LeavesTheTextInItsFile) {
  const std::string path = concat(MESHWRIGHT_SOURCE_DIR, "/tests/planner/passes/", GetParam(), ".txt");
  const std::string file = concat(std::ifstream(path).rdbuf());
  const size_t rule = file.find(kRuleBetweenTexts);
  ASSERT_NE(rule, std::string::npos) << path;
  const std::vector<PassText> texts = texts_of_case(file.substr(0, rule));
  const auto after = std::ranges::find(texts, GetParam(), &PassText::pass);
  ASSERT_NE(after, texts.end()) << "The pass does not apply.";
  const std::string left = without_costs(after->text);
  EXPECT_EQ(left == without_costs(std::prev(after)->text), GetParam() == "verify") << "Only it may change nothing.";
  if (std::getenv("MESHWRIGHT_REWRITE_TEXTS") != nullptr) {
    std::ofstream(path) << file.substr(0, rule) << kRuleBetweenTexts << left;
  } else {
    EXPECT_EQ(left, file.substr(rule + kRuleBetweenTexts.size()));
  }
}

INSTANTIATE_TEST_SUITE_P(Passes, EveryPass, testing::ValuesIn(names_of_passes()),
                         [](const auto& test) { return test.param; });

// Ops with every kind of argument, which need make no sense.
Graph graph_of_random_ops(std::mt19937& random) {
  auto below = [&](size_t count) { return static_cast<int>(random() % count); };
  const double real = std::ldexp(static_cast<double>(random()) - 2e9, below(600) - 300);
  const std::vector<Arg> args = {Arg(),
                                 true,
                                 int64_t{below(1000) - 500},
                                 real,
                                 3.0,
                                 -std::numeric_limits<double>::infinity(),
                                 std::complex(real, 1.0),
                                 Ints(below(3), -1),
                                 std::vector<double>(below(3), real),
                                 std::string("a \"b\" \\ \n# é"),
                                 DeviceArg{}};
  Sketch sketch;
  sketch.graph.modules.push_back({"h.0 \"x\""});
  std::vector<ValueId> values = {sketch.weight({below(9), 3}), sketch.input({})};
  for (int count = 1 + below(20); count > 0; --count) {
    sketch.builder.set_origin(below(5) - 1, below(2) - 1, below(2) == 0);
    const std::vector<ValueId> inputs = {values[below(values.size())], values[below(values.size())], values.back()};
    values.push_back(sketch.builder.emit("some::op.overload", {TensorArg{}, args[below(args.size())], TensorListArg{2}},
                                         inputs, {DType::kBFloat16, Shape(below(4), below(100))}));
  }
  sketch.output(values.back());
  return sketch.graph;
}

TEST(TextForms, RandomGraphsComeBackWhole) {
  std::mt19937 random(1);
  for (int count = 0; count < 300; ++count) {
    const Graph graph = graph_of_random_ops(random);
    EXPECT_EQ(encode(parse_graph(to_text(graph))), encode(graph)) << to_text(graph);
  }
}

std::string read_and_written(const PassText& left) {
  if (left.pass == "recorded" || std::ranges::count(graph_passes(), left.pass, &GraphPass::name) > 0)
    return to_text(parse_graph(left.text));
  const auto passes = lowering_passes();
  const auto pass = std::ranges::find(passes, left.pass, &LoweringPass::name);
  const bool is_draft = pass != passes.end() && pass->leaves == LoweringPass::kDraft;
  return is_draft ? to_text(parse_draft(left.text)) : to_text(parse_plan(left.text));
}

TEST(TextForms, WhatEachPassLeavesOfRandomPlansComesBackWhole) {
  for (int seed = 0; seed < 24; ++seed) {
    const Graph graph = training_step(24 + seed, 16, 2 + seed % 3);
    const std::vector<PassText> texts =
        texts_of_passes(graph, {.devices_per_node = 1 + seed % 4}, {.random_plan = seed});
    for (const PassText& left : texts) EXPECT_EQ(read_and_written(left), left.text) << left.pass;
    Plan plan = parse_plan(texts.back().text);
    EXPECT_NO_THROW(run_final_passes(plan)) << texts.back().text;
  }
}

TEST(TextForms, AMistakeIsNamedWithItsLine) {
  EXPECT_THAT([] { parse_graph("input %0 : f32[2]\n%1 = aten::relu(%0 : f32[2]\n"); }, fails_with("ine 2"));
}

}  // namespace
}  // namespace meshwright
