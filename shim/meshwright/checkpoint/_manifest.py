"""A checkpoint's manifest: its shards, where each tensor lies, and the nesting of the state. It needs no PyTorch."""

import json
import re
from dataclasses import asdict, dataclass
from typing import Any

NAME = "manifest.json"
FORMAT = "meshwright-checkpoint"
VERSION = 1
SHARD_NAME = re.compile(r"shard-[0-9a-f]{12}-[0-9]{5,9}\.safetensors")
DEEPEST = 64
SEQUENCES = ("list", "tuple", "set")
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


@dataclass(frozen=True)
class Stored:
    """Tied tensors have the same file and key. A complex one is stored as pairs of reals."""

    file: str
    key: str
    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class Manifest:
    shards: list[Shard]
    tensors: dict[str, Stored]
    # A plain JSON value, or an object with one of the tags above as its only key.
    state: Any

    def text(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1, allow_nan=False) + "\n"


def parse(data: bytes, source: str) -> Manifest:
    """Raises CheckpointError, and nothing else, for any data that `Manifest.text` could not have given."""
    try:
        whole = json.loads(data)
        _expect(isinstance(whole, dict) and whole.get("format") == FORMAT, "it is not a Meshwright checkpoint's")
        if whole["version"] != VERSION:
            raise CheckpointError(f"{source} has version {whole['version']!r}, and this Meshwright reads {VERSION}")
        manifest = Manifest(
            [Shard(**shard) for shard in whole["shards"]],
            {name: Stored(**stored) for name, stored in whole["tensors"].items()},
            whole["state"],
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
        _expect(sized and named and stored.file in files, f"the entry of {name!r} is malformed")
    _check_state(manifest.state, manifest, 0)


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
