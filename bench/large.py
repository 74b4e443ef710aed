"""Builds a model on the device, and trains it for as long as it is let. It is meant for `meshwright plan`."""

import argparse

import torch
from workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=WORKLOADS)
    parser.add_argument("--rows", type=int, required=True)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--bf16", action="store_true", help="train under autocast")
    parser.add_argument("--bf16-weights", action="store_true")
    args = parser.parse_args()

    with torch.device("mesh"):
        sizes = {size: vars(args)[size] for size in ("rows", "layers", "tokens") if vars(args)[size]}
        torch.set_default_dtype(torch.bfloat16 if args.bf16_weights else torch.float32)
        workload = WORKLOADS[args.model](**sizes)
    optimizer = workload.optimizer(workload.model.parameters())
    while True:
        optimizer.zero_grad()
        with torch.autocast("mesh", torch.bfloat16, enabled=args.bf16):
            loss = workload.loss(workload.model, *(tensor.to("mesh") for tensor in workload.batch()))
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
