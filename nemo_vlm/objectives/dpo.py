"""Direct Preference Optimization (Rafailov et al., 2023) and its variants, as TRL defines them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from nemo_vlm.config.errors import require
from nemo_vlm.config.objective import Requirements
from nemo_vlm.config.schema import check_types
from nemo_vlm.objectives.base import Objective, Record

if TYPE_CHECKING:
    from torch import Tensor

REWARD_METRICS = ("reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy")


def reward_metrics(rewards: Tensor) -> dict[str, Tensor]:
    """Returns `REWARD_METRICS` for one pair, given its chosen and its rejected answer's reward."""
    chosen, rejected = rewards.detach()
    values = chosen, rejected, chosen - rejected, (chosen > rejected).float()
    return dict(zip(REWARD_METRICS, values, strict=True))


@dataclass(eq=False, kw_only=True)
class DPO(Objective):
    """Raises the likelihood of each pair's chosen answer relative to its rejected one.

    Attributes:
        beta: Scales the implicit reward. A higher value keeps the model closer to the reference.
        loss_type: The variant. `simpo` needs no reference model.
        label_smoothing: For `robust`, the share of pairs that are assumed to be mislabelled.
        simpo_gamma: For `simpo`, the target reward margin. None means 0.5.
        sft_weight: The weight of an added cross-entropy loss on the chosen answers.
    """

    beta: float = 0.1
    loss_type: Literal["sigmoid", "robust", "hinge", "ipo", "simpo"] = "sigmoid"
    label_smoothing: float = 0.0
    simpo_gamma: float | None = None
    sft_weight: float = 0.0

    metrics = REWARD_METRICS

    def __post_init__(self) -> None:
        check_types(DPO, self, "objective")
        require(self.beta > 0, "objective.beta must be above 0.")
        for key in ("label_smoothing", "simpo_gamma", "sft_weight"):
            value = getattr(self, key) or 0
            require(value >= 0, f"objective.{key} must be at least 0, not {value}.")
        require(self.label_smoothing < 0.5, "objective.label_smoothing must be below 0.5.")
        for key, loss_type in ("label_smoothing", "robust"), ("simpo_gamma", "simpo"):
            require(
                not getattr(self, key) or self.loss_type == loss_type,
                f"objective.{key} does nothing without objective.loss_type={loss_type}.",
            )
        self.losses = ("preference_loss", "sft_loss") if self.sft_weight else ("loss",)

    def requirements(self) -> Requirements:
        return Requirements(
            records="pairs", reference=None if self.loss_type == "simpo" else "sequence"
        )

    def config_defaults(self, lora: bool) -> dict[str, Any]:
        return {"optim": {"lr": 1e-5 if lora else 1e-6}}

    def sums(
        self, record: Record, log_probs: Sequence[Tensor], **per_token: Sequence[Tensor]
    ) -> Mapping[str, Tensor | float]:
        import torch

        policy = torch.stack([answer.sum() for answer in log_probs])  # chosen, then rejected
        log_ratios = policy
        if record.ref_log_probs is not None:
            reference = torch.stack(list(record.ref_log_probs))
            # A pair whose media could not be read during the reference pass is its own reference.
            log_ratios = policy - reference.where(reference.isfinite(), policy.detach())
        per_token_means = torch.stack(
            [total / len(answer) for total, answer in zip(log_ratios, log_probs, strict=True)]
        )
        chosen, rejected = per_token_means if self.loss_type in ("ipo", "simpo") else log_ratios
        rewards = self.beta * (per_token_means if self.loss_type == "simpo" else log_ratios)
        sums = {self.losses[0]: self._preference_loss(chosen - rejected), **reward_metrics(rewards)}
        if self.sft_weight:
            sums["sft_loss"] = -self.sft_weight * policy[0]
        return sums

    def counts(self, record: Record) -> Mapping[str, float]:
        counts = dict.fromkeys((*self.losses, *self.metrics), 1)
        if self.sft_weight:
            counts["sft_loss"] = len(record.answers[0])
        return counts

    def _preference_loss(self, difference: Tensor) -> Tensor:
        """Returns one pair's loss, given the chosen answer's score minus the rejected one's."""
        from torch.nn.functional import logsigmoid, relu

        margin, smoothing = self.beta * difference, self.label_smoothing
        match self.loss_type:
            case "hinge":
                return relu(1 - margin)
            case "ipo":
                return (difference - 0.5 / self.beta).square()
            case "simpo":
                return -logsigmoid(margin - (0.5 if self.simpo_gamma is None else self.simpo_gamma))
        smoothed = smoothing * logsigmoid(-margin) - (1 - smoothing) * logsigmoid(margin)
        return smoothed / (1 - 2 * smoothing)
