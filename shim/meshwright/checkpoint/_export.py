"""`meshwright export`: one model of a checkpoint as a folder of safetensors files, written a few rows at a time."""

import argparse
import contextlib
import fcntl
import itertools
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from meshwright.checkpoint._folder import locked
from meshwright.checkpoint._manifest import CheckpointError, Manifest
from meshwright.checkpoint._reading import LENGTH_BYTES, Box, Reader, safetensors_name
from meshwright.checkpoint._state_tree import name_of, shown, tag_of

INDEX = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9
CHUNK_BYTES = 16 << 20
DTYPES = ("float16", "bfloat16", "float32", "float64")


def _models_in(node: object, path: tuple[object, ...] = ()) -> Iterator[tuple[str, dict[str, str]]]:
    """Each dict with tensors: its path, and the name of each in the manifest."""
    if not isinstance(node, dict) or (tag := tag_of(node)) not in ("dict", "list", "tuple"):
        return
    items = node[tag] if tag == "dict" else list(enumerate(node[tag]))
    if names := {key: item["tensor"] for key, item in items if isinstance(key, str) and tag_of(item) == "tensor"}:
        yield name_of(path), names
    for key, item in items:
        yield from _models_in(item, (*path, key))


def _choose(manifest: Manifest, entry: str | None) -> tuple[str, dict[str, str]]:
    """Of tied tensors only the first is kept, as `save_pretrained` does."""
    models = dict(_models_in(manifest.state))
    entry = entry or (name_of(()) if list(models) == [name_of(())] else "model")
    if entry not in models:
        known = ", ".join(shown((path,)) for path in itertools.islice(models, 8)) or "none"
        raise CheckpointError(f"the checkpoint has no model under {entry!r}. Those that --entry can name are: {known}")
    names = {key.replace("_orig_mod.", ""): name for key, name in models[entry].items()}
    if all(key.startswith("module.") for key in names):
        names = {key.removeprefix("module."): name for key, name in names.items()}
    first: dict[str, str] = {}
    return entry, {key: name for key, name in names.items() if first.setdefault(manifest.tensors[name].key, key) == key}


def _chunks(shape: list[int], item_bytes: int) -> Iterator[Box]:
    """They follow each other in the dense tensor."""
    if math.prod(shape) * item_bytes <= CHUNK_BYTES:
        yield [(0, size) for size in shape]
        return
    step = max(CHUNK_BYTES // (math.prod(shape[1:]) * item_bytes), 1)
    for start in range(0, shape[0], step):
        for rest in _chunks(shape[1:], item_bytes):
            yield [(start, min(start + step, shape[0])), *rest]


def _write_shard(path: Path, reader: Reader, names: dict[str, str], likes: dict[str, torch.Tensor]) -> None:
    """safetensors' own writer wants every tensor whole in memory."""
    likes = dict(sorted(likes.items(), key=lambda entry: -entry[1].itemsize))  # So each is aligned.
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, like in likes.items():
        places = [end, end := end + like.nbytes]
        header[key] = {"dtype": safetensors_name(like.dtype), "shape": list(like.shape), "data_offsets": places}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        for key, like in likes.items():
            for box in _chunks(list(like.shape), reader.describe(names[key]).itemsize):
                file.write(reader.fetch(names[key], box).to(like.dtype).view(-1).view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())


def _write_model(folder: Path, reader: Reader, names: dict[str, str], likes: dict[str, torch.Tensor]) -> None:
    groups: list[dict[str, torch.Tensor]] = []
    room = 0
    for key, like in likes.items():
        if not groups or like.nbytes > room:
            groups.append({})
            room = SHARD_BYTES
        groups[-1][key] = like
        room -= like.nbytes
    weight_map: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors"
        _write_shard(folder / file, reader, names, group)
        weight_map |= dict.fromkeys(group, file)
    index = {"metadata": {"total_size": sum(like.nbytes for like in likes.values())}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def export(checkpoint: Path, folder: Path, entry: str | None, dtype: str | None) -> None:
    for file in (*folder.glob("*.safetensors"), *folder.glob(INDEX)):
        raise CheckpointError(
            f"{folder} has weights already, such as {file.name}. Remove them, or name another folder."
        )
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(locked(checkpoint, fcntl.LOCK_SH))
        reader = Reader(checkpoint)
        entry, names = _choose(reader.manifest, entry)
        reader.verify()
        likes = {key: reader.describe(name) for key, name in names.items()}
        if dtype:
            likes |= {key: like.to(getattr(torch, dtype)) for key, like in likes.items() if like.is_floating_point()}
        folder.mkdir(parents=True, exist_ok=True)
        drafts = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder)))
        _write_model(drafts, reader, names, likes)
        texts = reader.manifest.files.get(entry, {})
        if "config.json" in texts:
            real = next((like.dtype for like in likes.values() if like.is_floating_point()), torch.float32)
            config = json.loads(texts["config.json"]) | {"dtype": str(real).removeprefix("torch.")}
            (drafts / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        if "generation_config.json" in texts:
            (drafts / "generation_config.json").write_text(texts["generation_config.json"])
        for file in sorted(drafts.iterdir(), key=lambda file: file.name == INDEX):
            if not (folder / file.name).exists():
                file.rename(folder / file.name)
    print(f"Wrote {len(likes)} tensors to {folder}.")
    if not (folder / "config.json").exists():
        print("The checkpoint has no config.json for them. For from_pretrained, copy the model's own there.")


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser("meshwright export", description="Writes a checkpoint's model as safetensors.")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", type=Path, help="a folder that mw.save has written")
    parser.add_argument("folder", metavar="DIR", type=Path, help="where from_pretrained is to find the model")
    parser.add_argument("--entry", help="the model's dotted path in the saved state (default: model)")
    parser.add_argument("--dtype", choices=DTYPES, help="for floating-point tensors (default: as saved)")
    try:
        export(**vars(parser.parse_args(words)))
    except (CheckpointError, OSError, ValueError) as error:
        print(f"meshwright: {error}", file=sys.stderr)
        return 1
    return 0
