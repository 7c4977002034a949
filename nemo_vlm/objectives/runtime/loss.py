"""Computes an objective's loss over a step: over all its packs, on all ranks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from nemo_vlm.config.errors import UserError
from nemo_vlm.data.batching.loader import StepBatch
from nemo_vlm.data.batching.pack import Pack, PackedSample
from nemo_vlm.data.conversation import BadSample
from nemo_vlm.models.interface import ModelOutput, OutputHead, VisionLanguageModel, cross_entropy
from nemo_vlm.nn.embedding import LazyLogits
from nemo_vlm.nn.moe.load_balance import LoadBalance
from nemo_vlm.objectives.base import Objective, Record
from nemo_vlm.objectives.sft import SFT
from nemo_vlm.parallel import collectives

_LABELS_RUN, _LABELS, _TOKENS = -3, -2, -1  # the last columns of `_count_matrix`


class LossTerm(NamedTuple):
    """One step's totals for one of the objective's losses or metrics."""

    name: str
    total: float  # a device tensor if from `step_loss_async`
    divisor: float
    is_loss: bool


@dataclass
class LossInputs:
    """The inputs of a step's loss that are computed before its forward pass.

    Attributes:
        objective: The objective to compute.
        records: This replica's records by their index. `record` adds any that is missing.
        skipped: This replica's records that are not run, but still count in the divisors.
        logged: Metrics that `Objective.prepare` logged, over all ranks.
        teacher_logits: The teacher's logits for each pack, keyed by the pack's samples.
        logs_entropy: Whether the model sampled the answers. Their tokens' mean negative
            log-probability then estimates its entropy, at no cost.
    """

    objective: Objective
    records: dict[int, Record] = field(default_factory=dict)
    skipped: Sequence[Record] = ()
    logged: tuple[LossTerm, ...] = ()
    teacher_logits: Mapping[tuple, LazyLogits] | None = None
    logs_entropy: bool = False

    def record(self, sample: PackedSample) -> Record:
        """Returns the record of a packed sample, creating and storing it on first use."""
        if sample.index not in self.records:
            self.records[sample.index] = Record(sample.index, sample.answers, sample.fields)
        return self.records[sample.index]


@dataclass(frozen=True)
class LossTotals:
    """The totals of one step or several, over all ranks. Bad samples count in none of them."""

    loss_sum: float = 0.0  # before any division; a device tensor if from `step_loss_async`
    labels: int = 0  # how many tokens were scored
    tokens: int = 0
    bad_samples: tuple[BadSample, ...] = ()
    terms: tuple[LossTerm, ...] = ()

    @property
    def loss(self) -> float:
        """The sum of the loss terms' means, or NaN if there were no labels."""
        if not self.labels:
            return math.nan
        names = dict.fromkeys(term.name for term in self.terms if term.is_loss and term.divisor)
        return sum(map(self._mean, names)) if self.terms else self.loss_sum / self.labels

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of each term to log beside the loss."""
        names = dict.fromkeys(term.name for term in self.terms if term.divisor)
        return {name: self._mean(name) for name in names if name != "loss"}

    def _mean(self, name: str) -> float:
        terms = [term for term in self.terms if term.name == name]
        return sum(term.total for term in terms) / sum(term.divisor for term in terms)

    def __add__(self, other: "LossTotals") -> "LossTotals":
        return LossTotals(*(value + vars(other)[name] for name, value in vars(self).items()))


def step_loss(
    model: VisionLanguageModel,
    step: StepBatch,
    backward: bool = False,
    loss_inputs: LossInputs | None = None,
) -> LossTotals:
    """Runs a step's packs through the model, and returns the totals over all ranks.

    Args:
        model: This rank's share of the model.
        step: This replica's packs.
        backward: Whether to add the loss's gradients to the model's gradient buffers.
        loss_inputs: From `ObjectiveRunner.prepare`. By default the run's objective is computed on
            the samples as they are.
    """
    totals = step_loss_async(model, step, backward, loss_inputs)
    terms = tuple(term._replace(total=float(term.total)) for term in totals.terms)
    return replace(totals, loss_sum=float(totals.loss_sum), terms=terms)


def step_loss_async(
    model: VisionLanguageModel,
    step: StepBatch,
    backward: bool = False,
    loss_inputs: LossInputs | None = None,
) -> LossTotals:
    """Like `step_loss`, but leaves the sums on the device, so the host does not synchronize."""
    inputs = loss_inputs or LossInputs(model.run.objective.build())
    objective, groups = inputs.objective, model.groups
    names, loss_count = (*objective.losses, *objective.metrics), len(objective.losses)
    pack_loss = (
        cross_entropy
        if type(objective) is SFT
        else partial(_pack_sums, inputs, groups.context.size())
    )
    # Each row of counts holds the terms' divisors, then the labels run, all labels and the tokens.
    counts = {
        pack.samples: _count_matrix(
            objective, [(inputs.record(s), len(s.rows)) for s in pack.samples]
        )
        for pack in step.packs
    }
    skipped_counts = _count_matrix(objective, [(record, 0) for record in inputs.skipped]).sum(
        axis=0
    )
    sample_masks: dict[tuple, Tensor] = {}  # by a pack's samples, on the last stage

    def run_packs(divisors: list[float]) -> tuple[Any, LoadBalance | None]:
        """Runs every pack with these divisors, and returns the terms' sums over all ranks."""
        balance = model.load_balance(tokens=divisors[_TOKENS], backward=backward)
        sums = torch.zeros(len(names) + 1, dtype=torch.float64, device=model.device)

        def accumulate_pack_loss(pack: Pack, output: ModelOutput) -> Tensor:
            sample_masks[pack.samples] = output.sample_mask
            sums.add_(output.values.detach() * (groups.tensor.rank() == 0))
            return sum(output.values[i] / (divisors[i] or math.inf) for i in range(loss_count))  # type: ignore[return-value]

        model.run_packs(
            step.packs,
            step.decoded(),
            accumulate_pack_loss,
            backward=backward,
            loss=pack_loss,
            balance=balance,
        )
        if dist.get_world_size() > 1:
            dist.all_reduce(sums)
        return sums, balance

    # `expected` counts every sample, and `valid` only those whose media could be decoded.
    local = sum((rows.sum(axis=0) for rows in counts.values()), skipped_counts)
    replica_size = model.run.strategy.ranks_per_replica
    valid = expected = [total / replica_size for total in collectives.all_reduce_sum([*local])]
    (sums, balance), bad_samples = run_packs(expected), []
    if collectives.any_rank(bool(step.bad_samples)):
        # Only the last stage's masks say which samples were left out.
        local = skipped_counts * model.is_last_stage
        for samples in counts:
            if samples in sample_masks:
                local = local + sample_masks[samples].cpu().numpy() @ counts[samples]
        stage_size = groups.tensor_and_context.size()
        valid = [total / stage_size for total in collectives.all_reduce_sum([*local])]
        bad_samples = collectives.all_gather_unique(step.bad_samples)
    if (
        backward and 0 < valid[_TOKENS] < expected[_TOKENS]
    ):  # the gradients used too large a divisor
        chunks: Any = model.chunks
        has_aux_loss = balance and model.run.model.aux_loss_coeff
        if loss_count == 1 and not has_aux_loss:
            for chunk in chunks:
                chunk.scale_gradients(expected[0] / (valid[0] or math.inf))
        else:  # each loss needs its own factor, but their gradients are already mixed
            for chunk in chunks:
                chunk.zero_grad_buffer()
            sums, balance = run_packs(valid)
    terms = tuple(
        LossTerm(name, sums[i], float(valid[i]), is_loss=i < loss_count)
        for i, name in enumerate(names)
    )
    terms += inputs.logged
    if inputs.logs_entropy and all(term.name != "entropy" for term in terms):
        terms += (LossTerm("entropy", sums[-1], valid[_LABELS_RUN], is_loss=False),)
    if balance and valid[_TOKENS]:
        aux_loss, imbalance = balance.totals()
        terms += (
            LossTerm("moe_aux_loss", aux_loss, valid[_TOKENS], is_loss=False),
            LossTerm("expert_imbalance", imbalance, 1, is_loss=False),
        )
    labels, tokens = round(valid[_LABELS]), round(valid[_TOKENS])
    return LossTotals(sums[:loss_count].sum(), labels, tokens, tuple(bad_samples), terms)


