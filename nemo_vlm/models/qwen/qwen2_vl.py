"""Describes Qwen2-VL's config.json and weight names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nemo_vlm.models.architecture import Architecture, Settings, within
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.image_processor import ACTIVATIONS, CLIP_MEAN, CLIP_STD
from nemo_vlm.models.llama.architecture import (
    DECODER_NAMES,
    QWEN_DEFAULTS,
    hf_value,
    read_qwen2,
    read_weight_tying,
    write_decoder,
    write_windows,
)
from nemo_vlm.models.qwen.common import (
    ROOTS,
    VISION_DEFAULTS,
    VISION_NAMES,
    qwen_writer,
    read_budgets,
    read_merger,
    read_mrope,
    read_vision,
    write_qwen_config,
)
from nemo_vlm.models.qwen.media import Qwen2Rules

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig

MERGER_NAMES = within(
    "connector", "{vision}merger", {"norm": "ln_q", "mlp.up": "mlp.0", "mlp.down": "mlp.2"}
)
_TEXT_DEFAULTS = QWEN_DEFAULTS | {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_window_layers": 80,
}


def read_qwen2_vl_decoder(config: HFConfig) -> dict[str, Any]:
    """Reads the decoder's settings: flat in the hub's files, in `text_config` in transformers 5."""
    nested = config.get("text_config") is not None
    text = (config.section("text_config") if nested else config).with_defaults(**_TEXT_DEFAULTS)
    decoder = read_qwen2(text) | read_mrope(text, [16, 24, 24], interleaved=False)
    text.require(head_dim=text["hidden_size"] // text["num_attention_heads"])
    return decoder | read_weight_tying(config if config.get("tie_word_embeddings") else text)


def write_qwen2_vl_decoder(model: ModelConfig, token_ids: dict[str, int]) -> dict[str, Any]:
    """Returns the config.json keys that `read_qwen2_vl_decoder` reads."""
    return write_decoder(model.decoder, token_ids) | write_windows(model.decoder)


def _read(config: HFConfig, processor: HFConfig) -> Settings:
    """Converts Qwen2-VL's Hugging Face configs to `model` and `data` settings."""
    vision = config.section("vision_config").with_defaults(
        **VISION_DEFAULTS, embed_dim=1280, mlp_ratio=4.0, hidden_act="quick_gelu"
    )
    model = {
        "family": "qwen2_vl",
        "vision": read_vision(vision, processor, CLIP_MEAN, CLIP_STD)
        | {
            "hidden_size": vision["embed_dim"],
            "ffn_hidden_size": int(vision["embed_dim"] * vision["mlp_ratio"]),
            "activation": vision.choose("hidden_act", ACTIVATIONS),
        },
        "connector": read_merger(vision, "LayerNorm"),
        "decoder": read_qwen2_vl_decoder(config),
    }
    return {"model": model, "data": read_budgets(vision, processor)}


def _write(model: ModelConfig, token_ids: dict[str, int]) -> dict[str, Any]:
    """Returns the contents of an export's config.json."""
    vision = model.vision
    vision_config = {
        "embed_dim": vision.hidden_size,
        "hidden_size": model.decoder.hidden_size,
        "mlp_ratio": vision.ffn_size // vision.hidden_size,
        "hidden_act": hf_value(vision.activation, ACTIVATIONS),
    }
    return write_qwen_config(
        model, token_ids, write_qwen2_vl_decoder(model, token_ids), vision_config
    )


QWEN2_VL = Architecture(
    model_types=("qwen2_vl",),
    family="qwen2_vl",
    media_rules=Qwen2Rules,
    read=_read,
    names={
        **VISION_NAMES,
        **within("vision.layers.*.mlp", "{vision}blocks.*.mlp", {"up": "fc1", "down": "fc2"}),
        **MERGER_NAMES,
        **DECODER_NAMES,
    },
    roots=ROOTS,
    patch_dimensions=3,
    writer=qwen_writer(_write, Qwen2Rules),
)
