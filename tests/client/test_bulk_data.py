"""Weights, checkpoints and batches go round the script's process, or through it once where they must."""

import json
import os
import subprocess
from pathlib import Path

import meshwright as mw
import pytest
import safetensors.torch
import torch
from jobs import COMMANDS, ROOT, descendants, launch
from watching import watched

HERE = Path(__file__).parent
PYTEST = "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"
ON_NODES = "--set", "data.on_nodes=true"


def hiding(folder, *options):
    """A prefix for a daemon that sees an empty file system there."""
    mount = " ".join(["mount -t tmpfs", *options, 'none "$0" && exec "$@"'])
    return "unshare", "--mount", "sh", "-c", mount, folder


@pytest.mark.quick
def test_workers_read_and_write_the_files_that_they_see():
    launch("--nodes", 3, "--set", "parallel.tensor=3", *PYTEST, HERE / "stored_on_device.py", cwd=ROOT).succeeded()


def test_the_files_pass_through_the_script_for_a_node_that_may_not_use_them(daemon, tmp_path):
    nodes = f"{daemon().address},{daemon('--data-root', tmp_path).address}"
    tests = *PYTEST, "--basetemp", tmp_path / "tests", HERE / "stored_on_device.py"
    options = "--devices-per-node", 2, "--set", "parallel.data=4", "--set", "parallel.zero=3"
    launch("--nodes", nodes, *options, *tests, cwd=ROOT).succeeded()


def test_loaders_on_the_nodes_behave_as_in_plain_pytorch():
    launch("--nodes", 2, *ON_NODES, *PYTEST, HERE / "loaders_on_device.py", cwd=ROOT).succeeded()


RESUMING = """
import sys, torch, meshwright as mw
from transformers import LlamaForCausalLM
model = LlamaForCausalLM.from_pretrained(sys.argv[1], device_map="cuda")
state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}
def step():
    tokens = torch.arange(32).view(4, 8).cuda()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    state["optimizer"].step()
    model.zero_grad()
    return loss.item()
step()
if sys.argv[2:]:
    mw.save(state, sys.argv[2])
    losses = step(), step()
    mw.load(state, sys.argv[2])
    assert (step(), step()) == losses
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 8000, "hidden_size": 512, "intermediate_size": 1500, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes))
    folder = tmp_path_factory.mktemp("shared") / "llama"
    model.save_pretrained(folder)
    return folder, sum(weight.nbytes for weight in model.parameters())


def test_a_model_is_loaded_saved_resumed_and_exported_without_crossing_the_link(network, daemon, script, llama):
    from transformers import AutoModelForCausalLM

    (folder, size), wires = llama, network(2)
    started = [daemon("--data-root", folder.parent, listen=f"{h.address}:0", prefix=h.prefix) for h in wires.hosts]
    options = "--nodes", ",".join(each.address for each in started), "--set", "parallel.tensor=2"
    saved, exported = folder.with_name("saved"), folder.with_name("exported")
    report = launch(*options, script(RESUMING), folder, saved, prefix=wires.outside.prefix).succeeded().report
    assert 0 < report["script"]["sent_bytes"] + report["script"]["received_bytes"] < wires.launcher_bytes() < size / 10

    subprocess.run([COMMANDS / "meshwright", "export", saved, exported, "--dtype", "bfloat16"], check=True)
    model, problems = AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(problems.values())
    expected = {name: weight.bfloat16() for name, weight in mw.load({"model": {}}, saved)["model"].items()}
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_without_a_shared_folder_each_byte_crosses_the_link_once(network, daemon, script, llama):
    (folder, size), wires = llama, network(3)
    prefixes = [(*host.prefix, *hiding(folder.parent)) for host in wires.hosts]
    started = [
        daemon("--data-root", folder.parent, listen=f"{host.address}:0", prefix=prefix)
        for host, prefix in zip(wires.hosts, prefixes, strict=True)
    ]
    options = "--nodes", ",".join(each.address for each in started), "--set=parallel.data=3", "--set=parallel.zero=0"
    launch(*options, script(RESUMING), folder, prefix=wires.outside.prefix).succeeded()
    assert size < wires.launcher_bytes() < 1.1 * size


LOADING = """
import sys, torch, meshwright as mw, safetensors.torch
weight = safetensors.torch.load_file(sys.argv[1], "cuda")["weight"]
print(weight.unique().tolist())
try:
    mw.save({"weight": mw.pin(weight + 1, mw.Split(0))}, sys.argv[2])
except OSError as error:
    print(error)
