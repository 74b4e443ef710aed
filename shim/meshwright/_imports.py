"""Patches other libraries when the script imports them, so that Meshwright need not import them itself."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_WAITING: dict[str, list[Callable[[ModuleType], object]]] = {}


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Calls `callback` once with the module: now if it has been imported, or else as its import ends."""
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    if module is not None and not getattr(spec, "_initializing", False):
        callback(module)
        return
    _WAITING.setdefault(name, []).append(callback)
    if spec is not None:
        _watch(spec)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _WAITING:
            return None
        for finder in sys.meta_path:
            if (
                finder is not _Finder
                and hasattr(finder, "find_spec")
                and (spec := finder.find_spec(name, path, target))
            ):
                _watch(spec)
                return spec
        return None


class _WatchedSpec(ModuleSpec):
    """Python clears a spec's flag once its module has run.

    Unlike a loader of our own, that also serves a module which is half imported already, as the one is whose
    `import torch` installs the device.
    """

    def __setattr__(self, attribute: str, value: object) -> None:
        super().__setattr__(attribute, value)
        if attribute == "_initializing" and not value and (module := sys.modules.get(self.name)) is not None:
            for callback in _WAITING.pop(self.name, []):
                callback(module)


def _watch(spec: ModuleSpec) -> None:
    if not isinstance(spec, _WatchedSpec):
        spec.__class__ = _WatchedSpec if type(spec) is ModuleSpec else type("Spec", (_WatchedSpec, type(spec)), {})
