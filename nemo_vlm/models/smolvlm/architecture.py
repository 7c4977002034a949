"""Describes SmolVLM (Idefics3): SigLIP on square tiles, pixel shuffle and a Llama decoder.

SmolVLM2 is the same model under other names, with a video processor.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nemo_vlm.models.architecture import Architecture, Files, HFConfigWriter, Settings
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.image_processor import read_pixels, write_pixels
from nemo_vlm.models.llama.architecture import (
    DECODER_NAMES,
    read_llama,
    read_weight_tying,
    write_biases,
    write_decoder,
)
from nemo_vlm.models.siglip.architecture import (
    SIGLIP_DEFAULTS,
    VISION_NAMES,
    read_vision,
    write_vision,
)
from nemo_vlm.models.smolvlm.media import SmolVLM2Rules, SmolVLMRules, longest_side

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig
    from nemo_vlm.config.run import DataConfig

_VISION_DEFAULTS = SIGLIP_DEFAULTS | {
    "hidden_size": 1152,
    "num_attention_heads": 16,
    "patch_size": 32,
}
_VIDEO_SAMPLING = {"fps": 1.0, "max_frames": 64}  # of every published SmolVLM2


def _read(config: HFConfig, processor: HFConfig) -> Settings:
    """Converts SmolVLM's Hugging Face configs to `model` and `data` settings."""
    vision = config.section("vision_config").with_defaults(**_VISION_DEFAULTS)
    decoder = config.section("text_config")
    decoder.require(model_type="llama", use_resampler=False)
    tile = vision["image_size"]
    processor.section("max_image_size").require(longest_edge=tile)
    longest = processor.section("size").with_defaults(longest_edge=4 * tile)["longest_edge"]
    model = {
        "family": "smolvlm",
        "vision": read_vision(vision) | read_pixels(processor, [0.5] * 3, [0.5] * 3, 1),
        "connector": {
            "type": "pixel_shuffle",
            "merge_size": config.with_defaults(scale_factor=2)["scale_factor"],
        },
        "decoder": read_llama(decoder) | read_weight_tying(config),
        "tiled_image_size": longest,
        "do_image_splitting": processor.get("do_image_splitting", True),
    }
    return {"model": model, "data": {}}


def _write(model: ModelConfig, token_ids: dict[str, int]) -> dict[str, Any]:
    """Returns the contents of an export's config.json."""
    vision, decoder = model.vision, model.decoder
    return {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "image_token_id": token_ids["<image>"],
        "scale_factor": model.merge_size,
        "tie_word_embeddings": decoder.share_embeddings_and_output_weights,
        "text_config": write_decoder(decoder, token_ids)
        | {"model_type": "llama", "head_dim": decoder.head_size}
        | write_biases(decoder),
        "vision_config": write_vision(vision) | {"image_size": vision.image_size},
    }


def _processors(model: ModelConfig) -> Files:
    """Returns the settings of an export's processor, by file name."""
    vision = model.vision
    processor = {"processor_class": "Idefics3Processor"}
    tile_tokens = (vision.image_size // vision.patch_size // model.merge_size) ** 2
    return {
        "processor_config.json": processor | {"image_seq_len": tile_tokens},
        "preprocessor_config.json": processor
        | write_pixels(vision)
        | {
            "image_processor_type": "Idefics3ImageProcessor",
            "max_image_size": {"longest_edge": vision.image_size},
            "size": {"longest_edge": model.tiled_image_size or vision.image_size},
            "do_image_splitting": model.do_image_splitting,
        },
    }


def _budgets(model: ModelConfig, data: DataConfig) -> dict[str, dict[str, Any]]:
    """Returns the processor settings that resize and tile images as in training."""
    size = {"longest_edge": longest_side(model, data)}
    return {"image_processor": {"do_image_splitting": model.do_image_splitting, "size": size}}


SMOLVLM = Architecture(
    model_types=("idefics3",),
    family="smolvlm",
    media_rules=SmolVLMRules,
    read=_read,
    names={
        **VISION_NAMES,
        "connector.projection": "model.connector.modality_projection.proj",
        **DECODER_NAMES,
    },
    roots={"vision": ("model.vision_model.",), "text": ("model.text_model.",)},
    writer=HFConfigWriter(config=_write, processors=_processors, budgets=_budgets),
)


def _read_smolvlm2(config: HFConfig, processor: HFConfig) -> Settings:
    """Reads SmolVLM's model settings, and SmolVLM2's video frame sampling."""
    sampling = processor.section("video_sampling").with_defaults(**_VIDEO_SAMPLING)
    return {
        "model": _read(config, processor)["model"] | {"family": "smolvlm2"},
        "data": {key: sampling[key] for key in _VIDEO_SAMPLING},
    }


def _write_smolvlm2(model: ModelConfig, token_ids: dict[str, int]) -> dict[str, Any]:
    """Returns SmolVLM's config.json with SmolVLM2's class name and model type."""
    names = {"architectures": ["SmolVLMForConditionalGeneration"], "model_type": "smolvlm"}
    return _write(model, token_ids) | names


def _smolvlm2_processors(model: ModelConfig) -> Files:
    """Returns SmolVLM's processor files with SmolVLM2's class names and a video processor."""
    name = {"processor_class": "SmolVLMProcessor"}
    files = {file: settings | name for file, settings in _processors(model).items()}
    files["preprocessor_config.json"]["image_processor_type"] = "SmolVLMImageProcessor"
    video = {
        "video_processor_type": "SmolVLMVideoProcessor",
        "max_image_size": {"longest_edge": model.vision.image_size},
    }
    return files | {"video_preprocessor_config.json": name | write_pixels(model.vision) | video}


def _smolvlm2_budgets(model: ModelConfig, data: DataConfig) -> dict[str, dict[str, Any]]:
    """Returns the processor settings that size images and sample videos as in training."""
    images = _budgets(model, data)["image_processor"]
    size, frames = images["size"], SmolVLM2Rules(model, data).max_frames
    # Older readers look for the sampling in the image processor's file.
    sampling = {"video_sampling": {"fps": data.fps, "max_frames": frames, "video_size": size}}
    return {
        "image_processor": images | sampling,
        "video_processor": {"size": size, "fps": data.fps, "num_frames": frames} | sampling,
    }


SMOLVLM2 = replace(
    SMOLVLM,
    model_types=("smolvlm",),
    family="smolvlm2",
    media_rules=SmolVLM2Rules,
    read=_read_smolvlm2,
    writer=HFConfigWriter(
        config=_write_smolvlm2, processors=_smolvlm2_processors, budgets=_smolvlm2_budgets
    ),
)