"""


def test_a_node_with_another_file_of_the_same_name_size_and_time_gets_the_scripts(daemon, script, tmp_path):
    for name, value in ("ours", 1.0), ("theirs", 2.0):
        (tmp_path / name).mkdir()
        safetensors.torch.save_file({"weight": torch.full((500, 500), value)}, tmp_path / name / "file")
        os.utime(tmp_path / name / "file", ns=(10**18, 10**18))
    bind = "unshare", "--mount", "sh", "-c", 'mount --bind "$0/theirs" "$0/ours" && exec "$@"', tmp_path
    nodes = ",".join(daemon("--data-root", tmp_path, prefix=prefix).address for prefix in ((), bind))
    outcome = launch("--nodes", nodes, script(LOADING), tmp_path / "ours" / "file", tmp_path / "ours" / "saved")
    assert outcome.succeeded().out == "[1.0]\n"
    assert 500_000 <= outcome.report["script"]["sent_bytes"] < 600_000
    assert [file.name for file in (tmp_path / "theirs").iterdir()] == ["file"]


def test_a_path_that_leaves_the_data_root_is_not_used_by_the_workers(daemon, script, tmp_path):
    root, outside = tmp_path / "data", tmp_path / "data-other"
    for folder in root, outside:
        folder.mkdir()
    (root / "link").symlink_to(outside)
    safetensors.torch.save_file({"weight": torch.ones(500, 500)}, outside / "file")
    node = daemon("--data-root", root).address
    for way in root / "link", root / ".." / outside.name:
        traffic = launch("--nodes", node, script(LOADING), way / "file", way / "saved").succeeded().report["script"]
        assert min(traffic.values()) > 1_000_000


def test_a_full_disk_on_one_node_fails_the_save_names_it_and_keeps_the_last(daemon, script, tmp_path):
    (tmp_path / "state").mkdir()
    safetensors.torch.save_file({"weight": torch.ones(1000, 1000)}, tmp_path / "file")
    mw.save({"step": 7}, tmp_path / "saved")
    full = daemon("--state-dir", tmp_path / "state", prefix=hiding(tmp_path / "state", "-o size=1m"))
    nodes = f"{daemon('--data-root', tmp_path).address},{full.address}"
    outcome = launch("--nodes", nodes, script(LOADING), tmp_path / "file", tmp_path / "saved").succeeded()
    assert f"rank 1 on {full.address} cannot write its shard: No space left on device" in outcome.out
    assert f"rank 1 on {full.address} cannot keep the weights that it has loaded" in outcome.err
    assert mw.load({}, tmp_path / "saved") == {"step": 7}
    assert [file.name for file in (tmp_path / "saved").iterdir()] == ["manifest.json"]

    unheard = script(LOADING.replace("sys.argv[2])", "sys.argv[2], wait=False)"))
    outcome = launch("--nodes", nodes, unheard, tmp_path / "file", tmp_path / "saved")
    assert outcome.code == 1
    assert "the save in the background has failed" in outcome.err


FEEDING = """
import torch
class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 320
    def __getitem__(self, index):
        return torch.randn(3, 128, 128), index % 5
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 128 * 128, 5)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
losses = []
for images, labels in torch.utils.data.DataLoader(Images(), 16, shuffle=True, num_workers=2):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(images.cuda()), labels.cuda())
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(losses)
"""


def test_batches_from_the_nodes_give_the_same_losses_without_crossing_the_link(network, daemon, script):
    wires = network(2)
    started = [daemon("--allow-loaders", listen=f"{host.address}:0", prefix=host.prefix) for host in wires.hosts]
    options = "--nodes", ",".join(each.address for each in started), "--set=parallel.data=2", "--set=parallel.zero=0"
    on_nodes = launch(*options, *ON_NODES, script(FEEDING), prefix=wires.outside.prefix).succeeded()
    assert wires.launcher_bytes() < 0.05 * 320 * 3 * 128 * 128 * 4
    plain = launch(*options, script(FEEDING), prefix=wires.outside.prefix).succeeded()
    assert json.loads(on_nodes.out) == json.loads(plain.out)


def test_a_standing_daemon_runs_no_loader_unless_it_is_allowed_to(daemon, script):
    node = daemon().address
    outcome = launch("--nodes", node, *ON_NODES, script(FEEDING))
    assert outcome.code == 1
    assert (
        f"on node {node} has failed, as its daemon runs no job's Python. Start it with --allow-loaders" in outcome.err
    )


def test_batches_leave_the_nodes_disks_once_a_snapshot_stands_in_for_them(script, tmp_path):
    counting = "import pathlib, sys, time; time.sleep(0.5); print(len(list(pathlib.Path(sys.argv[1]).rglob('batch*'))))"
    options = f"--set=cluster.state_dir={tmp_path}", "--set=recovery.journal_limit=8MiB"
    outcome = launch("--nodes", 2, *ON_NODES, *options, script(FEEDING + counting), tmp_path).succeeded()
    assert int(outcome.out.splitlines()[-1]) <= 2 * 6


ROUTES = """
import sys, torch
model = torch.nn.Linear(600, 600, bias=False)
model.load_state_dict(torch.load(sys.argv[1], mmap=True), assign=True)
weights = [model.to("cuda", torch.float64).weight, torch.load(sys.argv[1], mmap=True, map_location="cuda")["weight"]]
print([weight.sum().item() for weight in weights], weights[1].shape, model.weight.cpu().shape)
"""


def test_torch_loads_mapped_tensors_go_round_the_script_by_map_location_and_by_to(script, tmp_path):
    torch.save({"weight": torch.ones(600, 600)}, tmp_path / "file")
    outcome = launch("--nodes", 2, script(ROUTES), tmp_path / "file").succeeded()
    assert outcome.out.startswith("[360000.0, 360000.0]")
    assert outcome.report["script"]["sent_bytes"] < 100_000
    reading = ROUTES.replace("print([weight.sum().item() for weight in weights], ", "print(")
    assert "[600, 600]" in launch(script(reading), tmp_path / "file", verb="plan").succeeded().out


OVERWRITING = """
import pathlib, sys, torch, safetensors.torch
file = pathlib.Path(sys.argv[1])
weight = safetensors.torch.load_file(file, "cuda")["weight"]
with file.open("r+b") as opened:
    opened.write(bytes(file.stat().st_size))
