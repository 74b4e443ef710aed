"""Scripts for torchrun often stop unless they see several devices."""

import os

import torch

from meshwright._patches import assign
from meshwright.device import _device


class OneOfSeveral(int):
    """It is 1, but a check for enough devices is made against the cluster's."""

    def __lt__(self, other: int) -> bool:
        return _device.workers < other

    def __le__(self, other: int) -> bool:
        return _device.workers <= other

    def __gt__(self, other: int) -> bool:
        return _device.workers > other

    def __ge__(self, other: int) -> bool:
        return _device.workers >= other


def install() -> None:
    # `torch.cuda`'s count stays a plain number, as libraries such as Lightning insist on its type.
    if "TORCHELASTIC_RUN_ID" in os.environ:
        assign(torch.accelerator, "device_count", lambda: OneOfSeveral(1))
