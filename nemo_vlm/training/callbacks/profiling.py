"""`trainer.profile=true`: a torch profiler trace of a few steps, from each rank."""

import logging
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from torch import profiler

from nemo_vlm.config.run import RunConfig
from nemo_vlm.reporting.reports import StepCallback, StepReport

logger = logging.getLogger(__name__)

STEPS = 3


class Profiling(StepCallback):
    def __init__(self, config: RunConfig) -> None:
        self._folder = Path(config.run_dir, "profile")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def write(finished: profiler.profile) -> None:
            self._folder.mkdir(exist_ok=True)
            finished.export_chrome_trace(str(self._folder / f"rank-{trainer.global_rank}.json"))
            logger.info("A profiler trace is in %s.", self._folder)

        warm_up = min(2, trainer.max_steps - trainer.global_step - 1)
        schedule = profiler.schedule(wait=0, warmup=warm_up, active=STEPS, repeat=1)
        self._profiler = profiler.profile(
            schedule=schedule, on_trace_ready=write, record_shapes=True
        )
        self._profiler.start()

    def on_step_end(self, trainer: Trainer, report: StepReport) -> None:
        self._profiler.step()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._profiler.stop()
