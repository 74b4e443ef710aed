"""What only GPUs can show. scripts/test-gpu runs it.

NCCL refuses two ranks on one card, unless it takes them to be on different hosts. So where there is only one GPU, the
tests of several workers give each a daemon with an NCCL_HOSTID of its own, and NCCL joins them by sockets.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpu_jobs import FEED, MODELS, assert_feeds_through_shared_memory, assert_models_train_as_on_the_cpu
from jobs import BUILD, COMMANDS, ENDLESS_TRAINING, ROOT, assert_conforms, descendants, launch, running, survivors

GPUS = torch.cuda.device_count()
ON_DEVICE = sorted((ROOT / "tests" / "on_device").glob("test_*.py"))
ACCEPTANCE = Path(os.environ.get("MESHWRIGHT_ACCEPTANCE", ROOT.parent / "shared" / "acceptance" / "check"))
ONE_GPU = "--devices-per-node", 1, "--set", "cluster.device=cuda"
pytestmark = pytest.mark.skipif(GPUS == 0, reason="there is no GPU")


@pytest.fixture(autouse=True)
def hidden_gpus():
    """Overrides the fixture that hides them."""


@pytest.fixture
def workers(daemon):
    """Gives the options for a job of so many GPU workers, and leaves their daemons in `workers.daemons`."""

    def options(count, *pins):
        own = ["--set", "cluster.device=cuda", *(word for pin in pins for word in ("--set", f"parallel.{pin}"))]
        if count <= GPUS:
            options.daemons = [daemon()]
        else:
            options.daemons = [daemon(prefix=("env", f"NCCL_HOSTID=node{node}")) for node in range(count)]
            own += ["--set", "memory.limit=2GiB"]
        nodes = ",".join(each.address for each in options.daemons)
        return [*own, "--nodes", nodes, "--devices-per-node", count // len(options.daemons)]

    return options


def run_on_device(options, *files):
    launch(*options, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files, cwd=ROOT).succeeded()


@pytest.mark.parametrize(("ranks", "gpus"), [(1, "own"), (2, "own"), (4, "own"), (3, "shared")])
def test_nccl_passes_the_conformance_suite(ranks, gpus):
    if gpus == "own" and ranks > GPUS:
        pytest.skip(f"it needs {ranks} GPUs")
    assert_conforms(
        subprocess.run(
            [BUILD / "bin" / "cuda_conformance", str(ranks), gpus], capture_output=True, text=True, timeout=300
        )
    )


@pytest.mark.parametrize("file", ON_DEVICE, ids=lambda file: file.stem)
def test_one_gpu_behaves_as_the_cpu_does(file):
    run_on_device(ONE_GPU, file)


@pytest.mark.parametrize("name", ["attention", "fusion", "random_graphs", "random_numbers", "training"])
def test_several_workers_behave_as_the_cpu_does_under_random_plans(workers, name):
    run_on_device(workers(3, "random_plan=1"), ROOT / "tests" / "on_device" / f"test_{name}.py")


@pytest.mark.parametrize("pins", ["", "data=2", "data=2 zero=3", "tensor=2", "pipeline=2 micro_batches=4"])
def test_models_train_as_on_the_cpu(workers, pins):
    names = [name for name in MODELS if name != "unet" or importlib.util.find_spec("diffusers")]
    options = workers(2, *pins.split()) if pins else ONE_GPU
    assert_models_train_as_on_the_cpu(options, names + [f"{name}-bf16" for name in names])


@pytest.mark.skipif(not ACCEPTANCE.exists(), reason=f"there is no {ACCEPTANCE}")
@pytest.mark.parametrize("cases", ["core.py", "models.py", "scripts.py"])
def test_the_acceptance_cases_equal_plain_pytorch_on_one_gpu(cases):
    environment = os.environ | {"PATH": f"{COMMANDS}:{os.environ['PATH']}", "NVIDIA_TF32_OVERRIDE": "0"}
    assert subprocess.run([sys.executable, ACCEPTANCE, cases, "-l", "single"], env=environment).returncode == 0


def test_batches_arrive_through_shared_memory(script):
    assert_feeds_through_shared_memory(launch(*ONE_GPU, script(FEED)))


DRAWS = """
import torch, torch.nn.functional as F
torch.manual_seed(0)
draws = torch.rand(7, 33, device="mesh"), torch.randint(99, (7, 33), device="mesh"), F.dropout(torch.ones(99).cuda())
print([draw.tolist() for draw in draws], f"{torch.randn(999, device='mesh', dtype=torch.double).sum().item():.9f}")
"""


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


def test_the_scripts_tf32_settings_hold(script):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    assert launch(*ONE_GPU, script(TF32)).succeeded().out.split() == ["False", "False", "True", "True"]


def test_an_index_out_of_range_ends_the_job_with_a_message(script):
    text = "import torch; print(torch.ones(4).cuda()[torch.tensor([9]).cuda()].item())"
    outcome = launch(*ONE_GPU, script(text))
    assert (outcome.code != 0, outcome.out) == (True, "")
    assert "rank 0 on " in outcome.err
    assert "assert" in outcome.err


def test_a_lost_worker_is_named_and_its_peers_end(script, workers):
    with running(*workers(2, "data=2"), "--set", "recovery.max_restarts=0", script(ENDLESS_TRAINING)) as launcher:
        processes = [worker for each in workers.daemons for worker in descendants(each)]
        processes[-1].kill()
        assert launcher.wait(30) != 0
        assert "rank 1 on " in launcher.stderr.read()
    assert survivors(processes) == []
