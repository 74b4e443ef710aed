"""Compares PyTorch's own op samples, forward and backward, with the CPU. op_sweep.py launches this.

Usage: op_samples.py LOG MOST_SAMPLES [CASE...]. A case is an op and a variant, as in abs/float16. One whose op is a
number N stands for every Nth op. It passes over the cases that LOG names already, and adds a line of JSON to it before
and after each of the others. It exits with 0 once no case is left.
"""

import copy
import dataclasses
import json
import os
import re
import sys
import time
import warnings
from pathlib import Path

import meshwright as mw
import torch
from comparing import on_host
from op_sweep import VARIANTS
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

# In 16 bits, four roundings.
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4 * 2**-10, torch.bfloat16: 4 * 2**-7}
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
OPS_PER_JOB, SECONDS_PER_JOB = 400, 240
ON_GPUS = "HOST_GPUS" in os.environ
# PyTorch wants these arguments on the CPU, whatever the device.
ON_HOST_ALWAYS = {"tensor_split"}


def catalogue():
    from torch.testing._internal import common_methods_invocations as infos

    # It would hide that an op draws random numbers.
    infos.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    # The jiterator's entries claim the CPU, but compile CUDA code.
    usable = (info for info in infos.op_db if not info.name.startswith("jiterator"))
    return {info.full_name: info for info in usable}


def dtype_of(variant):
    return torch.float32 if variant == "channels_last" else getattr(torch, variant)


def cases_in(words, infos):
    for word in words:
        name, variant = word.split("/")
        able = [each for each, info in infos.items() if dtype_of(variant) in info.supported_dtypes("cpu")]
        chosen = able[VARIANTS.index(variant) % int(name) :: int(name)] if name.isdigit() else {name} & set(able)
        yield from (f"{each}/{variant}" for each in chosen)


def is_image(item):
    return isinstance(item, torch.Tensor) and item.layout == torch.strided and item.dim() in FORMATS


def channels_last(item):
    if not is_image(item):
        return item
    return item.detach().contiguous(memory_format=FORMATS[item.dim()]).requires_grad_(item.requires_grad)


def widened(item):
    if item is torch.float16 or item is torch.bfloat16:
        return torch.float64
    is_narrow = isinstance(item, torch.Tensor) and item.dtype in (torch.float16, torch.bfloat16)
    return item.detach().double().requires_grad_(item.requires_grad) if is_narrow else item


def fake_cuda(item):
    is_tensor = isinstance(item, torch.Tensor)
    return torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device="cuda") if is_tensor else item


def changed(sample, change):
    sample = copy.copy(sample)
    sample.input, sample.args, sample.kwargs = tree_map(change, (sample.input, sample.args, sample.kwargs))
    return sample


def strides_of(tensor):
    """Those that matter."""
    dims = range(tensor.dim()) if tensor.layout == torch.strided and tensor.numel() else ()
    return [tensor.stride(dim) for dim in dims if tensor.size(dim) > 1]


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
        # Every type holds these exactly.
        draws = (torch.randn(root.shape, generator=generator).bfloat16() for root in self.roots)
        self.weights = [draw.to(device, root.dtype) for draw, root in zip(draws, self.roots, strict=True)]


def gradients_of(calls):
    """They share one backward pass, as a second would cut the tape."""
    roots, leaves, weights = (
        [item for call in calls for item in getattr(call, part)] for part in ("roots", "leaves", "weights")
    )
    found = iter(torch.autograd.grad(roots, leaves, weights, allow_unused=True) if calls else [])
    return [[next(found) for _ in call.leaves] for call in calls]


