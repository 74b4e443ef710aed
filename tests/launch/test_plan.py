"""`meshwright plan`, and the measurements that plans rest on."""

import os
import re
from pathlib import Path

import meshwright as mw
from jobs import COMPARED_TRAINING, ROOT, launch

# Its weights would take 32 GiB.
HUGE = """
import resource, torch
with torch.device("mesh"):
    blocks = [torch.nn.Sequential(torch.nn.Linear(16384, 16384), torch.nn.ReLU()) for _ in range(32)]
model = torch.nn.Sequential(*blocks)
optimizer = torch.optim.AdamW(model.parameters())
while True:
    optimizer.zero_grad()
    loss = model(torch.randn(4096, 16384, device="mesh")).square().mean()
    loss.backward()
    optimizer.step()
    print("loss", loss.item(), "GiB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20)
"""


def test_a_huge_model_is_planned_for_a_described_cluster(script):
    cluster = ROOT / "configs" / "clusters" / "h100-8x8.yaml"
    outcome = launch("--cluster", cluster, "--details", script(HUGE), verb="plan").succeeded()
    assert "loss 1.0 GiB 0" in outcome.out
    assert "placeholder" in outcome.err
    for label in ("layout", "rows", "time", "memory", "moved", "runners-up", "planning"):
        assert f"\n  {label} " in outcome.out
    assert "\n31.0\n" in outcome.out
    plan = outcome.report["plans"][-1]
    assert plan["runs"] == 0
    assert 0 < plan["predicted_peak_bytes"] < 80e9


def test_what_each_pass_leaves_is_written_in_the_order_that_the_docs_give(script, tmp_path):
    options = "--cluster", "h100-8x8", "--nodes", 1, "--dump-passes", tmp_path / "out"
    launch(*options, script(COMPARED_TRAINING), verb="plan").succeeded()
    files = [path for folder in ("segment-0", "plan-0") for path in sorted((tmp_path / "out" / folder).iterdir())]
    written = [path.stem.split("-")[1] for path in files]
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "internals" / "passes.md").read_text(), re.M)
    assert listed == re.findall(r'\{"(\w+)",', (ROOT / "planner" / "choosing" / "passes.cpp").read_text())
    for_want_of_memory = {"chunk_stretches", "postpone_conversions", "offload", "grow_in_place", "form_loops"}
    left_out = for_want_of_memory | {"share_exchanges", "batch_tables"}
    assert written == ["recorded", *(name for name in listed if name not in left_out)]
    assert "aten::tanh(" in files[0].read_text()
    assert "\nblock 0 " in files[-1].read_text()


SAVES = """
import sys, torch
model = torch.nn.Linear(8, 8).to("mesh")
model(torch.ones(4, 8, device="mesh")).sum().backward()
torch.optim.SGD(model.parameters(), 0.1).step()
state = {name: value.cpu() for name, value in model.state_dict().items()}
torch.save(state, sys.argv[1])
"""


def test_planning_computes_nothing_and_stops_before_weights_are_saved(script, tmp_path):
    outcome = launch("--nodes", 2, script(SAVES), tmp_path / "model.pt", verb="plan").succeeded()
    assert "more devices will not help" in outcome.out
    assert "it reads a weight" in outcome.err
    assert not (tmp_path / "model.pt").exists()
    assert [rank["flops"] for rank in outcome.report["ranks"]] == [0, 0]


TRAINING = """
import torch
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    loss = model(torch.ones(4, 8).cuda()).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
"""

MEDDLING = f"""
import glob, mmap, os, shutil, numpy, safetensors.torch, meshwright as mw
{TRAINING}
with open("download.part", "w") as file:
    file.write("data")
os.makedirs("cache/blobs")
os.replace("download.part", "cache/blobs/1")
os.symlink("blobs/1", "cache/link")
log, history = open("new.log", "w", 1), open("old.log", "a", 1)
shutil.rmtree("out")
os.makedirs("out")
assert os.listdir("out") == []
loader = torch.utils.data.DataLoader(torch.ones(4, 8), num_workers=1)

loss = model(torch.ones(4, 8).cuda()).sum().item()
assert len(list(loader)) == 4
print(loss, file=log), print(loss, file=history)
assert open("old.log").read() == "real1.0\\n"
torch.save(model.state_dict(), "a.pt")
assert torch.load("a.pt").keys() == {{"weight", "bias"}}
numpy.save("b.npy", numpy.full(3, loss))
safetensors.torch.save_file({{"loss": torch.tensor(loss)}}, "c.safetensors")
mw.save({{"loss": torch.tensor(loss)}}, "ckpt")
assert mw.load({{}}, "ckpt") == {{"loss": 1}}
os.makedirs("runs/new")
torch.save(loss, "runs/new/state.pt")
os.rename("runs/new", "runs/9")
os.rename("runs/1", "runs/1.old")
assert open("runs/1.old/state.pt").read() == "real" and not os.path.exists("runs/1")
while len(kept := sorted(glob.glob("runs/*"))) > 1:
    shutil.rmtree(kept[0])
assert torch.load(kept[0] + "/state.pt") == 1
with open("d.bin", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
    memory[0] = 0
os.link("e.bin", "twin"), open("twin", "w").close()
open("pointer", "w").close()
os.truncate("f.bin", 0), os.chmod("g.bin", 0), os.utime("g.bin", (0, 0))
assert os.system("echo 1 > h.bin && cp h.bin copy && mv copy i.bin && rm h.bin && test ! -e h.bin") == 0
while True:
    step()
"""


