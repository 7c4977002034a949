"""Describes a model that transformers runs, without importing torch: its settings and weight names.

A weight's name is its part, then its name in the loaded transformers model, as in
`decoder.model.language_model.norm.weight`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from nemo_vlm.config.errors import require
from nemo_vlm.config.layers import Weights
from nemo_vlm.config.parts import Part
from nemo_vlm.models.architecture import Architecture, Settings, holds_experts
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.media.rules import MediaRules

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig
    from nemo_vlm.config.run import DataConfig, RunConfig

NEEDS_TRUST = (
    "This model needs its own code, which never runs unless you allow it. Read the .py files in "
    "its folder, and if you trust them, add model.trust_remote_code=true."
)
PROCESSOR_KINDS = ("image_processor", "video_processor")
_TEXT = re.compile(r"(^|\.)(language_model|text_model|text_decoder|lm_head)(\.|$)")
_ENCODER = re.compile(r"vision|visual|image_|video_|audio|vqmodel|patch_")
_CONNECTOR = re.compile(
    r"projector|projection|_proj$|connector|merger|resampler|aligner|adapter|downsampl|qformer|"
    r"query_tokens|newline|separator|visual_embeddings_table"
)
_USUAL_SEQ_LENGTH = 8192  # the default of `data.seq_length`
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "decoder")


def part_of_module(hf_name: str) -> Part:
    """Returns the part that a transformers module or weight belongs to, judging by its name."""
    if _TEXT.search(hf_name):
        return "decoder"
    # Only the outermost modules count, since an encoder's layers have projections too.
    outer = hf_name.removeprefix("model.").removeprefix("encoder.").split(".")[:2]
    is_encoder = bool(_ENCODER.search(hf_name))
    if any(map(_CONNECTOR.search, outer if is_encoder else outer[:1])):
        return "connector"
    return "vision" if is_encoder else "decoder"


def weight_name(hf_name: str) -> str:
    """Returns our name for a transformers weight. Stacked experts are named like a linear layer."""
    return f"{part_of_module(hf_name)}.{hf_name}" + ".weight" * holds_experts(hf_name)


def module_weight_name(name: str) -> str:
    """Returns transformers' name for one of our weights. It is the inverse of `weight_name`."""
    hf_name = name.partition(".")[2]
    layer = hf_name.removesuffix(".weight")
    return layer if holds_experts(layer) else hf_name


def transformers_weights(model: ModelConfig) -> Weights:
    """Returns each weight's shape by name. This imports torch, to ask transformers."""
    from nemo_vlm.models.transformers.structure import describe

    return describe(model).weights


def transformers_tables(model: ModelConfig) -> tuple[str, str]:
    """Returns our name of the token embedding, and transformers' name of the output layer."""
    from nemo_vlm.models.transformers.structure import describe

    module = describe(model).module
    paths = {child: path for path, child in module.named_modules()}
    embedding = module.get_input_embeddings().weight
    name = next(name for name, weight in module.named_parameters() if weight is embedding)
    return weight_name(name), f"{paths.get(module.get_output_embeddings(), 'lm_head')}.weight"


def processor_encoder(config: RunConfig) -> Any:
    """Returns the run's `ProcessorEncoder`. This imports torch, as processors need it."""
    from nemo_vlm.models.transformers.encoder import ProcessorEncoder

    return ProcessorEncoder(config)


def processor_prompting(model: ModelConfig, data: DataConfig) -> Any:
    """Returns the `Prompting` of the model's processor. This imports torch too."""
    from nemo_vlm.models.transformers.processor import Processor
    from nemo_vlm.models.transformers.prompting import Prompting

    return Prompting(Processor(model, data), model, data)


