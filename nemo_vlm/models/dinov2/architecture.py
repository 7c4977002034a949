"""Describes DINOv2, with or without registers, for composed models."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nemo_vlm.models.architecture import PartWriter, Settings
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.image_processor import read_square
from nemo_vlm.models.siglip.architecture import norm_placeholders, square_processor
from nemo_vlm.models.vit.architecture import VIT, VIT_DEFAULTS, layer_names, read_vit, write_vit

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig

_WITH_REGISTERS = "dinov2_with_registers"
_DEFAULTS = VIT_DEFAULTS | {"layer_norm_eps": 1e-6, "mlp_ratio": 4.0, "use_swiglu_ffn": False}
_PROCESSOR_DEFAULTS = {
    "size": 256,
    "crop_size": 224,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
    "resample": 3,
}


def _read(config: HFConfig, processor: HFConfig) -> Settings:
    """Converts DINOv2's Hugging Face configs to `model.vision` settings."""
    has_registers = config.get("model_type") == _WITH_REGISTERS
    vision = config.with_defaults(**_DEFAULTS).with_defaults(
        patch_size=16 if has_registers else 14, num_register_tokens=4
    )
    vision.require(drop_path_rate=0.0)
    inner = int(vision["hidden_size"] * vision["mlp_ratio"])
    settings = read_vit(vision) | read_square(processor, **_PROCESSOR_DEFAULTS)
    settings |= {"ffn_hidden_size": inner, "layer_scale": True}
    if vision["use_swiglu_ffn"]:
        settings |= {"activation": "swiglu", "ffn_hidden_size": (int(inner * 2 / 3) + 7) // 8 * 8}
    if has_registers:
        settings["num_register_tokens"] = vision["num_register_tokens"]
        settings["position_interpolation"] = "bicubic_antialias"
    return {"model": {"vision": settings}, "data": {}}


def _write(model: ModelConfig) -> dict[str, Any]:
    """Returns the config of transformers' `Dinov2Model` or `Dinov2WithRegistersModel`."""
    vision = model.vision
    config: dict[str, Any] = {"model_type": "dinov2"} | write_vit(vision)
    inner = config.pop("intermediate_size") * (1.5 if vision.gated else 1)
    config["mlp_ratio"] = round(inner / vision.hidden_size)
    if vision.gated:
        config |= {"use_swiglu_ffn": True, "hidden_act": "gelu"}
    if count := vision.num_register_tokens:
        config |= {"model_type": _WITH_REGISTERS, "num_register_tokens": count}
    return config


def _placeholders(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    mask_token = {"embeddings.mask_token": (1, model.vision.hidden_size)}
    return norm_placeholders("layernorm", model.vision) | mask_token


DINOV2 = replace(
    VIT,
    model_types=("dinov2", _WITH_REGISTERS),
    read=_read,
    # The gate comes first, as it is concatenated before the up projection.
    names=layer_names({"mlp.gate": "mlp.weights_in"})
    | VIT.names
    | {"vision.register_tokens": "{vision}embeddings.register_tokens"}
    | layer_names(
        {
            "attention_norm": "norm1",
            "attention.output_scale": "layer_scale1.lambda1",
            "mlp_norm": "norm2",
            "mlp.up": "mlp.fc1",
            "mlp.down": "mlp.fc2",
            "mlp.output_scale": "layer_scale2.lambda1",
        }
    ),
    gated_vision_names=layer_names({"mlp.up": "mlp.weights_in", "mlp.down": "mlp.weights_out"}),
    roots={"vision": ("dinov2.", f"{_WITH_REGISTERS}.", "")},
    placeholders=_placeholders,
    part_writer=PartWriter(config=_write, image_processor=square_processor),
)
