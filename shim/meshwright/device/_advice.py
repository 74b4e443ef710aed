"""Tells a script that would not use the cluster what to change."""

import multiprocessing
import sys
from collections.abc import Callable
from types import TracebackType

import torch

from meshwright import _recorder
from meshwright._notice import notice
from meshwright._patches import wrap
from meshwright.device import _device

# The launcher hides these.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")


def install() -> None:
    _explain_missing_ranks()
    wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", _time_loading)


def _time_loading(plain: Callable[[object], object], loader: object) -> object:
    """For the notice that says why the workers wait."""
    return plain(loader) if _device._is_in_bad_fork() else _recorder.call_for_inputs(plain, loader)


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


def _explain_missing_ranks() -> None:
    """Many scripts look up their rank first, and so fail before they reach their process group."""
    report = sys.excepthook

    def report_and_explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        if isinstance(error, KeyError) and error.args and error.args[0] in _RANK_VARIABLES:
            notice("the script expects torchrun's variables. Start it with `meshwright launch --torchrun`.")

    sys.excepthook = report_and_explain
