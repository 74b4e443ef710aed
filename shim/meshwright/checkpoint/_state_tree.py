"""Turns a script's nested state into a manifest's tree and named tensors, and back. Nothing is pickled."""

import base64
import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from meshwright._tensors import local_of
from meshwright.checkpoint._manifest import DEEPEST, MAPPINGS, SEQUENCES, TENSORS

Path = tuple[object, ...]


@dataclass
class Contents:
    """What a state holds besides its nesting, by dotted path."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    files: dict[str, dict[str, str]] = field(default_factory=dict)


def name_of(path: Path) -> str:
    return ".".join(map(str, path)) or "state"


def shown(path: Path) -> str:
    """For a message, in which a name must not steer the terminal."""
    return name if (name := name_of(path)).isprintable() else repr(name)


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this PyTorch has no dtype {name!r}")
    return dtype


def flatten(value: Any, contents: Contents, path: Path = ()) -> Any:  # noqa: ANN401
    """Returns the tree, and adds to `contents`."""
    numpy = sys.modules.get("numpy")
    if len(path) > DEEPEST:
        raise ValueError(f"mw.save: {shown(path[:4])} is nested more than {DEEPEST} deep, or holds itself")
    if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        return {"array": _add(torch.from_numpy(value.copy()), contents.tensors, path)}
    if numpy and isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not (value.is_meta or value.is_quantized):
        return {"tensor": _add(local_of(value), contents.tensors, path)}
    if isinstance(value, torch.Tensor) and value.is_sparse:
        parts = {"indices": value._indices(), "values": value._values(), "shape": list(value.shape)}
        return {"sparse": [flatten(part, contents, (*path, name)) for name, part in parts.items()]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype | torch.device):
        return {"dtype" if isinstance(value, torch.dtype) else "device": str(value).removeprefix("torch.")}
    if is_stateful(value):
        if files := _configuration_of(value):
            contents.files[name_of(path)] = files
        return flatten(value.state_dict(), contents, path)
    if isinstance(value, Mapping):
        pairs = [[flatten(key, contents, (*path, "key")), flatten(value[key], contents, (*path, key))] for key in value]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return {kind.__name__: [flatten(item, contents, (*path, index)) for index, item in enumerate(value)]}
    raise TypeError(
        f"mw.save cannot store {shown(path)}, which is a {type(value).__name__}. It stores dense and COO tensors, "
        "NumPy arrays, numbers, strings, bytes, dicts, lists, tuples, sets, and objects that have a state_dict."
    )


def _configuration_of(value: object) -> dict[str, str]:
    """What `from_pretrained` needs besides the weights of a Hugging Face model, which may be compiled or wrapped."""
    models = sys.modules.get("transformers.modeling_utils")
    model = getattr(value, "_orig_mod", value)
    model = (
        model.module if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel) else model
    )
    if models is None or not isinstance(model, models.PreTrainedModel):
        return {}
    try:
        config = json.loads(model.config.to_json_string()) | {
            "architectures": [type(model).__name__.removeprefix("FSDP")]
        }
        generation = (
            {"generation_config.json": model.generation_config.to_json_string()} if model.can_generate() else {}
        )
    except (AttributeError, TypeError, ValueError):  # The script has put something there that is no JSON.
        return {}
    return {"config.json": json.dumps(config, indent=2)} | generation


def _add(tensor: torch.Tensor, tensors: dict[str, torch.Tensor], path: Path) -> str:
    name = name_of(path)
    while name in tensors or name == "__metadata__":
        name += "'"
    tensors[name] = tensor
    return name


def tag_of(node: object) -> str | None:
    return next(iter(node)) if isinstance(node, dict) else None


def unflatten(node: Any, fetch: Callable[[str, str], object]) -> Any:  # noqa: ANN401
    """`fetch` gets the tag and the name of each tensor and array."""
    tag = tag_of(node)
    if tag is None:
        return node
    content = node[tag]
    if tag in TENSORS:
        return fetch(tag, content)
    if tag in MAPPINGS:
        pairs = {unflatten(key, fetch): unflatten(item, fetch) for key, item in content}
        return Counter(pairs) if tag == "counter" else pairs
    if tag == "sparse":
        indices, values, shape = (unflatten(item, fetch) for item in content)
        is_checked = indices.is_cpu and values.is_cpu  # The workers check theirs when they use them.
        return torch.sparse_coo_tensor(indices, values, shape, device=values.device, check_invariants=is_checked)
    if tag in SEQUENCES:
        return {"list": list, "tuple": tuple, "set": set}[tag](unflatten(item, fetch) for item in content)
    readers: dict[str, Callable[[str], object]] = {
        "float": float,
        "bytes": base64.b64decode,
        "dtype": dtype_named,
        "device": torch.device,
    }
    return readers[tag](content)
