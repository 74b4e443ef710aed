"""Checkpoints that load under any layout, and without a cluster."""

import atexit
import contextlib
import fcntl
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from meshwright._signals import handlers_deferred

State = TypeVar("State")

# The saves in the background whose outcome the script has not heard.
_unheard: list["Saving"] = []


class Saving:
    """A save whose values are fixed, and whose files may still be being written."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._error: BaseException | None = None
        self._ended = threading.Event()

    def wait(self) -> None:
        """Returns once the checkpoint is whole, or raises what went wrong."""
        self._ended.wait()
        if self in _unheard:
            _unheard.remove(self)
        if self._error:
            raise self._error

    def _finish(self, work: Callable[[], None]) -> None:
        try:
            work()
            _unheard.remove(self)
        except BaseException as error:
            self._error = error
            print(f"meshwright: the save in the background has failed: {error}", file=sys.stderr)
        finally:
            self._ended.set()


def save(state: object, folder: str | os.PathLike[str], *, wait: bool = True) -> Saving:
    """Writes `state` into `folder`. An earlier checkpoint there stays whole until this one is.

    `state` is any nesting of dicts, lists and tuples, with tensors, plain values, and objects that have a `state_dict`.
    With `wait=False` it returns once the values are fixed, and the script's exit waits for the rest.
    """
    from meshwright.checkpoint._writing import Writing

    saving = Saving(Path(folder).absolute())
    with handlers_deferred():
        _await_saves_in(saving._folder)
        # Python waits for no thread that starts after the script's end.
        waits = wait or not threading.main_thread().is_alive()
        writing = Writing(state, saving._folder, copies=not waits)
        if waits:
            writing.finish()
            saving._ended.set()
        else:
            _unheard.append(saving)
            threading.Thread(target=saving._finish, args=[writing.finish], name="mw.save", daemon=False).start()
    return saving


def load(state: State, folder: str | os.PathLike[str]) -> State:
    """Fills `state` from the checkpoint in `folder`, and returns it. An empty dict gets everything, on the CPU.

    Tensors are overwritten in place, and objects get `load_state_dict`. If a shard is damaged, or any part of the state
    does not fit, it raises CheckpointError and changes nothing.
    """
    from meshwright.checkpoint import _filling, _folder, _reading

    with handlers_deferred():
        _await_saves_in(Path(folder))
        with _folder.locked(Path(folder), fcntl.LOCK_SH), contextlib.closing(_reading.Reader(Path(folder))) as reader:
            _filling.Filling(reader, state).apply()
    return state


def _await_saves_in(folder: Path) -> None:
    for saving in list(_unheard):
        if saving._folder.resolve() == folder.resolve():
            saving._ended.wait()


@atexit.register
def _fail_for_unheard_errors() -> None:
    if any(saving._error for saving in _unheard):
        from meshwright import _recorder

        _recorder.fail_at_exit()


os.register_at_fork(after_in_child=_unheard.clear)
