"""Makes `mesh` PyTorch's accelerator."""

import atexit
import contextlib
import importlib
import multiprocessing
import os
import site
import sys
import sysconfig
from pathlib import Path

import torch

from meshwright import _patches, _platform

PACKAGE = Path(__file__).parent


def install(ticket: str) -> None:
    _platform.require_matching_torch()
    _patches.check_all()
    from meshwright import _recorder

    torch.utils.rename_privateuse1_backend("mesh")
    framework = [f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, PACKAGE)]
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    _recorder.install(ticket, torch.nn.Parameter, framework, [f"{folder}{os.sep}" for folder in libraries])
    device_module = importlib.import_module("meshwright.device._device")
    torch._register_device_module("mesh", device_module)
    torch.utils.generate_methods_for_privateuse1_backend()
    device_module.join(ticket)
    # These need the device to exist.
    from meshwright.compat import (
        _attention_interfaces,
        _cuda_module,
        _cuda_names,
        _cuda_tensors,
        _data_parallel,
        _experts,
        _flop_counts,
        _fused_optimizers,
        _jpeg,
        _mapped_files,
        _raw_pointers,
        _safetensors,
        _saving,
        _scaled_mm,
    )
    from meshwright.compile import _compile
    from meshwright.device import _advice, _cuda, _failures, _moving, _optimizers, _sparse, _tracking

    def finish() -> None:
        """Lets the workers finish, so that an error in the last ops still fails the job."""
        if device_module._is_in_bad_fork() or (multiprocessing.parent_process() and not _optimizers.has_stepped()):
            return
        raised = hasattr(sys, "last_value")
        if not raised and (text := _tracking.unmatched_globs()):
            sys.stderr.writelines(f"meshwright: {line}\n" for line in text.splitlines())
            _recorder.fail_at_exit()
        with contextlib.suppress(RuntimeError):  # The launcher reports what has ended the job.
            try:
                _recorder.drain() if raised else _recorder.synchronize()
            except _failures.SURVIVABLE as error:
                print(f"meshwright: {error}", file=sys.stderr)
                _recorder.fail_at_exit()
            _recorder.finish_planning()
        with contextlib.suppress(RuntimeError):
            torch.ops.meshwright.await_autograd_thread()

    _tracking.track_modules()
    _optimizers.install()
    _sparse.install()
    atexit.register(finish)
    _print_from_host()
    for part in (_saving, _moving, _mapped_files, _safetensors, _jpeg, _compile, _attention_interfaces, _scaled_mm):
        part.install()
    _experts.install()
    if _recorder.loads_on_nodes() and _recorder.computes():
        from meshwright.data import _workers

        _workers.install()
    for part in (_cuda_tensors, _cuda_names, _cuda_module, _data_parallel, _fused_optimizers, _raw_pointers):
        part.install()
    _cuda.follow_switch()
    _advice.install()
    if torch.distributed.is_available():
        from meshwright.distributed import _counting, _world

        _world.install()
        _counting.install()
    _failures.watch_modules()
    _failures.watch_for_debuggers()
    _flop_counts.install()
    # The fast path of attention layers in evaluation is one op that cannot be split, and uses nested tensors.
    torch.backends.mha.set_fastpath_enabled(False)
    # Hugging Face would swap in downloaded kernels, which need a tensor's memory and refuse an unknown device.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")


def _print_from_host() -> None:
    """PyTorch formats a tensor with dozens of small ops and reads. One read of the whole is far quicker."""
    format_values = torch._tensor_str._tensor_str

    def format_on_host(self: torch.Tensor, indent: int) -> str:
        return str(format_values(self.cpu() if self.device.type == "mesh" else self, indent))

    _patches.assign(torch._tensor_str, "_tensor_str", format_on_host)
