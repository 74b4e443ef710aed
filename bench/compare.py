"""Times Meshwright, with no pins, against each way in which an expert would use PyTorch, in turns on the same cores.

Run it with the Python that `scripts/test` set up, on an otherwise idle machine. The slow link needs root. It exits 1 if
a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from contestants import (
    ALONE,
    IN_FP32,
    ONE_WORKER,
    ONEDNN,
    OURS,
    OWN_OPTIONS,
    PEERS,
    PLAIN_KERNELS,
    PLAIN_LAYOUT,
    Contestant,
)
from matplotlib.figure import Figure
from networks import NETWORKS
from running import BENCH, MIB, WORKERS, Verdicts, cpu_name
from workloads import CLASSIFIERS

PEAK_PROGRAM = BENCH.parent / "build" / "release" / "bin" / "peak"
# A row in fp32 that is ahead of every peer also meets its target with this share of the cores' peak.
NEAR_PEAK = 0.8
OVER_PEERS_IN_BF16, OVER_OWN_FP32 = 1.8, 1.5
# Between losses that differ by rounding alone, by dropout's draws, and by a BatchNorm that sees half of a small batch.
ROUNDING, ROUNDING_IN_BF16, DRAWS, HALF_BATCHES = 1e-3, 2**-7, 0.02, 0.15


@dataclass(frozen=True)
class Row:
    title: str
    model: str
    rows: int
    network: str
    target: float
    draws: bool = False  # It has dropout.
    autocast: bool = False

    @property
    def convolves(self) -> bool:
        return self.model in CLASSIFIERS

    def contestants(self, all_of_them: bool) -> list[str]:
        """The slower peers, and Meshwright with parts turned off, run only on request."""
        if self.model == "lstm":
            return [OURS, ALONE]
        names = [OURS, "DDP", "DDP, compiled"]
        names += [IN_FP32] if self.autocast else [] if self.convolves else [ONEDNN]
        names += ["1F1B pipeline"] if self.model == "llama" else []
        names += [ALONE] if self.network == "machine" else []
        if all_of_them:
            names += ["FSDP2", PLAIN_KERNELS, PLAIN_LAYOUT]
            names += ["DDP, row-major"] if self.convolves else ["Tensor parallel"] if self.model == "llama" else []
            names += [ONE_WORKER] if self.network == "machine" else []
        return names

    def arguments(self, contestant: str) -> list[object]:
        return ["--model", self.model, "--rows", self.rows, *["--autocast"] * (self.autocast and contestant != IN_FP32)]


IN_BOTH_PRECISIONS = {
    "llama": Row("Llama", "llama", 8, "machine", 2),
    "gpt2": Row("GPT-2", "gpt2", 4, "machine", 2, draws=True),
    "bert": Row("BERT", "bert", 8, "machine", 2, draws=True),
    "vit": Row("ViT", "vit", 8, "machine", 2),
    "resnet50-16": Row("ResNet-50 (16)", "resnet50", 16, "machine", 2),
}
ROWS = {
    **{
        f"{name}-bf16": replace(row, title=f"{row.title}, bf16", target=OVER_PEERS_IN_BF16, autocast=True)
        for name, row in IN_BOTH_PRECISIONS.items()
    },
    **IN_BOTH_PRECISIONS,
    "resnet50-4": Row("ResNet-50 (4)", "resnet50", 4, "machine", 2),
    "mobilenet": Row("MobileNetV2", "mobilenet_v2", 8, "machine", 1.7, draws=True),
    "efficientnet": Row("EfficientNet-B0", "efficientnet_b0", 8, "machine", 1.7, draws=True),
    "densenet": Row("DenseNet-121", "densenet121", 4, "machine", 1.7),
    "llama-1gbit": Row("Llama, 1 Gbit/s", "llama", 8, "1gbit", 2),
    "lstm": Row("LSTM", "lstm", 32, "machine", 1.2),
}
OTHER_ROWS = {
    "resnet50-2": Row("ResNet-50 (2)", "resnet50", 2, "machine", 1.6),
    "gpt2-1gbit": Row("GPT-2, 1 Gbit/s", "gpt2", 4, "1gbit", 2.3, draws=True),
    "mixture": Row("Mixture of experts", "mixture", 8, "machine", 1.5),
    "mixture-1gbit": Row("Mixture of experts, 1 Gbit/s", "mixture", 8, "1gbit", 2),
    "convnext": Row("ConvNeXt-T", "convnext_tiny", 4, "machine", 1.3, draws=True),
}
Field = dict[str, Contestant]


def measure_peak(row: Row) -> float:
    """With all cores at work together."""
    cores = [subprocess.Popen([PEAK_PROGRAM], stdout=subprocess.PIPE) for _ in range(WORKERS)]
    rates = [[*map(float, core.communicate()[0].split())] for core in cores]
    return sum(max(single, half) if row.autocast else single for single, half in rates) * 1e9


def race(row: Row, field: Field, options: list[str], turns: int) -> None:
    """Meshwright runs throughout, and meets the others one by one, as they would not all fit in memory."""
    ours, *others = field.values()
    with (
        NETWORKS[row.network]() as network,
        ours.playing(network, options, row.arguments(OURS), turns * max(len(others), 1)) as play_ours,
    ):
        for other in others:
            # A daemon serves one job at a time.
            with NETWORKS[row.network]() as own, other.playing(own, options, row.arguments(other.name), turns) as play:
                for _ in range(turns):
                    play_ours()
                    play()
    for index, other in enumerate(others):
        other.our_turns = ours.turns[index * turns : (index + 1) * turns]


def disagreement(row: Row, ours: Contestant, other: Contestant) -> str | None:
    rounding = ROUNDING_IN_BF16 if row.autocast else ROUNDING
    tolerance, steps = DRAWS if row.draws and other.name not in OWN_OPTIONS else rounding, len(ours.losses)
    if row.convolves:  # From its second step on, an untrained one magnifies any rounding.
        tolerance, steps = HALF_BATCHES if other.name in PEERS else tolerance, 1
    for step, (loss, expected) in enumerate(zip(ours.losses[:steps], other.losses, strict=False)):
        if not abs(loss - expected) <= tolerance * expected:
            return f"at step {step} the loss is {loss}, but that of {other.name} is {expected}"
    return None


def report(row: Row, field: Field, peak: float, judge: Verdicts) -> None:
    ours = field[OURS]
    flops = min(each.flops for each in field.values() if each.flops > 0)
    print(f"{row.title}: {flops / 1e9:.0f} GFLOP a step, and a peak of {peak / 1e9:.0f} GFLOP/s")
    for name, each in field.items():
        first = each.first_step_seconds
        figures = f"{each.seconds * 1e3:6.0f} ms, {each.lead:.2f}x ours, {flops / each.seconds / peak:4.0%} of peak"
        print(f"  {name:26}{figures}, first step after {first:5.1f} s, {each.resident_bytes / MIB:5.0f} MiB")
    problems = [problem for other in field.values() if (problem := disagreement(row, ours, other))]
    judge("; ".join(problems) or "all runs give the same losses", not problems)

    def weigh(other: Contestant, target: float, is_near_peak: bool = False) -> None:
        lead, least, most = other.lead, min(other.leads), max(other.leads)
        text = f"{lead:.2f}x {other.name}, from {least:.2f} to {most:.2f} (at least {target})"
        judge(text, lead >= target or (lead > 1 and is_near_peak))

    if peers := [each for name, each in field.items() if name not in OWN_OPTIONS]:
        is_near_peak = not row.autocast and flops / ours.seconds / peak >= NEAR_PEAK
        weigh(min(peers, key=lambda each: each.lead), row.target, is_near_peak)
    if IN_FP32 in field:
        weigh(field[IN_FP32], OVER_OWN_FP32)


def plot(fields: dict[Row, Field], file: Path) -> None:
    figure = Figure(figsize=(8, 0.6 + 0.19 * sum(len(field) + 2 for field in fields.values())), layout="constrained")
    heights = [len(field) for field in fields.values()]
    panels = figure.subplots(len(fields), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes, (row, field) in zip(panels, fields.items(), strict=True):
        speeds = [1 / each.lead for each in field.values()]
        colours = ["C0" if name == OURS else "lightsteelblue" if name in OWN_OPTIONS else "gray" for name in field]
        bars = axes.barh(list(field), speeds, color=colours)
        axes.bar_label(bars, [f"{each.seconds * 1e3:,.0f} ms" for each in field.values()], padding=3, fontsize=8)
        axes.set_title(row.title, loc="left", fontsize=10)
        axes.tick_params(labelsize=8)
        axes.margins(x=0.12)
        axes.invert_yaxis()
    panels[-1].set_xlabel(f"Speed against Meshwright, on {WORKERS} cores of {cpu_name()}")
    figure.savefig(file)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS | OTHER_ROWS, default=list(ROWS))
    parser.add_argument("--only", nargs="+", choices=[*OWN_OPTIONS, *PEERS, ALONE], help="beside Meshwright")
    parser.add_argument("--all", action="store_true", help="with the slower peers, and parts of Meshwright turned off")
    parser.add_argument("--turns", type=int, default=4, help="that each takes with Meshwright")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to Meshwright")
    parser.add_argument("--plot", type=Path, default=Path(tempfile.gettempdir()) / "speed.svg")
    parser.add_argument("--json", type=Path, help="for every turn's time")
    args = parser.parse_args()
    if not PEAK_PROGRAM.exists():
        sys.exit(f"{PEAK_PROGRAM} is missing. scripts/test builds it.")
    options = [word for setting in args.set for word in ("--set", setting)]

    print(cpu_name())
    judge = Verdicts()
    fields: dict[Row, Field] = {}
    for row in map((ROWS | OTHER_ROWS).__getitem__, args.rows):
        candidates = row.contestants(args.all or args.only is not None)
        names = [name for name in candidates if args.only is None or name in (OURS, *args.only)]
        field = fields[row] = {name: Contestant(name) for name in names}
        peak = measure_peak(row)
        race(row, field, options, args.turns)
        report(row, field, max(peak, measure_peak(row)), judge)
        plot(fields, args.plot)
        if args.json:
            args.json.write_text(json.dumps({row.title: [*map(asdict, fields[row].values())] for row in fields}))
    print(f"The chart is in {args.plot}")
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
