"""Which GPUs a job gets, what reaches their workers, and what it is told of those that it cannot have."""

import os

import pytest
from gpu_jobs import needs_host_gpu
from host_gpu import PROGRAMS, host_gpus
from jobs import COMPARED_TRAINING, ENDLESS_TRAINING, descendants, launch, running

pytestmark = needs_host_gpu


def test_there_is_a_worker_for_each_visible_gpu_and_the_script_is_told_of_them(script):
    text = "import torch; print(torch.cuda.get_device_name(), torch.cuda.get_device_capability())"
    environment = os.environ | host_gpus("A100,H100,H100") | {"CUDA_VISIBLE_DEVICES": "1,2"}
    outcome = launch(script(text), env=environment).succeeded()
    assert outcome.out == "Meshwright (2 x H100) (9, 0)\n"
    assert "2 workers on H100, with the transport nccl" in outcome.err
    assert outcome.report["transport"] == "nccl"


@pytest.mark.parametrize(("chosen", "expected"), [(None, None), ("tensors", "=tensors")])
def test_nccl_keeps_a_sites_interface_unless_the_job_chooses_one(network, daemon, script, chosen, expected):
    wires = network(2)
    daemons = [
        daemon(
            listen=f"{host.address}:0",
            prefix=(*host.prefix, "env", *map("=".join, host_gpus("H100", host.address).items())),
        )
        for host in wires.hosts
    ]
    tuning = dict.fromkeys(["FI_PROVIDER", "OFI_NCCL_PROTOCOL", "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT"], "7")
    settings = [f"env.{name}={value}" for name, value in tuning.items()] + [f"cluster.interface={chosen}"] * bool(
        chosen
    )
    options = "--nodes", ",".join(each.address for each in daemons), *(f"--set={each}" for each in settings)
    with running(*options, script(ENDLESS_TRAINING), prefix=wires.outside.prefix):
        (worker,) = descendants(daemons[1], "meshwright-cuda-worker")
        assert worker.environ().get("NCCL_SOCKET_IFNAME") == expected
        assert tuning.items() <= worker.environ().items()
        assert not [each.path for each in worker.memory_maps() if "libmpi" in each.path or "libpmix" in each.path]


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


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (host_gpus("A100", "b"), "the GPUs differ: node {0} has H100, but GPU 0 of node {1} is A100"),
        (
            host_gpus("H100", "b", 11080),
            "node {1} lacks CUDA: its NVIDIA driver runs CUDA 11.8 at most, but its PyTorch needs",
        ),
        (host_gpus("H100", "a"), "node {0} has 1 GPU for 2 workers of 2 daemons"),
    ],
)
def test_nodes_that_do_not_go_together_are_reported_before_the_script_starts(script, daemon, second, reason):
    prefixes = (["env", *map("=".join, variables.items())] for variables in (host_gpus("H100"), second))
    nodes = [daemon(prefix=prefix).address for prefix in prefixes]
    refused = launch("--nodes", ",".join(nodes), "--set", "cluster.device=cuda", script("print('ran')"))
    assert (refused.code != 0, refused.out) == (True, "")
    assert reason.format(*nodes) in refused.err

    on_cpus = launch("--nodes", ",".join(nodes), script(COMPARED_TRAINING)).succeeded()
    assert f"the job runs on CPUs, as {reason.format(*nodes)}" in on_cpus.err
    assert float(on_cpus.out) < 1e-12


def test_a_gpu_worker_that_cannot_open_its_gpu_says_so(script):
    only_a_driver = host_gpus("H100") | {"LD_PRELOAD": "", "LD_LIBRARY_PATH": str(PROGRAMS / "host_gpu")}
    outcome = launch("--set", "env.LD_LIBRARY_PATH=/nowhere", script(COMPARED_TRAINING), env=os.environ | only_a_driver)
    assert outcome.code != 0
    assert "rank 0 on " in outcome.err
    assert "CUDA could not describe the GPU" in outcome.err
