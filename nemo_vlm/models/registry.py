"""Lists the supported architectures, and collects their layer kinds, connectors and media rules.

`config/model.py` builds its schema from these lists. So this module, and every module that it
imports, may import `config.model` and `config.run` only under `TYPE_CHECKING`, and torch only
inside a function.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from nemo_vlm.config.connectors import CountTokens
from nemo_vlm.config.errors import UserError
from nemo_vlm.models.architecture import Architecture
from nemo_vlm.models.clip.architecture import CLIP
from nemo_vlm.models.composed.architecture import export_architecture, is_composed_export
from nemo_vlm.models.dinov2.architecture import DINOV2
from nemo_vlm.models.gemma4.architecture import GEMMA4
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.llama.architecture import LLAMA, QWEN2, QWEN3
from nemo_vlm.models.llama.starcoder2 import STARCODER2
from nemo_vlm.models.media.rules import MediaRules
from nemo_vlm.models.qwen.encoders import QWEN_ENCODERS
from nemo_vlm.models.qwen.qwen2_5_vl import QWEN2_5_VL
from nemo_vlm.models.qwen.qwen2_vl import QWEN2_VL
from nemo_vlm.models.qwen.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from nemo_vlm.models.qwen.qwen3_vl import QWEN3_VL
from nemo_vlm.models.qwen.qwen3_vl_moe import QWEN3_VL_MOE
from nemo_vlm.models.siglip.architecture import SIGLIP, SIGLIP2_NAFLEX
from nemo_vlm.models.smolvlm.architecture import SMOLVLM, SMOLVLM2
from nemo_vlm.models.transformers.spec import TRANSFORMERS, four_bit_kind
from nemo_vlm.models.vit.architecture import VIT
from nemo_vlm.nn.registry import COMMON_CONNECTORS, COMMON_LAYER_KINDS

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig
    from nemo_vlm.config.run import DataConfig

COMPOSED_TYPE = "nemo_vlm_composed"  # the `model_type` of an export in nemo-vlm's native format

_REGISTERED = (
    QWEN2_VL,
    QWEN2_5_VL,
    QWEN3_VL,
    QWEN3_VL_MOE,
    QWEN3_5,
    QWEN3_5_MOE,
    GEMMA4,
    SMOLVLM,
    SMOLVLM2,
    SIGLIP,
    SIGLIP2_NAFLEX,
    CLIP,
    VIT,
    DINOV2,
    LLAMA,
    QWEN2,
    QWEN3,
    TRANSFORMERS,
)

ARCHITECTURES = {model_type: record for record in _REGISTERED for model_type in record.model_types}
# transformers' models that may be a part of an exported composed model, in order of preference.
EXPORTED_PARTS = {
    model_type: record
    for record in (*_REGISTERED, *QWEN_ENCODERS, STARCODER2)
    for model_type in (record.model_types if record.part_writer else ())
}
_FAMILIES = {record.family: record for record in _REGISTERED if record.family}
FAMILY_NAMES = ("composed", *_FAMILIES)
RULES = {"composed": MediaRules} | {
    family: record.media_rules for family, record in _FAMILIES.items() if record.media_rules
}
LAYER_KINDS = COMMON_LAYER_KINDS | {
    name: kind for record in _REGISTERED for name, kind in record.layer_kinds.items()
}
CONNECTORS = COMMON_CONNECTORS + tuple(kind for record in _REGISTERED for kind in record.connectors)
OPTIONS = {key: spec for record in _REGISTERED for key, spec in record.options.items()}
LORA_MODULES = tuple(
    dict.fromkeys(
        [name for kind in LAYER_KINDS.values() for name in kind.lora_modules]
        + [name for kind in CONNECTORS for name in kind.lora_modules]
    )
)
MAY_BE_INFINITE = tuple(suffix for record in _REGISTERED for suffix in record.may_be_infinite)


def family_architecture(family: str) -> Architecture:
    """Returns the architecture of a `model.family` other than `composed`."""
    return _FAMILIES[family]


def architecture_of(folder: Path, model: ModelConfig | None = None) -> Architecture | None:
    """Returns a checkpoint folder's architecture, or None if transformers does not load it.

    Pass the `model` that the folder belongs to, if its weight names matter.
    """
    config = HFConfig.read(folder / "config.json")
    if (model and model.uses_transformers) or _is_foreign(config):
        return TRANSFORMERS
    if is_composed_export(config):
        return export_architecture(config, EXPORTED_PARTS)
    return ARCHITECTURES.get(config.get("model_type"))


def media_rules(
    model: ModelConfig, data: DataConfig, count_tokens: CountTokens | None = None
) -> MediaRules:
    """Returns the family's media rules. Raises a `UserError` for unsupported data settings."""
    return RULES[model.family](model, data, count_tokens)


def choose_architecture(config: HFConfig, backend: str) -> Architecture:
    """Returns the architecture that `model.backend` selects for a whole model's config.json."""
    if config.values and (backend == "transformers" or (backend == "auto" and _is_foreign(config))):
        return TRANSFORMERS
    return find_architecture(config)


def _is_foreign(config: HFConfig) -> bool:
    """Returns whether a folder holds a model that has a processor, and no native family."""
    files = "processor_config.json", "preprocessor_config.json"
    has_processor = any(config.file.with_name(name).is_file() for name in files)
    is_ours = str(config.get("model_type")) in (*ARCHITECTURES, COMPOSED_TYPE)
    return has_processor and not is_ours and not is_composed_export(config)


def find_architecture(config: HFConfig) -> Architecture:
    """Returns the architecture of a config.json. Raises a `UserError` if it is not supported."""
    folder = config.file.parent
    if not config.values:
        raise UserError(f"{folder} has no config.json. Use a folder that transformers saved.")
    if is_composed_export(config):  # its code is for transformers, and we never run it
        return export_architecture(config, EXPORTED_PARTS)
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        classes = config.get("architectures", "no architectures")
        raise UserError(
            f"{folder} has model_type={model_type} ({classes}), "
            f"which is not supported natively. Supported: {', '.join(ARCHITECTURES)}. Other "
            "vision-language models need their processor's files, and model.backend=auto."
        )
    for section in (config, config.section("text_config"), config.section("vision_config")):
        if section.get("quantization_config") is not None and not four_bit_kind(config):
            raise UserError(
                f"{folder} is quantized (config.json has {section.path}quantization_config), and "
                "only bitsandbytes' 4-bit format is supported. Use the original checkpoint, "
                "with model.quantize=nf4 or int8."
            )
        if section.get("auto_map"):
            raise UserError(
                f"{folder} needs custom code (config.json has {section.path}auto_map), which is "
                f"never run. If it is a plain {model_type} model, remove that field."
            )
    return ARCHITECTURES[model_type]
