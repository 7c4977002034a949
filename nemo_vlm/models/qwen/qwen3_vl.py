"""Describes Qwen3-VL: an encoder with learned positions and DeepStack, and a Qwen3 decoder."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nemo_vlm.models.architecture import Architecture, Settings, within
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.image_processor import ACTIVATIONS, CLIP_MEAN, CLIP_STD
from nemo_vlm.models.llama.architecture import (
    DECODER_NAMES,
    QWEN_DEFAULTS,
    hf_value,
    read_qwen3,
    read_weight_tying,
    write_decoder,
)
from nemo_vlm.models.qwen.common import (
    VISION_DEFAULTS,
    VISION_NAMES,
    qwen_writer,
    read_budgets,
    read_merger,
    read_mrope,
    read_vision,
    write_qwen_config,
)
from nemo_vlm.models.qwen.media import Qwen3Rules

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig

_VISION_DEFAULTS = VISION_DEFAULTS | {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "hidden_act": "gelu_pytorch_tanh",
    "patch_size": 16,
    "num_position_embeddings": 2304,
}
TEXT_DEFAULTS = QWEN_DEFAULTS | {"max_position_embeddings": 128000, "rope_theta": 5e5}
_MLP_NAMES = {"mlp.up": "linear_fc1", "mlp.down": "linear_fc2"}


def _read(config: HFConfig, processor: HFConfig) -> Settings:
    """Converts Qwen3-VL's Hugging Face configs to `model` and `data` settings."""
    decoder = config.section("text_config").with_defaults(**TEXT_DEFAULTS)
    decoder.require(use_sliding_window=False)
    settings = read_qwen3(decoder) | read_mrope(decoder, [24, 20, 20], interleaved=True)
    return read_qwen3_vl_model("qwen3_vl", config, processor, settings)


def read_qwen3_vl_model(
    family: str,
    config: HFConfig,
    processor: HFConfig,
    decoder: dict[str, Any],
    default_taps: tuple[int, ...] = (8, 16, 24),
) -> Settings:
    """Reads Qwen3-VL's vision encoder and merger, and combines them with a decoder's settings.

    Args:
        family: The value for `model.family`.
        config: The checkpoint's config.json.
        processor: The image processor's config.
        decoder: The settings of `model.decoder`, already read.
        default_taps: The DeepStack layers, if the file lists none.
    """
    vision = config.section("vision_config")
    vision = vision.with_defaults(**_VISION_DEFAULTS, deepstack_visual_indexes=list(default_taps))
    side, taps = math.isqrt(vision["num_position_embeddings"]), vision["deepstack_visual_indexes"]
    if side**2 != vision["num_position_embeddings"]:
        vision.raise_unsupported("num_position_embeddings", "it must be a square number")
    if taps != sorted(set(taps)):
        vision.raise_unsupported(
            "deepstack_visual_indexes", "the layers must be in increasing order"
        )
    # Qwen3-VL's own files say 0.5; a file that omits them gets the processor class's default.
    mean, std = (CLIP_MEAN, CLIP_STD) if processor.values else ([0.5] * 3, [0.5] * 3)
    model = {
        "family": family,
        "vision": read_vision(vision, processor, mean, std)
        | {
            "hidden_size": vision["hidden_size"],
            "ffn_hidden_size": vision["intermediate_size"],
            "activation": vision.choose("hidden_act", ACTIVATIONS),
            "patch_bias": True,
            "position_table_size": side,
            "deepstack_layers": taps,
        },
        "connector": read_merger(vision, "LayerNorm"),
        "decoder": decoder | read_weight_tying(config),
    }
    return {"model": model, "data": read_budgets(vision, processor)}


def write_qwen3_vl_config(model: ModelConfig, token_ids: dict[str, int]) -> dict[str, Any]:
    """Builds Qwen3-VL's config.json. `token_ids` is the tokenizer's vocabulary."""
    vision, decoder = model.vision, model.decoder
    config = {
        "tie_word_embeddings": decoder.share_embeddings_and_output_weights,
        "text_config": write_decoder(decoder, token_ids) | {"head_dim": decoder.head_size},
    }
    vision_config = {
        "hidden_size": vision.hidden_size,
        "intermediate_size": vision.ffn_size,
        "out_hidden_size": decoder.hidden_size,
        "hidden_act": hf_value(vision.activation, ACTIVATIONS),
        "num_position_embeddings": vision.position_table_size**2,
        "deepstack_visual_indexes": list(vision.deepstack_layers),
    }
    return write_qwen_config(model, token_ids, config, vision_config)


QWEN3_VL = Architecture(
    model_types=("qwen3_vl",),
    family="qwen3_vl",
    media_rules=Qwen3Rules,
    read=_read,
    names={
        **VISION_NAMES,
        "vision.position_embedding": "{vision}pos_embed",
        **within("vision.layers.*", "{vision}blocks.*.mlp", _MLP_NAMES),
        **within("connector", "{vision}merger", {"norm": "norm"} | _MLP_NAMES),
        **within(
            "connector.deepstack.*",
            "{vision}deepstack_merger_list.*",
            {"norm": "norm"} | _MLP_NAMES,
        ),
        **DECODER_NAMES,
    },
    roots={"vision": ("model.visual.",), "text": ("model.language_model.",)},
    patch_dimensions=3,
    writer=qwen_writer(write_qwen3_vl_config, Qwen3Rules),
)
