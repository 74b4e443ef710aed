"""What an expert would do to a model with PyTorch alone."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def distribute(model: nn.Module, peer: str, rank: int, ranks: int, rendezvous: str) -> nn.Module:
    """`peer` is ddp or fsdp2, with +checkpoints for activation checkpointing on each of a transformer's blocks."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=ranks)
    blocks = next((module for module in model.modules() if isinstance(module, nn.ModuleList)), nn.ModuleList())
    if peer.endswith("+checkpoints"):
        for index, block in enumerate(blocks):
            blocks[index] = checkpoint_wrapper(block)
    if peer.startswith("ddp"):
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    mesh = init_device_mesh("cpu", (ranks,))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    return model
