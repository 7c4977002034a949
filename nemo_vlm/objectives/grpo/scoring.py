"""Scores a step's rollouts on all replicas, and logs the results."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_vlm.config.errors import require
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.objectives.base import Batch

from .advantages import advantages, weighted_rewards
from .rewards import Rewards

_GROUPS_LOGGED = 2  # how many prompts of each step have their completions written out

UserMetrics = dict[str, list[float]]  # the values that reward functions passed to `log_metric`


class ScoredGroup(NamedTuple):
    """The completions of one prompt, with their rewards."""

    index: int  # type: ignore[assignment]  # the prompt's position in its dataset
    rewards: NDArray[np.float64]  # [completions, rewards]
    lengths: list[int]  # in sampled tokens
    answers: list[Answer]


@dataclass(frozen=True)
class Scores:
    """The scored groups of a step, from all replicas.

    Attributes:
        groups: The groups, in the same order in every parallel layout.
        user_metrics: What the rewards logged.
        weights: The weight of each reward.
        masks_truncated: Whether truncated completions are left out of the loss.
    """

    groups: list[ScoredGroup]
    user_metrics: UserMetrics
    weights: Sequence[float]
    masks_truncated: bool

    @cached_property
    def rewards(self) -> NDArray[np.float64]:
        """`[groups, completions, rewards]`, with NaN where a reward does not apply."""
        return np.array([group.rewards for group in self.groups])

    @cached_property
    def totals(self) -> NDArray[np.float64]:
        """`[groups, completions]`: the weighted sum of the rewards."""
        return weighted_rewards(self.rewards, self.weights)

    @cached_property
    def truncated(self) -> NDArray[np.bool_]:
        """`[groups, completions]`: whether each reached the length limit."""
        return np.array([[each.cut_off for each in group.answers] for group in self.groups])

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        """`[groups, completions]`: whether each is in the loss."""
        return ~(self.truncated & self.masks_truncated)

    @cached_property
    def has_signal(self) -> NDArray[np.bool_]:
        """`[groups]`: whether any completion that is in the loss has an advantage."""
        if not self.groups:
            return np.zeros(0, bool)
        return ((advantages(self.totals, "none") != 0) & self.mask).any(axis=1)

    def with_more(self, other: "Scores") -> "Scores":
        """Returns these scores followed by `other`."""
        metrics = _merge_metrics([self.user_metrics, other.user_metrics])
        return replace(self, groups=self.groups + other.groups, user_metrics=metrics)


def score_batch(
    batch: Batch, rewards: Rewards, num_iterations: int
) -> tuple[list[ScoredGroup], UserMetrics]:
    """Calls the rewards once on each replica, and returns every replica's groups in index order."""

    def score_replica() -> tuple[list[ScoredGroup], UserMetrics]:
        rollouts = batch.rollouts()
        state = _trainer_state(batch, num_iterations) if rewards.user_rewards else None
        values, log = rewards(rollouts, state)
        rows = zip(*log.extras.values(), strict=False)
        extras = (dict(zip(log.extras, row, strict=True)) for row in rows)
        groups, shown = [], sorted(record.index for record in batch.records)[:_GROUPS_LOGGED]
        for record, rollout, group_rewards in zip(batch.records, rollouts, values, strict=True):
            answers = [
                Answer(record.index, text, rollout.ground_truth, truncated, extras=next(extras, {}))
                for text, truncated in zip(rollout.answers, rollout.truncated, strict=True)
            ]
            for number, episode in enumerate(rollout.episodes if record.index in shown else ()):
                answers[number] = replace(answers[number], turns=episode.transcript())
            lengths = [len(answer) for answer in record.answers]
            groups.append(ScoredGroup(record.index, group_rewards, lengths, answers))
        return groups, log.metrics

    by_replica = batch.gather(score_replica)
    groups = sorted((g for groups, _ in by_replica for g in groups), key=lambda group: group.index)
    return groups, _merge_metrics([metrics for _, metrics in by_replica])


def _merge_metrics(parts: list[UserMetrics]) -> UserMetrics:
    merged: UserMetrics = defaultdict(list)
    for metrics in parts:
        for name, values in metrics.items():
            merged[name] += values
    return merged


def log_scores(batch: Batch, names: list[str], scores: Scores) -> None:
    """Logs the rewards' means and deviation, and a few completions."""
    groups, totals = scores.groups, scores.totals
    metrics = {
        "reward": totals,
        **{f"reward/{name}": scores.rewards[..., i] for i, name in enumerate(names)},
        "answer_length": np.array([group.lengths for group in groups]),
        "cut_off_share": scores.truncated,
    }
    if totals.shape[1] > 1:
        metrics["no_signal_share"] = ~scores.has_signal
        if np.isfinite(totals).sum() > 1 and "reward_std" not in scores.user_metrics:
            metrics["reward_std"] = np.nanstd(totals, ddof=1, keepdims=True)
    for name, values in metrics.items():
        batch.log(name, float(np.nansum(values)), int((~np.isnan(values)).sum()))
    for name, logged in scores.user_metrics.items():
        require(name not in metrics, f"The run logs {name} itself. Give log_metric another name.")
        batch.log(name, sum(logged), len(logged))
    for group, group_totals in zip(groups[:_GROUPS_LOGGED], totals, strict=False):
        for answer, total, values in zip(group.answers, group_totals, group.rewards, strict=True):
            by_name = {n: float(v) for n, v in zip(names, values, strict=True) if not np.isnan(v)}
            batch.log_answers([replace(answer, reward=float(total), rewards=by_name)])


def _trainer_state(batch: Batch, num_iterations: int) -> Any:
    """Returns the `TrainerState` that TRL would pass to a reward. It counts optimizer updates."""
    from transformers import TrainerState

    return TrainerState(
        epoch=batch.step / batch.steps_per_epoch,
        global_step=batch.step * num_iterations,
        max_steps=batch.total_steps * num_iterations,
        num_train_epochs=math.ceil(batch.total_steps / batch.steps_per_epoch),
    )
