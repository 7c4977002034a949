"""Describes CLIP's vision encoder, for composed models."""

from nemo_vlm.models.architecture import Architecture, PartWriter, Settings
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.image_processor import CLIP_MEAN, CLIP_STD, read_square
from nemo_vlm.models.siglip.architecture import (
    SIGLIP_DEFAULTS,
    VISION_NAMES,
    norm_placeholders,
    read_vision,
    skipped_tensors,
    square_processor,
    vision_section,
    write_vision,
)

_DEFAULTS = SIGLIP_DEFAULTS | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}


def _read(config: HFConfig, processor: HFConfig) -> Settings:
    """Converts CLIP's Hugging Face configs to `model.vision` settings."""
    legacy = config.section("vision_config_dict")  # transformers prefers it
    vision = (legacy if legacy.values else vision_section(config)).with_defaults(**_DEFAULTS)
    sizes = dict.fromkeys(("size", "crop_size"), vision["image_size"])
    pixels = read_square(processor, image_mean=CLIP_MEAN, image_std=CLIP_STD, resample=3, **sizes)
    differences = {
        "patch_bias": False,
        "class_token": True,
        "position_interpolation": "bicubic",
        "embedding_norm": True,
        "final_norm": False,  # CLIP normalizes only its class token
    }
    return {"model": {"vision": read_vision(vision) | pixels | differences}, "data": {}}


CLIP = Architecture(
    model_types=("clip", "clip_vision_model"),
    parts=("vision",),
    read=_read,
    names={
        **VISION_NAMES,
        "vision.class_token": "{vision}embeddings.class_embedding",
        "vision.embedding_norm": "{vision}pre_layrnorm",  # transformers' spelling
    },
    roots={"vision": ("vision_model.", "")},
    unused=("text_model.*", "logit_scale", "text_projection.*", "visual_projection.*"),
    untrained=lambda model: skipped_tensors("encoder.layers", "post_layernorm", model),
    part_writer=PartWriter(
        config=lambda model: {"model_type": "clip_vision_model"} | write_vision(model.vision),
        image_processor=square_processor,
    ),
    placeholders=lambda model: norm_placeholders("post_layernorm", model.vision),
)
