"""Odds Ratio Preference Optimization (Hong et al., 2024)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nemo_vlm.config.errors import require
from nemo_vlm.config.objective import Requirements
from nemo_vlm.config.schema import check_types
from nemo_vlm.objectives.base import Objective, Record
from nemo_vlm.objectives.dpo import REWARD_METRICS, reward_metrics

if TYPE_CHECKING:
    from torch import Tensor

_MAX_LOG_PROB = -1e-7  # a probability that rounds to 1 would have infinite odds


@dataclass(eq=False, kw_only=True)
class ORPO(Objective):
    """Fine-tunes on each pair's chosen answer, and raises its odds over the rejected one's.

    It needs no reference model. An answer's probability is the geometric mean of its tokens'.

    Attributes:
        beta: The weight of the odds-ratio loss, which is lambda in the paper.
    """

    beta: float = 0.1

    metrics = ("sft_loss", "log_odds_ratio", *REWARD_METRICS)

    def __post_init__(self) -> None:
        check_types(ORPO, self, "objective")
        require(self.beta > 0, "objective.beta must be above 0.")

    def requirements(self) -> Requirements:
        return Requirements(records="pairs")

    def config_defaults(self, lora: bool) -> dict[str, Any]:
        return {"optim": {"lr": 1e-5 if lora else 1e-6}}

    def sums(
        self, record: Record, log_probs: Sequence[Tensor], **per_token: Sequence[Tensor]
    ) -> Mapping[str, Tensor | float]:
        import torch
        from torch.nn.functional import logsigmoid

        means = torch.stack([answer.mean() for answer in log_probs])  # chosen, then rejected
        chosen, rejected = means - (-means.clamp(max=_MAX_LOG_PROB).expm1()).log()  # log odds
        return {
            "loss": -means[0] - self.beta * logsigmoid(chosen - rejected),
            "sft_loss": -means[0].detach(),
            "log_odds_ratio": logsigmoid(chosen - rejected).detach(),
            **reward_metrics(self.beta * means),
        }

    def counts(self, record: Record) -> Mapping[str, float]:
        return dict.fromkeys((*self.losses, *self.metrics), 1)
