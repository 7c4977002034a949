"""Describes Qwen2.5-VL: an encoder with windows, RMSNorm and SwiGLU, and Qwen2-VL's decoder."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nemo_vlm.models.architecture import Architecture, Settings, within
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.image_processor import CLIP_MEAN, CLIP_STD
from nemo_vlm.models.llama.architecture import DECODER_NAMES, GATED_ACTIVATIONS, hf_value
from nemo_vlm.models.qwen.common import (
    ROOTS,
    VISION_DEFAULTS,
    VISION_NAMES,
    qwen_writer,
    read_budgets,
    read_merger,
    read_vision,
    write_qwen_config,
)
from nemo_vlm.models.qwen.media import Qwen25Rules
from nemo_vlm.models.qwen.qwen2_vl import (
    MERGER_NAMES,
    read_qwen2_vl_decoder,
    write_qwen2_vl_decoder,
)

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig

_VISION_DEFAULTS = VISION_DEFAULTS | {
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "hidden_act": "silu",
    "tokens_per_second": 4.0,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}


def _read(config: HFConfig, processor: HFConfig) -> Settings:
    """Converts Qwen2.5-VL's Hugging Face configs to `model` and `data` settings."""
    vision = config.section("vision_config").with_defaults(**_VISION_DEFAULTS)
    full_attention = [index for index in vision["fullatt_block_indexes"] if index < vision["depth"]]
    model = {
        "family": "qwen2_5_vl",
        "vision": read_vision(vision, processor, CLIP_MEAN, CLIP_STD)
        | {
            "hidden_size": vision["hidden_size"],
            "ffn_hidden_size": vision["intermediate_size"],
            "activation": vision.choose("hidden_act", GATED_ACTIVATIONS),
            "normalization": "RMSNorm",
            "window_size": vision["window_size"],
            "full_attention_layers": full_attention,
        },
        "connector": read_merger(vision, "RMSNorm"),
        "decoder": read_qwen2_vl_decoder(config),
        "tokens_per_second": vision["tokens_per_second"],
    }
    return {"model": model, "data": read_budgets(vision, processor)}


def _write(model: ModelConfig, token_ids: dict[str, int]) -> dict[str, Any]:
    """Returns the contents of an export's config.json."""
    vision = model.vision
    vision_config = {
        "hidden_size": vision.hidden_size,
        "intermediate_size": vision.ffn_size,
        "out_hidden_size": model.decoder.hidden_size,
        "hidden_act": hf_value(vision.activation, GATED_ACTIVATIONS),
        "tokens_per_second": int(model.tokens_per_second or 0),
        "window_size": vision.window_size,
        "fullatt_block_indexes": list(vision.full_attention_layers),
    }
    return write_qwen_config(
        model, token_ids, write_qwen2_vl_decoder(model, token_ids), vision_config
    )


QWEN2_5_VL = Architecture(
    model_types=("qwen2_5_vl",),
    family="qwen2_5_vl",
    media_rules=Qwen25Rules,
    read=_read,
    names={
        **VISION_NAMES,
        **within(
            "vision.layers.*.mlp",
            "{vision}blocks.*.mlp",
            {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"},
        ),
        **MERGER_NAMES,
        **DECODER_NAMES,
    },
    roots=ROOTS,
    patch_dimensions=3,
    writer=qwen_writer(_write, Qwen25Rules),
)
