"""A checkpoint's folder. A save never touches the last one's files until its own manifest has replaced theirs."""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from meshwright.checkpoint import _manifest
from meshwright.checkpoint._manifest import CheckpointError, Manifest, Shard


@contextlib.contextmanager
def locked(folder: Path, kind: int) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no such locks.
            fcntl.flock(descriptor, kind)
        yield descriptor
    finally:
        with contextlib.suppress(OSError):  # A DataLoader worker that was forked meanwhile would keep it.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


class Draft:
    """Where a save's files lie until they are whole. `cleanup` removes those that no manifest then names."""

    def __init__(self, folder: Path, cleanup: contextlib.ExitStack) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._descriptor = cleanup.enter_context(locked(folder, fcntl.LOCK_EX))
        self._current = folder / _manifest.NAME
        _sweep(self._current)  # What a killed save has left may take the room that this one needs.
        cleanup.callback(_sweep, self._current)
        self.stem = f"shard-{secrets.token_hex(6)}"
        # safetensors writes through hidden files of its own, so those get a folder that a later save can recognise.
        self.folder = folder / f"{self.stem}-drafts"
        self.folder.mkdir()
        self._manifest = self.folder / _manifest.NAME
        self._manifest.touch()
        self.mode = self._manifest.stat().st_mode & 0o777  # As the umask has it.

    def commit(self, manifest: Manifest) -> None:
        with self._manifest.open("w") as file:
            file.write(manifest.text())
            file.flush()
            os.fsync(file.fileno())
        for shard in manifest.shards:
            (self.folder / shard.file).rename(self._current.with_name(shard.file))
        _sync(self._descriptor)
        self._manifest.replace(self._current)
        _sync(self._descriptor)


def _shards_in_use(manifest: Path) -> list[Shard]:
    try:
        return _manifest.parse(manifest.read_bytes(), str(manifest)).shards if manifest.exists() else []
    except CheckpointError as error:
        raise CheckpointError(f"{error}. mw.save will not replace it: remove it, or save elsewhere.") from None


def _sync(folder: int) -> None:
    with contextlib.suppress(OSError):  # Not every file system can do so for a folder.
        os.fsync(folder)


def _sweep(manifest: Path) -> None:
    names = {shard.file for shard in _shards_in_use(manifest)}
    for file in manifest.parent.glob(f"shard-{'[0-9a-f]' * 12}-*"):
        if file.name.endswith("-drafts"):
            shutil.rmtree(file, ignore_errors=True)  # The worker of a save that has failed may still be writing.
        elif file.name not in names and _manifest.SHARD_NAME.fullmatch(file.name):
            file.unlink()
