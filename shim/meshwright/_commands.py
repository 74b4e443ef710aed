"""The `meshwright` and `meshwrightd` commands, which hand over to the programs of those names in this package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _become(name: str) -> NoReturn:
    program = Path(__file__).parent / "bin" / name
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(program, [name, *sys.argv[1:]])


def launcher() -> NoReturn:
    os.environ["MESHWRIGHT_PYTHON"] = sys.executable
    _become("meshwright")


def daemon() -> NoReturn:
    _become("meshwrightd")
