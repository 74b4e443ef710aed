"""Passes files between plain PyTorch, here, and the launched tests of files_on_device.py."""

import os
import pickle
from pathlib import Path
from unittest import mock

from jobs import ROOT, launch


def test_files_pass_between_the_device_and_plain_pytorch(tmp_path):
    import safetensors.torch
    import torch

    for location in ("cuda:0", "cuda:3", "mesh:0"):
        with mock.patch("torch.serialization.location_tag", return_value=location):
            torch.save(torch.arange(3.0), tmp_path / f"zip-{location}.pt")
            torch.save(torch.arange(3.0), tmp_path / f"legacy-{location}.pt", _use_new_zipfile_serialization=False)

    tests = "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", Path(__file__).with_name("files_on_device.py")
    options = "--nodes", 2, "--set", "parallel.tensor=2"
    launch(*options, *tests, cwd=ROOT, env=os.environ | {"FILES": str(tmp_path)}).succeeded()

    assert not hasattr(torch, "mesh")
    for form in ("zip", "legacy", "protocol5"):
        with torch.serialization.safe_globals([torch.nn.Sequential, torch.nn.Linear, torch.nn.BatchNorm1d]):
            loaded = torch.load(tmp_path / f"{form}.pt", weights_only=form == "zip", mmap=form == "protocol5")
        expected = torch.load(tmp_path / f"{form}.expected")
        torch.testing.assert_close(loaded["tensors"], expected, rtol=0, atol=0)
        torch.testing.assert_close(loaded["module"].state_dict(), expected["model"], rtol=0, atol=0)
        assert loaded["places"] == [torch.device("cpu")] * 3
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(stored, expected["model"], rtol=0, atol=0)
    assert pickle.loads((tmp_path / "plain.pickle").read_bytes())[0].tolist() == [1, 2, 3]


def test_planning_leaves_an_existing_checkpoint_alone(script, tmp_path):
    text = (
        "import sys, torch\ntorch.save(torch.nn.Linear(2, 2).cuda().requires_grad_(False).weight.mul_(2), sys.argv[1])"
    )
    (tmp_path / "model.pt").write_text("precious")
    assert "nothing was computed" in launch(script(text), tmp_path / "model.pt", verb="plan").succeeded().err
    assert (tmp_path / "model.pt").read_text() == "precious"
