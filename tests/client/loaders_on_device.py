"""Run inside a job with data.on_nodes. Each loader is compared with the same one in plain PyTorch's own processes."""

import collections
import copy
import dataclasses
import os
import pickle
import random
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from meshwright.data import _workers
from meshwright.data._stand_in import StandIn
from torch.utils import data

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)


def in_the_script():
    return mock.patch.object(_workers, "_loaders", lambda: None)


def make_sets():
    """A node cannot import a class that a function defines, as it cannot import one of the script's own."""

    class Noisy(data.Dataset):
        def __init__(self, fails_at=None):
            self.fails_at, self.own = fails_at, None

        def __len__(self):
            return 22

        def __getitem__(self, index):
            if index == self.fails_at:
                raise KeyError(f"no sample {index}")
            draws = random.random() + np.random.rand() + (self.own.random() if self.own else 0)
            return torch.randn(3, 40, 40) + draws, index

    class Counting(data.IterableDataset):
        def __iter__(self):
            worker = data.get_worker_info()
            return (torch.rand(5000) + step + worker.id / 10 for step in range(3 + 4 * worker.id))

    def seed_own(number):
        data.get_worker_info().dataset.own = np.random.default_rng(number)

    return Noisy, Counting, seed_own


Noisy, Counting, seed_own = make_sets()


def epochs(dataset, move, **options):
    torch.manual_seed(0)
    loader = data.DataLoader(dataset, num_workers=2, **options)
    next(iter(loader))  # It is left with batches outstanding.
    return [torch.utils._pytree.tree_map(move, batch) for _ in range(2) for batch in loader], torch.rand(())


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Noisy(), {"batch_size": 4, "shuffle": True, "worker_init_fn": seed_own}),
        (Noisy(), {"batch_size": 5, "drop_last": True, "persistent_workers": True, "pin_memory": True}),
        (Noisy(), {"batch_sampler": [[3, 1], [0], [5, 5, 7]]}),
        (Counting(), {"batch_size": 2}),
        (Counting(), {"batch_size": None, "persistent_workers": True}),
    ],
)
def test_the_batches_are_those_of_plain_pytorch(dataset, options):
    with in_the_script():
        expected = epochs(dataset, lambda tensor: tensor + 0, **options)
    same(epochs(dataset, lambda tensor: tensor.to("cuda", non_blocking=True) + 0, **options), expected)


def first_batch(collate=None):
    torch.manual_seed(0)
    return next(iter(data.DataLoader(Noisy(), 4, num_workers=1, collate_fn=collate)))


def test_a_stand_in_serves_every_use():
    def written(x):
        x[0] = 7
        x.view(-1)[-1] += 1
        return x.cuda()

    def without_gradients(x):
        with torch.inference_mode():
            return x.to("cuda") * 2

    uses = [
        lambda x: x.cuda(),
        lambda x: x.to("cuda", torch.float64, memory_format=torch.channels_last),
        lambda x: torch.zeros(x.shape, device="cuda").copy_(x),
        lambda x: torch.as_tensor(x, device="cuda"),
        lambda x: torch.zeros(x.shape).copy_(x),
        lambda x: x.to(torch.float16),
        lambda x: x.cuda().cpu() + x,
        lambda x: x[:, 1].cuda(),
        lambda x: torch.cat([x, x]),
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_numpy(np.asarray(x)),
        lambda x: x.unsqueeze_(0).cuda(),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: torch.nn.Conv2d(3, 1, 1).requires_grad_(False).apply(lambda m: m.reset_parameters())(x).shape,
        copy.deepcopy,
        written,
        without_gradients,
    ]
    for use in uses:
        with in_the_script():
            expected = use(first_batch()[0])
        images = first_batch()[0]
        assert (type(images), images.shape, images.device.type, len(images)) == (StandIn, (4, 3, 40, 40), "cpu", 4)
        same(use(images), expected)


def test_a_batch_keeps_its_classes_strides_and_ties(capfd):
    Pair = collections.namedtuple("Pair", "first second")

    @dataclasses.dataclass
    class Batch:
        pair: Pair
        note: object

    def collate(samples):
        print("collating")
        images = torch.stack([image for image, _ in samples]).contiguous(memory_format=torch.channels_last)
        return Batch(Pair(images, images), (os.getppid(), np.arange(3), torch.ones(2, 3).t(), torch.ones(0)))

    batch = first_batch(collate)
    assert (type(batch), type(batch.pair)) == (Batch, Pair)
    assert batch.pair.first is batch.pair.second
    assert batch.note[0] != os.getpid()
    assert batch.note[2].stride() == (1, 3)
    moved = batch.pair.first.cuda()
    assert moved.is_contiguous(memory_format=torch.channels_last)
    same([moved + 0, batch.pair.first + 0], [first_batch()[0] + 0] * 2)
    assert "collating" in capfd.readouterr().out


def test_an_error_is_raised_as_itself_in_its_turn_and_the_loader_goes_on():
    batches = iter(data.DataLoader(Noisy(fails_at=5), 4, num_workers=2))
    assert next(batches)[1].tolist() == [0, 1, 2, 3]
    with pytest.raises(KeyError, match=r"(?s)worker process 1 on node .*no sample 5"):
        next(batches)
    assert next(batches)[1].tolist() == [8, 9, 10, 11]


def test_an_error_on_the_device_is_survived_with_a_batch_from_a_node():
    images = first_batch()[0]
    moved = images.cuda()
    with pytest.raises(IndexError):
        moved[torch.tensor([99]).cuda()].sum().item()
    same(moved * 2, images * 2)


def test_a_data_set_that_cannot_get_to_a_node_or_dies_there_names_the_cause(tmp_path, monkeypatch):
    locked = Noisy()
    locked.lock = threading.Lock()
    with pytest.raises(RuntimeError, match=r"data\.on_nodes .* cannot pickle '_thread\.lock'"):
        iter(data.DataLoader(locked, num_workers=1))

    (tmp_path / "only_here.py").write_text("class Rows(list): pass")
    monkeypatch.syspath_prepend(tmp_path)
    rows = __import__("only_here").Rows([1])
    (tmp_path / "only_here.py").unlink()
    with pytest.raises(RuntimeError, match=r"on node .* cannot load the data set: .*No module named 'only_here'"):
        list(data.DataLoader(rows, num_workers=1, persistent_workers=True))

    with pytest.raises(RuntimeError, match=r"on node .* its process exited with code 3"):
        first_batch(lambda _: os._exit(3))
