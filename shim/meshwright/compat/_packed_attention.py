"""Attention over sequences that lie one after another. It is one op of the workers', whatever their lengths are."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor first, Tensor slack, Tensor? streams, int longest, float scale, "
    "float softcap, float dropout"
)
_LIBRARY = torch.library.Library("meshwright", "FRAGMENT")
_LIBRARY.define(f"packed_attention({_ARGUMENTS}) -> (Tensor, Tensor)")
_LIBRARY.define(
    f"packed_attention_backward({_ARGUMENTS}, Tensor log_sums, Tensor offsets, Tensor gradient) "
    "-> (Tensor, Tensor, Tensor)"
)
_FEWEST_KEYS = 64


def _describe(query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(*query.shape[:2], value.shape[2]), query.new_empty(query.shape[:2], dtype=wide)


_LIBRARY.impl("packed_attention", _describe, "Meta")
_LIBRARY.impl("packed_attention_backward", lambda *args: tuple(each.new_empty(each.shape) for each in args[:3]), "Meta")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *args: Any) -> Any:  # noqa: ANN401
        output, log_sums = torch.ops.meshwright.packed_attention(*args)
        context.save_for_backward(*args[:6], output, log_sums)
        context.settings = args[6:]
        return output, log_sums

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor, of_log_sums: Tensor) -> tuple[Tensor | None, ...]:  # noqa: ANN401
        *operands, output, log_sums = context.saved_tensors
        offsets = (gradient.to(log_sums.dtype) * output).sum(2) - of_log_sums
        backward = torch.ops.meshwright.packed_attention_backward
        return *backward(*operands, *context.settings, log_sums, offsets, gradient), *[None] * 7


@dataclass(frozen=True)
class Sequences:
    """For each sequence: the row at which it begins, and how many rows it has. `longest` only guides the planner."""

    starts: Tensor
    lengths: Tensor
    longest: int

    @classmethod
    def between(cls, offsets: Tensor, longest: int) -> "Sequences":
        if offsets.dim() != 1 or len(offsets) < 2 or offsets.is_floating_point():
            raise ValueError(
                f"Expected a vector of two or more offsets, but got {offsets.dtype} of {tuple(offsets.shape)}"
            )
        offsets = offsets.to("mesh", torch.int64)
        return cls(offsets[:-1], offsets[1:] - offsets[:-1], int(longest))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Sequences,
    keys: Sequences,
    window: tuple[int, int] = (-1, -1),
    scale: float | None = None,
    softcap: float = 0.0,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Takes [rows, heads, width], and also gives each row's and head's log-sum-exp.

    A query sees `window` keys before and after its own, or all on a side that is negative. As in flash-attn, a
    sequence's last query and last key belong together. A row outside every sequence gives zeros.
    """
    _check(query, key, value, queries, keys, dropout)
    rows = torch.arange(len(query), device=query.device)
    sequence = (torch.searchsorted(queries.starts.contiguous(), rows, right=True) - 1).clamp_min(0)
    place, start, count = rows - queries.starts[sequence], keys.starts[sequence], keys.lengths[sequence]
    from_end = queries.lengths[sequence] - place
    first = (count - from_end - window[0]).clamp_min(0) if window[0] >= 0 else torch.zeros_like(rows)
    end = (count - from_end + window[1] + 1).minimum(count) if window[1] >= 0 else count
    seen = (end - first).clamp_min(0) * ((place >= 0) & (from_end > 0))

    # It is part of the graph, and so takes few values.
    longest = min(keys.longest, sum(window) + 1) if min(window) >= 0 else keys.longest
    longest = max(min(1 << (max(longest, _FEWEST_KEYS) - 1).bit_length(), len(key)), 1)
    streams = query.new_empty(query.shape[:2], dtype=torch.float64).uniform_(0, 1 << 32).long() if dropout else None
    settings = longest, float(1 / math.sqrt(query.shape[2]) if scale is None else scale), float(softcap), float(dropout)
    results: tuple[Tensor, Tensor] = _Attention.apply(
        query, key, value, start + first, longest - seen, streams, *settings
    )
    return results


def _check(query: Tensor, key: Tensor, value: Tensor, queries: Sequences, keys: Sequences, dropout: float) -> None:
    operands = query, key, value
    shapes = ", ".join(str(tuple(each.shape)) for each in operands)
    if any(each.dim() != 3 for each in operands) or key.shape[:2] != value.shape[:2] or query.shape[2] != key.shape[2]:
        raise ValueError(f"Expected a query, key and value of [rows, heads, width] that fit, but got {shapes}")
    if key.shape[1] == 0 or query.shape[1] % key.shape[1]:
        raise ValueError(f"The key's heads must divide the query's, but got {shapes}")
    if not query.is_floating_point() or any(each.dtype != query.dtype for each in operands):
        raise ValueError(f"Expected one floating-point type, but got {[each.dtype for each in operands]}")
    if len(queries.starts) != len(keys.starts):
        raise ValueError(f"There are {len(queries.starts)} sequences of queries, but {len(keys.starts)} of keys")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {dropout}")
