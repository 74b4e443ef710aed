"""The script's side of what travels to a loader, and back."""

import hashlib
import io
import mmap
import pickle
from typing import Any, BinaryIO

import cloudpickle  # type: ignore[import-untyped]
import numpy
import torch

from meshwright import _recorder
from meshwright.data._stand_in import StandIn


class _SharedPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """What the script's own file defines goes by value, as a node must not run that file."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.classes: list[type] = []

    def reducer_override(self, value: object) -> object:
        if isinstance(value, type):
            self.classes.append(value)
        if isinstance(value, numpy.memmap) and isinstance(value.base, mmap.mmap) and value.mode == "r":
            order = "C" if value.flags.c_contiguous else "F"
            return numpy.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
        return super().reducer_override(value)


class Shared:
    """A loader's data set and functions, as they are now. They are pickled once for all its workers."""

    def __init__(self, objects: list[object]) -> None:
        self._objects = objects
        file = io.BytesIO()
        pickler = _SharedPickler(file)
        try:
            pickler.dump(objects)
        except Exception as error:
            raise RuntimeError(
                f"data.on_nodes sends a DataLoader's data set to the nodes, but this one cannot be pickled: {error}. "
                "Open files and connections in __getitem__ or worker_init_fn, as for the start method spawn."
            ) from error
        self._classes = list(pickler.classes)
        pickler.dump(self._classes)
        self.pickled = file.getvalue()
        self.digest = hashlib.sha256(self.pickled).digest()

    def pickle_call(self, call: object, channels: dict[int, int]) -> bytes:
        """`channels` has the numbers of the queues and of the event, by their ids."""
        numbers = channels | {id(value): number for number, value in enumerate(self._objects) if value is not None}

        class CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: object) -> int | None:
                return numbers.get(id(value))

        file = io.BytesIO()
        CallPickler(file).dump(call)
        return file.getvalue()

    def unpickle_result(self, pickled: bytes, batch: _recorder.Batch) -> Any:  # noqa: ANN401
        return _ResultUnpickler(pickled, batch, self._classes).load()


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, batch: _recorder.Batch, classes: list[type]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._batch, self._classes = batch, classes
        self._tensors: dict[int, torch.Tensor] = {}

    def persistent_load(self, name: Any) -> object:  # noqa: ANN401
        if isinstance(name, int):
            return self._classes[name]
        number, dtype, shape, strides, place = name
        if number not in self._tensors:
            memory = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            self._tensors[number] = (
                StandIn.over(memory, self._batch, place)
                if isinstance(place, int)
                else memory.copy_(torch.frombuffer(place, dtype=dtype).view(shape))
            )
        return self._tensors[number]
