"""Installs as a user who already has PyTorch would. Each test compiles everything again."""

import os
import subprocess
import sys
import sysconfig

import pytest
from jobs import ROOT, words_of

pytestmark = pytest.mark.skipif("MESHWRIGHT_TEST_PACKAGING" not in os.environ, reason="needs scripts/test --long")


def run(*words, cwd):
    return subprocess.run(words_of(*words), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def git_url(_):
    return f"git+{ROOT.as_uri()}"


def built_package(folder):
    """A wheel, made from the source archive."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", [git_url, built_package])
def test_an_install_runs_the_demo_outside_the_checkout(source, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    commands = tmp_path / "venv" / "bin"
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
    options = "--no-build-isolation", "--no-deps", "--ignore-installed"
    run(commands / "pip", "install", *options, source(tmp_path), cwd=tmp_path)
    assert (packages / "meshwright" / "bin" / "meshwright-worker").exists()

    demo = "--nodes", 2, "-m", "meshwright.examples.gpt", "--steps", 50
    lines = run(commands / "meshwright", "launch", *demo, cwd=tmp_path).splitlines()
    assert lines[0].endswith("on mesh")
    first, last = (float(line.split()[-1]) for line in lines if line.startswith("step"))
    assert last < 0.7 * first