print("overwritten", flush=True)
sys.stdin.read()
print((weight.flatten() == torch.arange(weight.numel(), device="cuda")).all().item())
"""


@pytest.mark.parametrize(("loses_node", "spares"), [(False, 0), (True, 0), (True, 1)])
def test_a_failure_right_after_a_loaded_file_is_overwritten_is_survived(daemon, script, tmp_path, loses_node, spares):
    safetensors.torch.save_file({"weight": torch.arange(250_000).view(500, 500)}, tmp_path / "file")
    daemons = [daemon("--data-root", tmp_path) for _ in range(2 + spares)]
    options = "--nodes", ",".join(each.address for each in daemons), f"--set=recovery.spare_nodes={spares}"
    with watched(*options, script(OVERWRITING), tmp_path / "file") as job:
        job.await_text(job.out, "overwritten")
        (daemons[1] if loses_node else descendants(daemons[1], "meshwright-worker")[0]).kill()
        job.await_text(job.err, "recovered in")
        outcome = job.finish().succeeded()
    assert outcome.out == "overwritten\nTrue\n"
    assert outcome.report["script"]["sent_bytes"] < 100_000


REWRITING_SHARDS = """
import pathlib, sys, torch, meshwright as mw
folder, values = pathlib.Path(sys.argv[1]), torch.arange(250_000).view(500, 500)
mw.save({"weight": values.cuda() * 1}, folder)
state = {"weight": torch.zeros_like(values, device="cuda")}
shards = list(folder.rglob("*.safetensors"))
open_before = [shard.open("r+b") for shard in shards if sys.argv[2] == "before"]
mw.load(state, folder)
for opened in open_before or [shard.open("r+b") for shard in shards]:
    opened.write(bytes(pathlib.Path(opened.name).stat().st_size))
    opened.close()
print("overwritten", len(shards) > 0, flush=True)
sys.stdin.read()
print(state["weight"].cpu().equal(values))
"""


@pytest.mark.parametrize("opened", ["before", "after"])
def test_a_failure_right_after_a_loaded_checkpoint_is_rewritten_in_place_is_survived(daemon, script, tmp_path, opened):
    """A file that is open for writing before the load cannot be leased, like one on a network file system."""
    daemons = [daemon("--data-root", tmp_path) for _ in range(2)]
    nodes = ",".join(each.address for each in daemons)
    with watched("--nodes", nodes, script(REWRITING_SHARDS), tmp_path / "saved", opened) as job:
        job.await_text(job.out, "overwritten")
        daemons[1].kill()
        job.await_text(job.err, "recovered in")
        outcome = job.finish().succeeded()
    assert outcome.out == "overwritten True\nTrue\n"
