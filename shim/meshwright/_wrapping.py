"""Replaces another library's function."""

import functools
from collections.abc import Callable


def wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    """The wrapper gets the plain function ahead of the caller's arguments."""
    plain = getattr(owner, name)
    setattr(owner, name, functools.wraps(plain)(lambda *args, **kwargs: wrapper(plain, *args, **kwargs)))
