"""A root folder like that of a GPU machine on which nothing of ours is installed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from jobs import LIMIT_S, words_of

SYSTEM_LIBRARIES = "libc6", "libgcc-s1", "libstdc++6"

# The host GPU's compiler counts as hardware, and runs outside.
MOUNTS = """
set -e
root=$1 environment=$2
shift 2
for folder in /dev /proc /sys; do mount --rbind $folder "$root$folder"; done
mount --bind "$environment" "$root/python"
mount --rbind / "$root/outside"
mount --bind "$root/tmp" "$root/outside/tmp"
ip link set lo up
exec chroot "$root" /bin/env -i PATH=/python/bin:/bin HOME=/tmp HOST_GPU_COMPILER=/compiler "$@"
"""
COMPILER = """#!/bin/sh
exec chroot /outside /usr/bin/env -C "$PWD" PATH=/usr/bin c++ "$@"
"""


class BareRoot:
    def __init__(self, folder, environment):
        if os.geteuid() != 0:
            pytest.skip("changing the root needs root")
        self.folder, self.environment = folder, environment
        for name in ("bin", "dev", "etc", "outside", "proc", "python", "sys", "tmp"):
            (folder / name).mkdir()
        files = subprocess.check_output(["dpkg-query", "-L", *SYSTEM_LIBRARIES], text=True).split()
        for file in map(Path, files):
            if file.is_file() and ".so" in file.name and "gconv" not in file.parts:
                (folder / file.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
                shutil.copy(file, folder / file.relative_to("/"))
        shutil.copy(shutil.which("busybox"), folder / "bin")
        subprocess.run(["chroot", folder, "/bin/busybox", "--install", "-s", "/bin"], check=True)
        (folder / "etc" / "passwd").write_text("root:*:0:0::/tmp:/bin/sh\n")
        (folder / "etc" / "hosts").write_text("127.0.0.1 localhost\n")
        (folder / "compiler").write_text(COMPILER)
        (folder / "compiler").chmod(0o755)

    def run(self, *words):
        """With no network but its own loopback."""
        command = "unshare", "--mount", "--net", "sh", "-c", MOUNTS, "sh", self.folder, self.environment, *words
        return subprocess.run(words_of(*command), capture_output=True, text=True, timeout=LIMIT_S)
