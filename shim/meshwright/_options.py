"""`mw.options`: a module's settings, which are stored beside it and never on it."""

import operator
import sys
from typing import TYPE_CHECKING

from meshwright._identity import WeakIdentityMap
from meshwright._job_pins import GlobPin, Recompute, job_pins

if TYPE_CHECKING:
    from torch import nn


class ModuleOptions:
    """What the script has pinned for one module and all that it holds."""

    __slots__ = ("_line", "_recompute", "_stage")

    def __init__(self) -> None:
        self._stage: int | None = None
        self._recompute: bool | None = None
        self._line = ""

    @property
    def stage(self) -> int | None:
        """The pipeline stage, counted from 0. None leaves it to the job file or the planner."""
        return self._stage

    @stage.setter
    def stage(self, stage: int | None) -> None:
        if stage is not None:
            if isinstance(stage, bool) or not hasattr(stage, "__index__"):
                raise TypeError(f"mw.options(...).stage is {stage!r}, but must be a whole number or None")
            stage = operator.index(stage)
            if not 0 <= stage < job_pins().stages:
                raise ValueError(f"mw.options(...).stage is {stage}, but {job_pins().reason}")
        caller = sys._getframe(1)
        self._stage, self._line = stage, f"{caller.f_code.co_filename}:{caller.f_lineno}"

    @property
    def recompute(self) -> bool | None:
        """Whether the backward pass makes the module's activations again. None leaves it to the job or the planner."""
        return self._recompute

    @recompute.setter
    def recompute(self, recompute: bool | None) -> None:
        if recompute is not None and not isinstance(recompute, bool):
            raise TypeError(f"mw.options(...).recompute is {recompute!r}, but must be True, False or None")
        self._recompute = recompute

    def __repr__(self) -> str:
        return f"ModuleOptions(stage={self._stage}, recompute={self._recompute})"


_OPTIONS: "WeakIdentityMap[nn.Module, ModuleOptions]" = WeakIdentityMap()


def options(module: "nn.Module") -> ModuleOptions:
    """The options of this very object, for as long as it lives. A copy of it starts with none."""
    from torch import nn

    if not isinstance(module, nn.Module):
        raise TypeError(f"mw.options takes a torch.nn.Module, not {type(module).__name__}")
    return _OPTIONS.setdefault(module, ModuleOptions())


def script_pins(module: "nn.Module", path: str, from_job: GlobPin) -> GlobPin:
    """What the script has set on the module itself, over what the job has."""
    found = _OPTIONS.get(module)
    if found is None:
        return from_job
    if found._stage is not None:
        key = f"{found._line}: mw.options({path or type(module).__name__}).stage"
        from_job = from_job._replace(stage=found._stage, key=key)
    if found._recompute is not None:
        from_job = from_job._replace(recompute=Recompute.ALWAYS if found._recompute else Recompute.NEVER)
    return from_job
