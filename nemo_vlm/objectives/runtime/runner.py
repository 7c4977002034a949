"""Provides what an objective requires before each step's loss: rollouts, a reference, a teacher."""

import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from torch import nn

from nemo_vlm.building import load_model
from nemo_vlm.config.errors import require
from nemo_vlm.data.batching.loader import StepBatch
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.generation.tool_use import ToolRunner
from nemo_vlm.models.interface import VisionLanguageModel
from nemo_vlm.objectives.base import Objective, Record
from nemo_vlm.objectives.runtime.batch import Decoders, ReplicaBatch, RunProgress
from nemo_vlm.objectives.runtime.extra_prompts import ExtraPrompts
from nemo_vlm.objectives.runtime.loss import LossInputs
from nemo_vlm.objectives.runtime.other_answers import score_answers
from nemo_vlm.objectives.runtime.reference import (
    LOST_INITIAL_WEIGHTS,
    PrecomputedReference,
    WeightsReference,
)
from nemo_vlm.objectives.runtime.rollouts import RolloutSampler, sampled_tokens
from nemo_vlm.objectives.runtime.teacher import Teacher
from nemo_vlm.planning.stages import Workload


class PreparedStep(NamedTuple):
    """A step that is ready for `step_loss`."""

    step: StepBatch  # with rollouts, it holds the completions as well as the prompts
    loss_inputs: LossInputs
    logged_answers: list[Answer]


