"""A launcher whose output is followed while it runs."""

import contextlib
import json
import re
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from jobs import COMMANDS, Outcome, with_fixed_rates, words_of

PATIENCE_S = 120


class Stream:
    def __init__(self, pipe):
        self.text = ""
        self.thread = threading.Thread(target=self._follow, args=(pipe,), daemon=True)
        self.thread.start()

    def _follow(self, pipe):
        for line in pipe:
            self.text += line


class Watched:
    def __init__(self, command, report, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(words_of(*command), text=True, **pipes, **options)
        self.pid, self.report = self.process.pid, report
        self.out, self.err = Stream(self.process.stdout), Stream(self.process.stderr)

    def await_text(self, stream, pattern, start=0):
        """Gives the first match from `start` on. A hang, or an end without it, fails the test."""
        deadline = time.monotonic() + PATIENCE_S
        while True:
            alive = stream.thread.is_alive()
            if match := re.compile(pattern).search(stream.text, start):
                return match
            assert alive and time.monotonic() < deadline, f"no {pattern!r}\n{self.out.text[-500:]}\n{self.err.text}"
            time.sleep(0.005)

    def finish(self):
        """Closes the script's standard input, and waits for the end."""
        self.process.stdin.close()
        code = self.process.wait(PATIENCE_S)
        for stream in self.out, self.err:
            stream.thread.join(PATIENCE_S)
        return Outcome(code, self.out.text, self.err.text, json.loads(self.report.read_text()))


@contextlib.contextmanager
def watched(*args, prefix=(), commands=COMMANDS, measures=False, **options):
    args = args if measures else with_fixed_rates(args)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        job = Watched([*prefix, commands / "meshwright", "launch", "--report", report, *args], report, **options)
        try:
            yield job
        finally:
            job.process.kill()
            job.process.wait()


def ask(verb, *args, prefix=()):
    """Runs `status`, `logs`, `cancel` or `doctor`."""
    command = words_of(*prefix, COMMANDS / "meshwright", verb, *args)
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    return Outcome(done.returncode, done.stdout, done.stderr, json.loads(done.stdout) if "--json" in args else None)


def eventually(holds):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := holds()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return result
