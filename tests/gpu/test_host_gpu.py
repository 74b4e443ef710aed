"""The real GPU workers on the host GPU: a quick part of what they must pass, and what only it can show."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from gpu_jobs import (
    DETERMINISTIC,
    FEED,
    HERE,
    MODELS,
    ON_DEVICE,
    REPEATED_ATOMICS,
    SEARCH_PATH,
    assert_copies_stay_equal,
    assert_deterministic,
    assert_feeds_through_shared_memory,
    assert_models_train_as_on_the_cpu,
    assert_nccl_conforms,
    launch,
    needs_host_gpu,
    pinned,
    run_on_device,
)
from host_gpu import PROGRAMS, host_gpus
from jobs import COMPARED_TRAINING, GROWING_CACHE, LIMIT_S, LONG, slow_cluster
from tapping import install_taps

pytestmark = needs_host_gpu

ONE_QUEUE, BLOCKING = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, {"CUDA_LAUNCH_BLOCKING": "1"}
WIDE_INDICES = {"HOST_GPU_EDIT": r"(Index = |move_slice<|float, |double, )unsigned=>$1int64_t"}
SANITIZERS = {
    "HOST_GPU_FLAGS": "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize-undefined-trap-on-error",
    "ASAN_OPTIONS": "detect_leaks=0:malloc_fill_byte=0:max_malloc_fill_size=1000000000",
}
# Under scripts/test-gpu --host.
THOROUGH = LONG or "HOST_GPUS" in os.environ
KERNEL_TESTS = [ON_DEVICE / f"test_{name}.py" for name in ["random_numbers", *["fusion", "training"] * THOROUGH]]

# Each block's output goes to the last stage too, so that there are many lanes.
PIPELINE = """
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(48, 48) for _ in range(8))
    def forward(self, x):
        seen = [x := block(x).tanh() for block in self.blocks]
        return torch.stack(seen).square().mean()
def train(device):
    torch.manual_seed(0)
    model = Model().double().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(32, 48).double().to(device)).backward()
        optimizer.step()
    return torch.cat([p.detach().cpu().flatten() for p in model.parameters()])
