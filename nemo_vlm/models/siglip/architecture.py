"""Describes the vision encoders of SigLIP and SigLIP 2, whose config other encoders share.

SigLIP 2's checkpoints of a fixed image size have SigLIP's architecture. Only NaFlex has its own.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nemo_vlm.config.parts import VisionConfig
from nemo_vlm.models.architecture import Architecture, PartWriter, Settings, within
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.image_processor import (
    ACTIVATIONS,
    read_pixels,
    read_square,
    write_pixels,
    write_square,
)
from nemo_vlm.models.llama.architecture import hf_value

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig
    from nemo_vlm.config.run import DataConfig

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_MAX_LAYERS = 100
VISION_NAMES = {
    "vision.patch_embedding": "{vision}embeddings.patch_embedding",
    "vision.position_embedding": "{vision}embeddings.position_embedding",
    **within(
        "vision.layers.*",
        "{vision}encoder.layers.*",
        {
            "attention_norm": "layer_norm1",
            "attention.q": "self_attn.q_proj",
            "attention.k": "self_attn.k_proj",
            "attention.v": "self_attn.v_proj",
            "attention.o": "self_attn.out_proj",
            "mlp_norm": "layer_norm2",
            "mlp.up": "mlp.fc1",
            "mlp.down": "mlp.fc2",
        },
    ),
    "vision.final_norm": "{vision}post_layernorm",
}
SIGLIP_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "attention_dropout": 0.0,
}


def read_vision(vision: HFConfig) -> dict[str, Any]:
    """Converts a SigLIP vision config to the settings of `model.vision`."""
    vision.require(num_channels=3)
    if vision["patch_size"] < 1:
        vision.raise_unsupported("patch_size", "it must be at least 1")
    return {
        "num_layers": vision["num_hidden_layers"],
        "hidden_size": vision["hidden_size"],
        "ffn_hidden_size": vision["intermediate_size"],
        "num_attention_heads": vision["num_attention_heads"],
        "activation": vision.choose("hidden_act", ACTIVATIONS),
        "bias": True,
        "normalization": "LayerNorm",
        "layernorm_epsilon": vision["layer_norm_eps"],
        "attention_dropout": vision["attention_dropout"],
        "patch_size": vision["patch_size"],
        "temporal_patch_size": 1,
        "patch_bias": True,
        "image_size": vision["image_size"],
        "spatial_merge_size": 1,
        "position_table_size": vision["image_size"] // vision["patch_size"],
        "rotary_base": None,
        "window_size": None,
        "full_attention_layers": [],
        "deepstack_layers": [],
        "final_norm": True,
    }


def write_vision(vision: VisionConfig) -> dict[str, Any]:
    """Returns the keys that `read_vision` reads."""
    table_side = vision.position_table_size * vision.patch_size
    return {
        "num_hidden_layers": vision.num_layers,
        "hidden_size": vision.hidden_size,
        "intermediate_size": vision.ffn_size,
        "num_attention_heads": vision.num_attention_heads,
        "hidden_act": hf_value(vision.activation, ACTIVATIONS),
        "layer_norm_eps": vision.layernorm_epsilon,
        "attention_dropout": vision.attention_dropout,
        "patch_size": vision.patch_size,
        "image_size": table_side if vision.interpolates_positions else vision.image_size,
    }


def vision_section(config: HFConfig) -> HFConfig:
    """Returns the vision config of a checkpoint, which may also hold a text encoder."""
    is_whole = not config.get("model_type", "").endswith("_vision_model")
    return config.section("vision_config") if is_whole else config


def square_processor(model: ModelConfig, data: DataConfig) -> dict[str, Any]:
    """Returns the image processor's config for an encoder of square images."""
    return write_square(model.vision)


def norm_placeholders(name: str, vision: VisionConfig) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of transformers' final norm `name`, if the encoder does not apply it."""
    kinds = () if vision.final_norm else ("weight", "bias")
    return {f"{name}.{kind}": (vision.hidden_size,) for kind in kinds}


