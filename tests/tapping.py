#!/usr/bin/env -S python3 -S
"""A copy of the programs whose workers are listened to.

As a program it is such a worker's go-between, and writes RANK.orders and RANK.answers beside itself.
"""

import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

WORKER_DESCRIPTOR, FENCE_DESCRIPTOR = 100, 101


def install_taps(folder):
    """Gives the options for jobs.launch."""
    import importlib.util

    programs = Path(importlib.util.find_spec("meshwright").origin).parent / "bin"
    folder.mkdir()
    for program in programs / "meshwright", programs / "meshwrightd", *programs.glob("*.so"):
        shutil.copy(program, folder)
    for name in ("meshwright-worker", "meshwright-cuda-worker"):
        shutil.copy(__file__, folder / name)
    (folder / "real").symlink_to(programs)
    return {"commands": folder, "prefix": ("env", f"MESHWRIGHT_PYTHON={sys.executable}")}


def relay(source, sink, file):
    with open(file, "wb", buffering=0) as recording:
        while data := source.recv(1 << 20):
            recording.write(data)
            sink.sendall(data)
    os._exit(0)


def main():
    folder, rank = Path(__file__).parent, os.environ["MESHWRIGHT_WORKER_RANK"]
    daemon = socket.socket(fileno=os.dup(WORKER_DESCRIPTOR))
    worker, theirs = socket.socketpair()
    os.dup2(theirs.fileno(), WORKER_DESCRIPTOR)
    subprocess.Popen([folder / "real" / Path(__file__).name], pass_fds=[WORKER_DESCRIPTOR, FENCE_DESCRIPTOR])
    os.close(WORKER_DESCRIPTOR)
    theirs.close()
    threading.Thread(target=relay, args=(worker, daemon, folder / f"{rank}.answers")).start()
    relay(daemon, worker, folder / f"{rank}.orders")


if __name__ == "__main__":
    main()
