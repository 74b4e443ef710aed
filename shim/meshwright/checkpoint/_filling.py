"""Puts a checkpoint into a script's state. All that can go wrong is found before the first change."""

import contextlib
import functools
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from meshwright._tensors import local_of
from meshwright.checkpoint import _fitting
from meshwright.checkpoint._manifest import MAPPINGS, CheckpointError
from meshwright.checkpoint._reading import Reader
from meshwright.checkpoint._state_tree import Path, dtype_named, is_stateful, shown, tag_of, unflatten


def _holds_places(value: object) -> bool:
    """Whether it has anything that is loaded in place, and so must not be replaced as a whole."""
    if isinstance(value, MutableMapping | list | tuple):
        return any(map(_holds_places, value.values() if isinstance(value, MutableMapping) else value))
    return (isinstance(value, torch.Tensor) and not value.is_sparse) or is_stateful(value)


def _loads_plainly(module: torch.nn.Module) -> bool:
    """Whether its state is just its own tensors, so that writing to those is all that a load would do."""
    hooks = module._state_dict_hooks, module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks
    methods = "state_dict", "_save_to_state_dict", "load_state_dict", "_load_from_state_dict"
    plain = torch.nn.Module, torch.nn.BatchNorm1d  # A norm's only adds what very old checkpoints lack.
    return not any(hooks) and all(
        getattr(getattr(module, name), "__func__", None) in [getattr(kind, name) for kind in plain] for name in methods
    )


