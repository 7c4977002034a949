"""Tiny random checkpoints of standalone vision encoders, with processors in the Hub's forms."""

import json
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers

_SIZES = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "patch_size": 8}
_VISION = _SIZES | {"intermediate_size": 54, "image_size": 32}
_TEXT = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
_TEXT |= {"num_attention_heads": 4, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 2}
_DINOV2 = _SIZES | {"mlp_ratio": 2, "image_size": 56}  # as published, larger than its images
_CROPPING = {
    "image_processor_type": "BitImageProcessor",
    "size": {"shortest_edge": 37},
    "crop_size": {"height": 32, "width": 32},
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
}
_CLIP_PROCESSOR = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 32, "crop_size": 32}

# transformers' model class, its config, its processor's class and that processor's config.
ENCODERS = {
    "dinov2": ("Dinov2Model", _DINOV2, "Bit", _CROPPING),
    "dinov2_registers": (
        "Dinov2WithRegistersForImageClassification",
        _DINOV2 | {"num_register_tokens": 3, "use_swiglu_ffn": True},
        "Bit",
        _CROPPING,
    ),
    "clip": (
        "CLIPModel",
        {"vision_config": _VISION, "text_config": _TEXT},
        "CLIP",
        _CLIP_PROCESSOR,
    ),
    "clip_vision": ("CLIPVisionModelWithProjection", _VISION, "CLIP", _CLIP_PROCESSOR),
    "vit": ("ViTForImageClassification", _VISION, "ViT", {"size": 32}),
    # As in the so400m-patch14-384 checkpoints, the last pixels make no whole patch.
    "siglip2": (
        "SiglipModel",
        {"vision_config": _VISION | {"image_size": 35}, "text_config": _TEXT},
        "Siglip",
        {"size": {"height": 35, "width": 35}, "resample": 2},
    ),
    "naflex": (
        "Siglip2Model",
        {"vision_config": _SIZES | {"intermediate_size": 54, "num_patches": 25}}
        | {"text_config": _TEXT},
        "Siglip2",
        {"patch_size": 8, "max_num_patches": 30},
    ),
}


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="tiny-encoders-")


@cache
def tiny_encoder(name):
    """Returns the folder of one of `ENCODERS`, which callers must not change."""
    class_name, config, _, processor = ENCODERS[name]
    model_class, folder = getattr(transformers, class_name), Path(_scratch().name, name)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**json.loads(json.dumps(config))))
        for key, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and key.endswith(("weight", "lambda1"))
            is_matrix = parameter.ndim > 1 and key.endswith("weight") and "position" not in key
            parameter.normal_(float(is_scale), parameter[0].numel() ** -0.5 if is_matrix else 0.3)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def reference_encoder(folder, model_class, processor_kind):
    """Returns transformers' vision model in a checkpoint, and its image processor."""
    whole = getattr(transformers, model_class).from_pretrained(folder)
    processor = getattr(transformers, f"{processor_kind}ImageProcessorPil").from_pretrained(folder)
    return getattr(whole, "vision_model", whole.base_model), processor