print((train("mesh") - train("cpu")).abs().max().item())
"""


def on(count, *more):
    return {
        "env": os.environ | host_gpus(",".join(["H100"] * count)) | {k: v for each in more for k, v in each.items()}
    }


@pytest.fixture
def taps(tmp_path):
    return install_taps(tmp_path / "bin")


@pytest.mark.quick
def test_nccl_passes_the_conformance_suite_in_one_queue():
    assert_nccl_conforms(3, "own", **on(3, ONE_QUEUE))


@pytest.mark.parametrize(
    ("pins", "strictness"),
    [
        pytest.param("pipeline=4 schedule=1f1b", BLOCKING, marks=pytest.mark.quick),
        ("pipeline=4 schedule=zero_bubble", ONE_QUEUE),
        ("pipeline=4 schedule=interleaved", ONE_QUEUE | BLOCKING),
        ("pipeline=2 data=2 schedule=gpipe", ONE_QUEUE | BLOCKING),
    ],
)
def test_a_pipeline_ends_when_its_transfers_wait_for_each_other(script, pins, strictness):
    outcome = launch(*pinned(f"{pins} micro_batches=8"), script(PIPELINE), **on(4, strictness)).succeeded()
    assert float(outcome.out) < 1e-12
    assert any(plan["stages"] > 1 and plan["micro_batches"] == 8 for plan in outcome.report["plans"])


@pytest.mark.parametrize(
    ("pins", "names"),
    [
        ("expert=3", ["experts", *["one_sided_router", "experts_in_bf16"] * THOROUGH]),
        ("context=3", ["long_row", *["prime_row"] * THOROUGH]),
    ],
)
def test_experts_and_positions_are_divided_among_gpus(pins, names):
    models = HERE.parent / "planner" / "modern_models.py"
    out = launch(*pinned(pins), models, *names, **on(3, ONE_QUEUE)).succeeded().out
    distances = {name: float(distance) for distance, name in re.findall(r"^off by (\S+) for (\w+)", out, re.M)}
    assert [name for name, far in distances.items() if far < (2e-2 if "bf16" in name else 1e-4)] == names, distances
    assert out.count(f"layout      {pins.replace('=', ' ')}") == len(names)


def test_sparse_gradients_update_tables_on_gpus(taps):
    tests = ON_DEVICE / "test_sparse_gradients.py", "-k", "cpus_does" if THOROUGH else "SparseAdam"
    run_on_device(pinned("tensor=2"), *tests, **on(2, ONE_QUEUE), **taps).succeeded()
    assert run_dry(taps["commands"] / "1.orders", 0)["failures"] == []


@pytest.mark.parametrize(
    ("name", "settings", "tables"),
    [
        ("uneven", "parallel.data=2", "4 whole on one rank"),
        ("narrow", "parallel.data=2 parallel.zero=3", "ids are routed"),
        ("frozen", "memory.offload=auto memory.limit=16MiB memory.host_limit=8MiB", "behind caches"),
    ],
)
def test_tables_lie_on_gpus_in_each_way(name, settings, tables, tmp_path):
    words = *(f"--set={each}" for each in settings.split()), HERE.parent / "planner" / "table_models.py", name
    file = [tmp_path / "table.pt"] if name == "frozen" else []
    cluster = slow_cluster(tmp_path, 1e7 if name == "narrow" else 2.5e9)
    assert tables in launch("--cluster", cluster, *words, *file, **on(2, ONE_QUEUE)).succeeded().out


def test_one_kernel_serves_many_tables_on_a_gpu(taps):
    models = HERE.parent / "planner" / "table_models.py"
    launch(models, "bags", **on(1), **taps).succeeded()
    assert run_dry(taps["commands"] / "0.orders", 90)["failures"] == []
    command = PROGRAMS / "sanitized_kernels", taps["commands"] / "0.orders"
    subprocess.run(command, check=True, timeout=LIMIT_S, **on(1, SANITIZERS, {"LD_PRELOAD": ""}))
    assert "in the table 'tables.3'" in launch(models, "bad_id", **on(1, BLOCKING)).err


OFFLOADED = HERE.parent / "planner" / "offloaded_models.py"


@pytest.mark.parametrize("name", ["table", "layers"])
def test_gpus_offload_to_pinned_memory_and_then_to_the_disk(name, tmp_path):
    expected = json.loads(launch(OFFLOADED, name, tmp_path / "cpu").succeeded().out)
    memory = [
        f"--set=memory.{each}"
        for each in ("offload=auto", "limit=12MiB", "host_limit=6MiB" if name == "layers" else "host_limit=40MiB")
    ]
    outcome = launch(*memory, *pinned("data=2"), OFFLOADED, name, tmp_path / "gpu", **on(2, ONE_QUEUE)).succeeded()
    assert json.loads(outcome.out) == pytest.approx(expected, rel=1e-4)
    for rank in outcome.report["ranks"]:
        assert rank["peak_bytes"] <= 12 << 20
        assert min(rank["host_bytes"], rank["disk_bytes"]) > 1 << 20


def test_mlps_run_in_chunks_on_gpus():
    models = HERE.parent / "planner" / "modern_models.py"
    out = launch("--set=memory.limit=12MiB", models, "wide_mlps", **on(1)).succeeded().out
    assert float(re.search(r"^off by (\S+)", out, re.M)[1]) < 1e-4
    assert "for each MLP" in out


def test_a_cache_grows_in_place_on_gpus(script):
    report = launch(*pinned("tensor=2"), script(GROWING_CACHE), **on(2, ONE_QUEUE)).succeeded().report
    assert max(report["plans"], key=lambda plan: plan["runs"])["arena_bytes"] < 1 << 20


def test_stages_of_unequal_size_send_to_each_other(script):
    outcome = launch(*pinned("random_plan=7"), "--show-plan", script(PIPELINE), **on(3, ONE_QUEUE | BLOCKING))
    assert float(outcome.succeeded().out) < 1e-12
    assert re.search(r"mixed 2 or 1, \d micro-batches", outcome.err)


SUMS = """
import torch
x, w = torch.arange(4e4).view(8, -1) % 7, torch.eye(5000, 64)
print(all((x.cuda() @ w.cuda() + k).mul(2).sum().item() == (x @ w + k).mul(2).sum() for k in range(200)))
"""
FAULTS = {
    "none": {},
    "wait": {"HOST_GPU_LOSES_WAITS": "1"},
    "arithmetic": {"HOST_GPU_EDIT": r"if \(place < half\) value=>if (place + 1 < half) value"},
    "barrier": {"HOST_GPU_EDIT": r"= value;\s+__syncthreads\(\);=>= value;"},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_gives_a_wrong_result(script, fault):
    outcome = launch(*pinned("data=2"), script(SUMS), **on(2, FAULTS[fault])).succeeded()
    assert outcome.out == f"{fault == 'none'}\n"


def test_gpu_plans_are_right_and_their_kernels_exist_on_other_gpus_too(taps):
    names = (
        MODELS + [f"{name}-bf16" for name in MODELS] if THOROUGH else ["gpt2", "gpt2-bf16", "llama-bf16", "resnet18"]
    )
    assert_models_train_as_on_the_cpu(pinned("data=2"), names, on(2)["env"], **taps)
    ampere = run_dry(taps["commands"] / "1.orders", 80 if THOROUGH else 0)
    assert ampere["failures"] == []
    assert ampere["ops"] > 1000
    wanted = {f"aten::_scaled_dot_product_{kind}_attention_backward" for kind in ("efficient", "flash")}
    assert wanted | {"aten::convolution", "aten::convolution_backward", "aten::mm"} < set(ampere["aten"])


def run_dry(orders, capability):
    command = sys.executable, HERE / "dry_run.py", orders, str(capability)
    return json.loads(subprocess.check_output(command, env=os.environ | SEARCH_PATH))


def test_pytorchs_op_samples_have_the_shapes_of_fake_cuda_tensors(taps, monkeypatch):
    monkeypatch.syspath_prepend(HERE.parent / "sweeps")
    from op_sweep import named, sweep

    failures = set()

    def run(*words, env):
        outcome = launch(*words, env=env | host_gpus("H100,H100,H100"), **taps)
        failures.update(run_dry(taps["commands"] / "0.orders", 0)["failures"])
        return outcome

    differing = [f"nn.functional.{name}/float32" for name in ("logsigmoid", "embedding_bag")]
    differing += ["svd/float32", "nonzero_static/float32"]
    entries = sweep(["1/float32"] if LONG else [*differing, "histogram/float32"], run=run)
    assert entries["histogram/float32"]["outcome"] == "host"
    assert {name: entries[name]["detail"] for name in named(entries, "wrong", "failed")} == {}
    assert set(differing) <= set(named(entries, "workers"))
    assert sorted(failure for failure in failures if "it gives" in failure or "CUDA lacks" in failure) == []


@pytest.mark.parametrize("indices", [{}, WIDE_INDICES], ids=["32-bit", "64-bit"])
def test_generated_kernels_are_right_and_stay_within_their_operands(taps, indices):
    run_on_device(pinned("random_plan=5"), *KERNEL_TESTS, **on(3, indices), **taps).succeeded()
    command = [PROGRAMS / "sanitized_kernels", *(taps["commands"] / f"{rank}.orders" for rank in (0, 2))]

    def sanitized(edit):
        environment = on(1, SANITIZERS, edit, {"LD_PRELOAD": ""})
        return subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_S, **environment)

    done = sanitized(indices)
    assert done.returncode == 0, done.stderr[:4000]
    assert min(map(int, done.stdout.split())) > 10
    if not indices:
        assert (
            "heap-buffer-overflow"
            in sanitized({"HOST_GPU_EDIT": r"position >= words\[3\]=>position > words[3]"}).stderr
        )


def test_batches_reach_local_workers_through_shared_memory(script, taps):
    assert_feeds_through_shared_memory(launch(*pinned("data=2"), script(FEED), **on(2), **taps))
    assert (taps["commands"] / "0.orders").stat().st_size < 1 << 20


@pytest.mark.parametrize("name", ["stored", *["loaders"] * THOROUGH])
def test_gpu_workers_take_values_from_files_and_loaders_and_write_checkpoints(name):
    tests = HERE.parent / "client" / f"{name}_on_device.py"
    run_on_device([*pinned("tensor=2"), "--set=data.on_nodes=true"], tests, **on(2)).succeeded()


def test_gradients_and_maxima_need_one_communicator_and_no_messages(script, tmp_path):
    text = COMPARED_TRAINING + "print(torch.randn(33, 40).cuda().mm(torch.ones(40, 5).cuda()).amax().item())"
    log = tmp_path / "nccl.log"
    launch(*pinned("data=4"), script(text), **on(4, {"NCCL_DEBUG_FILE": str(log)})).succeeded()
    assert Counter(log.read_text().splitlines()) == {"communicator 4 32": 4}


def test_the_memory_limit_is_what_is_free_after_connecting(script):
    too_large = script("import torch; x = torch.rand(1 << 16, 1 << 16, device='mesh'); (x @ x).sum().item()")
    refusals = [launch(too_large, **on(count)).err for count in (1, 2)]
    limits = [float(text.split("free memory of ")[1].split()[0]) for text in refusals]
    # The host GPU takes 384 MiB for a communicator, and as much again is kept for that of the messages.
    assert limits[0] - limits[1] == pytest.approx(0.75, abs=0.11)


def test_cudnn_does_without_a_workspace_that_the_limit_has_no_room_for(script):
    text = """
