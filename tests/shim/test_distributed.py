"""Scripts and libraries that start a process group."""

from pathlib import Path

from jobs import ROOT, launch

ON_DEVICE = Path(__file__).with_name("distributed_on_device.py")


def test_collectives_wrappers_and_checkpoints_work_in_a_world_of_one():
    tests = "-m", "pytest", "-q", "-s", "--tb=short", "-p", "no:cacheprovider", ON_DEVICE
    outcome = launch("--nodes", 2, "--torchrun", "--set", "parallel.data=2", *tests, cwd=ROOT).succeeded()
    assert outcome.err.count("the script's batch is now the global batch") == 1
    assert outcome.report["host_ops"] == {}


SPAWNING = """
import sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard

def work(rank, ranks):
    dist.init_process_group("nccl", rank=rank, world_size=ranks)
    model = fully_shard(torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(4))))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.ones(8, 256)).sum().backward()
        optimizer.step()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (int(sys.argv[1]),), int(sys.argv[1]))
"""


def test_a_spawned_rank_has_its_weights_divided_by_the_planner_and_several_are_refused(script):
    report = launch("--nodes", 2, "--set", "parallel.tensor=2", script(SPAWNING), 1).succeeded().report
    assert [rank["weight_bytes"] for rank in report["ranks"]] == [4 * 256 * 256 * 4 // 2] * 2
    refused = launch(script(SPAWNING), 2)
    assert refused.code != 0
    assert "world size of 2, but under Meshwright the script is the only rank" in refused.err


LIBRARIES = """
import copy, accelerate, lightning, torch, torch.distributed as dist
torch.manual_seed(0)
base = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
rows = torch.randn(24, 6)

def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).cpu()

def batches():  # They are equal whatever order a sampler draws.
    return torch.utils.data.DataLoader(rows, len(rows))

expected = copy.deepcopy(base)
optimizer = torch.optim.SGD(expected.parameters(), 0.1)
for _ in range(3):
    optimizer.zero_grad()
    expected(rows).square().mean().backward()
    optimizer.step()

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = copy.deepcopy(base)
    def training_step(self, batch):
        assert batch.device.type == "mesh" and dist.is_initialized()
        loss = self.model(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

accelerator = accelerate.Accelerator()
model = copy.deepcopy(base)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), batches())
assert accelerator.distributed_type == "MULTI_GPU" and next(model.parameters()).device.type == "mesh"
for batch in [*loader] * 3:
    optimizer.zero_grad()
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
assert accelerator.gather_for_metrics(batch).shape == rows.shape
accelerator.save_state("state")
accelerator.load_state("state")
torch.testing.assert_close(weights_of(model), weights_of(expected))
accelerator.end_training()

lightning.Trainer(strategy="ddp", max_epochs=3, logger=False, enable_progress_bar=False).fit(task := Task(), batches())
torch.testing.assert_close(weights_of(task), weights_of(expected))
"""


def test_accelerate_and_lightning_train_as_the_cpu_does(script, tmp_path):
    launch("--nodes", 2, "--torchrun", "--set", "parallel.data=2", script(LIBRARIES), cwd=tmp_path).succeeded()


COUNTING = """
import torch
count = torch.accelerator.device_count()
assert type(torch.cuda.device_count()) is int
print(count, 64 // count, count >= 2, count > 1, count < 2, count >= 3)
"""


def test_a_check_for_enough_devices_under_torchrun_is_made_against_the_clusters(script):
    def answers(*options):
        return set(launch(*options, script(COUNTING)).succeeded().out.splitlines())

    assert answers("--nodes", 2, "--torchrun") == {"1 64 True True False False"}
    assert answers("--nodes", 2) == answers("--torchrun") == {"1 64 False False True False"}
