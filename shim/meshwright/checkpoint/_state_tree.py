"""Turns a script's nested state into a manifest's tree and named tensors, and back. Nothing is pickled."""

import base64
import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from meshwright.checkpoint._manifest import DEEPEST, MAPPINGS, SEQUENCES, TENSORS

Path = tuple[object, ...]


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


def flatten(value: Any, tensors: dict[str, torch.Tensor], path: Path = ()) -> Any:  # noqa: ANN401
    """Returns the tree, and adds to `tensors`."""
    numpy = sys.modules.get("numpy")
    if len(path) > DEEPEST:
        raise ValueError(f"mw.save: {shown(path[:4])} is nested more than {DEEPEST} deep, or holds itself")
    if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        return {"array": _add(torch.from_numpy(value.copy()), tensors, path)}
    if numpy and isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not (value.is_meta or value.is_quantized):
        return {"tensor": _add(value, tensors, path)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype | torch.device):
        return {"dtype" if isinstance(value, torch.dtype) else "device": str(value).removeprefix("torch.")}
    if is_stateful(value):
        return flatten(value.state_dict(), tensors, path)
    if isinstance(value, Mapping):
        pairs = [[flatten(key, tensors, (*path, "key")), flatten(value[key], tensors, (*path, key))] for key in value]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return {kind.__name__: [flatten(item, tensors, (*path, index)) for index, item in enumerate(value)]}
    raise TypeError(
        f"mw.save cannot store {shown(path)}, which is a {type(value).__name__}. It stores dense tensors, NumPy "
        "arrays, numbers, strings, bytes, dicts, lists, tuples, sets, and objects that have a state_dict."
    )


def _add(tensor: torch.Tensor, tensors: dict[str, torch.Tensor], path: Path) -> str:
    name = name_of(path)
    while name in tensors or name == "__metadata__":
        name += "'"
    tensors[name] = tensor
    return name


def tag_of(node: object) -> str | None:
    return next(iter(node)) if isinstance(node, dict) else None


def unflatten(node: Any, fetch: Callable[[str], torch.Tensor]) -> Any:  # noqa: ANN401
    tag = tag_of(node)
    if tag is None:
        return node
    content = node[tag]
    if tag in TENSORS:
        return fetch(content) if tag == "tensor" else fetch(content).numpy()
    if tag in MAPPINGS:
        pairs = {unflatten(key, fetch): unflatten(item, fetch) for key, item in content}
        return Counter(pairs) if tag == "counter" else pairs
    if tag in SEQUENCES:
        return {"list": list, "tuple": tuple, "set": set}[tag](unflatten(item, fetch) for item in content)
    readers: dict[str, Callable[[str], object]] = {
        "float": float,
        "bytes": base64.b64decode,
        "dtype": dtype_named,
        "device": torch.device,
    }
    return readers[tag](content)