def skipped_tensors(layers: str, final_norm: str, model: ModelConfig) -> list[str]:
    """Returns patterns of the tensors after those whose output the connector reads.

    Args:
        layers: transformers' name for the list of layers.
        final_norm: Its name for the final norm.
        model: The config, which may ask for fewer layers than the checkpoint has, or no norm.
    """
    later = (f"*{layers}.{index}.*" for index in range(model.vision.depth, _MAX_LAYERS))
    return [*later, *(f"*{name}" for name in norm_placeholders(final_norm, model.vision))]


def _read(config: HFConfig, processor: HFConfig) -> Settings:
    """Converts SigLIP's Hugging Face configs to `model.vision` settings."""
    vision = vision_section(config).with_defaults(**SIGLIP_DEFAULTS)
    pixels = read_square(processor, size=vision["image_size"], resample=3, **HALVES)
    settings = read_vision(vision) | pixels | {"position_interpolation": "bicubic"}
    return {"model": {"vision": settings}, "data": {}}


def _write(model: ModelConfig) -> dict[str, Any]:
    """Returns the config of transformers' `SiglipVisionModel`, without its pooling head."""
    kind = {"model_type": "siglip_vision_model", "vision_use_head": False}
    return kind | write_vision(model.vision)


SIGLIP = Architecture(
    model_types=("siglip", "siglip_vision_model"),
    parts=("vision",),
    read=_read,
    names=VISION_NAMES,
    roots={"vision": ("vision_model.", "")},
    unused=("text_model.*", "logit_scale", "logit_bias", "vision_model.head.*", "head.*"),
    untrained=lambda model: skipped_tensors("encoder.layers", "post_layernorm", model),
    placeholders=lambda model: norm_placeholders("post_layernorm", model.vision),
    part_writer=PartWriter(config=_write, image_processor=square_processor),
)


def _read_naflex(config: HFConfig, processor: HFConfig) -> Settings:
    """Converts SigLIP 2 NaFlex's Hugging Face configs to `model.vision` and `data` settings."""
    vision = vision_section(config).with_defaults(**SIGLIP_DEFAULTS, num_patches=256)
    if (side := math.isqrt(vision["num_patches"])) ** 2 != vision["num_patches"]:
        vision.raise_unsupported("num_patches", "it must be a square number")
    processor = processor.with_defaults(patch_size=vision["patch_size"], max_num_patches=256)
    settings = read_vision(vision) | read_pixels(processor, [0.5] * 3, [0.5] * 3, resample=2)
    settings |= {
        "image_size": 0,
        "naflex": True,
        "channels_last": True,
        "position_table_size": side,
        "position_interpolation": "bilinear_antialias",
    }
    max_pixels = processor["max_num_patches"] * processor["patch_size"] ** 2
    return {"model": {"vision": settings}, "data": {"max_pixels": max_pixels}}


def _write_naflex(model: ModelConfig) -> dict[str, Any]:
    """Returns the config of transformers' `Siglip2VisionModel`, without its pooling head."""
    config = _write(model) | {"model_type": "siglip2_vision_model"}
    del config["image_size"]
    return config | {"num_patches": model.vision.position_table_size**2}


def _naflex_processor(model: ModelConfig, data: DataConfig) -> dict[str, Any]:
    """Returns NaFlex's processor config. Its "patch" is a square of patches that may be merged."""
    vision = model.vision
    side = vision.patch_size * vision.spatial_merge_size
    return write_pixels(vision) | {
        "image_processor_type": "Siglip2ImageProcessor",
        "do_convert_rgb": True,
        "patch_size": side,
        "max_num_patches": (data.max_pixels or vision.table_pixels) // side**2,
    }


SIGLIP2_NAFLEX = replace(
    SIGLIP,
    model_types=("siglip2", "siglip2_vision_model"),
    read=_read_naflex,
    part_writer=PartWriter(config=_write_naflex, image_processor=_naflex_processor),
)
