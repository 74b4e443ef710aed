"""docs/tutorial.md, with its own script and its own output."""

import re

import pytest
import torch
from jobs import ROOT, descendants, launch
from watching import watched

TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()


def losses(text):
    return [float(number) for number in re.findall(r"^step \d+ loss (\S+)", text, re.M)]


def test_the_tutorial_trains_recovers_and_plans_as_it_says(script, tmp_path):
    train = script(re.search(r"```python\n(.*?)```", TUTORIAL, re.S)[1])
    with watched("--nodes", 2, train, cwd=tmp_path) as job:
        job.await_text(job.out, "step 50 ")
        descendants(job.process, "meshwright-worker")[-1].kill()
        outcome = job.finish().succeeded()
    assert losses(outcome.out) * 2 == pytest.approx(losses(TUTORIAL), abs=0.01)
    assert re.search(r"was killed by signal 9.*recovering.*recovered in .* on 2 ranks", outcome.err, re.S)
    assert torch.load(tmp_path / "model.pt")["0.weight"].shape == (512, 256)

    saved = (tmp_path / "model.pt").read_bytes()
    plan = launch("--nodes", 2, train, verb="plan", cwd=tmp_path).succeeded().out
    for label in re.findall(r"^  ([a-z-]+)  ", TUTORIAL, re.M):
        assert f"\n  {label} " in plan
    assert (tmp_path / "model.pt").read_bytes() == saved
