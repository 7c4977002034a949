"""Rejects command-line settings that evaluation, generation or export would ignore.

An experiment's file may hold them, so that one recipe works for both training and evaluation.
"""

from collections.abc import Mapping
from dataclasses import fields

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.parts import PARTS, PartConfig
from nemo_vlm.config.run import RunConfig
from nemo_vlm.config.schema import key_types
from nemo_vlm.config.tools import TOOL_KEYS


def _keys_in(section: str, names: str) -> list[str]:
    return [f"{section}.{name}" for name in names.split()]


_PART_KEYS = " ".join(field.name for field in fields(PartConfig))
_DROPOUTS = "hidden_dropout attention_dropout ffn_dropout"
_TRAINING_KEYS = [
    *("peft", "optim", "memory", "checkpoint", "model.freeze", "data.shuffle", "data.augment"),
    *(key for part in PARTS for key in _keys_in(f"model.{part}", f"{_PART_KEYS} {_DROPOUTS}")),
    *_keys_in("strategy", "use_distributed_optimizer overlap_grad_reduce overlap_param_gather"),
    *_keys_in("trainer", "max_steps max_epochs val_check_interval val_generate_samples"),
    *_keys_in("trainer", "deterministic max_nonfinite_steps profile callbacks"),
    *_keys_in("trainer", "early_stopping_patience max_steps_without_signal"),
    *(
        "first_stage",
        "model.add_tokens",
        "model.add_token_ids",
        "model.vision.fp8",
        "model.decoder.fp8",
    ),
]
_DATASET_KEYS = [
    *_keys_in("data", "train val val_fraction columns encoding max_bad_fraction truncate"),
    *_keys_in(
        "data", "global_batch_size group_by_media num_workers prefetch_mb max_samples ignore"
    ),
    *("data.split_turns", "feature_cache", "logger", "objective", "metrics"),
    *("data.box_units", "data.answer_index", "data.rules_version"),
]
_SCORING_KEYS = [
    *_keys_in("data", "train val_fraction truncate group_by_media split_turns"),
    *("logger", "objective", "metrics"),
]
_RUNTIME_KEYS = [
    *("data", "strategy", "trainer", "generation", "seed"),
    *_keys_in("model", "tokenizer compile attention_backend merge_adapters"),
    *_keys_in("model", "image_processor video_processor"),
    *_keys_in("model", "quantize quantize_parts int8_parts"),
]
_LOCAL_MODEL_KEYS = [
    *("strategy", "trainer", "objective", "feature_cache", "data.global_batch_size"),
    "data.chat_template",
    *_keys_in("model", "compile attention_backend merge_adapters"),
    *_keys_in("model", "quantize quantize_parts int8_parts"),
]
# For each command: the keys and sections that it ignores, and the reason for the message.
_IGNORED_KEYS = {
    "evaluate": (_TRAINING_KEYS, "trains nothing"),
    "generate": (_TRAINING_KEYS + _DATASET_KEYS, "without data.val and out answers one question"),
    "export": (
        _TRAINING_KEYS + _DATASET_KEYS + _RUNTIME_KEYS,
        "writes the model and its settings as they were trained",
    ),
}
_GROUPS = ("peft", "logger", "objective")
_OPEN_SECTIONS = (  # these accept keys that the schema does not list
    "trainer.callbacks.",
    "objective.",
    "data.chat_template_kwargs.",
    "model.image_processor.",
    "model.video_processor.",
    "first_stage.",
    "metrics.",
)


def check_no_ignored_keys(command: str, typed: Mapping[str, object]) -> None:
    """Raises a `UserError` if `command` would ignore one of the overrides in `typed`.

    A key that does not exist at all is left for the schema to report.
    """
    ignored, reason = _IGNORED_KEYS.get(command, ([], ""))
    if command == "evaluate" and "data.val" in typed:
        ignored = [*ignored, "data.train"]  # it is read only for its data.val_fraction
    if command == "generate" and "out" in typed:
        ignored, reason = _TRAINING_KEYS + _SCORING_KEYS, "only answers the records of data.val"
    known = key_types(RunConfig)
    if command == "evaluate" and typed.get("endpoint") is not None and not typed.get("baseline"):
        ignored, reason = [*ignored, *_LOCAL_MODEL_KEYS], "with endpoint= alone runs no model"
    for key, value in typed.items():
        if key.removeprefix("objective.") in TOOL_KEYS:  # it stands for a key of `generation`
            key = key.replace("objective.", "generation.")
        exists = key in known or key.startswith(_OPEN_SECTIONS)
        if key in _GROUPS:
            exists = value != "none"
        if exists and any(f"{key}.".startswith(f"{name}.") for name in ignored):
            hint = ": a LoRA run's adapters are found without it" if key.startswith("peft") else ""
            raise UserError(
                f"{key} does nothing in nemo-vlm-{command}, which {reason}. Leave it out{hint}."
            )
