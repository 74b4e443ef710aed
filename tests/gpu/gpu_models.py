"""gpu_models.py NAME...: trains models that are large enough for a GPU's own kernels, and compares them with the CPU.

A name that ends in `-bf16` trains under autocast and with dropout. Its losses are compared, and only roughly.
"""

import copy
import json
import sys

import torch
from architectures import TEXT, denoiser, hf, prompted, text, vision
from comparing import Maker
from train_architectures import distance, train

WIDE = TEXT | dict(hidden_size=128, intermediate_size=344)
UNET = dict(block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=8, attention_head_dim=4)
UNET |= dict(
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "CrossAttnUpBlock2D")
)


def padded(t):
    return text(t, 24)


def whole_rows(t):
    return dict.fromkeys(("input_ids", "labels"), padded(t)["input_ids"])


MODELS = {
    "gpt2": hf("GPT2LMHeadModel", whole_rows, **WIDE),
    "llama": hf("LlamaForCausalLM", whole_rows, **WIDE, num_key_value_heads=2),
    "bert": hf("BertForMaskedLM", padded, **WIDE),
    "resnet18": vision(lambda models: models.resnet18(num_classes=5), 96, 96),
    "unet": denoiser("UNet2DConditionModel", (4, 16, 16), prompted, **UNET),
}


def compare(name):
    torch.manual_seed(0)
    model, loss_of = MODELS[name.removesuffix("-bf16")]()
    narrow = name.endswith("-bf16")

    def under_autocast(model, make):
        with torch.autocast("mesh", torch.bfloat16, enabled=narrow):
            return loss_of(model, make)

    ours = copy.deepcopy(model.train())
    for module in ours.modules():
        if narrow and isinstance(module, torch.nn.Dropout):
            module.p = 0.01
    got = train(ours, under_autocast, Maker("mesh", dtype=torch.float32))
    expected = train(model, loss_of, Maker("cpu", dtype=torch.float32))
    return max(distance(got[part], expected[part]) for part in (["losses"] if narrow else ["losses", "weights"]))


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    print(json.dumps({name: compare(name) for name in sys.argv[1:]}))
