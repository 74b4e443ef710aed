"""A job keeps its size: by spare nodes, and by nodes that come back."""

import contextlib
import itertools
import threading
import time

import psutil
import pytest
from faults import TRAINEE, assert_as_undisturbed, settings, workers_of
from gpu.host_gpu import PROGRAMS, host_gpus
from jobs import launch
from watching import watched

ZERO_3 = settings(parallel__data=2, parallel__zero=3)
QUICKLY = settings(recovery__timeout="2s", recovery__snapshot_every="300ms", cluster__threads_per_device=1)


@pytest.fixture(params=["cpu", "host GPU"])
def node(request, daemon):
    """Starts a daemon with one such device."""
    if request.param == "cpu":
        return daemon
    if not (PROGRAMS / "host_gpu").exists():
        pytest.skip("PyTorch has no CUDA")
    machines = itertools.count()

    def start(**options):
        variables = host_gpus("H100", machine=str(next(machines)))
        return daemon(prefix=("env", *map("=".join, variables.items())), **options)

    return start


def nodes_of(report):
    return [rank["node"] for rank in report["ranks"]]


def await_steps(job):
    for _ in range(2):
        job.await_text(job.out, "step", len(job.out.text))


def test_spares_replace_any_node_bit_for_bit_and_one_that_comes_back_is_the_next_spare(node, tmp_path):
    daemons = [node() for _ in range(3)]
    addresses = [each.address for each in daemons]
    result = tmp_path / "result.pt"
    options = "--nodes", ",".join(addresses), *ZERO_3, *QUICKLY, *settings(recovery__spare_nodes=1)
    with watched(*options, TRAINEE, result) as job:
        job.await_text(job.out, "step 16")
        assert not workers_of(daemons[2])
        daemons[1].kill()
        job.await_text(job.err, "recovered in .* on 2 ranks")
        node(listen=addresses[1])
        said = job.await_text(job.err, f"node {addresses[1]} is back, and waits as a spare")
        await_steps(job)
        daemons[0].kill()  # It has the planner.
        job.await_text(job.err, "recovered in .* on 2 ranks", said.end())
        await_steps(job)
        outcome = job.finish().succeeded()
    assert nodes_of(outcome.report) == addresses[1:]
    assert_as_undisturbed(result, ["--nodes", f"{node().address},{node().address}", *ZERO_3, *QUICKLY], exactly=True)


def test_a_node_that_comes_back_rejoins_with_the_pins_that_it_had(daemon, tmp_path):
    daemons = [daemon() for _ in range(2)]
    addresses = [each.address for each in daemons]
    result = tmp_path / "result.pt"
    with watched("--nodes", ",".join(addresses), *ZERO_3, *QUICKLY, TRAINEE, result) as job:
        await_steps(job)
        daemons[0].kill()
        job.await_text(job.err, "recovered in .* on 1 rank")
        daemon(listen=addresses[0])
        job.await_text(job.err, f"(?s)node {addresses[0]} is back, and rejoins.*recovered in .* on 2 ranks")
        await_steps(job)
        outcome = job.finish().succeeded()
    assert nodes_of(outcome.report) == addresses[::-1]
    assert [plan["mesh"] for plan in outcome.report["plans"] if plan["ops"] > 100][-1] == [2]
    assert_as_undisturbed(result, [], exactly=False)


HEAVY = """
import select, sys, torch
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
while not select.select([sys.stdin], [], [], 0)[0]:
    optimizer.zero_grad()
    model(torch.rand(4096, 512, device="cuda")).square().mean().backward()
    optimizer.step()
    print("step", flush=True)
"""


def throttle(worker):
    with contextlib.suppress(psutil.NoSuchProcess):
        while True:
            worker.suspend()
            time.sleep(0.03)
            worker.resume()
            time.sleep(0.005)


def test_a_node_that_stays_slow_is_named_and_swapped_for_a_spare(node, script):
    daemons = [node() for _ in range(3)]
    options = "--nodes", ",".join(each.address for each in daemons), *QUICKLY, *settings(recovery__spare_nodes=1)
    with watched(*options, *settings(parallel__data=2, parallel__zero=0), script(HEAVY)) as job:
        await_steps(job)
        threading.Thread(target=throttle, args=workers_of(daemons[1]), daemon=True).start()
        job.await_text(job.err, f"(?s)node {daemons[1].address} is slow.*A spare takes its place.*recovered in")
        outcome = job.finish().succeeded()
    assert nodes_of(outcome.report) == [daemons[0].address, daemons[2].address]


LARGE_STATE = """
import sys, torch
weight = torch.nn.Parameter(torch.randn(3000, 3000, device="cuda"))
optimizer = torch.optim.Adam([weight])
for line in sys.stdin:
    for _ in range(3):
        optimizer.zero_grad()
        (torch.ones(6, 3000).cuda() @ weight).sum().backward()
        optimizer.step()
        torch.cuda.synchronize()
    print("sum", weight.double().sum().item(), flush=True)
"""


def test_on_fewer_nodes_the_snapshot_goes_from_node_to_node(network, daemon, script):
    wires = network(3)
    daemons = [daemon(listen=f"{host.address}:0", prefix=host.prefix) for host in wires.hosts]
    # Each step's input fills the journal, so the script waits for its snapshots.
    options = "--nodes", ",".join(each.address for each in daemons), "--set=recovery.journal_limit=32KiB"
    options += tuple(settings(parallel__data=3, parallel__zero=3))
    with watched(*options, script(LARGE_STATE), prefix=wires.outside.prefix) as job:
        for _ in range(3):
            start = len(job.out.text)
            print(file=job.process.stdin, flush=True)
            job.await_text(job.out, "sum", start)
        before = wires.launcher_bytes()
        daemons[0].kill()
        job.await_text(job.err, "recovered in .* on 2 ranks")
        assert wires.launcher_bytes() - before < 0.05 * 3 * 3000 * 3000 * 4
        assert job.finish().succeeded().report["snapshots"]["count"] > 0


@pytest.mark.parametrize(
    ("more", "text"),
    [
        (["--set=recovery.spare_nodes=3"], "leaves none of the 3 in cluster.nodes"),
        (["--set=recovery.spare_nodes=1", "--set=parallel.data=3"], "does not divide the cluster's 2 ranks"),
    ],
)
def test_spares_do_not_count_among_the_ranks(more, text):
    outcome = launch("--nodes", 3, *more, TRAINEE)
    assert outcome.code == 2
    assert text in outcome.err
