"""The ways to train a workload on two cores that bench/compare.py sets side by side."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from networks import Network
from running import WARM_UP_STEPS, WORKERS, run_alone, run_peer, train
from turns import STEPS_IN_TURN, playing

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
    turns: list[float] = field(default_factory=list)  # A step's seconds in each.
    our_turns: list[float] = field(default_factory=list)  # Meshwright's, just before each.
    first_step_seconds: float = 0
    losses: list[float] = field(default_factory=list)  # Over the whole batch.
    resident_bytes: float = 0  # In the largest process that computes.
    flops: float = 0  # In a step, as Meshwright counts them.

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)

    @property
    def leads(self) -> list[float]:
        """How many times as fast Meshwright was, in each pair of turns."""
        return [own / ours for own, ours in zip(self.turns, self.our_turns, strict=True)]

    @property
    def lead(self) -> float:
        return statistics.median(self.leads) if self.our_turns else 1

    def playing(
        self, network: Network, options: list[str], args: list[object], turns: int
    ) -> AbstractContextManager[Callable[[], None]]:
        args = [*args, "--steps", WARM_UP_STEPS + turns * STEPS_IN_TURN, "--turns"]
        processes = WORKERS if self.name in PEERS else 1
        return playing(lambda address: self.run(network, options, [*args, address]), processes)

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
        seconds = [step["seconds"] for step in ranks[-1]]
        firsts = range(WARM_UP_STEPS, len(seconds), STEPS_IN_TURN)
        self.turns = [statistics.mean(seconds[first + 1 : first + STEPS_IN_TURN]) for first in firsts]
        self.first_step_seconds = ranks[-1][0]["ended_at"] - start
        self.losses = [
            statistics.mean(each["loss"] for each in step if not math.isnan(each["loss"]))
            for step in zip(*ranks, strict=True)
        ]
