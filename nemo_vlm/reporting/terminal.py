"""Prints a run's overview, progress and validation results to the terminal."""

import shlex
import sys
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from rich.console import Console

from nemo_vlm.checkpoint.folders import BEST, read_record, step_of
from nemo_vlm.config import progress
from nemo_vlm.config.run import RunConfig
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.evaluation.metrics import STRUCTURED_METRICS
from nemo_vlm.models.registry import architecture_of
from nemo_vlm.printable import one_line, print_rank_zero
from nemo_vlm.reporting.answers import select_examples
from nemo_vlm.reporting.overview import overview
from nemo_vlm.reporting.reports import StepCallback, StepReport, initial_validation
from nemo_vlm.reporting.run_report.page import REPORT_FILE
from nemo_vlm.reporting.wandb_sync import print_wandb_sync_hint

if TYPE_CHECKING:
    from nemo_vlm.training.module import VLMModule

ANSWERS_SHOWN = 4
_VALIDATION_FORMATS = {
    "val/loss": "loss {:.4f}",
    "val/reward": "reward {:.3f}",
    "val/reward_accuracy": "chosen preferred {:.1%}",
    "val/choice_accuracy": "choice accuracy {:.1%}",
    "val/box_accuracy": "box accuracy {:.1%}",
    "val/field_f1": "field F1 {:.3f}",
    "val/vqa_accuracy": "VQA accuracy {:.1%}",
    "val/number": "right number {:.1%}",
    "val/exact_match": "exact match {:.1%}",
}


def print_final_summary(
    config: RunConfig, export: Path | None, step: int, best: Path | None, stopped_early: bool
) -> None:
    """Prints where a finished run is saved, which step was best, and what to do with it next.

    Args:
        config: The run's config.
        export: The folder of the exported model, if there is one.
        step: The last step that was trained.
        best: The folder of the best checkpoint, if there is one.
        stopped_early: Whether `trainer.early_stopping_patience` ended the run. In that case
            `export` was made from `best`.
    """
    model, metric = config.run_dir, config.checkpoint.keep_best
    if stopped_early:
        patience = config.trainer.early_stopping_patience
        print_rank_zero(
            f"\nStopped early at step {step}: {metric} did not improve in {patience} validation(s)."
        )
    print_rank_zero(f"\nThe run is saved in {config.run_dir}")
    if (page := Path(config.run_dir, REPORT_FILE)).is_file():
        print_rank_zero(f"Its curves and sample answers are in {page}")
    if export is not None:
        form = "in Hugging Face form" if architecture_of(export) else "in nemo-vlm's own form"
        which = "best model" if stopped_early else "model"
        print_rank_zero(f"The {which} is {form} in {export}")
    if best and step_of(best) != step:
        score, link = read_record(best)["metrics"][metric], best.with_name(BEST)
        print_rank_zero(
            f"The best step was {step_of(best)}, with {metric} {score:.4f}. It is in {link}"
        )
        model = str(link) if stopped_early else model
    source = shlex.quote(f"model.pretrained={model}")
    print_rank_zero(f"To ask it something: nemo-vlm-generate {source} image=FILE prompt=TEXT")
    print_wandb_sync_hint(config.run_dir)


class ProgressLines:
    """Shows progress as an occasional plain line, for a log file."""

    interval_s = 10.0

    def show(self, step: int, total: int, status: str) -> None:
        print_rank_zero(f"step {step}/{total}  {status}")

    def close(self) -> None:
        pass


class ProgressBar(progress.Bar):
    """Shows progress as a bar, for a terminal."""

    def __init__(self, console: Console, step: int, total: int) -> None:
        super().__init__(console, total, transient=False)
        self.show(step, total, "")

    def show(self, step: int, total: int, status: str) -> None:
        self.draw(f"step {step}/{total}", step, status)


class TerminalReporter(StepCallback):
    """Prints the run's overview, its progress, its validation results and a few final answers."""

    def __init__(self, config: RunConfig, module: "VLMModule") -> None:
        self._config = config
        self._module = module
        self._display: ProgressLines | ProgressBar = ProgressLines()
        self._shown_at = -float("inf")
        self._step_seconds: deque[float] = deque(maxlen=100)
        self._answers: list[Answer] = []
        self._validating = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        for label, text in overview(self._config, self._module):
            print_rank_zero(f"{label:<13}{text}")
        print_rank_zero(
            f"\nResuming after step {trainer.global_step}." if trainer.global_step else ""
        )
        if initial_report := initial_validation(pl_module):
            self._print_validation(initial_report)
        console = Console()
        if sys.stdout.isatty() and not console.is_dumb_terminal:
            self._display = ProgressBar(console, trainer.global_step, self._module.data.total_steps)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = int(
            sum(
                trainer.num_sanity_val_batches
                if trainer.sanity_checking
                else trainer.num_val_batches
            )
        )
        phase = progress.progress("Validating", batches, "batches")
        self._advance = self._validating.enter_context(phase)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._advance(1)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validating.close()  # before generation, which shows its own progress

    def on_step_end(self, trainer: Trainer, report: StepReport) -> None:
        if not trainer.is_global_zero:
            return
        self._step_seconds.append(report.metrics["perf/step_s"])
        self._answers = report.answers  # empty if the run is stopped between validations
        is_last_step = report.step == report.total_steps or trainer.should_stop
        if is_last_step or time.monotonic() - self._shown_at >= self._display.interval_s:
            self._shown_at = time.monotonic()
            self._display.show(report.step, report.total_steps, self._status_text(report))
        self._print_validation(report)

    def _print_validation(self, report: StepReport) -> None:
        """Prints a line with the step's main validation metrics, if it has any."""
        metrics, formats, config = report.metrics, dict(_VALIDATION_FORMATS), self._config
        if any(f"val/{name}" in metrics for name in STRUCTURED_METRICS):
            del formats["val/exact_match"]  # exact match says little about choices, boxes or JSON
        for name in filter(
            None, (*(f"val/{metric}" for metric in config.metrics), config.checkpoint.keep_best)
        ):
            label = name.removeprefix("val/").replace("{", "{{").replace("}", "}}")
            formats[name] = _VALIDATION_FORMATS.get(name, f"{label} {{:.4f}}")
        if results := [formats[name].format(metrics[name]) for name in formats if name in metrics]:
            print_rank_zero(f"Validation at step {report.step}: {', '.join(results)}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._display.close()
        for example in select_examples(self._module.data, self._answers, ANSWERS_SHOWN):
            answer = example.answer
            expected = f"expected: {answer.ground_truth}" if answer.ground_truth else "not scored"
            verdict = "right" if example.right else expected
            print_rank_zero(f"\nQ: {one_line(example.question, 200)}")
            print_rank_zero(f"A: {one_line(answer.prediction, 200)}  ({one_line(verdict, 200)})")

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._validating.close()
        self._display.close()

    def _status_text(self, report: StepReport) -> str:
        """Returns the loss or reward, learning rate, throughput and time left, as one line."""
        metrics = report.metrics
        parts = [f"loss {metrics['train/loss']:.4f}"]
        # In an objective with rewards, the loss does not show progress.
        if "train/reward" in metrics:
            parts = [f"reward {metrics['train/reward']:.3f}"]
        if "train/lr" in metrics:
            parts.append(f"lr {metrics['train/lr']:.2e}")
        parts.append(f"{metrics['perf/tokens_per_s']:,.0f} tokens/s")
        seconds_left = (report.total_steps - report.step) * fmean(self._step_seconds)
        return "  ".join([*parts, progress.time_left(seconds_left)])
