"""Checks that a run resumes with the same settings and data that it started with.

Each checkpoint records two sets of settings. The *identity* defines the run (model, data, objective
and seed), and a change to it is an error. The *tuning* (optimizer and precision) may change, with a
warning.
"""

import dataclasses
import hashlib
import json
import logging
import shlex
from pathlib import Path
from typing import Any

from nemo_vlm.checkpoint.pretrained.sources import how_to_resume_without_base
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import as_dict
from nemo_vlm.config.migrations import advice_on_data_rules
from nemo_vlm.config.parts import PARTS, PartConfig
from nemo_vlm.config.run import RunConfig
from nemo_vlm.config.tools import LIMIT_KEYS
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.data.encoding.tokenizer import Tokenizer
from nemo_vlm.run_folder.secrets import without_secrets

logger = logging.getLogger(__name__)

FlatSettings = dict[str, Any]  # by dotted key, such as optim.lr
DataFiles = dict[str, dict[str, int]]  # by split, then by file: its number of usable records

BASE_WEIGHTS = "base weights"  # the identity's key for the fingerprint of the pretrained weights
_SPLITS = ("training", "validation")
_FREE_TO_CHANGE = (
    # Files may move, because the fingerprints identify their contents.
    *("model.pretrained", "model.vision.pretrained", "model.decoder.pretrained", "model.tokenizer"),
    *("data.train", "data.val", "data.media_root", "data.encoding"),
    # These change how a step is computed, but not its samples or their loss.
    *("data.packing", "data.pack_length", "data.share_prefixes"),
    *("model.compile", "model.attention_backend", "model.merge_adapters", "data.ignore"),
    *("model.vision.fp8", "model.decoder.fp8", "model.backend", "model.trust_remote_code"),
    *("data.num_workers", "data.prefetch_mb", "data.max_bad_fraction", "data.limits"),
    "data.columns.inherited",
    *(f"model.{part}.{field.name}" for part in PARTS for field in dataclasses.fields(PartConfig)),
)
_LAYER_KIND_KEYS = [f"model.{part}.{slot}" for part in PARTS for slot in ("mixer", "feed_forward")]
_FREE_FORM = ("data.chat_template_kwargs", "model.image_processor", "model.video_processor")
_MAX_CHANGES_SHOWN = 12
_MAX_FILES_SHOWN = 3


def input_fingerprints(train: Dataset, val: Dataset | None, tokenizer: Tokenizer) -> FlatSettings:
    """Returns hashes of the data and the tokenizer, keyed by the names that messages show."""
    return {
        "training data": train.fingerprint,
        "validation data": None if val is None else val.fingerprint,
        "sizes of the training images and texts": train.sizes_fingerprint,
        "sizes of the validation images and texts": None if val is None else val.sizes_fingerprint,
        # The full serialized tokenizer would change with library versions and on each save.
        "tokenizer's vocabulary": _digest(sorted(tokenizer.vocabulary().items())),
        "chat template": _digest(tokenizer.template.source),
    }


def data_files(train: Dataset, val: Dataset | None) -> DataFiles:
    """Returns the number of usable records in each training and validation file."""
    return {"training": train.files, "validation": {} if val is None else val.files}


def identity(config: RunConfig, fingerprints: dict[str, Any]) -> FlatSettings:
    """Returns the settings and fingerprints that must be equal for a run to resume.

    Args:
        config: The run's config.
        fingerprints: The hashes of the base weights, the data and the tokenizer.
    """
    plain = as_dict(config)
    settings = _flatten({key: plain[key] for key in ("model", "peft", "data", "seed")})
    if config.model.decoder.num_experts:  # its default depends on `pretrained`, which may change
        settings["model.decoder.moe_aux_loss_coeff"] = config.model.aux_loss_coeff
    kept = {key: value for key, value in settings.items() if key not in _FREE_TO_CHANGE}
    kept = {key: value for key, value in kept.items() if not key.startswith("data.limits.")}
    # The objective's arguments stay one value, so that adding or dropping one is a change too.
    objective = {f"objective.{key}": value for key, value in plain["objective"].items()}
    for key in LIMIT_KEYS:
        objective.pop(f"objective.{key}", None)
    objective.pop("objective.teacher", None)  # the teacher's fingerprint is compared instead
    if (teacher := config.objective.requirements.teacher) and config.objective._target_:
        arguments = config.objective.arguments.items()
        objective["objective.arguments"] = {k: v for k, v in arguments if v != teacher}
    return json.loads(json.dumps({**fingerprints, **kept, **objective}))  # as record.json stores it


def tuning(config: RunConfig) -> FlatSettings:
    """Returns the settings that may change on resume, with a warning that results will differ."""
    optim = _flatten(as_dict(config.optim), "optim.")
    return {
        **{key: value for key, value in optim.items() if key != "optim.offload"},
        "trainer.precision": config.trainer.precision,
        "model.merge_adapters": config.model.merge_adapters,
        "model.vision.fp8": config.model.vision.fp8,
        "model.decoder.fp8": config.model.decoder.fp8,
    }


def differences(before: FlatSettings, now: FlatSettings) -> list[str]:
    """Returns a line for each changed setting. Keys that only one side has are not compared."""
    return [
        f"{key}: was {_format_value(before[key])}, now {_format_value(value)}"
        for key, value in now.items()
        if before.get(key, value) != value
    ]


