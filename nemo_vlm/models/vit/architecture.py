"""Describes the original Vision Transformer (ViT), for composed models. DINOv2 builds on it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nemo_vlm.config.parts import VisionConfig
from nemo_vlm.models.architecture import Architecture, PartWriter, Settings, within
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.image_processor import read_square
from nemo_vlm.models.siglip.architecture import (
    HALVES,
    SIGLIP_DEFAULTS,
    norm_placeholders,
    read_vision,
    skipped_tensors,
    square_processor,
    write_vision,
)

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig

VIT_DEFAULTS = SIGLIP_DEFAULTS | {
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "qkv_bias": True,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def layer_names(names: dict[str, str]) -> dict[str, str]:
    """Returns the name table of the layers, from the names within one layer."""
    return within("vision.layers.*", "{vision}encoder.layer.*", names)


def read_vit(vision: HFConfig) -> dict[str, Any]:
    """Converts a ViT config, with its defaults, to the settings of `model.vision`."""
    vision.require(head_dim=vision["hidden_size"] // max(vision["num_attention_heads"], 1))
    return read_vision(vision) | {
        "qkv_bias": vision["qkv_bias"],
        "hidden_dropout": vision["hidden_dropout_prob"],
        "attention_dropout": vision["attention_probs_dropout_prob"],
        "class_token": True,
        "position_interpolation": "bicubic",
    }


def write_vit(vision: VisionConfig) -> dict[str, Any]:
    """Returns the keys that `read_vit` reads."""
    config = write_vision(vision)
    config["attention_probs_dropout_prob"] = config.pop("attention_dropout")
    return config | {"qkv_bias": vision.has_qkv_bias, "hidden_dropout_prob": vision.hidden_dropout}


def _read(config: HFConfig, processor: HFConfig) -> Settings:
    """Converts ViT's Hugging Face configs to `model.vision` settings."""
    vision = config.with_defaults(**VIT_DEFAULTS)
    pixels = read_square(processor, size=vision["image_size"], resample=2, **HALVES)
    return {"model": {"vision": read_vit(vision) | pixels}, "data": {}}


def _write(model: ModelConfig) -> dict[str, Any]:
    """Returns the config of transformers' `ViTModel`, whose unused pooler is made tiny."""
    return {"model_type": "vit", "pooler_output_size": 1} | write_vit(model.vision)


def _placeholders(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    pooler = {"pooler.dense.weight": (1, model.vision.hidden_size), "pooler.dense.bias": (1,)}
    return norm_placeholders("layernorm", model.vision) | pooler


VIT = Architecture(
    model_types=("vit",),
    parts=("vision",),
    read=_read,
    names={
        "vision.patch_embedding": "{vision}embeddings.patch_embeddings.projection",
        "vision.position_embedding.weight": "{vision}embeddings.position_embeddings",
        "vision.class_token": "{vision}embeddings.cls_token",
        **layer_names(
            {
                "attention_norm": "layernorm_before",
                "attention.q": "attention.attention.query",
                "attention.k": "attention.attention.key",
                "attention.v": "attention.attention.value",
                "attention.o": "attention.output.dense",
                "mlp_norm": "layernorm_after",
                "mlp.up": "intermediate.dense",
                "mlp.down": "output.dense",
            }
        ),
        "vision.final_norm": "{vision}layernorm",
    },
    roots={"vision": ("vit.", "")},
    batched=(".position_embeddings", ".cls_token", ".register_tokens"),
    unused=("classifier.*", "*pooler.dense.*", "*embeddings.mask_token"),
    untrained=lambda model: skipped_tensors("encoder.layer", "layernorm", model),
    placeholders=_placeholders,
    part_writer=PartWriter(config=_write, image_processor=square_processor),
)
