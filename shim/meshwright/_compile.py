"""Makes Meshwright the back end of a `torch.compile` that would use Inductor, whose kernels need a tensor's memory."""

import functools
import sys
from collections.abc import Callable

import torch


def install() -> None:
    plain_compile: Callable[..., object] = torch.compile

    @functools.wraps(plain_compile)
    def compile_for_mesh(*args: object, backend: object = None, **kwargs: object) -> object:
        if backend == "inductor":
            notice(
                'torch.compile uses the back end "meshwright" instead of "inductor", which cannot reach the workers.'
            )
        if backend in (None, "inductor", "meshwright"):
            from meshwright._symbolic_scales import break_at_symbolic_scales

            break_at_symbolic_scales()
            backend = "meshwright"
        return plain_compile(*args, backend=backend, **kwargs)

    torch.compile = compile_for_mesh  # type: ignore[assignment]


def never_compile(function: Callable[..., object], nor_its_calls: bool = True) -> None:
    """Dynamo starts no graph in the function. Unlike `torch.compiler.disable`, this does not import Dynamo."""
    frames = torch._C._dynamo.eval_frame
    inner = frames._FrameAction.SKIP if nor_its_calls else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, inner))


@functools.cache
def notice(text: str) -> None:
    """Says it once."""
    print(f"meshwright: {text}", file=sys.stderr)
