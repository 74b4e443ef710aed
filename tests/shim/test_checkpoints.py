import collections
import json
import os
import re
import signal
import subprocess
import sys

import meshwright as mw
import numpy as np
import pytest
import safetensors.torch
import torch
from jobs import ROOT, launch
from meshwright.checkpoint import _export, _fitting, _reading, _writing
from torch import optim
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR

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
    entries = json.loads((resumed / "manifest.json").read_text())["tensors"]
    assert entries["model.3.weight"] == entries["model.0.weight"]
    assert any("parts" in entry for entry in entries.values())


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(_writing, "SHARD_BYTES", 1000)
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
    file.write_text(json.dumps(manifest | {"version": 3}))
    assert_refused(blank(), saved, "has version 3, and this Meshwright reads 1 and 2")
    with pytest.raises(mw.CheckpointError, match="will not replace it"):
        mw.save({}, saved)
    manifest["shards"][0]["file"] = "../elsewhere"
    file.write_text(json.dumps(manifest))
    assert_refused(blank(), saved, "is no shard's name")


INTERRUPTED = """
import os, resource, signal, sys, torch, meshwright as mw
from meshwright.checkpoint import _writing
write = _writing._write_shard
if sys.argv[2] == "killed":
    def die(path, *rest):
        write(path, *rest)
        path.with_name(".tmp012345").touch()  # As safetensors leaves behind.
        os.kill(os.getpid(), signal.SIGKILL)
    _writing._write_shard = die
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


def test_files_follow_the_umask(tmp_path):
    earlier = os.umask(0o027)
    try:
        mw.save({"one": torch.ones(1)}, tmp_path)
    finally:
        os.umask(earlier)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o640, 0o640]


def test_a_signal_handler_that_saves_runs_after_the_save_that_it_interrupts(tmp_path, monkeypatch):
    def interrupted(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return _writing._on_host(*args)

    def on_warning(*_):
        mw.save({"from": "handler"}, tmp_path)

    monkeypatch.setattr(_writing, "_on_host", interrupted)
    earlier = signal.signal(signal.SIGUSR1, on_warning)
    try:
        mw.save({"from": "loop", "one": torch.ones(1)}, tmp_path)
    finally:
        assert signal.signal(signal.SIGUSR1, earlier) is on_warning
    assert mw.load({}, tmp_path) == {"from": "handler"}


def stepped(kind, *shape, **settings):
    weight = torch.nn.Parameter(torch.ones(shape))
    optimizer = kind([weight], **settings)
    weight.sum().backward()
    optimizer.step()
    return optimizer


def fresh(kind, *shape):
    return kind([torch.nn.Parameter(torch.ones(shape))])


class Picky:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]
        if self.value == "bad":
            raise ValueError("not that")


@pytest.mark.parametrize(
    ("written", "target", "text"),
    [
        (stepped(optim.Adam, 3), fresh(optim.Adam, 4), "part.state.0.exp_avg"),
        (stepped(optim.Adafactor, 3, 2), fresh(optim.Adafactor, 3, 4), "part.state.0.col_var has the shape"),
        (stepped(optim.SGD, 3, momentum=0.9), fresh(optim.AdamW, 3), "has no betas or eps there"),
        (stepped(optim.Adamax, 3), fresh(optim.RAdam, 3), "exp_avg_sq is not there"),
        ({"lr": 1}, fresh(optim.SGD, 3), "is an optimizer, but something else"),
        (StepLR(fresh(optim.SGD, 1), 2), CosineAnnealingLR(fresh(optim.SGD, 1), 2), "is not there"),
        (torch.ones(2), torch.ones(2, dtype=torch.long), "has the type torch.int64, but torch.float32 there"),
        (Picky(torch.ones(2)), Picky(torch.ones(3)), "part.value has the shape"),
        (Picky("bad"), Picky("fine"), "refuses what is there: ValueError('not that')"),
    ],
)
def test_any_part_that_does_not_fit_is_refused_before_another_changes(tmp_path, written, target, text):
    mw.save({"first": Picky(1), "adam": stepped(optim.Adam, 2), "step": 7, "part": written}, tmp_path)
    state = {"first": Picky(0), "adam": fresh(optim.Adam, 2), "step": 0, "part": target}
    with pytest.raises(mw.CheckpointError, match=re.escape(text)):
        mw.load(state, tmp_path)
    assert (state["first"].value, state["adam"].state, state["step"]) == (0, {}, 0)
    assert not isinstance(target, Picky) or target.value is not written.value


@pytest.mark.parametrize(
    "kind", [kind for kind in _fitting._STATE_OF if kind is not optim.SparseAdam] + [optim.Adafactor]
)
def test_each_of_pytorchs_optimizers_takes_its_own_state(tmp_path, kind):
    trained, new = stepped(kind, 3, 2), fresh(kind, 3, 2)
    mw.save(trained, tmp_path)
    torch.testing.assert_close(mw.load(new, tmp_path).state_dict()["state"], trained.state_dict()["state"])


def test_a_load_reads_each_shards_list_of_tensors_only_once(tmp_path, monkeypatch):
    model = torch.nn.Sequential(*(torch.nn.BatchNorm1d(2) for _ in range(100)))
    mw.save(model, tmp_path)
    opened = []
    monkeypatch.setattr(_reading, "safe_open", lambda *args: opened.append(args) or safetensors.safe_open(*args))
    model[99].weight.data.zero_()
    assert mw.load(model, tmp_path)[99].weight.tolist() == [1, 1]
    assert len(opened) == 1


@pytest.mark.parametrize("region", [[[[0, 100]]], [[[100, 201]]], [[[200, 100]]], [[[100, 200]], [[0, 1]]], [[100]]])
def test_parts_that_do_not_make_up_their_tensor_are_refused(saved, region):
    manifest = json.loads((saved / "manifest.json").read_text())
    entry = manifest["tensors"]["weights.0"]
    entry["parts"] = [{"file": entry["file"], "region": each} for each in ([[[0, 100]]], region)]
    (saved / "manifest.json").write_text(json.dumps(manifest))
    assert_refused(blank(), saved, "manifest.json is damaged")


def test_a_save_works_in_an_exit_handler_and_the_exit_waits_for_one_in_the_background(tmp_path):
    text = """
