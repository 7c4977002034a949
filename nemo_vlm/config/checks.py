"""Rejects settings that have the right types but cannot work, or would have no effect."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from nemo_vlm.config.backend_checks import check_backend
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.json_schema import check_schema
from nemo_vlm.config.layout_checks import check_layout
from nemo_vlm.config.model import FOUR_BITS
from nemo_vlm.config.model_checks import check_model, check_recompute
from nemo_vlm.config.objective_checks import check_objective
from nemo_vlm.config.run import DataConfig, GenerationConfig, LoggerConfig, LoraConfig, RunConfig

# Every number must be above 0, unless its key or one of its sections is in the next two sets.
_MAY_BE_ZERO = {
    "seed",
    "answer_index",
    "add_token_ids",
    "image_size",
    "center_crop",
    "position_table_size",
    "num_register_tokens",
    "full_attention_layers",
    "deepstack_layers",
    "sliding_window_layers",
    "mrope_section",
    "moe_aux_loss_coeff",
    "image_mean",
    "num_workers",
    "max_bad_fraction",
    "val_generate_samples",
    "pipeline_num_layers",
    "lr",
    "lr_scale",
    "min_lr",
    "weight_decay",
    "clip_grad",
    "warmup_steps",
    "warmup_ratio",
    "temperature",
    "top_k",
}
_BELOW_ONE = {
    "dropout",
    "hidden_dropout",
    "attention_dropout",
    "ffn_dropout",
    "betas",
    "val_fraction",
}
_AT_MOST_ONE = {"max_bad_fraction", "top_p", "warmup_ratio", "rotary_percent", "center_crop"}


def check_config(config: RunConfig, *, training: bool, runs_model: bool) -> None:
    """Raises a `UserError` for the first setting that is out of range or conflicts with another.

    Args:
        config: The config to check.
        training: Whether the command trains, so that the optimizer and trainer are checked too.
        runs_model: Whether the command runs the model, so that the parallel layout is checked too.
    """
    for key, number in _numbers(config, ""):
        _check_range(key, number)
    check_backend(config)
    if not config.model.uses_transformers:
        check_model(config.model)
    check_recompute(config.model)
    _check_data(config.data)
    _check_generation(config.generation)
    _check_logger(config.logger)
    _check_peft(config.peft)
    _check_memory(config)
    check_objective(config)
    if runs_model:
        check_layout(config, training=training)
    if training:
        _check_training(config)


def _numbers(value: Any, key: str) -> Iterator[tuple[str, float]]:
    """Yields each number in a config dataclass, with its dotted key."""
    if is_dataclass(value):
        for field in fields(value):
            yield from _numbers(getattr(value, field.name), f"{key}.{field.name}".lstrip("."))
    elif isinstance(value, tuple):
        for item in value:
            yield from _numbers(item, key)
    elif type(value) in (int, float):
        yield key, value


def _check_range(key: str, number: float) -> None:
    names = set(key.split("."))
    if names & _BELOW_ONE:
        require(0 <= number < 1, f"{key} must be at least 0 and below 1, not {number}.")
    elif names & _MAY_BE_ZERO:
        require(number >= 0, f"{key} must be at least 0, not {number}.")
    else:
        require(number > 0, f"{key} must be above 0, not {number}.")
    if names & _AT_MOST_ONE:
        require(number <= 1, f"{key} must be at most 1, not {number}.")


def _check_data(data: DataConfig) -> None:
    require(data.rules_version in (None, 1, 2), "data.rules_version must be 1 or 2.")
    require(
        not (data.val and data.val_fraction),
        "data.val and data.val_fraction both choose the validation data. Set only one.",
    )
    require(
        (data.pack_length or 0) <= data.seq_length,
        f"data.pack_length ({data.pack_length}) is above data.seq_length ({data.seq_length}), "
        "the most tokens in a pack. Lower it, or leave it unset.",
    )
    if data.min_pixels and data.max_pixels:
        require(
            data.min_pixels <= data.max_pixels,
            f"data.min_pixels ({data.min_pixels}) is above data.max_pixels ({data.max_pixels}). "
            "Lower the first or raise the second.",
        )
    try:
        codecs.lookup(data.encoding or "utf-8")
    except LookupError:
        raise UserError(
            f"data.encoding: there is no encoding {data.encoding!r}. Use a name such as cp1252."
        ) from None


def _check_generation(generation: GenerationConfig) -> None:
    for name, is_set in (("top_p", generation.top_p < 1), ("top_k", generation.top_k > 1)):
        require(
            generation.temperature or not is_set,
            f"generation.{name} does nothing while generation.temperature is 0, which always "
            "takes the most likely token. Set a temperature such as 0.7.",
        )
    require(all(generation.stop), "generation.stop has an empty string. Remove it.")
    require(
        not any(re.fullmatch(r"(\\[nrt])+", stop) for stop in generation.stop),
        "generation.stop has a backslash and a letter, where a line break or a tab is probably "
        r"""meant. Write it as JSON: generation.stop='["\n"]'""",
    )
    if generation.json_schema is not None:
        require(
            not generation.stop,
            "generation.stop could end an answer inside its JSON, and generation.json_schema "
            "already ends it after the JSON. Set only one.",
        )
        check_schema(generation.json_schema)


def _check_logger(logger: LoggerConfig) -> None:
    for name in (field.name for field in fields(logger) if field.name not in ("type", "also")):
        require(
            logger.type == "wandb" or getattr(logger, name) in (None, False),
            f"logger.{name} does nothing with logger={logger.type}. Drop it, or use logger=wandb.",
        )


def _check_peft(peft: LoraConfig | None) -> None:
    if not peft:
        return
    require(peft.parts, "peft.parts is empty, so LoRA would adapt nothing. Name a part.")
    require(peft.modules != (), "peft.modules is empty. Name a layer, or leave it unset for all.")
    for part in peft.parts:
        require(
            part not in peft.train_in_full,
            f"The {part} is in both peft.parts and peft.train_in_full. Keep it in one.",
        )


def _check_memory(config: RunConfig) -> None:
    model, memory = config.model, config.memory
    require(
        memory.fit or memory.limit_gb is None,
        "memory.limit_gb does nothing with memory.fit=false. Remove one of them.",
    )
    require(
        model.quantize_parts is None or (model.quantize and model.quantize_parts),
        "model.quantize_parts must name a part, and needs model.quantize=nf4 or int8.",
    )
    require(
        not model.int8_parts or model.quantize in FOUR_BITS,
        "model.int8_parts does nothing without model.quantize=nf4 or fp4. Remove it.",
    )
    for part, stack in model.stacks.items():
        require(
            not (stack in model.fp8_stacks and part in config.quantized_parts),
            f"model.quantize and {stack.key}.fp8 would round the same weights twice. Choose one.",
        )


def _check_training(config: RunConfig) -> None:
    # Without quantize_parts, quantization must at least cover the decoder, the largest part.
    for part in (config.model.quantize_parts or ("decoder",)) if config.model.quantize else ():
        fix = "Take it out of peft.train_in_full" if config.peft else "Add peft=lora, or freeze it"
        require(
            part not in config.trained_in_full,
            f"model.quantize cannot apply to the {part}, which is trained in full: rounding a "
            f"weight to so few bits would undo each update. {fix}, or name other parts in "
            "model.quantize_parts.",
        )
    require(
        config.trained_parts,
        "model.freeze names every part, so nothing would be trained. Take one out.",
    )
    for part in config.model.freeze:
        require(
            not config.peft or part not in (*config.peft.parts, *config.peft.train_in_full),
            f"model.freeze names the {part}, but peft trains it. With peft=lora, every part "
            "outside peft.parts and peft.train_in_full is frozen already: drop model.freeze.",
        )
    optim, trainer = config.optim, config.trainer
    require(
        optim.min_lr <= optim.lr,
        f"optim.min_lr ({optim.min_lr}) is above optim.lr ({optim.lr}). Lower it.",
    )
    require(
        not optim.min_lr or optim.schedule != "constant",
        "optim.min_lr does nothing with optim.schedule=constant. Remove one of them.",
    )
    require(
        optim.warmup_steps is None or optim.warmup_ratio is None,
        "optim.warmup_steps and optim.warmup_ratio both give the warm-up. Set only one.",
    )
    require(
        optim.min_loss_scale <= optim.initial_loss_scale,
        "optim.min_loss_scale is above optim.initial_loss_scale. Lower it.",
    )
    _check_validation(config)
    interval = trainer.val_check_interval
    require(
        not isinstance(interval, float) or interval <= 1,
        f"trainer.val_check_interval is {interval}. Give a whole number of steps, or a share of "
        "an epoch up to 1.0.",
    )
    for name, callback in trainer.callbacks.items():
        require(
            isinstance(callback.get("_target_"), str),
            f"trainer.callbacks.{name} has no _target_. Set it to the callback's class.",
        )
    require(
        not Path(config.run_dir).is_file(), f"run_dir: {config.run_dir} is a file. Give a folder."
    )


def _check_validation(config: RunConfig) -> None:
    best, trainer = config.checkpoint.keep_best, config.trainer
    needs = config.objective.requirements
    rollouts = needs.rollouts
    compares_rollouts = rollouts is not None and rollouts.num_generations > 1
    require(
        best is None or best.startswith("val/"),
        f"checkpoint.keep_best must be a metric of the validation, such as val/{best}.",
    )
    require(
        best != "val/reward" or config.objective._target_ or not needs.validation_loss,
        "checkpoint.keep_best=val/reward needs objective=grpo, or another that has rewards.",
    )
    require(
        best
        or (config.checkpoint.keep_best_mode == "auto" and not trainer.early_stopping_patience),
        "trainer.early_stopping_patience and checkpoint.keep_best_mode need a metric to track. "
        "Set checkpoint.keep_best.",
    )
    require(
        trainer.val_generate_samples or not config.metrics,
        "metrics.* score generated answers. Set trainer.val_generate_samples above 0.",
    )
    require(
        compares_rollouts or trainer.max_steps_without_signal is None,
        "trainer.max_steps_without_signal does nothing without objective=grpo.",
    )
