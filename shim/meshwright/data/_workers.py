"""Gives PyTorch's DataLoader a multiprocessing context whose processes run on the nodes.

So it is still PyTorch that deals out the indices, seeds the workers, orders the batches and raises their errors.
"""

import functools
import os
import pickle
import queue
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import dataloader

from meshwright import _recorder
from meshwright._notice import notice
from meshwright._patches import wrap
from meshwright.data import _messages
from meshwright.data._loaders import Gone, Loader, Loaders
from meshwright.data._messages import Ended, Failed, Printed, Result, Shutdown, Start, Surroundings, Task
from meshwright.data._pickling import Shared
from meshwright.device import _device

# A worker is given up once it has been lost so many times without an answer in between.
_MOST_LOSSES = 8
_HISTORY_IN_MEMORY = 1 << 20


def install() -> None:
    wrap(dataloader._MultiProcessingDataLoaderIter, "__init__", _start_on_nodes)
    wrap(dataloader._SingleProcessDataLoaderIter, "__init__", _start_here)


@functools.cache
def _loaders() -> Loaders | None:
    links = _recorder.loader_links()
    return Loaders(links) if links else None


def _start_here(plain: Callable[..., None], iterator: object, loader: object) -> None:
    notice("data.on_nodes moves a DataLoader's workers. One with num_workers=0 has none, and loads in the script.")
    plain(iterator, loader)


def _start_on_nodes(plain: Callable[..., None], iterator: object, loader: Any) -> None:  # noqa: ANN401
    loaders = None if _device._is_in_bad_fork() else _loaders()
    plain(iterator, _WithContext(loader, _Context(loaders, loader)) if loaders else loader)


class _WithContext:
    def __init__(self, loader: object, context: object) -> None:
        self._loader, self.multiprocessing_context = loader, context

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)


class _Queue(queue.SimpleQueue[object]):
    """A worker's queue of indices passes them on instead."""

    forward: Callable[[object], None] | None = None

    def put(self, item: object, block: bool = True, timeout: float | None = None) -> None:
        (self.forward or super().put)(item)

    def cancel_join_thread(self) -> None:
        """Nothing is buffered."""

    def close(self) -> None:
        self.forward = None


class _Context:
    def __init__(self, loaders: Loaders, loader: Any) -> None:  # noqa: ANN401
        self.loaders = loaders
        self._objects = [loader.dataset, loader.collate_fn, loader.worker_init_fn]
        self.Queue, self.Event = _Queue, threading.Event
        # These would make a loader take itself for the script.
        own = "MESHWRIGHT_", "LD_", "PYTHONHOME"
        environment = {name: value for name, value in os.environ.items() if not name.startswith(own)}
        path = [os.path.abspath(folder) for folder in sys.path]
        self.surroundings = Surroundings(os.getcwd(), path, list(sys.argv), environment, torch.get_default_dtype())

    @functools.cached_property
    def shared(self) -> Shared:
        return Shared(self._objects)

    def Process(self, target: object, args: tuple[object, ...]) -> "_Worker":
        indices, results = (each for each in args if isinstance(each, _Queue))
        (done,) = (each for each in args if isinstance(each, threading.Event))
        numbers = _messages.INDEX_QUEUE, _messages.RESULT_QUEUE, _messages.DONE_EVENT
        call = self.shared.pickle_call(
            (target, args), dict(zip(map(id, (indices, results, done)), numbers, strict=True))
        )
        worker = _Worker(self, call, results, done)
        indices.forward = worker.give
        return worker


class _Failure(ExceptionWrapper):
    """The DataLoader raises it in place of a batch."""

    def __init__(self, text: str) -> None:
        self._text = text

    def reraise(self) -> None:
        raise RuntimeError(self._text)


class _Worker:
    """If its node is lost, another goes through the same tasks, and so gets to the same state and the same batches."""

    def __init__(self, context: _Context, call: bytes, results: _Queue, done: threading.Event) -> None:
        self.pid = os.getpid()  # PyTorch watches it for a child's death, and it is no child.
        self._context, self._loaders, self._call, self._results, self._done = (
            context,
            context.loaders,
            call,
            results,
            done,
        )
        self._loader: Loader | None = None
        self._history = tempfile.SpooledTemporaryFile(_HISTORY_IN_MEMORY)  # noqa: SIM115
        self._unanswered: list[object] = []  # Each task's number, or the order to begin an epoch.
        self._delivered = self._losses = 0
        self._failure: _Failure | None = None
        self._ended = threading.Event()

    def start(self) -> None:
        with self._loaders.lock:
            shared = self._context.shared
            self._loader = loader = self._loaders.take(shared.digest, self._hear)
            known, loader.digest = loader.digest == shared.digest, shared.digest
            self._send(
                Start(self._context.surroundings, None if known else shared.pickled, self._call, self._delivered)
            )
            end = self._history.seek(0, os.SEEK_END)
            self._history.seek(0)
            while self._history.tell() < end:
                self._send(pickle.load(self._history))

    def _send(self, message: object) -> None:
        if self._loader:
            self._loaders.send(self._loader, pickle.dumps(message))

    def give(self, item: Any) -> None:  # noqa: ANN401
        with self._loaders.lock:
            if self._ended.is_set():
                return
            if item is None and self._done.is_set():
                self._send(Shutdown())
            elif item is not None:
                self._unanswered.append(item[0] if isinstance(item, tuple) else item)
            pickle.dump(Task(item), self._history)
            self._send(Task(item))
            self._refuse_tasks()

    def _hear(self, message: object, batch: _recorder.Batch) -> None:
        assert self._loader
        node = self._loader.node
        match message:
            case Result(pickled):
                self._deliver(pickled, batch, node)
            case Printed(stream, text):
                print(text, end="", file=getattr(sys, stream), flush=True)
            case Ended():
                self._loader.listener = None
                self._loader = None
                if not self._failure:
                    self._end()
            case Gone(is_lost=True) if self._losses < _MOST_LOSSES and not self._done.is_set():
                self._losses += 1
                try:
                    self.start()
                except RuntimeError as error:
                    self._fail(node, str(error))
            case Gone(reason) | Failed(reason):
                self._fail(node, reason)

    def _deliver(self, pickled: bytes, batch: _recorder.Batch, node: str) -> None:
        try:
            task, data = self._context.shared.unpickle_result(pickled, batch)
        except Exception as error:
            return self._fail(node, f"its batch cannot be unpickled in the script: {error!r}")
        self._delivered, self._losses = self._delivered + 1, 0
        if isinstance(data, ExceptionWrapper):
            data.where += f" on node {node}"
        del self._unanswered[: self._unanswered.index(task) + 1]  # An exhausted iterable skips its tasks.
        self._results.put((task, data))
        return None

    def _fail(self, node: str, reason: str) -> None:
        self._failure = _Failure(f"The DataLoader worker on node {node} has failed, as {reason}")
        if self._loader:
            self._loaders.close(self._loader)
        self._loader = None
        self._refuse_tasks()

    def _refuse_tasks(self) -> None:
        while self._failure and self._unanswered:
            task = self._unanswered.pop(0)
            self._results.put((task, self._failure if isinstance(task, int) else None))

    def _end(self) -> None:
        self._history.close()
        self._ended.set()

    def is_alive(self) -> bool:
        return not self._ended.is_set()

    def join(self, timeout: float | None = None) -> None:
        if self._loader and threading.current_thread() is not self._loaders.thread:
            self._ended.wait(timeout)

    def terminate(self) -> None:
        with self._loaders.lock:
            if self._loader:
                self._loaders.close(self._loader)
            self._end()
