"""Validates that the model settings match the pretrained checkpoint that they will load."""

from dataclasses import fields
from typing import Any, NoReturn

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import PARTS, PartConfig
from nemo_vlm.config.schema import Settings
from nemo_vlm.config.spellings import section
from nemo_vlm.models.registry import LAYER_KINDS

# These keys affect only training or initialization, so they may differ from the checkpoint's.
_OVERRIDABLE = {field.name for field in fields(PartConfig)} | {
    "pretrained",
    "hidden_dropout",
    "attention_dropout",
    "ffn_dropout",
    "fp32_residual_connection",
    "fp8",
    "moe_aux_loss_coeff",
    "init_method_std",
    "position_init_std",
    "output_layer_init_std",
    "max_position_embeddings",
}
# These change how images are resized, and the position table is interpolated to fit.
_OVERRIDABLE_IF_COMPOSED = {
    *("image_size", "center_crop", "spatial_merge_size", "position_interpolation"),
}
# A composed model may read a pretrained encoder before its last layers, or before its final norm.
_MAY_BE_LOWER = ("vision.num_layers", "vision.final_norm")
_SLOTS = ("mixer", "feed_forward")


def check_family_and_classes(asked: Settings, implied: Settings) -> None:
    """Raises `UserError` if the family or connector type differs from the checkpoint's.

    These keys decide which other keys exist. It also raises if the checkpoint names a user-defined
    class that the user did not name, because loading it would import that code.

    Args:
        asked: The `model` settings from the user.
        implied: The `model` settings from the checkpoint.
    """
    if asked.get("backend") == "transformers" and asked.get("family") not in (None, "transformers"):
        raise UserError(
            "model.backend=transformers takes the whole model from a checkpoint, not from a "
            "preset. Use model=auto model.pretrained= with a hub id or a folder."
        )
    require(
        asked.get("trust_remote_code") or not implied.get("trust_remote_code"),
        "This run used its model's own code, and a checkpoint never chooses what code runs. If you "
        "trust it, add model.trust_remote_code=true.",
    )
    configured, stored = section(asked, "connector"), section(implied, "connector")
    for key, value, published in (
        ("family", asked.get("family"), implied.get("family")),
        ("connector.type", configured.get("type"), stored.get("type")),
    ):
        if value and published and value != published:
            _raise_mismatch(key, value, published)
    named = imported_classes(asked)
    for key, target in imported_classes(implied).items():
        if key not in named:
            raise UserError(
                f"This checkpoint's {key} is the class {target}, and a checkpoint never chooses "
                f"what code runs. If you trust it, name it with model.{key}._target_="
            )


def imported_classes(model: Settings) -> dict[str, Any]:
    """Returns the `_target_` of each model key that names a user-defined class."""
    keys = [(part, slot) for part in PARTS for slot in _SLOTS]
    targets = {".".join(key): section(model, *key).get("_target_") for key in keys}
    custom = {key: name for key, name in targets.items() if str(name) not in LAYER_KINDS}
    custom["connector"] = section(model, "connector").get("_target_")
    return {key: name for key, name in custom.items() if name}


def check_matches_checkpoint(model: ModelConfig, published: ModelConfig) -> None:
    """Raises `UserError` if `model` differs in architecture from the checkpoint's `published`."""
    overridable = _OVERRIDABLE | (_OVERRIDABLE_IF_COMPOSED if model.family == "composed" else set())
    for part in PARTS:
        configured, stored = model.part(part), published.part(part)
        for name in (field.name for field in fields(configured)):
            value, expected = _effective_value(configured, name), _effective_value(stored, name)
            if name in overridable or value == expected:
                continue
            if model.vision.pretrained and f"{part}.{name}" in _MAY_BE_LOWER and value < expected:
                continue
            if name in _SLOTS and _is_same_class(value, expected):
                _check_sublayer(
                    f"{part}.{name}",
                    _sublayer_settings(configured, name),
                    _sublayer_settings(stored, name),
                )
            else:
                _raise_mismatch(f"{part}.{name}", value, expected)
    if model.pretrained and model.tokens_per_second != published.tokens_per_second:
        _raise_mismatch("tokens_per_second", model.tokens_per_second, published.tokens_per_second)


def _effective_value(owner: Any, name: str) -> Any:
    """Returns a key's value, or the derived value that applies when the key is None."""
    return getattr(owner, owner.effective_keys.get(name, name))


def _is_same_class(configured: Settings | None, stored: Settings | None) -> bool:
    """Returns whether both name the same class. Only then may the checkpoint's be imported."""
    return bool(configured and stored and configured.get("_target_") == stored.get("_target_"))


def _sublayer_settings(stack: Any, slot: str) -> Settings:
    """Returns the settings of a stack's mixer or feed-forward, including the defaults."""
    specs = [getattr(layer, slot) for layer in stack.layers]
    layers = getattr(stack, slot).get("layers") or range(stack.depth)
    spec = specs[min(layers)]
    keys = (field.name for field in fields(spec) if field.name not in ("stack", "index"))
    return {key: _effective_value(spec, key) for key in keys} | {"layers": sorted(set(layers))}


def _check_sublayer(key: str, configured: Settings, stored: Settings) -> None:
    for name, value in configured.items():
        if value != stored[name]:
            _raise_mismatch(f"{key}.{name}", value, stored[name])


def _raise_mismatch(key: str, value: Any, published: Any) -> NoReturn:
    raise UserError(
        f"model.{key} is {value}, but the checkpoint has {published}. Use model=auto to take the "
        "checkpoint's architecture, and leave that key unset."
    )
