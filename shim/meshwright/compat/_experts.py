"""Keeps the graph of Hugging Face's mixtures of experts from growing with the batch."""

import inspect
import sys
from types import ModuleType

import torch

from meshwright._imports import when_imported


def install() -> None:
    when_imported("transformers.integrations.moe", _sum_at_once)


def _sum_at_once(module: ModuleType) -> None:
    """It weights the experts' outputs in chunks to bound a temporary, which here is divided among the devices."""
    plain = getattr(module, "_weighted_sum", None)
    if plain is None or "chunk_bytes" not in inspect.signature(plain).parameters:
        return

    def weighted_sum(rows: torch.Tensor, weights: torch.Tensor, **options: int) -> object:
        return plain(rows, weights, **(options if rows.is_cpu else {"chunk_bytes": sys.maxsize}))

    vars(module)["_weighted_sum"] = weighted_sum
