"""Seeded random programs equal eager PyTorch in float64, under whatever plans the job draws."""

import math
import os
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from comparing import Maker, on_host

FIRST = int(os.environ.get("FIRST_GRAPH", "0"))
GRAPHS = int(os.environ.get("MESHWRIGHT_RANDOM_GRAPHS", "25"))
SIZES = (1, 2, 3, 4, 5, 6, 7, 12)
MOST_ELEMENTS = 20_000


class Program:
    """Each choice depends only on the seed and on shapes, so both devices run the same program."""

    def __init__(self, seed, device):
        self.random, self.make, self.reads = random.Random(seed), Maker(device, seed), []
        self.weights = {}

    def shape(self):
        return [self.random.choice(SIZES) for _ in range(self.random.randint(1, 3))]

    def dim(self, x):
        return self.random.randrange(-x.dim(), x.dim())

    def weight(self, *shape):
        """The same one in every step."""
        self.next_weight += 1
        if self.next_weight not in self.weights:
            self.weights[self.next_weight] = torch.nn.Parameter(self.make.data(*shape))
        return self.weights[self.next_weight]

    def part(self, x):
        def cut(size):
            start = self.random.randrange(size)
            return slice(start, self.random.randint(start + 1, size), self.random.choice((1, 1, 2)))

        return x[tuple(cut(size) if self.random.random() < 0.6 else slice(None) for size in x.shape)]

    def op_unary(self, x, _):
        return self.random.choice((torch.tanh, torch.sin, torch.neg, F.gelu, lambda y: y * 0.5 + 1))(x)

    def op_broadcast(self, x, _):
        shape = [self.random.choice((1, size)) for size in x.shape][self.random.randrange(x.dim()) :]
        return self.random.choice((torch.add, torch.sub, torch.mul))(x, self.weight(*shape))

    def op_join(self, x, earlier):
        other = self.random.choice([y for y in earlier if y.numel() == x.numel()]).reshape(x.shape)
        return self.random.choice((torch.add, torch.mul, lambda a, b: torch.where(a.sum() > 0.123, a, b)))(
            x, other.sin()
        )

    def op_linear(self, x, _):
        width = self.random.choice(SIZES)
        return F.linear(x, self.weight(width, x.size(-1)), self.weight(width)) / x.size(-1)

    def op_gram(self, x, _):
        return (x @ x.mT).tanh() if x.dim() > 1 and x.size(-2) < 50 else x

    def op_reshape(self, x, _):
        shape, left = [], x.numel()
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([d for d in range(1, left + 1) if left % d == 0]))
            left //= shape[-1]
        return x.reshape(*shape, left)

    def op_permute(self, x, _):
        return x.permute(self.random.sample(range(x.dim()), x.dim()))

    def op_slice(self, x, _):
        return self.part(x)

    def op_expand(self, x, _):
        return x.expand(self.random.choice(SIZES), *x.shape) if x.dim() < 4 else x

    def op_cat(self, x, _):
        return torch.cat([x, x.cos()], self.dim(x))

    def op_reduce(self, x, _):
        # Ties would make the gradient of an extremum depend on rounding, so none is taken.
        op = self.random.choice((torch.sum, torch.mean, torch.amax, torch.amin))
        source = x.detach() if op in (torch.amax, torch.amin) else x
        reduced = op(source, self.dim(x), keepdim=True)
        return x - reduced if self.random.random() < 0.5 else reduced

    def op_along(self, x, _):
        return self.random.choice((torch.softmax, torch.cumsum))(x, self.dim(x))

    def op_norm(self, x, _):
        return F.layer_norm(x, x.shape[-1:], self.weight(x.size(-1)), eps=0.1)

    def op_pick(self, x, _):
        dim = self.dim(x)
        return x.index_select(dim, self.make.ints(x.size(dim), self.random.choice(SIZES)))

    def op_write(self, x, _):
        copy = x.clone()
        view = self.part(self.op_permute(copy, None))
        self.random.choice((view.copy_, view.add_))(self.weight(view.size(-1)))
        return copy

    def op_read(self, x, _):
        self.reads.append(self.part(x).detach().cpu().clone())
        return x

    def inputs(self):
        return [(*self.shape(), 6)] * 3

    def is_small(self, result):
        return result.numel() <= MOST_ELEMENTS

    def run(self):
        ops = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("op_")]
        shapes = self.inputs()
        start = self.random.getstate()
        for step, shape in enumerate(shapes):
            self.random.setstate(start)
            self.step, self.next_weight = step, 0
            values = [self.op_linear(self.make.data(*shape), None)]
            for _ in range(self.random.randint(5, 20)):
                result = self.random.choice(ops)(self.random.choice(values[-3:]), values)
                if self.is_small(result):
                    values.append(result)
            loss = sum(value.sin().sum() / math.sqrt(value.numel()) for value in (values[0], *values[-3:]))
            loss.backward()
            with torch.no_grad():
                for weight in self.weights.values():
                    if weight.grad is not None:
                        weight -= 0.01 * weight.grad.tanh()
            self.reads.append(loss.item())
        return self.reads, values[-1], [(weight, weight.grad) for weight in self.weights.values()]


