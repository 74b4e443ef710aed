"""Runs a `fused=True` optimizer's update as the default one, whose ops the planner splits and fuses weight by weight.

PyTorch's fused op takes every weight at once, so it could only run whole on every rank.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from meshwright._patches import assign
from meshwright.device._optimizers import keep_on_host


def install() -> None:
    for name, counts_steps in (("adam", True), ("adagrad", True), ("sgd", False)):
        module = sys.modules[f"torch.optim.{name}"]
        fused, plain = getattr(module, f"_fused_{name}"), getattr(module, f"_multi_tensor_{name}")
        assign(module, f"_fused_{name}", _unfused(fused, plain, counts_steps))


def _unfused(fused: Callable[..., None], plain: Callable[..., None], counts_steps: bool) -> Callable[..., None]:
    @functools.wraps(fused)
    def update(
        params: list[torch.Tensor],
        grads: list[torch.Tensor],
        *state: list[torch.Tensor],
        grad_scale: torch.Tensor | None,
        found_inf: torch.Tensor | None,
        **settings: Any,  # noqa: ANN401
    ) -> None:
        if not any(param.device.type == "mesh" for param in params):
            fused(params, grads, *state, grad_scale=grad_scale, found_inf=found_inf, **settings)
            return
        if counts_steps:  # A fused optimizer makes its counts on the device.
            keep_on_host(state[-1])
        # GradScaler leaves both of these to a fused optimizer.
        if found_inf is not None and found_inf.item():
            return
        if grad_scale is not None:
            for grad in grads:
                grad.div_(grad_scale)
        settings = {key: value.item() if isinstance(value, torch.Tensor) else value for key, value in settings.items()}
        if "capturable" in settings:
            settings["capturable"] = False
        plain(params, grads, *state, grad_scale=None, found_inf=None, **settings)

    return update
