"""Finds the modules that hold a module. PyTorch links them only the other way."""

import functools
from collections.abc import Callable, Mapping

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_module_registration_hook

from meshwright._identity import WeakIdentityMap
from meshwright._patches import assign

# By child, each module that has held it, and the names under which it last did. Modules drop and renumber their
# children without notice, so a link is checked whenever it is used.
_LINKS: WeakIdentityMap[nn.Module, WeakIdentityMap[nn.Module, list[str]]] = WeakIdentityMap()


def watch_construction() -> None:
    register_module_module_registration_hook(lambda holder, _, child: _link(holder, child))
    # These add children behind that hook's back. The first serves deepcopy and pickle.
    for owner, name in ((nn.Module, "__setstate__"), (nn.Sequential, "insert"), (nn.ModuleList, "insert")):
        assign(owner, name, _then_link_children(getattr(owner, name)))


def link_children(holder: nn.Module) -> None:
    for child in _children(holder).values():
        _link(holder, child)


def link_if_held(holder: nn.Module, module: nn.Module) -> bool:
    is_held = any(child is module for child in _children(holder).values())
    if is_held:
        _link(holder, module)
    return is_held


def holders_of(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """With each name that they have for it, oldest holder first."""
    links = _LINKS.get(module)
    found = []
    for holder, names in links.items() if links else ():
        children = _children(holder)
        if not names or not all(name in children and children[name] is module for name in names):
            names[:] = [name for name, child in children.items() if child is module]
        found += [(holder, name) for name in names]
    return found


def sole_name(module: nn.Module, holder: nn.Module) -> str | None:
    """A quick look for the common case, in which `holders_of` has found only this holder, and it still holds."""
    links = _LINKS.get(module)
    names = links.get(holder) if links is not None and len(links) == 1 else None
    if names is None or len(names) != 1:
        return None
    children = _children(holder)
    return names[0] if names[0] in children and children[names[0]] is module else None


def whole_of(module: nn.Module) -> nn.Module:
    """The Sequential of which `module` is a slice, or else `module`."""
    children = _children(module)
    if not isinstance(module, nn.Sequential) or not children or holders_of(module):
        return module
    first = next(iter(children.values()))
    for holder, _ in [] if first is None else holders_of(first):
        if isinstance(holder, nn.Sequential) and all(_children(holder).get(n) is m for n, m in children.items()):
            return holder
    return module


def roots() -> list[nn.Module]:
    """The living modules that hold others and that none holds."""
    holders = {id(holder): holder for child, _ in _LINKS.items() for holder, _ in holders_of(child)}
    return [holder for holder in holders.values() if not holders_of(holder)]


def paths_in(root: nn.Module, outer: tuple[int, ...] = ()) -> list[str]:
    """Every path below `root`, a shared module's second ones included. A child may hold its own holder."""
    outer = (*outer, id(root))
    paths = []
    for name, child in _children(root).items():
        if child is not None and id(child) not in outer:
            paths += [name, *(f"{name}.{path}" for path in paths_in(child, outer))]
    return paths


def _children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    children: Mapping[str, nn.Module | None] = vars(module).get("_modules", {})
    return children


def _link(holder: nn.Module, child: nn.Module | None) -> None:
    # Dynamo would break the graph at these maps, for each slice of a ModuleList.
    if child is not None and not is_dynamo_compiling():
        _LINKS.setdefault(child, WeakIdentityMap()).setdefault(holder, []).clear()


def _then_link_children(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def wrapper(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        result = method(self, *args, **kwargs)
        link_children(self)
        return result

    return wrapper
