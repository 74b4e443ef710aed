"""table_models.py NAME [FILE]: compares a model with embedding tables against the CPU, and prints its plan."""

import copy
import os
import re
import sys
from functools import partial
from pathlib import Path

import meshwright as mw
import psutil
import torch
from torch import nn


class Recommender(nn.Module):
    def __init__(self, shapes, ids=2048, distinct=None):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(*shape, sparse=True) for shape in shapes)
        self.top = nn.Sequential(nn.Linear(sum(width for _, width in shapes), 512), nn.Tanh(), nn.Linear(512, 1))
        self.ids, self.distinct = ids, distinct

    def batch(self):
        rows = [table.num_embeddings for table in self.tables]
        return torch.stack([torch.randint(self.distinct or each, (self.ids,)) * 7919 % each for each in rows], 1)

    def forward(self, ids):
        rows = torch.cat([table(ids[:, index]) for index, table in enumerate(self.tables)], 1)
        return self.top(rows).sub(1).square().mean()


def train(model, device, steps, optimizer, before_step):
    torch.manual_seed(1)
    optimizer, losses = optimizer(model.to(device).parameters()), []
    for _ in range(steps):
        before_step()
        optimizer.zero_grad()
        loss = model(model.batch().to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    summary = mw.last_plan().summary
    return [each.detach().cpu() for each in (*losses, *model.parameters())], summary


def compare(model, steps=5, optimizer=None, before_step=lambda: None):
    optimizer = optimizer or partial(torch.optim.Adagrad, lr=0.05, initial_accumulator_value=0.01)
    twin = copy.deepcopy(model)
    got, summary = train(model, "mesh", steps, optimizer, before_step)
    torch.testing.assert_close(got, train(twin, "cpu", steps, optimizer, lambda: None)[0], rtol=1e-4, atol=1e-4)
    print(summary)


def many():
    compare(Recommender([(40_000, 16)] * 6))


def uneven():
    """One is as large as all the others together, and one has a width that nothing aligns."""
    compare(Recommender([(400_000, 16), (30_000, 16), (30_000, 16), (30_000, 15), (30_000, 16)]))


def narrow():
    """A batch has 65,536 ids, of which 30 differ."""
    compare(Recommender([(1_000_000, 1)], 1 << 16, 30).double(), 3, partial(torch.optim.SGD, lr=0.1))


class Bags(nn.Module):
    """Pairs of tables that are pooled alike, with other sizes and widths. Some have fewer rows than a batch has ids."""

    def __init__(self):
        super().__init__()
        shapes = [(3, 8), (500, 5), (40, 1), (2000, 16), (7, 3), (90, 12)]
        kinds = [{"mode": "sum"}, {"mode": "mean", "padding_idx": 1}, {"mode": "sum", "padding_idx": 0}]
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(*shape, sparse=True, **kinds[index // 2]) for index, shape in enumerate(shapes)
        )
        self.register_buffer("top", torch.randn(sum(width for _, width in shapes), 64))

    def batch(self):
        return torch.stack([(torch.rand(24, 4) ** 2 * table.num_embeddings).int() for table in self.tables])

    def forward(self, ids):
        rows = [table(ids[index, :, : 1 + index % 4]) for index, table in enumerate(self.tables)]
        return (torch.cat(rows, 1) @ self.top).mul(0.1).sin().mean()


def bags():
    compare(Bags())
    print("batched:", *set(re.findall(r"^  (?:backward)? +(\w+) .*batched", mw.last_plan().details, re.M)))
    compare(Bags().double(), optimizer=partial(torch.optim.SparseAdam, lr=0.05))
    torch.use_deterministic_algorithms(True)
    compare(Bags(), optimizer=partial(torch.optim.SGD, lr=5))


def bad_id():
    model = Bags().to("mesh")
    ids = model.batch()
    ids[3, 5, 0] = 2000
    model(ids.to("mesh")).item()


def empty_page_cache():
    """Of the workers' files of offloaded values."""
    launcher = psutil.Process().parent().parent()
    for worker in (each for each in launcher.children(recursive=True) if each.name().startswith("meshwright-")):
        for link in Path(f"/proc/{worker.pid}/fd").iterdir():
            if link.is_file() and "offloaded" in os.readlink(link):
                with link.open("rb") as file:
                    os.fsync(file)
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold():
    compare(Recommender([(200_000, 16)] * 2, 512), 30, before_step=empty_page_cache)


def frozen(path):
    """The file ends with other values, and the table with those that it had."""
    weights = torch.randn(400_000, 32)
    torch.save(weights, path)
    os.chmod(path, 0o444)
    table = nn.Embedding.from_pretrained(torch.load(path, mmap=True).to("mesh"), sparse=True)
    head, ids = torch.randn(32, 256), torch.randint(400_000, (4, 4096))
    for batch in ids:
        torch.testing.assert_close(
            (table(batch.to("mesh")) @ head.to("mesh")).cpu(), weights[batch] @ head, atol=1e-4, rtol=1e-4
        )
    print(mw.last_plan().summary)
    return table, weights, ids[0]


def thawed(path):
    table, weights, ids = frozen(path)
    mw.save({"table": table}, f"{path}.saved")
    table.weight.requires_grad_()
    table(ids.to("mesh")).sum().backward()
    torch.optim.SGD(table.parameters(), 1).step()
    torch.testing.assert_close(table.weight.cpu(), weights.index_add(0, ids, torch.ones(len(ids), 32), alpha=-1))
    assert torch.load(path).equal(weights)
    mw.load({"table": table}, f"{path}.saved")
    assert table.weight.cpu().equal(weights)


def overwritten(path):
    table, weights, _ = frozen(path)
    os.chmod(path, 0o644)
    with open(path, "r+b") as file:
        file.write(bytes(os.path.getsize(path)))
    ids = torch.arange(0, 400_000, 100)
    try:
        table(ids.to("mesh")).cpu()
    except RuntimeError as error:
        print(error)
    assert table(ids.to("mesh")).cpu().equal(weights[ids])


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    globals()[sys.argv[1]](*sys.argv[2:])
