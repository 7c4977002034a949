"""Turns the settings that a user gave into a complete, validated `RunConfig`.

Each key takes its value from the first of these that sets it:

1. `given`: the command line, the chosen config groups and the experiment's file.
2. `stored`: a resumed run's values for the few keys whose defaults have changed since.
3. `implied`: the pretrained model's architecture, and the data settings it was trained with.
4. `defaults`: those of the objective, of LoRA and of the family, and last conf/config.yaml.
"""

import copy
import logging
import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from nemo_vlm.checkpoint.pretrained.agreement import (
    check_family_and_classes,
    check_matches_checkpoint,
)
from nemo_vlm.checkpoint.pretrained.lineage import pin_base
from nemo_vlm.checkpoint.pretrained.new_tokens import continued_tokens, resolve_new_tokens
from nemo_vlm.checkpoint.pretrained.settings import lora_settings, resumed_settings, source_settings
from nemo_vlm.checkpoint.pretrained.sources import (
    ModelNotFound,
    NotOnHub,
    how_to_resume_without_base,
    newest_checkpoint,
)
from nemo_vlm.config.checks import check_config
from nemo_vlm.config.compose import Composer
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.files import CONF, as_dict, overlay, packaged_settings
from nemo_vlm.config.hub import pin_commits
from nemo_vlm.config.layout_checks import check_layout
from nemo_vlm.config.migrations import drop_old_data_rules
from nemo_vlm.config.model import FOUR_BITS, SPARED_FOUR_BITS, ModelConfig
from nemo_vlm.config.objective import ObjectiveConfig
from nemo_vlm.config.parts import PARTS
from nemo_vlm.config.paths import default_cache_dir, default_run_dir, resolve_paths
from nemo_vlm.config.run import RunConfig
from nemo_vlm.config.schema import Settings, build, check_partial
from nemo_vlm.config.spellings import normalize, section
from nemo_vlm.config.tools import apply_tool_defaults
from nemo_vlm.models.registry import RULES, media_rules
from nemo_vlm.models.transformers.spec import processor_prompting
from nemo_vlm.planning.shapes import check_adapters
from nemo_vlm.planning.stages import plan_stages

logger = logging.getLogger(__name__)

_COMMANDS_WITHOUT_MODEL = ("export", "check-data", "plan")
_TRAINING_COMMANDS = ("train", "verify")
_INFERENCE_COMMANDS = ("evaluate", "generate", "export")
# For these keys a null that the user wrote means "none", and not "unset".
_NULL_TURNS_OFF = {
    "checkpoint": ("every_n_steps", "every_minutes", "keep_best"),
    "data": ("prompt", "system", "chat_template"),
}
FIRST_STAGE = "first_stage"  # the config key, and the name of that stage's folder in run_dir
_STAGE_KEYS = (  # the keys, or key prefixes, that `first_stage` may set
    *("model.freeze", "peft", "optim.", "data.", "checkpoint.every_n_steps"),
    *("trainer.max_steps", "trainer.max_epochs", "trainer.val_check_interval"),
)
_WANDB_VARIABLES = {
    "project": "WANDB_PROJECT",
    "entity": "WANDB_ENTITY",
    "name": "WANDB_NAME",
    "group": "WANDB_RUN_GROUP",
    "mode": "WANDB_MODE",
}


def load_config(overrides: Sequence[str], command: str = "train") -> RunConfig:
    """Returns the config that `nemo-vlm-<command> <overrides>` would run with.

    Args:
        overrides: `key=value` strings, as on the command line.
        command: The command whose defaults and checks apply, such as `train` or `evaluate`.
    """
    composer = Composer(command)
    settings = composer.settings(composer.translate(overrides))
    command_keys = set(packaged_settings(composer.config_name)) - {
        field.name for field in fields(RunConfig)
    }
    return resolve({key: settings[key] for key in settings if key not in command_keys}, command)


