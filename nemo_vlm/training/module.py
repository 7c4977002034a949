"""The LightningModule."""

import math
import random
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule

from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.loader import Step
from nemo_vlm.inference.answering import answer_all
from nemo_vlm.inference.loading import load_model
from nemo_vlm.inference.metrics import exact_match
from nemo_vlm.models.loss import Totals, step_loss
from nemo_vlm.models.model import Model
from nemo_vlm.nn.dropout import seed_dropout
from nemo_vlm.nn.weights import derived_seed
from nemo_vlm.training.data_module import DataModule
from nemo_vlm.training.guards import Guards
from nemo_vlm.training.optimizer import Optimizer, learning_rate
from nemo_vlm.training.reports import StepReport
from nemo_vlm.training.speed import Speedometer
from nemo_vlm.training.strategy import MegatronStrategy
from nemo_vlm.training.summary import summarize


class VLMModule(LightningModule):
    """Holds this rank's share of the model, and fills in a `StepReport` as each step goes."""

    model: Model
    report: StepReport
    interrupted = False  # by a signal, on any rank

    def __init__(self, config: RunConfig, data: DataModule) -> None:
        super().__init__()
        self.config, self.data = config, data
        self.guards = Guards(config, data.train_set)

    @property
    def micro_batch(self) -> str | None:
        """The size of the pack in flight."""
        pack = self.model.in_flight if hasattr(self, "model") else None
        return f"{len(pack.tokens):,} tokens, {pack.patches:,} patches" if pack else None

    def configure_model(self) -> None:
        self.model = load_model(self.config, self.data.workload)

    def configure_optimizers(self) -> Optimizer:
        self.optimizer = Optimizer(self.model)
        self.summary = summarize(self.model, self.optimizer)
        self.speedometer = Speedometer(self.model, self.data)
        return self.optimizer

    def transfer_batch_to_device(self, batch: Step, *_: Any, **__: Any) -> Step:
        """Packs stay on the host; each chunk moves what it needs of one."""
        return batch

    def on_train_start(self) -> None:
        self.speedometer.restart()

    def on_train_end(self) -> None:
        self.model.await_weights()
        self.model.flush_features()

    def seed_step(self, number: int) -> None:
        """All random state follows from the seed and the step, so none has to be saved."""
        seed = derived_seed(self.config.seed, number) % 2**31
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        seed_dropout(seed, self.model.groups)

    def training_step(self, step: Step) -> torch.Tensor:
        self.data.check_workers()
        self.model.use_feature_cache(self.data.recurring)
        lr = learning_rate(self.config.optim, step.number + 1, self.data.total_steps)
        totals = cast(MegatronStrategy, self.trainer.strategy).forward_backward(step, lr)
        # The loss and its scale stay on the device until the optimizer's step has read them.
        metrics = {"train/loss": totals.loss, "train/lr": lr, "train/tokens": totals.tokens}
        if scaler := self.optimizer.scaler:
            metrics["train/loss_scale"] = scaler.scale[0]
        self.report = StepReport(
            step.number + 1, self.data.total_steps, metrics, False, list(totals.problems)
        )
        self._step = step
        return torch.as_tensor(totals.loss, dtype=torch.float32)

    def optimizer_step(self, *arguments: Any, **named: Any) -> None:
        super().optimizer_step(*arguments, **named)
        if any(not type(c).__module__.startswith("nemo_vlm.") for c in self.trainer.callbacks):  # type: ignore[attr-defined]
            self.model.await_weights()  # a user's callback may read them
        report, optimizer = self.report, self.optimizer
        report.updated = optimizer.updated
        scale = {"train/loss_scale": optimizer.loss_scale} if optimizer.scaler else {}
        speed = self.speedometer.read(self._step, int(report.metrics["train/tokens"]))
        self._report(
            {"train/loss": optimizer.loss, **scale, "train/grad_norm": optimizer.grad_norm, **speed}
        )
        if report.problems:
            self.guards.note_bad(report.problems)
        # In fp16 an overflow is how the loss scale finds its level.
        scale_can_fall = (
            report.metrics.get("train/loss_scale", 0) > self.config.optim.min_loss_scale
        )
        if optimizer.updated:
            self.guards.skipped_in_a_row = 0
        elif optimizer.has_labels and not scale_can_fall:
            self.guards.name_samples(self._step)
            self.guards.count_skipped(self._step)
        elif optimizer.has_labels and not math.isfinite(report.metrics["train/loss"]):
            self.guards.name_samples(self._step)  # the scale is not to blame for the loss

    def on_validation_start(self) -> None:
        self._validation = Totals()
        self.model.use_feature_cache()

    def validation_step(self, step: Step) -> torch.Tensor:
        totals = step_loss(self.model, step)
        self._validation += totals
        return torch.tensor(totals.loss)

    def on_validation_epoch_end(self) -> None:
        report, data = self.report, self.data
        report.problems += self._validation.problems
        self._report({"val/loss": self._validation.loss})
        if data.prompts:
            tokenizer, settings = data.encoder.tokenizer, self.config.generation
            report.answers, problems = answer_all(self.model, data.prompts, tokenizer, settings)
            report.problems += [problem for problem in problems if problem not in report.problems]
            right = [exact_match(a.prediction, a.reference or "") for a in report.answers]
            self._report({"val/exact_match": sum(right) / len(right) if right else math.nan})

    def _report(self, metrics: dict[str, float]) -> None:
        self.report.metrics.update(metrics)
        for name, value in self.report.metrics.items():
            self.trainer.callback_metrics[name] = torch.tensor(value)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        del checkpoint["loops"]  # the step says it all, and `StepLoop` starts from that
        checkpoint["guards"] = self.guards.state_dict()
        # A callback may look at the last validation's scores many steps later.
        checkpoint["metrics"] = {k: float(v) for k, v in self.trainer.callback_metrics.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.guards.load_state_dict(checkpoint["guards"])
        for name, value in checkpoint.get("metrics", {}).items():
            self.trainer.callback_metrics[name] = torch.tensor(value)
        cast(Any, self.trainer.fit_loop.epoch_loop).start_at(checkpoint["global_step"])
