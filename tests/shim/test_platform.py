"""What the commands say of a PyTorch that the package was not built for, or tested with."""

import os
import shutil

import meshwright
import pytest
from jobs import launch
from meshwright import _platform
from watching import ask


def beside(folder, version, cuda):
    (folder / "torch").mkdir()
    (folder / "torch" / "__init__.py").write_text("")
    (folder / "torch" / "version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}\n")
    return os.environ | {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize("differing", ["release", "cuda"])
def test_another_pytorch_gets_one_message_with_both_versions_before_the_script_starts(script, tmp_path, differing):
    built = _platform.built_for()
    if differing == "cuda" and not built.cuda:
        pytest.skip("a build without GPU workers takes any CUDA")
    version, cuda = ("2.3.1", None) if differing == "release" else (built.version, "11.8")
    outcome = launch(script("print('ran')"), env=beside(tmp_path, version, cuda))
    assert (outcome.code, outcome.out, len(outcome.err.splitlines())) == (1, "", 1)
    assert f"built for {built}, but this is PyTorch {version}" in outcome.err


def test_an_untested_release_gets_a_notice_and_runs(script, tmp_path):
    shutil.copytree(meshwright.__path__[0], tmp_path / "meshwright")
    (tmp_path / "meshwright" / "torch_version.txt").write_text("9.1.0 0")
    outcome = launch(script("print('ran')"), env=beside(tmp_path, "9.1.0", None), verb="plan")
    assert outcome.err.count("PyTorch 9.1 is untested. The tested releases are 2.11") == 1


@pytest.mark.quick
def test_the_doctor_lists_the_patches_and_finds_them_all():
    report = ask("doctor", "--patches", "--json").succeeded().report
    assert report["problems"] == []
    assert "torch.nn.Module._call_impl" in [patch["name"] for patch in report["patches"]]


def test_a_pytorch_that_differs_gets_one_message_and_no_patch(script):
    text = """
import os
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
import meshwright, torch
torch.serialization._load = lambda archive: None
del torch.cuda.mem_get_info
save = torch.save
try:
    meshwright._autoload()
except ImportError as error:
    print(error, torch.save is save and not hasattr(torch, "mesh"))
"""
    out = launch(script(text)).succeeded().out
    assert "torch.serialization._load takes (archive), not (zip_file, map_location, pickle_module, ...)" in out
    assert "torch.cuda.mem_get_info is missing" in out
    assert out.endswith(" True\n")
