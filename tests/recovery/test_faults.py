"""Seeded faults at random moments, on three hosts. The long form has more than 100."""

import contextlib
import random
import time

import psutil
import pytest
from faults import BULK_TRAINEE, TRAINEE, assert_as_undisturbed, settings, wedge, workers_of
from jobs import LONG
from watching import eventually, watched

LAYOUTS = [
    {"parallel__data": 3, "parallel__zero": 3},
    {"parallel__pipeline": 3, "parallel__micro_batches": 4},
    {"parallel__tensor": 3},
    {"parallel__random_plan": 5},
    {"parallel__data": 3, "parallel__zero": 0},
]
OF_WORKERS = ["kill_worker", "freeze_worker", "wedge_worker"]
OF_NODES = ["kill_daemon", "cut_node", "cut_tensors"]
RECOVERED = r"recovered in .*\n"


def scenario(seed):
    """The faults in order, and the host of any that costs a node. Lead and other hosts meet each such fault."""
    chance = random.Random(seed)
    faults = chance.choices(OF_WORKERS, k=6) if LONG else (OF_WORKERS[:] if seed == 0 else OF_WORKERS[:1])
    if seed % 4 > 0:
        faults.insert(chance.randrange(len(faults)), OF_NODES[seed % 4 - 1])
    return chance, faults, (seed // 4 + seed % 2 - 1) % 3


def pids(daemon):
    return {worker.pid for worker in workers_of(daemon)}


class Saboteur:
    """Each fault returns a pattern for what the launcher must say of it, or None if its victim had gone already."""

    def __init__(self, network, daemons, chance, doomed):
        self.network, self.chance = network, chance
        self.doomed_host, self.doomed = network.hosts[doomed], daemons[doomed]
        self.alive = list(daemons)

    def victim(self):
        daemon = self.chance.choice(self.alive)
        return daemon, eventually(lambda: workers_of(daemon))[0]

    def kill_worker(self):
        daemon, worker = self.victim()
        worker.kill()
        return rf"on {daemon.address}: its worker \(pid {worker.pid}\) was killed by signal 9"

    def freeze_worker(self):
        daemon, worker = self.victim()
        worker.suspend()
        return rf"\(pid {worker.pid}\) has been silent|the workers on .*{daemon.address}.* did not join"

    def wedge_worker(self):
        daemon, worker = self.victim()
        # A thread that is stopped with a lock in its hand may silence the heartbeat too.
        said = rf"on {daemon.address} has not arrived|\(pid {worker.pid}\) has been silent|did not join"
        return said if wedge(worker) else None

    def lose_node(self):
        self.alive.remove(self.doomed)
        return self.doomed.address

    def kill_daemon(self):
        self.doomed.kill()
        return f"lost the connection to node {self.lose_node()}"

    def cut_node(self):
        self.network.cut(self.doomed_host, "control", "tensors")
        return f"node {self.lose_node()} has been silent"

    def cut_tensors(self):
        self.network.cut(self.doomed_host, "tensors")
        return f"node {self.lose_node()} is left out, as tensors do not pass"


# No worker has room for its part of the table, and every step evicts changed rows from its cache.
TABLE = settings(env__TABLE_ROWS=40_000)
OFFLOADING = settings(memory__offload="always", memory__limit="7MiB")
KINDS = {"plain": (TRAINEE, [], []), "bulk": (BULK_TRAINEE, [], []), "offloading": (TRAINEE, TABLE, OFFLOADING)}
EVERY_CASE = [(seed, kind) for kind in KINDS for seed in range(12)]
SOME_CASES = [(0, "plain"), (1, "bulk"), (2, "plain"), (3, "plain"), *((seed, "offloading") for seed in (3, 4, 5))]


@pytest.mark.parametrize(("seed", "kind"), EVERY_CASE if LONG else SOME_CASES)
def test_no_fault_hangs_the_job_or_changes_its_result(seed, kind, network, daemon, tmp_path):
    trainee, model, memory = KINDS[kind]
    chance, faults, doomed = scenario(seed)
    wires = network(3)
    options = ["--nodes", ",".join(host.address for host in wires.hosts), *settings(cluster__interface="tensors")]
    options += settings(**LAYOUTS[seed % len(LAYOUTS)]) + model + memory
    # So often that a fault is likely to meet a snapshot, or so seldom that it has much to replay.
    every = "1ms" if seed % 3 != 2 else "2s"
    patience = settings(recovery__timeout="3s", recovery__stall_timeout="4s", recovery__snapshot_every=every)
    result = tmp_path / "result.pt"

    # The last node may not use the checkpoints' folder, so its pieces pass through the script.
    rights = [("--allow-loaders", "--data-root", tmp_path)] * 2 + [("--allow-loaders",)]
    daemons = [
        daemon(*own, listen=f"{host.address}:7300", prefix=host.prefix)
        for host, own in zip(wires.hosts, rights, strict=True)
    ]
    saboteur = Saboteur(wires, daemons, chance, doomed)
    fired = 0
    with watched(*options, *patience, "--set=data.on_nodes=true", trainee, result, prefix=wires.outside.prefix) as job:
        for fault in faults:
            job.await_text(job.out, "step", len(job.out.text))
            time.sleep(chance.uniform(0, 0.5))
            start, old = len(job.err.text), set().union(*map(pids, saboteur.alive))
            said = job.await_text(job.err, getattr(saboteur, fault)(), start)
            fired += 1
            if chance.random() < 0.5:  # Once more, while the new workers start, restore or replay.
                eventually(lambda old=old: all(pids(each) - old for each in saboteur.alive))
                time.sleep(chance.uniform(0, 2))
                with contextlib.suppress(psutil.NoSuchProcess):
                    if again := getattr(saboteur, chance.choice(OF_WORKERS if LONG else OF_WORKERS[:1]))():
                        said = job.await_text(job.err, again, said.end())
                        fired += 1
            job.await_text(job.err, RECOVERED, said.end())
        job.await_text(job.out, "step", len(job.out.text))
        outcome = job.finish().succeeded()

    print(f"{fired} faults fired")
    assert len(outcome.report["recoveries"]) >= fired
    assert [rank["node"] for rank in outcome.report["ranks"]] == [each.address for each in saboteur.alive]
    assert all(rank["disk_bytes"] > 0 for rank in outcome.report["ranks"]) == bool(memory)
    same_nodes = len(saboteur.alive) == 3
    if same_nodes:
        assert_as_undisturbed(result, options, exactly=True, prefix=wires.outside.prefix, trainee=trainee)
    else:
        assert_as_undisturbed(result, model, exactly=False, trainee=trainee)
