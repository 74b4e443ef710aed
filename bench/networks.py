"""Where the benchmarks' two workers stand: on one machine, or at the two ends of a slow link."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ADDRESSES = "10.214.0.1", "10.214.0.2"
SHAPING = "root", "tbf", "rate", "1gbit", "burst", "512kb", "latency", "50ms"


@dataclass(frozen=True)
class Network:
    options: tuple[str, ...] = ()  # For the launcher, which runs beside the first rank.
    prefixes: tuple[tuple[str, ...], ...] = (), ()  # By rank: the words that go before a command.
    interface: str = "lo"


ANYWHERE = Network()


@contextlib.contextmanager
def one_machine() -> Iterator[Network]:
    yield Network(("--devices-per-node", "2"))


@contextlib.contextmanager
def slow_link() -> Iterator[Network]:
    """It needs root."""

    def ip(*words: str) -> None:
        subprocess.run(["ip", *words], check=True)

    names = [f"meshwright-bench-{os.getpid()}-{side}" for side in "ab"]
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
            words = Path(sys.executable).with_name("meshwrightd"), "--listen", f"{address}:7300", "--log-level", "warn"
            daemon = undo.enter_context(subprocess.Popen(["ip", "netns", "exec", name, *words], stdout=subprocess.PIPE))
            undo.callback(daemon.terminate)
            if daemon.stdout is None or not daemon.stdout.readline():
                sys.exit("a daemon did not start")
        yield Network(("--nodes", ",".join(ADDRESSES)), tuple(("ip", "netns", "exec", name) for name in names), "cable")


NETWORKS = {"machine": one_machine, "1gbit": slow_link}
