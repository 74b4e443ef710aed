"""Tells the recorder which module each thread is in."""

import functools
import os
import threading
from collections.abc import Sequence

from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from meshwright import _recorder
from meshwright._identity import WeakIdentityMap
from meshwright._job_pins import job_pins
from meshwright._patches import assign
from meshwright._uncompiled import never_compile
from meshwright.device._holders import paths_in, roots, watch_construction
from meshwright.device._places import Call, locate, without_wrappers


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] = []


_THREAD = _Thread()


def running_calls() -> Sequence[Call]:
    """Those that this thread is inside, outermost first."""
    return _THREAD.calls


def track_modules() -> None:
    """Wraps every module call. Global forward hooks would miss a module's own hooks, and a KeyboardInterrupt."""
    plain_call = nn.Module._call_impl
    offered: WeakIdentityMap[nn.Module, bool] = WeakIdentityMap()

    def find_call(module: nn.Module, calls: Sequence[Call]) -> Call:
        call, top = locate(module, calls)
        # The model may be gone by the time that the globs are checked.
        if not calls and job_pins().unmatched and not offered.get(top):
            offered.setdefault(top, True)
            _offer_paths(top)
        return call

    @functools.wraps(plain_call)
    def tracked_call(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        if is_dynamo_compiling():
            return plain_call(self, *args, **kwargs)
        calls = _THREAD.calls
        if not calls and not is_grad_enabled():
            _recorder.begin_inference(self)
        call = find_call(self, calls)
        depth, recorder_depth = len(calls), _recorder.module_depth()
        try:
            calls.append(call)
            _recorder.enter_module(*call.place)
            return plain_call(self, *args, **kwargs)
        finally:
            del calls[depth:]
            _recorder.leave_modules(recorder_depth)

    # Dynamo must start at each module's own `forward`, as it allows only a few graphs for any one function.
    never_compile(tracked_call, nor_its_calls=False)
    never_compile(find_call)
    never_compile(_Thread.__init__)
    watch_construction()
    assign(nn.Module, "_call_impl", tracked_call)
    # A forked process records nothing, and may have inherited one of the recorder's locks while it was held.
    os.register_at_fork(after_in_child=lambda: setattr(nn.Module, "_call_impl", plain_call))


def unmatched_globs() -> str:
    """The error for the globs that match no module so far, or nothing."""
    pins = job_pins()
    if not pins.unmatched or not (_recorder.has_recorded() or pins.are_for_this_process()):
        return ""
    for root in roots():
        _offer_paths(root)
    return pins.complaint()


def _offer_paths(root: nn.Module) -> None:
    job_pins().offer(map(without_wrappers, paths_in(root)))
