"""torch.distributed inside a job that was launched with --torchrun. test_distributed.py runs it."""

import copy
import io
import os

import meshwright as mw
import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
ONE_RANK = "the script is the only rank.*global batch"


@pytest.fixture(autouse=True)
def world():
    dist.init_process_group("nccl", device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    yield
    dist.destroy_process_group()


def test_the_world_has_one_rank_and_listens_nowhere():
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (0, 1, "nccl")
    assert dist.get_backend(dist.new_group([0], backend="gloo")) == "gloo"
    assert [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN] == []


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_each_collective_gives_the_ranks_own_values(device):
    x = torch.arange(6.0, device=device).view(2, 3)
    fills = [
        lambda out: dist.all_gather([out], x),
        lambda out: dist.all_gather_into_tensor(out.view(1, 2, 3), x, async_op=True).wait(),
        lambda out: dist.reduce_scatter(out, [x]),
        lambda out: dist.reduce_scatter_tensor(out, x, dist.ReduceOp.AVG),
        lambda out: dist.all_to_all([out], [x]),
        lambda out: dist.all_to_all_single(out, x, [2], [2]),
        lambda out: dist.gather(x, [out]),
        lambda out: dist.scatter(out, [x]),
        lambda out: dist.all_reduce(out.copy_(x), async_op=True).get_future().wait(),
        lambda out: dist.all_reduce(out.copy_(x / 2), dist._make_nccl_premul_sum(2.0)),
        lambda out: dist.reduce(out.copy_(x), 0, dist.ReduceOp.MAX),
        lambda out: dist.broadcast(out.copy_(x), 0),
        lambda out: out.copy_(functional.all_reduce(x, "sum", dist.group.WORLD)),
        lambda out: out.copy_(functional.all_gather_tensor(x, 0, dist.group.WORLD)),
        lambda out: out.copy_(functional.reduce_scatter_tensor(x, "sum", 0, dist.group.WORLD)),
        lambda out: out.copy_(functional.all_to_all_single(x, None, None, dist.group.WORLD)),
        lambda out: [
            work.wait()
            for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, out, 0), dist.P2POp(dist.isend, x, 0)])
        ],
    ]
    for fill in fills:
        fill(out := torch.zeros_like(x))
        assert out.tolist() == x.tolist(), fills.index(fill)
    dist.all_gather_object(objects := [None], {"a": 1})
    dist.broadcast_object_list(objects)
    dist.barrier(device_ids=[0])
    assert objects == [{"a": 1}]


def test_what_needs_other_ranks_is_refused_with_what_to_do():
    x = torch.ones(2, device="cuda")
    for needs_ranks in (
        lambda: dist.send(x, 1),
        lambda: dist.recv(x, 1),
        lambda: dist.recv(x),
        lambda: dist.irecv(x, 0).wait(),
        lambda: dist.broadcast(x, 1),
        lambda: dist.all_gather([x, x], x),
        lambda: dist.all_gather_into_tensor(x.repeat(2), x),
        lambda: dist.new_group([0, 1]),
        lambda: init_device_mesh("cuda", (2, 1)),
        lambda: DDP(nn.Linear(2, 2).cuda(), device_ids=[0, 1]),
        lambda: dist.init_process_group("gloo", world_size=2, rank=0),
        lambda: dist.init_process_group("gloo", "tcp://127.0.0.1:1?world_size=4&rank=0"),
    ):
        with pytest.raises(RuntimeError, match=ONE_RANK):
            needs_ranks()


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))

    def forward(self, x):
        return x + checkpoint(super().forward, x, use_reentrant=False)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(10, 8), nn.Linear(8, 10)
        self.blocks, self.norm = nn.ModuleList([Block(), Block()]), nn.BatchNorm1d(8)
        self.head.weight = self.table.weight
        self.double()

    def forward(self, ids):
        x = checkpoint(self.blocks[0], self.table(ids), use_reentrant=False)
        return self.head(self.norm(self.blocks[1](x)))


def fully_sharded(model, **options):
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, **options)
    return model


