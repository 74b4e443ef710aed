"""Lets the workers decode the images of torchvision's `decode_jpeg(..., device="cuda")`, each image on one of them."""

from collections.abc import Callable
from types import ModuleType

import torch

from meshwright import _recorder
from meshwright._imports import when_imported

# By the value of an ImageReadMode. With 0 each image keeps its own.
_CHANNELS = {0: 0, 1: 1, 3: 3}


def install() -> None:
    when_imported("torchvision.io.image", _replace_op)


def _replace_op(_: ModuleType) -> None:
    """A build for CPUs has no such op, and the script may have imported the function by name already."""
    vars(torch.ops.image)["decode_jpegs_cuda"] = _decode


def _decode(files: list[torch.Tensor], mode: int, device: torch.device) -> list[torch.Tensor]:
    if mode not in _CHANNELS:
        raise RuntimeError("The provided mode is not supported for JPEG decoding on GPU")
    if any(file.dtype != torch.uint8 or file.dim() != 1 or not file.numel() for file in files):
        raise RuntimeError("Expected each JPEG file as a non-empty torch.uint8 tensor of one dimension")
    on_cpu: Callable[..., torch.Tensor] = torch.ops.image.decode_jpeg
    return _recorder.decode_jpegs(files, _CHANNELS[mode]) or [on_cpu(file, mode, False).to(device) for file in files]
