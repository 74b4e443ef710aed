"""Checks the names in `_patch_table` against this PyTorch, and replaces them. `meshwright doctor --patches` runs it."""

import contextlib
import functools
import importlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from types import ModuleType

from meshwright._imports import when_imported
from meshwright._patch_table import PATCHES, Patch

_CHECKED: set[tuple[int, str]] = set()  # Each owner's id, and the name in it.


def targets(patch: Patch) -> Iterator[tuple[object, str, str]]:
    """For each of its names: what holds it or None, its last part, and its whole path inside the module."""
    for path in patch.names.split():
        *holders, name = path.split(".")
        owner: object = sys.modules[patch.module]
        for part in holders:
            owner = getattr(owner, part, None)
        yield owner, name, path


def _problems(patch: Patch) -> list[str]:
    found, expected = [], patch.parameters.split()
    for owner, name, path in targets(patch):
        _CHECKED.add((id(owner), name))
        if owner is None or not hasattr(owner, name):
            found += [] if patch.optional else [f"{patch.module}.{path} is missing"]
        elif (
            expected
            and (given := list(inspect.signature(getattr(owner, name)).parameters))[: len(expected)] != expected
        ):
            found.append(f"{patch.module}.{path} takes ({', '.join(given)}), not ({', '.join(expected)}, ...)")
    return found


def _require(patches: list[Patch]) -> None:
    if problems := [problem for patch in patches for problem in _problems(patch)]:
        raise ImportError(
            f"Meshwright cannot run on PyTorch {sys.modules['torch'].__version__}, in which {'; '.join(problems)}. "
            "Use a release that it has been tested on."
        )


def check_all() -> None:
    """Before any is applied. A module that takes long to load, such as Dynamo, is checked when it is imported."""
    _require([patch for patch in PATCHES if patch.module in sys.modules])
    for module in {patch.module for patch in PATCHES} - sys.modules.keys():
        when_imported(module, lambda loaded: _require([patch for patch in PATCHES if patch.module == loaded.__name__]))


def require_listed(owner: object, name: str) -> None:
    home = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", "")
    assert (id(owner), name) in _CHECKED or home.partition(".")[0] != "torch", f"the table lacks {owner}.{name}"


def assign(owner: object, name: str, ours: object) -> None:
    require_listed(owner, name)
    setattr(owner, name, ours)


def wrapped(plain: Callable[..., object], wrapper: Callable[..., object]) -> Callable[..., object]:
    """The wrapper gets the plain function ahead of the caller's arguments."""
    return functools.wraps(plain)(lambda *args, **kwargs: wrapper(plain, *args, **kwargs))


def wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    assign(owner, name, wrapped(getattr(owner, name), wrapper))


def main() -> int:
    rows, problems = [], []
    for patch in PATCHES:
        with contextlib.suppress(ImportError):  # As torch.distributed is, in some builds.
            importlib.import_module(patch.module)
            problems += _problems(patch)
            rows += [{"name": f"{patch.module}.{path}", "reason": patch.reason} for path in patch.names.split()]
    if "--json" in sys.argv:
        print(json.dumps({"version": 1, "patches": rows, "problems": problems}, indent=2))
    else:
        print(*(f"{row['name']}: {row['reason']}" for row in rows), sep="\n")
        print(*[f"PROBLEM: {problem}" for problem in problems] or ["No problem found."], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
