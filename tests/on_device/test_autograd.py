"""Recurrent layers, and what scripts do to autograd."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from comparing import Maker, assert_same_as_eager, has_gpus, on_host
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint


def placed(t, build):
    """A module whose gradients are compared too."""
    torch.manual_seed(0)
    module = build().to(t.device, torch.float64)
    t.leaves += module.parameters()
    return module


@pytest.mark.parametrize("kind", [partial(nn.LSTM, proj_size=2), nn.GRU, partial(nn.RNN, nonlinearity="relu")])
def test_packed_sequences_in_both_directions(kind):
    def run(t):
        layer = placed(t, lambda: kind(4, 3, bidirectional=True))
        layer.flatten_parameters()
        output, state = layer(pack_padded_sequence(t(4, 3, 4), [2, 3, 1, 3], batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(output)[0], state[-1]

    assert_same_as_eager(run)


@pytest.mark.parametrize("kind", [nn.LSTM, partial(nn.LSTM, proj_size=2), nn.GRU])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "batch_first": True}, {"bias": False}])
def test_recurrent_layers_on_sequences_of_one_length(kind, options):
    def run(t):
        layer = placed(t, lambda: kind(4, 3, 2, **options))
        first, state = layer(t(5, 5, 4))
        second, state = layer(t(5, 5, 4), state)
        return first, second, state[0], state[-1], layer(t(3, 4))[0]

    assert_same_as_eager(run)


def test_cells():
    def run(t):
        lstm, gru = placed(t, lambda: nn.ModuleList([nn.LSTMCell(4, 3, bias=False), nn.GRUCell(3, 2)]))
        return gru(lstm(t(5, 4), (t(5, 3), t(5, 3)))[0])

    assert_same_as_eager(run)


def test_dropout_between_recurrent_layers_follows_the_seed():
    t = Maker("mesh")
    layer, x = placed(t, lambda: nn.LSTM(4, 3, 2, dropout=0.5)), t.data(2, 5, 4)
    outputs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(layer(x)[0])
    first, same, other = on_host(outputs)
    torch.testing.assert_close(first, same)
    assert not torch.allclose(first, other)


class ScaleInPlace(torch.autograd.Function):
    """Its gradient is not the true one, and depends on a number that it reads."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.mark_dirty(x)
        ctx.mark_non_differentiable(signs := x.sign())
        ctx.save_for_backward(signs, factor)
        return x.mul_(factor), signs

    @staticmethod
    def backward(ctx, gradient, _):
        signs, factor = ctx.saved_tensors
        return gradient * signs / gradient.abs().max().item(), gradient.sum(0) * factor


def test_a_custom_function():
    assert_same_as_eager(lambda t: ScaleInPlace.apply(t(5, 4) @ t(4, 3), t(3)))


def test_hooks_see_and_change_gradients():
    def run(t):
        model, seen = placed(t, lambda: nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))), []
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        model[0].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.norm().item()))
        model[1].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] + outputs[0],))
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.cpu, lambda saved: saved.to(t.device)):
            output = model(t(5, 4))
        output.retain_grad()
        output.square().sum().backward()
        return [*seen, output.grad, *(leaf.grad for leaf in t.leaves)]

    assert_same_as_eager(run)


def attend(x):
    # The CPU's fused attention has no second derivative.
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH) if x.is_cpu else torch.enable_grad():
        return F.scaled_dot_product_attention(x, x.sin(), x, is_causal=True)


CRITICS = {
    "convolutions": lambda t: placed(t, lambda: nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.ConvTranspose2d(4, 2, 2))),
    "batch_norm": lambda t: placed(t, lambda: nn.BatchNorm2d(2)),
    "other_norms": lambda t: placed(t, lambda: nn.Sequential(nn.GroupNorm(2, 2), nn.LayerNorm(4), nn.MaxPool2d(2))),
    "attention": lambda t: attend,
}


@pytest.mark.parametrize("name", CRITICS)
def test_a_gradient_penalty(name):
    def run(t):
        x = t(3, 2, 4, 4)
        (slope,) = torch.autograd.grad(CRITICS[name](t)(x).sin().sum(), x, create_graph=True)
        return (slope.flatten(1).norm(dim=1) - 1).square()

    assert_same_as_eager(run)


def test_attention_has_the_same_gradient_when_that_is_to_be_differentiated():
    t = Maker("mesh")
    mask = t.flags(5, 3)
    # As in PyTorch, a GPU's fused kernels have no second derivative.
    with sdpa_kernel(SDPBackend.MATH) if has_gpus() else contextlib.nullcontext():
        output = F.scaled_dot_product_attention(t(2, 4, 5, 3), t(2, 2, 3, 3), t(2, 2, 3, 6), mask, 0.3, enable_gqa=True)
    slopes = t.data(*output.shape)
    both = [torch.autograd.grad(output, t.leaves, slopes, True, create_graph) for create_graph in (False, True)]
    torch.testing.assert_close(*on_host(both))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout_again(reentrant):
    def block(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)).sin()

    def outcome(run):
        x = Maker("mesh")(3, 2, 4, 4)
        torch.manual_seed(0)
        F.dropout(run(x)).sum().backward()
        return on_host((x.grad, torch.rand(3, device="mesh")))

    torch.testing.assert_close(outcome(partial(checkpoint, block, use_reentrant=reentrant)), outcome(block))
