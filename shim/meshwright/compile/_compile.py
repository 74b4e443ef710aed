"""Makes Meshwright the back end of a `torch.compile` that would use Inductor, whose kernels need a tensor's memory."""

import functools
from collections.abc import Callable

import torch

from meshwright._notice import notice
from meshwright._patches import assign


def install() -> None:
    plain_compile: Callable[..., object] = torch.compile

    @functools.wraps(plain_compile)
    def compile_for_mesh(*args: object, backend: object = None, **kwargs: object) -> object:
        if backend == "inductor":
            notice(
                'torch.compile uses the back end "meshwright" instead of "inductor", which cannot reach the workers.'
            )
        if backend in (None, "inductor", "meshwright"):
            from meshwright.compile._symbolic_scales import break_at_symbolic_scales

            break_at_symbolic_scales()
            backend = "meshwright"
        return plain_compile(*args, backend=backend, **kwargs)

    assign(torch, "compile", compile_for_mesh)