def resolve(settings: Settings, command: str) -> RunConfig:
    """Fills in what `settings` leaves unset, and validates the result.

    Args:
        settings: The nested settings that the user gave. They are not modified.
        command: The command whose defaults and checks apply.
    """
    command, given = command.replace("_", "-"), copy.deepcopy(settings)
    apply_tool_defaults(given, is_inference=command in _INFERENCE_COMMANDS)
    normalize(given)
    check_partial(RunConfig, given)
    resolve_paths(given)
    model, run_dir = section(given, "model"), Path(given.get("run_dir") or default_run_dir(command))
    if resumed := command == "train" and newest_checkpoint(run_dir):
        pin_base(model, resumed)
    pin_commits(section(given, "data"), run_dir / "config.yaml" if resumed else None)
    try:
        implied = _implied_settings(model, command) if _pretrained_parts(model) else {}
    except ModelNotFound as error:
        if not resumed or given.get("peft") or model.get("quantize"):
            raise
        parts = [part for part in PARTS if section(model, part).get("pretrained")]
        raise ModelNotFound(f"{error}\n{how_to_resume_without_base(run_dir, parts)}") from None
    check_family_and_classes(model, section(implied, "model"))
    if section(given, "peft").get("new_adapter") is False and command not in _INFERENCE_COMMANDS:
        implied["peft"] = lora_settings(model.get("pretrained"), model.get("backend") or "auto")
        implied["model"]["add_tokens"] = continued_tokens(
            model["pretrained"], model.get("backend") or "auto"
        )
    _inherit_quantization(given, implied, command)
    # Only an evaluation of a run's held-out split needs the data rules that the run had.
    if command != "evaluate" or not section(given, "data").get("val_fraction"):
        drop_old_data_rules(section(implied, "data"))
    known = _merge_first_set(given, implied)
    defaults = _defaults(known, command)
    objective = section(known, "objective").get("type")
    stored = resumed_settings(run_dir, known["model"]["family"], objective) if resumed else {}
    merged = _merge_first_set(given, stored, implied, defaults)
    _keep_explicit_choices(given, merged)
    _mark_inherited_columns(given, merged)
    _choose_int8_parts(model, merged["model"])
    trains = command not in _INFERENCE_COMMANDS
    resolve_new_tokens(merged["model"], section(implied, "model"), trains, resumed or None)
    if command == "generate" and not section(given, "data").get("global_batch_size"):
        ranks = merged["trainer"]["devices"] * merged["trainer"]["num_nodes"]
        merged["data"]["global_batch_size"] *= max(ranks, 1)  # answers do not depend on it
    config = build(RunConfig, merged)
    if command not in _INFERENCE_COMMANDS:
        config = replace(config, objective=config.objective.load())
        config.objective.check_config(config)
    elif command == "evaluate":  # it computes the objective's loss
        config = replace(config, objective=config.objective.load())
        require(
            not config.objective.needs_training_run,
            "nemo-vlm-evaluate scores answers against the data's, not objective="
            f"{config.objective.type}. Set objective=sft, and for pairs "
            "data.columns.answer=chosen.",
        )
    needs = config.objective.requirements
    if implied:
        as_published = build(ModelConfig, _published_model(merged, implied, defaults), "model")
        check_matches_checkpoint(config.model, as_published)
    check_config(
        config,
        training=command in _TRAINING_COMMANDS,
        runs_model=command not in _COMMANDS_WITHOUT_MODEL,
    )
    _check_deepstack_layers(config.model, implied)
    if not config.model.uses_transformers:  # whose layers are known only once torch is imported
        check_adapters(config.model, config.peft)
    require(
        not config.model.uses_transformers or config.model.tokenizer == config.model.pretrained,
        "model.tokenizer needs a native model. Here the checkpoint's processor has the tokenizer, "
        "so remove it.",
    )
    media_rules(config.model, config.data)  # raises for media limits that the family lacks
    if command not in _COMMANDS_WITHOUT_MODEL:
        plan_stages(config)
    if needs.teacher is not None and command != "export":
        _check_teacher(config, runs_model=command not in _COMMANDS_WITHOUT_MODEL)
    if config.first_stage and command == "train" and not resumed:
        first_stage_config(config)  # reports that stage's errors before any training
    return config


def teacher_config(config: RunConfig) -> RunConfig:
    """Returns the config of the objective's frozen teacher, in the student's parallel layout."""
    teacher = config.objective.requirements.teacher
    if not teacher:  # `nemo-vlm-verify` has scaled the student down
        return config.for_teacher(config.model)
    student, model = config.model, dict[str, Any](pretrained=teacher)
    if student.uses_transformers:  # it gets the inputs that the student's processor made
        model |= {"backend": "transformers", "trust_remote_code": student.trust_remote_code}
        model |= {key: getattr(student, key) for key in ("image_processor", "video_processor")}
    settings = {"model": model, "logger": {"type": "none"}}
    return config.for_teacher(resolve(settings, "export").model)


