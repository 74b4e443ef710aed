import contextlib
import os
from pathlib import Path

import pytest
from jobs import Daemon
from network import Network


@pytest.fixture(autouse=True, scope="session")
def private_folders(tmp_path_factory):
    """The default secret and the clusters' measurements are kept in folders of the test run's own."""
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    if "HOST_GPUS" not in os.environ:
        os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.getbasetemp() / "cache")
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.getbasetemp() / "config")
    # Tests that run inside an allocation keep off its nodes.
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        del os.environ[name]


@pytest.fixture(autouse=True)
def hidden_gpus(monkeypatch):
    """Workers run on CPUs whatever the machine has, except in tests/gpu."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def script(tmp_path):
    """Writes a script, and returns its path."""

    def write(text, name="train.py"):
        (tmp_path / name).write_text(text.lstrip("\n"))
        return tmp_path / name

    return write


@pytest.fixture
def network():
    """Makes so many hosts, and removes them with the test."""
    with contextlib.ExitStack() as made:
        yield lambda count: made.enter_context(Network(count))


@pytest.fixture
def daemon():
    """Starts a daemon, as a user would by hand, and ends it with the test."""
    with contextlib.ExitStack() as started:
        yield lambda *args, **options: started.enter_context(Daemon(*args, **options))
