"""The script's loaders on the nodes. One that has finished a worker waits for the next, with PyTorch imported."""

import os
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass

from meshwright import _recorder

_LOST = 2  # A LoaderLinks::Ending.


@dataclass(frozen=True)
class Gone:
    """In place of a message. A loader that was lost with its node may be replaced."""

    reason: str
    is_lost: bool


Listener = Callable[[object, _recorder.Batch], None]


@dataclass
class Loader:
    link: int
    node: str
    listener: Listener | None
    digest: bytes = b""  # Of the data set that it has.


class Loaders:
    def __init__(self, links: _recorder.LoaderLinks) -> None:
        # The garbage collector may end an iterator on any thread, at any time.
        self.lock = threading.RLock()
        self.thread = threading.Thread(target=self._listen, name="meshwright loaders", daemon=True)
        self._links = links
        self._by_link: dict[int, Loader] = {}
        self.thread.start()

    def take(self, digest: bytes, listener: Listener) -> Loader:
        idle = [loader for loader in list(self._by_link.values()) if loader.listener is None]
        loader = min(idle, key=lambda each: each.digest != digest) if idle else Loader(*self._links.open(), None)
        loader.listener = listener
        self._by_link[loader.link] = loader
        return loader

    def send(self, loader: Loader, pickled: bytes) -> None:
        self._links.send(loader.link, pickled)

    def close(self, loader: Loader) -> None:
        self._by_link.pop(loader.link, None)
        self._links.close(loader.link)

    def _listen(self) -> None:
        while os.eventfd_read(self._links.bell()):
            self._pass_on()

    def _pass_on(self) -> None:
        link, data, batch, ending, reason = self._links.receive()
        with self.lock:
            loader = self._by_link.pop(link, None) if ending else self._by_link.get(link)
            if loader and loader.listener:
                message = Gone(reason.decode(errors="replace"), ending == _LOST) if ending else pickle.loads(data)
                loader.listener(message, batch)
