#!/usr/bin/env python3
"""Runs one stage of the GPU bundle, with the Python that has PyTorch. Further words go to pytest or the benchmark."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
SITE, COMMANDS = BUNDLE / "site", BUNDLE / "commands"
STAGES = "smoke", "correctness", "acceptance", "nccl", "speed"
STAGE_LIMIT_S, TEST_LIMIT_S = 470, 400
CORES_PER_TEST = 2


def install():
    """It needs no pip, and changes nothing outside the bundle."""
    for wheel in (BUNDLE / "wheels").glob("*.whl"):
        zipfile.ZipFile(wheel).extractall(SITE)
    for program in (SITE / "meshwright" / "bin").iterdir():
        program.chmod(0o755)
    COMMANDS.mkdir(exist_ok=True)
    for name, function in ("meshwright", "launcher"), ("meshwrightd", "daemon"):
        call = shlex.join([sys.executable, "-c", f"from meshwright._commands import {function}; {function}()"])
        (COMMANDS / name).write_text(f'#!/bin/sh\nexec {call} "$@"\n')
        (COMMANDS / name).chmod(0o755)


def words_for(stage, on_host, logs):
    if stage == "speed" and on_host:
        return ["bench/gpu.py", "--cases", "llama-20m-bf16", "--peers", "--steps", "10"]
    if stage == "speed":
        return [
            "bench/gpu.py",
            "--cases",
            "gpt2-bf16",
            "llama-1b-bf16",
            "resnet50-bf16",
            "--peers",
            "eager",
            "compiled",
        ]
    at_once = min(len(os.sched_getaffinity(0)) // CORES_PER_TEST, 8)
    options = f"-v -ra --tb=short -n {at_once if at_once > 1 else 0} --timeout {TEST_LIMIT_S} --durations 5 -m {stage}"
    return ["-m", "pytest", *options.split(), f"--junit-xml={logs / stage}.xml", "tests/gpu/test_on_gpus.py"]


def environment_for(on_host):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(SITE), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "PATH": f"{COMMANDS}{os.pathsep}{os.environ['PATH']}",
        "PYTHONUNBUFFERED": "1",
        "MESHWRIGHT_BUILD_DIR": str(SITE / "meshwright"),
        "MESHWRIGHT_COMMANDS": str(COMMANDS),
        "MESHWRIGHT_ACCEPTANCE": str(BUNDLE / "acceptance" / "check"),
        "MESHWRIGHT_NEEDS_GPU": "1",
    }
    if not on_host:
        return environment
    sys.path.insert(0, str(BUNDLE / "tests" / "gpu"))
    from host_gpu import host_gpus

    return environment | host_gpus("H100,H100,H100,H100", programs=SITE / "meshwright" / "bin")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--host", action="store_true", help="on the host GPU")
    parser.add_argument("--logs", type=Path, default=BUNDLE / "logs")
    args, more = parser.parse_known_args()
    logs = args.logs.resolve()
    logs.mkdir(parents=True, exist_ok=True)
    if not (COMMANDS / "meshwrightd").exists():
        install()
    if shutil.which("nvidia-smi"):
        (logs / "nvidia-smi.log").write_bytes(subprocess.run(["nvidia-smi"], stdout=subprocess.PIPE).stdout)
    command = [sys.executable, *words_for(args.stage, args.host, logs), *more]
    options = dict(cwd=BUNDLE, env=environment_for(args.host), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    with (
        open(logs / f"{args.stage}.log", "w") as log,
        subprocess.Popen(command, **options, text=True, process_group=0) as stage,
    ):
        # pytest reports on an interrupt.
        endings = (STAGE_LIMIT_S - 10, signal.SIGINT), (STAGE_LIMIT_S, signal.SIGKILL)
        for seconds, number in endings:
            timer = threading.Timer(seconds, os.killpg, (stage.pid, number))
            timer.daemon = True
            timer.start()
        for line in stage.stdout:
            for sink in log, sys.stdout:
                print(line, end="", file=sink, flush=True)
    return stage.returncode != 0


if __name__ == "__main__":
    sys.exit(main())
