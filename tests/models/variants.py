"""Small networks of many families, and the ways in which they are exported."""

import shutil
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from bench.architectures import PUBLISHED, SMALL, SMALL_ENCODER, SMALL_TEXT
from bench.feeds import Sizes, Spec
from bench.networks import Network, decoder, image, randomised, text, waveform


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.outer, self.inner = self.block(3, 16), self.block(16, 32)
        self.bottom = self.block(32, 32)
        self.join_inner, self.join_outer = self.block(64, 32), self.block(32, 16)
        self.up, self.head = nn.ConvTranspose2d(32, 16, 2, 2), nn.Conv2d(16, 2, 1)

    @staticmethod
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.SiLU())

    def forward(self, *tensors):
        outer = self.outer(*tensors)
        inner = self.inner(functional.max_pool2d(outer, 2))
        bottom = self.bottom(functional.avg_pool2d(inner, 2))
        grown = functional.interpolate(bottom, scale_factor=2, mode="bilinear")
        joined = self.join_inner(torch.cat([grown, inner], 1))
        return (self.head(self.join_outer(torch.cat([self.up(joined), outer], 1))),)


def unet():
    inputs = {"image": Spec(np.float32, ("batch", 3, 24, 40))}
    return Network(randomised(UNet()), inputs, ["output"], Sizes(2))


class Family(NamedTuple):
    build: object
    sizes: tuple


TEXT, IMAGES = (Sizes(1, 5), Sizes(3, 37)), (Sizes(1, 64), Sizes(3, 45))
DECODING = (Sizes(2, 9), Sizes(3, 1, 21))
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2}

# Layers repeat, so two of them give all of a transformer's kernels.
FAMILIES = {
    "minilm": Family(partial(PUBLISHED["minilm"], num_hidden_layers=2, vocab_size=1000), TEXT),
    "resnet50": Family(PUBLISHED["resnet50"], IMAGES),
    "vit-base": Family(partial(PUBLISHED["vit"], num_hidden_layers=2), IMAGES),
    "distilbert-base": Family(partial(PUBLISHED["distilbert"], n_layers=2, vocab_size=1000), TEXT),
    "bert": Family(SMALL["minilm"], TEXT),
    "distilbert": Family(SMALL["distilbert"], TEXT),
    "vit": Family(SMALL["vit"], IMAGES),
    "resnet": Family(SMALL["resnet50"], IMAGES),
    "gpt2": Family(SMALL["gpt2"], DECODING),
    "llama": Family(SMALL["smollm2"], DECODING),
    "whisper": Family(SMALL["whisper-encoder"], IMAGES),
    "roberta": Family(partial(text, "roberta", **SMALL_TEXT), TEXT),
    "mpnet": Family(partial(text, "mpnet", **SMALL_TEXT), TEXT),
    "albert": Family(partial(text, "albert", **SMALL_TEXT, embedding_size=32), TEXT),
    "deberta": Family(
        partial(
            text,
            "deberta-v2",
            **SMALL_TEXT,
            relative_attention=True,
            position_buckets=16,
            pos_att_type=["p2c", "c2p"],
        ),
        TEXT,
    ),
    "modernbert": Family(
        partial(text, "modernbert", **SMALL_TEXT, pad_token_id=0, local_attention=16), TEXT
    ),
    "t5": Family(
        partial(
            text, "t5", "T5EncoderModel", d_model=64, d_kv=16, d_ff=160, num_layers=2, num_heads=4
        ),
        TEXT,
    ),
    "clip-text": Family(partial(text, "clip_text_model", "CLIPTextModel", **SMALL_TEXT), TEXT),
    "clip-vision": Family(
        partial(image, "clip_vision_model", "CLIPVisionModel", **SMALL_ENCODER, image_size=96),
        IMAGES,
    ),
    "dinov2": Family(partial(image, "dinov2", **SMALL_ENCODER, image_size=56), IMAGES),
    "swin": Family(
        partial(image, "swin", image_size=56, embed_dim=32, depths=[2, 1], num_heads=[2, 4]),
        IMAGES,
    ),
    "convnext": Family(partial(image, "convnext", **STAGES), IMAGES),
    "mobilenet": Family(
        partial(image, "mobilenet_v2", depth_multiplier=0.35, image_size=64), IMAGES
    ),
    "efficientnet": Family(
        partial(
            image,
            "efficientnet",
            image_size=64,
            width_coefficient=0.25,
            depth_coefficient=0.25,
            hidden_dim=320,
        ),
        IMAGES,
    ),
    "qwen3": Family(
        partial(decoder, "qwen3", **SMALL_TEXT, num_key_value_heads=1, head_dim=32), DECODING
    ),
    "wav2vec2": Family(
        partial(
            waveform,
            "wav2vec2",
            **SMALL_ENCODER,
            conv_dim=[32] * 7,
            num_conv_pos_embeddings=16,
            num_conv_pos_embedding_groups=4,
        ),
        (Sizes(1, 2000), Sizes(2, 5001)),
    ),
    "unet": Family(unet, IMAGES),
}


def export(name, path):
    """`name` is a family and then settings, such as "bert legacy 14 eager", or "hub-minilm".

    The settings are "legacy" (the TorchScript exporter), an opset, "eager" (attention spelled
    out), "half", "static" and "raw" (none of the exporter's own simplifications).
    Gives the sizes to run the export at.
    """
    if name == "hub-minilm":
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
        return TEXT
    family, *settings = name.split()
    build, sizes = FAMILIES[family]
    network = build(attn_implementation="eager") if "eager" in settings else build()
    network = network.half() if "half" in settings else network
    network.export(
        path,
        dynamo="legacy" not in settings,
        static="static" in settings,
        opset_version=next((int(setting) for setting in settings if setting.isdigit()), None),
        optimize="raw" not in settings,
        do_constant_folding="raw" not in settings,
    )
    return sizes
