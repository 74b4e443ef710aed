import fcntl
import os
import re

import pytest
from jobs import launch

RESNET = """
import torch, torchvision
model = torchvision.models.resnet50().to("mesh")
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for _ in range(3):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 3, 64, 64).to("mesh")).square().mean()
    loss.backward()
    optimizer.step()
    torch.mesh.synchronize()
"""

MASKED = """
import torch
layer = torch.nn.Linear(16, 16).to("mesh")
for _ in range(3):
    places = torch.arange(16, device="mesh")
    mask = (places[:, None] >= places).float().log()
    (layer(torch.randn(16, 16).to("mesh")) + mask).softmax(1).square().sum().backward()
    torch.mesh.synchronize()
"""

MULTIPLYING = """
import hashlib, torch
torch.manual_seed(0)
a, b = torch.randn(600, 700), torch.randn(700, 300)
images, filters = torch.randn(4, 32, 30, 30), torch.randn(48, 32, 3, 3)
for alpha in 1, 2:
    sums = torch.ones(300, 600, device="mesh").t().addmm_(a.to("mesh"), b.to("mesh"), alpha=alpha)
    torch.testing.assert_close(sums.cpu(), 1 + alpha * a @ b, rtol=0, atol=1e-3)
for function, operands in (torch.mm, (a, b)), (torch.conv2d, (images, filters)):
    result = function(*(operand.to("mesh") for operand in operands)).cpu()
    torch.testing.assert_close(result, function(*operands), rtol=0, atol=1e-3)
    print(hashlib.sha256(result.numpy()).hexdigest())
"""


def details(path, *options):
    return launch("--details", *options, path, verb="plan").succeeded().out


@pytest.mark.parametrize("kind", ["data", "tensor", "pipeline"])
def test_a_resnet_stays_channels_last_from_its_first_convolution_to_its_last_and_back(script, kind):
    text = details(script(RESNET), "--devices-per-node", 2, "--set", f"parallel.{kind}=2")
    images = [line for line in text.splitlines() if re.search(r"-> f32\[4,\d+,([2-9]|\d\d),\1\]", line)]
    names = [line.removeprefix("  backward").split()[0] for line in images]
    assert (names.count("convolution"), names.count("convolution_input_grad")) == (53, 52)
    # Only the gradient of the final mean is no more than a view of one number for each channel.
    assert [line for line in images if "channels last" not in line and " expand " not in line] == []


def test_images_stay_channels_last_where_they_are_joined_and_cut(script):
    text = details(
        script(RESNET.replace("resnet50", "densenet121")), "--devices-per-node", 2, "--set", "parallel.data=2"
    )
    images = [line for line in text.splitlines() if re.search(r"-> f32\[4,\d+,([2-9]|\d\d),\1\]", line)]
    assert any(" cat " in line for line in images)
    assert [line for line in images if "channels last" not in line and " expand " not in line] == []


GRADIENTS = """
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(90, 200), nn.Linear(130, 3)
        self.middle = nn.Parameter(torch.randn(200, 130) / 14)
    def forward(self, x):
        x = self.first(x)
        return self.last((0.5 * x * (1 + (x + x.pow(3) / 20).tanh())) @ self.middle)
found = []
for device in "mesh", "cpu":
    torch.manual_seed(0)
    model = Net().to(device)
    model(torch.randn(5, 40, 90).to(device)).square().mean().backward()
    found.append([weight.grad for weight in model.parameters()])
"""
COMPARISON = """
for ours, expected in zip(*found):
    torch.testing.assert_close(ours.cpu(), expected, rtol=0, atol=2e-5 * expected.abs().max().item())
"""


def backward_ops(script, *options):
    lines = details(script(GRADIENTS + "torch.mesh.synchronize()"), *options).splitlines()
    return [line.removeprefix("  backward").strip() for line in lines if line.startswith("  backward")]


@pytest.mark.parametrize("ranks", [1, 2])
def test_micro_batches_add_their_gradients_inside_the_matmuls(script, ranks):
    options = "--devices-per-node", ranks, "--set", f"parallel.data={ranks}", "--set", "parallel.micro_batches=3"
    fused = [line for line in backward_ops(script, *options) if line.startswith("mm ") and "(fused)" in line]
    assert len(fused) == 3
    launch(*options, script(GRADIENTS + COMPARISON)).succeeded()


def test_a_matmul_of_16_bits_stays_apart_from_its_wider_sum(script):
    step = "model(torch.randn(5, 40, 90).to(device)).square().mean().backward()"
    text = GRADIENTS.replace(step, f"with torch.autocast(device, torch.bfloat16): {step}")
    launch("--set", "parallel.micro_batches=3", script(text + COMPARISON.replace("2e-5", "2e-2"))).succeeded()


def test_the_backward_pass_repeats_a_pointwise_chain_unless_recomputation_is_forbidden(script):
    assert any(line.startswith("tanh ") and "(fused)" in line for line in backward_ops(script))
    assert not any(line.startswith("tanh ") for line in backward_ops(script, "--set", "memory.recompute=never"))


