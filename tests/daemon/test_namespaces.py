"""Two hosts, as network namespaces joined by a virtual cable. Nothing else can reach them, or be reached from them."""

import os
import subprocess
from pathlib import Path

import pytest
from jobs import COMPARED_TRAINING, launch

ADDRESSES = "10.213.0.1", "10.213.0.2"


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture
def hosts():
    """The command prefix that enters each."""
    names = [f"meshwright-{os.getpid()}-{side}" for side in "ab"]
    if subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode != 0:
        assert "CI" not in os.environ, "CI must be able to make network namespaces"
        pytest.skip("making network namespaces needs root")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def bytes_sent_by(process):
    lines = Path(f"/proc/{process.pid}/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "cable:")


def test_a_job_trains_across_two_hosts(hosts, daemon, script):
    nodes = [daemon(listen=f"{address}:7300", prefix=host) for host, address in zip(hosts, ADDRESSES, strict=True)]
    options = "--nodes", ",".join(ADDRESSES), "--set", "parallel.data=2"
    outcome = launch(*options, script(COMPARED_TRAINING), prefix=hosts[0]).succeeded()

    assert float(outcome.out) < 1e-12
    ranks = outcome.report["ranks"]
    assert [rank["node"] for rank in ranks] == [node.address for node in nodes]
    assert all(rank["flops"] > 0 for rank in ranks)
    assert bytes_sent_by(nodes[1]) >= ranks[1]["sent_bytes"] > 0
