"""Feeds JPEG files to a small network: by loaders on the nodes, by loaders beside the script, and by torchrun's loader
for each rank. All have two loading processes and two ranks. It needs root, for the nodes' network namespaces.

The network is cheap, so that the rate is that of the loading.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from networks import star
from running import MIB, WORKERS, Verdicts, cpu_name, meshwright, settings

FILES, BATCH, SIDE = 512, 64, 224
WARM_UP_STEPS, STEPS = 8, 60


def write_images(folder: Path) -> None:
    """Of ImageNet's usual size, and about as many bytes."""
    import torch
    from torchvision.io import write_jpeg  # type: ignore[import-untyped]

    for number in range(FILES):
        smooth = torch.nn.functional.interpolate(torch.rand(1, 3, 24, 32), (375, 500), mode="bicubic")[0]
        (folder / str(number % 10)).mkdir(exist_ok=True)
        image = (smooth * 255 + torch.randn(3, 375, 500) * 12).clamp(0, 255).byte()
        write_jpeg(image, str(folder / str(number % 10) / f"{number}.jpg"), 92)


def train(folder: Path) -> None:
    import torch
    import torch.distributed as dist
    from torch import nn
    from torchvision import datasets, transforms  # type: ignore[import-untyped]

    ranks, device = (WORKERS, "cpu") if "RANK" in os.environ else (1, "cuda")
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(nn.Conv2d(3, 16, 16, 16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 14 * 14, 10))
    model.to(device)
    if ranks > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    augment = transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    images = datasets.ImageFolder(folder, transforms.Compose([*augment, transforms.Normalize(0.5, 0.25)]))
    sampler = torch.utils.data.RandomSampler(images, num_samples=(WARM_UP_STEPS + STEPS + 8) * BATCH // ranks)
    loader = torch.utils.data.DataLoader(images, BATCH // ranks, sampler=sampler, num_workers=WORKERS // ranks)
    times, losses = [], []
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times.append(time.perf_counter())
    if os.environ.get("RANK", "0") == "0":
        rate = STEPS * BATCH / (times[WARM_UP_STEPS + STEPS] - times[WARM_UP_STEPS])
        print(json.dumps({"rate": rate, "losses": losses}))


def launch(folder: str, on_nodes: bool, *more: str) -> tuple[float, list[float], float]:
    """Also gives the share of the batches' bytes that has crossed the launcher's link."""
    with star(WORKERS, "--allow-loaders") as network:
        options = *network.options, *settings({"data": WORKERS, "zero": 0}), f"--set=data.on_nodes={on_nodes}".lower()
        words = *network.launcher, *meshwright("launch", *options, *more, __file__, "--train", folder)
        result = json.loads(subprocess.check_output(words, stderr=subprocess.DEVNULL))
        return (
            result["rate"],
            result["losses"],
            network.launcher_bytes() / (len(result["losses"]) * BATCH * 12 * SIDE**2),
        )


def run_peer(folder: str) -> float:
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    words = *torchrun, f"--nproc-per-node={WORKERS}", __file__, "--train", folder
    return float(json.loads(subprocess.check_output(words, env=environment))["rate"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(args.train)
        return 0
    verdict, ratios = Verdicts(), []
    print(f"{cpu_name()}: batches of {BATCH * 12 * SIDE**2 / MIB:.0f} MiB")
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder))
        beside, expected, _ = launch(folder, False)
        print(f"  beside the script: {beside:.0f} images a second")
        for _ in range(args.rounds):
            (ours, losses, share), theirs = launch(folder, True), run_peer(folder)
            bare = launch(folder, True, "--set=recovery.max_restarts=0")[0]
            print(f"  on the nodes: {ours:.0f}, without recovery: {bare:.0f}, and torchrun: {theirs:.0f}", flush=True)
            ratios.append(ours / theirs)
    verdict("the losses are those of loaders beside the script", losses == expected)
    verdict(f"{share:.2%} of the batches' bytes cross the launcher's link, at most 5%", share < 0.05)
    verdict(f"{statistics.median(ratios):.0%} of torchrun's rate, at least 90%", statistics.median(ratios) >= 0.9)
    return verdict.exit_code


if __name__ == "__main__":
    sys.exit(main())
