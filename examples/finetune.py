"""Fine-tunes a pretrained language model on a text file, by default Python's language reference.

This is plain single-device PyTorch. finetune.yaml runs it on two nodes.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--output", type=Path, help="the folder to save the tuned model in")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    model.to(device)
    text = args.text.read_text() if args.text else " ".join(" ".join(topics.values()).split())
    rows = torch.tensor(tokenizer(text, verbose=False)["input_ids"]).unfold(0, args.context, args.context)
    rows = rows[torch.randperm(len(rows))]
    held_out, rows = rows[: args.batch].to(device), rows[args.batch :]

    def evaluate() -> float:
        model.eval()
        with torch.no_grad():
            return float(model(input_ids=held_out, labels=held_out).loss)

    print(f"held-out loss before: {evaluate():.3f}", flush=True)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    model.train()
    for step in range(1, args.steps + 1):
        ids = rows[torch.randint(len(rows), (args.batch,))].to(device)
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(f"step {step:3}  loss {loss.item():.3f}", flush=True)
    print(f"held-out loss after: {evaluate():.3f}")
    if args.output:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
