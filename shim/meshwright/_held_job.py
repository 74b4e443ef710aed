"""The `meshwright` program as a child that holds a job for this process.

launch/supervise/embedded_launcher.h has the other side.
"""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

_PROGRAM = Path(__file__).parent / "bin" / "meshwright"
_USAGE_ERROR = 2
_PREFIX = "meshwright: "
# The program bounds each of its own waits, so this is only for one that is frozen.
_PATIENCE_S = 60


class HeldJob:
    def __init__(self, words: list[str]) -> None:
        self.inherited = dict(os.environ)
        self._owner = os.getpid()
        self._early_lines: list[str] | None = []  # Until the job is ready, they may be the reason why it never is.
        self._lock = threading.Lock()
        lifeline, ours = os.pipe()
        self._lifeline = open(ours, "wb", buffering=0)  # noqa: SIM115
        with open(lifeline, "rb") as theirs:
            # In its own session, it does not get the Ctrl-C that is meant for this process.
            self._holder = subprocess.Popen(
                [_PROGRAM, "hold-job", *words],
                stdin=theirs,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self.inherited,
                start_new_session=True,
            )
        # Otherwise a DataLoader worker that outlived this process would keep the job alive.
        os.register_at_fork(after_in_child=self._lifeline.close)
        self._relay = threading.Thread(target=self._relay_messages, name="meshwright messages", daemon=True)
        self._relay.start()

    def await_environment(self) -> dict[str, str]:
        """What a launched script's would be, once the workers are ready."""
        assert self._holder.stdout
        with self._holder.stdout as output:
            entries = os.fsdecode(output.read()).split("\0")[:-1]
        if not entries:
            self._holder.wait()
            self._relay.join(_PATIENCE_S)
        with self._lock:
            lines, self._early_lines = self._early_lines or [], None
        if not entries:
            text = "".join(line.removeprefix(_PREFIX) for line in lines).strip()
            if self._holder.returncode == _USAGE_ERROR:
                raise ValueError(text)
            raise RuntimeError(f"mw.init could not start the job: {text or f'exit code {self._holder.returncode}'}")
        sys.stderr.writelines(lines)
        return {name: value for name, _, value in (entry.partition("=") for entry in entries)}

    def is_running(self) -> bool:
        return os.getpid() == self._owner and self._holder.poll() is None

    def end(self) -> bool:
        """Waits for the report to be written. Returns whether the job ended well."""
        if os.getpid() != self._owner:
            return True
        self._lifeline.close()
        try:
            self._holder.wait(_PATIENCE_S)
        except subprocess.TimeoutExpired:
            self._holder.kill()
        self._relay.join(1)
        return self._holder.wait() == 0

    def _relay_messages(self) -> None:
        """A notebook shows what is written to `sys.stderr`, and not always what a child process writes."""
        assert self._holder.stderr
        with self._holder.stderr as messages:
            for raw in messages:
                line = raw.decode(errors="replace")
                with self._lock, contextlib.suppress(OSError, ValueError):  # The script may have closed the stream.
                    if self._early_lines is None:
                        sys.stderr.write(line)
                        sys.stderr.flush()
                    else:
                        self._early_lines.append(line)
