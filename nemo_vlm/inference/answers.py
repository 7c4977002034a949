"""Defines the record of a generated answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Answer:
    index: int  # of the sample in its dataset
    prediction: str
    reference: str | None  # the record's last assistant turn
    cut_off: bool  # generation stopped at max_new_tokens, not at the end of the turn
    reward: float | None = None  # of one that GRPO sampled
