"""What an expert would do to a model with PyTorch alone."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from onednn_linear import send_matmuls_to_onednn
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from workloads import Share

MICRO_BATCHES = 4


def split_tensors(llama: nn.Module, ranks: int) -> Share:
    """As in Megatron-LM."""
    styles: dict[str, ParallelStyle] = {"lm_head": ColwiseParallel(output_layouts=Replicate())}
    for name in "self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up":
        styles[f"model.layers.*.{name}_proj"] = ColwiseParallel()
    for name in "self_attn.o", "mlp.down":
        styles[f"model.layers.*.{name}_proj"] = RowwiseParallel()
    return Share(parallelize_module(llama, init_device_mesh("cpu", (ranks,)), styles))


class LlamaStage(nn.Module):
    """The first or second of two. The head counts as one more layer, and a half."""

    def __init__(self, llama: nn.Module, first: bool) -> None:
        super().__init__()
        body: Any = llama.model
        cut = len(body.layers) // 2 + 1
        self.entry = body.embed_tokens if first else nn.Identity()
        self.rotary = body.rotary_emb
        self.layers = body.layers[:cut] if first else body.layers[cut:]
        self.exit = nn.Identity() if first else nn.Sequential(body.norm, llama.get_submodule("lm_head"))

    def forward(self, given: Tensor) -> Tensor:
        hidden = self.entry(given)
        angles = self.rotary(hidden, torch.arange(hidden.shape[1])[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=angles)
        result: Tensor = self.exit(hidden)
        return result


def split_layers(llama: nn.Module, rank: int) -> Share:
    def loss_of(logits: Tensor, ids: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten())

    stage = LlamaStage(llama, rank == 0)
    schedule = Schedule1F1B(PipelineStage(stage, rank, 2, torch.device("cpu")), MICRO_BATCHES, loss_of)

    def both_passes(ids: Tensor) -> Tensor:
        losses: list[Tensor] = []
        if rank == 0:
            schedule.step(ids)
            return torch.tensor(torch.nan)
        schedule.step(target=ids, losses=losses, return_outputs=False)
        return torch.stack(losses).mean()

    return Share(stage, both_passes=both_passes)


def distribute(model: nn.Module, peer: str, rank: int, ranks: int, rendezvous: str) -> Share:
    """`peer` is ddp or fsdp2, or for a Llama tensor or pipeline.

    After it, +checkpoints asks for activation checkpointing on each of a transformer's blocks, and +onednn for its
    linear layers on oneDNN.
    """
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=ranks)
    if peer == "tensor":
        return split_tensors(model, ranks)
    if peer == "pipeline":
        return split_layers(model, rank)
    blocks = next((module for module in model.modules() if isinstance(module, nn.ModuleList)), nn.ModuleList())
    if peer.endswith("+checkpoints"):
        for index, block in enumerate(blocks):
            blocks[index] = checkpoint_wrapper(block)
    if peer.endswith("+onednn"):
        send_matmuls_to_onednn(model)
    if peer.startswith("ddp"):
        return Share(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), rank, ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    for module in (*(blocks or (child for child in model.children() if isinstance(child, nn.Sequential))), model):
        fully_shard(module, mesh=mesh)
    return Share(model, rank, ranks)
