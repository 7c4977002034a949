"""Sends some of each validation's answers, with their images, to Weights & Biases."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from lightning.pytorch import Trainer

from nemo_vlm.data.conversation import BadSample
from nemo_vlm.inference.answers import Answer
from nemo_vlm.inference.examples import Example
from nemo_vlm.reporting.reports import StepCallback, StepReport
from nemo_vlm.reporting.wandb_logger import SafeWandbLogger

if TYPE_CHECKING:
    from nemo_vlm.training.data_module import VLMDataModule

TABLE_ROWS = 16


def some_examples(data: "VLMDataModule", answers: Sequence[Answer], count: int) -> list[Example]:
    """Picks evenly spread samples, so that every validation shows the same ones."""
    if data.val_set is None:
        return []
    count = min(count, len(answers))
    examples = []
    for answer in (answers[i * len(answers) // count] for i in range(count)):
        with suppress(BadSample):  # its file changed after it was answered
            examples.append(Example(data.val_set[answer.index], answer))
    return examples


class AnswerTable(StepCallback):
    def __init__(self, data: "VLMDataModule") -> None:
        self._data = data

    def on_step_end(self, trainer: Trainer, report: StepReport) -> None:
        if not (trainer.is_global_zero and report.answers):
            return
        for logger in trainer.loggers:
            if isinstance(logger, SafeWandbLogger):
                examples = some_examples(self._data, report.answers, TABLE_ROWS)
                logger.log_examples(examples, report.step)
