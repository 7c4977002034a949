"""Defines the record of a generated answer."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Answer:
    """The text that a model generated for one sample, with the sample's ground truth."""

    index: int  # the sample's index in its dataset
    prediction: str
    ground_truth: str | None  # the record's solution, or else its last assistant turn
    cut_off: bool  # generation stopped at max_new_tokens, not at the end of the turn
    reward: float | None = None  # set only for a rollout of an objective with rewards
    # Values that reward functions passed to `log_extra`.
    extras: dict[str, Any] = field(default_factory=dict)
    # The probability of its least likely token, after any reasoning. Rollouts have none.
    confidence: float | None = None
    # The same for each value of a JSON answer, by its path, such as `items[0].price`.
    field_confidence: dict[str, float] = field(default_factory=dict)
    rewards: dict[str, float] = field(default_factory=dict)  # the parts of `reward`, by name
    # With tools, every turn's `role`, `text` and thumbnails in `images`. `prediction` is the last.
    turns: tuple[dict[str, Any], ...] = ()

    @property
    def turns_column(self) -> dict[str, list[dict[str, str]]]:
        """The `turns` of a line of JSON, without their thumbnails. It is empty without tools."""
        turns = [{"role": turn["role"], "text": turn["text"]} for turn in self.turns]
        return {"turns": turns} if turns else {}