class Filling:
    def __init__(self, reader: Reader, state: object) -> None:
        self._reader = reader
        self._changes: list[Callable[[], object]] = []
        # An object of unknown habits may still refuse its state, so those go first.
        self._uncertain: list[tuple[Path, Callable[[], object], Callable[[Any], object], Callable[[], object]]] = []
        self._uses_device = False
        if not isinstance(state, MutableMapping | list) and not _holds_places(state):
            raise TypeError(f"mw.load fills a dict, a list, a tensor or an object with a state_dict, not {type(state)}")
        self._plan(state, reader.manifest.state, ())

    def apply(self) -> None:
        self._reader.verify(on_workers=self._uses_device)
        with torch.no_grad():
            with contextlib.ExitStack() as undoing:
                for path, get_state, set_state, get_saved in self._uncertain:
                    # It may have taken half of the state by the time that it refuses.
                    undoing.callback(set_state, tree_map_only(torch.Tensor, torch.clone, get_state()))
                    saved = get_saved()
                    try:
                        set_state(saved)
                    except Exception as error:
                        raise self._refuse(path, f"refuses what is there: {error!r}") from error
                undoing.pop_all()
            for change in self._changes:
                change()

    def _refuse(self, path: Path, problem: str) -> CheckpointError:
        return CheckpointError(f"nothing was loaded from {self._reader.folder}, as {shown(path)} {problem}")

    def _value(self, node: object, path: Path, fetch_tensor: Callable[[str], object] | None = None) -> Any:  # noqa: ANN401
        def fetch(tag: str, name: str) -> object:
            return self._reader.fetch(name).numpy() if tag == "array" else (fetch_tensor or self._reader.fetch)(name)

        try:
            return unflatten(node, fetch)
        except (ValueError, TypeError, RuntimeError) as error:
            raise self._refuse(path, f"is damaged: {error}") from None

    def _plan(self, target: Any, node: Any, path: Path) -> None:  # noqa: ANN401
        tag = tag_of(node)
        if isinstance(target, torch.Tensor) and tag == "tensor":
            stored, target = self._reader.manifest.tensors[node[tag]], local_of(target)
            if problem := _fitting.of_tensor(target, stored.shape, dtype_named(stored.dtype)):
                raise self._refuse(path, problem)
            if target.device.type == "mesh":
                self._uses_device = True
                self._changes.append(lambda: target.copy_(self._reader.fetch_to_device(node[tag], target.dtype)))
            else:
                self._changes.append(lambda: target.copy_(self._reader.fetch(node[tag])))
        elif isinstance(target, torch.nn.Module) and tag in MAPPINGS:
            self._plan_module(target, node, path)
        elif is_stateful(target):
            self._plan_stateful(target, node, path)
        elif isinstance(target, MutableMapping) and tag in MAPPINGS:
            self._plan_items(target, {self._value(key, path): item for key, item in node[tag]}, path)
        elif isinstance(target, list | tuple) and tag in ("list", "tuple"):
            self._plan_sequence(target, node[tag], path)
        else:
            raise self._refuse(path, f"is a {type(target).__name__}, but a {tag or type(node).__name__} there")

    def _plan_module(self, module: torch.nn.Module, node: Any, path: Path) -> None:  # noqa: ANN401
        own = module.state_dict()
        saved = {self._value(key, path): item for key, item in node[tag_of(node)]}
        for key in saved.keys() - own.keys():
            raise self._refuse((*path, key), "is there, but not in the module")
        self._plan_items(own, saved, path)
        for name, part in module.named_modules():
            key = f"{name}._extra_state".lstrip(".")
            if key in saved:
                extra = functools.partial(self._value, saved[key], (*path, key))
                self._uncertain.append(((*path, key), part.get_extra_state, part.set_extra_state, extra))
        # Hooks need the call, though the tensors have their values by then. It visits every key for each child.
        if not all(map(_loads_plainly, module.modules())):
            self._changes.append(lambda: module.load_state_dict(own))

    def _plan_stateful(self, target: Any, node: object, path: Path) -> None:  # noqa: ANN401
        for place, problem in _fitting.misfits(target, self._value(node, path, self._reader.describe)):
            raise self._refuse((*path, *place), problem)
        is_optimizer = isinstance(target, torch.optim.Optimizer)
        weights = [weight for group in target.param_groups for weight in group["params"]] if is_optimizer else []
        on_device = bool(weights) and all(weight.device.type == "mesh" for weight in weights)
        self._uses_device |= on_device
        saved = functools.partial(self._value, node, path, self._reader.fetch_to_device if on_device else None)
        # A copy of an optimizer's state could be too large, and PyTorch's own loading refuses nothing that fits.
        if is_optimizer and type(target).__module__.startswith("torch.optim."):
            self._changes += [target.state.clear, lambda: target.load_state_dict(saved())]
        else:
            self._uncertain.append((path, target.state_dict, target.load_state_dict, saved))

    def _plan_sequence(self, target: Any, nodes: list[Any], path: Path) -> None:  # noqa: ANN401
        if not _holds_places(target):
            values = [self._value(node, path) for node in nodes]
            self._changes.append(lambda: target.__setitem__(slice(None), values))
            return
        if len(target) != len(nodes):
            raise self._refuse(path, f"has {len(target)} items, but {len(nodes)} there")
        for index, node in enumerate(nodes):
            self._plan_item(target, index, node, path)

    def _plan_items(self, target: MutableMapping[Any, Any], saved: dict[Any, Any], path: Path) -> None:
        for key in target:
            if key not in saved:
                raise self._refuse((*path, key), "is not there")
        for key, node in saved.items():
            # At the top, a state may ask for only some parts. Below, a new optimizer's has entries still to gain.
            if key in target or path or not target:
                self._plan_item(target, key, node, path)

    def _plan_item(self, target: Any, key: Any, node: object, path: Path) -> None:  # noqa: ANN401
        current = target.get(key) if isinstance(target, MutableMapping) else target[key]
        if _holds_places(current) or (isinstance(current, MutableMapping) and tag_of(node) in MAPPINGS):
            return self._plan(current, node, (*path, key))
        value = self._value(node, (*path, key))
        if not isinstance(target, tuple):
            self._changes.append(lambda: target.__setitem__(key, value))
        elif value != current:
            raise self._refuse((*path, key), "differs, and stands in a tuple beside tensors. Use a list")
        return None
