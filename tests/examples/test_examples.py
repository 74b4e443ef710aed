import re
import subprocess
import sys

import pytest
from jobs import ROOT, launch

EXAMPLES = ROOT / "examples"


def losses(text):
    return [float(number) for number in re.findall(r"loss(?: \w+:)? +(\d+\.\d+)", text)]


def test_the_demo_learns_as_it_does_on_one_device_and_shows_its_plan():
    words = [EXAMPLES / "gpt.py", "--steps", "50"]
    plain = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    outcome = launch("--nodes", 2, "--show-plan", *words).succeeded()
    first, last = losses(outcome.out)
    assert [first, last] == pytest.approx(losses(plain.stdout), abs=0.01)
    assert last < 0.7 * first
    assert "ops on a mesh of 2" in outcome.err
    work = [rank["flops"] for rank in outcome.report["ranks"]]
    assert max(work) < 0.6 * sum(work)
    assert outcome.report["host_ops"] == outcome.report["unsplit_ops"] == {}


def test_fine_tuning_from_a_job_file_lowers_the_held_out_loss_and_saves_the_model(tmp_path):
    outcome = launch(EXAMPLES / "finetune.yaml", "--steps", 4, "--output", tmp_path).succeeded()
    before, *_, after = losses(outcome.out)
    assert after < before
    assert len(outcome.report["ranks"]) == 2
    reloaded = [sys.executable, EXAMPLES / "finetune.py", "--model", tmp_path, "--steps", "0"]
    assert losses(subprocess.check_output(reloaded, text=True))[0] == pytest.approx(after, abs=0.002)
