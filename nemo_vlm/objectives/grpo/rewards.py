"""Scores completions with a run's reward functions: the built-in ones, and the user's."""

import math
import re
import zlib
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_vlm.evaluation.final_answer import final_answer
from nemo_vlm.evaluation.metrics import METRICS
from nemo_vlm.objectives.rollout import Rollout

from .reward_spec import RewardSpec
from .user_rewards import RewardLog, UserReward, score_together


class RewardValues(NamedTuple):
    rewards: NDArray[np.float64]  # [prompts, completions, rewards]; NaN where one does not apply
    log: RewardLog


class Rewards:
    """A run's reward functions. Building this imports the user's.

    Args:
        specs: The rewards, in the order of their values.
        tolerance: The relative error that the `number` reward accepts.
        pattern: The regular expression of the `format` reward.
        overlong: The lengths in tokens at which the `soft_overlong` reward is 0 and -1.
    """

    def __init__(
        self,
        specs: list[RewardSpec],
        tolerance: float | None = None,
        pattern: str | None = None,
        overlong: tuple[float, float] = (0, math.inf),
    ) -> None:
        self.specs, self.tolerance, self.pattern, self.overlong = (
            specs,
            tolerance,
            pattern,
            overlong,
        )
        self.user_rewards = {spec.name: UserReward(spec) for spec in specs if not spec.is_built_in}

    def check_columns(self, columns: Collection[str]) -> None:
        """Raises a `UserError` if a user's reward has a parameter that no column can fill."""
        for reward in self.user_rewards.values():
            reward.check_columns(columns)

    def __call__(self, rollouts: Sequence[Rollout], trainer_state: Any = None) -> RewardValues:
        """Returns every reward of every completion, and what the user's rewards logged."""
        log = RewardLog()
        results = score_together(list(self.user_rewards.values()), rollouts, trainer_state, log)
        user_values = dict(zip(self.user_rewards, results, strict=True))
        by_reward = [
            self._built_in(spec.target, rollouts) if spec.is_built_in else user_values[spec.name]
            for spec in self.specs
        ]
        rewards = np.array(by_reward, dtype=float).T.reshape(len(rollouts), -1, len(by_reward))
        return RewardValues(rewards, log)

    def _built_in(self, name: str, rollouts: Sequence[Rollout]) -> list[float | None]:
        if name == "soft_overlong":
            lengths = [len(ids) for rollout in rollouts for ids in rollout.token_ids]
            return list(np.interp(lengths, self.overlong, (0, -1)))
        answers = [(text, rollout) for rollout in rollouts for text in rollout.answers]
        if name == "format":
            pattern = re.compile(self.pattern or "", re.DOTALL)
            return [float(bool(pattern.fullmatch(text))) for text, _ in answers]
        metric = METRICS["field_f1" if name == "json_fields" else name]
        if name == "number":
            metric = partial(metric, tolerance=self.tolerance or 0)  # type: ignore[call-arg]
        return [metric(final_answer(text), rollout.truth) for text, rollout in answers]


def hash_reward(completion_ids: list[list[int]]) -> list[float]:
    """A pseudo-random reward for `nemo-vlm-verify`: other completions give another mean."""
    return [zlib.crc32(repr(ids).encode()) % 1000 / 1000 for ids in completion_ids]
