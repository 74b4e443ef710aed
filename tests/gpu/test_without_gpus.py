"""All of a GPU job that needs no GPU. The driver is a fake, and CPU workers stand in to run the plans."""

import json
import os
import subprocess
import sys

import pytest
from gpu_jobs import (
    FEED,
    HERE,
    MODELS,
    SEARCH_PATH,
    assert_feeds_through_shared_memory,
    assert_models_train_as_on_the_cpu,
)
from jobs import BUILD, COMPARED_TRAINING, ROOT, launch
from tapping import install_taps

needs_cuda_build = pytest.mark.skipif(not (BUILD / "bin" / "libdry_gpu.so").exists(), reason="PyTorch has no CUDA")


def fake_gpus(names, machine="a", cuda=99000):
    driver = {"LD_LIBRARY_PATH": str(BUILD / "fake_driver"), "FAKE_CUDA": str(cuda)}
    return driver | {"FAKE_GPUS": names, "FAKE_MACHINE": machine, "CUDA_VISIBLE_DEVICES": "0,1,2,3"}


# The script's own PyTorch is not to find the fake.
UNFAKED_SCRIPT = "--set", "env.LD_LIBRARY_PATH=/nowhere"


@pytest.fixture
def taps(tmp_path):
    return install_taps(tmp_path / "bin")


@needs_cuda_build
def test_the_models_gpu_plans_are_right_and_all_their_kernels_exist_and_compile(taps):
    names = MODELS + [f"{name}-bf16" for name in MODELS]
    options = *UNFAKED_SCRIPT, "--set", "parallel.data=2"
    assert_models_train_as_on_the_cpu(options, names, fake_gpus("H100,H100"), **taps)

    command = sys.executable, HERE / "dry_run.py", taps["commands"] / "1.orders"
    environment = os.environ | SEARCH_PATH
    runs = [subprocess.Popen([*command, sm], stdout=subprocess.PIPE, env=environment) for sm in ("80", "90")]
    answers = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    ampere, hopper = map(json.loads, answers)
    assert ampere["ops"] == hopper["ops"] > 3000
    assert ampere["kernels"] == hopper["kernels"] > 100
    for kind, run in ("efficient", ampere), ("flash", ampere), ("cudnn", hopper):
        assert f"aten::_scaled_dot_product_{kind}_attention_backward" in run["aten"]
    assert {"aten::convolution", "aten::convolution_backward", "aten::mm"} < set(ampere["aten"])


@needs_cuda_build
def test_random_graphs_are_right_under_random_gpu_plans(taps):
    tests = [ROOT / "tests" / "on_device" / f"test_{name}.py" for name in ("random_graphs", "fusion", "convolution")]
    options = *UNFAKED_SCRIPT, "--set", "parallel.random_plan=5", "-m", "pytest", "-q", "-p", "no:cacheprovider"
    outcome = launch(*options, *tests, env=os.environ | fake_gpus("H100,H100,H100"), cwd=ROOT, **taps).succeeded()
    assert (outcome.report["ranks"][0]["device"], len(outcome.report["ranks"])) == ("cuda", 3)


@needs_cuda_build
def test_batches_reach_local_gpu_workers_through_shared_memory(script, taps):
    options = *UNFAKED_SCRIPT, "--set", "parallel.data=2", script(FEED)
    assert_feeds_through_shared_memory(launch(*options, env=os.environ | fake_gpus("H100,H100"), **taps))
    assert (taps["commands"] / "0.orders").stat().st_size < 1 << 20


@needs_cuda_build
def test_there_is_a_worker_for_each_visible_gpu_and_the_script_is_told_of_them(script, taps):
    text = "import torch; print(torch.cuda.get_device_name(), torch.cuda.get_device_capability())"
    environment = os.environ | fake_gpus("A100,H100,H100") | {"CUDA_VISIBLE_DEVICES": "1,2"}
    outcome = launch(*UNFAKED_SCRIPT, script(text), env=environment, **taps).succeeded()
    assert outcome.out == "Meshwright (2 x H100) (9, 0)\n"
    assert "2 workers on H100, with the transport nccl" in outcome.err
    assert outcome.report["transport"] == "nccl"


@pytest.mark.parametrize(
    ("setting", "lack"),
    [("device=cuda", "lacks CUDA: it has no"), ("transport=nccl", "lacks CUDA"), ("transport=rdma", "lacks RDMA: ")],
)
def test_asking_for_what_a_node_lacks_names_the_node_and_the_lack(script, daemon, setting, lack):
    if "rdma" in setting and os.path.exists("/dev/infiniband"):
        pytest.skip("this machine has a verbs device")
    node = daemon().address
    outcome = launch("--nodes", node, "--set", f"cluster.{setting}", script("print('ran')"))
    assert (outcome.code != 0, outcome.out) == (True, "")
    assert f"--set: cluster.{setting.replace('=', ' is ')}, but node {node} {lack}" in outcome.err


@needs_cuda_build
@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (fake_gpus("A100", "b"), "the GPUs differ: node {0} has H100, but GPU 0 of node {1} is A100"),
        (fake_gpus("H100", "b", 11080), "node {1} lacks CUDA: its NVIDIA driver runs CUDA 11 at most"),
        (fake_gpus("H100", "a"), "node {0} has 1 GPU for 2 workers of 2 daemons"),
    ],
)
def test_nodes_that_do_not_go_together_are_reported_before_the_script_starts(script, daemon, second, reason):
    prefixes = (["env", *map("=".join, variables.items())] for variables in (fake_gpus("H100"), second))
    nodes = [daemon(prefix=prefix).address for prefix in prefixes]
    refused = launch("--nodes", ",".join(nodes), "--set", "cluster.device=cuda", script("print('ran')"))
    assert (refused.code != 0, refused.out) == (True, "")
    assert reason.format(*nodes) in refused.err

    on_cpus = launch("--nodes", ",".join(nodes), script(COMPARED_TRAINING)).succeeded()
    assert f"the job runs on CPUs, as {reason.format(*nodes)}" in on_cpus.err
    assert float(on_cpus.out) < 1e-12


@needs_cuda_build
def test_a_gpu_worker_that_cannot_open_its_gpu_says_so(script):
    outcome = launch(*UNFAKED_SCRIPT, script(COMPARED_TRAINING), env=os.environ | fake_gpus("H100"))
    assert outcome.code != 0
    assert "rank 0 on " in outcome.err
    assert "CUDA could not describe the GPU" in outcome.err
