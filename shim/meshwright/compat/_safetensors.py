"""Lets safetensors open a file onto the device. Its compiled code knows a fixed list of them."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

import torch

from meshwright._imports import when_imported
from meshwright.device import _cuda


def install() -> None:
    when_imported("safetensors", _replace_safe_open)


class _Moved:
    """An open file, or a slice of one of its tensors, that gives on the device what it reads on the CPU."""

    def __init__(self, source: object, device: torch.device) -> None:
        self._source: Any = source
        self._device = device

    def __getattr__(self, name: str) -> object:
        return getattr(self._source, name)


class _Slice(_Moved):
    def __getitem__(self, index: object) -> object:
        return self._source[index].to(self._device)


class _File(_Moved):
    def __enter__(self) -> Self:
        self._source.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self._source.__exit__(*details)

    def get_tensor(self, name: str) -> object:
        return self._source.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, object]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._source.get_slice(name), self._device)


def _as_mesh(device: object) -> torch.device | None:
    """A bare number is a GPU's."""
    name = _cuda.translate(f"cuda:{device}" if isinstance(device, int) else str(device))
    return torch.device(name) if name.partition(":")[0] == "mesh" else None


def _replace_safe_open(safetensors: ModuleType) -> None:
    plain: Callable[..., object] = safetensors.safe_open

    class safe_open:
        def __new__(cls, filename: object, framework: str, device: object = "cpu", **options: object) -> Any:  # noqa: ANN401
            if framework in ("pt", "torch", "pytorch") and (mesh := _as_mesh(device)):
                return _File(plain(filename, framework, "cpu", **options), mesh)
            return plain(filename, framework, device, **options)

    # Some may have imported the name before PyTorch. Their dictionaries are read directly, as a lazy module would load.
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType):
            names = object.__getattribute__(module, "__dict__")
            if names.get("safe_open") is plain:
                names["safe_open"] = safe_open
