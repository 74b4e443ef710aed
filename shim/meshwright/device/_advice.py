"""Tells a script that would not use the cluster what to change."""

import functools
import multiprocessing
import sys
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

import torch

from meshwright import _recorder
from meshwright._patches import assign

_SINGLE_DEVICE = (
    "Under Meshwright a script runs once, and the whole cluster is its one device. Run its single-device path: "
    "without torchrun, init_process_group and DistributedDataParallel, and with the global batch size."
)
# The launcher hides these.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_PROCID")


def install() -> None:
    _explain_missing_ranks()
    if torch.distributed.is_available():
        _refuse_process_groups()


def first_step_check() -> Callable[..., None]:
    """A hook for the start of an optimizer's step."""
    stepped = False

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal stepped
        if stepped:
            return
        stepped = True
        devices = {weight.device.type for group in optimizer.param_groups for weight in group["params"]}
        if "mesh" not in devices and not _recorder.has_recorded() and not multiprocessing.parent_process():
            print(
                "meshwright: the script has not used the device by its first optimizer step, so it trains in its own "
                'process while the workers idle. Add `model.to("mesh")` before making the optimizer, and move each '
                'batch with `.to("mesh")`. "cuda" names the same device.',
                file=sys.stderr,
            )

    return check


def _refuse_process_groups() -> None:
    real = torch.distributed.init_process_group

    @functools.wraps(real)
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(f"The script starts its own process group. {_SINGLE_DEVICE}")

    for name in ("torch.distributed", "torch.distributed.distributed_c10d", "torch.distributed.device_mesh"):
        if getattr(sys.modules.get(name), "init_process_group", None) is real:
            assign(sys.modules[name], "init_process_group", refuse)


def _explain_missing_ranks() -> None:
    """Many scripts look up their rank first, and so fail before they reach their process group."""
    report = sys.excepthook

    def report_and_explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        if isinstance(error, KeyError) and error.args and error.args[0] in _RANK_VARIABLES:
            print(f"meshwright: the script expects a process group of its own. {_SINGLE_DEVICE}", file=sys.stderr)

    sys.excepthook = report_and_explain
