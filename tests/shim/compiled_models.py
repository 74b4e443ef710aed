"""Prints how far a compiled model on the device ends from the same model run eagerly on the CPU.

Usage: compiled_models.py (unet | faster_rcnn) (dynamic | static)
"""

import copy
import sys

import torch
from torch.utils._pytree import tree_leaves


def unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=12,
        attention_head_dim=4,
        norm_num_groups=8,
    )
    batches = [
        (torch.randn(2, 4, height, width).double(), torch.tensor([3, 500]), torch.randn(2, 7, 12).double())
        for height, width in [(8, 12), (16, 10), (9, 7), (8, 12)]
    ]

    def step(model, call, *batch):
        model.zero_grad()
        sample = call(*batch).sample
        sample.square().mean().backward()
        return sample, torch.cat([p.grad.cpu().flatten() for p in model.parameters()])

    return model, batches, step


def faster_rcnn():
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = FasterRCNN(backbone, num_classes=4, min_size=64, max_size=128, rpn_post_nms_top_n_test=20).eval()
    batches = [(torch.rand(3, height, width).double(),) for height, width in [(60, 90), (100, 70), (50, 100)]]

    @torch.no_grad()
    def step(_, call, image):
        (found,) = call([image])
        assert len(found["boxes"]) > 0
        return found

    return model, batches, step


def main():
    torch.manual_seed(0)
    model, batches, step = globals()[sys.argv[1]]()
    on_mesh = copy.deepcopy(model.double()).to("mesh")
    compiled = torch.compile(on_mesh, backend="meshwright", dynamic=sys.argv[2] == "dynamic")
    for batch in batches:
        expected = tree_leaves(step(model, model, *batch))
        got = tree_leaves(step(on_mesh, compiled, *(tensor.to("mesh") for tensor in batch)))
        print(max(((a.cpu() - b).abs().max() / b.abs().max()).item() for a, b in zip(got, expected, strict=True)))


if __name__ == "__main__":
    main()
