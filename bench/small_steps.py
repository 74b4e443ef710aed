"""Times loops of small runs with a read in each, beside eager PyTorch: decoding, a small MLP, and a PPO loop.

Both have default settings, and so all the cores. It downloads SmolLM2-135M-Instruct.
"""

import argparse
import functools
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from running import Verdicts, cpu_name, meshwright
from torch import nn

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 32

# It does some work, and says how many units of it.
Round = Callable[[], int]


def decoding(name: str | None, rows: int, device: str) -> Round:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    narrow = LlamaConfig.from_dict(sizes | {"vocab_size": 256, "num_hidden_layers": 32})
    model: Any = LlamaForCausalLM.from_pretrained(name, dtype=torch.float32) if name else LlamaForCausalLM(narrow)
    model.eval().to(device)
    lengths = itertools.count(12, 3)

    def generate() -> int:
        prompt = torch.randint(3, 256, (rows, next(lengths))).to(device)
        options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).cpu()
        return TOKENS

    return generate


def classifying(device: str) -> Round:
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def train() -> int:
        for _ in range(100):
            optimizer.zero_grad()
            images, labels = torch.randn(64, 784).to(device), torch.randint(10, (64,)).to(device)
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            loss.item()
        return 100

    return train


def playing(device: str) -> Round:
    """Four environments, each of which only has to stay near the origin."""
    policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)).to(device)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-4)

    def play_and_learn() -> int:
        state, steps = torch.zeros(4, 4), []
        for _ in range(128):
            with torch.no_grad():
                odds = policy(seen := state.to(device))[:, :2].log_softmax(1)
                action = odds.exp().multinomial(1)
            state = state.roll(1, 1) * 0.9 + action.cpu() - 0.5
            steps.append((seen, action, odds.gather(1, action), -state.square().sum(1, keepdim=True).to(device)))
        columns = [torch.cat(column) for column in zip(*steps, strict=True)]
        for rows in torch.cat([torch.randperm(512) for _ in range(4)]).split(128):
            seen, action, before, reward = (column[rows.to(device)] for column in columns)
            logits, value = policy(seen).split(2, 1)
            ratio, advantage = (logits.log_softmax(1).gather(1, action) - before).exp(), reward - value
            gain = torch.minimum(ratio * advantage.detach(), ratio.clamp(0.8, 1.2) * advantage.detach())
            optimizer.zero_grad()
            (advantage.square() - gain).mean().backward()
            optimizer.step()
        return len(steps)

    return play_and_learn


# By name: what makes a round, and the most times eager's time that it should take.
ROWS: dict[str, tuple[Callable[[str], Round], float]] = {
    "narrow": (functools.partial(decoding, None, 2), 1),
    "smol-1": (functools.partial(decoding, SMOL, 1), 1 / 1.3),
    "smol-16": (functools.partial(decoding, SMOL, 16), 1 / 1.3),
    "mlp": (classifying, 2),
    "ppo": (playing, 4),
}


def measure(row: str, device: str) -> float:
    """The median of the last three of six rounds, by when the plans have been made."""
    torch.manual_seed(0)
    work, seconds = ROWS[row][0](device), []
    for _ in range(6):
        start = time.perf_counter()
        units = work()
        seconds.append((time.perf_counter() - start) / units)
    return statistics.median(seconds[3:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(measure(*args.measure))
        return 0
    print(cpu_name())
    judge = Verdicts()
    for row in args.rows:
        commands = (
            [sys.executable, __file__, "--measure", row, "cpu"],
            meshwright("launch", __file__, "--measure", row, "cuda"),
        )
        eager, ours = (float(subprocess.check_output(each, stderr=subprocess.DEVNULL)) for each in commands)
        most = ROWS[row][1]
        text = f"{row}: {ours * 1e3:.2f} ms against {eager * 1e3:.2f}, or {ours / eager:.2f} times (at most {most:.2f})"
        judge(text, ours <= most * eager)
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