def _count_matrix(objective: Objective, records: list[tuple[Record, int]]) -> NDArray[np.float64]:
    """Maps (record, tokens) pairs to `[records, terms + 3]`. A skipped record has no tokens."""
    rows = [
        [
            *_term_values(objective, "counts", objective.counts(record)),
            sum(map(len, record.answers)) if tokens else 0,
            sum(map(len, record.answers)),
            tokens,
        ]
        for record, tokens in records
    ]
    return np.array(rows, float).reshape(-1, len(objective.losses) + len(objective.metrics) + 3)


def _pack_sums(
    inputs: LossInputs,
    context_ranks: int,
    head: OutputHead,
    hidden: Tensor,
    pack: Pack,
    sample_mask: Tensor,
) -> Tensor:
    """Returns this context-parallel rank's share of each term's sum over a pack.

    The result is `[terms + 1]`. Its last value is the sum that estimates the entropy.
    """
    objective, per_token, teacher_logits = inputs.objective, None, None
    if pack.samples:  # a dummy pack has none
        per_token = objective.per_token
        teacher_logits = inputs.teacher_logits[pack.samples] if inputs.teacher_logits else None
    outputs = head.token_log_probs(hidden, pack, per_token, objective.temperature, teacher_logits)
    records = [inputs.record(sample) for sample in pack.samples]
    lengths = [len(answer) for record in records for answer in record.answers]
    by_answer = {name: iter(values.split(lengths)) for name, values in outputs.items()}
    # The backward pass must reach every weight, even from a pack that adds nothing to the loss.
    zero = outputs["log_probs"][:0].sum()
    sums = zero.expand(len(objective.losses) + len(objective.metrics) + 1)
    for record, weight in zip(records, sample_mask.float(), strict=True):
        arguments = {name: list(islice(by_answer[name], len(record.answers))) for name in by_answer}
        if record.old_log_probs is None:
            record.old_log_probs = [answer.detach() for answer in arguments["log_probs"]]
        values = _term_values(objective, "sums", objective.sums(record, **arguments))
        values.append(-torch.cat(list(record.old_log_probs)).sum() if inputs.logs_entropy else 0)
        sums = sums + torch.stack([zero + value for value in values]) * weight
    return sums / context_ranks  # each of those ranks has computed the whole sum


def _term_values(objective: Objective, method: str, values: Any) -> list[Any]:
    """Validates what `sums` or `counts` returned, and lists it in the order of the terms."""
    names = [*objective.losses, *objective.metrics]
    is_complete = isinstance(values, Mapping) and sorted(values) == sorted(names)
    if not is_complete or any(getattr(value, "ndim", 0) for value in values.values()):
        raise UserError(
            f"{type(objective).__name__}.{method} must return a dict with one scalar for each of "
            f"its losses and metrics, {names}, not {values!r:.200}"
        )
    return [values[name] for name in names]
