"""A quick part of each sweep, or with MESHWRIGHT_LONG_TESTS=1 all of it. docs/coverage.md has the figures."""

import json
import os
from pathlib import Path

import pytest
from architectures import ARCHITECTURES, SELECTING
from jobs import ROOT, launch
from op_sweep import named, sweep

LONG = os.environ.get("MESHWRIGHT_LONG_TESTS") == "1"
# Most libraries compute their norms, losses or time steps in single precision, whatever the model's type.
TOLERANCE = 1e-5
QUICK = ["mixtral", "bart", "wav2vec2", "mobilenet_v3", "vq_vae"]
# A report covers a whole job, so a model that may have unsplit ops gets a job to itself.
JOBS = [[name for name in ARCHITECTURES if name not in SELECTING], *([name] for name in sorted(SELECTING))]


@pytest.mark.parametrize("names", JOBS if LONG else [QUICK], ids=lambda names: names[0])
def test_architectures_train_as_on_the_cpu_with_their_work_divided(names):
    script = Path(__file__).with_name("train_architectures.py")
    outcome = launch("--nodes", 2, script, *names, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}).succeeded()
    distances = dict(json.loads(line).popitem() for line in outcome.out.splitlines())
    unsplit, whole = (
        sum(plan[key] * plan["runs"] for plan in outcome.report["plans"])
        for key in ("predicted_unsplit_seconds", "predicted_seconds")
    )
    print(f"{outcome.out}unsplit: {outcome.report['unsplit_ops']}, {unsplit / whole:.2%} of the predicted time")
    assert list(distances) == names
    assert [name for name in names if not all(part < TOLERANCE for part in distances[name].values())] == []
    assert outcome.report["host_ops"] == {}
    assert set(outcome.report["unsplit_ops"]) <= ({"aten::nonzero_static"} if SELECTING & set(names) else set())
    assert unsplit < 0.02 * whole


def test_pytorchs_op_samples_give_no_wrong_answer_and_run_on_the_workers():
    entries = sweep() if LONG else sweep(most_samples=3, every=8)
    assert {name: entries[name]["detail"] for name in named(entries, "wrong", "failed")} == {}
    assert len(named(entries, "workers")) >= 0.9 * len(entries) > 0
