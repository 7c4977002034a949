"""nemo-vlm-evaluate"""

import shlex
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from nemo_vlm.commands.app import command
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.files import read_config
from nemo_vlm.config.hub import exact_name
from nemo_vlm.config.run import DataConfig, DataSource, RunConfig
from nemo_vlm.families.sources import locate
from nemo_vlm.launcher.launch import launch
from nemo_vlm.resolve import baseline_config

_OF_A_TRAINING_RUN = ("run.json", "config.yaml", "checkpoints", ".lock")


@dataclass(frozen=True)
class EvaluateOptions:
    baseline: str | None = None
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)


@command("evaluate", EvaluateOptions)
def main(config: RunConfig, options: EvaluateOptions = EvaluateOptions()) -> int:
    """Score a model's answers. Writes metrics.jsonl, predictions.jsonl and answers.html.

    examples:
      nemo-vlm-evaluate model.pretrained=runs/mine data.val=val.jsonl run_dir=scores/mine
      nemo-vlm-evaluate model.pretrained=runs/mine/checkpoints/best data.val=val.jsonl
      nemo-vlm-evaluate model.pretrained=runs/mine data.train=all.jsonl data.val_fraction=0.1
      nemo-vlm-evaluate model.pretrained=runs/mine baseline=runs/earlier data.val=val.jsonl
      nemo-vlm-evaluate --multirun model.pretrained=runs/a,runs/b data.val=val.jsonl
    """
    _require_data(config)
    _refuse_to_overwrite(Path(config.run_dir))
    baseline = None if options.baseline is None else baseline_config(config, options.baseline)
    if options.metrics:
        from nemo_vlm.inference.scoring import own_metrics

        own_metrics(options.metrics)  # a wrong name shows before the wait
    return launch(config, partial(_evaluate, baseline, options.metrics))


def _require_data(config: RunConfig) -> None:
    """Only a model that learnt the digits, or nothing, is scored on them without being told."""
    data, pretrained = config.data, config.model.pretrained
    if data.val or (data.train and data.val_fraction):
        return
    fix = "Add data.val=."
    source = locate(pretrained, weights=False) if pretrained else None
    if source and source.is_checkpoint:
        trained = read_config(source.folder / "config.yaml").data
        if trained.val or (trained.train and trained.val_fraction):
            fix = f"Add data.val=, or for the run's own validation data: {_validation_of(trained)}"
        elif not trained.train and not data.train:
            return
    elif not source and not data.train:
        return
    raise UserError(f"There is nothing to evaluate on. {fix}")


def _validation_of(data: DataConfig) -> str:
    """The settings, as a shell takes them. Weights do not change what is held out."""

    def listed(sources: tuple[DataSource, ...]) -> str:
        paths = ",".join(map(exact_name, sources))
        return f"[{paths}]" if len(sources) > 1 else paths

    settings: dict[str, object] = {"val": listed(data.val)}
    if not data.val:
        settings = {"train": listed(data.train), "val_fraction": data.val_fraction}
    settings |= {"media_root": data.media_root, "encoding": data.encoding}
    return shlex.join(f"data.{key}={value}" for key, value in settings.items() if value)


def _refuse_to_overwrite(folder: Path) -> None:
    """An earlier evaluation is replaced, and nothing else."""
    require(not folder.is_file(), f"run_dir: {folder} is a file. Give a folder.")
    require(
        not any((folder / name).exists() for name in _OF_A_TRAINING_RUN),
        f"{folder} holds a training run, whose metrics.jsonl an evaluation would replace. "
        f"Use run_dir={folder / 'evaluation'}",
    )
    for name in ("metrics.jsonl", "skipped.jsonl"):
        require(
            not (folder / name).exists() or (folder / "predictions.jsonl").exists(),
            f"{folder / name} is not from an evaluation. Choose another run_dir.",
        )


def _evaluate(baseline: RunConfig | None, metrics: dict[str, Any], config: RunConfig) -> None:
    from nemo_vlm.commands.evaluation import evaluate  # here, as importing torch takes seconds

    evaluate(config, baseline, metrics)
