"""A checkpoint's manifest: its shards, where each tensor lies, and the nesting of the state. It needs no PyTorch."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

NAME = "manifest.json"
FORMAT = "meshwright-checkpoint"
VERSION = 2  # Version 1 has neither tensors in parts nor `files`.
SHARD_NAME = re.compile(r"shard-[0-9a-f]{12}-[0-9]{5,9}(-[0-9]{1,9}){0,2}\.safetensors")
DEEPEST = 64
SEQUENCES = ("list", "tuple", "set", "sparse")
MAPPINGS = ("dict", "counter")
TENSORS = ("tensor", "array")
TEXTS = ("float", "bytes", "dtype", "device")


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, or does not fit the state that it is to be loaded into."""


@dataclass(frozen=True)
class Shard:
    file: str
    bytes: int
    sha256: str


Region = list[list[list[int]]]  # For each dimension, ascending ranges of indices: a start, and the end after it.


@dataclass(frozen=True)
class Part:
    """Some of a tensor's elements, as a dense tensor in that shard."""

    file: str
    region: Region

    @property
    def shape(self) -> list[int]:
        return [sum(end - start for start, end in ranges) for ranges in self.region]


def whole_region(shape: list[int]) -> Region:
    return [[[0, size]] if size else [] for size in shape]


@dataclass(frozen=True)
class Stored:
    """Each part has the key in its shard, which tied tensors share. A complex tensor is stored as pairs of reals."""

    key: str
    dtype: str
    shape: list[int]
    parts: list[Part]

    def entry(self) -> dict[str, object]:
        places = {"file": self.parts[0].file} if len(self.parts) == 1 else {"parts": list(map(vars, self.parts))}
        return {"key": self.key, "dtype": self.dtype, "shape": self.shape, **places}

    @classmethod
    def of_entry(cls, entry: dict[str, Any]) -> "Stored":
        parts = (
            entry["parts"] if "parts" in entry else [{"file": entry["file"], "region": whole_region(entry["shape"])}]
        )
        return cls(entry["key"], entry["dtype"], entry["shape"], [Part(**part) for part in parts])


@dataclass(frozen=True)
class Manifest:
    shards: list[Shard]
    tensors: dict[str, Stored]
    # A plain JSON value, or an object with one of the tags above as its only key.
    state: Any
    # By the path of a Hugging Face model: its configuration files, by their names.
    files: dict[str, dict[str, Any]]

    def text(self) -> str:
        whole = {"format": FORMAT, "version": VERSION, "shards": list(map(vars, self.shards))}
        tensors = {name: stored.entry() for name, stored in self.tensors.items()}
        return (
            json.dumps(whole | {"tensors": tensors, "state": self.state, "files": self.files}, allow_nan=False) + "\n"
        )


def parse(data: bytes, source: str) -> Manifest:
    """Raises CheckpointError, and nothing else, for any data that `Manifest.text` could not have given."""
    try:
        whole = json.loads(data)
        _expect(isinstance(whole, dict) and whole.get("format") == FORMAT, "it is not a Meshwright checkpoint's")
        if (version := whole["version"]) not in (1, VERSION):
            raise CheckpointError(f"{source} has version {version!r}, and this Meshwright reads 1 and {VERSION}")
        manifest = Manifest(
            [Shard(**shard) for shard in whole["shards"]],
            {name: Stored.of_entry(stored) for name, stored in whole["tensors"].items()},
            whole["state"],
            whole.get("files", {}),
        )
        _check(manifest)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{source} is damaged: {error}") from None
    return manifest


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _check(manifest: Manifest) -> None:
    for shard in manifest.shards:
        _expect(SHARD_NAME.fullmatch(shard.file), f"{shard.file!r} is no shard's name")
        _expect(isinstance(shard.bytes, int) and isinstance(shard.sha256, str), f"{shard.file} has no checksum")
    files = {shard.file for shard in manifest.shards}
    for name, stored in manifest.tensors.items():
        sized = isinstance(stored.shape, list) and all(isinstance(size, int) and size >= 0 for size in stored.shape)
        named = isinstance(stored.key, str) and isinstance(stored.dtype, str)
        placed = sized and all(part.file in files for part in stored.parts) and _is_covered(stored)
        _expect(named and placed, f"the entry of {name!r} is malformed")
    for texts in manifest.files.values():
        _expect(all(isinstance(text, str) for text in texts.values()), "a model's configuration is malformed")
    _check_state(manifest.state, manifest, 0)


def _is_covered(stored: Stored) -> bool:
    for part in stored.parts:
        for ranges, size in zip(part.region, stored.shape, strict=True):
            bounds = [0, *(bound for start, end in ranges for bound in (start, end)), size]
            if not all(isinstance(bound, int) for bound in bounds) or bounds != sorted(bounds):
                return False
    distinct = 0 < len({repr(part.region) for part in stored.parts}) == len(stored.parts)
    return distinct and sum(math.prod(part.shape) for part in stored.parts) == math.prod(stored.shape)


def _check_state(node: object, manifest: Manifest, depth: int) -> None:
    _expect(depth <= DEEPEST and not isinstance(node, list), "its state is malformed")
    if not isinstance(node, dict):
        return
    ((tag, content),) = node.items()
    if tag in TENSORS:
        _expect(content in manifest.tensors, f"it lists no tensor {content!r}")
    elif tag in TEXTS:
        _expect(isinstance(content, str), f"a {tag} is malformed")
    else:
        _expect(tag in SEQUENCES + MAPPINGS and isinstance(content, list), f"its state holds a {tag!r}")
        for item in content:
            _expect(tag in SEQUENCES or (isinstance(item, list) and len(item) == 2), f"a {tag} is malformed")
            for child in [item] if tag in SEQUENCES else item:
                _check_state(child, manifest, depth + 1)
