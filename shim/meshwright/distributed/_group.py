"""The process group of a world of one. Its collectives are copies on the device, so they end no segment."""

from collections import defaultdict, deque
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

BACKEND = "meshwright"


def refuse_ranks(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what}, but under Meshwright the script is the only rank, and the whole cluster is its one device. Take the "
        "number of ranks from `dist.get_world_size()` or `torch.cuda.device_count()`, which are 1, and give that rank "
        "the global batch. To divide the model in a certain way, set parallel.tensor or parallel.pipeline for the job."
    )


def _require_own(rank: int, what: str) -> None:
    if rank != 0:
        refuse_ranks(f"The script {what} rank {rank}")


def _done(result: object) -> dist.Work:
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _leaves(tensors: Tensor | Sequence[Any]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else [leaf for each in tensors for leaf in _leaves(each)]


@torch.no_grad()
def _copy(outputs: Tensor | Sequence[Any], inputs: Tensor | Sequence[Any]) -> None:
    targets, sources = _leaves(outputs), _leaves(inputs)
    if [each.numel() for each in targets] != [each.numel() for each in sources]:
        shapes = [[tuple(each.shape) for each in side] for side in (sources, targets)]
        refuse_ranks(f"The script's collective would turn {shapes[0]} into {shapes[1]}")
    for target, source in zip(targets, sources, strict=True):
        # Autograd takes no notice of what a real collective writes.
        target.data.copy_(source.reshape(target.shape))


def _reduced(tensors: Tensor | Sequence[Tensor], options: object) -> dist.Work:
    """The one term is the result, unless it is to be scaled."""
    reduction = getattr(options, "reduceOp", None)
    if reduction is not None and reduction == dist.ReduceOp.PREMUL_SUM:
        for tensor in _leaves(tensors):
            tensor.data.mul_(reduction.__getstate__()[1])
    return _done(_leaves(tensors))


class _Receiving(dist.Work):
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors, self.has_arrived = tensors, False

    def is_completed(self) -> bool:
        return self.has_arrived

    def wait(self, timeout: object = None) -> bool:
        if not self.has_arrived:
            refuse_ranks("The script waits for a tensor that it has not sent itself")
        return True


class OneRank(dist.ProcessGroup):
    """Where PyTorch's releases name a collective differently, it has each name."""

    # Empty while PyTorch makes the group, as it would then look for a backend in C++ to watch.
    _device_types: Sequence[torch.device] = ()  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__(0, 1)
        self._name = self._description = ""
        self._sent: defaultdict[int, deque[list[Tensor]]] = defaultdict(deque)  # By tag.
        self._awaited: defaultdict[int, deque[_Receiving]] = defaultdict(deque)

    def _in_place(self, tensors: Tensor | Sequence[Tensor], opts: object = None) -> dist.Work:
        _require_own(getattr(opts, "rootRank", 0), "names as a collective's root the")
        return _reduced(tensors, opts)

    def _across(
        self, outputs: Tensor | Sequence[Any], inputs: Tensor | Sequence[Any], opts: object = None
    ) -> dist.Work:
        _require_own(getattr(opts, "rootRank", 0), "names as a collective's root the")
        _copy(outputs, inputs)
        return _reduced(outputs, opts)

    def _all_to_all(self, output: Tensor, given: Tensor, *splits_and_options: object) -> dist.Work:
        return self._across(output, given)

    def _nothing(self, *args: object, **kwargs: object) -> dist.Work:
        return _done(None)

    def send(self, tensors: Sequence[Tensor], rank: int, tag: int = 0) -> dist.Work:
        _require_own(rank, "sends to")
        self._sent[tag].append([tensor.detach().clone() for tensor in tensors])
        self._deliver(tag)
        return _done(None)

    def recv(self, tensors: Sequence[Tensor], rank: int, tag: int = 0) -> dist.Work:
        _require_own(rank, "receives from")
        self._awaited[tag].append(receiving := _Receiving(tensors))
        self._deliver(tag)
        return receiving

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int = 0) -> NoReturn:
        refuse_ranks("The script receives from any other rank")

    def _deliver(self, tag: int) -> None:
        if self._sent[tag] and self._awaited[tag]:
            receiving = self._awaited[tag].popleft()
            _copy(receiving.tensors, self._sent[tag].popleft())
            receiving.has_arrived = True

    def _get_backend(self, device: torch.device) -> Any:  # noqa: ANN401
        return SimpleNamespace(supports_coalescing=False, supports_splitting=False)

    # PyTorch's C++ calls these.
    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


for _method, _names in {
    OneRank._in_place: "allreduce allreduce_coalesced broadcast reduce",
    OneRank._across: """_allgather_base _reduce_scatter_base all_gather_single all_gather_single_coalesced allgather
        allgather_coalesced allgather_into_tensor_coalesced alltoall gather gather_single reduce_scatter
        reduce_scatter_single reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced scatter""",
    OneRank._all_to_all: "all_to_all_single alltoall_base",
    OneRank._nothing: "_end_coalescing _start_coalescing barrier monitored_barrier",
}.items():
    for _name in _names.split():
        setattr(OneRank, _name, _method)
