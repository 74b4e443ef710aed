"""What GPUs must pass, be they real or the host GPU. scripts/test-gpu runs it, and the bundle runs it by its marks.

NCCL refuses two ranks on one card, unless it takes them to be on different hosts. So where there is only one GPU, the
tests of several workers give each a daemon with an NCCL_HOSTID of its own, and NCCL joins them by sockets.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpu_jobs import (
    DETERMINISTIC,
    FEED,
    MODELS,
    ON_DEVICE,
    REPEATED_ATOMICS,
    assert_copies_stay_equal,
    assert_deterministic,
    assert_feeds_through_shared_memory,
    assert_models_train_as_on_the_cpu,
    assert_nccl_conforms,
    launch,
    pinned,
    run_on_device,
)
from jobs import (
    COMMANDS,
    COMPARED_TRAINING,
    ENDLESS_TRAINING,
    ROOT,
    descendants,
    running,
    survivors,
)

ON_HOST = "HOST_GPUS" in os.environ
GPUS = len(os.environ["HOST_GPUS"].split(",")) if ON_HOST else torch.cuda.device_count()
ACCEPTANCE = Path(os.environ.get("MESHWRIGHT_ACCEPTANCE", ROOT.parent / "shared" / "acceptance" / "check"))
ONE_GPU = "--devices-per-node", 1, "--set", "cluster.device=cuda"
STRICT = ["--set", "env.CUDA_DEVICE_MAX_CONNECTIONS=1"], ["--set", "env.CUDA_LAUNCH_BLOCKING=1"]

pytestmark = pytest.mark.skipif(GPUS == 0 and "MESHWRIGHT_NEEDS_GPU" not in os.environ, reason="there is no GPU")


@pytest.fixture(autouse=True)
def hidden_gpus():
    """Overrides the fixture that hides them."""


@pytest.fixture
def workers(daemon):
    """Gives the options for a job of so many GPU workers, and leaves their daemons in `workers.daemons`."""

    def options(count, pins):
        own = ["--set", "cluster.device=cuda", *pinned(pins)]
        if count <= GPUS:
            options.daemons = [daemon()]
        else:
            options.daemons = [daemon(prefix=("env", f"NCCL_HOSTID=node{node}")) for node in range(count)]
            own += ["--set", "memory.limit=2GiB"]
        nodes = ",".join(each.address for each in options.daemons)
        return [*own, "--nodes", nodes, "--devices-per-node", count // len(options.daemons)]

    return options


@pytest.mark.smoke
def test_a_small_model_trains_as_on_the_cpu(script):
    outcome = launch(*ONE_GPU, script(COMPARED_TRAINING)).succeeded()
    assert float(outcome.out) < 1e-12
    assert outcome.report["ranks"][0]["device"] == "cuda"


@pytest.mark.nccl
@pytest.mark.parametrize(("ranks", "gpus"), [(1, "own"), (2, "own"), (4, "own"), (3, "shared")])
def test_nccl_passes_the_conformance_suite(ranks, gpus):
    if gpus == "own" and ranks > GPUS:
        pytest.skip(f"it needs {ranks} GPUs")
    assert_nccl_conforms(ranks, gpus)


@pytest.mark.correctness
@pytest.mark.parametrize("file", sorted(ON_DEVICE.glob("test_*.py")), ids=lambda file: file.stem)
def test_one_gpu_behaves_as_the_cpu_does(file):
    run_on_device(ONE_GPU, file).succeeded()


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("count", "pins", "strictness"),
    [(2, "data=2", []), (3, "random_plan=1", STRICT[0]), (4, "data=2 pipeline=2 micro_batches=3", STRICT[1])],
    ids=["data", "random", "pipeline"],
)
def test_several_workers_behave_as_the_cpu_does(workers, count, pins, strictness):
    # Ranks that share a card take turns on it, which is slow.
    some = [ON_DEVICE / f"test_{name}.py" for name in ("attention", "random_numbers", "training")]
    run_on_device([*workers(count, pins), *strictness], *([ON_DEVICE] if count <= GPUS else some)).succeeded()


@pytest.mark.parametrize(
    "pins",
    [
        pytest.param(pins, marks=pytest.mark.nccl if pins else pytest.mark.correctness)
        for pins in ("", "data=2 zero=3", "tensor=2", "pipeline=2 micro_batches=4")
    ],
)
def test_models_train_as_on_the_cpu(workers, pins):
    needs = {"unet": "diffusers", "resnet18": "torchvision"}
    names = [name for name in MODELS if importlib.util.find_spec(needs.get(name, "transformers"))]
    assert names, "it needs transformers"
    options = workers(2, pins) if pins else ONE_GPU
    assert_models_train_as_on_the_cpu(options, names + [f"{name}-bf16" for name in names])


@pytest.mark.acceptance
@pytest.mark.skipif(not ACCEPTANCE.exists(), reason=f"there is no {ACCEPTANCE}")
@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("cases", ["core.py", "models.py"])
@pytest.mark.parametrize("layout", ["single", "pipe2", "random3", "data2-tensor2", "offload"])
def test_the_acceptance_cases_equal_plain_pytorch(layout, cases, share):
    if layout != "single" and GPUS < 4:
        pytest.skip("it needs 4 GPUs")
    listed = subprocess.check_output([sys.executable, ACCEPTANCE.with_name(cases), "--list"])
    names = ",".join(list(json.loads(listed))[share::4])
    environment = os.environ | {"PATH": f"{COMMANDS}:{os.environ['PATH']}", "NVIDIA_TF32_OVERRIDE": "0"}
    environment |= {"pipe2": {"CUDA_LAUNCH_BLOCKING": "1"}, "random3": {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}}.get(
        layout, {}
    )
    command = sys.executable, ACCEPTANCE, cases, "-l", layout, "-k", names
    assert subprocess.run(command, env=environment).returncode == 0


@pytest.mark.smoke
def test_batches_arrive_through_shared_memory(script):
    assert_feeds_through_shared_memory(launch(*ONE_GPU, script(FEED)))


DRAWS = """
import torch, torch.nn.functional as F
torch.manual_seed(0)
draws = torch.rand(7, 33, device="mesh"), torch.randint(99, (7, 33), device="mesh"), F.dropout(torch.ones(99).cuda())
print([draw.tolist() for draw in draws], f"{torch.randn(999, device='mesh', dtype=torch.double).sum().item():.9f}")
"""


@pytest.mark.smoke
def test_a_gpu_draws_the_numbers_that_a_cpu_worker_draws(script):
    on_cpu = launch("--set", "cluster.device=cpu", script(DRAWS)).succeeded()
    assert launch(*ONE_GPU, script(DRAWS)).succeeded().out == on_cpu.out


TF32 = """
import torch, torch.nn.functional as F
x, w = torch.randn(8, 64, 32, 32), torch.randn(64, 64, 3, 3)
for allowed in False, True:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
    for op in F.conv2d, lambda x, w: x.view(-1, 512) @ w.view(512, -1):
        print((op(x.cuda(), w.cuda()).cpu() - op(x.double(), w.double())).abs().max().item() > 2e-3)
