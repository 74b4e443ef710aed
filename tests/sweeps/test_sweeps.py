"""A quick part of each sweep, or with MESHWRIGHT_LONG_TESTS=1 all of it. docs/coverage.md has the figures."""

import json
import os
from pathlib import Path

import pytest
from architectures import ARCHITECTURES, SELECTING, WITHOUT_BFLOAT16
from jobs import ROOT, launch
from op_sweep import VARIANTS, named, of_variant, print_counts, sweep

LONG = os.environ.get("MESHWRIGHT_LONG_TESTS") == "1"
# Most libraries compute their norms, losses or time steps in single precision, whatever the model's type.
TOLERANCE = 1e-6
# In bfloat16, as a multiple of the CPU's own error.
MOST_ERROR = 3
QUICK = ["mixtral", "bart", "wav2vec2", "mobilenet_v3", "vq_vae"]
# A report covers a whole job, so a model that may have unsplit ops gets a job to itself.
JOBS = [[name for name in ARCHITECTURES if name not in SELECTING], *([name] for name in sorted(SELECTING))]


REFUSED = {"to_sparse", "sparse.mm.reduce", "sparse.sampled_addmm", "chalf"}
# One for each way in which a Meta kernel's types or strides have to be mended.
MENDED = """native_layer_norm/bfloat16 nn.functional.layer_norm/float16 native_batch_norm/bfloat16 linalg.svd/float32
    nn.functional.conv2d/channels_last nn.functional.pad.reflect/channels_last nn.functional.pixel_shuffle/channels_last
    fft.rfft2/float32 fft.hfftn/int64 linalg.lstsq/float32 linalg.eig/float64 unique/int64 nonzero_static/int64
    nonzero/float32 nn.functional.logsigmoid/float32"""


def train(precision, names):
    script = Path(__file__).with_name("train_architectures.py")
    outcome = launch("--nodes", 2, script, precision, *names, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")})
    distances = dict(json.loads(line).popitem() for line in outcome.succeeded().out.splitlines())
    assert list(distances) == names
    return outcome, distances


def test_architectures_train_in_bfloat16_as_exactly_as_on_the_cpu():
    outcome, errors = train(
        "bfloat16", sorted(ARCHITECTURES.keys() - WITHOUT_BFLOAT16) if LONG else ["gpt2", "convnext", "mobilenet_v3"]
    )
    print(outcome.out)
    assert {name: each for name, each in errors.items() if not all(part < MOST_ERROR for part in each.values())} == {}


@pytest.mark.parametrize("names", JOBS if LONG else [QUICK], ids=lambda names: names[0])
def test_architectures_train_as_on_the_cpu_with_their_work_divided(names):
    outcome, distances = train("full", names)
    unsplit, whole = (
        sum(plan[key] * plan["runs"] for plan in outcome.report["plans"])
        for key in ("predicted_unsplit_seconds", "predicted_seconds")
    )
    print(f"{outcome.out}unsplit: {outcome.report['unsplit_ops']}, {unsplit / whole:.2%} of the predicted time")
    assert [name for name in names if not all(part < TOLERANCE for part in distances[name].values())] == []
    assert outcome.report["host_ops"] == {}
    assert set(outcome.report["unsplit_ops"]) <= ({"aten::nonzero_static"} if SELECTING & set(names) else set())
    assert unsplit < 0.02 * whole


def test_pytorchs_op_samples_give_no_wrong_answer_and_run_on_the_workers():
    quick = ["8/float32", *(f"32/{variant}" for variant in VARIANTS[1:]), *MENDED.split()]
    entries = sweep([f"1/{variant}" for variant in VARIANTS]) if LONG else sweep(quick, most_samples=3)
    print_counts(entries, VARIANTS)
    assert {name: entries[name]["detail"] for name in named(entries, "wrong", "failed")} == {}
    refused = [name for name in named(entries, "refused", "host") if name.split("/")[0] not in REFUSED]
    assert [name for name in refused if "ComplexHalf" not in entries[name].get("detail", "")] == []
    assert all(named(of_variant(entries, variant), "workers") for variant in VARIANTS)
    if LONG:
        single = of_variant(entries, "float32")
        on_workers = named(single, "workers")
        assert round(len(on_workers) / len(single), 3) >= 0.993
        assert round(sum(not single[name]["unsplit"] for name in on_workers) / len(single), 3) >= 0.905
