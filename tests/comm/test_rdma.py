"""RDMA on real verbs. The guest boots once, for all of these."""

import pytest
from jobs import BUILD, assert_conforms, launch
from tapping import install_taps
from verbs.guest import lack, run_in_guest

PROGRAMS = BUILD / "bin"
pytestmark = [
    pytest.mark.skipif(lack() is not None, reason=lack() or ""),
    pytest.mark.skipif(not (PROGRAMS / "verbs_tests").exists(), reason="the build has no libibverbs"),
]

TRAINING = """
import torch
layers = torch.nn.Linear(40, 300), torch.nn.ReLU(), torch.nn.Linear(300, 3)
model = torch.nn.Sequential(*layers).to("mesh")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for _ in range(4):
    optimizer.zero_grad()
    loss = model(torch.randn(33, 40).to("mesh")).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
[weight.cpu() for weight in model.parameters()]
"""
# The emulated processor lacks this one's newer instructions, and other kernels would round in other ways. The
# training also has no root or tanh: MKL begins those with an estimate that each processor makes in its own way.
SAME_KERNELS = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}


def record_training(folder):
    (folder / "train.py").write_text(TRAINING)
    taps = install_taps(folder / "bin")
    settings = {"parallel.data": 2, "parallel.zero": 3, "kernels.tuned": "false", "cluster.threads_per_device": 1}
    settings |= {"cluster.transport": "mpi"} | {f"env.{name}": value for name, value in SAME_KERNELS.items()}
    options = [word for setting in settings.items() for word in ("--set", "{}={}".format(*setting))]
    launch("--nodes", 2, *options, folder / "train.py", **taps).succeeded()
    return taps["commands"]


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    recorded = record_training(tmp_path_factory.mktemp("recording"))
    worker = recorded / "real" / "meshwright-worker"
    replay = ["env", *map("=".join, SAME_KERNELS.items()), PROGRAMS / "verbs_replay", worker]
    for rank, interface in enumerate(["wide", "narrow"]):
        replay += [interface, recorded / f"{rank}.orders", recorded / f"{rank}.answers"]
    commands = {
        "conformance": [PROGRAMS / "conformance", 3, "rdma"],
        "device": [PROGRAMS / "verbs_tests"],
        "replay": replay,
    }
    return run_in_guest(commands, tmp_path_factory.mktemp("guest"))


def test_rdma_passes_the_conformance_suite(guest):
    assert_conforms(guest["conformance"])


def test_limits_credits_registration_and_teardown(guest):
    assert guest["device"].returncode == 0, guest["device"].stdout[-8000:]
    assert "[  PASSED  ]" in guest["device"].stdout


def test_a_training_recorded_on_mpi_gives_the_same_bytes(guest):
    assert guest["replay"].returncode == 0, guest["replay"].stdout
    ranks = [line.split() for line in guest["replay"].stdout.splitlines() if line.startswith("rank")]
    assert len(ranks) == 2
    assert sum(int(words[3]) for words in ranks) > 4 * 40 * 300
    assert all(int(words[5]) > 4 * 40 * 300 for words in ranks)
