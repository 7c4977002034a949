"""Scores completions with a run's reward functions: the built-in ones, and the user's."""

import math
import re
import zlib
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_vlm.config.errors import require
from nemo_vlm.config.tools import ToolSettings
from nemo_vlm.config.user_code import as_score
from nemo_vlm.evaluation.final_answer import final_answer
from nemo_vlm.evaluation.metrics import METRICS
from nemo_vlm.objectives.rollout import Rollout
from nemo_vlm.tools.spec import ToolSpec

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
        tools: The rollouts' tools. An environment's `get_reward` is one more reward, at the end.

    Attributes:
        names: The name of each reward, which for an environment's is that of its class.
    """

    def __init__(
        self,
        specs: list[RewardSpec],
        tolerance: float | None = None,
        pattern: str | None = None,
        overlong: tuple[float, float] = (0, math.inf),
        tools: ToolSettings | None = None,
    ) -> None:
        self.specs, self.tolerance, self.pattern, self.overlong = (
            specs,
            tolerance,
            pattern,
            overlong,
        )
        self.user_rewards = {spec.name: UserReward(spec) for spec in specs if not spec.is_built_in}
        self.names = [spec.name for spec in specs]
        self._environment = ToolSpec(tools).environment_class if tools else None
        if self._environment and hasattr(self._environment, "get_reward"):
            self.names.append(self._environment.__name__)
        require(self.names, "The environment has no get_reward. Add one, or set objective.rewards.")

    def check_columns(self, columns: Collection[str]) -> None:
        """Raises a `UserError` if a user's reward has a parameter that no column can fill."""
        for reward in self.user_rewards.values():
            reward.check_columns([*columns, "environments"] if self._environment else columns)

    def __call__(self, rollouts: Sequence[Rollout], trainer_state: Any = None) -> RewardValues:
        """Returns every reward of every completion, and what the user's rewards logged."""
        log = RewardLog()
        from_environments = [_environment_rewards(rollouts) for _ in self.names[len(self.specs) :]]
        results = score_together(list(self.user_rewards.values()), rollouts, trainer_state, log)
        user_values = dict(zip(self.user_rewards, results, strict=True))
        by_reward = [
            self._built_in(spec.target, rollouts) if spec.is_built_in else user_values[spec.name]
            for spec in self.specs
        ] + from_environments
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


def _environment_rewards(rollouts: Sequence[Rollout]) -> list[float | None]:
    """Returns what each completion's environment gives from `get_reward`. They run at once."""
    started = [
        (episode.start_reward(), rollout.location)
        for rollout in rollouts
        for episode in rollout.episodes
        if episode.start_reward
    ]
    return [as_score(future.result(), "get_reward", location) for future, location in started]


def hash_reward(completion_ids: list[list[int]]) -> list[float]:
    """A pseudo-random reward for `nemo-vlm-verify`: other completions give another mean."""
    return [zlib.crc32(repr(ids).encode()) % 1000 / 1000 for ids in completion_ids]
