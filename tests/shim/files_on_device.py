"""Run by test_files.py in one launched job. FILES names the folder through which the two pass files."""

import copy
import io
import json
import mmap
import os
import pickle
import zipfile
from pathlib import Path

import meshwright as mw
import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

FILES = Path(os.environ["FILES"])
FORMATS = {"zip": {}, "legacy": {"_use_new_zipfile_serialization": False}, "protocol5": {"pickle_protocol": 5}}
MESH = torch.device("mesh:0")
MIB = 1 << 20


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


def devices(tensors):
    return [tensor.device.type for tensor in tensors]


def mixed():
    return [torch.arange(3.0, device="mesh") + 1, torch.ones(2)]


@pytest.fixture(scope="module")
def trained():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 6)).to("cuda")
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(7, 6).cuda()).square().mean().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("form", FORMATS)
def test_a_checkpoint_comes_back_with_each_tensor_where_it_was(trained, form):
    model, optimizer = trained
    base = torch.arange(12.0, device="mesh").view(3, 4).t() * 2
    kinds = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.complex64]
    tensors = {
        "model": model.state_dict(),
        "moments": optimizer.state_dict()["state"],
        "views": [base, base[:, 1]],
        "types": [torch.arange(5).to(kind).to("mesh") for kind in kinds],
        "odd": [torch.empty(0, 3, device="mesh"), base.sum(), torch.ones(2), torch.tensor([1j]).to("mesh").conj()],
        "channels_last": torch.randn(2, 3, 4, 5).to("mesh", memory_format=torch.channels_last),
    }
    places = [MESH, torch.device("mesh"), torch.device("cpu")]
    torch.save({"tensors": tensors, "module": model, "places": places}, FILES / f"{form}.pt", **FORMATS[form])
    torch.save(torch.utils._pytree.tree_map(lambda tensor: tensor.cpu(), tensors), FILES / f"{form}.expected")

    with torch.serialization.safe_globals([nn.Sequential, nn.Linear, nn.BatchNorm1d]):
        loaded = torch.load(FILES / f"{form}.pt", weights_only=form == "zip")
    torch.testing.assert_close(
        *(torch.utils._pytree.tree_map(lambda tensor: tensor.cpu(), tree) for tree in (loaded["tensors"], tensors)),
        rtol=0,
        atol=0,
    )
    got, expected = (torch.utils._pytree.tree_leaves(tree) for tree in (loaded["tensors"], tensors))
    assert [(t.device, t.stride()) for t in got] == [(t.device, t.stride()) for t in expected]
    assert loaded["places"] == places
    assert loaded["module"][0].weight.data_ptr() == loaded["tensors"]["model"]["0.weight"].data_ptr()
    whole, column = loaded["tensors"]["views"]
    column.add_(1)
    assert (whole - base).tolist() == [[0, 1, 0]] * 4


@pytest.mark.parametrize("form", ["zip", "legacy"])
@pytest.mark.parametrize(
    ("map_location", "expected"),
    [
        ("cpu", "cpu cpu"),
        ("cuda", "mesh mesh"),
        ("mesh", "mesh mesh"),
        (torch.device("cuda", 0), "mesh mesh"),
        ({"cuda:0": "cpu"}, "cpu cpu"),
        ({"mesh:0": "cpu", "cpu": "cuda:0"}, "cpu mesh"),
        ({"cuda:1": "cpu"}, "mesh cpu"),
        (lambda storage, _: storage, "cpu cpu"),
        (lambda storage, _: storage.cuda(0), "mesh mesh"),
        (lambda *_: None, "mesh cpu"),
    ],
)
def test_map_location_is_honoured(form, map_location, expected):
    loaded = torch.load(saved(mixed(), **FORMATS[form]), map_location, weights_only=form == "zip")
    assert devices(loaded) == expected.split()
    assert [tensor.tolist() for tensor in loaded] == [[1, 2, 3], [1, 1]]


def test_loading_to_meta_or_to_a_second_gpu():
    assert devices(torch.load(saved(mixed()), "meta")) == ["meta", "meta"]
    with pytest.raises(RuntimeError, match=r"device_count\(\) is 1"):
        torch.load(saved(mixed()), "cuda:1")


@pytest.mark.parametrize("form", ["zip", "legacy"])
@pytest.mark.parametrize("location", ["cuda:0", "cuda:3", "mesh:0"])
def test_files_from_a_gpu_or_an_earlier_release_open(form, location):
    file = FILES / f"{form}-{location}.pt"
    loaded = torch.load(file, weights_only=False)
    assert (loaded.device, loaded.tolist()) == (MESH, [0, 1, 2])
    assert torch.load(file, "cpu", weights_only=False).is_cpu


def test_without_the_stand_in_a_gpus_file_is_not_taken():
    with mw.mock_cuda(enabled=False), pytest.raises(RuntimeError, match="CUDA device"):
        torch.load(FILES / "zip-cuda:3.pt")


@pytest.mark.parametrize(("record", "error"), [(json.dumps({"version": 2}), "newer Meshwright"), ("[", "damaged")])
def test_a_record_that_cannot_be_read_is_an_error(record, error):
    changed = io.BytesIO()
    with zipfile.ZipFile(saved(mixed())) as old, zipfile.ZipFile(changed, "w") as new:
        for name in old.namelist():
            new.writestr(name, record if name.endswith("meshwright.json") else old.read(name))
    with pytest.raises(RuntimeError, match=error):
        torch.load(io.BytesIO(changed.getvalue()))