import atexit, sys, torch, meshwright as mw
atexit.register(mw.save, {"late": torch.ones(2)}, sys.argv[1] + "/late", wait=False)
mw.save({"early": torch.ones(1 << 22)}, sys.argv[1] + "/early", wait=False)
"""
    subprocess.run([sys.executable, "-c", text, tmp_path], check=True)
    assert [mw.load({}, tmp_path / name)[name].sum() for name in ("late", "early")] == [2, 1 << 22]


def test_an_export_is_written_in_chunks_and_replaces_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_export, "CHUNK_BYTES", 100)
    monkeypatch.setattr(_export, "SHARD_BYTES", 1000)
    weights = {"wide": torch.randn(2, 3, 70), "count": torch.tensor(3), "tall": torch.randn(90, 2), "no": torch.ones(0)}
    mw.save({"run": {"ema": weights | {"tied": weights["wide"]}}}, tmp_path / "saved")
    words = [str(tmp_path / "saved"), str(tmp_path / "out"), "--entry", "run.ema", "--dtype", "float16"]
    assert _export.main(words[:2]) == 1
    assert "no model under 'model'. Those that --entry can name are: run.ema" in capsys.readouterr().err
    assert _export.main(words) == 0
    assert "no config.json" in capsys.readouterr().out
    places = json.loads((tmp_path / "out" / _export.INDEX).read_text())["weight_map"]
    written = {name: safetensors.torch.load_file(tmp_path / "out" / file)[name] for name, file in places.items()}
    expected = {name: value.half() if value.is_floating_point() else value for name, value in weights.items()}
    torch.testing.assert_close(written, expected, rtol=0, atol=0)
    assert len(set(places.values())) == 2
    assert _export.main(words) == 1
    assert "has weights already" in capsys.readouterr().err
