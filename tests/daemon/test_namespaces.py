from pathlib import Path

from jobs import COMPARED_TRAINING, launch


def bytes_sent_by(process):
    lines = Path(f"/proc/{process.pid}/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "control:")


def test_a_job_trains_across_two_hosts(network, daemon, script):
    hosts = network(2).hosts
    nodes = [daemon(listen=f"{host.address}:7300", prefix=host.prefix) for host in hosts]
    options = "--nodes", ",".join(host.address for host in hosts), "--set", "parallel.data=2"
    outcome = launch(*options, script(COMPARED_TRAINING), prefix=hosts[0].prefix).succeeded()

    assert float(outcome.out) < 1e-12
    ranks = outcome.report["ranks"]
    assert [rank["node"] for rank in ranks] == [node.address for node in nodes]
    assert all(rank["flops"] > 0 for rank in ranks)
    assert bytes_sent_by(nodes[1]) >= ranks[1]["sent_bytes"] > 0
