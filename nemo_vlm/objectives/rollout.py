"""Defines a rollout: one prompt and the completions that were sampled for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from nemo_vlm.data.columns import RecordColumns
from nemo_vlm.data.conversation import Turn
from nemo_vlm.evaluation.examples import ground_truth_of
from nemo_vlm.evaluation.metrics import GroundTruth
from nemo_vlm.tools.episode import Episode


@dataclass(frozen=True)
class Rollout(RecordColumns):
    """One prompt and the completions that were sampled for it.

    Attributes:
        location: The record's file and line, for messages.
        answers: Each completion's text, preceded by `<think>` if the prompt opened one.
        completions: Each completion's text, exactly as it was sampled.
        token_ids: Each completion's tokens, including the one that stopped it.
        truncated: Whether each completion reached the length limit.
        plain_text: Returns a turn's text as the model reads it, without its media.
        episodes: With tools, all the turns of each completion. `answers` and `completions` then
            hold its last turn, and `token_ids` all turns with the tools' results.
    """

    location: str
    answers: list[str]
    completions: list[str]
    token_ids: list[list[int]]
    truncated: list[bool]
    plain_text: Callable[[Turn], str]
    episodes: Sequence[Episode] = ()

    @cached_property
    def truth(self) -> GroundTruth:
        """The ground truth, in the form that metrics take."""
        return ground_truth_of(self.conversation, self.ground_truth)
