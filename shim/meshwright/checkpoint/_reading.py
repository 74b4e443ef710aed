"""Checks a checkpoint's shards, and puts tensors together from their parts: in this process, or on the workers."""

import functools
import hashlib
import itertools
import json
import math
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from meshwright.checkpoint import _manifest
from meshwright.checkpoint._manifest import CheckpointError, Part, Shard, Stored
from meshwright.checkpoint._state_tree import dtype_named

if TYPE_CHECKING:
    from meshwright._recorder import UserFile

THREADS = 4
# Anything smaller is read here sooner than the workers could be asked.
FEWEST_WORKER_BYTES = 1 << 17
LENGTH_BYTES = 8  # Before the header of a safetensors file.

Box = list[tuple[int, int]]  # For each dimension, a start and the end after it.


@functools.cache
def safetensors_name(dtype: torch.dtype) -> str:
    return str(json.loads(save({"any": torch.empty(0, dtype=dtype)})[LENGTH_BYTES:])["any"]["dtype"])


class Reader:
    """Made only if every shard has its size, and holds the tensors that the manifest lists."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        file = folder / _manifest.NAME
        if not file.exists():
            raise FileNotFoundError(f"{folder} holds no checkpoint: it has no {_manifest.NAME}")
        self.manifest = _manifest.parse(file.read_bytes(), str(file))
        self._parts_in: dict[str, list[tuple[Stored, Part]]] = {shard.file: [] for shard in self.manifest.shards}
        for stored in self.manifest.tensors.values():
            for part in stored.parts:
                self._parts_in[part.file].append((stored, part))
        self._offsets: dict[tuple[str, str], int] = {}
        self._for_workers: dict[str, UserFile] = {}
        _refuse(map(self._read_header, self.manifest.shards))

    def _read_header(self, shard: Shard) -> str | None:
        path = self.folder / shard.file
        if not path.is_file():
            return f"{path} is missing"
        if (size := path.stat().st_size) != shard.bytes:
            return f"{path} has {size} bytes instead of {shard.bytes}"
        try:
            safe_open(path, "numpy")  # It checks the header, but does not tell where the tensors lie.
        except SafetensorError as error:
            return self._compare(shard, None) or f"{path} cannot be read: {error}"
        with path.open("rb") as file:
            length = int.from_bytes(file.read(LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
        for stored, part in self._parts_in[shard.file]:
            if not _matches(entry := header.get(stored.key, {}), stored, part):
                return self._compare(shard, None) or f"{path} does not hold {stored.key} as the manifest says"
            self._offsets[shard.file, stored.key] = LENGTH_BYTES + length + entry["data_offsets"][0]
        return None

    def verify(self, on_workers: bool = False) -> None:
        """Compares every shard's checksum. `fetch_to_device` needs it to have been done on the workers."""
        shards = self.manifest.shards
        digests: dict[Shard, str] = {}
        if on_workers:
            from meshwright import _recorder

            large = [shard for shard in shards if shard.bytes >= FEWEST_WORKER_BYTES]
            self._for_workers = {each.file: _recorder.UserFile(os.fsencode(self.folder / each.file)) for each in shards}
            files = [self._for_workers[shard.file] for shard in large]
            digests = dict(zip(large, _recorder.digest_files(files) if files else [], strict=False))
        with ThreadPoolExecutor(THREADS) as pool:
            _refuse(pool.map(self._compare, shards, map(digests.get, shards)))

    def close(self) -> None:
        self._for_workers = {}

    def _compare(self, shard: Shard, digest: str | None) -> str | None:
        path = self.folder / shard.file
        if not digest:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        return None if digest == shard.sha256 else f"{path} has been altered: its checksum differs"

    def describe(self, name: str) -> torch.Tensor:
        """On the meta device."""
        stored = self.manifest.tensors[name]
        return torch.empty(stored.shape, dtype=dtype_named(stored.dtype), device="meta")

    def fetch(self, name: str, box: Box | None = None) -> torch.Tensor:
        """On the CPU, in memory of its own."""
        stored = self.manifest.tensors[name]
        box = box or [(0, size) for size in stored.shape]
        result = torch.empty([end - start for start, end in box], dtype=dtype_named(stored.dtype), device="cpu")
        for part in stored.parts if result.numel() else []:
            overlaps = [list(_overlaps(ranges, wanted)) for ranges, wanted in zip(part.region, box, strict=True)]
            if all(overlaps):
                source = self._map(stored, part, result.dtype)
                for pairs in itertools.product(*overlaps):
                    result[tuple(pair[1] for pair in pairs)] = source[tuple(pair[0] for pair in pairs)]
        return result

    def _map(self, stored: Stored, part: Part, dtype: torch.dtype) -> torch.Tensor:
        offset, count = self._offsets[part.file, stored.key], math.prod(part.shape)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        with (self.folder / part.file).open("rb") as file:
            memory = mmap.mmap(
                file.fileno(), lead + count * dtype.itemsize, offset=offset - lead, access=mmap.ACCESS_COPY
            )
        return torch.frombuffer(memory, dtype=dtype, count=count, offset=lead).view(part.shape)

    def fetch_to_device(self, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A small tensor comes on the CPU instead, and so does one for which the workers have no room."""
        from meshwright import _recorder

        stored, like = self.manifest.tensors[name], self.describe(name)
        if like.nbytes < FEWEST_WORKER_BYTES:
            return self.fetch(name)
        parts = [
            (self._for_workers[part.file], self._offsets[part.file, stored.key], _as_runs(part))
            for part in stored.parts
        ]
        loaded = _recorder.load_parts(like, dtype or like.dtype, parts)
        return self.fetch(name) if loaded is None else loaded


def _refuse(problems: Iterator[str | None]) -> None:
    if found := [problem for problem in problems if problem]:
        raise CheckpointError(f"nothing was loaded, as {'; '.join(found)}")


def _matches(entry: dict[str, Any], stored: Stored, part: Part) -> bool:
    try:
        dtype = dtype_named(stored.dtype)
        shape, real = ([*part.shape, 2], dtype.to_real()) if dtype.is_complex else (part.shape, dtype)
        return (entry["shape"], entry["dtype"]) == (shape, safetensors_name(real))
    except (KeyError, ValueError):
        return False


def _overlaps(ranges: list[list[int]], wanted: tuple[int, int]) -> Iterator[tuple[slice, slice]]:
    """Along one dimension: where each common stretch lies in the part, and where in what is wanted."""
    before = 0
    for start, end in ranges:
        if (low := max(start, wanted[0])) < (high := min(end, wanted[1])):
            yield slice(before + low - start, before + high - start), slice(low - wanted[0], high - wanted[0])
        before += end - start


def _as_runs(part: Part) -> list[int]:
    numbers = []
    for ranges in part.region:
        numbers += [len(ranges), *(number for start, end in ranges for number in (start, end - start))]
    return numbers
