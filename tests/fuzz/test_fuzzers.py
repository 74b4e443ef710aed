"""The readers under libFuzzer with AddressSanitizer: a short seeded run, or in the long form ten minutes each."""

import os
import re
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import meshwright as mw
import pytest
import torch
from jobs import BUILD, COMPARED_TRAINING, LIMIT_S, LONG, ROOT, launch, words_of
from tapping import install_taps

HERE = Path(__file__).parent
UNITS = {
    "ir": sorted((ROOT / "ir").glob("*.cpp")),
    "messages": [
        ROOT / f"{name}.cpp"
        for name in ("comm/control/message", "comm/control/message_parts", "base/descriptor", "base/text")
    ],
    "ops": [ROOT / "ops" / "allowed_ops.cpp"],
    "configs": [*sorted((ROOT / "configs").glob("*.cpp")), HERE / "targets.cpp"],
}
JOB_FILE = """script: train.py
args: [--epochs, 3]
env: {A: "b"}
cluster: {nodes: [a, "b:7301"], devices_per_node: 2, ssh: ssh -p 22, device: cpu}
parallel: {data: 2, pipeline: 2, schedule: 1f1b}
memory: {limit: 1.5GiB}
modules:
  "h.[0-5]": &first {stage: 0, recompute: true}
  head: *first
recovery: {timeout: 15s, snapshot_every: auto, max_restarts: 3}
"""


@pytest.fixture(scope="module")
def fuzzer():
    folder = BUILD / "fuzz"
    folder.mkdir(exist_ok=True)
    flags = "-std=c++20", "-O1", "-gline-tables-only", "-fsanitize=fuzzer,address", "-D_GLIBCXX_ASSERTIONS"

    def compile_unit(name):
        """As one file, which spares reading the headers again."""
        (folder / f"{name}.cpp").write_text("".join(f'#include "{source}"\n' for source in UNITS[name]))
        includes = "-I", ROOT, "-I", BUILD / "generated", '-DMESHWRIGHT_BUILD_NAME=""'
        subprocess.run(words_of("ccache", "clang++", *flags, *includes, "-c", f"{name}.cpp"), cwd=folder, check=True)
        return f"{name}.o"

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_unit, UNITS))
    # What reads no outside input comes as it was built. Where both have a function, the instrumented one is taken.
    libraries = [path for part in ("base", "ops", "comm") for path in sorted((BUILD / part).rglob("libmeshwright_*.a"))]
    linked = "-Wl,--allow-multiple-definition,--start-group", *libraries, "-Wl,--end-group", "-lyaml-cpp"
    subprocess.run(["clang++", *flags, *objects, *linked, "-o", "fuzzer"], cwd=folder, check=True)
    return folder / "fuzzer"


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """The heads and the payloads of all that a worker of a real job has heard and said."""
    folder = tmp_path_factory.mktemp("recorded")
    (folder / "train.py").write_text(COMPARED_TRAINING)
    options = "--nodes", 2, "--set", "parallel.pipeline=2", "--set", "cluster.device=cpu"
    launch(*options, folder / "train.py", **install_taps(folder / "taps")).succeeded()
    found = []
    for name in "0.orders", "0.answers":
        data = (folder / "taps" / name).read_bytes()
        while len(data) >= 16:
            head, payload = struct.unpack_from("<QQ", data)
            found.append((data[: 16 + head], data[16 + head :][:payload]))
            data = data[16 + head + payload :]
    return found


def survive(command, seeds, folder, **variables):
    for index, seed in enumerate(sorted(set(seeds))):
        (folder / f"seed-{index}").write_bytes(seed)
    extent = "-max_total_time=600" if LONG else "-runs=20000"
    words = words_of(*command, folder, "-seed=1", extent, "-max_len=16384", "-timeout=20", "-reload=0")
    done = subprocess.run(
        words,
        env=os.environ | variables,
        cwd=folder,
        capture_output=True,
        errors="replace",
        timeout=LIMIT_S + 300 * LONG,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    summary = re.search(r"#\d+\s+DONE\s+cov: (\d+).*", done.stderr)
    print(summary[0])
    assert int(summary[1]) > 30  # It has got past the first checks.


@pytest.mark.parametrize("target", ["wire", "graph"])
def test_the_binary_readers_survive(fuzzer, frames, target, tmp_path):
    seeds = [head if target == "wire" else payload for head, payload in frames]
    survive([fuzzer], seeds, tmp_path, FUZZ_TARGET=target, FUZZ_SEEDS=str(tmp_path))


def test_the_readers_of_job_files_and_hostfiles_survive(fuzzer, tmp_path):
    survive([fuzzer], [JOB_FILE.encode(), b"a slots=2 # lead\nme@b slots=2\n"], tmp_path, FUZZ_TARGET="job")


def test_the_reader_of_manifests_survives(tmp_path):
    mw.save({"w": torch.ones(2), "more": [1, (b"a", float("inf")), {3: None}]}, tmp_path / "saved")
    (tmp_path / "corpus").mkdir()
    seed = (tmp_path / "saved" / "manifest.json").read_bytes()
    survive([sys.executable, HERE / "manifest_target.py"], [seed], tmp_path / "corpus")
