"""Lightning's fit loops, changed so that their whole state follows from the step."""

from typing import TYPE_CHECKING, Any, cast

from lightning.pytorch import Trainer
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop

from nemo_vlm.config.errors import UserError
from nemo_vlm.parallel.collectives import any_rank
from nemo_vlm.reporting.reports import StepCallback

if TYPE_CHECKING:
    from nemo_vlm.training.module import VLMModule


def install_loops(trainer: Any) -> None:
    """Changes the classes of the Trainer's loops, which keep their limits and their data."""
    trainer.fit_loop.__class__ = EpochLoop
    trainer.fit_loop.epoch_loop.__class__ = StepLoop
    trainer.validate_loop.inference_mode = False  # Training could not use what it caches.
    # Lightning's SIGTERM handler broadcasts, which hangs a rank that is in another collective.
    trainer._signal_connector.register_signal_handlers = _do_nothing


def _do_nothing() -> None:
    pass


def has_own_validation_schedule(trainer: Trainer) -> bool:
    """If the Trainer has none, the config's `trainer.val_check_interval` holds."""
    interval = trainer.val_check_interval
    is_default = isinstance(interval, float) and interval == 1
    return not is_default or trainer.check_val_every_n_epoch not in (1, None)


class StepLoop(_TrainingEpochLoop):
    """Lightning's loop over an epoch, with its whole state a function of the step.

    Lightning's own saved state depends on the hook that saved it, and a run that resumes from it
    can repeat or miss a validation.
    """

    ends_epoch = False  # the step just taken is an epoch's last, and `end_step` is still to come

    @property
    def module(self) -> "VLMModule":
        return cast("VLMModule", self.trainer.lightning_module)

    def start_at(self, step: int) -> None:
        steps = self.automatic_optimization.optim_progress.optimizer.step
        for progress in (steps, self.batch_progress):
            progress.reset()
            progress.total.increment_by(step)
        epochs = self.trainer.fit_loop.epoch_progress
        epochs.reset()
        epochs.increment_by(step // self.module.data.steps_per_epoch)
        self._batches_that_stepped = step

    def reset(self) -> None:
        super().reset()
        self.batch_progress.current.increment_by(
            self.global_step % self.module.data.steps_per_epoch
        )

    def advance(self, data_fetcher: Any) -> None:
        self.module.seed_step(self.global_step)
        self.module.optimizer.set_lr(self.module.lr_at(self.global_step))  # for callbacks to read
        try:
            super().advance(data_fetcher)
        except StopIteration:
            raise UserError(
                "A hook or a data loader has ended an epoch early, but a step's samples follow "
                "from its number. Set data.max_samples, or trainer.should_stop."
            ) from None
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
        trainer, data = self.trainer, self.module.data
        if data.val_set is None or not trainer.enable_validation:
            return False
        if has_own_validation_schedule(trainer):
            return (
                super()._should_check_val_fx(data_fetcher) or self.global_step == data.total_steps
            )
        stops = trainer.should_stop and trainer.fit_loop._can_stop_early
        return stops or data.validates_at(self.global_step)

    def _broadcast_sigterm_tensor(self) -> None:
        """Does nothing. Lightning's signal handler is off, and this would wait for the GPU."""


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
    """Stops every rank if a callback has asked for that on any of them."""
    trainer.should_stop = any_rank(trainer.should_stop)
