import re
import subprocess
import sys

import pytest
import torch
from jobs import ROOT, launch
from safetensors.torch import load_file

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


HALVING = """
import sys, torch
from pydoc_data.topics import topics
from transformers import AutoModelForCausalLM, AutoTokenizer
name = "distilbert/distilgpt2"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).cuda().train()
tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(" ".join(topics.values()), verbose=False)["input_ids"])
optimizer = torch.optim.AdamW(model.parameters(), 2e-4)
def step(rows, length):
    ids = tokens[: rows * length].view(rows, length).cuda()
    output = model(ids, labels=ids)
    output.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {output.loss.item():.3f}", output.logits.max().item() > 0)
step(2, 64)
try:
    step(12, 1024)  # Its logits alone are larger than both workers.
except torch.OutOfMemoryError:
    print("out of memory")
for _ in range(3):
    step(2, 64)
model.save_pretrained(sys.argv[1])
print("steps", *{int(state["step"]) for state in optimizer.state.values()})
"""


def test_a_bfloat16_model_is_tuned_past_a_batch_that_does_not_fit(script, tmp_path):
    outcome = launch("--nodes", 2, "--set", "memory.limit=480MiB", script(HALVING), tmp_path / "tuned").succeeded()
    first, *_, last = losses(outcome.out)
    assert last < first - 0.5
    assert "out of memory" in outcome.out and "steps 4\n" in outcome.out
    weights = load_file(tmp_path / "tuned" / "model.safetensors").values()
    assert all(weight.dtype == torch.bfloat16 and weight.isfinite().all() for weight in weights)


def test_the_recommendation_model_learns_and_sends_less_than_its_tables():
    words = "--steps", 200, "--batch", 256, "--tables", 3, "--rows", 400_000, "--width", 16
    outcome = launch("--nodes", 2, "--set", "memory.limit=128MiB", EXAMPLES / "dlrm.py", *words).succeeded()
    first, *_, last = losses(outcome.out)
    assert last < 0.9 * first
    assert outcome.report["host_ops"] == outcome.report["unsplit_ops"] == {}
    table_bytes = 3 * 400_000 * 16 * 4
    assert all(rank["sent_bytes"] < 200 * table_bytes / 50 for rank in outcome.report["ranks"])
    assert all(rank["weight_bytes"] < 0.6 * table_bytes for rank in outcome.report["ranks"])
