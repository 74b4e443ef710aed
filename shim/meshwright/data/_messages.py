"""What the script and a loader on a node tell each other. Each message is one of these, pickled."""

from typing import NamedTuple

import torch


class Surroundings(NamedTuple):
    """What a forked worker would inherit."""

    folder: str
    path: list[str]
    argv: list[str]
    environment: dict[str, str]
    dtype: torch.dtype


class Start(NamedTuple):
    """A worker begins. The loader's next messages are for it."""

    surroundings: Surroundings
    # The data set and its functions, and then the classes among them. None if they are those of the last worker.
    shared: bytes | None
    call: bytes  # PyTorch's loop with its arguments, which name the shared objects and the queues by number.
    delivered: int  # So many results have come from an earlier worker, whose node was lost.


class Task(NamedTuple):
    """For the worker's queue of indices."""

    item: object


class Shutdown(NamedTuple):
    """The script wants no more batches."""


class Result(NamedTuple):
    pickled: bytes


class Printed(NamedTuple):
    stream: str
    text: str


class Failed(NamedTuple):
    reason: str


class Ended(NamedTuple):
    """The loader is free for another worker."""


# What a call's numbers stand for. Those from 0 on are the shared objects.
INDEX_QUEUE, RESULT_QUEUE, DONE_EVENT = -1, -2, -3
