"""Writes some of the model's answers to the run folder, and to Weights & Biases if enabled."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lightning.pytorch import LightningModule, Trainer

from nemo_vlm.data.conversation import SampleError
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.evaluation.examples import ScoredExample
from nemo_vlm.evaluation.page import samples_page
from nemo_vlm.evaluation.scoring import record_location
from nemo_vlm.reporting.reports import StepCallback, StepReport
from nemo_vlm.reporting.wandb_logger import SafeWandbLogger
from nemo_vlm.run_folder.jsonl import JsonLines, atomic_text_file

if TYPE_CHECKING:
    from nemo_vlm.training.data_module import VLMDataModule

TABLE_ROWS = 16
_ROLLOUT_TABLE_INTERVAL = 10  # steps between tables of rollouts


def select_examples(
    data: "VLMDataModule", answers: Sequence[Answer], count: int
) -> list[ScoredExample]:
    """Returns up to `count` evenly spaced answers, so every validation shows the same samples."""
    if data.val_set is None:
        return []
    count = min(count, len(answers))
    examples = []
    for answer in (answers[i * len(answers) // count] for i in range(count)):
        with suppress(SampleError):  # the sample's file changed after generation
            examples.append(ScoredExample.from_dataset(data.val_set, answer))
    return examples


def _write_page_and_table(
    trainer: Trainer,
    page: Path,
    key: str,
    step: int,
    dataset: Dataset,
    examples: list[ScoredExample],
) -> None:
    """Writes the examples as an HTML page, and passes them to W&B as the table `key`."""
    labelled = [(record_location(dataset, example.answer), example) for example in examples]
    with atomic_text_file(page) as file:
        file.writelines(samples_page(f"Some answers at step {step}.", labelled))
    for logger in trainer.loggers:
        if isinstance(logger, SafeWandbLogger):
            logger.log_examples(examples, step, key)


class ValidationAnswersWriter(StepCallback):
    """Writes a few of each validation's answers to `answers.html`."""

    def __init__(self, run_dir: str, data: "VLMDataModule") -> None:
        self._page, self._data = Path(run_dir) / "answers.html", data

    def on_step_end(self, trainer: Trainer, report: StepReport) -> None:
        if trainer.is_global_zero and report.answers and (dataset := self._data.val_set):
            examples = select_examples(self._data, report.answers, TABLE_ROWS)
            _write_page_and_table(
                trainer, self._page, "val/answers", report.step, dataset, examples
            )


class RolloutWriter(StepCallback):
    """Writes the rollouts that each step reports to `sampled.jsonl`, and some to `sampled.html`."""

    def __init__(self, run_dir: str, data: "VLMDataModule") -> None:
        self._file, self._data = JsonLines(Path(run_dir) / "sampled.jsonl"), data

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Drops the rows of the steps after the checkpoint that the run resumes from."""
        if trainer.is_global_zero and self._file.path.exists():
            self._file.write(row for row in self._file.read() if row["step"] <= trainer.global_step)

    def on_step_end(self, trainer: Trainer, report: StepReport) -> None:
        if not (trainer.is_global_zero and report.sampled):
            return
        dataset, rows, examples = self._data.train_set, [], []
        with suppress(SampleError):  # the sample's file changed after generation
            examples = [ScoredExample.from_dataset(dataset, answer) for answer in report.sampled]
        for example in examples:
            answer, location = example.answer, dataset.bad_sample(example.answer.index, "")
            row = {
                "step": report.step,
                "file": location.file,
                "line": location.line,
                "images": example.images,
                "videos": example.videos,
                "question": example.question,
                "reference": answer.ground_truth,
                "answer": answer.prediction,
                "reward": answer.reward,
                **answer.turns_column,
            }
            rows.append(
                row | {name: value for name, value in answer.extras.items() if name not in row}
            )
        self._file.append(rows)
        if report.step % _ROLLOUT_TABLE_INTERVAL == 1:
            page = self._file.path.with_suffix(".html")
            _write_page_and_table(
                trainer, page, "train/sampled", report.step, dataset, examples[:TABLE_ROWS]
            )