@pytest.mark.parametrize("seed", range(FIRST, FIRST + GRAPHS))
def test_a_random_graph_equals_eager(seed):
    got, expected = (on_host(Program(seed, device).run()) for device in ("mesh", "cpu"))
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-9)


class Resized(Program):
    """Its input is [rows, length, width], and the first two change in each step. No choice depends on them."""

    def op_broadcast(self, x, _):
        return x * self.weight(x.size(-1)) + self.weight(300, x.size(-1))[3 : 3 + x.size(1)]

    def op_join(self, x, earlier):
        return x + self.random.choice(earlier).mean().sin()

    def op_gram(self, x, _):
        if self.random.random() < 0.5:
            return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], is_causal=True)[:, 0]
        return (x @ x.mT).tanh().tril() @ x / x.size(1)

    def op_reshape(self, x, _):
        return self.op_linear(x.flatten(0, 1), None).unflatten(0, x.shape[:2])

    def op_permute(self, x, _):
        return x.transpose(0, 1)

    def part(self, x):
        return self.random.choice((x[:, 1:], x[:, :-1], x[:, -2:], x[:, self.step % 3 :], x[1:]))

    def op_slice(self, x, _):
        return self.part(F.pad(x, (0, 0, 1, 1, 1, 0), value=0.5))

    def op_expand(self, x, _):
        return x + torch.arange(self.step, self.step + x.size(1), device=x.device)[:, None].double().cos()

    def op_cat(self, x, _):
        return torch.cat([x, self.weight(self.random.choice(SIZES), x.size(-1)).expand(len(x), -1, -1)], 1)

    def op_reduce(self, x, _):
        op = self.random.choice((torch.sum, torch.mean, torch.amax, partial(torch.var, correction=0)))
        return x - op(x.detach() if op is torch.amax else x, self.dim(x), keepdim=True).tanh()

    def op_pick(self, x, _):
        return x.index_select(1, self.make.ints(x.size(1), x.size(1) + 2))

    def op_write(self, x, _):
        copy = x.clone()
        self.part(copy).add_(self.weight(x.size(-1)))
        return copy

    def op_convolve(self, x, _):
        return F.conv1d(x.mT, self.weight(5, x.size(-1), 3), padding=1).mT.tanh()

    def inputs(self):
        draws, has_fixed_rows = random.Random(self.random.random()), self.random.random() < 0.5
        return [(4 if has_fixed_rows else draws.randint(1, 9), draws.randint(1, 30), 6) for _ in range(12)]

    def is_small(self, result):
        return True


@pytest.mark.parametrize("seed", range(FIRST, FIRST + GRAPHS // 4))
def test_a_random_graph_whose_sizes_change_equals_eager(seed):
    got, expected = (on_host(Resized(seed, device).run()) for device in ("mesh", "cpu"))
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-9)