def first_stage_config(config: RunConfig) -> RunConfig:
    """Returns the config of the stage that runs first: `config` with `first_stage` applied."""
    changes, settings = copy.deepcopy(config.first_stage), as_dict(config)
    for name in changes:
        for key in [f"{name}.{child}" for child in section(changes, name)] or [name]:
            require(
                key.startswith(_STAGE_KEYS),
                f"first_stage.{key} cannot differ between the stages. These can: "
                f"{', '.join(name.rstrip('.') for name in _STAGE_KEYS)}.",
            )
    if section(changes, "trainer").get("max_epochs"):
        settings["trainer"]["max_steps"] = None
    if section(changes, "trainer").get("max_steps"):
        settings["trainer"]["max_epochs"] = None
    folder = Path(config.run_dir, FIRST_STAGE)
    if newest_checkpoint(folder):  # the stage resumes, with its stored commits and data rules
        for source in (*settings["data"]["train"], *settings["data"]["val"]):
            source["commit"] = None
        settings["data"]["rules_version"] = None
    settings["checkpoint"]["export"] = False
    try:
        return resolve(
            overlay(settings, changes) | {"run_dir": str(folder), FIRST_STAGE: {}}, "train"
        )
    except UserError as error:
        raise UserError(f"first_stage: {error}") from None


def _check_teacher(config: RunConfig, runs_model: bool) -> None:
    """Raises unless the teacher gets the same visual tokens as the student, and fits its layout."""

    def tokenization(run: RunConfig) -> tuple[Any, ...]:
        if run.model.uses_transformers:
            return (processor_prompting(run.model, config.data).processed_example(),)
        rules, vision = media_rules(run.model, config.data), run.model.vision
        sizes = vision.patch_size, vision.temporal_patch_size, run.model.tokens_per_second
        return type(rules), rules.place_image((640, 480)), sizes

    require(config.objective.requirements.teacher, "objective.teacher is empty. Name a model.")
    try:
        teacher = teacher_config(config)
        require(
            tokenization(teacher) == tokenization(config),
            "It cuts images into other tokens than the student does. Choose one of its family.",
        )
        if runs_model:
            check_layout(teacher, training=False)
    except UserError as error:
        raise UserError(f"objective.teacher: {error}") from None


def _implied_settings(model: Settings, command: str) -> Settings:
    """Returns the pretrained model's settings. Offline, a plan uses the preset's sizes instead."""
    try:
        return source_settings(model)
    except NotOnHub:
        if command != "plan" or not (
            model.get("pretrained") and section(model, "decoder").get("hidden_size")
        ):
            raise
    logger.warning("Could not download %s. Planning with the preset's sizes.", model["pretrained"])
    return {}


def _inherit_quantization(given: Settings, implied: Settings, command: str) -> None:
    """Keeps the pretrained model's quantization in `implied` only for parts that stay frozen."""
    model, given_model = section(implied, "model"), section(given, "model")
    parts = model.pop("quantize_parts", PARTS)
    if command not in ("evaluate", "generate"):
        peft = _merge_first_set(given.get("peft"), implied.get("peft"))
        parts = [part for part in parts if peft and part not in peft.get("train_in_full", ())]
    if not parts or given_model.get("quantize_parts"):
        model.pop("int8_parts", None)
    if not parts or given_model.get("quantize", True) is None:
        model.pop("quantize", None)
    elif model.get("quantize"):
        model["quantize_parts"] = list(parts)


def _choose_int8_parts(given: Settings, model: Settings) -> None:
    """Defaults to four bits in only the decoder, unless the user or a stored run chose parts."""
    if model.get("quantize") not in FOUR_BITS:
        model["int8_parts"] = given.get("int8_parts")
    elif model.get("int8_parts") is None:
        model["int8_parts"] = [] if given.get("quantize_parts") else list(SPARED_FOUR_BITS)


def _pretrained_parts(model: Settings) -> list[str]:
    return [
        part for part in PARTS if model.get("pretrained") or section(model, part).get("pretrained")
    ]


def _published_model(merged: Settings, implied: Settings, defaults: Settings) -> Settings:
    """Returns the model's settings without the user's changes to its pretrained parts."""
    published = _merge_first_set(implied, defaults)["model"]
    pretrained = _pretrained_parts(merged["model"])
    return published | {part: merged["model"][part] for part in PARTS if part not in pretrained}


