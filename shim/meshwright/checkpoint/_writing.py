"""Writes a checkpoint: the workers their pieces of what is on the device, and this process the rest."""

import contextlib
import hashlib
import json
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from meshwright.checkpoint import _state_tree
from meshwright.checkpoint._folder import Draft
from meshwright.checkpoint._manifest import Manifest, Part, Shard, Stored, whole_region

SHARD_BYTES = 64 << 20
# A load checks each shard on one worker, so even one rank's pieces go into several.
WORKER_SHARD_BYTES = 1 << 30
THREADS = 4

Tensors = dict[str, torch.Tensor]


class Writing:
    """The values on the device are fixed once it has been made, and with `copies` all the others too."""

    def __init__(self, state: object, folder: Path, copies: bool) -> None:
        self._folder = folder
        self._contents = _state_tree.Contents()
        self._tree = _state_tree.flatten(state, self._contents)
        tensors, self._contents.tensors = self._contents.tensors, {}
        first_names: dict[object, str] = {}
        self._entries = {
            name: Stored(first_names.setdefault(_identity(tensor), name), _dtype_name(tensor), list(tensor.shape), [])
            for name, tensor in tensors.items()
        }
        distinct = {name: tensors[name] for name in first_names.values()}
        with contextlib.ExitStack() as cleanup:
            self._draft = Draft(folder, cleanup)
            resident = _resident_values(distinct)
            self._own = {
                name: _on_host(tensor) if copies else tensor
                for name, tensor in distinct.items()
                if name not in resident
            }
            self._workers = None
            if resident:
                from meshwright import _recorder

                place = os.fsencode(self._draft.folder), self._draft.stem, self._draft.mode, WORKER_SHARD_BYTES
                self._workers = _recorder.begin_save(*place, list(resident), list(resident.values()))
                cleanup.callback(
                    setattr, self, "_workers", None
                )  # The job keeps its journal for as long as that lives.
                if not copies:
                    _recorder.drain()  # An error in an earlier step is raised as itself.
            self._cleanup = cleanup.pop_all()

    def finish(self) -> None:
        with self._cleanup:
            shards, parts = _write_shards(self._draft, self._own)
            self._own = {}
            written = self._await_workers()
            shards += [Shard(**shard) for shard in written["shards"]]
            parts |= {key: [Part(**part) for part in places] for key, places in written["parts"].items()}
            for entry in self._entries.values():
                entry.parts.extend(parts[entry.key])
            self._draft.commit(Manifest(shards, self._entries, self._tree, self._contents.files))

    def _await_workers(self) -> dict[str, Any]:
        if self._workers is None:
            return {"shards": [], "parts": {}}
        try:
            while (text := self._workers.finish()) is None:
                pass
        except RuntimeError as error:
            raise OSError(f"nothing was saved in {self._folder}: {error}") from None
        written: dict[str, Any] = json.loads(text)
        return written


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _identity(tensor: torch.Tensor) -> object:
    view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.untyped_storage()._cdata, view


def _resident_values(tensors: Tensors) -> Tensors:
    """Those that the workers hold, or are about to compute."""
    on_device = {name: tensor for name, tensor in tensors.items() if tensor.device.type == "mesh" and tensor.numel()}
    if not on_device:
        return {}
    from meshwright import _recorder

    return {
        name: _recorder.as_value(tensor.detach().resolve_conj().resolve_neg())
        for name, tensor in on_device.items()
        if _recorder.computes() and not _recorder.is_in_script(tensor)
    }


def _write_shards(draft: Draft, tensors: Tensors) -> tuple[list[Shard], dict[str, list[Part]]]:
    """This thread copies the tensors, while others write the shards that it has filled."""
    parts: dict[str, list[Part]] = {}
    groups: list[tuple[str, Tensors]] = []
    room = 0
    for name, tensor in tensors.items():
        if not groups or (tensor.nbytes > room and room < SHARD_BYTES):
            groups.append((f"{draft.stem}-{len(groups):05}.safetensors", {}))
            room = SHARD_BYTES
        room -= tensor.nbytes
        groups[-1][1][name] = tensor
        parts[name] = [Part(groups[-1][0], whole_region(list(tensor.shape)))]

    shards: list[Shard] = []
    with ThreadPoolExecutor(THREADS) as pool:
        writing: deque[Future[Shard]] = deque()
        for file, group in groups:
            if len(writing) == THREADS:
                shards.append(writing.popleft().result())
            task = draft.folder / file, {key: _on_host(group[key]) for key in group}, draft.mode
            try:
                writing.append(pool.submit(_write_shard, *task))
            except RuntimeError:  # Python starts no thread once the script has ended.
                shards.append(_write_shard(*task))
        shards += (shard.result() for shard in writing)
    return shards, parts


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().resolve_conj().resolve_neg().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return torch.view_as_real(copy) if copy.is_complex() else copy


def _write_shard(path: Path, tensors: Tensors, mode: int) -> Shard:
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    path.chmod(mode)  # safetensors ignores the umask.
    with path.open("rb") as file:
        os.fsync(file.fileno())
        return Shard(path.name, path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())
