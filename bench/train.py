"""Trains a benchmark model and writes its step times as JSON.

On one device this is an ordinary script, which is what `meshwright launch` runs. With `--peer` it is one rank of a
peer, and takes its share of the same batches.
"""

import argparse
import contextlib
import json
import resource
import time
from pathlib import Path

import torch
import torch.distributed as dist
from running import WARM_UP_STEPS
from turns import STEPS_IN_TURN, Player
from workloads import CLASSIFIERS, WORKLOADS, Share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", choices=WORKLOADS, default="llama")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--autocast", action="store_true", help="to bfloat16")
    parser.add_argument("--tuned", action="store_true", help="with a fused optimizer and channels-last")
    parser.add_argument("--row-major", action="store_true", help="even so")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--on-device", action="store_true", help="build the model on the mesh")
    parser.add_argument("--turns", type=Player, metavar="SOCKET", help="see turns.py")
    parser.add_argument("--peer", nargs=4, metavar=("NAME", "RANK", "RANKS", "RENDEZVOUS_FILE"))
    args = parser.parse_args()

    torch.manual_seed(0)
    with torch.device("mesh") if args.on_device else contextlib.nullcontext():
        workload = WORKLOADS[args.model](**{size: vars(args)[size] for size in ("rows", "tokens") if vars(args)[size]})
    model = workload.model
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    device = torch.device("cpu")
    if not args.peer:
        device = torch.accelerator.current_accelerator(check_available=True) or device
        model.to(device)
    if args.tuned and not args.row_major:
        model.to(memory_format=torch.channels_last)
    if args.peer:
        from peers import distribute  # Its imports take a second.

        share = distribute(model, args.peer[0], int(args.peer[1]), int(args.peer[2]), args.peer[3])
    else:
        share = Share(model)
    # PyTorch has no fused SGD for sharded weights.
    fuses = args.tuned and not (args.model in CLASSIFIERS and args.peer and args.peer[0] == "fsdp2")
    optimizer = workload.optimizer(share.groups(), fused=fuses or None)
    forward = torch.compile(share.model) if args.compile else share.model

    steps = []
    for batch in [workload.batch() for _ in range(args.steps)]:
        start = time.perf_counter()
        inputs = [tensor.chunk(share.parts)[share.part].to(device) for tensor in batch]
        optimizer.zero_grad()
        if share.both_passes:
            loss = share.both_passes(*inputs)
        else:
            with torch.autocast(device.type, torch.bfloat16, enabled=args.autocast):
                loss = workload.loss(forward, *inputs)
            loss.backward()
        optimizer.step()
        issued = time.perf_counter()
        value = loss.item()
        steps.append(
            {
                "seconds": time.perf_counter() - start,
                "issue_seconds": issued - start,
                "loss": value,
                "ended_at": time.time(),
                "weight_bytes": weight_bytes,
                "peak_rss_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10,
                "peak_device_bytes": torch.cuda.max_memory_allocated() if device.type == "cuda" else 0,
            }
        )
        if args.turns and len(steps) >= WARM_UP_STEPS and (len(steps) - WARM_UP_STEPS) % STEPS_IN_TURN == 0:
            if device.type != "cpu":
                torch.accelerator.synchronize()
            args.turns.pause()
    args.output.write_text(json.dumps(steps))
    if args.peer:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
