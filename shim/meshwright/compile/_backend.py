"""The back end of `torch.compile(backend="meshwright")`, which PyTorch finds by its entry point."""

import copy
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any], **_: object) -> Callable[..., Sequence[Any]]:
    """The ignored keywords, `mode` and `options`, tune Inductor's kernels."""
    if "meshwright.device._device" not in sys.modules:
        raise RuntimeError(
            'torch.compile(backend="meshwright") needs workers. '
            "Start the script with `meshwright launch`, or call mw.init() first."
        )
    from meshwright.compile._compiled_graph import CompiledGraph
    from meshwright.compile._host_graph import HostCall, move_to_mesh
    from meshwright.compile._program import Program

    module, constants = _lift_constants(module)
    examples = [*example_inputs, *constants]
    inputs = module.graph.find_nodes(op="placeholder")
    on_cpu = [index for index, example in enumerate(examples) if _lies_on(example, "cpu")]
    devices = {value.device.type for node in module.graph.nodes for value in _tensors_of(node)}
    host_call = None
    if "mesh" in devices:
        uploaded = [index for index in on_cpu if _is_only_uploaded(inputs[index])]
    elif devices == {"cpu"} and any(examples[index].dim() or examples[index].requires_grad for index in on_cpu):
        # Dynamo passes a float that may change as a tensor.
        uploaded = [index for index in on_cpu if any(user.target != "item" for user in inputs[index].users)]
        host_call = HostCall(module.graph, uploaded, {index for index in uploaded if _is_state(examples[index])})
        move_to_mesh(module)
    else:  # It only works on numbers, or makes constants, as graphs between two breaks often do.
        return lambda *args: module(*args, *constants)

    on_mesh = [index in uploaded or _lies_on(example, "mesh") for index, example in enumerate(examples)]
    parameters = [index for index, example in enumerate(examples) if isinstance(example, torch.nn.Parameter)]
    graph = CompiledGraph(Program(module), on_mesh, parameters)
    for example, marked in zip(examples, on_mesh, strict=True):
        if not marked and not _is_number(example):
            kind = f"tensor on {example.device}" if isinstance(example, Tensor) else type(example).__name__
            graph.give_up(f"it takes a {kind}")

    def call(*given: object) -> Sequence[Any]:
        args: list[Any] = [*given, *constants]
        run = graph.bind(args)
        if host_call is not None:
            return host_call(run, args)
        for index in uploaded:
            args[index] = args[index].to("mesh")
        return run(args)

    return call


def _lift_constants(module: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    """Turns the tensors that the graph holds, such as an optimizer's state, into its last inputs."""
    constants = []
    graph = copy.deepcopy(module.graph)  # Dynamo goes on to read the inputs of its own.
    for node in graph.find_nodes(op="get_attr"):
        value = attrgetter(node.target)(module)
        if isinstance(value, Tensor):
            with graph.inserting_before(next(other for other in graph.nodes if other.op != "placeholder")):
                lifted = graph.placeholder(f"{node.name}_input")
            node.replace_all_uses_with(lifted, propagate_meta=True)
            graph.erase_node(node)
            constants.append(value)
    return fx.GraphModule(module, graph) if constants else module, constants


def _tensors_of(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(node.meta.get("example_value")) if isinstance(leaf, Tensor)]


def _lies_on(value: object, device: str) -> bool:
    return isinstance(value, Tensor) and value.device.type == device


def _is_number(value: object) -> bool:
    return value.dim() == 0 and not value.requires_grad if isinstance(value, Tensor) else isinstance(value, _NUMBERS)


def _is_state(tensor: Tensor) -> bool:
    """Dynamo marks the tensors that it has found in modules."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def _is_only_uploaded(node: fx.Node) -> bool:
    """As a batch is whose `.to(device)` lies inside the compiled function."""
    if len(node.users) != 1:
        return False
    (user,) = node.users
    moves = user.target in ("to", "cuda", "mesh") and user.args[0] is node
    return moves and _lies_on(user.meta.get("example_value"), "mesh")
