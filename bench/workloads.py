"""The models that the benchmarks train, with their batches and optimizers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Workload:
    model: nn.Module
    batch: Callable[[], tuple[Tensor, ...]]
    loss: Callable[..., Tensor]
    optimizer: Callable[..., torch.optim.Optimizer]


@dataclass
class Share:
    """What one process does of a workload."""

    model: nn.Module
    part: int = 0  # Of each batch.
    parts: int = 1
    both_passes: Callable[..., Tensor] | None = None  # If the model cannot simply be called.

    def groups(self) -> list[dict[str, list[nn.Parameter]]]:
        """A fused optimizer takes sharded and plain weights apart."""
        kinds = dict.fromkeys(map(type, self.model.parameters()))
        return [{"params": [each for each in self.model.parameters() if type(each) is kind]} for kind in kinds]


def language_model(model: nn.Module, vocabulary: int, rows: int, tokens: int) -> Workload:
    return Workload(
        model,
        lambda: (torch.randint(vocabulary, (rows, tokens)),),
        lambda model, ids: model(input_ids=ids, labels=ids).loss,
        partial(torch.optim.AdamW, lr=3e-4),
    )


def llama(
    layers: int = 4,
    width: int = 512,
    hidden: int = 1408,
    heads: int = 8,
    groups: int = 4,
    vocabulary: int = 8192,
    rows: int = 8,
    tokens: int = 128,
) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        use_cache=False,
    )
    return language_model(LlamaForCausalLM(config), vocabulary, rows, tokens)


def mixture(
    layers: int = 4,
    width: int = 256,
    hidden: int = 256,
    experts: int = 32,
    chosen: int = 2,
    heads: int = 4,
    groups: int = 2,
    head_size: int = 64,
    vocabulary: int = 4096,
    rows: int = 8,
    tokens: int = 128,
) -> Workload:
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": layers, "use_cache": False}
    attention = {"num_attention_heads": heads, "num_key_value_heads": groups, "head_dim": head_size}
    routing = {"moe_intermediate_size": hidden, "num_experts": experts, "num_experts_per_tok": chosen}
    config = Qwen3MoeConfig.from_dict(sizes | attention | routing)
    return language_model(Qwen3MoeForCausalLM(config), vocabulary, rows, tokens)


def gpt(layers: int, width: int, heads: int, vocabulary: int, rows: int, tokens: int) -> Workload:
    """As large ones are trained: without dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "vocab_size": vocabulary, "n_positions": tokens}
    plain = {
        "attn_pdrop": 0.0,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "activation_function": "gelu",
        "use_cache": False,
    }
    return language_model(GPT2LMHeadModel(GPT2Config.from_dict(sizes | plain)), vocabulary, rows, tokens)


class Adapted(nn.Module):
    """A frozen linear layer with a LoRA adapter."""

    def __init__(self, plain: nn.Linear, rank: int) -> None:
        super().__init__()
        down, up = nn.Linear(plain.in_features, rank, bias=False), nn.Linear(rank, plain.out_features, bias=False)
        self.plain, self.adapter = plain, nn.Sequential(nn.Dropout(0.1), down, up)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.plain(x), self.adapter(x))


def add_adapters(model: nn.Module, rank: int) -> None:
    model.requires_grad_(False)
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and path.endswith("_proj"):
            model.set_submodule(path, Adapted(module, rank))


class Recurrent(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.LSTM(width, width, 2)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        scores: Tensor = self.head(self.layers(self.embedding(ids))[0])
        return scores


def lstm(vocabulary: int = 10_000, width: int = 256, rows: int = 32, tokens: int = 64) -> Workload:
    return Workload(
        Recurrent(vocabulary, width),
        lambda: (torch.randint(vocabulary, (rows, tokens + 1)),),
        lambda model, ids: F.cross_entropy(model(ids.T[:-1]).flatten(0, 1), ids.T[1:].flatten()),
        partial(torch.optim.Adam, lr=1e-3),
    )


def gpt2(layers: int = 12, rows: int = 4, tokens: int = 128) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=layers, use_cache=False)
    return language_model(GPT2LMHeadModel(config), config.vocab_size, rows, tokens)


def bert(rows: int = 8, tokens: int = 128) -> Workload:
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(num_hidden_layers=4, hidden_size=512, num_attention_heads=8, intermediate_size=2048)
    return language_model(BertForMaskedLM(config), config.vocab_size, rows, tokens)


def vit(rows: int = 8) -> Workload:
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536)
    config.num_labels = 1000
    return Workload(
        ViTForImageClassification(config),
        partial(labelled_images, rows),
        lambda model, images, labels: model(pixel_values=images, labels=labels).loss,
        partial(torch.optim.AdamW, lr=3e-4),
    )


def labelled_images(rows: int) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, 3, 224, 224), torch.randint(1000, (rows,))


def classifier(name: str, rows: int = 4) -> Workload:
    from torchvision import models  # type: ignore[import-untyped]

    return Workload(
        models.get_model(name),
        partial(labelled_images, rows),
        lambda model, images, labels: F.cross_entropy(model(images), labels),
        partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
    )


def mlp(rows: int = 16) -> Workload:
    return Workload(
        nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)),
        lambda: (torch.randn(rows, 32), torch.randint(10, (rows,))),
        lambda model, inputs, labels: F.cross_entropy(model(inputs), labels),
        partial(torch.optim.SGD, lr=1e-2),
    )


CLASSIFIERS = "resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_tiny", "densenet121"
WORKLOADS: dict[str, Callable[..., Workload]] = {
    "llama": llama,
    "mixture": mixture,
    "long-row": partial(llama, layers=2, width=128, hidden=352, heads=2, groups=2, vocabulary=512, rows=1, tokens=8192),
    "vocabulary": partial(
        llama, layers=2, width=128, hidden=352, heads=2, groups=2, vocabulary=128256, rows=1, tokens=4096
    ),
    "gpt2": gpt2,
    "bert": bert,
    "vit": vit,
    **{name: partial(classifier, name) for name in CLASSIFIERS},
    "lstm": lstm,
    "mlp": mlp,
    "llama-170m": partial(
        llama, layers=8, width=1024, hidden=2816, heads=16, groups=16, vocabulary=32000, rows=4, tokens=1024
    ),
    "llama-400m": partial(llama, layers=23, width=1024, hidden=4096, heads=16, groups=16, rows=4, tokens=64),
    "llama-1b": partial(llama, layers=16, width=2048, hidden=8192, heads=32, groups=8, tokens=2048),
    "llama-8b": partial(llama, layers=32, width=4096, hidden=14336, heads=32, groups=8, vocabulary=128256, tokens=2048),
    "qwen3-30b": partial(mixture, 48, 2048, 768, 128, 8, 32, 4, 128, 151936, tokens=4096),
    "llama-70b": partial(
        llama, layers=80, width=8192, hidden=28672, heads=64, groups=8, vocabulary=128256, tokens=2048
    ),
}
