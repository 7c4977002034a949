"""Writes the files with which transformers loads a composed model: configs, code and template."""

import logging
from dataclasses import fields, replace
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from nemo_vlm.checkpoint.hf.safetensors_io import write_json
from nemo_vlm.checkpoint.pretrained.agreement import check_matches_checkpoint
from nemo_vlm.checkpoint.pretrained.settings import run_settings
from nemo_vlm.checkpoint.pretrained.sources import read_json
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.migrations import with_version
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import Part, PartConfig, VisionConfig
from nemo_vlm.config.run import DataConfig, RunConfig
from nemo_vlm.config.schema import build
from nemo_vlm.data.encoding.tokenizer import Tokenizer
from nemo_vlm.models import composed
from nemo_vlm.models.architecture import Files
from nemo_vlm.models.composed.architecture import (
    CODE_FILES,
    LLAVA_TYPE,
    REMOTE_CODE_TYPE,
    SETTINGS_KEY,
)
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.media.rules import MediaRules
from nemo_vlm.models.registry import EXPORTED_PARTS
from nemo_vlm.nn.connectors.mlp.spec import MLPConfig

logger = logging.getLogger(__name__)

_IMAGE_TOKEN = MediaRules.image_token
_SHIPPED_CONNECTORS = ("perceiver", "mlp", "merger", "pixel_shuffle")
_UNSHIPPED_OPTIONS = (  # of the Perceiver, which modeling_composed.py does not implement
    *("mixer", "feed_forward", "attention_output_gate", "v_layernorm"),
    *("clipped_linears", "layer_scale"),
)
# LLaVA reads `hidden_states[-1]`. These encoders can put their final norm's output there.
_TIES_LAST_HIDDEN_STATE = ("siglip_vision_model", "vit")
# Makes a text-only model's template take images. It runs first, and joins each message's parts.
_JOIN_PARTS = """\
{%- set joined = namespace(messages=[]) %}
{%- for message in messages %}
    {%- if message.content and message.content is not string %}
        {%- set text %}
            {%- for part in message.content %}
                {{- part.text if part.type == 'text' else 'IMAGE' }}
            {%- endfor %}
        {%- endset %}
        {%- set message = dict(message, content=CONTENT) %}
    {%- endif %}
    {%- set joined.messages = joined.messages + [message] %}
{%- endfor %}
{%- set messages = joined.messages %}
"""


class _Described(NamedTuple):
    """Holds transformers' description of a vision encoder or a decoder."""

    config: dict[str, Any]
    image_processor: dict[str, Any]


def write_for_transformers(config: RunConfig, tokenizer: Tokenizer, folder: Path) -> None:
    """Replaces a composed model's config files in `folder` with those that transformers loads.

    If transformers cannot express one of its parts, it warns and leaves our own format in place.
    """
    model, data = config.model, config.data
    vision, decoder = (_describe(model, data, part) for part in ("vision", "decoder"))
    connector = _connector_settings(model)
    if not (vision and decoder and connector):
        part = "connector" if not connector else "language model" if vision else "vision encoder"
        logger.warning(
            f"transformers cannot express this {part}, so the export is in nemo-vlm's own form, "
            "which only model=auto loads."
        )
        return
    image_id, vocab_size = tokenizer.token_id(_IMAGE_TOKEN), model.decoder.vocab_size
    assert image_id is not None
    # LLaVA embeds the placeholder before it replaces it, so the table must reach that far.
    added_ids = list(range(vocab_size, image_id + 1))
    shared = {
        "dtype": "float32",
        "image_token_index": image_id,
        "tie_word_embeddings": model.decoder.share_embeddings_and_output_weights,
        "text_config": decoder.config | {"vocab_size": vocab_size + len(added_ids)},
        SETTINGS_KEY: with_version({"model": run_settings(config)["model"]}),
    }
    if _is_llava(model, vision.config["model_type"]):
        files = _llava_files(model.vision, vision.config)
    else:
        files = _remote_code_files(model, vision.config, connector)
    files["config.json"] |= shared
    files["preprocessor_config.json"] = vision.image_processor
    if added_ids:
        generation = read_json(folder / "generation_config.json")
        files["generation_config.json"] = generation | {"suppress_tokens": added_ids}
    for name, content in files.items():
        write_json(folder / name, content)
    write_code(folder)
    _turn_off_added_tokens(folder)


def write_code(folder: Path) -> None:
    """Copies this release's model and processor code into an export whose config names it."""
    if read_json(folder / "config.json").get("model_type") == REMOTE_CODE_TYPE:
        for name in CODE_FILES:
            (folder / name).write_bytes(resources.files(composed).joinpath(name).read_bytes())


def template_prelude(tokenizer: Tokenizer) -> str:
    """Returns Jinja that writes images as training did, or "" if the template does so itself."""
    template = tokenizer.template
    if template.writes_part("image", _IMAGE_TOKEN):
        return ""
    content = "text" if template.takes_strings else "[{'type': 'text', 'text': text}]"
    return _JOIN_PARTS.replace("IMAGE", _IMAGE_TOKEN).replace("CONTENT", content)


