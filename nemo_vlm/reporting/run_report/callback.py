"""Keeps a run's `report.html` current while it trains."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from lightning.pytorch import LightningModule, Trainer

from nemo_vlm.data.html import data_uri
from nemo_vlm.evaluation.scoring import record_location
from nemo_vlm.reporting.answers import select_examples
from nemo_vlm.reporting.reports import StepCallback, StepReport, initial_validation
from nemo_vlm.reporting.run_report.history import ANSWERS_FILE, SampleAnswer, read_answers
from nemo_vlm.reporting.run_report.page import REPORT_FILE, refresh_report
from nemo_vlm.run_folder.jsonl import JsonLines

if TYPE_CHECKING:
    from nemo_vlm.training.data_module import VLMDataModule

logger = logging.getLogger(__name__)

SAMPLES = 8
_PICTURES = 4  # of each sample
_PICTURE_SIDE = 512
_INTERVAL_S = 30.0
_MAX_TIME_SHARE = 0.01  # a page that is slow to draw, as of a million steps, is drawn less often
_TRAINING = "The run was training when this page was written. Reload it to see newer steps."


class ReportWriter(StepCallback):
    """Rewrites `report.html` at each validation and every half minute. A failure is only a warning.

    It reads `metrics.jsonl`, so it must come after `MetricsWriter`.
    """

    def __init__(self, run_dir: str, data: "VLMDataModule") -> None:
        self._folder, self._data = Path(run_dir), data
        self._answers = JsonLines(self._folder / ANSWERS_FILE)
        self._with_pictures: set[int] = set()  # the samples whose pictures are in the file
        self._due_at = 0.0
        self._has_warned = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Drops the answers of the steps that are about to run again, and writes the page."""
        if not trainer.is_global_zero:
            return
        with self._never_failing():
            if self._answers.path.exists():
                step = trainer.global_step
                kept = [
                    row for row in read_answers(self._answers.path) if step and row.step <= step
                ]
                self._answers.write(map(asdict, kept))
                self._with_pictures = {row.index for row in kept}
            if report := initial_validation(pl_module):
                self._add_answers(report)
        self._write(_TRAINING)

    def on_step_end(self, trainer: Trainer, report: StepReport) -> None:
        if not trainer.is_global_zero:
            return
        with self._never_failing():
            self._add_answers(report)
        has_validated = any(name.startswith("val/") for name in report.metrics)
        if has_validated or time.monotonic() >= self._due_at:
            self._write(_TRAINING)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._write("")

    def _add_answers(self, report: StepReport) -> None:
        """Appends a few of the validation's answers to `val_answers.jsonl`."""
        if not (report.answers and (dataset := self._data.val_set)):
            return
        for example in select_examples(self._data, report.answers, SAMPLES):
            answer = example.answer
            count = 0 if answer.index in self._with_pictures else _PICTURES
            row = SampleAnswer(
                report.step,
                int(answer.index),
                record_location(dataset, answer),
                example.question,
                example.truth.references,
                answer.prediction,
                bool(example.right),
                bool(answer.cut_off),
                tuple(map(data_uri, islice(example.thumbnails(_PICTURE_SIDE), count))),
            )
            self._answers.append([asdict(row)])
            self._with_pictures.add(answer.index)

    def _write(self, note: str) -> None:
        started = time.monotonic()
        with self._never_failing():
            refresh_report(self._folder, note, self._data.total_steps)
        now = time.monotonic()
        self._due_at = now + max(_INTERVAL_S, (now - started) / _MAX_TIME_SHARE)

    @contextlib.contextmanager
    def _never_failing(self) -> Iterator[None]:
        """Turns the first error in such a block into a warning, and ignores later ones."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                logger.warning(
                    "Training goes on, but %s may be out of date: %s", REPORT_FILE, error
                )
            self._has_warned = True
