"""Lightning's Trainer, set up to run steps."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from hydra.utils import get_object
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.plugins.io import CheckpointIO

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.run import RunConfig
from nemo_vlm.device.backend import HAS_GPU
from nemo_vlm.parallel.waiting import any_rank
from nemo_vlm.training.callbacks.profiling import Profiling
from nemo_vlm.training.data_module import DataModule
from nemo_vlm.training.module import VLMModule
from nemo_vlm.training.reports import StepCallback
from nemo_vlm.training.strategy import MegatronStrategy


class StepLoop(_TrainingEpochLoop):
    """Lightning's loop over an epoch, with its whole state a function of the step.

    Lightning's own saved state depends on the hook that saved it, and a run that resumes from it
    can repeat or miss a validation.
    """

    ends_epoch = False  # the step just taken is an epoch's last, and `end_step` is still to come

    @property
    def module(self) -> VLMModule:
        return cast(VLMModule, self.trainer.lightning_module)

    def start_at(self, step: int) -> None:
        self.automatic_optimization.optim_progress.optimizer.step.total.increment_by(step)
        self.batch_progress.total.increment_by(step)
        self.trainer.fit_loop.epoch_progress.increment_by(step // self.module.data.steps_per_epoch)
        self._batches_that_stepped = step

    def reset(self) -> None:
        super().reset()
        self.batch_progress.current.increment_by(
            self.global_step % self.module.data.steps_per_epoch
        )

    def advance(self, data_fetcher: Any) -> None:
        self.module.seed_step(self.global_step)
        super().advance(data_fetcher)
        _agree_on_stopping(self.trainer)

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        self.ends_epoch = self.global_step % self.module.data.steps_per_epoch == 0
        if not self.ends_epoch:
            self.end_step()

    def end_step(self) -> None:
        self.ends_epoch = False
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, StepCallback):
                callback.on_step_end(self.trainer, self.module.report)
        self.module.speedometer.restart()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        data = self.module.data
        due = data.validates_at(self.global_step) or self.trainer.should_stop
        return due and data.val_set is not None

    def _broadcast_sigterm_tensor(self) -> None:
        """Signals are the checkpointing callback's, and this would make the host wait for a GPU."""


class EpochLoop(_FitLoop):
    """Calls each epoch's hooks once, wherever in it the run is stopped and resumed."""

    epoch_loop: StepLoop

    def on_advance_start(self) -> None:
        step, module = self.trainer.global_step, self.epoch_loop.module
        if step % module.data.steps_per_epoch:
            self.epoch_progress.increment_ready()
            self.epoch_progress.increment_started()
        else:
            module.seed_step(step)
            super().on_advance_start()

    def on_advance_end(self) -> None:
        if self.epoch_loop.module.interrupted:  # a restart will finish this epoch
            return
        super().on_advance_end()
        _agree_on_stopping(self.trainer)
        if self.epoch_loop.ends_epoch:  # only now, so that its checkpoint holds what the hooks did
            self.epoch_loop.end_step()


def _agree_on_stopping(trainer: Trainer) -> None:
    """A callback may have asked on one rank alone."""
    trainer.should_stop = any_rank(trainer.should_stop)


def make_trainer(
    config: RunConfig,
    data: DataModule,
    *,
    callbacks: Sequence[Callback],
    logger: Logger | bool,
    checkpoint_io: CheckpointIO | None,
) -> Trainer:
    settings = config.trainer
    users = [_users_callback(name, spec) for name, spec in settings.callbacks.items()]
    trainer = Trainer(
        accelerator="cuda" if HAS_GPU else "cpu",
        strategy=MegatronStrategy(config, checkpoint_io),
        # SLURM may show each task its own GPU alone.
        devices=min(settings.devices, torch.cuda.device_count() or settings.devices),
        num_nodes=settings.num_nodes,
        precision="32-true",  # Float16Module and the optimizer see to half precision
        max_steps=data.total_steps,
        check_val_every_n_epoch=None,  # `StepLoop` decides
        val_check_interval=1,
        limit_val_batches=0 if data.val_set is None else None,
        num_sanity_val_steps=0,
        deterministic=settings.deterministic,
        callbacks=[*users, *([Profiling(config)] if settings.profile else []), *callbacks],
        logger=logger,
        log_every_n_steps=1,
        default_root_dir=config.run_dir,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit_loop = EpochLoop(trainer, max_epochs=-1)
    trainer.fit_loop.epoch_loop = StepLoop(trainer, max_steps=data.total_steps)
    return trainer


def _users_callback(name: str, spec: dict[str, Any]) -> Callback:
    key = f"trainer.callbacks.{name}"
    try:
        arguments = dict(spec)
        callback = get_object(arguments.pop("_target_"))(**arguments)
    except Exception as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"{key} cannot be built: {cause}") from None
    if not isinstance(callback, Callback):
        raise UserError(f"{key}._target_ must name a Lightning Callback.")
    if isinstance(callback, Checkpoint):
        raise UserError(f"{key} saves checkpoints. Use the checkpoint.* settings instead.")
    return callback
