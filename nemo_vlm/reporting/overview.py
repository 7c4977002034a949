"""Builds the summary of the model, data and settings that is printed when training starts."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nemo_vlm.checkpoint.folders import read_record
from nemo_vlm.checkpoint.pretrained.adapters import AdapterFolder
from nemo_vlm.checkpoint.pretrained.lineage import pretrained_references
from nemo_vlm.checkpoint.pretrained.settings import inherited_data_settings
from nemo_vlm.checkpoint.pretrained.sources import PretrainedModel, locate
from nemo_vlm.config.files import as_dict, read_config
from nemo_vlm.config.parts import PARTS
from nemo_vlm.config.run import DataConfig, LoraConfig, RunConfig
from nemo_vlm.printable import one_line

if TYPE_CHECKING:
    from nemo_vlm.training.module import VLMModule

_TEXT_KEYS = ("prompt", "system")


def overview(config: RunConfig, module: "VLMModule") -> list[tuple[str, str]]:
    """Returns the summary of a training run, as (label, text) lines."""
    summary, data, model = module.summary, module.data, config.model
    origin = " and ".join(dict.fromkeys(pretrained_references(model).values())) or "random weights"
    lines = [("Model", f"{model.family}, from {origin}")]
    for part, (total, trained) in summary.parameters.items():
        state = (
            "all trained" if trained == total else f"{trained:,} trained" if trained else "frozen"
        )
        lines.append((f"  {part}", f"{total:,} parameters, {state}"))
    if peft := config.peft:
        parts = ", ".join(peft.parts)
        lines.append(("LoRA", f"rank {peft.rank}, alpha {peft.alpha:g}, on {parts}"))
    if tokens := model.add_tokens:
        examples = one_line(" ".join(tokens[:8]) + " ..." * (len(tokens) > 8), 80)
        lines.append(("New tokens", f"{len(tokens):,}: {examples}"))
    if model.quantize:
        parts = ", ".join(f"{part} in {kind}" for part, kind in config.quantized_parts.items())
        lines.append(("Quantized", f"the linear weights of {parts}"))
    granularities = {part: model.part(part).recompute_granularity for part in PARTS}
    if parts := ", ".join(f"{kind} in the {part}" for part, kind in granularities.items() if kind):
        lines.append(("Recompute", f"gradient checkpointing, {parts}"))
    validation = "none" if data.val_set is None else f"{len(data.val_set):,}"
    skipped = sum(
        len(dataset.bad_samples)
        for dataset in (data.train_set, data.val_set)
        if dataset is not None
    )
    samples = f"{len(data.train_set):,} samples to train on, {validation} to validate on"
    return [
        *lines,
        *inherited_settings(module.config),
        ("Layout", _describe_parallelism(config, str(summary.device))),
        ("Precision", str(summary.precision)),
        ("Optimizer", f"AdamW, learning rate {config.optim.lr:g}"),
        ("Norms", ", ".join(sorted(summary.norm_classes))),
        ("Data", samples + (f", {skipped:,} skipped" if skipped else "")),
        (
            "Steps",
            f"{data.total_steps:,}, with a batch size of {config.data.global_batch_size:,} "
            f"({data.steps_per_epoch:,} per epoch)",
        ),
        ("Limits", _describe_limits(config.data)),
        *(("Memory", note) for note in module.memory.notes),
        ("Run folder", config.run_dir),
        *(("Note", note) for note in summary.notes),
    ]


def inherited_settings(config: RunConfig) -> list[tuple[str, str]]:
    """Returns summary lines for what the run inherits from an earlier run, such as its prompt."""
    if not config.model.pretrained:
        return []
    source = locate(config.model.pretrained, weights=False)
    lines = list(_describe_earlier_training(config.peft, source))
    current, earlier = as_dict(config.data), inherited_data_settings(source, config.model.family)
    for key, value in earlier.items():
        if key == "columns":
            lines += [
                f"data.columns.{name}={_format_value(current[key][name])}, for files that have it"
                for name in config.data.columns.inherited
            ]
        elif key in _TEXT_KEYS and value and current[key] == value:
            lines.append(f"data.{key}={_format_value(value)}")
    other_settings = [
        f"data.{key}={value}"
        for key, value in earlier.items()
        if key not in (*_TEXT_KEYS, "columns", "rules_version")
        and value is not None
        and current[key] == value
    ]
    if other_settings:
        lines.append(" ".join(other_settings))
    return [("" if index else "Inherited", text) for index, text in enumerate(lines)]


def _describe_earlier_training(peft: LoraConfig | None, source: PretrainedModel) -> Iterator[str]:
    """Yields lines about the checkpoint and the LoRA adapter that the run starts from."""
    rank = AdapterFolder(source, "auto").config["r"] if source.base else None
    if source.is_checkpoint:
        earlier = read_config(source.folder / "config.yaml")
        yield f"the weights of {earlier.run_dir} at step {read_record(source.folder)['step']}"
        rank = earlier.peft and earlier.peft.rank
    if rank and peft and not peft.new_adapter:
        yield f"an adapter of rank {rank}, which this run trains further"
    elif rank:
        yield f"an adapter of rank {rank}, which is frozen (peft=continue would train it)"


def _format_value(value: Any) -> str:
    """Formats a list or a string as it would be typed in an override."""
    if isinstance(value, list):
        return f"[{','.join(value)}]"
    return json.dumps(one_line(value, 200), ensure_ascii=False)


def _describe_parallelism(config: RunConfig, device: str) -> str:
    strategy, ranks = config.strategy, config.trainer.world_size
    if ranks == 1:
        return f"1 process on {device}"
    sizes = {
        "data": config.data_parallel_size,
        "tensor": strategy.tensor_model_parallel_size,
        "pipeline": strategy.pipeline_model_parallel_size,
        "virtual pipeline": strategy.virtual_pipeline_model_parallel_size or 1,
        "context": strategy.context_parallel_size,
        "expert": strategy.expert_model_parallel_size,
    }
    kinds = [f"{name} parallel {size}" for name, size in sizes.items() if size > 1]
    if strategy.sequence_parallel:
        kinds.append("sequence parallel")
    nodes = f" of {config.trainer.num_nodes} nodes" if config.trainer.num_nodes > 1 else ""
    return f"{ranks} processes on {device}{nodes}: {', '.join(kinds)}"


def _describe_limits(data: DataConfig) -> str:
    limits = {
        "tokens a sample": data.seq_length,
        "pixels an image": data.max_pixels,
        "frames a video": data.max_frames,
        "pixels a frame": data.video_max_pixels,
        "tokens a video": data.video_max_tokens,
    }
    return "at most " + ", ".join(f"{limit:,} {unit}" for unit, limit in limits.items() if limit)
