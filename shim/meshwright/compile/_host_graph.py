"""Runs a graph of CPU tensors on the workers. Its parameters and buffers stay there until they change."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import Argument
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves

from meshwright._identity import WeakIdentityMap
from meshwright.compile._captures import attach, plain_base

MESH = torch.device("mesh", 0)


@dataclass
class _Mirror:
    tensor: Tensor | None = None
    fingerprint: object = None  # Of the CPU tensor that it equals.


_MIRRORS: WeakIdentityMap[Tensor, _Mirror] = WeakIdentityMap()


def move_to_mesh(module: fx.GraphModule) -> None:
    """Rewrites the graph, and those inside it, to make on the device whatever they would make on the CPU."""

    def translate(arg: Argument) -> Argument:
        if isinstance(arg, torch.device) and arg.type == "cpu":
            return MESH
        return "mesh" if isinstance(arg, str) and arg.partition(":")[0] == "cpu" else arg

    for part in module.modules():
        if not isinstance(part, fx.GraphModule):
            continue
        for node in list(part.graph.nodes):
            if node.op not in ("call_function", "call_method"):
                continue
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), translate)
            if node.target == "cpu":
                node.target, node.args = "to", (node.args[0], MESH)
            elif node.target in _device_constructors():
                node.update_kwarg("device", MESH)
            elif _is_tensor(node) and (node.target == "type" or not any(map(_has_tensors, node.all_input_nodes))):
                with part.graph.inserting_after(node):
                    moved = part.graph.call_method("to", (node, MESH))
                node.replace_all_uses_with(moved, delete_user_cb=moved.__ne__, propagate_meta=True)
        part.recompile()


class HostCall:
    """Uploads a graph's inputs, and brings back its results and its writes."""

    def __init__(self, graph: fx.Graph, uploaded: Sequence[int], resident: Collection[int]) -> None:
        self._uploaded, self._resident = uploaded, resident
        results = [getattr(node, "meta", {}).get("example_value") for node in tree_leaves(graph.output_node().args)]
        self._dtypes = [result.dtype if isinstance(result, Tensor) else None for result in results]
        returned = {_storage(result) for result in results if isinstance(result, Tensor)}
        inputs = [node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")]
        self._viewed = {i for i in uploaded if isinstance(inputs[i], Tensor) and _storage(inputs[i]) in returned}

    def __call__(self, run: Callable[[Sequence[Any]], Sequence[Any]], args: Sequence[Any]) -> list[Any]:
        with torch.inference_mode(False), torch.no_grad():
            uploads = [self._upload(args, group) for group in _overlapping(args, self._uploaded)]
        twins = {index: twin for upload in uploads for index, twin in upload.twins.items()}
        tracked = [index for index in twins if args[index].requires_grad]
        attach([twins[index] for index in tracked], [args[index] for index in tracked])
        histories = {index: (twin._version, twin.grad_fn) for index, twin in twins.items()}
        writes = torch.ops.meshwright.count_writes([upload.mesh for upload in uploads])

        with torch.autocast("mesh", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")):
            results = run([twins.get(index, arg) for index, arg in enumerate(args)])

        # Reading the results computes all the writes at once.
        downloads = _Downloads(results, uploads, args)
        fetched = [r if d is None else downloads.fetch(r).to(d) for r, d in zip(results, self._dtypes, strict=True)]
        counts = torch.ops.meshwright.count_writes([upload.mesh for upload in uploads])
        for upload, before, after in zip(uploads, writes, counts, strict=True):
            upload.settle(written=before != after)
        for index, (version, history) in histories.items():
            if twins[index].grad_fn is not history:
                args[index].copy_(twins[index])
            elif twins[index]._version != version:
                torch.autograd.graph.increment_version(args[index])
        return fetched

    def _upload(self, args: Sequence[Any], group: list[int]) -> "_Upload":
        first = args[group[0]].detach()
        is_dense = torch.empty_like(first, device="meta").stride() == first.stride()
        if len(group) == 1 and (is_dense or group[0] not in self._viewed):
            mirror = _MIRRORS.setdefault(args[group[0]], _Mirror()) if group[0] in self._resident else None
            upload = _Upload(first, mirror)
            if isinstance(args[group[0]], torch.nn.Parameter):
                torch.ops.meshwright.mark_weight(upload.mesh)
            upload.twins[group[0]] = upload.mesh.detach()
            return upload
        # Strides and overlaps matter here, so the stretch of memory goes as it is.
        start, end = min(_span(args[i])[0] for i in group), max(_span(args[i])[1] for i in group)
        upload = _Upload(first.as_strided((end - start,), (1,), start), None)
        for index in group:
            host = args[index]
            twin = upload.mesh.as_strided(host.shape, host.stride(), host.storage_offset() - start)
            upload.twins[index] = twin.detach()
        return upload


class _Upload:
    """A CPU tensor on the device, and the inputs that show it."""

    def __init__(self, host: Tensor, mirror: _Mirror | None) -> None:
        self.host, self._mirror = host, mirror
        self.twins: dict[int, Tensor] = {}
        if mirror is None:
            self.mesh = host.to(MESH)
            return
        self._fingerprint = _fingerprint(host)
        if mirror.tensor is None or mirror.fingerprint != self._fingerprint:
            mirror.tensor = host.to(MESH)
        # A call that fails halfway may have written to it.
        self.mesh, mirror.fingerprint = mirror.tensor, None

    def settle(self, written: bool) -> None:
        if written:
            self.host.data.copy_(self.mesh)
        if self._mirror is not None and self._mirror.tensor is self.mesh:
            self._mirror.fingerprint = _fingerprint(self.host) if written else self._fingerprint


class _Downloads:
    """Results that share memory with one another, or with an input, do so on the CPU too."""

    def __init__(self, results: Sequence[Any], uploads: Sequence[_Upload], args: Sequence[Any]) -> None:
        tensors = {id(result): result for result in results if isinstance(result, Tensor)}
        self._showings = Counter(map(_storage, tensors.values()))
        self._fetched = {id(twin): args[index] for upload in uploads for index, twin in upload.twins.items()}
        self._wholes = {_storage(upload.mesh): (upload.mesh, upload.host) for upload in uploads}

    def fetch(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._fetched:
            self._fetched[id(tensor)] = self._download(tensor)
        fetched: Tensor = self._fetched[id(tensor)]
        return fetched

    def _download(self, tensor: Tensor) -> Tensor:
        storage = _storage(tensor)
        if (self._showings[storage] == 1 and storage not in self._wholes) or tensor.is_conj() or tensor.is_neg():
            return tensor.cpu()
        if tensor.grad_fn is not None:
            if (mesh := plain_base(tensor)) is None:
                return tensor.cpu()
            host = self.fetch(mesh)
        else:
            if storage not in self._wholes:
                whole = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
                self._wholes[storage] = whole, whole.cpu()
            mesh, host = self._wholes[storage]
        if mesh.stride() != host.stride() or mesh.dtype != tensor.dtype:
            return tensor.cpu()
        offset = tensor.storage_offset() - mesh.storage_offset() + host.storage_offset()
        return host.as_strided(tensor.shape, tensor.stride(), offset)


def _fingerprint(tensor: Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride(), torch.ops.meshwright.digest(tensor)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _span(tensor: Tensor) -> tuple[int, int]:
    """Of the elements of its storage."""
    start = int(tensor.storage_offset())
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + last + 1 if tensor.numel() else start


def _overlapping(args: Sequence[Any], positions: Sequence[int]) -> list[list[int]]:
    """Groups the tensors whose spans overlap."""
    by_storage = defaultdict(list)
    for index in positions:
        by_storage[_storage(args[index]), args[index].dtype].append(index)
    groups = []
    for members in by_storage.values():
        reach = 0
        for (start, end), index in sorted((_span(args[index]), index) for index in members):
            if start >= reach:
                groups.append([index])
            else:
                groups[-1].append(index)
            reach = max(reach, end)
    return groups


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), Tensor)


def _has_tensors(node: fx.Node) -> bool:
    return not isinstance(node.meta.get("example_value"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
