import collections
import json
import re
import subprocess
import sys

import meshwright as mw
import numpy as np
import pytest
import torch
from jobs import ROOT, launch
from meshwright import _shards

RESUMING = """
import sys, torch, meshwright as mw
folder, first, last = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
torch.manual_seed(first)
layers = torch.nn.Embedding(50, 32), torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 50)
model = torch.nn.Sequential(*layers)
model[3].weight = model[0].weight
optimizer = torch.optim.AdamW(model.double().to(device).parameters(), 0.01, eps=1e-3)
schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
state = {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}
if first:
    mw.load(state, folder)
for step in range(state["step"], last):
    tokens = torch.randint(50, (12,), generator=torch.Generator().manual_seed(step)).to(device)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(tokens), tokens.roll(1)).backward()
    optimizer.step()
    schedule.step()
mw.save(state | {"step": last}, folder)
"""


def read_as_documented(folder):
    """By the lines in the manual, in a process that has no Meshwright."""
    (lines,) = re.findall(r"```python\n(import json\n.*?)```", (ROOT / "docs" / "checkpoints.md").read_text(), re.S)
    scope = {}
    exec(lines.replace('"run/latest"', repr(str(folder))), scope)
    return scope["tensors"]


def test_training_resumes_under_another_layout_and_plain_pytorch_reads_it(script, tmp_path):
    path, resumed, straight = script(RESUMING), tmp_path / "resumed", tmp_path / "straight"
    launch("--nodes", 2, "--set", "parallel.data=2", "--set", "parallel.zero=3", path, resumed, 0, 3).succeeded()
    launch("--nodes", 3, "--set", "parallel.tensor=3", path, resumed, 3, 6).succeeded()
    subprocess.run([sys.executable, path, straight, "0", "6"], check=True)
    tensors = read_as_documented(resumed)
    torch.testing.assert_close(tensors, read_as_documented(straight), rtol=0, atol=1e-12)
    assert tensors["model.3.weight"] is tensors["model.0.weight"]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(_shards, "SHARD_BYTES", 1000)
    mw.save({"weights": [torch.full((200,), float(index)) for index in range(6)], "step": 7}, tmp_path)
    return tmp_path


def blank():
    return {"weights": [torch.full((200,), -1.0) for _ in range(6)], "step": 0}


def assert_refused(state, folder, text):
    with pytest.raises(mw.CheckpointError, match=re.escape(text)):
        mw.load(state, folder)
    assert state["step"] == 0
    assert all((weight == -1).all() for weight in state["weights"])


def test_every_kind_of_value_comes_back(tmp_path):
    grid = torch.arange(12).view(3, 4)
    tensors = {
        "a.b": grid.t(),
        "a": {"b": grid[1]},
        "z": torch.randn(2, dtype=torch.cfloat).conj(),
        3: torch.ones(0, 2),
    }
    tensors |= {"half": torch.ones((), dtype=torch.bfloat16), "mask": grid > 3}
    plain = [None, True, 2**70, float("inf"), "é", b"\0", (1, [2]), {4}, collections.Counter([1, 1]), torch.half]
    mw.save({"tensors": tensors, "plain": plain, "numpy": np.arange(3, dtype=np.uint32)}, tmp_path)
    state = mw.load({}, tmp_path)
    torch.testing.assert_close(state["tensors"], tensors, rtol=0, atol=0)
    assert (state["plain"], state["numpy"].tolist()) == (plain, [0, 1, 2])
    assert mw.load({"plain": []}, tmp_path) == {"plain": plain}


def test_the_state_dict_of_a_new_optimizer_gains_its_entries(tmp_path):
    weight = torch.nn.Parameter(torch.ones(3))
    trained, new = torch.optim.Adam([weight]), torch.optim.Adam([weight])
    weight.sum().backward()
    trained.step()
    mw.save({"optimizer": trained.state_dict()}, tmp_path)
    new.load_state_dict(mw.load({"optimizer": new.state_dict()}, tmp_path)["optimizer"])
    torch.testing.assert_close(new.state[weight], trained.state[weight])


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "bytes instead of"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1] + b"\x01"), "has been altered"),
        (lambda file: file.unlink(), "is missing"),
    ],
)
def test_a_damaged_shard_is_named_and_nothing_is_loaded(saved, damage, text):
    shards = sorted(saved.glob("*.safetensors"))
    assert len(shards) == 6
    damage(shards[-1])
    assert_refused(blank(), saved, str(shards[-1]))
    assert_refused(blank(), saved, text)


def test_a_state_that_does_not_fit_is_named_and_nothing_is_loaded(saved):
    assert_refused(blank() | {"more": 1}, saved, "more is not there")
    longer = blank()
    longer["weights"][-1] = torch.full((201,), -1.0)
    assert_refused(longer, saved, "weights.5 has the shape [201], but [200] there")


def test_a_manifest_of_another_version_or_with_a_path_is_refused(saved):
    file = saved / "manifest.json"
    manifest = json.loads(file.read_text())
    file.write_text(json.dumps(manifest | {"version": 2}))
    assert_refused(blank(), saved, "has version 2, and this Meshwright reads 1")
    with pytest.raises(mw.CheckpointError, match="will not replace it"):
        mw.save({}, saved)
    manifest["shards"][0]["file"] = "../elsewhere"
    file.write_text(json.dumps(manifest))
    assert_refused(blank(), saved, "is no shard's name")


INTERRUPTED = """
import os, resource, signal, sys, torch, meshwright as mw
from meshwright import _shards
write = _shards._write_shard
if sys.argv[2] == "killed":
    _shards._write_shard = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGKILL))
else:
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
mw.save({"weights": torch.zeros(9999)}, sys.argv[1])
"""


@pytest.mark.parametrize(("fate", "code"), [("killed", -9), ("out of room", 1)])
def test_a_save_that_fails_leaves_the_last_checkpoint_whole(saved, fate, code):
    assert subprocess.run([sys.executable, "-c", INTERRUPTED, saved, fate], capture_output=True).returncode == code
    with pytest.raises(TypeError, match=r"cannot store hook\.0, which is a function"):
        mw.save({"hook": [blank]}, saved)
    state = mw.load(blank(), saved)
    assert (state["step"], state["weights"][5][0]) == (7, 5)
    (saved / "notes.txt").write_text("mine")
    mw.save({"one": torch.ones(1)}, saved)
    assert sorted(file.suffix for file in saved.iterdir()) == [".json", ".safetensors", ".txt"]
