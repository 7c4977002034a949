"""The LightningModule, which runs each training and validation step."""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from lightning.pytorch import LightningModule

from nemo_vlm.building import load_model
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.batching.loader import StepBatch
from nemo_vlm.data.conversation import BadSample
from nemo_vlm.data.faults import format_bad_samples
from nemo_vlm.evaluation.scoring import UserMetric, user_metrics
from nemo_vlm.generation.answering import answer_all
from nemo_vlm.models.interface import VisionLanguageModel
from nemo_vlm.nn.dropout import seed_dropout
from nemo_vlm.nn.weights import derived_seed
from nemo_vlm.objectives.runtime.batch import RunProgress
from nemo_vlm.objectives.runtime.loss import LossInputs, LossTotals, step_loss
from nemo_vlm.objectives.runtime.runner import ObjectiveRunner, PreparedStep
from nemo_vlm.parallel.collectives import on_rank_zero
from nemo_vlm.reporting.reports import StepReport
from nemo_vlm.training.asking import Asker
from nemo_vlm.training.data_module import VLMDataModule
from nemo_vlm.training.health_checks import HealthChecks
from nemo_vlm.training.oom_recovery import OOMRecovery
from nemo_vlm.training.optimizer import Optimizer, learning_rate
from nemo_vlm.training.speed import Speedometer
from nemo_vlm.training.strategy import MegatronStrategy
from nemo_vlm.training.summary import summarize
from nemo_vlm.training.validation import score_answers

logger = logging.getLogger(__name__)


