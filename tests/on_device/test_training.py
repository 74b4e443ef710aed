import copy

import pytest
import torch
import torch.nn.functional as F
from comparing import Maker, on_host
from torch import nn
from torch.utils.checkpoint import checkpoint

OPTIMIZERS = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax LBFGS NAdam RAdam RMSprop Rprop SGD"


def compare(build, train, tolerance=1e-9):
    """`train(model, make)` may return more to compare."""
    torch.manual_seed(0)
    original = build().double()
    outcomes = []
    for device in ("mesh", "cpu"):
        model = copy.deepcopy(original).to(device)
        extra = train(model, Maker(device))
        outcomes.append(on_host((extra, dict(model.state_dict()), [p.grad for p in model.parameters()])))
    torch.testing.assert_close(*outcomes, rtol=tolerance, atol=tolerance)


def mlp():
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 4))


def descend(loss_of, steps=3):
    def train(model, make):
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(model, make).backward()
            optimizer.step()

    return train


@pytest.mark.parametrize("name", OPTIMIZERS.split())
def test_every_optimizer(name):
    def train(model, make):
        # On the CPU the default is the other implementation, which may round its scalars differently.
        options = {"max_iter": 3} if name == "LBFGS" else {"foreach": True}
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        x, y = make.data(7, 6), make.ints(4, 7)

        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)

    compare(mlp, train, tolerance=1e-7 if name == "ASGD" else 1e-9)  # ASGD keeps its rate in single precision.


def test_a_fused_optimizer():
    def train(model, make):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(2):
            model(make.data(7, 6)).square().mean().backward()
            optimizer.step()

    compare(mlp, train)


def test_tied_weights_stay_tied_and_a_mean_counts_every_token_once():
    def build():
        model = nn.Sequential(nn.Embedding(11, 8), nn.LayerNorm(8), nn.Linear(8, 11))
        model[2].weight = model[0].weight
        return model

    def loss_of(model, make):
        assert len(list(model.parameters())) == 4
        targets = make.ints(11, 5, 6)
        targets[0] = targets[1, 2:] = -100
        return F.cross_entropy(model(make.ints(11, 5, 6)).flatten(0, 1), targets.flatten())

    compare(build, descend(loss_of))


def test_batch_norm_sees_the_whole_batch_and_advances_once_however_often_it_is_read():
    def loss_of(model, make):
        scores = model(make.data(5, 2, 6, 6))
        assert scores.sum().isfinite() and scores.max().isfinite()
        return scores.square().mean() + model.eval()(make.data(2, 2, 6, 6)).mean() * model.train().training

    compare(lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True)), descend(loss_of))


def test_activations_that_outlive_an_update_are_those_of_the_old_weights():
    def train(model, make):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        seen = []
        for _ in range(3):
            scores = model(make.data(7, 6))
            loss = scores.square().mean()
            seen += [loss.item(), scores]
            loss.backward()
            optimizer.step()
        return seen

    compare(mlp, train)


def test_accumulated_passes_with_clipping_and_manual_updates():
    def train(model, make):
        for _ in range(2):
            model.zero_grad(set_to_none=False)
            for rows in (7, 1, 7, 7):
                model(make.data(rows, 6)).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            for weight in model.parameters():
                weight.data.add_(weight.grad, alpha=-0.1)

    compare(mlp, train)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    compare(lambda: kind(4, 5, 2), descend(lambda model, make: model(make.data(3, 5, 4))[0].square().mean(), steps=2))


def test_a_transformer_layer():
    def loss_of(model, make):
        padding = torch.arange(5, device=make.device) > make.ints(5, 3, 1)
        return model(make.data(5, 3, 8), src_key_padding_mask=padding).sin().mean()

    compare(lambda: nn.TransformerEncoderLayer(8, 2, 12, dropout=0), descend(loss_of))


def test_checkpointing_and_a_gradient_penalty():
    def loss_of(model, make):
        x = make(7, 6)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return checkpoint(model, x, use_reentrant=True).square().mean() + slope.square().mean()

    compare(mlp, descend(loss_of))


def test_loading_a_state_replaces_the_one_on_the_device():
    def train(model, make):
        before = {name: value.cpu().clone() for name, value in model.state_dict().items()}
        step = descend(lambda model, make: model(make.data(7, 6)).square().mean())
        step(model, make)
        model.load_state_dict(before)
        step(model, make)
        return model.cpu()(torch.ones(6).double())

    compare(mlp, train)
