"""`modules`, `mw.options` and `mw.pin`, as far as the recorder."""

import subprocess
import sys

import meshwright as mw
import pytest
import torch
from jobs import launch
from torch import nn


def test_importing_the_package_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, meshwright; assert 'torch' not in sys.modules"], check=True)


def test_options_live_beside_the_module():
    class Named:
        name = property(lambda self: "mine")

    class Awkward(Named, nn.Module):
        config, stage = {"a": 1}.items(), "fit"
        __hash__ = None

        def __eq__(self, other):
            return True

    first, second = Awkward(), Awkward()
    before = dict(vars(first))
    mw.options(first).stage = 1
    assert (mw.options(first).stage, mw.options(second).stage) == (1, None)
    assert (first.stage, first.name, vars(first)) == ("fit", "mine", before)
    mw.options(first).stage = None
    assert mw.options(first).stage is None


def test_bad_options_are_refused():
    options = mw.options(nn.Tanh())
    for value, error in ((-1, ValueError), (True, TypeError), (1.0, TypeError), ("1", TypeError)):
        with pytest.raises(error, match="stage is"):
            options.stage = value
    with pytest.raises(TypeError, match="recompute is 'always'"):
        options.recompute = "always"
    with pytest.raises(AttributeError, match="offload"):
        options.offload = True
    with pytest.raises(TypeError, match="not Tensor"):
        mw.options(torch.ones(1))


def test_a_pin_is_checked_and_leaves_a_cpu_tensor_alone():
    x = torch.ones(2, 3)
    assert mw.pin(x, mw.Split(-2), mw.Broadcast()) is x is mw.pin(x, [mw.Split(1)])
    with pytest.raises(IndexError, match=r"Split\(2\) names no dimension of a tensor of shape \[2, 3\]"):
        mw.pin(x, mw.Split(2))
    for count in (0, 4):
        with pytest.raises(ValueError, match=f"but got {count}"):
            mw.pin(x, [mw.Broadcast()] * count)
    with pytest.raises(TypeError, match="not 0"):
        mw.pin(x, 0)


JOB = """
script: train.py
cluster: {devices_per_node: 2}
modules:
  "h.*": {stage: 0}
  "h.[12]": {stage: 1}
  "h.2.0": {stage: 0}
  "hh.[0-5]": {stage: 1}
"""
STAGES = """
import meshwright as mw, torch
from torch import nn
model = nn.ModuleDict({"h": nn.ModuleList(nn.Sequential(nn.Linear(2, 2)) for _ in range(4))}).to("mesh")
mw.options(model.h[3]).stage = 1
for block in model.h:
    print(*torch.ops.meshwright.scope_of(block(torch.ones(2, 2, device="mesh")))[:3])
try:
    mw.options(model).stage = 2
except ValueError as error:
    print(error)
torch.optim.SGD(model.parameters()).step()
print("stepped")
"""


def test_the_innermost_pin_wins_and_an_idle_glob_fails_the_first_step(script):
    train = script(STAGES)
    outcome = launch(script(JOB, "job.yaml").name, cwd=train.parent)
    assert outcome.out.replace(f"{train.parent}/", "").splitlines() == [
        'h.0.0 0 job.yaml:4: modules."h.*".stage',
        'h.1.0 1 job.yaml:5: modules."h.[12]".stage',
        'h.2.0 0 job.yaml:6: modules."h.2.0".stage',
        "h.3.0 1 train.py:4: mw.options(h.3).stage",
        "mw.options(...).stage is 2, but the cluster has 2 ranks, so stages run from 0 to 1",
    ]
    complaint = """job.yaml:7: modules."hh.[0-5]".stage matches no module. Of the script's 9 named modules, the near"""
    assert outcome.code == 1 and outcome.err.count(complaint) == 1


def test_an_idle_glob_fails_a_script_that_never_steps(script):
    text = """
import torch
def main():
    model = torch.nn.ModuleDict({"net": torch.nn.ModuleDict({"body": torch.nn.Tanh(), "head": torch.nn.Tanh()})})
    print(model.net.body(torch.zeros(1)).item())
main()
"""
    outcome = launch("--set", "modules={head: {stage: 0}, net.head: {stage: 0}}", script(text))
    assert (outcome.code, outcome.out) == (1, "0.0\n")
    assert outcome.err.count("matches no module") == 1
    assert 'meshwright: --set: modules."head".stage matches no module' in outcome.err
    assert "the nearest are 'net.head'." in outcome.err


def test_thousands_of_pins_reach_the_script(script):
    text = """
import torch
layers = torch.nn.ModuleList(torch.nn.Tanh() for _ in range(2000))
model = torch.nn.ModuleDict({"a_long_name_for_the_layers": layers})
print(torch.ops.meshwright.scope_of(layers[1999](torch.ones(1, device="mesh")))[:2])
"""
    pins = "".join(f"  a_long_name_for_the_layers.{index}: {{stage: {index // 1000}}}\n" for index in range(2000))
    job = script(f"script: {script(text)}\nmodules:\n{pins}", "job.yaml")
    assert launch("--nodes", 2, job).succeeded().out == "('a_long_name_for_the_layers.1999', 1)\n"
