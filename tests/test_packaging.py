"""Installs as a user who already has PyTorch would. Each test compiles everything again."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from bare_root import BareRoot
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


def self_contained_wheel(_):
    return ROOT / run(ROOT / "scripts" / "wheel", cwd=ROOT).strip()


@pytest.mark.parametrize("source", [git_url, built_package, self_contained_wheel])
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


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Unpacked in a root with the target's Python and PyTorch, the C and C++ runtimes, a shell, and nothing else."""
    run(ROOT / "scripts" / "gpu-bundle", cwd=ROOT)
    environment = run(ROOT / "scripts" / "environment", "--python", "3.12", "--torch", "2.11", cwd=ROOT).strip()
    run(f"{environment}/bin/python", "-m", "pip", "install", "-q", "transformers==5.17.*", cwd=ROOT)
    root = BareRoot(tmp_path_factory.mktemp("root"), Path(environment))
    run("tar", "-xzf", ROOT / "dist" / "gpu-bundle.tar.gz", cwd=root.folder)
    return root


# The host GPU is too slow to finish the longer stages within their limit.
@pytest.mark.parametrize(
    "words",
    ["smoke", "correctness -k attention", "acceptance -k single-core.py-3", "nccl -k conformance", "speed"],
)
def test_the_bundles_stages_run_in_a_bare_root(bundle, words):
    done = bundle.run("python", "/gpu-bundle/run", "--host", *words.split())
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    assert (bundle.folder / "gpu-bundle" / "logs" / f"{words.split()[0]}.log").read_text() == done.stdout


def test_the_wheel_trains_on_one_cpu_worker_without_mpi_and_names_it_for_two(bundle):
    bundle.run("python", "/gpu-bundle/run", "--host", "smoke", "--collect-only")
    demo = "env", "PYTHONPATH=/gpu-bundle/site", "/gpu-bundle/commands/meshwright", "launch"
    alone = bundle.run(*demo, "-m", "meshwright.examples.gpt", "--steps", "3")
    assert alone.returncode == 0, alone.stderr
    two = bundle.run(*demo, "--nodes", "2", "-m", "meshwright.examples.gpt")
    assert (two.returncode != 0, two.stdout, len(two.stderr.splitlines())) == (True, "", 1)
    assert "lacks MPI" in two.stderr
    assert "openmpi-bin" in two.stderr
