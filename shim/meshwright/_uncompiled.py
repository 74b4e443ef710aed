"""Keeps Dynamo out of Meshwright's own functions."""

from collections.abc import Callable
from typing import TypeVar

import torch

Hook = TypeVar("Hook", bound=Callable[..., object])


def never_compile(function: Callable[..., object], nor_its_calls: bool = True) -> None:
    """Dynamo starts no graph in the function. Unlike `torch.compiler.disable`, this does not import Dynamo."""
    frames = torch._C._dynamo.eval_frame
    inner = frames._FrameAction.SKIP if nor_its_calls else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, inner))


def outside_graphs(hook: Hook) -> Hook:
    """The hook runs as plain Python even in a compiled step. `torch.compiler.disable` would import Dynamo."""
    never_compile(hook)
    vars(hook)["_torchdynamo_disable"] = True
    return hook
