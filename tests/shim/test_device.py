"""Runs the tests of tests/on_device inside launched jobs, and checks what a job's report says of whole scripts."""

from collections import Counter

import pytest
from jobs import ROOT, descendants, launch
from watching import eventually, watched

ON_DEVICE = ROOT / "tests" / "on_device"
RANDOM_GRAPHS = ON_DEVICE / "test_random_graphs.py"
BOXING = {"slice", "mask", "pad", "all_gather", "all_to_all", "reduce_scatter", "all_reduce", "send"}


def run_tests(options, *targets):
    return launch(*options, "-m", "pytest", "-q", "-p", "no:cacheprovider", *targets, cwd=ROOT).succeeded()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param("--nodes 2 --set parallel.data=2", marks=pytest.mark.quick),
        "--devices-per-node 4 --set parallel.data=2 --set parallel.pipeline=2 --set parallel.micro_batches=3",
        "--devices-per-node 3 --set parallel.random_plan=1 --set memory.saved_activations=0",
    ],
)
def test_the_device_behaves_as_the_cpu_does(options):
    run_tests(options.split(), *sorted(set(ON_DEVICE.glob("test_*.py")) - {RANDOM_GRAPHS}))


def test_random_graphs_under_random_plans_equal_eager_and_reach_every_boxing():
    reached, plans = Counter(), []
    for seed, (nodes, devices) in enumerate([(1, 1), (2, 1), (3, 1), (2, 2), (2, 4)]):
        options = ["--nodes", nodes, "--devices-per-node", devices, "--set", f"parallel.random_plan={seed}"]
        options += ["--set", f"env.FIRST_GRAPH={seed * 10_000}"]
        if nodes == 3:
            options += ["--set", "memory.saved_activations=200"]
        report = run_tests(options, RANDOM_GRAPHS).report
        assert report["host_ops"] == {}
        plans += report["plans"]
    for plan in plans:
        reached.update(plan["conversions"])
    assert set(reached) == BOXING
    assert {len(plan["mesh"]) for plan in plans} == {1, 2, 3}
    assert {plan["stages"] for plan in plans} == {1, 2, 3, 4, 5, 6, 7, 8}
    assert {plan["micro_batches"] for plan in plans} == {1, 2, 3, 4}
    assert any(plan["recomputed_ops"] and plan["stages"] > 1 and plan["micro_batches"] > 1 for plan in plans)
    assert any(plan["stages"] > 1 and len(plan["mesh"]) > 1 and plan["micro_batches"] > 1 for plan in plans)


DRAWS = """
import torch, torch.nn.functional as F
torch.manual_seed(0)
x = torch.randn(5, 6, 7, 4, device="mesh", dtype=torch.float64)
draws = x, F.dropout(x), F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), torch.randint(9, (5, 6), device="mesh")
# Adding 0 drops the sign of a zero, which a sum over ranks does not keep.
print(*(f"{value + 0:.9f}" for draw in draws for value in draw.flatten().tolist()))
"""


@pytest.mark.quick
def test_random_numbers_do_not_depend_on_the_plan(script):
    alone = launch(script(DRAWS)).succeeded()
    assert launch("--nodes", 3, "--set", "parallel.random_plan=4", script(DRAWS)).succeeded().out == alone.out


STEPS = """
import sys, torch
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(12))).to("mesh")
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
for step in range(1, int(sys.argv[1]) + 1):
    optimizer.zero_grad()
    loss = model(torch.ones(4096, 64, device="mesh") / step).square().mean()
    if "read" in sys.argv:
        loss.item()
    loss.backward()
    optimizer.step()
    schedule.step()
"""


def test_steady_steps_need_no_new_plan_and_no_new_memory(script):
    few, many = (launch("--nodes", 2, script(STEPS), steps).succeeded().report for steps in (10, 40))
    assert many["searches"] == few["searches"] == 2
    assert max(plan["runs"] for plan in many["plans"]) >= 38
    for early, late in zip(few["ranks"], many["ranks"], strict=True):
        assert late["flops"] == 4 * early["flops"] > 0
        assert late["peak_bytes"] <= late["reserved_bytes"] == early["reserved_bytes"]


def test_activations_over_the_limit_are_made_again_instead_of_kept(script):
    def flops(*options):
        return launch(*options, script(STEPS), 3, "read").succeeded().report["ranks"][0]["flops"]

    forward = 3 * 12 * 2 * 4096 * 64 * 64
    assert flops("--set", "memory.saved_activations=0") - flops() == forward


