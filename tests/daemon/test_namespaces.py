import subprocess
from pathlib import Path

import pytest
from jobs import COMPARED_TRAINING, ENDLESS_TRAINING, descendants, launch, running
from network import SUBNETS, ip
from watching import watched


def bytes_sent_by(process):
    lines = Path(f"/proc/{process.pid}/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "control:")


@pytest.mark.quick
def test_a_job_trains_across_two_hosts(network, daemon, script):
    hosts = network(2).hosts
    nodes = [daemon(listen=f"{host.address}:7300", prefix=host.prefix) for host in hosts]
    options = "--nodes", ",".join(host.address for host in hosts), "--set", "parallel.data=2"
    outcome = launch(*options, script(COMPARED_TRAINING), prefix=hosts[0].prefix, measures=True).succeeded()

    assert float(outcome.out) < 1e-12
    ranks = outcome.report["ranks"]
    assert [rank["node"] for rank in ranks] == [node.address for node in nodes]
    assert all(rank["flops"] > 0 for rank in ranks)
    assert bytes_sent_by(nodes[1]) >= ranks[1]["sent_bytes"] > 0


def listening_addresses(parent):
    workers = descendants(parent, "meshwright-worker")
    return {each.laddr.ip for worker in workers for each in worker.net_connections() if each.status == "LISTEN"}


@pytest.mark.quick
def test_nodes_of_several_workers_train_over_an_interface_that_has_only_ipv6(network, daemon, script):
    wires = network(2)
    for host in wires.hosts:
        ip("-n", host.namespace, "address", "flush", "dev", "tensors", "scope", "global")
        ip("-n", host.namespace, "address", "add", f"fd00:214::{host.number}/64", "dev", "tensors", "nodad")
    nodes = ",".join(daemon(listen=f"{host.address}:0", prefix=host.prefix).address for host in wires.hosts)
    options = (
        "--nodes",
        nodes,
        "--devices-per-node",
        2,
        "--set",
        "cluster.interface=tensors",
        "--set",
        "parallel.data=4",
    )
    outcome = launch(*options, script(COMPARED_TRAINING), prefix=wires.outside.prefix).succeeded()
    assert float(outcome.out) < 1e-12


def test_the_workers_of_a_local_job_listen_on_loopback_alone(script):
    with running("--nodes", 2, script(ENDLESS_TRAINING)) as launcher:
        assert {"127.0.0.1"} <= listening_addresses(launcher) <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize("cable", ["auto", "tensors"])
def test_the_workers_of_several_nodes_listen_on_the_jobs_interface_alone(network, daemon, script, cable):
    hosts = network(2).hosts
    # The launcher reaches its own node over loopback.
    addresses = "127.0.0.1", hosts[1].address
    nodes = [daemon(listen="0.0.0.0:7300", prefix=host.prefix) for host in hosts]
    options = "--nodes", ",".join(f"{address}:7300" for address in addresses), "--set", f"cluster.interface={cable}"
    with watched(*options, script(ENDLESS_TRAINING), prefix=hosts[0].prefix) as job:
        job.await_text(job.out, "training")
        for host, node in zip(hosts, nodes, strict=True):
            (worker,) = descendants(node, "meshwright-worker")
            table = subprocess.check_output([*host.prefix, "ss", "-Hltnp"], text=True).splitlines()
            own = {line.split()[3].rpartition(":")[0] for line in table if f"pid={worker.pid}," in line}
            name = "control" if cable == "auto" else cable
            assert {each for each in own if f"%{name}" not in each} == {f"{SUBNETS[name]}.{host.number}"}


def test_real_steps_correct_the_rate_of_a_network_that_has_slowed_down(network, daemon, script):
    hosts = network(2).hosts
    nodes = ",".join(daemon(listen=f"{host.address}:0", prefix=host.prefix).address for host in hosts)
    settings = "cluster.interface=tensors", "parallel.data=2", "recovery.timeout=2s"
    options = "--nodes", nodes, *(f"--set={each}" for each in settings)
    training = script(ENDLESS_TRAINING.replace("64, 64", "64, 16384"))
    with watched(*options, training, prefix=hosts[0].prefix, measures=True) as job:
        job.await_text(job.out, "training")
        for host in hosts:
            shaping = "root", "tbf", "rate", "80mbit", "burst", "64kb", "latency", "200ms"
            subprocess.run([*host.prefix, "tc", "qdisc", "add", "dev", "tensors", *shaping], check=True)
        notice = r"transfers between nodes are \S+ times slower than forecast, .* corrected to (\S+) MB/s"
        assert float(job.await_text(job.err, notice)[1]) < 20
