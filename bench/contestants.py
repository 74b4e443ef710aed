"""The ways to train a workload on two cores that bench/compare.py sets side by side."""

import math
import statistics
import time
from dataclasses import dataclass, field

from networks import Network
from running import WARM_UP_STEPS, WORKERS, Steps, run_alone, run_peer, steady, train

OURS, PLAIN_KERNELS, PLAIN_LAYOUT = "Meshwright", "Meshwright, plain kernels", "Meshwright, data 2"
IN_FP32 = "Meshwright in fp32"
ONE_WORKER, ALONE, ONEDNN = "Meshwright, 2 threads", "PyTorch, 2 threads", "DDP on oneDNN"

OWN_OPTIONS = {
    OURS: [],
    IN_FP32: [],
    PLAIN_KERNELS: ["--set", "kernels.tuned=false"],
    PLAIN_LAYOUT: ["--set", "parallel.data=2", "--set", "parallel.zero=0"],
    ONE_WORKER: ["--devices-per-node", "1", "--set", f"cluster.threads_per_device={WORKERS}"],
}
# Each has its name in peers.py, and further options for train.py. FSDP2 refuses channels-last weights.
PEERS = {
    "DDP": ("ddp",),
    "DDP, row-major": ("ddp", "--row-major"),
    "DDP, compiled": ("ddp", "--compile"),
    "FSDP2": ("fsdp2", "--row-major"),
    "Tensor parallel": ("tensor",),
    "1F1B pipeline": ("pipeline",),
    ONEDNN: ("ddp+onednn",),
}


@dataclass
class Contestant:
    name: str
    runs: list[Steps] = field(default_factory=list)
    first_step_seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # Over the whole batch.
    resident_bytes: float = 0  # In the largest process that computes.
    flops: float = 0  # In a step, as Meshwright counts them.

    @property
    def seconds(self) -> float:
        return steady(self.runs, "seconds")

    def lead_over(self, other: "Contestant") -> tuple[float, float, float]:
        """How many times as fast it is in the median, and then at worst and at best by the quartiles of the steps."""
        (low, _, high), (other_low, _, other_high) = (
            statistics.quantiles(
                (step["seconds"] for steps in each.runs for step in steps[WARM_UP_STEPS:]), method="inclusive"
            )
            for each in (self, other)
        )
        return other.seconds / self.seconds, other_low / high, other_high / low

    def run(self, network: Network, options: list[str], args: list[object]) -> None:
        start = time.time()
        if self.name in OWN_OPTIONS:
            where = Network() if self.name == ONE_WORKER else network
            steps, report = train([*options, *OWN_OPTIONS[self.name]], *args, network=where)
            ranks = [steps]
            self.resident_bytes = max(rank["peak_rss_bytes"] for rank in report["ranks"])
            self.flops = sum(rank["flops"] for rank in report["ranks"]) / len(steps)
        else:
            if self.name == ALONE:
                ranks = [run_alone(WORKERS, *args, "--tuned")]
            else:
                ranks = run_peer(*PEERS[self.name], *args, "--tuned", network=network)
            self.resident_bytes = max(steps[-1]["peak_rss_bytes"] for steps in ranks)
        self.runs.append(ranks[-1])
        self.first_step_seconds.append(ranks[-1][0]["ended_at"] - start)
        self.losses = [
            statistics.mean(each["loss"] for each in step if not math.isnan(each["loss"]))
            for step in zip(*ranks, strict=True)
        ]
