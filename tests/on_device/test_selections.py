"""Ops whose results' shapes depend on data."""

import pytest
import torch
from comparing import assert_same_as_eager


def by_masks(t):
    x, rows = t(5, 4, 3), t.flags(5)
    return x[x > 0], x[rows], x[:, t.flags(4, 3)], x[rows, :, 1], x[t.flags(5, 4).cpu()], x.masked_select(t.flags(4, 1))


def empty_and_scalar(t):
    x = t(3, 4)
    none = x > 9
    return (
        x[none],
        none.nonzero(),
        x[0, 0].nonzero(),
        x[:0].nonzero(),
        x[0, 0].masked_select(~none[0, 0]),
        x[none[:, 0]],
    )


def positions(t):
    x = t.data(6, 5).round()
    return x.nonzero(), x.t().argwhere(), *torch.where(x > 0), torch.nonzero(x, out=t.ints(2, 0))


def written_by_masks(t):
    x, mask = t(4, 6) * 1, t.flags(4, 6)
    x[mask] = x[mask] * 2
    x[t.flags(4)] += 1
    return x, t(4, 6).masked_scatter(mask, t(24))


def probed(t):
    x = t.ints(4, 7, 3)
    return (
        *x.unique(return_inverse=True, return_counts=True),
        x.unique(dim=0),
        *x.flatten().unique_consecutive(return_counts=True),
        x.flatten().bincount(t.data(21)),
        t(7, 2).repeat_interleave(x[:, 0], dim=0),
    )


@pytest.mark.parametrize("function", [by_masks, empty_and_scalar, positions, written_by_masks, probed])
def test_it_equals_eager(function):
    assert_same_as_eager(function)


def test_bad_operands_raise_at_their_line_and_leave_the_device_usable():
    x = torch.tensor([3, -1, 2], device="mesh")
    with pytest.raises(RuntimeError, match="non-negative"):
        x.bincount()
    with pytest.raises(IndexError, match=r"shape of the mask \[2\]"):
        x[x[:2] > 0]
    assert x.abs().bincount().tolist() == [0, 1, 1, 1]
