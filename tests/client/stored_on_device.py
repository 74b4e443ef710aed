"""Run inside a job: tensors that the workers take from files, and checkpoints that they write."""

import json
import mmap
import os

import meshwright as mw
import pytest
import safetensors.torch
import torch
from safetensors import safe_open

SHAPES = (700, 101), (3, 50_000), (1, 1, 70_001), (40, 9, 5, 23)


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    made = {f"w{index}": torch.randn(shape) for index, shape in enumerate(SHAPES)}
    return made | {"ids": torch.randint(99, (300, 70)), "half": torch.randn(500, 300).bfloat16(), "tiny": torch.ones(2)}


@pytest.fixture
def file(tmp_path, tensors):
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def overwrite(path):
    with path.open("r+b") as opened:
        opened.write(b"\x7f" * path.stat().st_size)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
def test_a_mapped_tensor_arrives_in_any_type_and_outlasts_its_file(file, tensors, dtype):
    mapped = safetensors.torch.load_file(file)
    moved = {name: tensor.to("cuda", dtype) for name, tensor in mapped.items()}
    overwrite(file)
    same(moved, {name: tensor.to(dtype=dtype) for name, tensor in tensors.items()})
    same(moved["w0"].t().mul(2), tensors["w0"].to(dtype=dtype).t() * 2)


def test_what_the_script_has_changed_in_memory_is_what_arrives(file, tensors):
    mapped = safetensors.torch.load_file(file)
    for each in mapped, tensors:
        each["w0"][-1, -1] = 5
        each["w1"].numpy()[1, 7] = 6
    same({name: tensor.cuda() for name, tensor in mapped.items()}, tensors)


@pytest.mark.parametrize("moved_before", [False, True])
def test_a_file_that_has_been_replaced_since_it_was_mapped_still_gives_its_own_values(file, tensors, moved_before):
    mapped = safetensors.torch.load_file(file)
    first = mapped["w0"].cuda() if moved_before else mapped["w0"]
    safetensors.torch.save_file({name: tensor + 1 for name, tensor in tensors.items()}, file.with_name("new"))
    file.with_name("new").replace(file)
    same([first, mapped["w1"].cuda()], [tensors["w0"], tensors["w1"]])


def test_a_file_that_is_written_to_between_two_of_its_tensors_is_named(file, tensors):
    with safe_open(file, "pt", device="cuda") as opened:
        first = opened.get_tensor("w0")
        with file.open("r+b") as raw:
            raw.seek(-mmap.PAGESIZE, os.SEEK_END)
            raw.write(b"new")
        with pytest.raises(RuntimeError, match=f"{file} has been written to while it was being loaded"):
            opened.get_tensor("w1")
    same(first + 1, tensors["w0"] + 1)


def test_torch_load_gives_views_and_ties_from_the_file(tmp_path, tensors):
    flat = torch.randn(90_000)
    state = tensors | {
        "tied": tensors["w0"],
        "a": flat[:600].view(20, 30),
        "b": flat[600:],
        "t": tensors["w1"].clone().t(),
    }
    state["raw"] = torch.randint(255, (200_000,), dtype=torch.uint8)
    torch.save(state, tmp_path / "state.pt")
    loaded = torch.load(tmp_path / "state.pt", mmap=True, map_location="cuda")
    overwrite(tmp_path / "state.pt")
    same(loaded, state)
    assert loaded["tied"].data_ptr() == loaded["w0"].data_ptr()
    assert loaded["t"].stride() == state["t"].stride()


def test_an_error_in_the_data_is_survived_after_the_file_has_been_overwritten(file, tensors):
    weight = safetensors.torch.load_file(file)["w0"].cuda()
    overwrite(file)
    with pytest.raises(IndexError):
        weight[torch.tensor([9999]).cuda()].sum().item()
    same(weight, tensors["w0"])


def trained(steps=2):
    torch.manual_seed(steps)
    model = torch.nn.Sequential(torch.nn.Linear(300, 500), torch.nn.Tanh(), torch.nn.Linear(500, 301)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.randn(12, 300).cuda()).square().mean().backward()
        optimizer.step()

    for _ in range(steps):
        step()
    return {"model": model, "optimizer": optimizer}, step


def copied(state):
    plain = {"model": state["model"].state_dict(), "optimizer": state["optimizer"].state_dict()["state"]}
    return torch.utils._pytree.tree_map(lambda tensor: tensor.to("cpu", copy=True), plain)


def test_a_save_in_the_background_has_the_values_of_its_moment(tmp_path):
    state, step = trained()
    expected, counter = copied(state), torch.zeros(3)
    savings = [mw.save(state | {"counter": counter}, tmp_path / name, wait=False) for name in "aba"]
    counter += 1
    for _ in range(3):
        step()
    for saving in savings:
        saving.wait()
    for name in "ab":
        fresh, _ = trained(0)
        same(mw.load(fresh | {"counter": counter}, tmp_path / name)["counter"], torch.zeros(3))
        same(copied(fresh), expected)
        same(mw.load({}, tmp_path / name)["model"], expected["model"])


