"""Trains a small character-level GPT on Python's language reference, which ships with the interpreter.

This is plain single-device PyTorch. Run it with `python gpt.py`, or on two nodes with
`meshwright launch --nodes 2 gpt.py`.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        output: torch.Tensor = x + self.mlp(self.mlp_norm(x))
        return output


class GPT(nn.Module):
    def __init__(self, symbols: int, context: int, width: int = 128, heads: int = 4, layers: int = 3) -> None:
        super().__init__()
        self.symbols, self.positions = nn.Embedding(symbols, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, symbols))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.symbols(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        scores: torch.Tensor = self.head(self.blocks(x))
        return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--lr", type=float, default=3e-3)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    text = " ".join(" ".join(topics.values()).split())
    alphabet = sorted(set(text))
    numbers = {letter: number for number, letter in enumerate(alphabet)}
    windows = torch.tensor([numbers[letter] for letter in text]).unfold(0, args.context + 1, 1)

    model = GPT(len(alphabet), args.context).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    print(f"training {sum(p.numel() for p in model.parameters()):,} weights on {len(text):,} characters, on {device}")
    for step in range(1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (args.batch,))].to(device)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        if step in (1, args.steps) or step % 50 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}", flush=True)

    written = windows[0, : args.context].tolist()
    with torch.no_grad():
        for _ in range(150):
            scores = model(torch.tensor([written[-args.context :]], device=device))[0, -1].cpu()
            written.append(int(torch.multinomial((scores / 0.6).softmax(0), 1)))
    print("sample:", "".join(alphabet[number] for number in written[args.context :]))


if __name__ == "__main__":
    main()