class VLMModule(LightningModule):
    """Trains and validates this rank's share of a vision-language model.

    Use it with `Trainer(strategy=MegatronStrategy())` and a `VLMDataModule`. `training_step` also
    runs the backward pass, so a subclass may read the loss but not change it. To change the loss,
    write an `Objective`.

    Args:
        config: The run's config, from `nemo_vlm.load_config`.
        data: Makes the data module available before the Trainer starts. From then on, the Trainer's
            `datamodule` is used.

    Attributes:
        model: This rank's share of the model, built when the Trainer starts.
        report: The current step's metrics, answers and bad samples, filled in as the step proceeds.
        interrupted: Whether any rank has received a stop signal.
    """

    model: VisionLanguageModel
    data: VLMDataModule
    report: StepReport
    interrupted = False
    _batch_size: int | None = None
    _asker: Asker | None = None

    def __init__(self, config: RunConfig, data: VLMDataModule | None = None) -> None:
        super().__init__()
        self.config, self.memory = config, OOMRecovery()
        if data is not None:
            self.data = data

    @classmethod
    def load_from_checkpoint(cls, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        """Raises, because each rank must read its own shards. The message has alternatives."""
        raise UserError(
            "Each rank reads its own share of a checkpoint. Pass ckpt_path= to the Trainer, set "
            "model.pretrained to start from its weights, or ask it questions with nemo_vlm.load."
        )

    def ask(self, *arguments: Any, **keywords: Any) -> Any:
        """Answers with the current weights, as the `ask` of a model from `nemo_vlm.load` does.

        In a parallel layout, every rank must ask the same questions.
        """
        require(
            hasattr(self, "model"),
            "This module has no weights until a Trainer has run fit or validate on it. To ask a "
            "saved model, use nemo_vlm.load.",
        )
        self._asker = self._asker or Asker(self.model)
        return self._asker(*arguments, **keywords)

    @property
    def _strategy(self) -> MegatronStrategy:
        if not isinstance(strategy := self.trainer.strategy, MegatronStrategy):
            raise UserError("VLMModule needs Trainer(strategy=nemo_vlm.MegatronStrategy()).")
        return strategy

    @property
    def micro_batch(self) -> str | None:
        """The size of the pack that is being computed, as text for an error message."""
        pack = self.model.in_flight if hasattr(self, "model") else None
        return f"{len(pack.tokens):,} tokens, {pack.patches:,} patches" if pack else None

    def configure_model(self) -> None:
        """Builds the model on the first call. A later `fit` or `validate` keeps its weights."""
        config = self._strategy.config
        if not hasattr(self, "model"):
            self._user_metrics: list[UserMetric] = []
            on_rank_zero(lambda: self._user_metrics.extend(user_metrics(config.metrics)))
            fitted = self.memory.fitted(config, self.data, self.trainer.state.fn == "fit")
            self.model = load_model(
                fitted, self.data.workload, self.data.encoder, self.data.probe_samples()
            )
            self.runner = ObjectiveRunner(self.model, self.data.encoder, self.data.workload)
        self.runner.objective.check_columns(self.data.train_set.columns)
        self.memory.limit_packs(self.data)
        if not self.model.capabilities.shared_prefixes:
            self.data.stop_sharing_prefixes()
        built_for, needed_for = (
            (run.strategy, run.trainer.world_size, run.trainer.precision)
            for run in (self.model.run, config)
        )
        require(
            built_for == needed_for,
            "This module's model was built for another layout or precision. Make a new module, "
            "and pass ckpt_path= to continue from its weights.",
        )

    def configure_optimizers(self) -> Optimizer:
        """Builds the optimizer, and the helpers that only training needs."""
        self.optimizer = Optimizer(self.model, self.model.run.optim)
        self.health_checks = HealthChecks(
            self.config.trainer, self.config.data, self.data.train_set
        )
        self.summary = summarize(self.model)
        self.speedometer = Speedometer(self.model, self.data)
        return self.optimizer

    def clip_gradients(
        self, optimizer: Any, gradient_clip_val: float | None = None, *_: Any, **__: Any
    ) -> None:
        """Raises if asked to clip, as Lightning cannot see the gradients in DDP's buffers."""
        require(not gradient_clip_val, "VLMModule clips its own gradients. Set optim.clip_grad.")

    def transfer_batch_to_device(self, batch: StepBatch, *_: Any, **__: Any) -> StepBatch:
        """Leaves the batch on the host. Each model chunk later moves the parts that it needs."""
        self._batch_size = self.data.samples_in(batch, self.trainer.training)
        return batch

    def log(self, *args: Any, batch_size: int | None = None, **kwargs: Any) -> None:  # type: ignore[override]
        """Logs like `LightningModule.log`. An epoch's mean weights each step by its samples."""
        super().log(*args, batch_size=batch_size or self._batch_size, **kwargs)  # type: ignore[misc]

    def lr_at(self, number: int) -> float:
        """Returns the learning rate of step `number`, which counts from 0."""
        return learning_rate(self.config.optim, number + 1, self.data.total_steps)

    def seed_step(self, number: int) -> None:
        """Seeds every random generator from the run's seed and the step `number`.

        A checkpoint therefore needs no random state.
        """
        seed = derived_seed(self.config.seed, number) % 2**31
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        seed_dropout(seed, self.model.groups)

    def training_step(self, step: StepBatch, batch_idx: int = 0) -> torch.Tensor:
        """Runs the forward and backward passes of all of a step's micro-batches.

        Args:
            step: This rank's share of the step.
            batch_idx: Unused.

        Returns:
            The step's loss over all ranks, as a scalar. An override must return it unchanged.
        """
        self.data.check_workers()
        self.model.use_feature_cache(self.data.recurring)
        lr, oom_count = self.lr_at(step.number), self.memory.recovered.count

        objective_state = self.runner.objective_state()

        def compute(step: StepBatch) -> tuple[PreparedStep, LossTotals]:
            if self.memory.recovered.count != oom_count:  # undo what the failed attempt changed
                self.seed_step(step.number)
                self.runner.load_objective_state(objective_state)
            prepared = self.runner.prepare(step, self.data.train_set, True, self._progress)
            totals = self._strategy.forward_backward(prepared.step, lr, prepared.loss_inputs)
            return prepared, totals

        (step, loss_inputs, sampled), totals = self.memory.attempt(
            compute, step, self.model, self.data
        )
        totals = self._run_inner_iterations(step, lr, loss_inputs, totals)
        # The loss and its scale stay on the device until the optimizer's step has read them.
        metrics = {"train/loss": totals.loss, "train/lr": lr, "train/tokens": totals.tokens}
        if scaler := self.optimizer.scaler:
            metrics["train/loss_scale"] = scaler.scale[0]
        self.report = StepReport(
            step.number + 1, self.data.total_steps, metrics, False, list(totals.bad_samples)
        )
        self._step, self.report.sampled = step, sampled
        return self._strategy.remember_loss(torch.as_tensor(totals.loss, dtype=torch.float32))

    @property
    def _progress(self) -> RunProgress:
        return RunProgress(self.global_step, self.data.total_steps, self.data.steps_per_epoch)

    def _run_inner_iterations(
        self, step: StepBatch, lr: float, loss_inputs: LossInputs, totals: LossTotals
    ) -> LossTotals:
        """Applies all but the last of a step's `num_iterations` updates. Lightning does the last.

        Returns:
            The totals of the last forward pass.
        """
        forward_backward = partial(self._strategy.forward_backward, lr=lr, loss_inputs=loss_inputs)
        for _ in range(1, self.runner.needs.num_iterations):
            try:
                self.health_checks.record_bad_samples(totals.bad_samples)
            # The run is about to stop, and must save the previous step's weights.
            except UserError:
                break
            self.optimizer.step(partial(torch.as_tensor, totals.loss))
            totals = self.memory.attempt(
                forward_backward, step, self.model, self.data, can_repeat=False
            )
        return totals

    def precompute_reference(self) -> None:
        """Precomputes reference log-probabilities for the pairs that this run will read."""
        if not (reference := self.runner.precomputed):
            return
        is_fitting = self.trainer.state.fn == "fit"
        steps = {"train": self.data.total_steps if is_fitting else 0, "val": math.inf}

        def store(split: str, _: None) -> None:
            if loader := self.data.loader(split):
                self.model.use_feature_cache()
                count = int(min(steps[split], loader.per_epoch))
                dataset = self.data.train_set if split == "train" else self.data.val_set
                assert dataset is not None
                data = self.data.config.data
                order = self.data.config.seed, data.shuffle, data.group_by_media
                contents = dataset.fingerprint, dataset.sizes_fingerprint, data.global_batch_size
                reference.precompute(split, loader, count, repr((*contents, *order)))

        for split in steps:
            self.memory.attempt(partial(store, split), None, self.model, self.data, split)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Updates the weights, reports the step's metrics, and runs the health checks."""
        super().optimizer_step(*args, **kwargs)
        hook_owners = (self, *self.trainer.callbacks)  # type: ignore[attr-defined]
        if any(not type(owner).__module__.startswith("nemo_vlm.") for owner in hook_owners):
            self.model.await_weights()  # A user's subclass or callback may read the weights.
        report, optimizer = self.report, self.optimizer
        report.updated = optimizer.updated
        scale = {"train/loss_scale": optimizer.loss_scale} if optimizer.scaler else {}
        speed = self.speedometer.read(self._step, int(report.metrics["train/tokens"]))
        from_optimizer = {
            "train/loss": optimizer.loss,
            **scale,
            "train/grad_norm": optimizer.grad_norm,
        }
        if oom_count := self.memory.recovered.count:
            speed["perf/out_of_memory"] = oom_count
        terms = {f"train/{name}": mean for name, mean in optimizer.metrics.items()}
        built_in = report.metrics | from_optimizer | speed
        if clashes := sorted(built_in.keys() & terms.keys()):
            raise UserError(f"The run logs {clashes[0]} itself. Rename that term of the objective.")
        self._log_metrics(built_in | terms)
        if not self._strategy.is_cli_run:  # There, `Checkpointing` saves the step first.
            self.health_checks.check_reward_signal(report.metrics)
        if report.bad_samples:
            self.health_checks.record_bad_samples(report.bad_samples)
            self._warn_of_skipped(report.bad_samples)
        # In fp16, overflows are expected while the dynamic loss scale can still be lowered.
        scale_can_fall = (
            report.metrics.get("train/loss_scale", 0) > self.config.optim.min_loss_scale
        )
        if optimizer.updated:
            self.health_checks.skipped_in_a_row = 0
        elif optimizer.has_labels and not scale_can_fall:
            self.health_checks.warn_nonfinite(self._step)
            self.health_checks.count_nonfinite(self._step)
        elif optimizer.has_labels and not math.isfinite(report.metrics["train/loss"]):
            # Loss scaling cannot explain a non-finite loss.
            self.health_checks.warn_nonfinite(self._step)

    def reset_validation(self) -> None:
        """Clears the running totals before a validation."""
        self._validation = LossTotals()
        self.model.use_feature_cache()
        # This validation follows no training step, so it needs a new report.
        if self.trainer.sanity_checking or self.trainer.state.fn != "fit":
            self.report = StepReport(self.global_step, self.data.total_steps, {}, False, [])

    def validation_step(self, step: StepBatch, batch_idx: int = 0) -> torch.Tensor:
        """Returns the loss of one validation batch over all ranks, and adds it to the totals."""

        def compute(step: StepBatch) -> LossTotals:
            assert self.data.val_set is not None
            step, loss_inputs, _ = self.runner.prepare(
                step, self.data.val_set, False, self._progress
            )
            return step_loss(self.model, step, loss_inputs=loss_inputs)

        totals = self.memory.attempt(compute, step, self.model, self.data, "val")
        self._validation += totals
        return torch.tensor(totals.loss)

    def on_validation_epoch_end(self) -> None:
        """Reports the validation loss, then generates and scores answers to validation prompts."""
        report, data = self.report, self.data
        report.bad_samples += self._validation.bad_samples
        means = {"loss": self._validation.loss, **self._validation.metrics}
        objective, needs = self.runner.objective, self.runner.needs
        settings = self.config.generation
        if not needs.validation_loss:
            terms = ("loss", *objective.losses, *objective.metrics)
            means = {name: mean for name, mean in means.items() if name not in terms}
            if needs.rollouts and not settings.max_new_tokens:
                settings = replace(settings, max_new_tokens=needs.rollouts.max_completion_length)
        self._log_metrics({f"val/{name}": mean for name, mean in means.items()})
        self._warn_of_skipped(self._validation.bad_samples)
        # In nemo-vlm-train, the sanity check is a full validation before the first step.
        if (prompts := data.prompts) and (
            self._strategy.is_cli_run or not self.trainer.sanity_checking
        ):
            assert data.val_set is not None
            tools, val_set = self.runner.tools, data.val_set
            answer = partial(answer_all, self.model, prompts, data.encoder.tokenizer, settings)
            report.answers, bad_samples = self.memory.attempt(
                lambda _: answer(tools.on(val_set) if tools else None),
                None,
                self.model,
                data,
                "val",
            )
            report.bad_samples += [
                problem for problem in bad_samples if problem not in report.bad_samples
            ]
            scores = on_rank_zero(
                partial(score_answers, data.val_set, report.answers, self._user_metrics)
            )
            if clashes := sorted(scores.keys() & means.keys()):
                raise UserError(
                    f"val/{clashes[0]} is a metric and a term of the objective. Rename one."
                )
            self._log_metrics({f"val/{name}": score for name, score in scores.items()})

    def _log_metrics(self, metrics: dict[str, float]) -> None:
        """Adds metrics to the step's report, and passes them to the callbacks and loggers."""
        self.report.metrics.update(metrics)
        for name, value in self.report.metrics.items():
            self.trainer.callback_metrics[name] = torch.tensor(value)
        if self._strategy.is_cli_run:  # There, our callbacks write the report to the loggers.
            return
        # All ranks have the same values. Reducing with max keeps them exact, and avoids Lightning's
        # warning about unsynchronized metrics.
        sync = not self.trainer.training
        for name, value in metrics.items():
            is_loss = name.endswith("/loss")
            self.log(name, float(value), prog_bar=is_loss, sync_dist=sync, reduce_fx="max")

    def _warn_of_skipped(self, bad_samples: Sequence[BadSample]) -> None:
        if bad_samples and not self._strategy.is_cli_run and self.trainer.is_global_zero:
            logger.warning("Skipped bad samples:\n%s", format_bad_samples(bad_samples))
