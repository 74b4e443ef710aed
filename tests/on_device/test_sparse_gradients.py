"""Sparse gradients of embedding tables, and what optimizers and scripts do with them."""

import copy
import io

import meshwright as mw
import pytest
import torch
from torch import nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

OPTIMIZERS = {
    "SGD": lambda weights: optim.SGD(weights, 0.1),
    "Nesterov": lambda weights: optim.SGD(weights, 0.1, momentum=0.9, nesterov=True),
    "Adagrad": lambda weights: optim.Adagrad(weights, 0.1, lr_decay=0.1, maximize=True),
    "SparseAdam": lambda weights: optim.SparseAdam(weights, 0.1),
}


class Tables(nn.Module):
    """One has fewer rows than a batch has ids, and one is used twice."""

    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(50, 6, padding_idx=3, sparse=True)
        self.kinds = nn.Embedding(4, 6, sparse=True)
        self.means = nn.EmbeddingBag(31, 6, mode="mean", padding_idx=-1, sparse=True)
        self.sums = nn.EmbeddingBag(40, 6, mode="sum", include_last_offset=True, sparse=True)

    def forward(self):
        device = self.users.weight.device
        ids, weights = (torch.rand(5, 3) ** 2 * 31).long().to(device), torch.rand(15).to(device, self.sums.weight.dtype)
        ends = torch.tensor([0, 4, 4, 9, 10, 15], device=device)
        rows = self.users(ids).sum(1) * self.users(ids[:, 0].int()) + self.kinds(ids % 4).sum(1)
        return (rows * self.means(30 - ids) + self.sums(ids.flatten(), ends, weights)).sin().sum()


def same_on_both(compute):
    results = []
    for device in "mesh", "cpu":
        torch.manual_seed(0)
        results.append(compute(Tables().double().to(device)))
    torch.testing.assert_close(*results, check_device=False, rtol=1e-10, atol=1e-10)


def dense_state(model, optimizer):
    kept = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    return [tensor.detach().to_dense().cpu() for tensor in (*model.parameters(), *kept)]


def take_steps(model, optimizer, steps, passes=1):
    for step in range(steps):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        for _ in range(passes):
            model().backward()
        optimizer.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_touches_the_rows_that_the_cpus_does(name):
    def train(model):
        optimizer = OPTIMIZERS[name](model.parameters())
        take_steps(model, optimizer, 3, passes=2)
        return dense_state(model, optimizer)

    same_on_both(train)


def test_a_scaler_unscales_them_and_skips_a_step_that_overflows():
    def train(model):
        optimizer = optim.SparseAdam(model.parameters())
        scaler = torch.amp.GradScaler(model.users.weight.device.type)
        for factor in 1, torch.inf, 1:
            optimizer.zero_grad()
            scaler.scale(model() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return dense_state(model, optimizer), scaler.get_scale()

    same_on_both(train)


def test_the_script_sees_no_gaps():
    def look(model):
        model.users(torch.tensor([7, 3, 7, 49, 3, 0]).to(model.users.weight.device)).square().sum().backward()
        gradient = model.users.weight.grad
        copies = [gradient.clone() for _ in range(5)]
        gradient.data._values().mul_(2)
        file = io.BytesIO()
        torch.save(copies[0].coalesce(), file)
        file.seek(0)
        return (
            (gradient._indices(), gradient._values(), copies[1]._nnz(), torch.load(file).indices()),
            (copies[2].coalesce().values(), copies[3].cpu()._indices(), copy.deepcopy(copies[4]).coalesce()._nnz()),
        )

    same_on_both(look)


def test_they_are_scaled_and_added_to_dense_ones():
    def train(model):
        (model() + model.users.weight.square().sum()).backward()
        gradients = [weight.grad for weight in model.parameters()]
        norms = [torch.linalg.vector_norm(gradient) for gradient in gradients]
        scaled = [(2 * gradient / 3 - gradient).div_(norm) for gradient, norm in zip(gradients, norms, strict=True)]
        return [gradient.is_sparse for gradient in gradients], norms, [gradient.to_dense() for gradient in scaled]

    same_on_both(train)


def test_an_empty_batch_changes_nothing():
    def train(model):
        optimizer = optim.Adagrad(model.users.parameters())
        for ids in [], [3, 3], [5]:
            optimizer.zero_grad()
            model.users(torch.tensor(ids).long().to(model.users.weight.device)).sum().backward()
            optimizer.step()
        return dense_state(model, optimizer)

    same_on_both(train)


def test_sparse_momentum_is_saved_and_loaded(tmp_path):
    def train(model):
        optimizer = OPTIMIZERS["Nesterov"](model.parameters())
        take_steps(model, optimizer, 1)
        mw.save(optimizer, tmp_path)
        resumed = mw.load(OPTIMIZERS["Nesterov"](model.parameters()), tmp_path)
        take_steps(model, resumed, 1)
        return dense_state(model, resumed)

    same_on_both(train)
