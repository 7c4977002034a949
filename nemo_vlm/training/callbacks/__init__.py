"""The Lightning callbacks of `nemo-vlm-train`: reporting, checkpointing and profiling."""

from typing import TYPE_CHECKING

from lightning.pytorch import Callback

from nemo_vlm.config.run import RunConfig
from nemo_vlm.reporting.answers import RolloutWriter, ValidationAnswersWriter
from nemo_vlm.reporting.metrics import MetricsWriter, SkippedSamplesWriter
from nemo_vlm.reporting.run_report.callback import ReportWriter
from nemo_vlm.reporting.terminal import TerminalReporter

if TYPE_CHECKING:
    from nemo_vlm.training.module import VLMModule


def reporting_callbacks(config: RunConfig, module: "VLMModule") -> list[Callback]:
    """Returns the callbacks that write a run's metrics and answers, and print its progress.

    Put them before `Checkpointing`, so that no checkpoint is ahead of `metrics.jsonl`.
    """
    return [
        MetricsWriter(config),
        SkippedSamplesWriter(config.run_dir, module.data),
        ValidationAnswersWriter(config.run_dir, module.data),
        RolloutWriter(config.run_dir, module.data),
        ReportWriter(config.run_dir, module.data),
        TerminalReporter(config, module),
    ]
