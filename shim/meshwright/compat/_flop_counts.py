"""Teaches `FlopCounterMode` the ops that the device has in place of PyTorch's."""

from types import ModuleType

import torch

from meshwright._imports import when_imported

Shape = torch.Size


def install() -> None:
    when_imported("torch.utils.flop_counter", _register)


def _register(counter: ModuleType) -> None:
    def per_query_head(query: Shape, other: Shape) -> Shape:
        return Shape((*query[:2], *other[2:]))

    def forward(query: Shape, key: Shape, value: Shape, *args: object, **kwargs: object) -> int:
        return int(counter.sdpa_flop_count(query, per_query_head(query, key), per_query_head(query, value)))

    def backward(query: Shape, key: Shape, value: Shape, *args: object, **kwargs: object) -> int:
        gradient = Shape((*query[:3], value[3]))
        keys, values = per_query_head(query, key), per_query_head(query, value)
        return int(counter.sdpa_backward_flop_count(gradient, query, keys, values))

    counter.register_flop_formula(torch.ops.meshwright.attention)(forward)
    counter.register_flop_formula(torch.ops.meshwright.attention_backward)(backward)
