"""Tells the device which files safetensors and `torch.load` have mapped, so that the workers can read those."""

import os
from collections.abc import Callable

from torch import UntypedStorage

from meshwright import _recorder
from meshwright._patches import assign, wrapped
from meshwright.device import _device


def install() -> None:
    assign(UntypedStorage, "from_file", staticmethod(wrapped(UntypedStorage.from_file, _from_file)))


def _from_file(
    plain: Callable[..., UntypedStorage], filename: str, shared: bool = False, nbytes: int = 0
) -> UntypedStorage:
    if shared or _device._is_in_bad_fork() or not os.path.isfile(filename):
        return plain(filename, shared, nbytes)
    before = os.stat(filename)
    storage = plain(filename, shared, nbytes)
    path = os.fsencode(os.path.realpath(filename))
    _recorder.note_mapping(storage, path, before.st_ino, before.st_size, before.st_mtime_ns)
    return storage
