"""Describes the export of a composed model: transformers' own two models around a connector.

The export is a LLaVA, or a subclass of it whose code is in the export. Either way config.json holds
our `model` settings under `SETTINGS_KEY`, so that we read it back without running that code.
"""

from collections.abc import Mapping
from dataclasses import replace

from nemo_vlm.config.migrations import upgrade_exported_config
from nemo_vlm.models.architecture import Architecture, Settings
from nemo_vlm.models.hf_config import HFConfig

SETTINGS_KEY = "nemo_vlm"
LLAVA_TYPE, REMOTE_CODE_TYPE = "llava", "composed_vlm"
CODE_FILES = ("modeling_composed.py", "processing_composed.py")  # in this package

_SUBLAYER_MODULES = {
    "attention": ("q", "k", "v", "o", "q_norm", "k_norm", "head_scale", "output_norm"),
    "mlp": ("gate", "up", "inner_norm", "down", "output_norm"),
}
_SUBLAYER_MODULES["cross_attention"] = _SUBLAYER_MODULES["attention"]
_CONNECTOR_MODULES = (
    *("latents", "final_norm", "projection", "norm", "mlp.up", "mlp.down"),
    *(f"layers.*.{sublayer}_norm" for sublayer in _SUBLAYER_MODULES),
    *(f"layers.*.{key}.{name}" for key, names in _SUBLAYER_MODULES.items() for name in names),
)


def is_composed_export(config: HFConfig) -> bool:
    """Returns whether a config.json is that of a composed model that transformers loads."""
    is_ours = config.get(SETTINGS_KEY) is not None
    return is_ours and config.get("model_type") in (LLAVA_TYPE, REMOTE_CODE_TYPE)


def export_architecture(config: HFConfig, parts: Mapping[str, Architecture]) -> Architecture:
    """Returns the architecture of a composed model's export.

    Args:
        config: The export's config.json.
        parts: The architectures of vision encoders and decoders, by `model_type`.
    """
    vision_config, text_config = (
        config.section(key).with_defaults(model_type="", vocab_size=0)
        for key in ("vision_config", "text_config")
    )
    vision, decoder = (
        each.choose("model_type", dict(parts)) for each in (vision_config, text_config)
    )
    if config.get("model_type") == LLAVA_TYPE:  # as on the Hub, which is what servers read
        tower = "vision_tower."
        if "vision_model." in vision.roots["vision"]:
            tower += "vision_model."
        text = "language_model.model."
        names = {
            "connector.mlp.up": "multi_modal_projector.linear_1",
            "connector.mlp.down": "multi_modal_projector.linear_2",
            "decoder.output": "language_model.lm_head",
        }
    else:
        tower, text = "model.vision_tower.", "model.language_model."
        names = {f"connector.{n}": f"model.multi_modal_projector.{n}" for n in _CONNECTOR_MODULES}
    return Architecture(
        model_types=(LLAVA_TYPE, REMOTE_CODE_TYPE),
        read=_read,
        names=vision.names | decoder.names | names,
        gated_vision_names=vision.gated_vision_names,
        roots={"vision": (tower,), "text": (text,)},
        patch_dimensions=vision.patch_dimensions,
        batched=vision.batched,
        placeholders=lambda model: {
            tower + name: shape for name, shape in vision.placeholders(model).items()
        },
        vocab_size=text_config["vocab_size"],
    )


def _read(config: HFConfig, processor: HFConfig) -> Settings:
    """Returns the `model` settings that the export recorded."""
    stored = config.section(SETTINGS_KEY)
    upgraded = replace(stored, values=upgrade_exported_config(dict(stored.values), config.file))
    return {"model": dict(upgraded.section("model").values), "data": {}}
