"""Tiny models of well-known architectures. Each entry gives a model, and a function from it and a Maker to a loss."""

from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F

WORDS = 50
LAYERS = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=4)
TEXT = LAYERS | dict(vocab_size=WORDS, pad_token_id=0, bos_token_id=1, eos_token_id=2)
DECODER = TEXT | dict(num_key_value_heads=2)
IMAGES = LAYERS | dict(image_size=16, patch_size=4)
TWO_STACKS = dict(vocab_size=WORDS, d_model=16, pad_token_id=0, bos_token_id=1, eos_token_id=2) | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in dict(layers=1, attention_heads=2, ffn_dim=24).items()
}
T5 = dict(vocab_size=WORDS, d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=4, decoder_start_token_id=0)
WAVES = dict(conv_dim=(8, 8), conv_stride=(4, 2), conv_kernel=(6, 3), num_conv_pos_embeddings=4, mask_time_prob=0)
WAVES |= TEXT | dict(num_conv_pos_embedding_groups=2)


def tokens(t, length=8):
    return t.ints(WORDS - 4, 4, length) + 3


def text(t, length=8):
    ids = tokens(t, length)
    mask = torch.arange(length) < torch.tensor([[length], [length], [length - 2], [length - 3]])
    return dict(
        input_ids=ids, attention_mask=mask.long().to(t.device), labels=ids.masked_fill(~mask.to(t.device), -100)
    )


def unpadded(t):
    return dict(input_ids=tokens(t), labels=tokens(t))


def translation(t):
    return text(t) | dict(labels=tokens(t, 6))


def pictures(t, size=16):
    return dict(pixel_values=t.data(4, 3, size, size), labels=t.ints(2, 4))


def speech(t):
    return dict(input_values=t.data(4, 120), labels=text(t, 5)["labels"])


def captioned(t):
    """Each prompt begins with a place for each patch of its image."""
    ids = tokens(t, 22)
    ids[:, :16] = WORDS - 1
    return dict(input_ids=ids, labels=ids, pixel_values=t.data(4, 3, 16, 16))


def transformer(kind, batch, **settings):
    import transformers

    model_class = getattr(transformers, kind)
    config = model_class.config_class(**settings)
    for name, value in config.to_dict().items():
        if isinstance(value, float) and ("drop" in name or "jitter" in name):
            setattr(config, name, 0.0)
    return model_class(config), lambda model, t: model(**batch(t)).loss


def hf(kind, batch, **settings):
    return partial(transformer, kind, batch, **settings)


def wav2vec2():
    """Its loss would narrow doubles to single precision, whose rounding CTC multiplies."""
    model, loss_of = transformer("Wav2Vec2ForCTC", speech, **WAVES)

    def log_softmax(logits, dim, dtype):
        return logits.log_softmax(dim, torch.promote_types(logits.dtype, dtype))

    return model, mock.patch.object(F, "log_softmax", log_softmax)(loss_of)


def vision(build, *shape):
    def entry():
        from torchvision import models

        return build(models), lambda model, t: F.cross_entropy(model(t.data(4, 3, *shape)), t.ints(5, 4))

    return entry


def efficientnet(models):
    block = models.efficientnet
    blocks = [block.FusedMBConvConfig(2, 3, 1, 8, 8, 1), block.MBConvConfig(2, 5, 2, 8, 16, 2)]
    return models.EfficientNet(blocks, 0, num_classes=5, last_channel=16)


def mobilenet(models):
    block = models.mobilenetv3.InvertedResidualConfig
    blocks = [block(8, 3, 16, 8, True, "RE", 1, 1, 1), block(8, 5, 24, 16, True, "HS", 2, 1, 1)]
    return models.MobileNetV3(blocks, 16, num_classes=5)


def regnet(models):
    return models.RegNet(models.regnet.BlockParams([1, 2], [8, 16], [4, 4], [1, 1], [2, 2], 0.25), 5, stem_width=8)


def convnext(models):
    block = models.convnext.CNBlockConfig
    return models.ConvNeXt([block(8, 16, 1), block(16, None, 1)], layer_scale=0.5, num_classes=5)


def vit(models):
    model = models.VisionTransformer(16, 4, 2, 2, 16, 24, num_classes=5)
    torch.nn.init.normal_(model.heads.head.weight)  # It begins as zeros, which would stop the gradients.
    return model


def video_resnet(models):
    parts, nn = models.video.resnet, torch.nn
    block = parts.BasicBlock(8, 8, parts.Conv2Plus1D)
    return nn.Sequential(nn.Conv3d(3, 8, 3), block, nn.MaxPool3d(2), nn.AdaptiveAvgPool3d(1), nn.Flatten())


def deeplab():
    from torchvision.models.segmentation import deeplabv3

    backbone = torch.nn.Conv2d(3, 8, 3, 2)
    model = torch.nn.Sequential(backbone, deeplabv3.ASPP(8, (1, 2), 5), torch.nn.Upsample((16, 16), mode="bilinear"))
    return model, lambda model, t: F.cross_entropy(model(t.data(4, 3, 16, 16)), t.ints(5, 4, 16, 16))


def denoiser(kind, shape, conditions=lambda t: {}, **settings):
    def loss(model, t):
        guess = model(t.data(4, *shape), **conditions(t)).sample
        return F.mse_loss(guess, t.data(*guess.shape))

    def entry():
        import diffusers

        return getattr(diffusers, kind)(**settings), loss

    return entry


def timed(t):
    return dict(timestep=t.ints(10, 4))


def prompted(t):
    return timed(t) | dict(encoder_hidden_states=t.data(4, 5, 8))


