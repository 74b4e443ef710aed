"""A CPU tensor of a batch whose elements are still on the node that made them."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from meshwright import _recorder

aten = torch.ops.aten
Tensor = torch.Tensor

_PROPERTIES = """
    device dtype grad grad_fn is_cpu is_cuda is_leaf is_meta is_nested is_quantized is_sparse itemsize layout nbytes
    ndim requires_grad shape"""
_METHODS = "__len__ dim element_size is_complex is_contiguous is_floating_point ndimension nelement numel size stride"
# These need no elements, or else reach the dispatcher, which sees where the copy is to go.
_WITHOUT_ELEMENTS = {
    *(getattr(torch._C.TensorBase, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
}
_COPIES = {"to", "cuda", "mesh", "copy_"}


class StandIn(Tensor):
    """It has memory, which costs nothing until a use other than a move to the device has it filled.

    From then on it is a plain tensor, unless something inside PyTorch holds it at that moment.
    """

    _memory: Tensor
    _place: tuple[_recorder.Batch, int] | None

    @classmethod
    def over(cls, memory: Tensor, batch: _recorder.Batch, offset: int) -> Self:
        stand_in = Tensor._make_subclass(cls, memory)
        stand_in._memory, stand_in._place = memory, (batch, offset)
        return stand_in

    def _fill(self) -> Tensor:
        memory = self._memory
        if self._place:
            dense = memory if memory.is_contiguous() else torch.empty(memory.shape, dtype=memory.dtype, device="cpu")
            self._place[0].fetch(self._place[1], dense)
            if dense is not memory:
                memory.copy_(dense)
            self._place = None
        return memory

    def _become_plain(self) -> Tensor:
        memory = self._fill()
        try:
            torch.utils.swap_tensors(self, memory)
        except RuntimeError:
            return memory
        vars(memory).clear()
        return self

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        name = getattr(func, "__name__", "")
        if name == "pin_memory":
            return args[0]
        with torch._C.DisableTorchFunctionSubclass():
            if func not in _WITHOUT_ELEMENTS and name not in _COPIES:
                args, kwargs = tree_map_only(StandIn, _plain, (args, kwargs))
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,  # noqa: ANN401
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func.overloadpacket is aten.to:  # As in inference mode.
            return func.decompose(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if func is aten._to_copy.default and _is_device(kwargs.get("device")):
                args = (args[0]._on_device(),)
            elif func is aten.copy_.default and isinstance(args[1], StandIn) and _is_device(args[0].device):
                args = args[0], args[1]._on_device(), *args[2:]
            args, kwargs = tree_map_only(StandIn, StandIn._fill, (args, kwargs))
            return func(*args, **kwargs)

    def _on_device(self) -> Tensor:
        return self._place[0].scatter(self._place[1], self._memory) if self._place else self._memory


def _plain(tensor: Tensor) -> Tensor:
    """The same stand-in may be given twice."""
    return tensor._become_plain() if isinstance(tensor, StandIn) else tensor


def _is_device(device: torch.device | None) -> bool:
    return device is not None and device.type == "mesh"
