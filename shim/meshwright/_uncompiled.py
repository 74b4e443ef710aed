"""Keeps Dynamo out of Meshwright's own functions."""

from collections.abc import Callable

import torch


def never_compile(function: Callable[..., object], nor_its_calls: bool = True) -> None:
    """Dynamo starts no graph in the function. Unlike `torch.compiler.disable`, this does not import Dynamo."""
    frames = torch._C._dynamo.eval_frame
    inner = frames._FrameAction.SKIP if nor_its_calls else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, inner))
