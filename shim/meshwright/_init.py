"""`mw.init`: a job for plain Python and notebooks."""

from __future__ import annotations

import atexit
import gc
import json
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from meshwright._job_pins import adopt_job_pins

if TYPE_CHECKING:
    from meshwright._held_job import HeldJob

File = str | os.PathLike[str]
Option = tuple[str, str]  # A flag of the `meshwright` program, and its value.


class _Started:
    """The device cannot be installed twice, so a process has at most one job."""

    lock = threading.Lock()
    job: HeldJob | None = None
    options: Sequence[Option] = ()
    config_text = b""


def init(
    nodes: int | str | Sequence[str] | None = None,
    *,
    config: File | None = None,
    devices_per_node: int | None = None,
    settings: Mapping[str, object] | None = None,
    report: File | None = None,
    secret_file: File | None = None,
    show_plan: bool = False,
) -> None:
    """Starts a job, and makes it this process's device until the process ends, as `meshwright launch` would.

    `nodes` is a count, or the hosts whose daemons to use. `config` is a job file, and `settings` holds dotted keys that
    win over it. A second call may only ask for what the job has. Under `meshwright launch` it starts nothing.
    """
    import multiprocessing

    asked = _options_of(nodes, config, devices_per_node, settings, report, secret_file, show_plan)
    if "MESHWRIGHT_TICKET" in os.environ:
        if lacking := _lacking(asked, _parse_options(os.environ.get("MESHWRIGHT_OPTIONS", "[]"))):
            print(f"meshwright: mw.init ignores {lacking}, as the launcher has set up the job", file=sys.stderr)
        return
    # A spawned DataLoader worker runs the script's top level again.
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return
    config_text = Path(config).read_bytes() if config is not None else None
    with _Started.lock:
        if _Started.job is None:
            _start(asked)
            _Started.config_text = config_text or b""
        else:
            _check_repeated(_Started.job, asked, config_text)


def _start(asked: list[Option]) -> None:
    from meshwright._held_job import HeldJob

    job = HeldJob([word for option in asked for word in option if word])
    try:
        import torch  # While the workers start.

        if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
            raise RuntimeError(f"mw.init needs PyTorch's one slot for an added device, but '{taken}' has taken it")
        environment = job.await_environment()
        _Started.options = _parse_options(environment.pop("MESHWRIGHT_OPTIONS"))
        _install(job, environment)
    except BaseException:
        job.end()
        raise
    _Started.job = job


def _install(job: HeldJob, environment: dict[str, str]) -> None:
    """The ticket stays out of the environment, so that a notebook's shell commands get plain PyTorch."""
    import torch

    from meshwright._install import install
    from meshwright.device._holders import link_children

    ticket = environment.pop("MESHWRIGHT_TICKET")
    adopt_job_pins(environment.pop("MESHWRIGHT_MODULES"))
    for name in job.inherited.keys() - environment.keys():
        os.environ.pop(name, None)
    os.environ.update({name: value for name, value in environment.items() if job.inherited.get(name) != value})
    atexit.register(_finish, job)  # First, so that it runs after the device's own handler.
    install(ticket)

    # What follows catches up with whatever PyTorch has done without the device.
    torch.ops.meshwright.start_missed_autograd_threads()
    torch.get_device_module.cache_clear()
    torch.get_device_module("mesh").manual_seed(torch.initial_seed())
    for value in gc.get_objects():
        if issubclass(type(value), torch.nn.Module):
            link_children(value)


def _finish(job: HeldJob) -> None:
    if not job.end() and job is _Started.job:
        from meshwright import _recorder

        _recorder.fail_at_exit()


def _check_repeated(job: HeldJob, asked: list[Option], config_text: bytes | None) -> None:
    advice = "A process has one job, so restart Python, or the notebook's kernel."
    if not job.is_running():
        raise RuntimeError(f"The job that mw.init started has ended, or is another process's. {advice}")
    if lacking := _lacking(asked, _Started.options):
        raise RuntimeError(f"mw.init has already started a job, without {lacking}. {advice}")
    if config_text not in (None, _Started.config_text):
        raise RuntimeError(f"mw.init has already started a job, and its file has changed since. {advice}")


def _parse_options(text: str) -> list[Option]:
    return [(flag, value) for flag, value in json.loads(text)]


def _lacking(asked: list[Option], given: Sequence[Option]) -> str:
    """In mw.init's own words."""
    return ", ".join(
        value if flag == "--set" else f"{flag[2:].replace('-', '_')}={value or True}"
        for flag, value in asked
        if (flag, value) not in given
    )


def _options_of(
    nodes: object,
    config: File | None,
    devices_per_node: object,
    settings: Mapping[str, object] | None,
    report: File | None,
    secret_file: File | None,
    show_plan: bool,
) -> list[Option]:
    """Checks only the types. The program checks the values, as it does for a launch."""
    options = []
    if isinstance(nodes, list | tuple) and all(isinstance(host, str) for host in nodes):
        nodes = ",".join(nodes)
    if nodes is not None:
        _require(type(nodes) in (int, str) and nodes != "", "nodes", nodes, "a count or a list of hosts")
        options.append(("--nodes", str(nodes)))
    if devices_per_node is not None:
        _require(
            type(devices_per_node) in (int, str) and devices_per_node != "",
            "devices_per_node",
            devices_per_node,
            "a count",
        )
        options.append(("--devices-per-node", str(devices_per_node)))
    for name, file in (("config", config), ("report", report), ("secret_file", secret_file)):
        if file is not None:
            _require(isinstance(file, str | os.PathLike) and file != "", name, file, "a path")
            options.append((f"--{name.replace('_', '-')}", os.path.abspath(file)))
    if settings is not None:
        is_dict = isinstance(settings, Mapping) and all(isinstance(key, str) and "=" not in key for key in settings)
        _require(is_dict, "settings", settings, "a dict of dotted keys, such as {'parallel.data': 2}")
        options += [("--set", f"{key}={_spell(value)}") for key, value in settings.items()]
    _require(isinstance(show_plan, bool), "show_plan", show_plan, "True or False")
    return [*options, ("--show-plan", "")] if show_plan else options


def _require(holds: bool, name: str, value: object, expected: str) -> None:
    if not holds:
        raise TypeError(f"mw.init's {name} is {value!r}, but must be {expected}")


def _spell(value: object) -> str:
    """As in a job file."""
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(value, default=str, ensure_ascii=False)
    return "auto" if value is None else str(value)
