"""The switch of the CUDA stand-in. It may be set before PyTorch is imported, or a cluster is started."""

from collections.abc import Callable


class _Switch:
    def __init__(self) -> None:
        self.wanted = True
        self.apply: Callable[[bool], None] | None = None  # Set once there is a device to stand in.

    def turn(self, on: bool) -> None:
        self.wanted = on
        if self.apply:
            self.apply(on)


SWITCH = _Switch()


class mock_cuda:
    """Sets whether "cuda" means the cluster, in all threads. In a `with` statement, it does so until the block ends.

    Without a cluster it has no effect.
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"mw.mock_cuda takes enabled=True or enabled=False, not {enabled!r}.")
        self._enabled, self._before = enabled, SWITCH.wanted
        SWITCH.turn(enabled)

    def __enter__(self) -> None:
        SWITCH.turn(self._enabled)

    def __exit__(self, *_: object) -> None:
        SWITCH.turn(self._before)