class Expectation:
    def __init__(self, info, sample, dtype):
        state = torch.get_rng_state()
        self.info, self.dtype = info, dtype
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

    def outcome_of(self, call, gradients):
        return on_host([*call.results, *(call.operands[place] for place in self.written), *gradients])

    def on_fake_cuda(self):
        """A few of CUDA's kernels lay their results out otherwise than the CPU's."""
        with FakeTensorMode():
            sample = changed(self.sample, fake_cuda)
            return tensors_in(self.info(sample.input, *sample.args, **sample.kwargs))

    def check(self, call, gradients):
        where = f"of {self.sample.summary()}"
        for place, (ours, theirs) in enumerate(zip(*map(tensors_in, (call.results, self.call.results)), strict=True)):
            # The device leaves no gaps in a new tensor, which only makes more views legal.
            allowed = strides_of(theirs), strides_of(torch.empty_like(theirs))
            if ON_GPUS and strides_of(ours) not in allowed:
                allowed = [strides_of(self.on_fake_cuda()[place])]
            assert strides_of(ours) in allowed, f"strides {ours.stride()} are not {theirs.stride()} {where}"
        got, expected = self.outcome_of(call, gradients), self.outcome_of(self.call, self.gradients)
        for place, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
            if not isinstance(theirs, torch.Tensor):
                assert ours == theirs or ours != ours, f"{ours} is not {theirs} in result {place} {where}"
                continue
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"result {place} has another type {where}"
            problem = self.has_values and difference(ours, theirs, self.dtype)
            assert not problem or self.is_as_exact(place, ours, theirs), f"{problem}\nin result {place} {where}"

    def is_as_exact(self, place, ours, theirs):
        """In 16 bits the CPU's own rounding errors can be large. Ours may then be twice those, against 64 bits."""
        if self.dtype not in (torch.float16, torch.bfloat16) or not theirs.is_floating_point():
            return False
        wide = Expectation(self.info, changed(self.sample, widened), torch.float64)
        exact = self.outcome_of(wide.call, wide.gradients)[place].double()
        slack = 2 * (theirs - exact).abs().nan_to_num(0, 0).max().item()
        return not difference(ours.double(), exact, self.dtype, slack)


def difference(got, expected, operands, slack=0):
    """A sum's rounding error goes by its largest terms, and by the narrower of the operands' type and its own."""
    tolerance, scale = 0, 1
    if expected.is_floating_point() or expected.is_complex():
        tolerance = max(TOLERANCES.get(operands, 0), TOLERANCES[expected.dtype.to_real()])
        if expected.layout == torch.strided and expected.numel():
            scale = max(1, expected.abs().nan_to_num(0, 0).max().item())
    try:
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance * scale + slack, equal_nan=True)
    except AssertionError as error:
        return str(error)
    return None


def takes_channels_last(info, sample):
    """A few of the CPU's kernels refuse the layout, or misread it."""

    def results(given):
        torch.manual_seed(0)
        return tensors_in(Call(info, given, "cpu").results)

    try:
        pairs = zip(results(changed(sample, channels_last)), results(sample), strict=True)
    except RuntimeError:
        return False
    return info.has_nondeterministic_output or not any(difference(*pair, torch.float32) for pair in pairs)


def expectations_for(info, variant, most):
    torch.manual_seed(0)
    dtype = dtype_of(variant)
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=differentiable and dtype.is_floating_point))
    for sample in samples:
        # Left to itself, linear_cross_entropy chooses the precision of its sums by the name of the device.
        if hasattr(options := sample.kwargs.get("options"), "acc_policy") and dtype in (torch.float16, torch.bfloat16):
            policy = "accurate" if options.acc_policy == "auto" else options.acc_policy
            wide = dataclasses.replace(options, acc_policy=policy, acc_dtype=options.acc_dtype or torch.float32)
            sample.kwargs["options"] = wide
    if variant == "channels_last":
        with_images = (each for each in samples if any(map(is_image, tree_leaves((each.input, each.args)))))
        samples = [changed(sample, channels_last) for sample in with_images if takes_channels_last(info, sample)]
    count = min(most, len(samples))
    return [Expectation(info, samples[place * len(samples) // count], dtype) for place in range(count)]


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


def try_op(info, variant, most):
    expectations = expectations_for(info, variant, most)
    if not expectations:
        return {"outcome": "no samples"}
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
    ops = ops_behind(info, expectations) if variant == "float32" else []
    return {"outcome": outcome, "samples": len(calls), "ops": ops}


def main(log, most, *words):
    warnings.simplefilter("ignore")
    infos = catalogue()
    begun = {json.loads(line)["name"] for line in Path(log).read_text().splitlines()}
    left = [name for name in dict.fromkeys(cases_in(words, infos)) if name not in begun]
    deadline = time.monotonic() + SECONDS_PER_JOB
    with open(log, "a", buffering=1) as lines:
        for tried, name in enumerate(left):
            if tried == OPS_PER_JOB or time.monotonic() > deadline:
                return True
            print(json.dumps({"name": name, "outcome": "failed", "detail": "it ended the script"}), file=lines)
            try:
                op, variant = name.split("/")
                entry = try_op(infos[op], variant, int(most))
            except Exception as error:
                entry = {"outcome": "failed", "detail": f"{type(error).__name__}: {error}"}
            print(json.dumps({"name": name} | entry), file=lines)
            if entry["outcome"] == "failed":
                torch.ones(1, device="mesh").neg().item()  # Raises if the job has ended.
    return False


if __name__ == "__main__":
    with mw.mock_cuda(enabled=False):
        sys.exit(main(*sys.argv[1:]))
