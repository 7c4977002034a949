"""Upgrades files that earlier versions stored, so that other modules see only the current form.

Each stored file is written through `with_version` and read through its `upgrade_*` function here.
Those functions take the parsed content, may modify it, and return it without the version key.

| Version | What changed |
|---|---|
| 1 | The format of release 0.1.0. It gained fields over time, so any of those may be missing. |
| 2 | A checkpoint may hold the frozen adapter of an earlier run. |
| 3 | Each file records its version, and the built-in layer kinds have short names. |

In versions 1 and 2 only a checkpoint's manifest has a version, so other files count as version 1.

To change a format, raise `FORMAT_VERSION`, add an `if version < N` step to each function that is
affected, and add a run of the new version to tests/stored_runs/. The values below describe what
was stored in the past, so do not update them when the package renames things.

Terms:
    Data rules: How records become training samples and are split into training and validation
        data. `data.rules_version` selects them, so that an older run resumes on the same samples.
    origin.json: The file in a checkpoint that names the pretrained weights its run started from.
    `identity`: The settings, by dotted key, that must be unchanged for a run to resume. A
        checkpoint stores them in record.json.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nemo_vlm.config.errors import UserError

FORMAT_VERSION = 3
VERSION_KEY = "format_version"

Stored = dict[str, Any]

_PARTS = ("vision", "connector", "decoder")
_LAYER_SLOTS = [(part, slot) for part in _PARTS for slot in ("mixer", "feed_forward")]
_LAYER_KINDS = {
    "nemo_vlm.config.layers.AttentionSpec": "attention",
    "nemo_vlm.config.layers.MLPSpec": "mlp",
    "nemo_vlm.config.experts.MoESpec": "moe",
    "nemo_vlm.config.gated_delta_net.GatedDeltaNetSpec": "gated_delta_net",
    "nemo_vlm.config.gemma4_layers.Gemma4AttentionSpec": "gemma4_attention",
    "nemo_vlm.config.gemma4_layers.Gemma4FeedForwardSpec": "gemma4_feed_forward",
}
_FAMILIES_WITH_VIDEO_PROCESSOR = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    "smolvlm2",
)


def with_version(content: Stored) -> Stored:
    """Returns a copy of `content` that is marked with the current format version."""
    return {VERSION_KEY: FORMAT_VERSION} | content


def check_version(version: object, path: object) -> None:
    """Raises a `UserError` unless this release can read `version`. `path` names the file."""
    if type(version) is not int or version < 1:
        raise UserError(f"{path} has an invalid {VERSION_KEY}, {version!r}. Restore the file.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this nemo-vlm reads up to version "
            f"{FORMAT_VERSION}. Upgrade nemo-vlm."
        )


def upgrade_config(settings: Stored, file: Path) -> Stored:
    """Upgrades the config.yaml of a run or a checkpoint.

    A key that is still missing afterwards takes its value from conf/config.yaml.
    """
    if _pop_version(settings, file) < 3:
        model, data = _mapping(settings, "model"), settings.setdefault("data", {})
        _rename_layer_kinds(model)
        model.setdefault("merge_adapters", True)
        if isinstance(data, dict):
            data.setdefault("split_turns", False)
            if data.get("box_format") is None:  # older runs ignored unknown record keys
                data["ignore"] = ["*"]
            _fill_data_defaults(data, model.get("family"))
    return settings


def upgrade_user_settings(settings: Stored) -> Stored:
    """Upgrades the settings from the command line and from `experiment=` files.

    Such a file may be a stored config.yaml or written by hand, so missing keys stay unset. A run
    that resumes gets their values from `settings_kept_on_resume`.
    """
    _pop_version(settings, "The experiment's file")
    _rename_layer_kinds(_mapping(settings, "model"))  # the docs of 0.1.0 show the old names
    return settings


def settings_kept_on_resume(stored: Stored, objective: str | None) -> Stored:
    """Returns a run's values for the settings whose defaults have changed between releases.

    They replace the current defaults when the run resumes, so that its command still works.

    Args:
        stored: The run's upgraded config.yaml, as plain values.
        objective: The `objective.type` that the resuming command asks for.
    """
    model, data = stored["model"], stored["data"]
    model_keys = ("tiled_image_size", "do_image_splitting", "merge_adapters")
    kept = {
        "model": {key: model[key] for key in model_keys},
        "data": {key: data[key] for key in ("video_sampling", "box_format", "rules_version")},
    }
    if model["family"] == "composed":  # SigLIP's was once "bilinear_aligned"
        kept["model"]["vision"] = {
            "position_interpolation": model["vision"]["position_interpolation"]
        }
    if model["quantize"] in ("nf4", "fp4"):
        kept["model"]["int8_parts"] = model["int8_parts"] or []
    if "*" in data["ignore"]:
        kept["data"]["ignore"] = ["*"]
    if data["rules_version"] == 1:
        kept["data"]["split_turns"] = data["split_turns"]
        if objective == stored["objective"]["type"] == "distill":
            kept["objective"] = {"beta": stored["objective"]["beta"]}
            kept["optim"] = {"lr": stored["optim"]["lr"]}
    return kept


def drop_old_data_rules(inherited: Stored) -> None:
    """Removes a run's data rules from the data settings that a later run inherits from it.

    Under rules version 1, `split_turns=false` was the default and not a choice, so it goes too.
    """
    if inherited.pop("rules_version", None) == 1 and not inherited.get("split_turns"):
        inherited.pop("split_turns", None)


def upgrade_checkpoint_record(record: Stored, file: Path) -> Stored:
    """Upgrades a checkpoint's record.json.

    What was not recorded and cannot be inferred is not compared on resume: `total_steps` is then
    None, `files` is empty, and `identity` lacks the key.
    """
    if _pop_version(record, file) < 3:
        record = {"total_steps": None, "files": {}, "since_best": {}, "replaceable": False} | record
        record["identity"] = _upgrade_identity(record.get("identity", {}))
    return record


def advice_on_data_rules(identity: Stored, rules_version: int | None) -> list[str]:
    """Returns advice for a rejected resume, if the run predates the data rules now in use."""
    if "data.rules_version" in identity or rules_version in (None, 1):
        return []
    return ["To read the data as its release did, set data.rules_version=1 data.split_turns=false."]


def upgrade_training_state(state: Stored, file: Path) -> Stored:
    """Upgrades a checkpoint's common.pt, which holds all training state but the sharded tensors."""
    if _pop_version(state, file) < 3:
        state.setdefault("metrics", {})
        if "guards" in state:  # a checkpoint of weights alone has none
            state["guards"].setdefault("steps_without_signal", 0)
        for log_probs in state.get("reference", {}).values():  # DPO's, for each split
            log_probs.setdefault("pairs", None)  # the fingerprint of the data is unknown
    return state


