"""Keeps sizes that come from a symbolic float out of the rest of a graph.

Detection models resize an image by a factor such as `min(800 / height, 1333 / width)`. With dynamic shapes, every later
size then nests that expression, and SymPy spends minutes on each reshape. A graph break gives them new symbols.
"""

import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable


def break_at_symbolic_scales() -> None:
    TorchInGraphFunctionVariable._get_handlers().setdefault(torch.nn.functional.interpolate, _check_scale)


def _check_scale(_: object, tracer: InstructionTranslatorBase, *args: object, **kwargs: object) -> None:
    """Returning lets Dynamo trace the call as it would have."""
    scale = args[2] if len(args) > 2 else kwargs.get("scale_factor")
    is_computed = isinstance(scale, SymNodeVariable) and not scale.sym_num.node.expr.is_Atom
    if is_computed and not (tracer.one_graph or tracer.error_on_graph_break):
        unimplemented(
            gb_type="interpolate with a scale that is computed from dynamic sizes",
            context="",
            explanation="Meshwright breaks the graph here, as the sizes that follow would take minutes to trace.",
            hints=["Pass `size` instead of `scale_factor`."],
        )
