"""Measures how far experts, one long row and a large vocabulary are divided, on real workers and without pins.

With --forecasts it plans the same kinds of model for described H100s instead.
"""

import argparse
import sys

from planning import plan
from running import MIB, Verdicts, cpu_name, steady, train

STEPS = 5
FOUR, ONE = ["--devices-per-node", "4"], ["--devices-per-node", "1"]
H100_PEAK = 989e12


def measure_experts(judge: Verdicts) -> None:
    steps, report = train(FOUR, "--model", "mixture", "--steps", 2 * STEPS)
    ranks, model = report["ranks"], steps[0]["weight_bytes"]
    work, held, sent = (max(rank[key] for rank in ranks) for key in ("flops", "weight_bytes", "sent_bytes"))
    print("32 experts on four ranks: the busiest")
    for what, share, most in (
        ("does {:.0%} of the work", work / sum(rank["flops"] for rank in ranks), 0.35),
        ("holds {:.0%} of the weights", held / model, 0.3),
        ("sends {:.0%} of the model's size in a step", sent / len(steps) / model, 0.25),
    ):
        judge(f"{what.format(share)} (under {most:.0%})", share < most)


def measure_long_row(judge: Verdicts) -> None:
    (whole,), parts = (train(where, "--model", "long-row", "--steps", 3)[1]["ranks"] for where in (ONE, FOUR))
    print("One row of 8,192 tokens with two heads, on four ranks: the busiest")
    for key, what, most in ("flops", "work", 0.29), ("peak_bytes", "memory", 0.45):
        share = max(rank[key] for rank in parts) / whole[key]
        judge(f"has {share:.0%} of one rank's {what} (under {most:.0%})", share < most)


def measure_vocabulary(judge: Verdicts) -> None:
    limits: list[list[str]] = [[], ["--set", "memory.limit=800MiB"]]
    runs = [train([*ONE, *limit], "--model", "vocabulary", "--steps", STEPS) for limit in limits]
    free, limited = (steady([steps], "seconds") for steps, _ in runs)
    peaks = [report["ranks"][0]["peak_bytes"] / MIB for _, report in runs]
    print("One row of 4,096 tokens with a vocabulary of 128,256, on one worker")
    judge(
        f"{limited:.2f} s in {peaks[1]:.0f} MiB, and {free:.2f} s in {peaks[0]:.0f} (0.9 of the speed)",
        free >= 0.9 * limited,
    )


def forecast(judge: Verdicts) -> None:
    for nodes, least in (1, 10_000), (8, 8_000):
        planned = plan(nodes, {}, "qwen3-30b", "--bf16-weights", "--rows", 32 * nodes)
        rate = 4 * 4096 / planned.step_seconds
        print(f"Qwen3-30B-A3B on {8 * nodes} GPUs: {planned.layout}")
        judge(f"{rate:,.0f} tokens a second on a GPU (at least {least:,})", rate >= least)
        judge(f"planned in {planned.planning_seconds:.0f} s (at most 60)", planned.planning_seconds <= 60)
    tokens = 1 << 20
    planned = plan(8, {}, "llama-8b", "--bf16", "--rows", 1, "--tokens", tokens)
    # Six matmuls of attention in each of 32 layers, of which the mask hides half, and 7.5e9 weights in matmuls.
    share = (32 * 6 * 4096 * tokens**2 + 6 * 7.5e9 * tokens) / planned.step_seconds / (64 * H100_PEAK)
    print(f"One row of 2^20 tokens of Llama 8B on 64 GPUs: {planned.layout}")
    judge(
        f"{planned.peak_bytes / 1e9:.0f} GB on a GPU, at {share:.0%} of the peak (35%)",
        share >= 0.35 and planned.peak_bytes <= 80e9,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forecasts", action="store_true")
    print(cpu_name())
    judge = Verdicts()
    for part in (
        [forecast] if parser.parse_args().forecasts else [measure_experts, measure_long_row, measure_vocabulary]
    ):
        part(judge)
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
