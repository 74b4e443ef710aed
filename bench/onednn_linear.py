"""Linear layers on the system's oneDNN, with no copy of any operand, as PyTorch's own way to it makes several."""

import ctypes
import ctypes.util
import functools
from collections.abc import Callable
from typing import Protocol

from torch import Tensor, nn
from torch.autograd import Function


@functools.cache
def sgemm() -> Callable[..., int]:
    function = ctypes.CDLL(ctypes.util.find_library("dnnl")).dnnl_sgemm
    flag, size, real, address = ctypes.c_char, ctypes.c_int64, ctypes.c_float, ctypes.c_void_p
    function.argtypes = [flag, flag, size, size, size, real, address, size, address, size, real, address, size]
    return function


def multiply(a: Tensor, b: Tensor) -> Tensor:
    a, b = (matrix if matrix.T.is_contiguous() else matrix.contiguous() for matrix in (a, b))
    (rows, depth), columns = a.shape, b.shape[1]
    result = a.new_empty(rows, columns)
    orders = [b"N" if matrix.is_contiguous() else b"T" for matrix in (a, b)]
    operands = a.data_ptr(), max(a.stride()), b.data_ptr(), max(b.stride())
    if sgemm()(*orders, rows, columns, depth, 1, *operands, 0, result.data_ptr(), columns) != 0:
        raise RuntimeError("oneDNN refused a matmul")
    return result


class Context(Protocol):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class Product(Function):
    @staticmethod
    def forward(context: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return multiply(x, weight) if bias is None else multiply(x, weight).add_(bias)

    @staticmethod
    def backward(context: Context, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = context.saved_tensors
        of_weight = multiply(x.T, gradient) if weight.is_contiguous() else multiply(gradient.T, x).T
        return multiply(gradient, weight.T), of_weight, gradient.sum(0) if context.needs_input_grad[2] else None


def send_matmuls_to_onednn(model: nn.Module) -> None:
    def forward(layer: nn.Module, x: Tensor) -> Tensor:
        weight = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
        rows: Tensor = Product.apply(x.flatten(0, -2), weight, layer.bias)
        return rows.view(*x.shape[:-1], -1)

    for layer in model.modules():
        if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D":
            layer.forward = functools.partial(forward, layer)
