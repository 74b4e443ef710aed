"""Meshwright trains a single-device PyTorch script on many devices. Start one with `meshwright launch` or `init`."""

import os

from meshwright._init import init
from meshwright._mock_cuda import mock_cuda
from meshwright._options import ModuleOptions, options
from meshwright._pin import Broadcast, Split, pin
from meshwright._plan import Plan, last_plan

# PyTorch imports this package from within its own import, so nothing here may import PyTorch.
from meshwright.checkpoint._checkpoint import Saving, load, save
from meshwright.checkpoint._manifest import CheckpointError

__all__ = [
    "Broadcast",
    "CheckpointError",
    "ModuleOptions",
    "Plan",
    "Saving",
    "Split",
    "init",
    "last_plan",
    "load",
    "mock_cuda",
    "options",
    "pin",
    "save",
]


def _autoload() -> None:
    """PyTorch calls this at the end of its own import, in every process. Only a launched script gets the device."""
    ticket = os.environ.get("MESHWRIGHT_TICKET")
    if ticket:
        from meshwright._install import install

        install(ticket)
