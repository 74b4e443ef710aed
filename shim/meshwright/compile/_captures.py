"""Captures what a graph records for one kind of input, and replays it as one node of autograd's.

The graph runs once, on stand-ins that have the inputs' metadata. Their autograd graph is kept, and each backward pass
is captured from it when it is first needed.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta
from torch.autograd.graph import get_gradient_edge

from meshwright import _recorder

WATCHED = "a hook, a mode or a subclass must see each op"


class NotCapturable(Exception):
    """Says why, as in "it reads a value"."""


class _Result(NamedTuple):
    """One of a replay's inputs and then its results, or a view of one."""

    source: int
    view: tuple[Sequence[int], Sequence[int], int] | None = None


class Capture:
    def __init__(
        self, run: Callable[[list[Tensor]], Sequence[Any]], inputs: list[Tensor], give_up: Callable[[str], None]
    ) -> None:
        """`inputs` must have been described. `give_up` is told why, if a backward pass cannot be a capture."""
        self._run, self._give_up = run, give_up
        self._tracked = [index for index, tensor in enumerate(inputs) if tensor.requires_grad]
        self._grad_enabled = torch.is_grad_enabled()
        self._autocast = torch.get_autocast_dtype("mesh"), torch.is_autocast_enabled("mesh")
        self._capture = _recorder.ForwardCapture()
        try:
            self._record(self._capture.begin(inputs, None))
        finally:
            self._capture.end()
        self._capture.note_saved([edge is not None for edge in self._result_edges])
        self.needs_storages = self._capture.needs_storages()

    def __call__(self, inputs: list[Tensor]) -> list[Any]:
        tensors = inputs + self._capture.replay(inputs, self)

        def rebuild(result: object) -> object:
            if not isinstance(result, _Result):
                return result.clone() if isinstance(result, Tensor) else result
            if result.view is None:
                return tensors[result.source]
            with torch.enable_grad():
                return tensors[result.source].as_strided(*result.view)

        return list(map(rebuild, self._results))

    def _record(self, stand_ins: list[Tensor]) -> None:
        tracked = [stand_ins[index] for index in self._tracked]
        if torch.is_inference_mode_enabled():
            for stand_in in tracked:
                stand_in.requires_grad_()
            self._input_edges = []
        else:
            attach(tracked, [torch.empty(0, device="cpu", requires_grad=True)] * len(tracked))
            self._input_edges = [get_gradient_edge(stand_in) for stand_in in tracked]
        histories = [(stand_in.requires_grad, stand_in.grad_fn) for stand_in in stand_ins]
        results = self._run(stand_ins)
        if histories != [(stand_in.requires_grad, stand_in.grad_fn) for stand_in in stand_ins]:
            raise NotCapturable("it writes in place to an input that needs a gradient")
        self._results, made = _sort_results(stand_ins, results)
        if any(t.requires_grad and not ((tracked and t.grad_fn) or t._is_view()) for t in made):
            raise NotCapturable("it returns a new leaf of autograd's")
        self._result_edges = [get_gradient_edge(tensor) if tensor.grad_fn else None for tensor in made]
        self._capture.finish(stand_ins, made)

    def capture_backward(
        self, present: list[int], gradients: list[Tensor], described: bool
    ) -> _recorder.Capture | None:
        """The recorder calls this for gradients of a new kind. `present` numbers the results that they belong to."""
        if torch.is_grad_enabled() or not described:
            self._give_up("it is differentiated twice" if described else WATCHED)
            return None
        capture = _recorder.Capture()
        try:
            stand_ins = capture.begin(gradients, self._capture)
            roots: Any = [self._result_edges[index] for index in present]
            found = torch.autograd.grad(roots, self._input_edges, stand_ins, retain_graph=True, allow_unused=True)
            capture.finish(stand_ins, found)
        except Exception as error:  # If it is the script's own, the run op by op raises it again.
            self._give_up(f"in its backward pass {first_line(error)}")
            return None
        finally:
            capture.end()
        return capture

    def differentiate_op_by_op(
        self, inputs: list[Tensor], sources: list[Tensor], present: list[int], gradients: list[Tensor]
    ) -> Sequence[Tensor | None]:
        """The recorder calls this if there is no capture, with the inputs and the generator as a replay found them."""
        tracked = [inputs[index] for index in self._tracked]
        attach(tracked, sources)
        with torch.set_grad_enabled(self._grad_enabled), torch.autocast("mesh", *self._autocast):
            made = _sort_results(inputs, self._run(inputs))[1]
        roots = [made[index] for index in present]
        return torch.autograd.grad(roots, tracked, gradients, create_graph=torch.is_grad_enabled(), allow_unused=True)


class _Context(Protocol):
    devices: list[torch.device]

    def set_materialize_grads(self, value: bool) -> None: ...


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, tensors: Sequence[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.devices = [source.device for source in sources]
        return tuple(tensors)

    @staticmethod
    def backward(ctx: _Context, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *(None if g is None else g.to(device) for g, device in zip(gradients, ctx.devices, strict=True))


def attach(tensors: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Makes each tensor, which must be new to autograd, pass its gradient on to its source."""
    if tensors:
        with torch.enable_grad():
            _Attach.apply(tensors, *sources)


def plain_base(tensor: Tensor) -> Tensor | None:
    """The tensor of which this is a view, if `as_strided` makes one that is the same to autograd."""
    base = tensor._base
    if base is None or base.dtype != tensor.dtype or tensor.is_conj() or tensor.is_neg():
        return None
    return base if _get_creation_meta(tensor) == CreationMeta.DEFAULT else None


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")


def _sort_results(inputs: list[Tensor], results: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    """Also gives the tensors that the capture must make.

    Views of an input, or of what another result shows too, are made anew after a replay. Autograd can then follow a
    later write to either.
    """
    tensors = {id(result): result for result in results if isinstance(result, Tensor)}
    bases = {key: base for key, tensor in tensors.items() if (base := plain_base(tensor)) is not None}
    showings = Counter(id(bases.get(key, tensor)) for key, tensor in tensors.items())
    sources = {id(tensor): index for index, tensor in enumerate(inputs)}
    showings.update(sources.keys())
    made: list[Tensor] = []

    def source_of(tensor: Tensor) -> int:
        if id(tensor) not in sources:
            sources[id(tensor)] = len(inputs) + len(made)
            made.append(tensor)
        return sources[id(tensor)]

    sorted_results = []
    for result in results:
        # Dynamo carries a symbolic float over a graph break as a CPU tensor, which is a constant like any other number.
        if isinstance(result, Tensor) and not (result.is_cpu and result.dim() == 0 and not result.requires_grad):
            base = bases.get(id(result))
            if base is not None and showings[id(base)] > 1:
                result = _Result(source_of(base), (result.shape, result.stride(), int(result.storage_offset())))
            else:
                result = _Result(source_of(result))
        elif not isinstance(result, Tensor | int | float | complex | torch.Size | None):
            raise NotCapturable(f"it returns a {type(result).__name__}")
        sorted_results.append(result)
    return sorted_results, made
