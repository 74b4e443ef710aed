"""Matmuls of float8 tensors, as fp32 matmuls of their scaled values, which the planner splits as any other."""

from collections.abc import Sequence

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("aten", "IMPL")
_BLOCK = 128


def install() -> None:
    _LIBRARY.impl("_scaled_mm", _scaled_mm, "PrivateUse1")
    _LIBRARY.impl("_scaled_mm_v2", _scaled_mm_by_recipe, "PrivateUse1")


def _scaled(matrix: Tensor, scale: Tensor, name: str, inner: int) -> Tensor:
    """A scale is for the whole matrix, for each of its lines along the dimension `inner`, or for blocks of 128."""
    if scale.dtype != torch.float32:
        raise NotImplementedError(f"{name} is {scale.dtype}, but the mesh device takes only float32 scales.")
    if scale.numel() == 1:
        return matrix.float() * scale.reshape(())
    blocks = [-(-size // _BLOCK) for size in matrix.shape]
    along, across = (blocks[inner], 1), (blocks[1 - inner], matrix.shape[1 - inner])
    if scale.dim() != 2 or scale.shape[inner] not in along or scale.shape[1 - inner] not in across:
        raise RuntimeError(f"{name} of {tuple(scale.shape)} is no scaling for a matrix of {tuple(matrix.shape)}")
    for dim, size in enumerate(matrix.shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(_BLOCK, dim).narrow(dim, 0, size)
    return matrix.float() * scale


def _scaled_mm(
    left: Tensor,
    right: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    with torch.autocast("mesh", enabled=False):
        product = _scaled(left, scale_a, "scale_a", 1).mm(_scaled(right, scale_b, "scale_b", 0))
    product = product if bias is None else product + bias
    dtype = out_dtype or left.dtype
    if dtype.itemsize > 1:
        return product.to(dtype)
    product = product if scale_result is None else product / scale_result.reshape(())
    return product.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def _scaled_mm_by_recipe(
    left: Tensor,
    right: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    kinds = torch.nn.functional.ScalingType
    plain = [[kinds.TensorWise.value], [kinds.RowWise.value]]
    if list(recipe_a) not in plain or list(recipe_b) not in plain or any((*swizzle_a, *swizzle_b, *contraction_dim)):
        raise NotImplementedError("On the mesh device scaled_mm takes only TensorWise and RowWise scales.")
    return _scaled_mm(left, right, scale_a[0], scale_b[0], bias, None, out_dtype)
