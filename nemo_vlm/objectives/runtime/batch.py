"""Implements the `Batch` that `Objective.prepare` receives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.objectives.base import LogProbs, Record
from nemo_vlm.objectives.rollout import Rollout
from nemo_vlm.objectives.runtime.loss import LossTerm
from nemo_vlm.parallel import collectives
from nemo_vlm.parallel.groups import ProcessGroups

T = TypeVar("T")
Decoders = dict[int, Callable[[], Rollout]]  # by a record's index; empty without rollouts


class RunProgress(NamedTuple):
    """How far a run has come."""

    step: int = 0  # how many training steps have finished
    total_steps: int = 1
    steps_per_epoch: int = 1


@dataclass
class ReplicaBatch:
    """One replica's records of a step. `nemo_vlm.objectives.Batch` documents the members."""

    records: list[Record]
    training: bool
    step: int
    total_steps: int
    steps_per_epoch: int
    groups: ProcessGroups
    decoders: Decoders
    draw: Callable[[int], tuple[list[Record], Decoders]] | None  # None without rollouts
    score: Callable[[dict[int, Ints]], dict[int, LogProbs]]  # by a record's index
    logged: list[LossTerm] = field(default_factory=list)
    logged_answers: list[Answer] = field(default_factory=list)

    def rollouts(self) -> list[Rollout]:
        require(self.draw, "batch.rollouts() needs rollouts in the objective's requirements().")
        return [self.decoders[record.index]() for record in self.records]

    def sample_more(self, count: int) -> "ReplicaBatch":
        if not self.draw:
            raise UserError("batch.sample_more() needs rollouts in the objective's requirements().")
        records, decoders = self.draw(count)
        self.records += records
        self.decoders |= decoders
        return replace(self, records=records)

    def log_probs(self, answers: Sequence[Ints]) -> list[LogProbs]:
        require(
            len(answers) == len(self.records) and all(map(len, answers)),
            "batch.log_probs() takes one answer, of at least one token, for each of batch.records.",
        )
        indexes = [record.index for record in self.records]
        scores = self.score(dict(zip(indexes, answers, strict=True)))
        return [scores[index] for index in indexes]

    def gather(self, function: Callable[[], T]) -> list[T]:
        results, error = [], None
        is_first_rank = self.groups.tensor_and_context.rank() == self.groups.pipeline.rank() == 0
        if self.records and is_first_rank:
            try:
                results.append(function())
            except UserError as raised:
                error = raised
        by_rank = collectives.all_gather_object((results, error), timeout=False)
        for _, error in by_rank:
            if error:
                raise error
        return [result for results, _ in by_rank for result in results]

    def log(self, name: str, total: float, count: float) -> None:
        self.logged.append(LossTerm(name, total, count, is_loss=False))

    def log_answers(self, answers: Sequence[Answer]) -> None:
        self.logged_answers += answers