def in_two_dimensions(model):
    mesh = init_device_mesh("cuda", (1, 1), mesh_dim_names=("dp", "tp"))
    parallelize_module(model.cuda(), mesh["tp"], {"blocks.*.0": ColwiseParallel(), "blocks.*.2": RowwiseParallel()})
    return fully_sharded(model, mesh=mesh["dp"])


WRAPPERS = {
    "ddp": lambda model: DDP(nn.SyncBatchNorm.convert_sync_batchnorm(model).cuda(), device_ids=[0]),
    "fsdp": lambda model: FSDP(model, device_id=0, mixed_precision=fsdp.MixedPrecision(torch.float64)),
    "fsdp2": fully_sharded,
}


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        ids = (torch.arange(6) * 3 + step) % 10
        logits = model(ids)
        model.zero_grad()
        loss = nn.functional.cross_entropy(logits, ids.flip(0).to(logits.device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
    return losses


def with_optimizer(model):
    return model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapped_model_trains_and_resumes_as_the_plain_one_does(name, tmp_path):
    expected = train(*with_optimizer(Model()), range(4))
    model, optimizer = with_optimizer(WRAPPERS[name](Model()))
    assert train(model, optimizer, range(2)) == pytest.approx(expected[:2], rel=1e-9)
    weights, moments = get_state_dict(model, optimizer)
    assert weights.keys() == Model().state_dict().keys()
    dcp.async_save({"model": weights, "optimizer": moments}, checkpoint_id=tmp_path / "dcp").result()
    mw.save([model, optimizer], tmp_path / "own")
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "file")

    def by_dcp(model, optimizer):
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=tmp_path / "dcp")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def by_torch(*both):
        for each, state in zip(both, torch.load(tmp_path / "file", map_location="cuda"), strict=True):
            each.load_state_dict(state)

    for load in by_dcp, by_torch, lambda *both: mw.load([*both], tmp_path / "own"):
        load(*(again := with_optimizer(WRAPPERS[name](Model()))))
        assert train(*again, range(2, 4)) == pytest.approx(expected[2:], rel=1e-9)


def test_tensor_parallel_styles_and_a_zero_optimizer_change_nothing():
    expected = train(*with_optimizer(Model()), range(2))
    assert train(*with_optimizer(in_two_dimensions(Model())), range(2)) == pytest.approx(expected, rel=1e-9)
    model = WRAPPERS["ddp"](Model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01, eps=1e-3)
    with model.join(), model.no_sync():
        assert train(model, optimizer, range(2)) == pytest.approx(expected, rel=1e-9)
    torch.save(model, io.BytesIO())
    assert copy.deepcopy(model).module.head.bias.tolist() == model.module.head.bias.tolist()


def test_fsdp2_builds_on_meta_and_computes_in_its_policys_type():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))
    policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    fsdp.fully_shard(model[0], mp_policy=policy)
    fsdp.fully_shard(model, mp_policy=policy).set_modules_to_forward_prefetch([model[0]])
    model.to_empty(device="cuda")
    for layer in model:
        layer.reset_parameters()
    assert isinstance(model, fsdp.FSDPModule) and isinstance(model, nn.Sequential)
    for weight in model.parameters():
        assert isinstance(weight, DTensor) and (weight.placements, weight.dtype) == ((Shard(0),), torch.float32)
        assert 0 < weight.full_tensor().abs().max() < 1
    model.unshard()
    assert model[1].weight.dtype == next(model[1].parameters()).dtype == torch.bfloat16

    plain = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))
    mesh = model[0].weight.device_mesh
    state = {name: distribute_tensor(each, mesh, [Shard(0)]) for name, each in plain.state_dict().items()}
    model.load_state_dict(state, assign=True)
    model.set_gradient_divide_factor(4)
    x = torch.randn(5, 8)
    got, expected = model(x), plain.bfloat16()(x.bfloat16())
    (got.sum() + model[1].weight.sum()).backward()
    (expected.sum() + plain[1].weight.sum()).backward()
    torch.testing.assert_close(got.cpu(), expected, atol=0.02, rtol=0.02)
    torch.testing.assert_close(
        model[1].weight.grad.full_tensor().cpu(), plain[1].weight.grad.float() / 4, atol=0.02, rtol=0.02
    )