def snapshot_of(folder):
    def facts(path):
        return (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns) if path.is_file() else None

    return {str(path.relative_to(folder)): facts(path) for path in folder.rglob("*")}


def test_planning_changes_no_file_by_any_route_and_keeps_only_downloads(script, tmp_path):
    work = tmp_path / "work"
    names = "old.log a.pt b.npy c.safetensors out/deep/x runs/1/state.pt runs/2/state.pt"
    for name in names.split() + [f"{letter}.bin" for letter in "defghij"]:
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text("real")
    (work / "pointer").symlink_to("j.bin")
    mw.save({"loss": 5}, work / "ckpt")
    before = snapshot_of(work)
    outcome = launch("--cluster", "h100-1x8", script(MEDDLING), verb="plan", cwd=work).succeeded()
    assert "The plan has" in outcome.out and "has not repeated" not in outcome.err
    after = snapshot_of(work)
    assert {name: after.get(name) for name in before} == before
    assert after.keys() - before.keys() == {"cache", "cache/blobs", "cache/blobs/1", "cache/link"}
    assert (work / "cache" / "link").read_text() == "data"


GENERATING = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
model = LlamaForCausalLM(LlamaConfig(**sizes, pad_token_id=0)).cuda()
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler()
while True:
    prompt = torch.randint(3, 64, (4, 8)).cuda()
    text = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=30, do_sample=True)
    print(tuple(text.shape))
    loss = model(text, labels=text).loss
    assert loss.isfinite()
    scaler.scale(loss).backward()
    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
"""


def test_generation_and_loss_scaling_take_their_real_course_under_plan(script):
    outcome = launch("--cluster", "h100-1x8", script(GENERATING), verb="plan").succeeded()
    assert outcome.out.startswith("(4, 38)\n") and "The plan has" in outcome.out
    assert "has not repeated" not in outcome.err


def test_planning_ends_a_script_that_waits_for_ever_on_a_placeholder(script):
    text = TRAINING + "step()\nwhile model(torch.ones(4, 8).cuda()).sum().item() > 0: pass"
    outcome = launch("--cluster", "h100-1x8", script(text), verb="plan").succeeded()
    assert "goes on and on" in outcome.err and "The plan has" in outcome.out


def test_pins_are_checked_against_the_described_cluster(script):
    outcome = launch("--cluster", "h100-8x8", "--set", "parallel.tensor=3", script(SAVES), verb="plan")
    assert outcome.code == 2
    assert "parallel.tensor (3) does not divide the cluster's 64 ranks" in outcome.err


def test_a_cluster_is_measured_once_and_again_if_the_cache_is_damaged(script, tmp_path):
    def seconds():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        outcome = launch("--nodes", 2, script(COMPARED_TRAINING), env=environment, measures=True).succeeded()
        assert all(rank["peak_bytes"] < 2**20 for rank in outcome.report["ranks"])
        return outcome.report["calibration_seconds"]

    assert seconds() > 0
    assert seconds() == 0
    (cached,) = Path(tmp_path, "meshwright").glob("cluster-*")
    cached.write_text("nodes: [")
    assert seconds() > 0


def test_a_step_whose_lengths_keep_changing_is_shown_whole(script):
    text = """
import itertools, torch
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for rows in itertools.count(20):
    optimizer.zero_grad()
    loss = model(torch.randn(rows, 64).cuda()).square().mean()
    loss.item()
    loss.backward()
    optimizer.step()
"""
    outcome = launch("--cluster", "h100-1x8", script(text), verb="plan").succeeded()
    assert "it keeps changing" in outcome.err
    assert " in 2 segments" in outcome.out
    assert " a step: " in outcome.out


POSITIONS = """
import torch
positions = torch.arange(4096, device="cuda").expand(1024, -1)
documents = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
print("unpacked", (documents[:, -1] == 0).all().item(), flush=True)
"""


def test_a_question_about_millions_of_positions_gets_its_true_answer(script):
    assert "unpacked True" in launch("--cluster", "h100-1x8", script(POSITIONS), verb="plan").out
