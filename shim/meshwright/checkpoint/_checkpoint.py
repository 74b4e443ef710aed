"""Checkpoints that hold whole tensors, and so load under any layout, and without Meshwright."""

import fcntl
import os
from pathlib import Path
from typing import TypeVar

from meshwright._signals import handlers_deferred

State = TypeVar("State")


def save(state: object, folder: str | os.PathLike[str]) -> None:
    """Writes `state` into `folder`. An earlier checkpoint there stays whole until this one is.

    `state` is any nesting of dicts, lists and tuples, with tensors, plain values, and objects that have a `state_dict`.
    """
    import torch

    from meshwright.checkpoint import _shards, _state_tree

    tensors: dict[str, torch.Tensor] = {}
    with handlers_deferred():
        _shards.write(Path(folder), _state_tree.flatten(state, tensors), tensors)


def load(state: State, folder: str | os.PathLike[str]) -> State:
    """Fills `state` from the checkpoint in `folder`, and returns it. An empty dict gets everything, on the CPU.

    Tensors are overwritten in place, and objects get `load_state_dict`. If a shard is damaged, or any part of the state
    does not fit, it raises CheckpointError and changes nothing.
    """
    from meshwright.checkpoint import _filling, _shards

    with handlers_deferred(), _shards.locked(Path(folder), fcntl.LOCK_SH):
        _filling.Filling(_shards.Reader(Path(folder)), state).apply()
    return state
