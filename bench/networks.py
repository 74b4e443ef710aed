"""Where the benchmarks' workers stand: on one machine, at the two ends of a slow link, or apart from the launcher."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ADDRESSES = "10.214.0.1", "10.214.0.2"
NUMBERS = itertools.count()
SHAPING = "root", "tbf", "rate", "1gbit", "burst", "512kb", "latency", "50ms"


@dataclass(frozen=True)
class Network:
    options: tuple[str, ...] = ()  # For the launcher, which runs beside the first rank.
    prefixes: tuple[tuple[str, ...], ...] = (), ()  # By rank: the words that go before a command.
    interface: str = "lo"


ANYWHERE = Network()


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


def start_daemon(undo: contextlib.ExitStack, namespace: str, address: str, *options: str | Path) -> None:
    words = Path(sys.executable).with_name("meshwrightd"), "--listen", f"{address}:7300", "--log-level", "warn"
    command = "ip", "netns", "exec", namespace, *words, *options
    daemon = undo.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    undo.callback(daemon.terminate)
    if daemon.stdout is None or not daemon.stdout.readline():
        sys.exit("a daemon did not start")


@contextlib.contextmanager
def one_machine() -> Iterator[Network]:
    yield Network(("--devices-per-node", "2"))


@contextlib.contextmanager
def slow_link() -> Iterator[Network]:
    """It needs root."""
    names = [f"meshwright-bench-{os.getpid()}-{next(NUMBERS)}" for _ in ADDRESSES]
    with contextlib.ExitStack() as undo:
        for name in names:
            ip("netns", "add", name)
            undo.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("cable", "lo"):
                ip("-n", name, "link", "set", link, "up")
            ip("netns", "exec", name, "tc", "qdisc", "add", "dev", "cable", *SHAPING)
            start_daemon(undo, name, address)
        yield Network(("--nodes", ",".join(ADDRESSES)), tuple(("ip", "netns", "exec", name) for name in names), "cable")


@dataclass(frozen=True)
class Star:
    options: tuple[str, ...]
    hub: str

    @property
    def launcher(self) -> tuple[str, ...]:
        """The words that go before its command."""
        return "ip", "netns", "exec", self.hub

    def launcher_bytes(self) -> int:
        """In both directions. What the nodes send each other passes the switch, and is not counted."""
        (link,) = json.loads(subprocess.check_output(["ip", "-n", self.hub, "-json", "-s", "link", "show", "switch"]))
        return sum(link["stats64"][way]["bytes"] for way in ("rx", "tx"))


@contextlib.contextmanager
def star(nodes: int, *daemon_options: str | Path) -> Iterator[Star]:
    """The launcher and each node have a network namespace, and a link to one switch. It needs root."""
    hub, *names = (f"meshwright-bench-{os.getpid()}-{number}" for number in range(nodes + 1))
    addresses = [f"10.214.0.{number + 1}" for number in range(nodes)]
    with contextlib.ExitStack() as undo:
        for name in hub, *names:
            ip("netns", "add", name)
            undo.callback(ip, "netns", "delete", name)
            ip("-n", name, "link", "set", "lo", "up")
        ip("-n", hub, "link", "add", "switch", "up", "type", "bridge")
        ip("-n", hub, "address", "add", "10.214.0.254/24", "dev", "switch")
        for number, (name, address) in enumerate(zip(names, addresses, strict=True)):
            ip("-n", hub, "link", "add", f"port{number}", "type", "veth", "peer", "name", "cable", "netns", name)
            ip("-n", hub, "link", "set", f"port{number}", "master", "switch", "up")
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            start_daemon(undo, name, address, *daemon_options)
        yield Star(("--nodes", ",".join(addresses), "--set", "cluster.threads_per_device=1"), hub)


NETWORKS = {"machine": one_machine, "1gbit": slow_link}