def upgrade_origin(
    origin: Stored, file: Path, get_pretrained_names: Callable[[], Mapping[Any, str]]
) -> Stored:
    """Upgrades a checkpoint's origin.json.

    Args:
        origin: The file's content, or {} if there is no such file.
        file: The file's path.
        get_pretrained_names: Returns each part's `pretrained` setting from the checkpoint's
            config. It is called only if the file lacks them.
    """
    if _pop_version(origin, file) < 3:
        origin = dict.fromkeys(("fingerprint", "dtypes", "transposed")) | {"untrained": 0} | origin
        for part, location in origin.setdefault("sources", {}).items():
            if "reference" not in location:  # such a run kept no copy of its base model either
                location["reference"] = get_pretrained_names()[part]
                folder = Path(location["folder"])
                earlier = folder.parent / "checkpoints/earlier-hf"  # hf/ before it was replaced
                if folder.name == "hf" and earlier.is_dir():
                    location["folder"] = location["address"] = str(earlier)
    return origin


def upgrade_export_record(record: Stored, file: Path, family: str | None) -> Stored:
    """Upgrades an export's nemo_vlm.json. The model's `family` decides its video sampling."""
    if _pop_version(record, file) < 3:
        record.setdefault("replaceable", False)
        if data := _mapping(record, "data"):
            _fill_data_defaults(data, family)
    return record


def upgrade_exported_config(config: Stored, file: Path) -> Stored:
    """Upgrades the config.json of an export in our own format, which holds `model` settings."""
    if _pop_version(config, file) < 3:
        _rename_layer_kinds(_mapping(config, "model"))
    return config


def upgrade_run_record(record: Stored, file: Path) -> Stored:
    """Upgrades a run folder's run.json, whose fields are the same in every version so far."""
    _pop_version(record, file)
    return record


def upgrade_generate_settings(settings: Stored, file: Path) -> Stored:
    """Upgrades the settings that nemo-vlm-generate stores beside its `out` file."""
    if _pop_version(settings, file) < 3:
        settings.setdefault("model.int8_parts", [])  # every quantized part had four bits
        settings.setdefault("data.format", None)
    return {"generation.json_schema": None, "generation.stop": []} | settings


def _pop_version(content: Stored, path: object) -> int:
    """Removes, validates and returns the format version, which defaults to 1."""
    version = content.pop(VERSION_KEY, 1)
    check_version(version, path)
    return version


def _upgrade_identity(identity: Stored) -> Stored:
    """Renames layer kinds, and adds the settings that were fixed before they became keys."""
    is_four_bit = identity.get("model.quantize") in ("nf4", "fp4")
    implied: Stored = {
        "model.quantize": None,
        "model.int8_parts": [] if is_four_bit else None,
        "peft.new_adapter": True,
        "objective.type": "sft",
        "data.chat_template_kwargs": {},
        "data.split_turns": False,
        "data.format": None,
        "data.augment": None,
    }
    for part, slot in _LAYER_SLOTS:
        implied[f"model.{part}.{slot}"] = None
        if (target := identity.get(key := f"model.{part}.{slot}._target_")) in _LAYER_KINDS:
            identity[key] = _LAYER_KINDS[target]
    return implied | identity


def _fill_data_defaults(data: Stored, family: object) -> None:
    """Sets the unset data settings to the behaviour from before each one existed."""
    defaults: Stored = {"box_format": "markup", "rules_version": 1}
    if family in _FAMILIES_WITH_VIDEO_PROCESSOR:
        defaults["video_sampling"] = "fill"
    data.update({key: value for key, value in defaults.items() if not data.get(key)})


def _rename_layer_kinds(model: Stored) -> None:
    """Replaces the import paths that the built-in layer kinds once had with their short names."""
    for part, slot in _LAYER_SLOTS:
        kind = _mapping(_mapping(model, part), slot)
        if name := _LAYER_KINDS.get(str(kind.get("_target_")).replace(":", ".")):
            kind["_target_"] = name


def _mapping(content: Stored, key: str) -> Stored:
    """Returns `content[key]` if it is a mapping, or else {}. The schema reports a wrong type."""
    value = content.get(key)
    return value if isinstance(value, dict) else {}
