"""Compares PyTorch's own op samples, forward and backward, with the CPU. op_sweep.py launches this.

Usage: op_samples.py LOG MOST_SAMPLES EVERY [NAME...]. It passes over the ops that LOG names already, and adds a line of
JSON to it before and after each of the others. It exits with 0 once no op is left.
"""

import json
import re
import sys
import warnings
from pathlib import Path

import meshwright as mw
import torch
from comparing import on_host
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

TOLERANCE = 1e-4
OPS_PER_JOB = 200
# PyTorch wants these arguments on the CPU, whatever the device.
ON_HOST_ALWAYS = {"tensor_split"}


def catalogue():
    from torch.testing._internal import common_methods_invocations as infos

    # It would hide that an op draws random numbers.
    infos.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    # The jiterator's entries claim the CPU, but compile CUDA code.
    usable = (info for info in infos.op_db if not info.name.startswith("jiterator"))
    return {info.full_name: info for info in usable if torch.float32 in info.supported_dtypes("cpu")}


def copy_to(device, item):
    """A tensor keeps its strides, and its place in its storage."""
    if not isinstance(item, torch.Tensor):
        return device if isinstance(item, str | torch.device) and str(item) == "cpu" else item
    if item.layout != torch.strided or item.nbytes == item.untyped_storage().nbytes():
        copy = item.detach().to(device, copy=True)
    else:
        memory = torch.empty(0, dtype=item.dtype).set_(item.untyped_storage()).to(device, copy=True)
        copy = memory.as_strided(item.shape, item.stride(), item.storage_offset()).detach()
    return copy.requires_grad_(item.requires_grad)


def tensors_in(nest):
    return [item for item in tree_leaves(nest) if isinstance(item, torch.Tensor)]


class Call:
    """One sample's forward pass on one device."""

    def __init__(self, info, sample, device):
        first, args, kwargs = tree_map(lambda item: copy_to(device, item), (sample.input, sample.args, sample.kwargs))
        args = sample.args if info.name in ON_HOST_ALWAYS else args
        self.operands = tensors_in((first, args, kwargs))
        self.leaves = [operand for operand in self.operands if operand.requires_grad]
        result = info(first, *args, **kwargs)
        self.results = tree_leaves(result)
        processed = sample.output_process_fn_grad(result) if self.leaves else []
        self.roots = [root for root in tensors_in(processed) if root.requires_grad]
        generator = torch.Generator().manual_seed(0)
        self.weights = [torch.randn(root.shape, generator=generator).to(device, root.dtype) for root in self.roots]


def gradients_of(calls):
    """They share one backward pass, as a second would cut the tape."""
    roots, leaves, weights = (
        [item for call in calls for item in getattr(call, part)] for part in ("roots", "leaves", "weights")
    )
    found = iter(torch.autograd.grad(roots, leaves, weights, allow_unused=True) if calls else [])
    return [[next(found) for _ in call.leaves] for call in calls]


class Expectation:
    def __init__(self, info, sample):
        state = torch.get_rng_state()
        self.sample, self.call = sample, Call(info, sample, "cpu")
        self.has_values = not info.has_nondeterministic_output and torch.equal(state, torch.get_rng_state())
        given = tensors_in((sample.input, sample.args, sample.kwargs))
        self.written = [
            place
            for place, (before, after) in enumerate(zip(given, self.call.operands, strict=True))
            if before.layout == torch.strided and not before.equal(after)
        ]
        try:
            self.gradients = gradients_of([self.call])[0] if self.call.roots else []
        except RuntimeError:  # PyTorch has no derivative for it.
            self.gradients = []

    def check(self, call, gradients):
        got, expected = (
            on_host([*each.results, *(each.operands[place] for place in self.written), *slopes])
            for each, slopes in ((call, gradients), (self.call, self.gradients))
        )
        for place, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
            where = f"result {place} of {self.sample.summary()}"
            if not isinstance(theirs, torch.Tensor):
                assert ours == theirs or ours != ours, f"{ours} is not {theirs} in {where}"
            elif not self.has_values:
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"another type in {where}"
            else:
                assert_near(ours, theirs, where)


def assert_near(got, expected, where):
    """A sum's rounding error goes by its largest terms."""
    tolerance = TOLERANCE if expected.is_floating_point() or expected.is_complex() else 0
    scale = 1
    if tolerance and expected.layout == torch.strided and expected.numel():
        scale = max(1, expected.abs().nan_to_num(0, 0).max().item())
    torch.testing.assert_close(
        got, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True, msg=lambda text: f"{text}\nin {where}"
    )


def expectations_for(info, most):
    torch.manual_seed(0)
    differentiable = info.supports_autograd and torch.float32 in info.supported_backward_dtypes("cpu")
    samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=differentiable))
    count = min(most, len(samples))
    return [Expectation(info, samples[place * len(samples) // count]) for place in range(count)]


def on_mesh(info, expectations):
    calls = [Call(info, expected.sample, "mesh") for expected in expectations]
    backward = [call for call, expected in zip(calls, expectations, strict=True) if expected.gradients]
    return calls, dict(zip(backward, gradients_of(backward), strict=True))


class Listener(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.add(op.name().split("::")[1])
        return op(*args, **kwargs or {})


def ops_behind(info, expectations):
    """The last plan lacks what ran for an earlier read, and the dispatcher does not see what the recorder adds."""
    planned = re.findall(r"^  .{9}(\S+)", mw.last_plan().details, re.MULTILINE)
    with Listener() as listener:
        on_mesh(info, expectations)
    return sorted(listener.ops.union(planned))


def try_op(info, most):
    expectations = expectations_for(info, most)
    host_calls = torch.ops.meshwright.host_calls()
    try:
        calls, gradients = on_mesh(info, expectations)
    except NotImplementedError as error:
        return {"outcome": "refused", "detail": str(error)}
    # With a matmul the segment may get any kind of plan, and last_plan() describes it.
    square = torch.ones(3, 3, device="mesh")
    square = square @ square
    torch.accelerator.synchronize()
    try:
        for call, expected in zip(calls, expectations, strict=True):
            expected.check(call, gradients.get(call, []))
    except AssertionError as error:
        return {"outcome": "wrong", "detail": str(error)}
    outcome = "workers" if torch.ops.meshwright.host_calls() == host_calls else "host"
    return {"outcome": outcome, "samples": len(calls), "ops": ops_behind(info, expectations)}


def main(log, most, every, *names):
    warnings.simplefilter("ignore")
    infos = catalogue()
    begun = {json.loads(line)["name"] for line in Path(log).read_text().splitlines()}
    left = [name for name in names or list(infos)[:: int(every)] if name not in begun]
    with open(log, "a", buffering=1) as lines:
        for name in left[:OPS_PER_JOB]:
            print(json.dumps({"name": name, "outcome": "failed", "detail": "it ended the script"}), file=lines)
            try:
                entry = try_op(infos[name], int(most))
            except Exception as error:
                entry = {"outcome": "failed", "detail": f"{type(error).__name__}: {error}"}
            print(json.dumps({"name": name} | entry), file=lines)
            if entry["outcome"] == "failed":
                torch.ones(1, device="mesh").neg().item()  # Raises if the job has ended.
    return len(left) > OPS_PER_JOB


if __name__ == "__main__":
    with mw.mock_cuda(enabled=False):
        sys.exit(main(*sys.argv[1:]))
