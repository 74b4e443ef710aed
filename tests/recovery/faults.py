"""Things that go wrong with a job's processes."""

import contextlib
import subprocess
import sys
from pathlib import Path

import psutil
import torch
from jobs import launch

TRAINEE = Path(__file__).with_name("trainee.py")
BULK_TRAINEE = TRAINEE.with_name("bulk_trainee.py")

# Stops one thread of a process, as a debugger does, until the process dies.
WEDGE = """
import ctypes, os, sys
PTRACE_SEIZE, PTRACE_INTERRUPT, ALL_CHILDREN = 0x4206, 0x4207, 0x40000000
thread = int(sys.argv[1])
for request in PTRACE_SEIZE, PTRACE_INTERRUPT:
    if ctypes.CDLL(None).ptrace(request, thread, None, None) != 0:
        sys.exit()
stopped = os.WIFSTOPPED(os.waitpid(thread, ALL_CHILDREN)[1])
print("wedged" if stopped else "", flush=True)
while stopped:
    stopped = os.WIFSTOPPED(os.waitpid(thread, ALL_CHILDREN)[1])
"""


def wedge(worker):
    """Stops the thread that computes, and leaves the one that beats. Says whether the worker was still there."""
    holder = subprocess.Popen([sys.executable, "-S", "-c", WEDGE, str(worker.pid)], stdout=subprocess.PIPE, text=True)
    with holder.stdout:
        return holder.stdout.readline() == "wedged\n"


def workers_of(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if Path(child.exe()).name in ("meshwright-worker", "meshwright-cuda-worker"):
                found.append(child)
    return sorted(found, key=lambda worker: worker.pid)


def settings(**keys):
    return [f"--set={key.replace('__', '.')}={value}" for key, value in keys.items()]


def assert_as_undisturbed(result, options, exactly, prefix=(), trainee=TRAINEE):
    disturbed = torch.load(result)
    reference = result.with_name("undisturbed.pt")
    calm = launch(*options, "--set=recovery.max_restarts=0", trainee, reference, disturbed["steps"], prefix=prefix)
    calm.succeeded()
    undisturbed = torch.load(reference)
    assert disturbed["tally"] == undisturbed["tally"]
    tolerance = 0 if exactly else 1e-11
    for name in "losses", "weights":
        torch.testing.assert_close(disturbed[name], undisturbed[name], rtol=0, atol=tolerance)
