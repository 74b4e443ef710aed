"""Ops that are recorded as others, where PyTorch's own samples leave something open."""

import pytest
import torch
import torch.nn.functional as F
from comparing import Maker, assert_same_as_eager


def test_the_gradient_of_a_factorisation_does_not_depend_on_the_strides():
    def run(t):
        views = t(2, 3, 3), t(2, 3, 3).mT, t(2, 3, 6)[..., ::2]
        return [result for a in views for result in (a.det(), a.slogdet()[1], torch.linalg.solve(a, t(2, 3, 1)))]

    assert_same_as_eager(run)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_cross_entropy_with_weights_ignored_rows_and_impossible_classes(reduction, smoothing):
    def run(t):
        targets, possible = t.ints(6, 9), torch.arange(7).lt(7 if smoothing else 6).to(t.device)
        options = dict(ignore_index=2, reduction=reduction, label_smoothing=smoothing)
        return [
            F.cross_entropy(t(9, 7).where(possible, -torch.inf), chosen, weights, **options)
            for chosen, weights in [(targets, None), (targets, t.data(7, low=0.5)), (targets * 0 + 2, None)]
        ]

    assert_same_as_eager(run)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cross_entropy_of_widened_scores_is_exact_in_single_precision(dtype):
    def run(device):
        t = Maker(device)
        scores = t(3, 4, 11, dtype=dtype)
        loss = F.cross_entropy(scores.float().view(12, 11), t.ints(11, 12))
        return loss.cpu(), torch.autograd.grad(loss, scores)[0].cpu()

    torch.testing.assert_close(run("mesh"), run("cpu"))


def test_integers_can_be_counted_as_on_a_gpu():
    counts = torch.tensor([3, 0, 3, 1, 4], dtype=torch.int32, device="mesh").histc(4, 0, 3)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 1, 0, 2])


def test_draws_with_a_rate_or_with_tensors_for_parameters():
    torch.manual_seed(0)
    threes = torch.full((20_000,), 3.0, device="mesh")
    draws = (
        threes.clone().exponential_(0.5),
        torch.normal(threes, 2),
        torch.normal(1, threes),
        torch.normal(-threes, threes),
    )
    moments = torch.stack(torch.std_mean(torch.stack(draws).cpu(), 1))
    torch.testing.assert_close(moments, torch.tensor([[2.0, 2, 3, 3], [2, 3, 1, -3]]), rtol=0, atol=0.1)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda t: F.linear(t(2, 3).float(), t(4, 3), t(4)), "same dtype"),
        (lambda t: F.conv1d(t(2, 3, 4).float(), t(4, 3, 1)), "type"),
        (lambda t: t.data(1).addbmm_(t.data(2, 3, 4), t.data(2, 4, 5)), "shape"),
        (lambda t: F.ctc_loss(t(4, 2, 3), t.ints(2, 2, 3), [5, 4], [1, 1]), "input_lengths"),
        (lambda t: F.ctc_loss(t(4, 2, 3), t.ints(2, 2, 3), [4, 4], [1, 4]), "target_lengths"),
        (lambda t: t(4).masked_scatter(t.flags(4), t(4).float()), "same dtypes"),
    ],
)
def test_a_mistake_is_raised_at_its_line(mistake, words):
    with pytest.raises(RuntimeError, match=words):
        mistake(Maker("mesh"))
