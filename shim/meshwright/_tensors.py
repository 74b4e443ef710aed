"""Looks through PyTorch's wrappers of tensors, without importing them."""

import sys

from torch import Tensor


def local_of(tensor: Tensor) -> Tensor:
    """In a world of one, a DTensor's piece is all of it."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not isinstance(tensor, module.DTensor) or tensor.device_mesh.size() > 1:
        return tensor
    return tensor._local_tensor  # type: ignore[no-any-return]
