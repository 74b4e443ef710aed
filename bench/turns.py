"""Lets scripts that are all running take turns of a few steps on the same cores, whose speed drifts."""

import contextlib
import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The first is not timed, as it finds the caches cold, and no step before it to overlap.
STEPS_IN_TURN = 3


class Player:
    """A script's side. It connects once it has warmed up."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._link: socket.socket | None = None

    def pause(self) -> None:
        """Until its next turn, or until there are no more."""
        if self._link is None:
            self._link = socket.socket(socket.AF_UNIX)
            self._link.connect(self._address)
        else:
            self._link.send(b".")
        self._link.recv(1)


@contextlib.contextmanager
def playing(run: Callable[[Path], None], processes: int) -> Iterator[Callable[[], None]]:
    """`run` starts a script's processes with the address, and waits for their end. What this gives plays one turn."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool, contextlib.ExitStack() as sockets:
        address = Path(folder) / "turns"
        server = sockets.enter_context(socket.create_server(str(address), family=socket.AF_UNIX))
        server.settimeout(1)
        running = pool.submit(run, address)
        links: list[socket.socket] = []
        while len(links) < processes and not running.done():
            with contextlib.suppress(TimeoutError):
                links.append(sockets.enter_context(server.accept()[0]))
        if running.done():
            running.result()

        def play() -> None:
            for link in links:
                link.send(b".")
            for link in links:
                link.recv(1)

        yield play
    running.result()