def check_same_identity(
    before: FlatSettings,
    now: FlatSettings,
    checkpoint: Path,
    config: RunConfig,
    files: tuple[DataFiles, DataFiles] = ({}, {}),
) -> None:
    """Raises a `UserError` that lists the changes, if a checkpoint belongs to a different run.

    Args:
        before: The identity in the checkpoint's record.
        now: The identity of the run that is starting.
        checkpoint: The checkpoint's folder.
        config: The config of the run that is starting.
        files: The `data_files` of the checkpoint and of this run, to name the changed files.
    """
    if (before.get("data.split_turns"), now.get("data.split_turns")) == (False, "auto"):
        # If `auto` splits any conversation, the data's fingerprints differ too.
        before = before | {"data.split_turns": "auto"}
    # If a text was recorded with a secret hidden, only the rest of it can be compared.
    hidden = identity(without_secrets(config), {})
    now = now | {key: value for key, value in hidden.items() if before.get(key) == value}
    changed = {key for key, value in now.items() if before.get(key, value) != value}
    lines = []
    for split in _SPLITS:
        records_key, sizes_key = f"{split} data", f"sizes of the {split} images and texts"
        old_files, new_files = (by_split.get(split) for by_split in files)
        if records_key in changed:
            lines.append(f"{records_key}: {_describe_file_changes(old_files, new_files or {})}")
        elif sizes_key in changed and not any(
            key.startswith(("data.", "model.")) for key in changed
        ):
            names = _format_files(new_files or {})
            lines.append(
                f"{sizes_key}: the same records, in {names}, now have different token counts"
            )
        changed -= {records_key, sizes_key}
    lines += differences(before, {key: now[key] for key in now if key in changed})
    if not lines:
        return
    if len(lines) > _MAX_CHANGES_SHOWN:
        lines[_MAX_CHANGES_SHOWN:] = [f"and {len(lines) - _MAX_CHANGES_SHOWN} more"]
    fixes = [
        "To resume it, undo these changes. To start a new run from its weights, use another "
        f"run_dir and model=auto model.pretrained={shlex.quote(str(checkpoint))}"
    ]
    fixes += advice_on_data_rules(before, config.data.rules_version)
    if (
        before[BASE_WEIGHTS] != now[BASE_WEIGHTS]
        and before["peft"] is None
        and not before["model.quantize"]
    ):
        parts = [part for part in ("vision", "decoder") if getattr(config.model, part).pretrained]
        fixes.append(how_to_resume_without_base(checkpoint.parents[1], parts))
    raise UserError(
        f"{checkpoint.parents[1]} holds a different run:\n"
        + "".join(f"  {line}\n" for line in lines)
        + "\n".join(fixes)
    )


def check_tuning(
    before: dict[str, Any], now: dict[str, Any], checkpoint: Path, finished: bool = False
) -> None:
    """Warns about changes to the tuning and the run's length, and raises if they cannot apply.

    Args:
        before: The checkpoint's record.
        now: The record of the run that is starting.
        checkpoint: The checkpoint's folder.
        finished: Whether the stored run has no steps left, so that a change would do nothing.
    """
    step, total = before["step"], now["total_steps"]
    if step > total:
        raise UserError(
            f"{checkpoint.parents[1]} has reached step {step}, and this run would end at {total}. "
            "Raise trainer.max_steps or trainer.max_epochs, or choose another run_dir."
        )
    changes = differences(before["tuning"], now["tuning"])
    if finished and changes:  # as when two trainings in one SLURM job get the same default run_dir
        raise UserError(
            f"{checkpoint.parents[1]} holds a finished run with other settings:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "Choose another run_dir for a new run, or raise trainer.max_steps to continue it."
        )
    if (old_total := before["total_steps"]) not in (None, total):
        changes.append(
            f"the length of the run and its schedule: was {old_total} steps, now {total}"
        )
    for change in changes:
        logger.warning("Since step %d was saved, this has changed: %s.", step, change)


def _describe_file_changes(before: dict[str, int] | None, now: dict[str, int]) -> str:
    """Describes how the files of one split differ, given each file's number of records."""
    if before is None:  # the checkpoint does not list its files
        return f"is now {_format_files(now)}, which is not what the run began with"
    if before == now:
        return f"the records or their order have changed in {_format_files(now)}"
    removed, added = (
        dict(sorted(a.items() - b.items())) for a, b in ((before, now), (now, before))
    )
    change = f"was {_format_files(removed)}, now {_format_files(added)}"
    if unchanged := len(before) - len(removed):
        return f"beside {unchanged:,} other file(s), {change}"
    return change


def _format_files(files: dict[str, int]) -> str:
    named = [f"{path} ({count:,} records)" for path, count in files.items()]
    if len(named) > _MAX_FILES_SHOWN:
        rest = list(files.values())[_MAX_FILES_SHOWN:]
        named[_MAX_FILES_SHOWN:] = [f"{len(rest):,} more ({sum(rest):,} records)"]
    return " and ".join(named) or "none"


def _flatten(tree: dict[str, Any], prefix: str = "") -> FlatSettings:
    """Returns nested settings by dotted key, with an entry for each section too."""
    flat: FlatSettings = {}
    for key, value in tree.items():
        # Free-form settings stay one value, so that adding or dropping one is a change too.
        if isinstance(value, dict) and f"{prefix}{key}" not in _FREE_FORM:
            # The entry detects a section that became null, or a layer kind with other keys.
            flat[f"{prefix}{key}"] = (
                sorted(value) if f"{prefix}{key}" in _LAYER_KIND_KEYS else "set"
            )
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _format_value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:37]}..."
