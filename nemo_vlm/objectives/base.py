"""Defines the interface of a training objective, and the inputs that its methods receive."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from nemo_vlm.config.objective import Requirements

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from nemo_vlm.config.run import RunConfig
    from nemo_vlm.data.batching.pack import Ints
    from nemo_vlm.evaluation.answers import Answer
    from nemo_vlm.objectives.rollout import Rollout

T = TypeVar("T")


@dataclass(eq=False)
class Record:
    """One record of the data, as an objective sees it.

    Attributes:
        index: The record's position in its dataset.
        answers: The token ids of each scored answer. These are the supervised assistant turns of
            a conversation, the chosen and then the rejected answer of a pair, the answer that got
            feedback, or the completions sampled for a prompt.
        fields: The values of the keys that `Objective.fields` declares.
        ref_log_probs: The reference model's log-probabilities of each answer, if the objective
            requires them: `[tokens]` for `reference="token"`, and their sum for `"sequence"`.
            They are NaN if the record's media could not be read when they were computed.
        old_log_probs: Each answer's `[tokens]` log-probabilities before the step's first update.
            For a rollout, those are the weights that sampled it.
        advantages: One number for each answer, for `Objective.prepare` to set.
        answer_mask: Whether each answer is trained on, for `Objective.prepare` to set.
        skip: `Objective.prepare` sets this if a rollout's loss is known to be zero. Its forward
            pass is then skipped, but it still counts when the loss is averaged.
    """

    index: int
    answers: Sequence[Ints]
    fields: Mapping[str, Any]
    ref_log_probs: Sequence[Tensor] | None = None
    old_log_probs: Sequence[Tensor] | None = None
    advantages: NDArray | None = None
    skip: bool = False
    answer_mask: NDArray | None = None


class LogProbs(NamedTuple):
    """One answer's `[tokens]` log-probabilities. They are NaN if its media could not be read."""

    policy: NDArray
    reference: NDArray | None  # None if the run keeps no reference weights


class Batch(Protocol):
    """One data-parallel replica's share of a step, as `Objective.prepare` sees it."""

    records: list[Record]
    training: bool  # False during validation
    step: int  # how many training steps have finished
    total_steps: int
    steps_per_epoch: int

    def rollouts(self) -> list[Rollout]:
        """Returns the prompt and the decoded completions of each of `records`."""

    def sample_more(self, count: int) -> Batch:
        """Adds `count` more prompts to the step, with their rollouts, and returns a batch of those.

        They are drawn at random from the rest of the dataset, as far as it has any, and are shared
        among the replicas. Every rank must call this, with the same `count`.
        """

    def log_probs(self, answers: Sequence[Ints]) -> list[LogProbs]:
        """Scores one answer after the prompt of each of `records`, without gradients.

        Every rank must call this. An answer is cut off at `data.seq_length`.

        Args:
            answers: For each record, the token ids of any answer.
        """

    def gather(self, function: Callable[[], T]) -> list[T]:
        """Calls `function` once for each replica that has records, and returns all the results.

        Every rank must call this, and all get the same list. The results must be picklable. If
        `function` raises a `UserError`, every rank raises it.
        """

    def log(self, name: str, total: float, count: float) -> None:
        """Logs `total / count` as `train/<name>` or `val/<name>`. Pass all replicas' totals."""

    def log_answers(self, answers: Sequence[Answer]) -> None:
        """Writes sampled answers to the run folder's `sampled.jsonl`, for people to read."""


class Objective(ABC):
    """A loss, defined one record at a time so that no parallel layout or packing can change it.

    Each named term is the total of its `sums` over a step's records on all ranks, divided by the
    total of its `counts`. Bad samples add to neither, and a term whose count is 0 is left out.
    Every rank builds its own objective. Only `prepare` may change its state.
    """

    losses: Sequence[str] = ("loss",)  # the terms that add up to the loss
    metrics: Sequence[str] = ()  # the terms that are only logged
    temperature = 1.0  # divides the logits before `log_probs` and `per_token` are computed

    # The records' keys to read, each with a function that converts its value: {"weight": float}.
    # A record is a bad sample if the conversion fails, or if it lacks a key that has no default.
    fields: Mapping[str, Callable[[Any], Any]] = {}
    field_defaults: Mapping[str, Any] = {}

    # Define `per_token(self, logits, targets)` to read the logits. It is called on a few tokens at
    # a time, with `[tokens, vocabulary]` fp32 logits and `[tokens]` targets, and returns a dict of
    # `[tokens]` tensors. With a teacher, the teacher's logits are a third argument.
    per_token: Callable[..., Mapping[str, Any]] | None = None

    def requirements(self) -> Requirements:
        """Declares what the objective needs. By default that is conversations and nothing else.

        This is called while the config is checked, before any rank starts.
        """
        return Requirements()

    def config_defaults(self, lora: bool) -> dict[str, Any]:
        """Returns the settings whose defaults differ for this objective, as nested dicts.

        Args:
            lora: Whether the run trains LoRA adapters.
        """
        return {}

    def verification_arguments(self) -> dict[str, Any]:
        """Returns constructor arguments that `nemo-vlm-verify` should use instead of the run's."""
        return {}

    def check_config(self, config: RunConfig) -> None:  # noqa: B027
        """Raises a `UserError` if the run's other settings do not suit the objective."""

    def check_columns(self, columns: Collection[str]) -> None:  # noqa: B027
        """Raises a `UserError` before training if data with these columns cannot be used."""

    def prepare(self, batch: Batch) -> None:  # noqa: B027
        """Looks at a whole step before its loss is computed, for example to score its rollouts.

        Every rank calls this once for each training and validation step, after sampling and
        before the reference model runs.
        """

    @abstractmethod
    def sums(
        self, record: Record, log_probs: Sequence[Tensor], **per_token: Sequence[Tensor]
    ) -> Mapping[str, Tensor | float]:
        """Returns the record's contribution to each term of `losses` and `metrics`, as a scalar.

        Args:
            record: The record to compute the terms for.
            log_probs: For each of `record.answers`, the model's `[tokens]` log-probabilities of
                its tokens, in fp32.
            **per_token: Each result of `per_token` under its name, split like `log_probs`.
        """

    def counts(self, record: Record) -> Mapping[str, float]:
        """Returns the record's contribution to each term's divisor: by default its scored tokens.

        This is called before the model runs, because the first backward pass needs the totals.
        """
        return dict.fromkeys((*self.losses, *self.metrics), sum(map(len, record.answers)))

    def state_dict(self) -> dict[str, Any]:
        """Returns state to save in checkpoints: tensors and plain values, equal on every rank."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restores what `state_dict` returned, when a run resumes or repeats a step."""
