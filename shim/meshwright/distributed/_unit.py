"""What is left of an FSDP unit in a world of one: its modules compute with stand-ins for their parameters.

A stand-in is a plain tensor in the type that the unit computes in, and autograd takes its gradient to the parameter. It
lies in its module's `__dict__`, so `self.weight` finds it, while `parameters()` and `state_dict()` do not.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.utils import _apply_to_tensors

from meshwright._uncompiled import outside_graphs

Place = tuple[nn.Module, str]


@dataclass(frozen=True)
class Precision:
    parameters: torch.dtype | None
    inputs: torch.dtype | None
    outputs: torch.dtype | None = None


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


class Unit:
    depth = 0  # How many units' forward passes are under way.

    def __init__(
        self, places: list[Place], specs: dict[Place, Any], precision: Precision, device: torch.device
    ) -> None:
        """`specs` are for the parameters that were DTensors before, and whose modules expect them so."""
        self.places, self.specs, self.precision, self.device = places, specs, precision, device
        self.gradient_divisor = 1.0
        # Whether the stand-ins last until the backward pass. By default only the root's do, for a loss that uses them.
        self.outlasts_forward: bool | None = None

    def watch(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self.before_forward, prepend=True, with_kwargs=True)
        module.register_forward_hook(self.after_forward, always_call=True)

    def lend(self) -> None:
        made: dict[int, Tensor] = {}
        for module, name in self.places:
            weight = module._parameters.get(name)
            if weight is not None and id(weight) not in made:
                made[id(weight)] = self._stand_in_for(weight, self.specs.get((module, name)))
            if weight is not None:
                vars(module)[name] = made[id(weight)]

    def _stand_in_for(self, weight: Tensor, spec: Any) -> Tensor:  # noqa: ANN401
        if isinstance(weight, DTensor):
            torch.ops.meshwright.mark_weight(weight._local_tensor)
            weight = DTensor.from_local(weight.to_local(), spec.mesh, spec.placements) if spec else weight.to_local()
        stand_in = _cast(weight, self.precision.parameters)
        if self.gradient_divisor != 1 and stand_in.requires_grad:
            stand_in.register_hook(lambda gradient: gradient / self.gradient_divisor)
        return stand_in

    def take_back(self) -> None:
        for module, name in self.places:
            vars(module).pop(name, None)

    @outside_graphs
    def before_forward(self, module: nn.Module, args: object, kwargs: object) -> Any:  # noqa: ANN401
        Unit.depth += 1
        self.lend()
        device = self.device if Unit.depth == 1 else None
        return _apply_to_tensors(lambda tensor: _cast(tensor.to(device), self.precision.inputs), (args, kwargs))

    @outside_graphs
    def after_forward(self, module: nn.Module, args: object, output: object) -> object:
        Unit.depth -= 1
        outlasts = Unit.depth == 0 if self.outlasts_forward is None else self.outlasts_forward
        if _in_backward():
            torch.autograd.Variable._execution_engine.queue_callback(self.take_back)
        elif not (outlasts and torch.is_grad_enabled()):
            self.take_back()
        has_begun = False

        def before_backward(gradient: Tensor) -> None:
            """Activation checkpointing may run a part of the forward pass again."""
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                with torch.enable_grad():
                    self.lend()
                torch.autograd.Variable._execution_engine.queue_callback(end_backward)

        def end_backward() -> None:
            nonlocal has_begun
            has_begun = False
            self.take_back()

        def finish(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is not None:
                tensor.register_hook(before_backward)
            return _cast(tensor, self.precision.outputs)

        finished = _apply_to_tensors(finish, output)
        return finished if self.precision.outputs else output
