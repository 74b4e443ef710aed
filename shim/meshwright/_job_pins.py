"""The job's `modules` section, as the launcher hands it to the script."""

import difflib
import enum
import json
import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

MOST_STAGES = 1 << 15
_MOST_COMPLAINTS = 10


class Recompute(enum.IntEnum):
    """As in ir/pins.h."""

    AUTO = 0
    NEVER = 1
    ALWAYS = 2


class GlobPin(NamedTuple):
    glob: str = ""
    stage: int = -1
    key: str = ""  # With its place: job.yaml:9: modules."h.[0-5]".stage
    recompute: int = Recompute.AUTO


class JobPins:
    def __init__(
        self,
        pins: Sequence[GlobPin] = (),
        stages: int = MOST_STAGES,
        reason: str = f"stages run from 0 to {MOST_STAGES - 1}",
        launcher: int | None = None,
    ) -> None:
        self.stages, self.reason = stages, reason
        self.unmatched = dict.fromkeys(pins)
        # With their places in the file. A job may name thousands of modules, and few of those by a pattern.
        self._patterns: list[tuple[int, GlobPin]] = []
        self._names: dict[str, list[tuple[int, GlobPin]]] = {}
        for place, pin in enumerate(pins):
            kind = self._patterns if set(pin.glob) & set("*?[") else self._names.setdefault(pin.glob, [])
            kind.append((place, pin))
        self._launcher = launcher
        self._by_path: dict[str, GlobPin] = {}

    def pin_at(self, path: str) -> GlobPin:
        """The stage and the recomputation that the last globs to match the path have set.

        A `*` matches dots too, so a glob counts only at the outermost module that it matches. Otherwise `h.*` would
        match `h.3.mlp`, and there override a pin on `h.3`.
        """
        if path not in self._by_path:
            names = path.split(".")
            outer = [".".join(names[:count]) for count in range(1, len(names))]
            by_pattern = [entry for entry in self._patterns if fnmatchcase(path, entry[1].glob)]
            matching = [pin for _, pin in sorted(by_pattern + self._names.get(path, []))]
            fresh = [pin for pin in matching if not any(fnmatchcase(holder, pin.glob) for holder in outer)]
            for pin in matching:
                self.unmatched.pop(pin, None)
            staged = next((pin for pin in reversed(fresh) if pin.stage >= 0), GlobPin())
            recompute = next((pin.recompute for pin in reversed(fresh) if pin.recompute), Recompute.AUTO)
            self._by_path[path] = staged._replace(recompute=recompute)
        return self._by_path[path]

    def offer(self, paths: Iterable[str]) -> None:
        """Notes that these modules exist. A root has no name for a glob to match."""
        for path in filter(None, paths):
            self.pin_at(path)

    def complaint(self) -> str:
        """A line for each glob that has matched nothing so far."""
        shown = list(self.unmatched)[:_MOST_COMPLAINTS]
        lines = [f"{pin.key} matches no module. {self._advice(pin.glob)}" for pin in shown]
        rest = len(self.unmatched) - len(shown)
        return "\n".join([*lines, f"{rest} more pins match none either."] if rest else lines)

    def are_for_this_process(self) -> bool:
        """Whether this called `mw.init` or is the launcher's grandchild, and not a helper that the script started."""
        if self._launcher == os.getpid():
            return True
        try:
            status = Path(f"/proc/{os.getppid()}/stat").read_text()
        except OSError:
            return False
        return int(status.rpartition(")")[2].split()[1]) == self._launcher

    def _advice(self, glob: str) -> str:
        paths = list(self._by_path)
        if not paths:
            return "The script has 0 named modules."
        # A path that is right but for its start is the likeliest mistake.
        nearest = [path for path in paths if fnmatchcase(path, f"*.{glob}")][:3]
        nearest = nearest or difflib.get_close_matches(glob, paths, n=3, cutoff=0)
        return f"Of the script's {len(paths)} named modules, the nearest are {', '.join(map(repr, nearest))}."


def _read(file: str, **overrides: object) -> JobPins:
    fields = json.loads(Path(file).read_text()) | overrides
    return JobPins([GlobPin(**pin) for pin in fields.pop("pins", [])], **fields)


_pins = _read(file) if (file := os.environ.get("MESHWRIGHT_MODULES")) else JobPins()


def job_pins() -> JobPins:
    return _pins


def adopt_job_pins(file: str) -> None:
    """For `mw.init`, with which this process is its own launcher."""
    global _pins
    _pins = _read(file, launcher=os.getpid())
