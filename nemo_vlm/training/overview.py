"""What is being trained, in a few labelled lines."""

from typing import TYPE_CHECKING

from nemo_vlm.config.run import RunConfig

if TYPE_CHECKING:
    from nemo_vlm.training.module import VLMModule


def overview(config: RunConfig, module: "VLMModule") -> list[tuple[str, str]]:
    summary, data, model = module.summary, module.data, config.model
    lines = [("Model", f"{model.family}, from {_origin(config)}")]
    for part, (total, trained) in summary.parameters.items():
        share = (
            "all trained" if trained == total else f"{trained:,} trained" if trained else "frozen"
        )
        lines.append((f"  {part}", f"{total:,} parameters, {share}"))
    if config.peft:
        peft = config.peft
        lines.append(
            ("LoRA", f"rank {peft.rank}, alpha {peft.alpha:g}, on {', '.join(peft.parts)}")
        )
    validation = "none" if data.val_set is None else f"{len(data.val_set):,}"
    skipped = sum(len(d.problems) for d in (data.train_set, data.val_set) if d is not None)
    samples = f"{len(data.train_set):,} samples to train on, {validation} to validate on"
    return [
        *lines,
        ("Layout", _layout(config, str(summary.device))),
        ("Precision", str(summary.precision)),
        ("Optimizer", f"{summary.optimizer_class}, learning rate {config.optim.lr:g}"),
        ("Norms", ", ".join(sorted(summary.norm_classes))),
        ("Data", samples + (f", {skipped:,} skipped" if skipped else "")),
        (
            "Steps",
            f"{data.total_steps:,} of {config.data.global_batch_size:,} samples "
            f"({data.steps_per_epoch:,} in an epoch)",
        ),
        ("Budgets", _budgets(config)),
        ("Run folder", config.run_dir),
        *(("Note", note) for note in summary.notes),
    ]


def _origin(config: RunConfig) -> str:
    model = config.model
    sources = [model.pretrained] if model.pretrained else []
    sources = sources or [
        path for path in (model.vision.pretrained, model.decoder.pretrained) if path
    ]
    return " and ".join(sources) or "random weights"


def _layout(config: RunConfig, device: str) -> str:
    strategy, ranks = config.strategy, config.trainer.world_size
    if ranks == 1:
        return f"1 process on {device}"
    sizes = {
        "data": config.data_parallel_size,
        "tensor": strategy.tensor_model_parallel_size,
        "pipeline": strategy.pipeline_model_parallel_size,
        "virtual pipeline": strategy.virtual_pipeline_model_parallel_size or 1,
        "context": strategy.context_parallel_size,
    }
    kinds = [f"{name} parallel {size}" for name, size in sizes.items() if size > 1]
    if strategy.sequence_parallel:
        kinds.append("sequence parallel")
    nodes = f" of {config.trainer.num_nodes} nodes" if config.trainer.num_nodes > 1 else ""
    return f"{ranks} processes on {device}{nodes}: {', '.join(kinds)}"


def _budgets(config: RunConfig) -> str:
    data = config.data
    budgets = {
        "tokens a sample": data.seq_length,
        "pixels an image": data.max_pixels,
        "frames a video": data.max_frames,
        "pixels a frame": data.video_max_pixels,
        "tokens a video": data.video_max_tokens,
    }
    return "at most " + ", ".join(f"{most:,} {what}" for what, most in budgets.items() if most)