def _describe(model: ModelConfig, data: DataConfig, part: Part) -> _Described | None:
    """Returns the first of transformers' models whose config reads back as the part, or None."""
    # An encoder's DeepStack layers matter only if the connector reads them.
    model = replace(model, vision=replace(model.vision, deepstack_layers=model.taps))
    for architecture in EXPORTED_PARTS.values():
        if architecture.parts != (part,) or not (writer := architecture.part_writer):
            continue
        described = _Described(writer.config(model), writer.image_processor(model, data))
        try:
            settings = architecture.read(*(HFConfig(Path(), values) for values in described))
            read_back = build(type(model.part(part)), settings["model"][part])
            if isinstance(read_back, VisionConfig) and not model.vision.final_norm:
                read_back = replace(read_back, final_norm=False)  # the export can leave it out
            check_matches_checkpoint(model, replace(model, **{part: read_back}))  # type: ignore[arg-type]
        except UserError:
            continue
        if part == "decoder" or _resizes_alike(model.vision, read_back):  # type: ignore[arg-type]
            return described
    return None


def _resizes_alike(vision: VisionConfig, other: VisionConfig) -> bool:
    """Returns whether two encoders take images of one size, and fit their positions to it alike."""
    same_positions = vision.position_interpolation == other.position_interpolation
    same_size = vision.image_size == other.image_size
    return same_size and (same_positions or not vision.interpolates_positions)


def _connector_settings(model: ModelConfig) -> dict[str, Any] | None:
    """Returns the connector's settings with their derived values, or None if no code has it."""
    connector = model.connector
    keys = {field.name for field in fields(connector)} - {f.name for f in fields(PartConfig)}
    settings = {k: getattr(connector, connector.effective_keys.get(k, k)) for k in sorted(keys)}
    is_shipped = (
        connector.type in _SHIPPED_CONNECTORS
        and settings.get("normalization") != "ZeroCenteredRMSNorm"
        and not any(settings.pop(option, None) for option in _UNSHIPPED_OPTIONS)
    )
    return settings if is_shipped else None


def _is_llava(model: ModelConfig, encoder_type: str) -> bool:
    """Returns whether transformers' LLaVA computes exactly this model."""
    vision, connector = model.vision, model.connector
    return (
        isinstance(connector, MLPConfig)
        and connector.ffn_hidden_size in (None, model.decoder.hidden_size)
        and bool(vision.image_size)
        and not vision.num_register_tokens
        and (encoder_type in _TIES_LAST_HIDDEN_STATE or not vision.final_norm)
        and (encoder_type == "dinov2" or not vision.interpolates_positions)
    )


def _llava_files(vision: VisionConfig, vision_config: dict[str, Any]) -> Files:
    """Returns the parts of config.json and processor_config.json that are LLaVA's."""
    strategy = {"vision_feature_select_strategy": "default" if vision.class_token else "full"}
    tie = {"tie_last_hidden_states": True} if vision.final_norm else {}
    config = {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": LLAVA_TYPE,
        "vision_config": vision_config | tie,
        "vision_feature_layer": -1,
        "image_seq_length": (vision.image_size // vision.patch_size) ** 2,
    }
    processor = {
        "processor_class": "LlavaProcessor",
        "image_token": _IMAGE_TOKEN,
        "patch_size": vision.patch_size,
        "num_additional_image_tokens": vision.prefix_tokens,
    }
    return {"config.json": config | strategy, "processor_config.json": processor | strategy}


def _remote_code_files(
    model: ModelConfig, vision_config: dict[str, Any], connector: dict[str, Any]
) -> Files:
    """Returns the parts of config.json and processor_config.json that the shipped code reads."""
    processor_class = {"AutoProcessor": "processing_composed.ComposedProcessor"}
    config = {
        "architectures": ["ComposedForConditionalGeneration"],
        "model_type": REMOTE_CODE_TYPE,
        "auto_map": {
            "AutoConfig": "modeling_composed.ComposedConfig",
            "AutoModel": "modeling_composed.ComposedModel",
            "AutoModelForImageTextToText": "modeling_composed.ComposedForConditionalGeneration",
        },
        "vision_config": vision_config,
        "vision_final_norm": model.vision.final_norm,
        "num_prefix_tokens": model.vision.prefix_tokens,
        "connector": connector,
    }
    processor = {
        "processor_class": "ComposedProcessor",
        "auto_map": processor_class,
        "image_token": _IMAGE_TOKEN,
        "token_side": model.vision.patch_size * model.merge_size,
        "num_latents": connector.get("hidden_steps"),
    }
    return {"config.json": config, "processor_config.json": processor}


def _turn_off_added_tokens(folder: Path) -> None:
    """Stops the tokenizer from adding a BOS or EOS token. In training only the template did."""
    if (backend := read_json(file := folder / "tokenizer.json")).get("post_processor"):
        write_json(file, backend | {"post_processor": None})
    settings = read_json(file := folder / "tokenizer_config.json")
    if keys := [key for key in ("add_bos_token", "add_eos_token") if settings.get(key)]:
        write_json(file, settings | dict.fromkeys(keys, False))
