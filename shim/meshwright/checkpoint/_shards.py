"""The files of a checkpoint. A save never touches the last one's until its own manifest has replaced theirs."""

import contextlib
import fcntl
import functools
import hashlib
import os
import secrets
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from meshwright.checkpoint import _manifest
from meshwright.checkpoint._manifest import CheckpointError, Manifest, Shard, Stored

SHARD_BYTES = 64 << 20
THREADS = 4


@contextlib.contextmanager
def locked(folder: Path, kind: int) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no such locks.
            fcntl.flock(descriptor, kind)
        yield descriptor
    finally:
        os.close(descriptor)


def write(folder: Path, state: object, tensors: dict[str, torch.Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, fcntl.LOCK_EX) as descriptor:
        current = folder / _manifest.NAME
        _sweep(folder, _shards_in_use(current))  # What a killed save has left may take the room that this one needs.
        stem = f"shard-{secrets.token_hex(6)}"
        # safetensors writes through hidden files of its own, so those get a folder that a later save can recognise.
        drafts = folder / f"{stem}-drafts"
        draft = drafts / _manifest.NAME
        try:
            drafts.mkdir()
            with draft.open("w") as file:
                manifest = Manifest(*_write_shards(drafts, stem, tensors), state)
                file.write(manifest.text())
                file.flush()
                os.fsync(file.fileno())
            for shard in manifest.shards:
                shutil.copymode(draft, drafts / shard.file)  # safetensors ignores the umask.
                (drafts / shard.file).rename(folder / shard.file)
            _sync(descriptor)
            draft.replace(current)
            _sync(descriptor)
        finally:
            _sweep(folder, _shards_in_use(current))


def _shards_in_use(manifest: Path) -> list[Shard]:
    try:
        return _manifest.parse(manifest.read_bytes(), str(manifest)).shards if manifest.exists() else []
    except CheckpointError as error:
        raise CheckpointError(f"{error}. mw.save will not replace it: remove it, or save elsewhere.") from None


def _sync(folder: int) -> None:
    with contextlib.suppress(OSError):  # Not every file system can do so for a folder.
        os.fsync(folder)


def _sweep(folder: Path, kept: list[Shard]) -> None:
    names = {shard.file for shard in kept}
    for file in folder.glob(f"shard-{'[0-9a-f]' * 12}-*"):
        if file.name.endswith("-drafts"):
            shutil.rmtree(file)
        elif file.name not in names and _manifest.SHARD_NAME.fullmatch(file.name):
            file.unlink()


def _identity(tensor: torch.Tensor) -> object:
    view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.untyped_storage()._cdata, view


def _write_shards(folder: Path, stem: str, tensors: dict[str, torch.Tensor]) -> tuple[list[Shard], dict[str, Stored]]:
    """This thread reads from the device, while others write the shards that it has filled."""
    places: dict[object, Stored] = {}
    groups: list[tuple[str, dict[str, torch.Tensor]]] = []
    room = 0
    for name, tensor in tensors.items():
        if _identity(tensor) in places:
            continue
        if not groups or (tensor.nbytes > room and room < SHARD_BYTES):
            groups.append((f"{stem}-{len(groups):05}.safetensors", {}))
            room = SHARD_BYTES
        room -= tensor.nbytes
        groups[-1][1][name] = tensor
        dtype = str(tensor.dtype).removeprefix("torch.")
        places[_identity(tensor)] = Stored(groups[-1][0], name, dtype, list(tensor.shape))

    shards: list[Shard] = []
    with ThreadPoolExecutor(THREADS) as pool:
        writing: deque[Future[Shard]] = deque()
        for file, group in groups:
            if len(writing) == THREADS:
                shards.append(writing.popleft().result())
            writing.append(pool.submit(_write_shard, folder / file, {key: _on_host(group[key]) for key in group}))
        shards += (shard.result() for shard in writing)
    return shards, {name: places[_identity(tensor)] for name, tensor in tensors.items()}


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().resolve_conj().resolve_neg().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return torch.view_as_real(copy) if copy.is_complex() else copy


def _write_shard(path: Path, tensors: dict[str, torch.Tensor]) -> Shard:
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    with path.open("rb") as file:
        os.fsync(file.fileno())
        return Shard(path.name, path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


class Reader:
    """Made only if every shard is as the manifest says, and holds the tensors that it lists."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        file = folder / _manifest.NAME
        if not file.exists():
            raise FileNotFoundError(f"{folder} holds no checkpoint: it has no {_manifest.NAME}")
        self.manifest = _manifest.parse(file.read_bytes(), str(file))
        self._stored_in: dict[str, list[Stored]] = {shard.file: [] for shard in self.manifest.shards}
        for stored in self.manifest.tensors.values():
            self._stored_in[stored.file].append(stored)
        # Opening a shard reads the list of all its tensors. Those are fetched mostly in the order of saving.
        self._open = functools.lru_cache(maxsize=2)(lambda name: safe_open(folder / name, "pt"))
        with ThreadPoolExecutor(THREADS) as pool:
            if problems := [problem for problem in pool.map(self._check, self.manifest.shards) if problem]:
                raise CheckpointError(f"nothing was loaded, as {'; '.join(problems)}")

    def _check(self, shard: Shard) -> str | None:
        path = self.folder / shard.file
        if not path.is_file():
            return f"{path} is missing"
        if (size := path.stat().st_size) != shard.bytes:
            return f"{path} has {size} bytes instead of {shard.bytes}"
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != shard.sha256:
                return f"{path} has been altered: its checksum differs"
        try:
            with safe_open(path, "pt") as opened:
                shapes = {key: opened.get_slice(key).get_shape() for key in opened.keys()}  # noqa: SIM118
        except SafetensorError as error:
            return f"{path} cannot be read: {error}"
        for stored in self._stored_in[shard.file]:
            shape = [*stored.shape, 2] if stored.dtype.startswith("complex") else stored.shape
            if shapes.get(stored.key) != shape:
                return f"{path} does not hold {stored.key} as the manifest says"
        return None

    def fetch(self, name: str) -> torch.Tensor:
        """On the CPU, in memory of its own."""
        stored = self.manifest.tensors[name]
        tensor: torch.Tensor = self._open(stored.file).get_tensor(stored.key).clone()
        return torch.view_as_complex(tensor) if stored.dtype.startswith("complex") else tensor