def flux_conditions(t):
    places = dict(img_ids=t.ints(4, 6, 3).double(), txt_ids=t.ints(4, 5, 3).double())
    return prompted(t) | places | dict(pooled_projections=t.data(4, 8), timestep=t.data(4, low=0, high=0.01))


BLOCKS = dict(block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4)
CODEC = BLOCKS | dict(down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2)

# fmt: off
ARCHITECTURES = {
    "gpt2": hf("GPT2LMHeadModel", text, **TEXT),
    "llama": hf("LlamaForCausalLM", text, **DECODER),
    "gemma2": hf("Gemma2ForCausalLM", text, **DECODER, head_dim=4, sliding_window=4),
    "gpt_neox": hf("GPTNeoXForCausalLM", text, **TEXT | dict(num_attention_heads=2)),
    "bloom": hf("BloomForCausalLM", text, vocab_size=WORDS, hidden_size=16, n_layer=2, n_head=4),
    "mamba": hf("MambaForCausalLM", text, vocab_size=WORDS, hidden_size=16, num_hidden_layers=1, state_size=4),
    "mixtral": hf("MixtralForCausalLM", text, **DECODER, num_local_experts=4, output_router_logits=True),
    "gpt_oss": hf("GptOssForCausalLM", text, **DECODER, head_dim=4, num_local_experts=4, num_experts_per_tok=2),
    "deepseek_v2": hf(
        "DeepseekV2ForCausalLM", text, **TEXT, n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=8,
        kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=4),
    "switch": hf(
        "SwitchTransformersForConditionalGeneration", translation, **T5, num_decoder_layers=2, num_experts=2,
        num_sparse_encoder_layers=1, num_sparse_decoder_layers=1),
    "bert": hf("BertForMaskedLM", text, **TEXT),
    "deberta_v2": hf(
        "DebertaV2ForMaskedLM", text, **TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=4),
    "longformer": hf("LongformerForMaskedLM", unpadded, **TEXT | dict(num_hidden_layers=1), attention_window=4),
    "fnet": hf("FNetForMaskedLM", unpadded, **TEXT),
    "t5": hf("T5ForConditionalGeneration", translation, **T5),
    "bart": hf("BartForConditionalGeneration", translation, **TWO_STACKS),
    "whisper": hf(
        "WhisperForConditionalGeneration", lambda t: dict(input_features=t.data(4, 8, 20), labels=tokens(t)),
        **TWO_STACKS, num_mel_bins=8, max_source_positions=10, decoder_start_token_id=1),
    "wav2vec2": wav2vec2,
    "swin": hf(
        "SwinForImageClassification", pictures, image_size=16, patch_size=2, embed_dim=8, depths=[2, 1],
        num_heads=[2, 2], window_size=2),
    "segformer": hf(
        "SegformerForSemanticSegmentation", lambda t: pictures(t) | dict(labels=t.ints(2, 4, 16, 16)),
        num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[8, 16], patch_sizes=[7, 3], strides=[4, 2],
        num_attention_heads=[1, 2], mlp_ratios=[2, 2], decoder_hidden_size=8),
    "clip": hf(
        "CLIPModel", lambda t: dict(input_ids=tokens(t), pixel_values=t.data(4, 3, 16, 16), return_loss=True),
        text_config=TEXT, vision_config=IMAGES, projection_dim=8),
    "llava": hf(
        "LlavaForConditionalGeneration", captioned, text_config=DECODER | dict(model_type="llama"),
        vision_config=IMAGES | dict(model_type="clip_vision_model"), image_token_index=WORDS - 1),
    "resnext": vision(
        lambda models: models.ResNet(models.resnet.Bottleneck, [1] * 4, 5, groups=2, width_per_group=2), 64, 64),
    "densenet": vision(lambda models: models.DenseNet(4, (2, 2), 8, 2, num_classes=5), 32, 32),
    "shufflenet": vision(lambda models: models.ShuffleNetV2([2, 1, 1], [8, 8, 16, 16, 16], 5), 64, 64),
    "efficientnet": vision(efficientnet, 16, 16),
    "mobilenet_v3": vision(mobilenet, 16, 16),
    "regnet": vision(regnet, 32, 32),
    "convnext": vision(convnext, 16, 16),
    "vit": vision(vit, 16, 16),
    "swin_v2": vision(
        lambda models: models.SwinTransformer(
            [2, 2], 8, [2, 1], [2, 2], [2, 2], num_classes=5, block=models.swin_transformer.SwinTransformerBlockV2,
            downsample_layer=models.swin_transformer.PatchMergingV2), 14, 14),
    "r2plus1d": vision(video_resnet, 6, 8, 8),
    "deeplab_v3": deeplab,
    "unet": denoiser(
        "UNet2DModel", (3, 8, 8), timed, **BLOCKS, down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D")),
    "conditional_unet": denoiser(
        "UNet2DConditionModel", (4, 8, 8), prompted, **BLOCKS, cross_attention_dim=8, attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "CrossAttnUpBlock2D")),
    "vae": denoiser("AutoencoderKL", (3, 8, 8), **CODEC),
    "vq_vae": denoiser("VQModel", (3, 8, 8), **CODEC, num_vq_embeddings=32),
    "flux": denoiser(
        "FluxTransformer2DModel", (6, 4), flux_conditions, in_channels=4, num_layers=1, num_single_layers=1,
        attention_head_dim=8, num_attention_heads=2, joint_attention_dim=8, pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4)),
}
# fmt: on

# PyTorch has no grouped matmul in double precision.
SINGLE_PRECISION = {"mixtral", "gpt_oss", "deepseek_v2"}
# PyTorch has no Fourier transform in bfloat16.
WITHOUT_BFLOAT16 = {"fnet"}
# They pick rows by a mask, and the positions of its true elements are found whole.
SELECTING = {"switch", "wav2vec2", "llava"}
