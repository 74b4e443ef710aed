"""The `meshwright` and `meshwrightd` commands, which hand over to the programs of those names in this package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from meshwright import _platform


def _become(name: str) -> NoReturn:
    try:
        _platform.require_matching_torch()
    except ImportError as error:
        sys.exit(f"{name}: {error}")
    if notice := _platform.untested_notice():
        print(f"{name}: {notice}", file=sys.stderr, flush=True)
    os.environ["MESHWRIGHT_LIBRARY_PATH"] = os.pathsep.join(map(str, _platform.library_folders()))
    os.environ["MESHWRIGHT_PYTHON"] = sys.executable
    program = Path(__file__).parent / "bin" / name
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(program, [name, *sys.argv[1:]])


def launcher() -> NoReturn:
    if sys.argv[1:2] == ["export"]:
        from meshwright.checkpoint._export import main

        sys.exit(main(sys.argv[2:]))
    _become("meshwright")


def daemon() -> NoReturn:
    _become("meshwrightd")
