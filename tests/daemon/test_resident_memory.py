"""What a worker and a daemon take of the machine's memory, beside what the pool counts."""

import re
from pathlib import Path

from jobs import descendants, launch
from watching import watched


def peak_mib(process):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) >> 10


def peaks_during(path, *options):
    """Of the fullest worker and daemon, by the time that the script prints a line and waits."""
    with watched(*options, path) as job:
        job.await_text(job.out, "\n")
        peaks = [max(map(peak_mib, descendants(job, name))) for name in ("meshwright-worker", "meshwrightd")]
        return *peaks, job.finish().succeeded().out


def test_measuring_scratch_memory_stays_within_the_limit_when_nothing_fits(script):
    text = """
import sys, torch
from torch import nn
model = nn.Sequential(nn.Linear(64, 4096), nn.BatchNorm1d(4096), nn.Linear(4096, 1)).cuda()
model(torch.randn(65536, 64).cuda()).square().mean().backward()
try:
    torch.cuda.synchronize()
except torch.OutOfMemoryError:
    print("refused", flush=True)
sys.stdin.read()
"""
    worker, _, out = peaks_during(script(text), "--set", "memory.limit=64MiB")
    assert out == "refused\n"
    assert worker < 64 + 350


def test_a_daemon_passes_a_large_tensor_on_in_parts(script):
    text = """
import sys, torch
whole = torch.arange((80 << 20) + 3)
print((whole.cuda() + 1).cpu().sub_(1).equal(whole), flush=True)
sys.stdin.read()
"""
    _, daemon, out = peaks_during(script(text))
    assert out == "True\n"
    assert daemon < 200


def test_plans_that_are_kept_take_bounded_memory_and_run_again(script):
    text = """
import sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1, groups=8) for _ in range(6))).cuda()
def loss(height, width):
    model.zero_grad()
    # The order is part of the graph, so no two sizes share a plan.
    model(torch.ones(1, 32, height, width).cuda()).norm(2 + 1 / (64 * height + width)).backward()
    return model[0].weight.grad.sum().item()
first = loss(8, 8)
for count in range(int(sys.argv[1])):
    loss(9 + count % 30, 8 + count // 30)
assert loss(8, 8) == first
"""
    options = "--set", "cluster.threads_per_device=1", script(text)
    reports = [launch(*options, count).succeeded().report for count in (250, 750)]
    assert len(reports[1]["plans"]) > 750
    some, many = (report["ranks"][0]["peak_rss_bytes"] for report in reports)
    assert many - some < 40 << 20
