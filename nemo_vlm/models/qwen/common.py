"""Reads and writes the config keys that all Qwen families have in common."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from nemo_vlm.models.architecture import Files, HFConfigWriter, within
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.image_processor import read_pixels, write_pixels
from nemo_vlm.models.llama.architecture import rope_section
from nemo_vlm.models.qwen.media import Qwen2Rules, pixel_range

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig
    from nemo_vlm.config.run import DataConfig

ROOTS: dict[str, tuple[str, ...]] = {
    "vision": ("visual.", "model.visual."),
    "text": ("model.", "model.language_model."),
}
VISION_NAMES = {
    "vision.patch_embedding": "{vision}patch_embed.proj",
    **within(
        "vision.layers.*",
        "{vision}blocks.*",
        {
            "attention_norm": "norm1",
            "attention.q": "attn.qkv",
            "attention.k": "attn.qkv",
            "attention.v": "attn.qkv",
            "attention.o": "attn.proj",
            "mlp_norm": "norm2",
        },
    ),
}
VISION_DEFAULTS = {
    "depth": 32,
    "num_heads": 16,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}

# Default token caps. With the checkpoints' limits, a scanned page would take 11,000 tokens.
_IMAGE_TOKENS = 1280
_FRAME_TOKENS = 768
_CLASS_NAMES = {
    "qwen2_vl": "Qwen2VL",
    "qwen2_5_vl": "Qwen2_5_VL",
    "qwen3_vl": "Qwen3VL",
    "qwen3_vl_moe": "Qwen3VLMoe",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5Moe",
}
_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_EPSILON = 1e-6  # fixed in transformers' code, as is the vision encoder's lack of dropout


def read_vision(
    vision: HFConfig, processor: HFConfig, mean: list[float], std: list[float]
) -> dict[str, Any]:
    """Returns the shared settings of `model.vision`. `mean` and `std` are the defaults."""
    vision.require(in_channels=3, in_chans=3)
    rope = rope_section(vision)
    if rope.get("rope_type", rope.get("type", "axial")) not in ("axial", "default"):
        rope.raise_unsupported("rope_type", "only axial is supported")
    processor.require(
        patch_size=vision["patch_size"],
        merge_size=vision["spatial_merge_size"],
        temporal_patch_size=vision["temporal_patch_size"],
    )
    return read_pixels(processor, mean, std) | {
        "num_layers": vision["depth"],
        "num_attention_heads": vision["num_heads"],
        "bias": True,
        "normalization": "LayerNorm",
        "layernorm_epsilon": _EPSILON,
        "patch_size": vision["patch_size"],
        "temporal_patch_size": vision["temporal_patch_size"],
        "patch_bias": False,
        "image_size": 0,
        "spatial_merge_size": vision["spatial_merge_size"],
        "position_table_size": 0,
        "rotary_base": float(rope.get("rope_theta", vision.get("rope_theta", 10000))),
        "window_size": None,
        "full_attention_layers": [],
        "deepstack_layers": [],
        "final_norm": False,
    }


def read_merger(vision: HFConfig, normalization: str) -> dict[str, Any]:
    """Returns the settings of `model.connector` for Qwen's patch merger."""
    return {
        "type": "merger",
        "merge_size": vision["spatial_merge_size"],
        "normalization": normalization,
        "layernorm_epsilon": _EPSILON,
    }


def read_mrope(decoder: HFConfig, section: list[int], interleaved: bool) -> dict[str, Any]:
    """Returns the decoder's M-RoPE settings. `section` is the default `mrope_section`."""
    rope = rope_section(decoder).with_defaults(mrope_section=section)
    rope.require(mrope_interleaved=interleaved)
    return {"mrope_section": rope["mrope_section"], "mrope_interleaved": interleaved}


def read_budgets(vision: HFConfig, processor: HFConfig) -> dict[str, int]:
    """Returns the default pixel limits for `data`: the processor's, within our token caps."""
    token_pixels = (vision["patch_size"] * vision["spatial_merge_size"]) ** 2
    size = processor.section("size")
    min_pixels, max_pixels = (
        processor.get(key) or size.get(edge) or size.get(key) or default
        for key, edge, default in (
            ("min_pixels", "shortest_edge", 4 * token_pixels),
            ("max_pixels", "longest_edge", _IMAGE_TOKENS * token_pixels),
        )
    )
    max_pixels = min(max_pixels, _IMAGE_TOKENS * token_pixels)
    return {
        "min_pixels": min(min_pixels, max_pixels),
        "max_pixels": max_pixels,
        "video_max_pixels": min(max_pixels, _FRAME_TOKENS * token_pixels),
    }


def write_qwen_config(
    model: ModelConfig,
    token_ids: dict[str, int],
    family_keys: dict[str, Any],
    vision_keys: dict[str, Any],
) -> dict[str, Any]:
    """Builds config.json. `family_keys` and `vision_keys` are the keys in which families differ."""
    vision = model.vision
    return {
        "architectures": [f"{_CLASS_NAMES[model.family]}ForConditionalGeneration"],
        "model_type": model.family,
        **{key: token_ids[token] for key, token in _TOKENS.items() if token in token_ids},
        **family_keys,
        "vision_config": {
            "depth": vision.num_layers,
            "num_heads": vision.num_attention_heads,
            "patch_size": vision.patch_size,
            "temporal_patch_size": vision.temporal_patch_size,
            "spatial_merge_size": model.merge_size,
            "rope_parameters": {"rope_type": "axial", "rope_theta": vision.rotary_base},
            **vision_keys,
        },
    }


def write_processors(model: ModelConfig) -> Files:
    """Returns the image and video processors' config files, by file name."""
    is_qwen3 = model.family.startswith("qwen3")  # all of which use Qwen3-VL's processor
    processor = write_pixels(model.vision) | {
        "processor_class": f"{_CLASS_NAMES['qwen3_vl' if is_qwen3 else model.family]}Processor",
        "patch_size": model.vision.patch_size,
        "temporal_patch_size": model.vision.temporal_patch_size,
        "merge_size": model.merge_size,
    }
    video_class = "Qwen3VLVideoProcessor" if is_qwen3 else "Qwen2VLVideoProcessor"
    return {
        "preprocessor_config.json": processor | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config.json": processor | {"video_processor_type": video_class},
    }


def budgets(
    rules_class: type[Qwen2Rules], model: ModelConfig, data: DataConfig
) -> dict[str, dict[str, Any]]:
    """Returns the changes that give the image and video processors the run's budgets.

    `do_sample_frames` is left as it is. It is off for Qwen2-VL and Qwen2.5-VL, and must stay off:
    vLLM and SGLang pass frames that they have already sampled, and sampling those again fails.
    """
    rules = rules_class(model, data)
    token_pixels = rules.size_multiple**2
    image = pixel_range(
        data.min_pixels or token_pixels, data.max_pixels or data.seq_length * token_pixels
    )
    return {"image_processor": image, "video_processor": rules.video_processor()}


def qwen_writer(
    write: Callable[[ModelConfig, dict[str, int]], dict[str, Any]], rules_class: type[Qwen2Rules]
) -> HFConfigWriter:
    """Returns the writer of a Qwen family, from its `write` for config.json and its media rules."""
    return HFConfigWriter(
        config=write, processors=write_processors, budgets=partial(budgets, rules_class)
    )