def text_section(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a config.json that describes the decoder, which may be all of it."""
    return next((config[key] for key in _TEXT_SECTIONS if config.get(key)), config)


def processor_vocabulary(model: ModelConfig) -> tuple[Any, int]:
    """Returns the result of `read_vocabulary`. This imports torch too."""
    from nemo_vlm.models.transformers.new_tokens import read_vocabulary

    return read_vocabulary(model)


def processor_settings(model: ModelConfig, data: DataConfig) -> dict[str, dict[str, Any]]:
    """Returns the run's changes to the settings of the `image_processor` and `video_processor`."""
    limits = {key: getattr(data, key) for key in ("min_pixels", "max_pixels") if getattr(data, key)}
    changes = model.image_processor | limits, model.video_processor
    return {
        kind: changed for kind, changed in zip(PROCESSOR_KINDS, changes, strict=True) if changed
    }


def read_settings(config: HFConfig, _: HFConfig) -> Settings:
    """Returns the settings that a config.json implies.

    The sizes serve only to estimate costs. Where the file leaves one to its class's default, that
    of LLaVA 1.5 stands in for it.
    """
    for section in (config, config.section("text_config")):
        require(
            not section.get("quantization_config") or four_bit_kind(config),
            f"{config.file.parent} is quantized, and only bitsandbytes' 4-bit format is supported. "
            "Use the original checkpoint, with model.quantize=nf4 or int8.",
        )
    text = next((config.section(key) for key in _TEXT_SECTIONS if config.get(key)), config)
    vision = config.section("vision_config")
    decoder = _stack_sizes(text, layers=32, width=4096, heads=32) | {
        "num_query_groups": _size(text, None, "num_key_value_heads"),
        "activation": "swiglu",
        "normalization": "RMSNorm",
        "vocab_size": _size(text, 32000, "vocab_size"),
        "max_position_embeddings": _size(text, 32768, "max_position_embeddings"),
    }
    if expert_width := _size(text, None, "moe_intermediate_size"):
        decoder["ffn_hidden_size"] = expert_width * _size(text, 1, "num_experts_per_tok")
    encoder = _stack_sizes(vision, layers=24, width=1024, heads=16)
    encoder |= {"patch_size": _size(vision, 14, "patch_size"), "image_size": 0}
    parts = {"vision": encoder, "connector": {"type": "mlp"}, "decoder": decoder}
    limit = position_limit(text.values)
    data = {"seq_length": limit} if limit and limit < _USUAL_SEQ_LENGTH else {}
    return {"model": {"family": "transformers", **parts}, "data": data}


def position_limit(decoder: Mapping[str, Any]) -> int | None:
    """Returns the longest sequence of a decoder config that has no rotary positions, or None."""
    is_rotary = any("rope" in key or "rotary" in key for key in decoder)
    return None if is_rotary else decoder.get("max_position_embeddings")


def four_bit_kind(config: HFConfig) -> str | None:
    """Returns `nf4` or `fp4` if the checkpoint was saved in 4 bits by bitsandbytes, else None."""
    settings = config.get("quantization_config")
    is_four_bit = isinstance(settings, dict) and settings.get("load_in_4bit")
    return settings.get("bnb_4bit_quant_type", "fp4") if is_four_bit else None


def _stack_sizes(config: HFConfig, layers: int, width: int, heads: int) -> dict[str, Any]:
    return {
        "num_layers": _size(config, layers, "num_hidden_layers", "depth", "decoder_layers"),
        "hidden_size": _size(config, width, "hidden_size", "d_model"),
        "ffn_hidden_size": _size(config, None, "intermediate_size", "decoder_ffn_dim"),
        "num_attention_heads": _size(
            config, heads, "num_attention_heads", "num_heads", "decoder_attention_heads"
        ),
        "kv_channels": _size(config, None, "head_dim"),
    }


def _size(config: HFConfig, default: int | None, *keys: str) -> Any:
    """Returns the first of these keys that holds a positive whole number, or else `default`."""
    values = (config.get(key) for key in keys)
    return next((value for value in values if type(value) is int and value > 0), default)


class ProcessorRules(MediaRules):
    """The media rules of a model whose processor resizes the media, so that few rules are left."""

    box_format = None  # nothing in a checkpoint says which notation it was trained on

    def __init__(self, model: ModelConfig, data: DataConfig, count_tokens: Any = None) -> None:
        super().__init__(model, replace(data, video_sampling=None), count_tokens)

    def check_settings(self) -> None:
        for key in ("video_max_pixels", "video_max_tokens"):
            require(
                getattr(self.data, key) is None,
                f"data.{key} needs a native model. Here the checkpoint's processor sizes the "
                "frames: use model.video_processor.*, or data.max_frames.",
            )


@dataclass(frozen=True, kw_only=True)
class _AnyArchitecture(Architecture):
    """Needs no table of names, because our names contain transformers'."""

    def translate(self, names: Collection[str], roots: dict[str, str]) -> dict[str, list[str]]:
        return {module_weight_name(name): [name] for name in names}

    def modules_in(self, hf_name: str, roots: dict[str, str]) -> list[str]:
        return [f"{part_of_module(hf_name)}.{hf_name}"]


TRANSFORMERS = _AnyArchitecture(
    model_types=(),
    family="transformers",
    read=read_settings,
    names={},
    roots={},
    media_rules=ProcessorRules,
)
