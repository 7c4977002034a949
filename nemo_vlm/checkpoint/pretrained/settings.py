"""Derives the config settings that a pretrained model, an adapter or a stored run implies."""

from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from nemo_vlm.checkpoint.pretrained.adapters import AdapterFolder
from nemo_vlm.checkpoint.pretrained.sources import PretrainedModel, locate, read_export_record
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import as_dict, read_config
from nemo_vlm.config.migrations import settings_kept_on_resume, upgrade_exported_config
from nemo_vlm.config.model import FOUR_BITS
from nemo_vlm.config.parts import PARTS, PartConfig
from nemo_vlm.config.run import RunConfig
from nemo_vlm.config.spellings import section
from nemo_vlm.models.architecture import Settings
from nemo_vlm.models.composed.architecture import is_composed_export
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.image_processor import image_processor
from nemo_vlm.models.registry import ARCHITECTURES, COMPOSED_TYPE, choose_architecture
from nemo_vlm.models.transformers.spec import four_bit_kind

_PIXEL_BUDGETS = ("min_pixels", "max_pixels", "video_max_pixels")
# A run's chat template is not among these: it is saved with the tokenizer.
_INHERITED_DATA = (
    *_PIXEL_BUDGETS,
    *("seq_length", "fps", "max_frames", "video_max_tokens", "prompt", "system", "columns"),
    *("video_sampling", "box_format", "chat_template_kwargs", "split_turns"),
    *("box_units", "answer_index", "rules_version"),
)
_NOT_ARCHITECTURE = {
    *("pretrained", "tokenizer", "freeze", "compile", "attention_backend", "fp8"),
    *("moe_aux_loss_coeff", "quantize", "quantize_parts", "int8_parts", "merge_adapters"),
    *("add_tokens", "add_token_ids"),
    *("backend", "trust_remote_code"),
    *(field.name for field in fields(PartConfig)),
}


def source_settings(model: dict[str, Any]) -> Settings:
    """Returns the `model` and `data` settings implied by the pretrained models in a config.

    Args:
        model: The `model` section as the user gave it, before defaults and validation.
    """
    parts = {part: section(model, part).get("pretrained") for part in ("vision", "decoder")}
    names = {part: str(name) for part, name in parts.items() if name}
    if names and (model.get("pretrained") or model.get("family") not in (None, "composed")):
        raise UserError(
            f"model.{next(iter(names))}.pretrained is for model=composed with no "
            "model.pretrained. Give either a whole model or its parts."
        )
    if model.get("pretrained"):
        tokenizer = str(model["pretrained"])
        settings = _whole_model_settings(
            tokenizer, section(model, "connector"), model.get("backend") or "auto"
        )
    else:
        tokenizer = names.get("decoder", "")
        settings = _composed_settings(names, section(model, "vision").get("image_size"))
    if tokenizer and not model.get("tokenizer"):
        settings["model"]["tokenizer"] = tokenizer
    return settings


def read_model_settings(source: PretrainedModel, backend: str = "native") -> Settings:
    """Returns the `model` settings of the parts that `source` holds, and its `data` settings."""
    if source.is_checkpoint:
        settings = run_settings(run := read_config(source.folder / "config.yaml"))
        settings["model"]["trust_remote_code"] = run.model.trust_remote_code or None
        if run.model.quantize:
            is_four_bit = run.model.quantize in FOUR_BITS
            settings["model"] |= {
                "quantize": run.model.quantize,
                "quantize_parts": list(run.quantized_parts),
                "int8_parts": list(run.model.int8_parts or ()) if is_four_bit else None,
            }
    elif source.base:
        settings = read_model_settings(source.base, backend)
        if decoder := settings["model"].get("decoder"):  # the adapter may have added tokens
            decoder["vocab_size"] = max(
                decoder["vocab_size"], AdapterFolder(source, backend).vocab_size
            )
    else:
        settings = _describe_folder(source.folder, backend)
    settings["data"] |= inherited_data_settings(source, settings["model"].get("family"))
    return settings


def stored_vocab_size(source: PretrainedModel) -> int:
    """Returns the number of rows in the embedding of the decoder that `source` holds."""
    return read_model_settings(source, "auto")["model"]["decoder"]["vocab_size"]


def _describe_folder(folder: Path, backend: str) -> Settings:
    """Returns the settings in the config files of a Hugging Face folder, or of our own format."""
    config = HFConfig.read(folder / "config.json")
    if config.get("model_type") == COMPOSED_TYPE:
        model = upgrade_exported_config(dict(config.values), config.file).get("model", {})
        return {"model": _architecture_only(model), "data": {}}
    settings = choose_architecture(config, backend).read(config, image_processor(folder))
    settings["model"]["quantize"] = four_bit_kind(config)
    settings["model"]["int8_parts"] = [] if four_bit_kind(config) else None
    return settings


