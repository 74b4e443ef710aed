"""dry_run.py ORDERS CAPABILITY: runs a worker's recorded plans on fake CUDA tensors, and prints what that took."""

import ctypes
import json
import sys

import torch
from jobs import BUILD
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class CudaOps(TorchDispatchMode):
    """Fake tensors check an op's arguments, but not that CUDA has the op."""

    def __init__(self, capability):
        super().__init__()
        self.seen = set()
        # These need values, or a GPU to ask. PyTorch prefers cuDNN's attention from Hopper on.
        attention = SDPBackend.CUDNN_ATTENTION if capability >= 90 else SDPBackend.FLASH_ATTENTION
        self.answers = {aten.allclose.default: True, aten._fused_sdp_choice.default: int(attention)}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "prim" and op.name() not in self.seen:
            assert torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CUDA"), f"CUDA lacks {op}"
            self.seen.add(op.name())
        return self.answers[op] if op in self.answers else op(*args, **kwargs or {})


def main(orders, capability):
    run = ctypes.CDLL(BUILD / "bin" / "libdry_gpu.so").run_orders_dry
    run.restype = ctypes.c_char_p
    with FakeTensorMode(allow_fallback_kernels=False), CudaOps(int(capability)) as ops:
        outcome = run(orders.encode(), int(capability)).decode()
    counts, *failures = outcome.splitlines()
    count, kernels = map(int, counts.split())
    print(json.dumps({"ops": count, "kernels": kernels, "aten": sorted(ops.seen), "failures": failures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
