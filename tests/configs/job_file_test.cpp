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
    validate(config);
    return config;
  }
  void expect_error(const std::string& text, const std::string& message) const {
    EXPECT_THAT([&] { read(text); }, fails_with(message));
  }

  std::filesystem::path folder = testing::TempDir() + random_hex(8);
};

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
  expect_error("# old Mac\rcluster:\r  nodes: 0\r", "job.yaml:3: cluster.nodes is '0'");
  expect_error("args: [a\n", "not valid YAML");
  expect_error("script: a\n---\nscript: b\n", "one YAML document");
}

TEST_F(JobFile, PinsThatContradictTheClusterShowTheArithmetic) {
  expect_error("cluster: {nodes: 4}\nparallel:\n  data: 2\n  tensor: 3\n",
               "job.yaml:4: parallel.tensor (3) x parallel.data (2) is 6 ranks, but the cluster has 4");
  expect_error("cluster: {nodes: 4}\nparallel: {data: 3}", "parallel.data (3) does not divide the cluster's 4 ranks");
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