def inherited_data_settings(source: PretrainedModel, family: str | None) -> dict[str, Any]:
    """Returns the data settings of the run that wrote `source`, or {} for a published model."""
    if source.is_checkpoint:
        return run_settings(read_config(source.folder / "config.yaml"))["data"]
    data = read_export_record(source.folder, family).get("data", {})
    # An export may go to the other backend. Its processor's files have its pixel budgets too.
    native_only = (*_PIXEL_BUDGETS, "video_max_tokens") if family == "transformers" else ()
    return {
        key: value
        for key, value in data.items()
        if key in _INHERITED_DATA and key not in native_only
        if value is not None or key not in _PIXEL_BUDGETS
    }


def lora_settings(name: str | None, backend: str = "auto") -> dict[str, Any]:
    """Returns the `peft` settings of the adapter in `name`, for `peft=continue`."""
    source = locate(name, weights=False) if name else None
    if source and source.base:
        return AdapterFolder(source, backend).lora_settings()
    stored = source and source.is_checkpoint and read_config(source.folder / "config.yaml")
    if stored and stored.peft:
        return as_dict(stored.peft)
    raise UserError(
        "peft=continue trains the adapter of model.pretrained, and "
        f"{name or 'this model'} has none. Name a LoRA run or an adapter's folder, or use "
        "peft=lora for a new adapter."
    )


def resumed_settings(run_dir: Path, family: str | None, objective: str | None) -> Settings:
    """Returns the settings that the run in `run_dir` keeps when it resumes, in place of defaults.

    `family` and `objective` are what the resuming command asks for.
    """
    with suppress(UserError):  # the checks before resuming report the problem
        config = read_config(run_dir / "config.yaml")
        if config.model.family == family:
            return settings_kept_on_resume(as_dict(config), objective)
    return {}


def run_settings(config: RunConfig) -> Settings:
    """Returns the `model` and `data` settings that go with a run's weights to later commands."""
    values = as_dict(config)
    data = {key: values["data"][key] for key in _INHERITED_DATA}
    del data["columns"]["inherited"]
    return {"model": _architecture_only(values["model"]), "data": data}


def _architecture_only(model: dict[str, Any]) -> dict[str, Any]:
    """Returns the `model` settings without those that only say how it was loaded or trained."""

    def filtered(values: dict[str, Any]) -> dict[str, Any]:
        """Drops the keys that do not describe the architecture."""
        return {key: value for key, value in values.items() if key not in _NOT_ARCHITECTURE}

    return filtered(model) | {part: filtered(model[part]) for part in PARTS if part in model}


def _whole_model_settings(name: str, user_connector: dict[str, Any], backend: str) -> Settings:
    """Returns the settings implied by `model.pretrained`, which must hold every part."""
    settings = read_model_settings(locate(name, weights=False), backend)
    model = settings["model"]
    if "family" not in model:
        part = next(part for part in PARTS if part in model)
        raise UserError(
            f"{name} holds only a {'vision encoder' if part == 'vision' else 'text decoder'}. "
            f"Use model=composed model.{part}.pretrained={name}"
        )
    # The user must name a custom connector's class again, and it may have moved since.
    if "_target_" in model["connector"] and user_connector.get("_target_"):
        model["connector"]["_target_"] = user_connector["_target_"]
    return settings


def _may_hold_part(source: PretrainedModel) -> bool:
    """Returns False if the source's `model_type` is one that no native model implements."""
    config = HFConfig.read(source.model_files / "config.json")
    is_native = config.get("model_type") in (None, COMPOSED_TYPE, *ARCHITECTURES)
    return is_native or is_composed_export(config)


def _composed_settings(names: dict[str, str], user_image_size: int | None) -> Settings:
    """Returns the settings implied by a separate pretrained vision encoder and decoder."""
    settings: Settings = {"model": {}, "data": {}}
    for part, name in names.items():
        source = locate(name, weights=False)
        described = read_model_settings(source) if _may_hold_part(source) else {"model": {}}
        model = described["model"]
        if (
            part not in model
            or model.get("family") == "transformers"
            or (part == "decoder" and model.get("family", "composed") != "composed")
        ):
            accepted = {
                "vision": "DINOv2, CLIP, ViT, SigLIP, SigLIP 2 or a native vision-language model",
                "decoder": "a Llama, Qwen2 or Qwen3 text model",
            }
            raise UserError(f"{name} cannot be model.{part}.pretrained. Name {accepted[part]}.")
        settings["model"] |= {"family": "composed", part: model[part]}
        if model.get("quantize") and part in model.get("quantize_parts", PARTS):
            settings["model"]["quantize"] = model["quantize"]
            settings["model"].setdefault("quantize_parts", []).append(part)
            int8_parts = settings["model"].setdefault("int8_parts", [])
            if part in (model.get("int8_parts") or ()):
                int8_parts.append(part)
        if part == "vision" and not (model[part]["image_size"] or user_image_size):
            settings["data"] = {key: described["data"].get(key) for key in _PIXEL_BUDGETS}
            settings["data"]["seq_length"] = 8192  # a connector may make a token of every patch
    return settings
