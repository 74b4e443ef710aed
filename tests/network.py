"""Hosts, as network namespaces. Nothing else can reach them, or be reached from them.

Each has two cables, `control` and `tensors`, to two switches. Those stand in one more namespace, `outside`, where a
launcher can run that is on none of the hosts.
"""

import json
import os
import secrets
import subprocess
from dataclasses import dataclass

import pytest

SUBNETS = {"control": "10.213.0", "tensors": "10.214.0"}


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@dataclass
class Host:
    namespace: str
    number: int

    @property
    def address(self):
        return f"{SUBNETS['control']}.{self.number}"

    @property
    def prefix(self):
        return "ip", "netns", "exec", self.namespace


class Network:
    def __init__(self, count):
        stem = f"meshwright-{secrets.token_hex(4)}"
        self.outside = Host(stem, 100)
        self.hosts = [Host(f"{stem}-{number}", number) for number in range(1, count + 1)]

    def __enter__(self):
        hub = self.outside.namespace
        if subprocess.run(["ip", "netns", "add", hub], capture_output=True).returncode != 0:
            assert "CI" not in os.environ, "CI must be able to make network namespaces"
            pytest.skip("making network namespaces needs root")
        try:
            self._wire(hub)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _wire(self, hub):
        ip("-n", hub, "link", "set", "lo", "up")
        for cable in SUBNETS:
            ip("-n", hub, "link", "add", cable, "up", "type", "bridge")
        ip("-n", hub, "address", "add", f"{self.outside.address}/24", "dev", "control")
        for host in self.hosts:
            ip("netns", "add", host.namespace)
            ip("-n", host.namespace, "link", "set", "lo", "up")
            for cable, subnet in SUBNETS.items():
                port = f"{cable}{host.number}"
                ip("-n", hub, "link", "add", port, "type", "veth", "peer", "name", cable, "netns", host.namespace)
                ip("-n", hub, "link", "set", port, "master", cable, "up")
                ip("-n", host.namespace, "address", "add", f"{subnet}.{host.number}/24", "dev", cable)
                ip("-n", host.namespace, "link", "set", cable, "up")

    def __exit__(self, *_):
        for host in (*self.hosts, self.outside):
            subprocess.run(["ip", "netns", "delete", host.namespace], capture_output=True)

    def launcher_bytes(self):
        """That have crossed the link of `outside`, in either direction."""
        text = subprocess.check_output(["ip", "-n", self.outside.namespace, "-json", "-s", "link", "show", "control"])
        return sum(json.loads(text)[0]["stats64"][way]["bytes"] for way in ("rx", "tx"))

    def cut(self, host, *cables):
        """At the switch, so the host's packets vanish while its own link stays up."""
        for cable in cables:
            ip("-n", self.outside.namespace, "link", "set", f"{cable}{host.number}", "nomaster")
