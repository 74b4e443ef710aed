"""Lets Hugging Face's `generate` record a token while the workers compute the one before.

It can ask one step late whether all rows have ended, and then drops the surplus token. It does so on some devices.
"""

import inspect
from types import ModuleType
from typing import Any

import torch

from meshwright import _recorder
from meshwright._imports import when_imported

_PARAMETERS = ["input_ids", "max_length", "cache", "cache_is_returned", "streamer"]


class _LateStopCheck:
    def __init__(self, max_length: int | None) -> None:
        self._max_length = max_length
        self._has_ended: torch.Tensor | bool = False
        self._is_surplus = False

    def __call__(self, unfinished: torch.Tensor, tokens: torch.Tensor, length: int) -> bool:
        self._is_surplus = bool(self._has_ended)  # Before this token's run is sent, or the read would wait for it.
        if self._is_surplus or (self._max_length is not None and length >= self._max_length):
            return True
        self._has_ended = unfinished.max() == 0
        _recorder.flush()
        return False

    def finish(self) -> int:
        return int(self._is_surplus)


def install() -> None:
    if _recorder.computes():
        when_imported("transformers.generation.utils", _check_late)


def _check_late(module: ModuleType) -> None:
    plain: Any = getattr(module, "DeferredStopCheck", None)
    if plain is None or list(inspect.signature(plain).parameters) != _PARAMETERS:
        return

    class Deferred(plain):  # type: ignore[misc]
        def __new__(
            cls, input_ids: torch.Tensor, max_length: int | None, cache: object, is_returned: bool, streamer: object
        ) -> Any:  # noqa: ANN401
            if input_ids.device.type != "mesh":
                return plain(input_ids, max_length, cache, is_returned, streamer)
            return module.StopCheck(streamer) if is_returned or streamer is not None else _LateStopCheck(max_length)

        @staticmethod
        def is_supported(device: torch.device, *args: object, **options: object) -> object:
            return plain.is_supported(torch.device("mps") if device.type == "mesh" else device, *args, **options)

    vars(module)["DeferredStopCheck"] = Deferred
