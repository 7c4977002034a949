"""The short ways to write a setting, brought to the one way that the schema has."""

from dataclasses import fields
from typing import Any

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.model import PARTS, CustomConnectorConfig
from nemo_vlm.config.schema import Settings

_PRECISIONS = {
    "32": "32",
    "32-true": "32",
    "fp32": "32",
    "16": "16-mixed",
    "fp16": "16-mixed",
    "bf16": "bf16-mixed",
}


def normalize(settings: Settings) -> None:
    """Rewrites `settings` in place. What is malformed is left for the schema to refuse."""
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
    _gather_arguments(section(settings, "model", "connector"))
    for part in PARTS:
        _refuse_relative_positions(part, section(settings, "model", part))


def section(settings: Any, *names: str) -> Settings:
    """The mapping under these keys, or an empty one that belongs to nothing."""
    for name in names:
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def _gather_arguments(connector: Settings) -> None:
    if connector.get("_target_") and connector.get("type") is None:
        connector["type"] = "custom"
    if connector.get("type") == "custom":
        known = {field.name for field in fields(CustomConnectorConfig)}
        arguments = {key: connector.pop(key) for key in list(connector) if key not in known}
        connector["arguments"] = section(connector, "arguments") | arguments
    elif connector.get("_target_"):
        raise UserError(
            "model.connector._target_ is for your own connector. Add model/connector=custom."
        )


def _refuse_relative_positions(part: str, settings: Settings) -> None:
    for key, value in settings.items():
        if "relative" in str(key) or (
            key == "position_embedding_type" and "relative" in str(value)
        ):
            raise UserError(
                f"model.{part}.{key}: a relative position bias is not supported, as the "
                "attention kernels take no bias. Remove the key."
            )