@pytest.mark.parametrize("pin", ["data", "tensor"])
def test_a_pin_divides_the_work_and_the_report_counts_it(script, pin):
    report = launch("--nodes", 2, "--set", f"parallel.{pin}=2", script(STEPS), 3).succeeded().report
    first, second = report["ranks"]
    assert first["flops"] == second["flops"] == 3 * (3 * 12 - 1) * 4096 * 64 * 64
    assert first["sent_bytes"] > 0
    assert first["weight_bytes"] + second["weight_bytes"] >= 12 * 65 * 64 * 4
    assert pin == "data" or first["weight_bytes"] <= 12 * (32 + 1) * 64 * 4
    assert report["unsplit_ops"] == report["host_ops"] == {}


def test_slow_fallbacks_are_reported_once_and_counted(script):
    text = """
import torch
torch.library.define("mine::count", "(Tensor x) -> int")
torch.library.impl("mine::count", "cpu", lambda x: len(x))
for _ in range(3):
    x = torch.eye(4, device="mesh").flatten().nonzero_static(size=4)
    assert torch.ops.mine.count(x) == 4
"""
    outcome = launch("--nodes", 2, script(text)).succeeded()
    assert outcome.report["host_ops"] == {"mine::count": 3}
    assert outcome.report["unsplit_ops"] == {"aten::nonzero_static": 3}
    assert outcome.err.count("mine::count runs in the script's process") == 1
    notices = [line for line in outcome.err.splitlines() if "aten::nonzero_static has no sharding rule" in line]
    assert len(notices) == 1
    assert " ms of a run's " in notices[0]
    assert "train.py:5" in notices[0]


UPDATES = """
import copy, io, sys, torch
torch.manual_seed(0)
plain = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(10))).double()

def from_hooks(model):
    optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}
    def update(weight):
        optimizers[weight].step()
        weight.grad = None
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    for step in range(6):
        device = weight.device
        try:
            rows = torch.eye(8, device=device).double()[torch.tensor([1, 99 if step == 3 else 2], device=device)]
            loss = model(rows).sum()
            loss.backward()
            loss.item()
        except IndexError:
            pass

def resumed(model):
    optimizer, device = torch.optim.NAdam(model.parameters()), model[0].weight.device
    for step in range(6):
        model(torch.ones(2, 8, device=device).double()).sum().backward()
        optimizer.step()
        if step == 0:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location=device))

for train in from_hooks, resumed:
    models = copy.deepcopy(plain), copy.deepcopy(plain).cuda()
    list(map(train, models))
    torch.testing.assert_close(*(torch.nn.utils.parameters_to_vector(each.parameters()).cpu() for each in models))
"""


def test_optimizers_in_hooks_and_loaded_counts_cost_no_run_for_each_weight(script):
    report = launch(script(UPDATES)).succeeded().report
    assert sum(plan["runs"] for plan in report["plans"]) <= 20


ENDLESS_BACKWARD = """
import sys, time, torch
def dawdle(gradient):
    square = gradient.new_ones(4096, 4096) * gradient.sum()
    for _ in range(1000):
        square = square @ square
    return gradient + square.sum()
weight = torch.nn.Parameter(torch.ones(4, device="mesh"))
weight.register_hook(dawdle)
loss = weight @ weight
loss.backward()
torch.optim.SGD([weight], 1).step()
time.sleep(float(sys.argv[1]))
print(loss.item(), flush=True)
torch.accelerator.synchronize()
"""


# A late read finds the worker inside an op that lasts longer than the script waits at a time.
@pytest.mark.parametrize("delay", [0, 2])
def test_a_loss_is_read_while_its_backward_pass_still_runs(script, delay):
    with watched("--set=cluster.threads_per_device=1", script(ENDLESS_BACKWARD), delay) as job:
        job.await_text(job.out, "4.0")
        (worker,) = descendants(job, "meshwright-worker")
        used = worker.cpu_times().user
        eventually(lambda: worker.cpu_times().user > used + 1)


# On one core the script overtakes autograd's thread, which is left with the last reference to the pass's state.
LATE_AUTOGRAD_THREAD = """
import os, time, torch
class Lingering:
    def __del__(self):
        end = time.monotonic() + 1
        while time.monotonic() < end:
            time.sleep(0.005)
        print("released")
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
x = torch.ones(3, device="mesh", requires_grad=True)
x.register_hook(lambda _: os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0)))
torch._C._stash_obj_in_tls("lingering", Lingering())
(x * 2).sum().backward()
torch._C._stash_obj_in_tls("lingering", None)
"""


def test_the_script_does_not_exit_while_autograd_s_thread_is_in_python(script):
    assert launch(script(LATE_AUTOGRAD_THREAD)).succeeded().out == "released\n"
