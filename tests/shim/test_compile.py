"""The torch.compile back end."""

import os
from pathlib import Path

import pytest
import torch
from jobs import ROOT, launch

HERE = Path(__file__).parent


def test_compiled_code_behaves_as_eager_code_does():
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "compiled_cases.py"
    assert launch("--nodes", 2, *arguments, cwd=ROOT).succeeded().report["host_ops"] == {}


def test_the_back_end_says_how_to_get_workers():
    with pytest.raises(Exception, match=r"`meshwright launch`, or call mw\.init\(\)"):
        torch.compile(lambda x: x + 1, backend="meshwright")(torch.ones(2))


def test_an_error_on_a_worker_names_the_line_that_was_compiled(script):
    path = script("""
import torch

@torch.compile
def look_up(table, ids):
    doubled = table * 2
    return torch.nn.functional.embedding(ids, doubled)

print(look_up(torch.ones(4, 2, device="mesh"), torch.tensor([9], device="mesh")))
""")
    outcome = launch(path)
    assert outcome.code != 0
    assert f"{path}:6" in outcome.err


@pytest.mark.skipif(not os.environ.get("MESHWRIGHT_LONG_TESTS"), reason="Dynamo takes minutes to trace these")
@pytest.mark.parametrize("shapes", ["dynamic", "static"])
@pytest.mark.parametrize("model", ["unet", "faster_rcnn"])
def test_a_compiled_model_equals_eager_at_several_image_sizes(model, shapes):
    errors = [
        float(word) for word in launch("--nodes", 2, HERE / "compiled_models.py", model, shapes).succeeded().out.split()
    ]
    assert len(errors) >= 3
    assert max(errors) < 1e-5  # Both models compute some parts in single precision, such as a timestep's embedding.