def test_what_depends_on_no_tensor_is_a_constant(script):
    lines = [line for line in details(script(MASKED)).splitlines() if "->" in line]
    constant = {line.split()[0] for line in lines if "constant" in line}
    assert {"arange", "ge.Tensor"} <= constant
    assert not constant & {"addmm", "add.Tensor", "_softmax", "backward"}


def test_kernels_are_timed_once_and_later_jobs_keep_the_verdicts(script, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = launch(script(MULTIPLYING)).succeeded().out
    verdicts = {link: link.readlink().name for link in tmp_path.glob("meshwright/choices/*/*")}
    assert {link.name.split("-")[0] for link in verdicts} == {"convolution", "matmul"}
    assert launch(script(MULTIPLYING)).succeeded().out == first

    for link, verdict in verdicts.items():
        link.unlink()
        link.symlink_to("onednn" if verdict == "direct" else "direct")
    other = launch(script(MULTIPLYING)).succeeded().out
    assert set(other.split()).isdisjoint(first.split())


CONVOLVING = """
import copy, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 47, 1), *(nn.Conv2d(47, 47, 3, padding=padding) for padding in (1, 0, 2)))
images = torch.randn(5, 3, 31, 30)
found = []
for net, device in (copy.deepcopy(model).to("mesh"), "mesh"), (model, "cpu"):
    net(images.to(device)).square().mean().backward()
    found.append([weight.grad.cpu() for weight in net.parameters()])
for ours, expected in zip(*found):
    torch.testing.assert_close(ours, expected, rtol=0, atol=2e-5 * expected.abs().max().item())
"""


def impose(verdict, links):
    for link in links:
        link.unlink()
        link.symlink_to(verdict)


def test_an_old_verdict_from_a_busy_machine_is_timed_again_once_no_job_depends_on_it(script, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    launch(script(MULTIPLYING)).succeeded()
    firm, doubtful = sorted(tmp_path.glob("meshwright/choices/*/*"))[:2]

    def outlive_a_job():
        launch(script(MULTIPLYING)).succeeded()
        return [link.readlink().name == "unknown" for link in (firm, doubtful)]

    impose("unknown", [firm])
    impose("doubtful/unknown", [doubtful])
    assert outlive_a_job() == [True, True]
    for link in firm, doubtful:
        os.utime(link, (0, 0), follow_symlinks=False)
    other_job = os.open(tmp_path / "meshwright/choices", os.O_RDONLY)
    fcntl.flock(other_job, fcntl.LOCK_SH)
    assert outlive_a_job() == [True, True]
    os.close(other_job)
    assert outlive_a_job() == [True, False]


@pytest.mark.parametrize("kind", ["data", "tensor", "pipeline"])
def test_winograds_kernels_give_the_gradients_on_images_that_travel_between_ranks(script, kind, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job = "--devices-per-node", 2, "--set", f"parallel.{kind}=2", script(CONVOLVING)
    launch(*job).succeeded()
    verdicts = list(tmp_path.glob("meshwright/choices/*/convolution-?w-*"))
    assert {link.name.split("-")[1] for link in verdicts} == {"0w", "1w", "2w"}
    impose("winograd", verdicts)
    launch(*job).succeeded()


def test_every_entrant_gives_the_gradients_of_matmuls_and_of_convolutions_of_one_pixel(script, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    layers = """model = nn.Sequential(
    nn.Conv2d(3, 130, 3, padding=1), nn.Conv2d(130, 150, 1), nn.Conv2d(150, 190, 1, stride=2), nn.Conv2d(190, 210, 1),
    nn.Flatten(2), nn.Linear(240, 200))"""
    text = re.sub("model = .*", layers, CONVOLVING)
    job = "--devices-per-node", 1, "--set", "parallel.micro_batches=2", script(text)
    launch(*job).succeeded()
    verdicts = list(tmp_path.glob("meshwright/choices/*/*"))
    kinds = {"-".join(link.name.split("-")[:2]) for link in verdicts}
    assert kinds >= {"convolution-0b", "convolution-1b", "convolution-2b"}
    assert any(kind.startswith("matmul") for kind in kinds)
    for entrant in "blas", "direct", "onednn":
        impose(entrant, verdicts)
        launch(*job).succeeded()


LOSSES = """
import torch
torch.manual_seed(0)
for classes, dtype in (3, torch.float32), (5003, torch.float32), (700, torch.float64):
    scores, labels = 40 * torch.randn(classes, 38, dtype=dtype).t(), torch.randint(1, classes, (38,))
    scores[:, 0] = -torch.inf
    found = []
    for device in "mesh", "cpu":
        leaf = scores.to(device).clone().requires_grad_()
        loss = torch.nn.functional.cross_entropy(leaf, labels.to(device))
        loss.backward()
        found.append([loss, leaf.grad])
    torch.testing.assert_close(*found, check_device=False)
"""


@pytest.mark.parametrize("setting", ["cluster.threads_per_device=2", "kernels.tuned=false"])
def test_a_loss_takes_wide_transposed_and_masked_scores(script, setting):
    launch("--set", setting, script(LOSSES)).succeeded()
