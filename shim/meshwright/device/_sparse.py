"""A sparse tensor on the device has gaps where entries have gone, so that no count is read. The script sees none."""

import sys
from collections.abc import Callable

import torch

from meshwright._patches import assign

# Their arithmetic on the entries goes back into a sparse tensor with the same indices, and so may include the gaps.
_TAKE_GAPS = ("torch.optim.", "torch.amp.")


def install() -> None:
    for name in ("_indices", "_nnz", "_values", "indices", "values"):
        assign(torch.Tensor, name, _without_gaps(getattr(torch.Tensor, name)))


def _without_gaps(plain: Callable[[torch.Tensor], object]) -> Callable[[torch.Tensor], object]:
    def look(self: torch.Tensor) -> object:
        if self.is_sparse and not sys._getframe(1).f_globals.get("__name__", "").startswith(_TAKE_GAPS):
            torch.ops.meshwright.drop_gaps(self)
        return plain(self)

    return look