class ObjectiveRunner:
    """Builds the run's objective, and acts on its `Requirements`. It knows no objective by name.

    Args:
        model: The model, before its first update, as a reference copies or runs those weights.
        encoder: The run's sample encoder.
        workload: The size of a typical sample, to balance a second model's pipeline stages.
    """

    def __init__(
        self, model: VisionLanguageModel, encoder: SampleEncoder, workload: Workload
    ) -> None:
        config, self.model, self.encoder = model.run, model, encoder
        self.objective, self.needs = config.objective.build(), config.objective.requirements
        _check_has_no_trainable_weights(self.objective)
        temperature = self.objective.temperature
        self.reference = self.precomputed = self.teacher = self.sampler = None
        if config.reference == "weights":
            self.reference = WeightsReference(model, temperature)
        elif config.reference == "log_probs":
            reload = partial(load_model, config, workload)
            self.precomputed = PrecomputedReference(model, temperature, reload)
        if self.needs.teacher is not None:
            self.teacher = Teacher(model, encoder.tokenizer, workload)
        self.tools = ToolRunner.for_run(model, encoder)  # validation's answers use them too
        if self.needs.rollouts:
            require(
                model.capabilities.generation and model.capabilities.branches,
                "This objective samples, so it needs a model that generates and shares prefixes.",
            )
            teacher = self.teacher.model if self.teacher else None
            self.sampler = RolloutSampler(model, encoder, teacher, self.tools)

    def prepare(
        self, step: StepBatch, dataset: Dataset, training: bool, progress: RunProgress
    ) -> PreparedStep:
        """Samples rollouts, calls `Objective.prepare`, and runs the reference and the teacher.

        Args:
            step: This replica's share of the step.
            dataset: The dataset that the step's samples index.
            training: False during validation.
            progress: How far the run has come.
        """
        dataset = dataset.in_step(step.number)
        has_loss = training or self.needs.validation_loss
        step = replace(step, samples=dict(step.samples))  # a repeated step starts without extras
        if self.sampler:
            self.sampler.start_step()
        batch = self._batch(step, dataset, training, progress, greedy=not has_loss)
        self.objective.prepare(batch)
        if self.sampler:
            self.sampler.log_tool_use(batch)
        records = batch.records
        inputs = LossInputs(self.objective, {record.index: record for record in records})
        inputs.logged = tuple(batch.logged)
        if self.sampler:
            inputs.logs_entropy = True
            inputs.skipped = [record for record in records if record.skip or not has_loss]
            assert step.repack
            step = step.repack(
                {
                    record.index: self.sampler.with_completions(step.samples[record.index], record)
                    for record in records
                    if has_loss and not record.skip
                }
            )
        if step.decode and (self.reference or self.teacher):  # two passes read the same images
            step = replace(step, decode=cache(step.decode))
        if self.needs.reference and (has_loss or not self.sampler):
            for index, log_probs in self._reference_log_probs(step, training).items():
                inputs.records[index].ref_log_probs = log_probs
        if self.teacher:
            inputs.teacher_logits = self.teacher.logits(step)
        if training:
            self.note_weights_changed()
        return PreparedStep(step, inputs, batch.logged_answers)

    def _batch(
        self, step: StepBatch, dataset: Dataset, training: bool, progress: RunProgress, greedy: bool
    ) -> ReplicaBatch:
        """Returns the step as `Objective.prepare` sees it."""
        records_of = partial(self._records, dataset=dataset, training=training, greedy=greedy)
        extra = ExtraPrompts(step, dataset, self.encoder, self.model) if self.sampler else None
        draw = (lambda count: records_of(extra.draw(count))) if extra else None
        score = partial(score_answers, self.model, self.reference, self.objective.temperature, step)
        records, decoders = records_of(step)
        return ReplicaBatch(records, training, *progress, self.model.groups, decoders, draw, score)

    def _records(
        self, step: StepBatch, dataset: Dataset, training: bool, greedy: bool
    ) -> tuple[list[Record], Decoders]:
        """Returns the step's records, and with rollouts a function that decodes each."""
        if not (sampler := self.sampler) or not self.needs.rollouts:
            samples = (sample for pack in step.packs for sample in pack.samples)
            return [Record(sample.index, sample.answers, sample.fields) for sample in samples], {}
        groups = sampler.sample(step, dataset, self.needs.rollouts, training, greedy)
        records = [
            Record(index, [sampled_tokens(each) for each in group], step.samples[index].fields)
            for index, group in groups.items()
        ]
        return records, {
            index: partial(sampler.decode, dataset, index, step.ground_truths[index], group)
            for index, group in groups.items()
        }

    def _reference_log_probs(self, step: StepBatch, training: bool) -> dict[int, list[Any]]:
        if self.precomputed:
            return self.precomputed.log_probs(step, "train" if training else "val")
        assert self.reference
        log_probs = self.reference.log_probs(step)
        if self.needs.reference == "token":
            return log_probs
        return {index: [each.sum() for each in answers] for index, answers in log_probs.items()}

    def note_weights_changed(self) -> None:
        """Records that the model no longer has its initial weights, so cannot be the reference."""
        if self.precomputed:
            self.precomputed.model_is_unchanged = False

    def note_base_is_lost(self) -> None:
        """Records that `model.pretrained` is this run's own checkpoint, not its initial weights."""
        require(not self.reference, LOST_INITIAL_WEIGHTS)
        if self.precomputed:
            self.precomputed.model_is_unchanged, self.precomputed.base_fingerprint = False, None

    def state_dict(self) -> dict[str, Any]:
        """Returns the entries to add to a checkpoint."""
        state = {"reference": self.precomputed.state_dict()} if self.precomputed else {}
        return state | {key: value for key, value in self.objective_state().items() if value}

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        """Restores the entries of `state_dict` from a checkpoint."""
        if self.precomputed:
            self.precomputed.load_state_dict(checkpoint.get("reference", {}))
        self.load_objective_state(checkpoint)

    def objective_state(self) -> dict[str, Any]:
        """Returns a copy of the objective's own state, under the key that checkpoints use."""
        if type(self.objective).state_dict is nn.Module.state_dict:  # that has only frozen weights
            return {}
        return {"objective": copy.deepcopy(self.objective.state_dict())}

    def load_objective_state(self, checkpoint: dict[str, Any]) -> None:
        """Restores what `objective_state` returned, if `checkpoint` has it."""
        if "objective" in checkpoint:
            self.objective.load_state_dict(copy.deepcopy(checkpoint["objective"]))


def _check_has_no_trainable_weights(objective: Objective) -> None:
    held = [objective, *vars(objective).values()]
    weights = [w for module in held if isinstance(module, nn.Module) for w in module.parameters()]
    require(
        not any(isinstance(w, nn.Parameter) and w.requires_grad for w in (*held, *weights)),
        f"{type(objective).__name__} has weights, which would be neither trained nor saved. "
        "Freeze them with requires_grad_(False).",
    )
