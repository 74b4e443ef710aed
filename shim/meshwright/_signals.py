"""Keeps the script's signal handlers out of work that they may want to do themselves."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def handlers_deferred() -> Iterator[None]:
    """The handlers of the signals that arrive meanwhile run at the end. Plain Ctrl-C still interrupts at once."""
    # Python runs handlers on its main thread alone.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: dict[int, FrameType | None] = {}
    with contextlib.ExitStack() as afterwards:
        handlers = {
            int(number): handler
            for number in signal.valid_signals()
            if callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler
        }

        def catch_up() -> None:
            for number, frame in arrived.items():
                handlers[number](number, frame)

        afterwards.callback(catch_up)
        for number in handlers:
            afterwards.callback(signal.signal, number, signal.signal(number, arrived.__setitem__))
        yield