def test_weights_only_still_refuses_other_classes():
    with pytest.raises(pickle.UnpicklingError, match="Unsupported global"):
        torch.load(saved(nn.Linear(2, 2).to("mesh")), weights_only=True)


def test_pickle_and_deepcopy_keep_the_device():
    (FILES / "plain.pickle").write_bytes(pickle.dumps(mixed()))
    for duplicate in (pickle.loads((FILES / "plain.pickle").read_bytes()), copy.deepcopy(mixed())):
        assert devices(duplicate) == ["mesh", "cpu"]
        assert duplicate[0].tolist() == [1, 2, 3]


def test_a_mapped_file_may_be_overwritten_once_it_is_on_the_device(tmp_path):
    values = torch.randn(MIB)
    torch.save(values.to("mesh"), tmp_path / "file.pt")
    loaded = torch.load(tmp_path / "file.pt", mmap=True)
    torch.save(0, tmp_path / "file.pt")
    assert loaded.device == MESH
    assert torch.equal(loaded.cpu(), values)


def test_an_upload_unmaps_a_files_pages_but_keeps_those_that_were_written(tmp_path):
    def resident_kib():
        entry = Path("/proc/self/smaps").read_text().partition(str(tmp_path / "raw"))[2]
        return int(entry.partition("Rss:")[2].split()[0])

    expected = torch.randn(8 * MIB)
    expected.numpy().tofile(tmp_path / "raw")
    with open(tmp_path / "raw", "rb") as file:
        host = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.float32)
    host[5000] = expected[5000] = 7
    moved = host.to("mesh")
    assert resident_kib() < 4096
    assert torch.equal(host, expected)
    host.zero_()
    assert torch.equal(moved.cpu(), expected)


@pytest.mark.parametrize("alias", [torch.detach, lambda weight: weight.detach().numpy(), lambda weight: weight.data[1]])
def test_moving_a_module_captures_a_weight_that_something_else_can_write_to(alias):
    layer = nn.Linear(256, 256)
    layer.register_buffer("count", torch.ones(3))
    expected, kept, count = layer.weight.detach().clone(), alias(layer.weight), layer.count
    layer.to("mesh")
    kept[...] = 5
    count.zero_()
    assert torch.equal(layer.weight.cpu(), expected)
    assert layer.count.tolist() == [1, 1, 1]
    layer(torch.ones(2, 256, device="mesh")).sum().item()
    assert (kept == 5).all()


def test_moving_a_module_captures_a_weight_that_numpy_owns():
    array = torch.ones(4, 4).numpy().copy()
    layer = nn.Linear(4, 4)
    layer.weight.data = torch.from_numpy(array)
    layer.cuda()
    array[:] = 5
    assert layer.weight.tolist() == [[1] * 4] * 4


@pytest.mark.parametrize("move", [nn.Module.cuda, lambda module: module.to("cuda"), lambda module: module.mesh()])
def test_moving_a_module_takes_over_a_weight_that_nothing_else_holds(move):
    layer = nn.Linear(256, 256)
    expected = layer.weight.detach().clone()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        move(layer)
    assert max(event.cpu_memory_usage for event in profile.events()) < expected.nbytes
    assert torch.equal(layer.weight.cpu(), expected)


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "mesh", 0])
def test_safetensors_opens_onto_the_device(trained, device):
    file, state = FILES / "model.safetensors", trained[0].state_dict()
    safetensors.torch.save_file(state, file, metadata={"by": "test"})
    loaded = safetensors.torch.load_file(file, device=device)
    assert devices(loaded.values()) == ["mesh"] * len(loaded)
    assert {name: t.tolist() for name, t in loaded.items()} == {name: t.tolist() for name, t in state.items()}
    with safetensors.safe_open(file, framework="pt", device=device) as opened:
        part = opened.get_slice("0.weight")
        assert (part.get_shape(), opened.metadata()) == ([8, 6], {"by": "test"})
        assert (part[2:4].device, part[2:4].tolist()) == (MESH, state["0.weight"].tolist()[2:4])
    assert set(devices(safetensors.torch.load_file(file).values())) == {"cpu"}


def test_a_pretrained_model_with_tied_weights_is_saved_and_loaded(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)).to("cuda").save_pretrained(tmp_path)
    tokens = torch.arange(10).view(2, 5)
    expected = GPT2LMHeadModel.from_pretrained(tmp_path)(tokens).logits
    model = GPT2LMHeadModel.from_pretrained(tmp_path).to("cuda")
    assert model.lm_head.weight is model.transformer.wte.weight
    torch.testing.assert_close(model(tokens.cuda()).logits.cpu(), expected)


HUBCONF = """
import os, torch

def tiny():
    model = torch.nn.Linear(3, 2)
    model.load_state_dict(torch.load(os.path.join(os.path.dirname(__file__), "weights.pt")))
    return model
"""


def test_a_model_from_a_local_hub_runs(tmp_path):
    (tmp_path / "hubconf.py").write_text(HUBCONF)
    torch.save({"weight": torch.ones(2, 3).cuda(), "bias": torch.ones(2).cuda()}, tmp_path / "weights.pt")
    model = torch.hub.load(str(tmp_path), "tiny", source="local").cuda()
    assert model(torch.ones(1, 3).cuda()).tolist() == [[4, 4]]


def test_init_starts_nothing_under_launch_and_says_what_it_ignores(capsys):
    mw.init(nodes=2, settings={"parallel.tensor": 2})
    assert capsys.readouterr().err == ""
    mw.init(nodes=3, show_plan=True)
    assert "mw.init ignores nodes=3, show_plan=True" in capsys.readouterr().err
