"""Stand-ins for the `pickle_module` of `torch.save` and `torch.load`, which turn the device into the CPU and back.

PyTorch pickles a storage as ("storage", type, key, location, ...). The device itself is pickled as
`torch.device(torch.device("cpu"))`: the CPU to plain PyTorch, and a form that it never writes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import _weights_only_unpickler

from meshwright._patches import wrap, wrapped

# The legacy format has no room for a record, but its keys may be any text.
_MARK = "@mesh"

# Tells, by its key, whether a storage of the file that is being loaded was on the device.
_WAS_ON_DEVICE: ContextVar[Callable[[object], bool] | None] = ContextVar("was_on_device", default=None)


class _PickleModule:
    def __init__(self, plain: object) -> None:
        self.plain: Any = plain

    def __getattr__(self, name: str) -> object:
        return getattr(self.plain, name)


class _CallOfDevice:
    def __init__(self, argument: object) -> None:
        self._argument = argument

    def __reduce__(self) -> tuple[object, tuple[object]]:
        return torch.device, (self._argument,)


class Portable(_PickleModule):
    """For one `torch.save`. Afterwards `keys` holds those of the storages that were on the device."""

    def __init__(self, plain: object) -> None:
        super().__init__(plain)
        self.keys: dict[str, None] = {}
        self.names_device = False
        portable = self

        class Pickler(self.plain.Pickler):  # type: ignore[name-defined, misc]
            def __init_subclass__(cls) -> None:
                cls.persistent_id = wrapped(
                    cls.persistent_id, lambda identify, *args: portable._relabel(identify(*args))
                )

            def reducer_override(self, value: object) -> object:
                if type(value) is torch.device and value.type == "mesh":
                    portable.names_device = True
                    indexed = _CallOfDevice("cpu")
                    return torch.device, (_CallOfDevice(indexed) if value.index is None else indexed,)
                inherited = getattr(super(), "reducer_override", None)
                return inherited(value) if inherited else NotImplemented

        self.Pickler = Pickler

    def _relabel(self, identity: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        if identity is None or identity[0] != "storage" or identity[3].partition(":")[0] != "mesh":
            return identity
        self.keys[identity[2]] = None
        return (*identity[:2], self._written_key(identity[2]), "cpu", *identity[4:])

    def _written_key(self, key: str) -> str:
        return key


class PortableLegacy(Portable):
    def dump(self, value: object, *args: object, **options: object) -> None:
        """Beside the object itself, the format pickles one list: that of the keys."""
        self.plain.dump(list(map(self._written_key, value)) if isinstance(value, list) else value, *args, **options)

    def _written_key(self, key: str) -> str:
        return key + _MARK if key in self.keys else key


def is_marked(key: object) -> bool:
    return isinstance(key, str) and key.endswith(_MARK)


class _Restoring(_PickleModule):
    def __init__(self, plain: object) -> None:
        super().__init__(plain)

        class Unpickler(self.plain.Unpickler):  # type: ignore[name-defined, misc]
            def find_class(self, module: str, name: str) -> object:
                return _make_device if (module, name) == ("torch", "device") else super().find_class(module, name)

        wrap(Unpickler, "load", _unpickle)
        self.Unpickler = Unpickler


@contextlib.contextmanager
def restoring(plain: object, was_on_device: Callable[[object], bool] | None) -> Iterator[object]:
    """Gives the pickle module for one `torch.load`. Without `was_on_device`, the file is left as it is."""
    token = _WAS_ON_DEVICE.set(was_on_device)
    try:
        if was_on_device and plain is _weights_only_unpickler:
            _adapt_weights_only()
        yield _Restoring(plain) if was_on_device and plain is not _weights_only_unpickler else plain
    finally:
        _WAS_ON_DEVICE.reset(token)


@functools.cache
def _adapt_weights_only() -> None:
    """In place, as PyTorch's safety checks know this module by its identity."""
    wrap(_weights_only_unpickler.Unpickler, "load", _unpickle)
    _weights_only_unpickler._get_allowed_globals()["torch.device"] = _make_device


def _unpickle(plain: Callable[[object], object], unpickler: Any) -> object:  # noqa: ANN401
    was_on_device = _WAS_ON_DEVICE.get()
    load_storage = getattr(unpickler, "persistent_load", None)
    if was_on_device and load_storage:

        def load_relabelled(identity: object) -> object:
            if isinstance(identity, tuple) and identity[0] == "storage" and was_on_device(identity[2]):
                identity = (*identity[:3], "mesh:0", *identity[4:])
            return load_storage(identity)

        unpickler.persistent_load = load_relabelled
    return plain(unpickler)


def _make_device(*args: Any) -> torch.device:  # noqa: ANN401
    if args and isinstance(args[0], torch.device):
        return torch.device("mesh:0" if args[0].type == "cpu" else "mesh")
    return torch.device(*args)
