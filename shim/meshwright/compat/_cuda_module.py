"""The CUDA stand-in for `torch.cuda`. What is not named here is built on what is, or is refused."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from meshwright import _patch_table as table
from meshwright._imports import when_imported
from meshwright._notice import notice
from meshwright._patches import assign, targets
from meshwright.device import _device
from meshwright.device._cuda import refusal, refuse, replace, swap, translate
from meshwright.device._device import Device

_USE_COMPILE = "Use torch.compile to cut Python's cost. The workers replay each step's plan already."
_NEED_A_GPU = {
    table.CUDA_GRAPHS: _USE_COMPILE,
    table.CUDA_GAUGES: "The job's --report has each worker's figures.",
    table.CUDA_HANDLES: "Use PyTorch's own ops and tensors.",
}


def install() -> None:
    for owner, name, _ in targets(table.CUDA_AS_ON_THE_DEVICE):
        replace(owner, name, getattr(_device, name))
    for owner, name, _ in targets(table.CUDA_WITHOUT_EFFECT):
        replace(owner, name, lambda *args, **kwargs: None)
    for patch, alternative in _NEED_A_GPU.items():
        for owner, name, path in targets(patch):
            replace(owner, name, refusal(f"torch.cuda.{path.partition('.__')[0]}", alternative))
    for name, ours in _functions().items():
        replace(torch.cuda, name, ours)
    for module in (torch.cuda, torch.cuda.memory):
        replace(module, "_lazy_init", _refuse_caller)
        replace(module, "_get_device_index", _index_of)
    for module in (torch.cuda, torch.cuda.streams):
        swap(module, "Event", _device.Event)
        swap(module, "Stream", _device.Stream)
    swap(torch.cuda, "default_generators", (_device.default_generator,))

    for owner, name, _ in targets(table.CUDA_ATTENTION_CHECKS):
        replace(owner, name, lambda *args, **kwargs: False)
    when_imported("torch._inductor.config", _hide_from_triton)
    when_imported("torch._dynamo.utils", lambda module: module.common_constant_types.add(_device.Properties))
    _accept_cuda_in_accelerator()
    _profile_without_cuda()


def _functions() -> dict[str, Callable[..., object]]:
    def exchange_device(index: int) -> int:
        _device.set_device(index)
        return -1 if index < 0 else 0

    accelerator = torch.accelerator
    return {
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "device_memory_used": lambda device=None: accelerator.memory_allocated(device),
        "get_allocator_backend": lambda: "native",
        "get_per_process_memory_fraction": lambda device=None: 1.0,
        "get_sync_debug_mode": lambda: 0,
        "is_current_stream_capturing": lambda: False,
        "memory_stats_as_nested_dict": lambda device=None: torch._C._accelerator_getDeviceStats(_index_of(device)),
        "reset_accumulated_memory_stats": lambda device=None: accelerator.reset_accumulated_memory_stats(device),
        "reset_peak_memory_stats": lambda device=None: accelerator.reset_peak_memory_stats(device),
    }


def _index_of(device: Device | torch.cuda.device, optional: bool = True, allow_cpu: bool = False) -> int:
    if isinstance(device, torch.cuda.device):
        return int(device.idx)
    if isinstance(device, int) or device is None:
        return device or 0
    device = torch.device(translate(device))
    if allow_cpu and device.type == "cpu":
        return -1
    if device.type != "mesh":
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return device.index or 0


def _refuse_caller() -> None:
    """Whatever is about to use the real CUDA starts it through here, behind the switch's own frame."""
    caller = sys._getframe(2)
    module = str(caller.f_globals.get("__name__"))
    what = f"{module}.{caller.f_code.co_name}" if module.startswith("torch.") else "This use of CUDA"
    refuse(what, 'Name the device "mesh" instead, or reach a local GPU inside `with mw.mock_cuda(enabled=False)`.')


def _hide_from_triton(config: ModuleType) -> None:
    """PyTorch would take the device's capability as a sign that it can run Triton."""
    assign(config, "triton_disable_device_detection", True)


def _accept_cuda_in_accelerator() -> None:
    index_of = torch.accelerator._utils._get_device_index
    for name in ("torch.accelerator", "torch.accelerator.memory", "torch.accelerator.random"):
        if module := sys.modules.get(name):
            replace(module, "_get_device_index", lambda device, optional=False: index_of(translate(device), optional))
    if graph := getattr(torch.accelerator, "Graph", None):
        replace(graph, "__new__", refusal("torch.accelerator.Graph", _USE_COMPILE))


def _profile_without_cuda() -> None:
    real_init = torch.autograd.profiler.profile.__init__

    def init(self: torch.autograd.profiler.profile, *args: Any, **kwargs: Any) -> None:  # noqa: ANN401
        if kwargs.get("use_device") == "cuda":
            notice("the profiler sees only the script's process. The job's --report has the workers' times.")
            kwargs.update(use_device=None, use_cpu=True)
        real_init(self, *args, **kwargs)

    replace(torch.autograd.profiler.profile, "__init__", init)
