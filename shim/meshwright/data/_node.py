"""A loader: the process on a node that runs PyTorch's own loop for one DataLoader worker after another.

Its daemon starts it with a socket and the stem of a path. It leaves the large tensors of its n-th message in STEM-n.
"""

import contextlib
import io
import os
import pickle
import queue
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, BinaryIO

import cloudpickle  # type: ignore[import-untyped]
import torch

from meshwright.data._messages import (
    DONE_EVENT,
    INDEX_QUEUE,
    RESULT_QUEUE,
    Ended,
    Failed,
    Printed,
    Result,
    Shutdown,
    Start,
    Surroundings,
    Task,
)

# A smaller tensor goes to the script, where it costs less than a read from this node would.
FEWEST_KEPT_BYTES = 16 << 10
# Of a frame of comm/control/message.h: the sizes of the envelope and of the payload.
HEADER = struct.Struct("<QQ")


class Link:
    """The daemon's envelopes are all alike, so one of them serves for the answers too."""

    def __init__(self, descriptor: int, stem: str) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._incoming = self._socket.makefile("rb")
        self._envelope = b""
        self._stem = stem
        self._sent = 0
        self._sending = threading.RLock()

    def receive(self) -> object:
        if len(header := self._incoming.read(HEADER.size)) < HEADER.size:
            os._exit(0)
        self._envelope, payload = map(self._incoming.read, HEADER.unpack(header))
        return pickle.loads(payload)

    def send(self, message: object, tensors: list[torch.Tensor] | None = None) -> None:
        payload = pickle.dumps(message)
        with self._sending:
            if tensors:
                with open(f"{self._stem}-{self._sent}", "wb") as file:
                    file.writelines(map(_memory_of, tensors))
            self._socket.sendall(HEADER.pack(len(self._envelope), len(payload)) + self._envelope + payload)
            self._sent += 1


def _memory_of(tensor: torch.Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


class Output(io.TextIOBase):
    """What a data set prints reaches the script's terminal, a line at a time."""

    def __init__(self, link: Link, name: str, plain: BinaryIO) -> None:
        self._link, self._name, self.buffer = link, name, plain
        self._text = ""

    def write(self, text: str) -> int:
        self._text += text
        if "\n" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        if self._text:
            self._link.send(Printed(self._name, self._text))
            self._text = ""

    def fileno(self) -> int:
        return self.buffer.fileno()


class ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A class that came from the script is named by its number, as a copy of it would overwrite the original there."""

    def __init__(self, file: BinaryIO, classes: dict[int, int]) -> None:
        super().__init__(file)
        self.kept: list[torch.Tensor] = []
        self._classes = classes
        self._kept_bytes = 0
        self._tensors: dict[int, tuple[torch.Tensor, object]] = {}

    def persistent_id(self, value: object) -> object:
        if isinstance(value, type):
            return self._classes.get(id(value))
        if type(value) is not torch.Tensor or not _is_plain(value):
            return None
        if id(value) not in self._tensors:
            strides = torch.empty_like(value, device="meta").stride()
            self._tensors[id(value)] = value, (len(self._tensors), value.dtype, value.shape, strides, self._keep(value))
        return self._tensors[id(value)][1]

    def _keep(self, tensor: torch.Tensor) -> int | bytearray:
        """Its offset in the batch's file, or else its bytes."""
        if tensor.nbytes < FEWEST_KEPT_BYTES:
            return bytearray(_memory_of(tensor))
        self.kept.append(tensor)
        self._kept_bytes += tensor.nbytes
        return self._kept_bytes - tensor.nbytes


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout == torch.strided and tensor.numel() > 0 and not special and not vars(tensor)


class Worker:
    """It is also the loop's queue of results."""

    def __init__(self, link: Link, start: Start, shared: bytes) -> None:
        self.tasks: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.done = threading.Event()
        self._link, self._start, self._shared = link, start, shared
        self._repeats = start.delivered
        self._classes: dict[int, int] = {}

    def run(self, home: "Home") -> None:
        try:
            home.adopt(self._start.surroundings)
            loop, arguments = self._unpickle()
        except Exception as error:
            return self._fail("it cannot load the data set", error)
        try:
            loop(*arguments)
        except Exception as error:
            self._fail("it cannot pass a batch on", error)
        return None

    def _fail(self, what: str, error: Exception) -> None:
        self._link.send(Failed(f"{what}: {''.join(traceback.format_exception_only(error)).strip()}"))

    def _unpickle(self) -> tuple[Callable[..., None], tuple[object, ...]]:
        unpickler = pickle.Unpickler(io.BytesIO(self._shared))
        shared, self._held_classes = unpickler.load(), unpickler.load()
        self._classes = {id(kind): number for number, kind in enumerate(self._held_classes)}
        named = dict(enumerate(shared)) | {INDEX_QUEUE: self.tasks, RESULT_QUEUE: self, DONE_EVENT: self.done}

        class CallUnpickler(pickle.Unpickler):
            def persistent_load(self, number: Any) -> object:  # noqa: ANN401
                return named[number]

        loop, arguments = CallUnpickler(io.BytesIO(self._start.call)).load()
        return loop, arguments

    def put(self, result: object) -> None:
        if self._repeats > 0:
            self._repeats -= 1
            return
        pickled = io.BytesIO()
        pickler = ResultPickler(pickled, self._classes)
        pickler.dump(result)
        self._link.send(Result(pickled.getvalue()), pickler.kept)

    def cancel_join_thread(self) -> None:
        """Nothing is buffered."""

    def close(self) -> None:
        """The link serves the next worker."""


class Home:
    """This process as its daemon has started it. The node's own variables hold over the script's."""

    def __init__(self, shelf: str) -> None:
        self._shelf, self._path, self._environment = shelf, list(sys.path), dict(os.environ)

    def adopt(self, surroundings: Surroundings) -> None:
        # Where the script's folder is missing, a relative path must fail and not find some other file.
        os.chdir(surroundings.folder if os.path.isdir(surroundings.folder) else self._shelf)
        sys.path[:] = dict.fromkeys([*surroundings.path, *self._path])
        sys.argv[:] = surroundings.argv
        os.environ.update(surroundings.environment | self._environment)
        torch.set_default_dtype(surroundings.dtype)


def _listen(link: Link, workers: queue.SimpleQueue[Worker]) -> None:
    shared = b""
    while True:
        match link.receive():
            case Start() as start:
                shared = start.shared or shared
                workers.put(worker := Worker(link, start, shared))
            case Task(item):
                worker.tasks.put(item)
            case Shutdown():
                worker.done.set()


def main() -> None:
    # The default collate_fn would build each batch in new shared memory, for a parent that is not there.
    storage_class: Any = torch.UntypedStorage
    storage_class._new_shared = lambda size, *, device="cpu": torch.UntypedStorage(size, device=device)
    link, home = Link(int(sys.argv[1]), sys.argv[2]), Home(os.path.dirname(sys.argv[2]))
    workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(link, workers), daemon=True).start()
    while True:
        worker = workers.get()
        out, err = Output(link, "stdout", sys.stdout.buffer), Output(link, "stderr", sys.stderr.buffer)
        with out, err, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            worker.run(home)
        link.send(Ended())


if __name__ == "__main__":
    main()
