"""Makes `torch.save` write files that plain PyTorch opens, and `torch.load` put their tensors back on the device.

A file calls the device the CPU. What was really on it is noted where plain PyTorch does not look: see docs/files.md.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from torch import UntypedStorage, serialization

from meshwright import _recorder
from meshwright._patches import assign, wrap
from meshwright._signals import handlers_deferred
from meshwright.compat import _picklers
from meshwright.device import _cuda

RECORD = "meshwright.json"
VERSION = 1
_AHEAD_OF_CUDA = 19  # Among PyTorch's deserializers.

Plain = Callable[..., object]


def install() -> None:
    wrap(serialization, "_save", _save_zip)
    wrap(serialization, "_load", _load_zip)
    wrap(serialization, "_legacy_save", _save_legacy)
    wrap(serialization, "_legacy_load", _load_legacy)
    wrap(serialization, "_get_restore_location", _get_restore_location)
    wrap(UntypedStorage, "_write_file", _write_storage)
    wrap(UntypedStorage, "_set_from_file", _read_storage)
    wrap(torch.storage, "_to", _move_storage)
    serialization.register_package(_AHEAD_OF_CUDA, lambda _: None, _deserialize)  # type: ignore[arg-type]
    wrap(torch, "save", _save_whole)
    assign(serialization, "save", torch.save)


def _save_whole(plain: Plain, obj: object, f: object, *args: object, **options: object) -> None:
    """Any read from the device may raise, so a file is replaced only once the new one is whole."""
    if not isinstance(f, str | os.PathLike) or (os.path.exists(f) and not _is_replaceable(Path(f).resolve())):
        plain(obj, f, *args, **options)
        return
    path = Path(f).resolve()
    draft = path.with_name(f".{path.name[-200:]}.partial") if path.exists() else path
    with handlers_deferred():
        try:
            plain(obj, draft, *args, **options)
            if draft != path:
                shutil.copymode(path, draft)
                draft.replace(path)
        except BaseException:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise


def _is_replaceable(path: Path) -> bool:
    """A file that is mounted by itself, as in a container, can only be written to."""
    writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    return writable and path.is_file() and path.stat().st_dev == path.parent.stat().st_dev


def _save_zip(
    plain: Plain,
    obj: object,
    zip_file: torch._C.PyTorchFileWriter,
    pickle_module: object,
    *args: object,
    **options: object,
) -> None:
    portable = _picklers.Portable(pickle_module)
    plain(obj, zip_file, portable, *args, **options)
    if portable.keys or portable.names_device:
        text = json.dumps({"version": VERSION, "storages": list(portable.keys)}).encode()
        zip_file.write_record(RECORD, text, len(text))


def _load_zip(
    plain: Plain,
    zip_file: torch._C.PyTorchFileReader,
    map_location: object,
    pickle_module: object,
    *args: object,
    **options: object,
) -> object:
    has_record = zip_file.has_record(RECORD)  # type: ignore[attr-defined]
    was_on_device = _read_record(zip_file.get_record(RECORD)).__contains__ if has_record else None
    with _picklers.restoring(pickle_module, was_on_device) as restoring, contextlib.ExitStack() as cleanup:
        _recorder.begin_borrowing()
        cleanup.callback(_recorder.end_borrowing)
        return plain(zip_file, map_location, restoring, *args, **options)


def _read_record(text: bytes) -> set[str]:
    advice = "Plain PyTorch, without `meshwright launch` or `mw.init`, opens it on the CPU."
    try:
        record = json.loads(text)
        if (version := record["version"]) == VERSION:
            return set(record["storages"])
    except (ValueError, TypeError, KeyError) as error:
        raise RuntimeError(f"This file's record {RECORD} is damaged. {advice}") from error
    raise RuntimeError(f"This file needs a newer Meshwright, as its record {RECORD} has version {version}. {advice}")


def _save_legacy(plain: Plain, obj: object, f: object, pickle_module: object, pickle_protocol: int) -> None:
    plain(obj, f, _picklers.PortableLegacy(pickle_module), pickle_protocol)


def _load_legacy(plain: Plain, f: object, map_location: object, pickle_module: object, **options: object) -> object:
    with _picklers.restoring(pickle_module, _picklers.is_marked) as restoring:
        return plain(f, map_location, restoring, **options)


def _write_storage(plain: Plain, storage: UntypedStorage, *args: object) -> object:
    """The legacy format, which `pickle` uses too, would go by the storage's address."""
    return plain(storage.cpu() if storage.device.type == "mesh" else storage, *args)


def _read_storage(plain: Plain, storage: UntypedStorage, *args: object) -> object:
    if storage.device.type != "mesh":
        return plain(storage, *args)
    return storage.copy_(plain(UntypedStorage(storage.nbytes()), *args))  # type: ignore[type-var]


def _move_storage(plain: Plain, storage: UntypedStorage, device: torch.device, *args: object) -> object:
    """For `map_location=lambda storage, _: storage.cuda()`."""
    return plain(storage, _cuda.translate(device), *args)


def _get_restore_location(plain: Plain, map_location: object) -> object:
    if isinstance(map_location, dict) and _cuda.is_on():
        twins = {"cuda:0": "mesh:0", "mesh:0": "cuda:0"}
        map_location = {twins[name]: target for name, target in map_location.items() if name in twins} | map_location
    return plain(_cuda.translate(map_location))


def _deserialize(storage: UntypedStorage, location: object) -> UntypedStorage | None:
    """The cluster takes what was saved from any GPU, whatever its number."""
    name = str(location)
    if name not in ("mesh", "mesh:0") and not (name.partition(":")[0] == "cuda" and _cuda.is_on()):
        return None
    moved = UntypedStorage(storage.nbytes(), device="mesh")
    # The legacy format places each storage first, and fills it later.
    return moved if getattr(storage, "_torch_load_uninitialized", False) else moved.copy_(storage)
