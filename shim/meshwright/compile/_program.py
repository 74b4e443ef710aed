"""Runs one of Dynamo's graphs op by op, each in the module and at the line in which it was traced."""

import functools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch._dynamo.utils import orig_code_map
from torch.utils.checkpoint import checkpoint

from meshwright import _recorder
from meshwright.device._places import Call, Place, locate
from meshwright.device._tracking import running_calls

# The modules whose calls a node lies in, outermost first, as expressions such as L['self'].captures.0
Stack = tuple[str, ...]
Places = Mapping[Stack, Place]
Frames = tuple[tuple[str, int], ...]

_CHECKPOINTS = (torch.ops.higher_order.tag_activation_checkpoint, torch.ops.higher_order.wrap_activation_checkpoint)


class _Step(NamedTuple):
    node: fx.Node
    stack: Stack
    frames: Frames
    last_uses: list[fx.Node]


class Program:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        nodes = list(module.graph.nodes)
        last_user = {used: node for node in nodes for used in node.all_input_nodes}
        last_uses = defaultdict(list)
        for used, user in last_user.items():
            last_uses[user].append(used)
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        self._steps = [
            _Step(node, _stack_of(node), _frames_in(node.stack_trace or ""), last_uses[node])
            for node in nodes
            if node.op not in ("placeholder", "output")
        ]
        self._results = nodes[-1].args[0]
        self._bodies = {
            node: Program(attrgetter(node.args[0].target)(module)) for node in nodes if node.target in _CHECKPOINTS
        }

    @property
    def line(self) -> str:
        """The first that it runs."""
        return next((f"{step.frames[-1][0]}:{step.frames[-1][1]}" for step in self._steps if step.frames), "?")

    def find_places(self) -> Places:
        """Call it from within the compiled code. Dynamo gives one graph to all modules of the same make."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code not in orig_code_map:
            frame = frame.f_back
        names = {"L": frame.f_locals, "G": frame.f_globals} if frame else {}
        calls: dict[Stack, list[Call]] = {(): list(running_calls())}
        for stack in self._stacks():
            for depth in range(1, len(stack) + 1):
                if stack[:depth] not in calls:
                    outer, module = calls[stack[: depth - 1]], _evaluate(stack[depth - 1], names)
                    inner = [locate(module, outer)[0]] if isinstance(module, nn.Module) else []
                    calls[stack[:depth]] = outer + inner
        return {stack: inside[-1].place for stack, inside in calls.items() if inside}

    def run(self, places: Places, *args: object) -> Sequence[Any]:
        values: dict[fx.Node, Any] = dict(zip(self._inputs, args, strict=True))
        depth = _recorder.module_depth()
        try:
            for node, stack, frames, last_uses in self._steps:
                _recorder.leave_modules(depth)
                if stack in places:
                    _recorder.enter_module(*places[stack])
                _recorder.set_traced_frames(frames)
                values[node] = self._call(places, node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
                for used in last_uses:
                    del values[used]
            results: Sequence[Any] = fx.map_arg(self._results, values.__getitem__)
            return results
        finally:
            _recorder.leave_modules(depth)
            _recorder.set_traced_frames(())

    def _call(self, places: Places, node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if node in self._bodies:
            # Dynamo's own op leaves it to Inductor to repeat the random draws.
            return checkpoint(functools.partial(self._bodies[node].run, places), *args[1:], use_reentrant=False)
        if callable(node.target):
            return node.target(*args, **kwargs)
        if node.op == "call_method":
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        attribute = attrgetter(node.target)(self._module)
        return attribute(*args, **kwargs) if node.op == "call_module" else attribute

    def _stacks(self) -> Iterator[Stack]:
        yield from (step.stack for step in self._steps)
        for body in self._bodies.values():
            yield from body._stacks()


def _stack_of(node: fx.Node) -> Stack:
    return tuple(name for name, _ in node.meta.get("nn_module_stack", {}).values())


def _frames_in(trace: str) -> Frames:
    """Innermost first."""
    return tuple((file, int(line)) for file, line in re.findall(r'^ *File "(.*)", line (\d+)', trace, re.M)[::-1])


def _evaluate(expression: str, names: dict[str, Any]) -> object:
    """None if it uses one of Dynamo's private helpers. That module's ops then count as its caller's."""
    # A child's name may be any text, such as a number.
    if parts := re.fullmatch(r"(.+)\.([^.\[\]()']+)", expression):
        holder = _evaluate(parts[1], names)
        children = holder._modules if isinstance(holder, nn.Module) else {}
        return children[parts[2]] if parts[2] in children else getattr(holder, parts[2], None)
    try:
        return eval(re.sub(r"\.(\d\w*)", r"._modules['\1']", expression), dict(names))
    except (AttributeError, LookupError, NameError, SyntaxError, TypeError):
        return None