"""


@pytest.mark.correctness
def test_the_scripts_tf32_settings_hold(script):
    if ON_HOST or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    assert launch(*ONE_GPU, script(TF32)).succeeded().out.split() == ["False", "False", "True", "True"]


@pytest.mark.correctness
def test_an_index_out_of_range_ends_the_job_with_a_message(script):
    text = "import torch; print(torch.ones(4).cuda()[torch.tensor([9]).cuda()].item())"
    outcome = launch(*ONE_GPU, script(text))
    assert (outcome.code != 0, outcome.out) == (True, "")
    assert "rank 0 on " in outcome.err
    assert ("out of bounds" if ON_HOST else "assert") in outcome.err


@pytest.mark.nccl
def test_copies_of_a_weight_stay_equal_where_its_gradient_adds_atomically(script, workers):
    assert_copies_stay_equal(launch(*workers(2, "data=2 zero=0"), script(REPEATED_ATOMICS)))


@pytest.mark.correctness
def test_a_script_that_asks_for_determinism_gets_it_or_pytorchs_error(script):
    assert_deterministic(lambda: launch(*ONE_GPU, script(DETERMINISTIC)))


@pytest.mark.nccl
def test_a_lost_worker_is_named_and_its_peers_end(script, workers):
    with running(*workers(2, "data=2"), "--set", "recovery.max_restarts=0", script(ENDLESS_TRAINING)) as launcher:
        processes = [worker for each in workers.daemons for worker in descendants(each)]
        processes[-1].kill()
        assert launcher.wait(30) != 0
        assert "rank 1 on " in launcher.stderr.read()
    assert survivors(processes) == []