def _defaults(known: Settings, command: str) -> Settings:
    """Returns the defaults that apply to the `known` settings. The most specific source wins."""
    model = section(known, "model")
    if not model.get("family"):
        raise UserError(
            "model=auto takes its architecture from a checkpoint. Add model.pretrained= with a "
            "hub id, a Hugging Face folder or a run folder."
        )
    if known.get("peft") and not set(packaged_settings("peft/lora")) - {"modules"} <= set(
        known["peft"]
    ):
        raise UserError(f"peft.{next(iter(known['peft']))} does nothing alone. Add peft=lora.")
    from_scratch = not _pretrained_parts(model)
    objective = build(ObjectiveConfig, known.get("objective") or {}, "objective")
    objective_defaults: Settings = {}
    if command not in _INFERENCE_COMMANDS:  # those must not run a custom objective's code
        objective = objective.load()
        objective_defaults = objective.config_defaults(lora=bool(known.get("peft")))
    needs = objective.requirements
    fits_digits = needs.records not in ("pairs", "feedback") and needs.validation_loss
    applies = {
        "experiment/digits": from_scratch
        and fits_digits
        and not section(known, "data").get("train"),
        "defaults/lora": bool(known.get("peft")),
        "defaults/scratch": from_scratch,
        f"family/{model['family']}": (CONF / f"family/{model['family']}.yaml").exists(),
        "config": True,
    }
    computed: Settings = {
        "model": {"vision": {}, "decoder": {}},
        "run_dir": default_run_dir(command),
        "cache_dir": default_cache_dir(),
    }
    if rules := RULES.get(model["family"]):
        # A run stores these, so that new defaults in a later release do not change the run.
        computed["data"] = {
            "box_format": rules.box_format,
            "rules_version": 2,
            "video_sampling": "processor" if rules.has_video_processor else None,
        }
    if section(known, "logger").get("type") == "wandb":
        variables = _WANDB_VARIABLES.items()
        computed["logger"] = {key: os.environ.get(name) or None for key, name in variables}
    defaults = _merge_first_set(
        objective_defaults,
        *(packaged_settings(name) for name in applies if applies[name]),
        computed,
    )
    normalize(defaults)
    return defaults


def _keep_explicit_choices(given: Settings, merged: Settings) -> None:
    """Changes the defaults in `merged` that would override or contradict what the user gave."""
    for name, keys in _NULL_TURNS_OFF.items():
        merged[name] |= {key: value for key, value in section(given, name).items() if key in keys}
    # Template variables add to inherited ones. A null removes one; a bare null or {} removes all.
    if "chat_template_kwargs" in section(given, "data"):
        added = section(given, "data", "chat_template_kwargs")
        kwargs = merged["data"]["chat_template_kwargs"] | added if added else {}
        merged["data"]["chat_template_kwargs"] = {k: v for k, v in kwargs.items() if v is not None}
    budget, data = section(given, "data").get("max_pixels"), merged["data"]
    for key in ("min_pixels", "video_max_pixels"):
        if budget and data[key] and given["data"].get(key) is None:
            data[key] = min(data[key], budget)
    trainer = merged["trainer"]
    if section(given, "trainer").get("max_epochs") is not None:
        trainer["max_steps"] = given["trainer"].get("max_steps")
    if trainer["max_steps"] is not None:
        trainer["max_epochs"] = None
    if section(given, "optim").get("warmup_ratio") is not None:
        merged["optim"]["warmup_steps"] = given["optim"].get("warmup_steps")


def _mark_inherited_columns(given: Settings, merged: Settings) -> None:
    """Marks the column names from an earlier run, which apply only to files that have them."""
    chosen, columns = section(given, "data", "columns"), merged["data"]["columns"]
    if inherited := [key for key, name in columns.items() if name and chosen.get(key) is None]:
        columns["inherited"] = list(dict.fromkeys([*(chosen.get("inherited") or ()), *inherited]))


def _check_deepstack_layers(model: ModelConfig, implied: Settings) -> None:
    """Raises for DeepStack layers that no connector reads, unless they come with the encoder."""
    inherited = section(implied, "model", "vision").get("deepstack_layers") or ()
    if model.vision.deepstack_layers not in (model.taps, tuple(inherited)):
        raise UserError(
            "model.vision.deepstack_layers does nothing without a merger. Remove it, or use "
            "model/connector=merger."
        )


def _merge_first_set(*layers: Any) -> Any:
    """Merges nested mappings key by key. The first value that is not None wins."""
    present = [layer for layer in layers if layer is not None]
    if not present or not isinstance(present[0], dict):
        return present[0] if present else None
    mappings = [layer for layer in present if isinstance(layer, dict)]
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return {key: _merge_first_set(*(mapping.get(key) for mapping in mappings)) for key in keys}
