"""Expands the shorthand forms of settings, such as `bf16`, into the form of the schema."""

from dataclasses import fields
from typing import Any

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.json_schema import schema_text
from nemo_vlm.config.parts import PARTS
from nemo_vlm.config.schema import Settings
from nemo_vlm.nn.connectors.custom.spec import CustomConnectorConfig

_PRECISIONS = {
    "32": "32",
    "32-true": "32",
    "fp32": "32",
    "16": "16-mixed",
    "fp16": "16-mixed",
    "bf16": "bf16-mixed",
}


def normalize(settings: Settings) -> None:
    """Expands shorthands in `settings`, in place. Invalid values are left for the schema."""
    data, trainer = section(settings, "data"), section(settings, "trainer")
    for split in ("train", "val"):
        if data.get(split) is not None:
            entries = data[split] if isinstance(data[split], list) else [data[split]]
            data[split] = [{"path": item} if isinstance(item, str) else item for item in entries]
    if str(trainer.get("precision")) in _PRECISIONS:
        trainer["precision"] = _PRECISIONS[str(trainer["precision"])]
    stages = section(settings, "strategy", "pipeline_num_layers")
    for part, rows in stages.items():
        if isinstance(rows, list) and not any(isinstance(row, list) for row in rows):
            stages[part] = [rows]
    if "json_schema" in (generation := section(settings, "generation")):
        generation["json_schema"] = schema_text(generation["json_schema"])
    _expand_logger_list(section(settings, "logger"))
    connector_keys = {field.name for field in fields(CustomConnectorConfig)}
    _gather_arguments(settings, "model.connector", connector_keys)
    _gather_arguments(settings, "objective", {"type", "_target_", "arguments"})
    for part in PARTS:
        _check_no_relative_positions(part, section(settings, "model", part))


def section(settings: Any, *names: str) -> Settings:
    """Returns `settings[a][b]...` if that is a mapping, or else a new empty dict."""
    for name in names:
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def _expand_logger_list(logger: Settings) -> None:
    """Sets `type` and `also` for `logger=[a,b]`, of which Hydra keeps only the last `type`."""
    chosen = sorted(logger.pop("chosen", None) or (), key=lambda name: name != "wandb")
    if len(chosen) > 1:
        logger["type"], *logger["also"] = chosen


def _gather_arguments(settings: Settings, key: str, known: set[str]) -> None:
    """Moves the keys beside a `_target_` that are not `known` under `arguments`."""
    values = section(settings, *key.split("."))
    if values.get("_target_") and values.get("type") is None:
        values["type"] = "custom"
    if values.get("type") == "custom":
        arguments = {name: values.pop(name) for name in list(values) if name not in known}
        values["arguments"] = section(values, "arguments") | arguments
    elif values.get("_target_"):
        noun, group = key.rpartition(".")[2], key.replace(".", "/")
        raise UserError(f"{key}._target_ is for your own {noun}. Add {group}=custom.")


def _check_no_relative_positions(part: str, settings: Settings) -> None:
    for key, value in settings.items():
        if "relative" in str(key) or (
            key == "position_embedding_type" and "relative" in str(value)
        ):
            raise UserError(
                f"model.{part}.{key}: a relative position bias is not supported, as the "
                "attention kernels take no bias. Remove the key."
            )
