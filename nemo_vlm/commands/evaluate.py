"""nemo-vlm-evaluate"""

from pathlib import Path

from nemo_vlm.commands.app import command
from nemo_vlm.commands.launch import launch
from nemo_vlm.config.errors import require
from nemo_vlm.config.run import RunConfig

_OF_A_TRAINING_RUN = ("run.json", "config.yaml", "checkpoints", ".lock")


@command("evaluate")
def main(config: RunConfig) -> int:
    """Score a model's answers. Writes metrics.jsonl, predictions.jsonl and answers.html.

    examples:
      nemo-vlm-evaluate model.pretrained=runs/mine data.val=val.jsonl run_dir=scores/mine
      nemo-vlm-evaluate model.pretrained=runs/mine/checkpoints/best data.val=val.jsonl
      nemo-vlm-evaluate --multirun model.pretrained=runs/a,runs/b data.val=val.jsonl
    """
    require(
        config.data.val or config.model.family == "composed",
        "There is nothing to evaluate on. Add data.val=.",
    )
    _refuse_to_overwrite(Path(config.run_dir))
    return launch(config, _evaluate)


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


def _evaluate(config: RunConfig) -> None:
    from nemo_vlm.commands.evaluation import evaluate  # here, as importing torch takes seconds

    evaluate(config)
