"""Kahneman-Tversky Optimization (Ethayarajh et al., 2024), as TRL defines it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nemo_vlm.config.errors import require
from nemo_vlm.config.objective import Requirements
from nemo_vlm.config.schema import check_types
from nemo_vlm.objectives.base import Batch, Objective, Record

if TYPE_CHECKING:
    from torch import Tensor

    from nemo_vlm.config.run import RunConfig


@dataclass(eq=False, kw_only=True)
class KTO(Objective):
    """Raises the likelihood of desirable answers and lowers that of undesirable ones, unpaired.

    Attributes:
        beta: Scales the implicit reward. A higher value keeps the model closer to the reference.
        desirable_weight: The weight of each desirable answer's loss.
        undesirable_weight: The weight of each undesirable answer's loss.
        loss_type: `kto` measures each reward against the step's KL estimate, and
            `apo_zero_unpaired` against 0.
    """

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"

    metrics = ("reward_chosen", "reward_rejected")
    fields = {"label": bool}  # noqa: RUF012

    def __post_init__(self) -> None:
        check_types(KTO, self, "objective")
        for key in ("beta", "desirable_weight", "undesirable_weight"):
            require(getattr(self, key) > 0, f"objective.{key} must be above 0.")
        self.kl = 0.0  # the current step's

    def requirements(self) -> Requirements:
        return Requirements(records="feedback", reference="sequence")

    def config_defaults(self, lora: bool) -> dict[str, Any]:
        return {"optim": {"lr": 1e-5 if lora else 1e-6}}

    def check_config(self, config: RunConfig) -> None:
        require(
            self.loss_type != "kto" or config.data.global_batch_size > 1,
            "KTO estimates its KL from the other answers of a step. Set data.global_batch_size to "
            "2 or more.",
        )

    def prepare(self, batch: Batch) -> None:
        """Estimates the KL from mismatched answers: each prompt gets the previous record's."""
        if self.loss_type != "kto":
            return
        by_replica = batch.gather(lambda: {r.index: np.hstack(r.answers) for r in batch.records})
        answers = {index: answer for replica in by_replica for index, answer in replica.items()}
        order = sorted(answers)
        previous = dict(zip(order, order[-1:] + order[:-1], strict=True))
        scores = batch.log_probs([answers[previous[record.index]] for record in batch.records])
        log_ratios = batch.gather(lambda: [(s.policy - s.reference).sum() for s in scores])
        known = [float(ratio) for replica in log_ratios for ratio in replica if np.isfinite(ratio)]
        self.kl = max(sum(known) / len(known), 0) if known else 0
        batch.log("kl", self.kl * len(known), len(known))

    def sums(
        self, record: Record, log_probs: Sequence[Tensor], **per_token: Sequence[Tensor]
    ) -> Mapping[str, Tensor | float]:
        import torch

        assert record.ref_log_probs is not None
        policy, reference = (
            torch.cat(list(log_probs)).sum(),
            torch.stack(list(record.ref_log_probs)).sum(),
        )
        # An answer whose media could not be read during the reference pass is its own reference.
        reward = self.beta * (policy - reference.where(reference.isfinite(), policy.detach()))
        gain, label = reward - self.beta * self.kl, record.fields["label"]
        weight = self.desirable_weight if label else self.undesirable_weight
        return {
            "loss": weight * (-gain if label else gain).sigmoid(),
            "reward_chosen": reward.detach() * label,
            "reward_rejected": reward.detach() * (not label),
        }

    def counts(self, record: Record) -> Mapping[str, float]:
        label = record.fields["label"]
        return {"loss": 1, "reward_chosen": label, "reward_rejected": not label}
