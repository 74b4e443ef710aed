#include <fstream>

#include "comm/control/secret.h"
#include "configs/job_config.h"
#include "tests/support.h"

namespace meshwright {
namespace {

using testing::ElementsAre;

class JobFile : public testing::Test {
 protected:
  JobFile() { std::filesystem::create_directory(folder); }
  ~JobFile() override { std::filesystem::remove_all(folder); }

  JobConfig read(const std::string& text) const {
    std::ofstream(folder / "job.yaml", std::ios::binary) << text;
    JobConfig config = read_job_file(folder / "job.yaml");
    validate(config, config.nodes * config.devices_per_node.value_or(1));
    return config;
  }
  void expect_error(const std::string& text, const std::string& message) const {
    EXPECT_THAT([&] { read(text); }, fails_with(message));
  }

  std::filesystem::path folder = testing::TempDir() + random_hex(8);
};

TEST_F(JobFile, TheSettingsReachOtherProcessesWhole) {
  const JobConfig config = read(
      "cluster: {nodes: 4}\nparallel: {data: 2, schedule: gpipe}\nmemory: {limit: 3GiB}\ndata: {on_nodes: true}\n"
      "recovery: {spare_nodes: 1, snapshot_every: 250ms}\n");
  const Settings received = Settings::parse(config.text());
  EXPECT_EQ(received.text(), config.text());
  EXPECT_EQ(std::tuple(received.pins.data, received.pins.tensor, received.pins.schedule, received.pins.memory_limit),
            std::tuple(2, std::nullopt, Schedule::kGpipe, int64_t{3} << 30));
  EXPECT_EQ(std::tuple(received.loads_on_nodes, received.recovery.spare_nodes, received.recovery.snapshot_every),
            std::tuple(true, 1, 0.25));
  for (const std::string& key : Settings::keys()) EXPECT_THAT(config.text(), testing::HasSubstr('"' + key + '"'));
}

TEST_F(JobFile, SizeAndNestingAreLimitedAlsoThroughAliases) {
  expect_error("modules: &a {m: *a}", "job.yaml:1: an alias stands inside");
  std::string laughs = "modules:\n  l0: &l0 {stage: 0}\n";
  std::string chain = laughs;
  for (int level = 1; level < 40; ++level) {
    laughs += concat("  l", level, ": &l", level, " {a: *l", level - 1, ", b: *l", level - 1, "}\n");
    chain += concat("  l", level, ": &l", level, " {a: *l", level - 1, "}\n");
  }
  expect_error(laughs, "more than 100000 keys and values");
  expect_error(chain, "nested more than 32 deep");
  expect_error("args: " + std::string(5000, '['), "nested more than 32 deep");
  expect_error(std::string((1 << 20) + 1, '#'), "at most 1 MiB");
}

TEST_F(JobFile, ThousandsOfPinsMayShareAnAlias) {
  std::string text = "modules:\n  first: &pin {stage: 0, recompute: true}\n";
  for (int layer = 0; layer < 2000; ++layer) text += concat("  layers.", layer, ": *pin\n");
  EXPECT_EQ(read(text).modules.size(), 4002);
}

TEST_F(JobFile, EveryKeyIsRead) {
  const JobConfig config = read(R"(
script: train.py
env: {OMP_PROC_BIND: true}
cluster: {nodes: [a, "b:1"], devices_per_node: 2, device: cpu, threads_per_device: 3, interface: eth1, transport: mpi}
parallel: {data: 4, tensor: auto}
memory: {saved_activations: 1.5KiB}
kernels: {tuned: false}
)");
  EXPECT_EQ(config.script, folder / "train.py");
  EXPECT_EQ(config.env.at("OMP_PROC_BIND"), "true");
  EXPECT_THAT(config.hosts, ElementsAre("a", "b:1"));
  EXPECT_EQ(config.ranks(), 4);
  EXPECT_EQ(config.threads_per_device, 3);
  EXPECT_EQ(config.interface, "eth1");
  EXPECT_EQ(config.pins.data, 4);
  EXPECT_FALSE(config.pins.tensor);
  EXPECT_EQ(config.saved_activation_bytes, 1536);
  EXPECT_FALSE(config.tuned_kernels);
}

TEST_F(JobFile, ArgumentsStayAsTyped) {
  EXPECT_THAT(read("\xEF\xBB\xBF# é\r\nargs: [1e-4, no, 010, 1.10, null, ~, '', a b]").args,
              ElementsAre("1e-4", "no", "010", "1.10", "null", "~", "", "a b"));
}

TEST_F(JobFile, WindowsHabitsChangeNothing) {
  const JobConfig config = read("\xEF\xBB\xBFscript: a.py\r\n\r\nargs:\r\n  - 010\r\n\r\ncluster:\r\n  nodes: 2\r\n");
  EXPECT_EQ(config.script.filename(), "a.py");
  EXPECT_THAT(config.args, ElementsAre("010"));
  EXPECT_EQ(config.nodes, 2);
}

TEST_F(JobFile, AMisspeltKeyGetsItsLineAndTheNearestKey) {
  expect_error("script: a.py\r\n\r\ncluster:\r\n  nodse: 2\r\n",
               "job.yaml:4: unknown key 'cluster.nodse'. The nearest valid key is 'cluster.nodes'.");
  expect_error("paralel:\n  data: 2\n", "job.yaml:1: unknown key 'paralel'. The nearest valid key is 'parallel'.");
  expect_error("nodes: 2\n", "The nearest valid key is 'cluster.nodes'.");
}

TEST_F(JobFile, ARepeatedKeyGetsBothLines) {
  expect_error("cluster:\n  nodes: 2\n  nodes: 3\n",
               "job.yaml:3: the key 'cluster.nodes' is repeated. It was first set on line 2");
  expect_error("cluster: {nodes: 2}\ncluster: {device: cpu}\n", "job.yaml:2: the key 'cluster' is repeated");
  expect_error("cluster: {nodes: 2}\ncluster.nodes: 3\n", "job.yaml:2: the key 'cluster.nodes' is repeated");
}

TEST_F(JobFile, BadValuesAreNamed) {
  expect_error("cluster:\n  nodes: 0\n", "job.yaml:2: cluster.nodes is '0', but must be a whole number from 1");
  expect_error("cluster: {threads_per_device: 2.5}", "is '2.5', but must be a whole number");
  expect_error("cluster: {nodes: [a, a]}", "names a twice");
  expect_error("cluster: 2", "cluster is a section");
  expect_error("script:\nargs: []", "job.yaml:1: script lacks a value");
  expect_error("args: --lr 3", "args takes a list");
  expect_error("cluster:\n\tnodes: 2\n", "has a tab");
  expect_error("script:\u00a0a.py\n", "job.yaml:1 has a no-break space");
  expect_error("cluster:\n  nodes:\u00a02\n", "job.yaml:2 has a no-break space");
  expect_error("cluster:\n\u00a0\u00a0nodes: 2\n", "job.yaml:2 has a no-break space");
  expect_error("# old Mac\rcluster:\r  nodes: 0\r", "job.yaml:3: cluster.nodes is '0'");
  expect_error("args: [a\n", "not valid YAML");
  expect_error("# train\n, script: a\n", "job.yaml:2: this is not valid YAML");
  expect_error("script: a\n---\nscript: b\n", "one YAML document");
}

TEST_F(JobFile, PinsThatContradictTheClusterShowTheArithmetic) {
  expect_error("cluster: {nodes: 4}\nparallel:\n  data: 2\n  tensor: 3\n",
               "job.yaml:4: parallel.tensor (3) x parallel.data (2) is 6 ranks, but the cluster has 4");
  expect_error("cluster: {nodes: 4}\nparallel: {data: 3}", "parallel.data (3) does not divide the cluster's 4 ranks");
  expect_error("cluster: {nodes: 6}\nparallel: {data: 2, pipeline: 2}",
               "parallel.pipeline (2) x parallel.data (2) is 4 ranks, but the cluster has 6, which is not a multiple");
  expect_error("cluster: {nodes: 8}\nparallel: {data: 2, tensor: 1, pipeline: 2}",
               "job.yaml:2: parallel.pipeline (2) x parallel.tensor (1) x parallel.data (2) is 4 ranks, but the "
               "cluster has 8");
  expect_error("cluster: {nodes: 4}\nparallel: {expert: 3}",
               "parallel.expert (3) does not divide the cluster's 4 ranks");
  expect_error("parallel: {data: 2, expert: 4}", "parallel.expert (4) does not divide parallel.data (2)");
  expect_error("cluster: {nodes: 4}\nparallel: {data: 2, context: 4}", "parallel.context (4) x parallel.data (2) is 8");
  expect_error("parallel: {data: 32768, tensor: 32768, pipeline: 32768}", "is 35184372088832 ranks");
  expect_error("parallel:\n  random_plan: 1\n  zero: 0", "job.yaml:3: parallel.zero cannot be pinned together with");
}

TEST_F(JobFile, UnpinnedDegreesTakeUpTheRestOfAnyCluster) {
  const JobConfig config = read("cluster: {nodes: 8}\nparallel: {data: 2, tensor: 2}");
  EXPECT_EQ(stage_limit(config, 8).count, 2);
  EXPECT_NO_THROW(validate(config, 64));
  EXPECT_THAT([&] { validate(config, 2); }, fails_with("is 4 ranks, but the cluster has 2"));
}

TEST_F(JobFile, PipelineKeysAreReadAndAutoUnpinsThem) {
  JobConfig config = read("cluster: {nodes: 2}\nparallel: {pipeline: 2, micro_batches: 8, schedule: 1f1b, zero: 0}");
  const Pins& pins = config.pins;
  EXPECT_EQ(pins.pipeline, 2);
  EXPECT_EQ(pins.micro_batches, 8);
  EXPECT_EQ(pins.schedule, Schedule::kOneForwardOneBackward);
  EXPECT_EQ(pins.zero, 0);
  set_key(config, "parallel", "{pipeline: auto, micro_batches: auto, schedule: auto, zero: auto}", "--set");
  EXPECT_FALSE(pins.pipeline || pins.micro_batches || pins.schedule || pins.zero);
  expect_error("parallel: {zero: 4}", "parallel.zero is '4', but must be a whole number from 0 to 3");
  expect_error("parallel: {schedule: fast}", "must be auto or gpipe or 1f1b or zero_bubble");
}

TEST_F(JobFile, ModuleGlobsKeepTheirDotsBracketsAndOrder) {
  JobConfig config = read(R"(cluster: {nodes: 4}
modules:
  "h.[0-5]": {stage: 0}
  body: {stage: 1}
  body.stage: {stage: 2}
  head: {stage: 3}
)");
  set_key(config, "modules.h.0.stage", "1", "--set");
  set_key(config, "modules", "{'*.mlp': {stage: 2}, head: {stage: auto}}", "--set");
  set_key(config, "modules.\"h.[0-5]\".stage", "3", "--set");
  std::vector<std::string> pins;
  for (const ModulePin& pin : config.modules) pins.push_back(concat(pin.glob, '=', pin.stage));
  EXPECT_THAT(pins, ElementsAre("body=1", "body.stage=2", "h.0=1", "*.mlp=2", "h.[0-5]=3"));
  EXPECT_THAT(config.modules[0].describe(), testing::EndsWith("job.yaml:4: modules.\"body\".stage"));
}

TEST_F(JobFile, ALimitIsReadInAnyCaseButNeedsAUnit) {
  for (const auto& [text, bytes] : std::map<std::string, int64_t>{
           {"2GB", 2'000'000'000}, {"2 GiB", int64_t{2} << 30}, {"1.5g", 1'500'000'000}, {"1280mib", 1280 << 20}}) {
    JobConfig config;
    set_key(config, "memory.limit", text, "--set");
    EXPECT_EQ(config.pins.memory_limit, bytes) << text;
  }
  expect_error("memory: {limit: 2048}", "memory.limit is '2048', which has no unit");
  expect_error("memory: {limit: 0MB}", "must be more than 0");
  expect_error("memory: {limit: -1GB}", "must be auto or a size like 512MiB");
  expect_error("memory: {recompute: true}", "must be auto or never or always");
}

TEST_F(JobFile, BadModulePinsAreNamed) {
  expect_error("modules:\n  h.0: {offload: true}", "job.yaml:2: unknown key 'modules.h.0.offload'");
  expect_error("modules: {h: {recompute: always}}", "modules.h.recompute is 'always', but must be true or false");
  expect_error("modules: {h.0: 1}", "The keys of a module are 'stage' and 'recompute'");
  expect_error("modules: {stage: 1}", "names no module");
  expect_error("modules:\n  [0-5]: {stage: 0}", "in quotes if it has brackets");
  expect_error("modules: {h: {stage: -1}}", "modules.h.stage is '-1', but must be a whole number from 0");
  expect_error("modules:\n  h: {stage: 0}\n  h: {stage: 0}", "job.yaml:3: the key 'modules.h' is repeated");
  expect_error("cluster: {nodes: 4}\nparallel: {pipeline: 2}\nmodules: {h: {stage: 2}}",
               "job.yaml:3: modules.\"h\".stage is 2, but parallel.pipeline is 2, so stages run from 0 to 1");
  expect_error("modules: {h: {stage: 1}}", "is 1, but the cluster has 1 rank, so the only stage is 0");
  expect_error("cluster: {nodes: 4}\nparallel: {data: 2}\nmodules: {h: {stage: 2}}",
               "the cluster has 4 ranks and each stage takes parallel.data (2), so stages run from 0 to 1");
}

TEST_F(JobFile, SettingsWinOverTheFile) {
  JobConfig config = read("cluster: {nodes: [a, b]}\nargs: [x]");
  set_key(config, "cluster.nodes", "3", "--set");
  set_key(config, "args", "[1e-4, no]", "--set");
  set_key(config, "env.JSON", "{a: 1}", "--set");
  EXPECT_EQ(config.nodes, 3);
  EXPECT_TRUE(config.hosts.empty());
  EXPECT_THAT(config.args, ElementsAre("1e-4", "no"));
  EXPECT_EQ(config.env.at("JSON"), "{a: 1}");
  EXPECT_THAT([&] { set_key(config, "parallel.dta", "2", "--set"); }, fails_with("--set: unknown key 'parallel.dta'"));
}

}  // namespace
}  // namespace meshwright
