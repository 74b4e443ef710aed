"""Times a LoRA fine-tune under bf16 autocast through TRL, beside plain PyTorch on the same cores.

It downloads SmolLM2-135M-Instruct, and makes its own tokens.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from running import WARM_UP_STEPS, WORKERS, Verdicts, cpu_name, meshwright, peer_environment

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, TOKENS, STEPS = 4, 256, 10
TARGET = 1.8


def fine_tune(output: Path, checkpoints: bool) -> None:
    import torch
    from datasets import Dataset  # type: ignore[import-untyped]
    from peft import LoraConfig
    from transformers import TrainerCallback, set_seed
    from trl.trainer.sft_config import SFTConfig
    from trl.trainer.sft_trainer import SFTTrainer

    ends, losses = [], []

    class Clock(TrainerCallback):
        def on_log(self, *_: object, **given: object) -> None:
            if isinstance(logs := given["logs"], dict) and "loss" in logs:
                ends.append(time.perf_counter())
                losses.append(float(logs["loss"]))

    set_seed(0)
    options = SFTConfig(
        str(output.parent),
        max_steps=STEPS,
        per_device_train_batch_size=ROWS,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=checkpoints,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_dict({"input_ids": torch.randint(100, 40000, (ROWS * STEPS, TOKENS)).tolist()})
    adapters = LoraConfig(r=16, target_modules="all-linear")
    SFTTrainer(SMOL, options, train_dataset=rows, peft_config=adapters, callbacks=[Clock()]).train()
    seconds = [later - earlier for earlier, later in itertools.pairwise(ends[WARM_UP_STEPS:])]
    output.write_text(json.dumps([statistics.median(seconds), losses]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", action="store_true", help="of activations, as TRL has by default")
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.output:
        fine_tune(args.output, args.checkpoints)
        return 0
    print(cpu_name())
    results = []
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "steps.json"
        words = [__file__, *sys.argv[1:], "--output", str(output)]
        for command, environment in (
            (meshwright("launch", *words), None),
            ([sys.executable, *words], peer_environment(WORKERS)),
        ):
            subprocess.run(command, check=True, env=environment, stdout=subprocess.DEVNULL)
            results.append(json.loads(output.read_text()))
    (ours, losses), (plain, expected) = results
    judge = Verdicts()
    difference = max(abs(loss / other - 1) for loss, other in zip(losses, expected, strict=True))
    judge(f"the losses differ by at most {difference:.2%}", difference < 0.01)
    judge(
        f"{ours * 1e3:.0f} ms against {plain * 1e3:.0f}, or {plain / ours:.2f}x (at least {TARGET})",
        plain / ours >= TARGET,
    )
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