def test_every_layout_and_view_is_saved_and_loaded(tmp_path):
    torch.manual_seed(0)
    left, right = torch.randint(9, (210, 60)).double(), torch.randint(9, (60, 330)).double()

    def state(device):
        pin = mw.pin if device == "cuda" else lambda tensor, _: tensor
        a, b = left.to(device), right.to(device)
        return {
            "rows": pin(a @ b, mw.Split(0)),
            "columns": pin(a @ b + 1, mw.Split(1)),
            "summed": pin(a, mw.Split(1)) @ pin(b, mw.Split(0)),
            "everywhere": pin(a @ b + 2, mw.Broadcast()),
            "view": (a @ b)[3:, ::2].t(),
            "channels_last": (a @ b).view(7, 30, 11, 30).contiguous(memory_format=torch.channels_last),
            "complex": torch.complex(a @ b, -(a @ b)).conj(),
            "mask": (a @ b) > 900,
            "few": pin(a[0, :2] + 1, mw.Split(0)),
            "scalar": a.sum(),
            "empty": a[:0] + 1,
            "upload": a,
        }

    earlier = os.umask(0o027)
    try:
        mw.save(state("cuda"), tmp_path)
    finally:
        os.umask(earlier)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o640}
    assert len(json.loads((tmp_path / "manifest.json").read_text())["tensors"]["columns"]["parts"]) > 1
    same(mw.load({}, tmp_path), state("cpu"))
    blank = {name: torch.zeros_like(tensor, device="cuda") for name, tensor in state("cpu").items()}
    same(mw.load(blank, tmp_path), state("cpu"))
    narrow = {"columns": torch.zeros(210, 330, device="cuda")}
    same(mw.load(narrow, tmp_path)["columns"], state("cpu")["columns"].float())


def test_a_shard_that_was_altered_is_named_and_nothing_is_loaded(tmp_path):
    mw.save(trained()[0], tmp_path)
    shard = max(tmp_path.glob("*.safetensors"), key=lambda file: file.stat().st_size)
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x55")
    fresh, _ = trained(1)
    expected = copied(fresh)
    with pytest.raises(mw.CheckpointError, match=f"{shard} has been altered"):
        mw.load(fresh, tmp_path)
    same(copied(fresh), expected)


@pytest.mark.parametrize("wait", [True, False])
def test_a_save_after_a_step_that_fails_leaves_the_last_checkpoint(tmp_path, wait):
    table = torch.nn.Parameter(torch.ones(300, 200, device="cuda"))
    mw.save({"table": table}, tmp_path)
    saving = None
    with pytest.raises(IndexError):
        table[torch.tensor([300]).cuda()].sum().backward()
        torch.optim.SGD([table], 1).step()
        saving = mw.save({"table": table}, tmp_path, wait=wait)
        torch.cuda.synchronize()
    if saving:
        with pytest.raises(OSError, match="a step before it has failed"):
            saving.wait()
    same(mw.load({}, tmp_path)["table"], torch.ones(300, 200))
    assert not list(tmp_path.glob("*drafts"))


def test_jpeg_files_are_decoded_as_torchvision_decodes_them():
    io = pytest.importorskip("torchvision.io")
    torch.manual_seed(0)
    files = [io.encode_jpeg(torch.randint(255, (c, 33 + c, 50), dtype=torch.uint8)) for c in (3, 1, 3, 3, 1)]
    for mode in "UNCHANGED", "GRAY", "RGB":
        images = io.decode_jpeg(files, mode, device="cuda")
        assert all(image.is_cuda for image in images)
        same([image + 1 for image in images], [image + 1 for image in io.decode_jpeg(files, mode)])
    same(io.decode_jpeg(files[0], device="cuda"), io.decode_jpeg(files[0]))
    for damaged in files[0][:-300], torch.ones(99, dtype=torch.uint8):
        with pytest.raises(RuntimeError, match="image 1 cannot be decoded"):
            io.decode_jpeg([files[0], damaged], device="cuda")


def test_a_view_of_a_whole_value_is_saved_in_its_own_shape_and_type(tmp_path):
    def views(device):
        grid, one = torch.arange(24.0, device=device).view(4, 6) + 1, torch.ones(1, device=device) * 2
        return {"flat": grid.flatten(), "deeper": grid[None], "bits": grid.view(torch.int32), "number": one[0]}

    mw.save(views("mesh"), tmp_path)
    same(mw.load({}, tmp_path), views("cpu"))
