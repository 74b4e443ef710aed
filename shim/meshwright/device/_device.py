"""`torch.mesh`: the functions that PyTorch expects of an accelerator. The whole cluster is its one device."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import torch

from meshwright import _recorder
from meshwright._patches import assign
from meshwright.device._cuda import refuse, translate

Device = torch.device | str | int | None

_PROCESS = os.getpid()

# torch.utils.checkpoint replays a device's random draws only if this is set.
_initialized = True

default_generator = torch.Generator("mesh")
default_generator.seed()


@dataclass(frozen=True)
class Properties:
    """The workers together, under the names that a GPU's properties have."""

    name: str
    total_memory: int
    multi_processor_count: int
    # Scripts take compute capability 8.0 to mean bf16, which CPU workers have, and later ones to mean special kernels.
    major: int = 8
    minor: int = 0
    is_integrated: int = 0
    is_multi_gpu_board: int = 0

    @property
    def gcnArchName(self) -> str:
        return self.name


_properties: Properties
workers = 1


def join(ticket: str) -> None:
    global _properties, workers
    count, bytes_each, gpu, capability, processors = torch.ops.meshwright.describe_workers(ticket)
    workers = count
    if gpu:
        name = f"Meshwright ({count} x {gpu})"
        _properties = Properties(name, count * bytes_each, count * processors, *divmod(capability, 10))
    else:
        _properties = Properties(f"Meshwright ({count} CPU worker{'s' * (count > 1)})", count * bytes_each, count)
    torch.ops.meshwright.set_default_generator(default_generator)
    assign(torch._C, "_accelerator_getMemoryInfo", mem_get_info)


class Stream(torch.Stream):
    """Each is the device's one stream."""

    def __new__(cls, device: Device = None, priority: int = 0) -> Self:
        set_device(device)
        return super().__new__(cls, "mesh", priority=priority)

    @property
    def cuda_stream(self) -> int:
        refuse("Stream.cuda_stream", "Use PyTorch's own ops, which need no stream.")


class _EventType(type):
    """It makes plain events, as PyTorch's methods refuse a subclass's."""

    def __call__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> torch.Event:
        return torch.Event("mesh", enable_timing=enable_timing, blocking=blocking, interprocess=interprocess)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "mesh"


class Event(torch.Event, metaclass=_EventType):
    pass


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Device) -> None:
    if isinstance(device, str | torch.device):
        device = torch.device(translate(device))
        if device.type != "mesh":
            raise ValueError(f"Expected the mesh device, but got {device}.")
    index = device.index if isinstance(device, torch.device) else device
    if index is not None and index > 0:
        raise RuntimeError(f"There is no device mesh:{index}. The whole cluster is the one device mesh:0.")


@contextlib.contextmanager
def device(device: Device) -> Iterator[None]:
    set_device(device)
    yield


def get_device_properties(device: Device = None) -> Properties:
    set_device(device)
    return _properties


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and the total bytes, as if the workers' memory were one device's."""
    total = get_device_properties(device).total_memory
    return max(total - torch.accelerator.memory_allocated(), 0), total


def synchronize(device: Device = None) -> None:
    """Runs everything recorded so far, and waits for it."""
    _recorder.synchronize()


def current_stream(device: Device = None) -> Stream:
    return Stream(device)


default_stream = current_stream


def set_stream(stream: torch.Stream | None) -> None:
    """There is only one."""


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def manual_seed(seed: int) -> None:
    default_generator.manual_seed(int(seed))


def seed() -> None:
    default_generator.seed()


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    default_generator.set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for state in new_states:
        set_rng_state(state)


# Libraries ask an accelerator's own module for these.
memory_allocated, max_memory_allocated = torch.accelerator.memory_allocated, torch.accelerator.max_memory_allocated
memory_reserved, max_memory_reserved = torch.accelerator.memory_reserved, torch.accelerator.max_memory_reserved
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats


def empty_cache() -> None:
    """The workers' memory is the plans' to give back."""


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def _is_in_bad_fork() -> bool:
    return os.getpid() != _PROCESS
