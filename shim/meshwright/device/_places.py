"""Works out the path and the pins of a module that is being called.

No answer is cached by module, so a change to a model or its options cannot leave a stale one. The way up from a module
usually ends after a link or two, at the module that calls it.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import nn

from meshwright._job_pins import GlobPin, JobPins, Recompute, job_pins
from meshwright._options import _OPTIONS, script_pins
from meshwright.device._holders import holders_of, link_if_held, sole_name, whole_of

# The child of the module that torch.compile returns. Paths leave it out, so that pins hold with or without compiling.
_WRAPPED = "_orig_mod"


class Place(NamedTuple):
    """As ir/graph.h's Module."""

    path: str = ""
    stage: int = -1
    pin: str = ""
    recompute: int = Recompute.AUTO


class Call(NamedTuple):
    module: nn.Module
    place: Place


class _Route(NamedTuple):
    """One way down to a module, from a running call or else from a root."""

    call: int  # Among the running calls, or -1.
    length: int
    top: Call
    place: Place
    own_pin: bool = False  # It is the module's own, and not a holder's.


def locate(module: nn.Module, calls: Sequence[Call]) -> tuple[Call, nn.Module]:
    """`calls` are those that the thread is inside, outermost first. Also gives the module at the top of the route."""
    if calls and (name := sole_name(module, calls[-1].module)):
        holder, outer = calls[-1]
        if _OPTIONS.get(module) is None:
            return Call(module, _place_by_name(outer, name, job_pins())), holder
        return Call(module, _place_within(outer, module, _join(outer.path, name))[0]), holder
    module = whole_of(module)
    routes = _routes(module, calls, ())
    # It may have been written straight into its caller's `_modules`.
    if calls and routes[0].length == 0 and link_if_held(calls[-1].module, module):
        routes = _routes(module, calls, ())
    if len(routes) > 1:
        outermost = max(routes, key=lambda route: route.length).top.module
        routes = [r for r in routes if r.call >= 0] or [r for r in routes if r.top.module is outermost]
    place = routes[0].place if len(routes) == 1 else _shared_place(module, routes)
    if calls and routes[0].call < 0:  # It is no part of a running module: one made on the spot, or kept in a list.
        caller = calls[-1].place
        staged = caller if place.stage < 0 else place
        place = staged._replace(path=place.path or caller.path, recompute=place.recompute or caller.recompute)
    return Call(module, place), routes[0].top.module


def without_wrappers(path: str) -> str:
    return ".".join(name for name in path.split(".") if name != _WRAPPED)


def pinned_by_script() -> Hashable:
    """Changes whenever `mw.options` changes a place."""
    return tuple((id(module), options.stage, options.recompute) for module, options in _OPTIONS.items())


def _shared_place(module: nn.Module, routes: list[_Route]) -> Place:
    """A module with several paths goes by the first. Unless it is pinned itself, it runs in its caller's stage."""
    top = min(routes, key=lambda route: route.call).top
    name = next(name for name, held in nn.Module.named_modules(top.module) if held is module)
    path = _join(top.place.path, without_wrappers(name))
    caller = max(route.call for route in routes)
    pinned = [r.place for r in routes if r.own_pin] or [r.place for r in routes if r.call == caller]
    agreed = len({place.stage for place in pinned}) == 1
    recompute = max(route.place.recompute for route in routes if route.call == caller)
    return (pinned[0] if agreed else Place())._replace(path=path, recompute=recompute)


def _routes(module: nn.Module, calls: Sequence[Call], below: tuple[int, ...]) -> list[_Route]:
    for index in range(len(calls) - 1, -1, -1):
        if calls[index].module is module:
            return [_Route(index, 0, calls[index], calls[index].place)]
    below = (*below, id(module))
    routes = []
    for holder, name in holders_of(module):
        if id(holder) in below:
            continue
        for call, length, top, outer, _ in _routes(holder, calls, below):
            routes.append(_Route(call, length + 1, top, *_place_within(outer, module, _join(outer.path, name))))
    if routes:
        return routes
    root = Call(module, _place_within(Place(), module, "")[0])
    return [_Route(-1, 0, root, root.place)]


def _place_within(outer: Place, module: nn.Module, path: str) -> tuple[Place, bool]:
    """Also says whether the stage is the module's own."""
    own = script_pins(module, path, job_pins().pin_at(path) if path else GlobPin())
    return _inherit(outer, path, own), own.stage >= 0


@functools.lru_cache(maxsize=1 << 16)
def _place_by_name(outer: Place, name: str, pins: JobPins) -> Place:
    """For a module that the script has not pinned."""
    path = _join(outer.path, name)
    return _inherit(outer, path, pins.pin_at(path) if path else GlobPin())


def _inherit(outer: Place, path: str, own: GlobPin) -> Place:
    stage, pin = (own.stage, own.key) if own.stage >= 0 else (outer.stage, outer.pin)
    return Place(path, stage, pin, own.recompute or outer.recompute)


def _join(outer: str, name: str) -> str:
    if name == _WRAPPED:
        return outer
    return f"{outer}.{name}" if outer and name else outer or name
