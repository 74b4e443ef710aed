"""Trains the named models on the device and on the CPU, and prints how far apart their weights and losses end."""

import sys

import meshwright as mw
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM


def experts(count=6, chosen=2, width=32):
    sizes = dict(hidden_size=width, moe_intermediate_size=48, num_attention_heads=2, num_key_value_heads=1, head_dim=8)
    config = Qwen3MoeConfig(vocab_size=61, num_hidden_layers=2, num_experts=count, num_experts_per_tok=chosen, **sizes)
    return Qwen3MoeForCausalLM(config)


def one_sided_router():
    model = experts(chosen=1)
    with torch.no_grad():
        model.model.embed_tokens.weight.add_(1)
        for layer in model.model.layers:
            layer.mlp.gate.weight[4] += 0.5
    return model


def llama(**sizes):
    small = dict(vocab_size=61, hidden_size=32, intermediate_size=48, num_attention_heads=2, num_key_value_heads=1)
    return LlamaForCausalLM(LlamaConfig(**small | {"num_hidden_layers": 4, "use_cache": False} | sizes))


def padded(rows, tokens):
    return {"attention_mask": (torch.arange(tokens) < torch.arange(1, rows + 1)[:, None] * tokens // rows).long()}


def packed(rows, tokens):
    return {"position_ids": torch.cat([torch.arange(n) for n in (3, tokens - 23, 20)]).expand(rows, -1)}


# By name: the model, its rows and tokens, and what else it is given.
CASES = {
    "experts": (experts, 8, 9, None),
    "experts_read_early": (experts, 8, 9, None),
    "experts_in_bf16": (lambda: experts().bfloat16(), 8, 9, None),
    "many_experts": (lambda: experts(32, width=128), 4, 32, None),
    "two_experts": (lambda: experts(2), 2, 9, None),
    "one_sided_router": (one_sided_router, 6, 16, None),
    "long_row": (llama, 1, 192, None),
    "longer_row": (lambda: llama(num_hidden_layers=1), 1, 2048, None),
    "prime_row": (llama, 2, 67, None),
    "short_row": (llama, 3, 2, None),
    "padded": (llama, 3, 64, padded),
    "packed": (llama, 1, 64, packed),
    "rows": (llama, 12, 8, None),
    "wide_mlps": (lambda: llama(intermediate_size=1024, num_hidden_layers=2), 1, 1024, None),
    "wide_mlps_and_vocabulary": (
        lambda: llama(intermediate_size=2048, vocab_size=5003, num_hidden_layers=2),
        1,
        512,
        None,
    ),
    "vocabulary": (lambda: llama(vocab_size=20011, num_hidden_layers=1), 1, 512, None),
}


def train(name, device):
    build, rows, tokens, extras = CASES[name]
    torch.manual_seed(0)
    model, losses = build().to(device), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {key: value.to(device) for key, value in (extras(rows, tokens) if extras else {}).items()}
    for _ in range(3):
        ids = torch.randint(model.config.vocab_size, (rows, tokens)).to(device)
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids, **options).loss
        if name.endswith("read_early"):
            loss.item()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach().cpu()[None])
    return torch.cat(losses + [weight.detach().cpu().flatten() for weight in model.parameters()])


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print("off by", (train(name, "mesh") - train(name, "cpu")).abs().max().item(), "for", name, flush=True)
        print(mw.last_plan(), flush=True)
