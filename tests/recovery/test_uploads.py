import threading

from jobs import descendants
from watching import watched

# The weights are several times what may be on its way at once.
UPLOADING = """
import sys, torch
weights = [torch.nn.Parameter(torch.full((2048, 4096), float(index)).to("mesh")) for index in range(12)]
print("begun", torch.ones(1, device="mesh").item(), flush=True)
sys.stdin.read()
print(torch.stack([weight.max() + weight.min() for weight in weights]).tolist())
"""


def test_a_worker_lost_while_a_model_is_uploaded_costs_no_weight(script):
    with watched("--nodes", 2, script(UPLOADING)) as job:
        job.await_text(job.out, "begun")
        victim = descendants(job, "meshwright-worker")[-1]
        victim.suspend()
        threading.Timer(3, victim.kill).start()
        outcome = job.finish().succeeded()
    assert not victim.is_running()
    assert outcome.out.splitlines()[-1] == str([2.0 * index for index in range(12)])