import torch
x, w = torch.randn(2, 8, 16, 16), torch.randn(8, 8, 3, 3)
print(torch.allclose(torch.conv2d(x.cuda(), w.cuda()).cpu(), torch.conv2d(x, w), atol=1e-4))
"""
    assert launch("--set", "memory.limit=8MiB", script(text), **on(1)).succeeded().out == "True\n"


def test_copies_of_a_weight_stay_equal_where_its_gradient_adds_atomically(script):
    assert_copies_stay_equal(launch(*pinned("data=2 zero=0"), script(REPEATED_ATOMICS), **on(2)))


def test_a_script_that_asks_for_determinism_gets_it_or_pytorchs_error(script):
    assert_deterministic(lambda: launch(script(DETERMINISTIC), **on(1)))


def test_calibration_times_16_bits_apart_and_follows_the_scripts_tf32(script, tmp_path):
    (tmp_path / "meshwright").mkdir()
    kernels = Path(host_gpus("")["XDG_CACHE_HOME"]) / "meshwright" / "kernels"
    (tmp_path / "meshwright" / "kernels").symlink_to(kernels)
    for allowed in False, True, False:
        text = f"import torch; torch.backends.cuda.matmul.allow_tf32 = {allowed}; torch.ones(2).cuda().neg().cpu()"
        launch(script(text), **on(1, {"XDG_CACHE_HOME": str(tmp_path)})).succeeded()
    files = [file.read_text() for file in tmp_path.glob("meshwright/cluster-*.yaml")]
    assert len(files) == 2
    assert all("half_attention_flops" in text and "half_convolution_flops" in text for text in files)


def test_plans_for_a_range_of_sizes_packed_attention_and_float8():
    files = [ON_DEVICE / f"test_{name}.py" for name in ("random_graphs", "packed_attention", "stored_types")]
    chosen = "-k", "not test_a_random_graph_equals_eager" if THOROUGH else "change_equals_eager[0] or flash or dtype3"
    run_on_device(pinned("data=2"), *files, *chosen, **on(2)).succeeded()


@pytest.mark.skipif(not THOROUGH, reason="run scripts/test-gpu --host")
def test_distributed_scripts():
    run_on_device(
        ["--torchrun", *pinned("data=2")], ON_DEVICE.parent / "shim" / "distributed_on_device.py", **on(2)
    ).succeeded()
