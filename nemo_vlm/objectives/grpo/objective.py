"""Group Relative Policy Optimization (Shao et al., 2024), as TRL defines it."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.objective import Requirements, RolloutSettings
from nemo_vlm.config.schema import check_types
from nemo_vlm.config.tools import ToolSettings
from nemo_vlm.objectives.base import Batch, Objective, Record

from .advantages import advantages
from .reward_spec import RewardEntry, RewardSpec, reward_entries

if TYPE_CHECKING:
    from torch import Tensor

    from nemo_vlm.config.run import RunConfig

    from .rewards import Rewards
    from .scoring import Scores

logger = logging.getLogger(__name__)

_CISPO_MAX_RATIO = 5.0  # TRL's default, from ScaleRL


@dataclass(eq=False, kw_only=True)
class GRPO(Objective):
    """Samples a group of completions for each prompt, and favours those with higher rewards.

    Attributes:
        rewards: The reward functions. Each is a built-in name, an import path, or a `_target_`
            with its arguments. None is `exact_match`, or with an environment only its own reward.
        reward_weights: The weight of each reward in their sum. None weighs them equally.
        tolerance: The relative error that the `number` reward accepts. None means 0.
        pattern: The regular expression of the `format` reward.
        soft_punish_cache: Over how many tokens before the length limit the `soft_overlong` reward
            falls from 0 to -1. None means a fifth of the limit, as in DAPO.
        num_generations: The number of completions sampled for each prompt.
        max_completion_length: The most tokens in a completion.
        temperature: The sampling temperature, which the log-probabilities use too.
        top_p: The probability mass kept by nucleus sampling.
        top_k: The number of most likely tokens to sample from. 0 keeps all.
        beta: The weight of the KL penalty against the reference model.
        loss_type: How the token losses are averaged, or `cispo`, which averages like `dapo`.
        scale_rewards: Which standard deviation divides the advantages.
        num_iterations: The number of optimizer updates on each step's completions.
        epsilon: How far the probability ratio may fall below 1 before it is clipped.
        epsilon_high: How far it may rise above 1. None means `epsilon`. For `cispo` it is the
            largest ratio itself, and None means 5.
        importance_sampling_level: Whether each `token` has its own ratio, or a whole `sequence` has
            their geometric mean, as in GSPO.
        mask_truncated_completions: Whether to leave completions that reached the length limit out
            of the loss. Their rewards still count in their group's mean.
        max_resample_times: DAPO's dynamic sampling. Groups with no signal are left out of the loss,
            and as many new prompts are drawn, up to this many times in a step.
        tools: The import paths of functions that the model may call, or `zoom`.
        environment: The import path of a class with `reset`, whose other public methods are tools.
        max_tool_calling_iterations: The most turns whose calls are run. None sets no limit.
        tool_timeout: The seconds after which a call gives the model an error.
        tool_concurrency: The most rollouts of a model replica whose calls run at once.
    """

    rewards: tuple[RewardEntry, ...] | None = None
    reward_weights: tuple[float, ...] | None = None
    tolerance: float | None = None
    pattern: str | None = None
    soft_punish_cache: int | None = None
    num_generations: int = 8
    max_completion_length: int = 512
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    beta: float = 0.0
    loss_type: Literal["dapo", "dr_grpo", "grpo", "cispo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    num_iterations: int = 1
    epsilon: float = 0.2
    epsilon_high: float | None = None
    importance_sampling_level: Literal["token", "sequence"] = "token"
    mask_truncated_completions: bool = False
    max_resample_times: int = 0
    tools: tuple[str, ...] = ()
    environment: str | None = None
    max_tool_calling_iterations: int | None = None
    tool_timeout: float = ToolSettings.tool_timeout
    tool_concurrency: int = ToolSettings.tool_concurrency

    def __post_init__(self) -> None:
        default_rewards = () if self.environment else ("exact_match",)
        self.rewards = reward_entries(default_rewards if self.rewards is None else self.rewards)
        self.tools = (self.tools,) if isinstance(self.tools, str) else tuple(self.tools)
        check_types(GRPO, self, "objective")
        self.reward_specs = [RewardSpec.parse(entry) for entry in self.rewards]
        self.tool_settings = ToolSettings.read(self, "objective")
        self._check_numbers()
        self._check_rewards()
        is_logged = {"kl": self.beta > 0, "clipped_share": self.num_iterations > 1}
        self.metrics = tuple(name for name in is_logged if is_logged[name])

    def requirements(self) -> Requirements:
        specs = self.reward_specs
        user_rewards = tuple(spec.target for spec in specs if not spec.is_built_in)
        return Requirements(
            records="prompts",
            reference="token" if self.beta else None,
            rollouts=RolloutSettings(
                num_generations=self.num_generations,
                max_completion_length=self.max_completion_length,
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                tools=self.tool_settings,
            ),
            num_iterations=self.num_iterations,
            validation_loss=False,
            ground_truth=any(spec.needs_ground_truth for spec in specs),
            all_columns=bool(user_rewards),
            user_code=user_rewards + (self.tool_settings.user_code if self.tool_settings else ()),
        )

    def check_config(self, config: RunConfig) -> None:
        if self.num_iterations == 1 and (self.epsilon != GRPO.epsilon or self.epsilon_high):
            logger.warning(
                "objective.epsilon clips only the later updates on a step's answers, and "
                "objective.num_iterations=1 has none."
            )
        is_variant = self.loss_type == "cispo" or self.importance_sampling_level == "sequence"
        if self.num_iterations == 1 and is_variant:
            logger.warning(
                "GSPO and CISPO differ from GRPO only in the later updates on a step's answers, "
                "and objective.num_iterations=1 has none."
            )

    def config_defaults(self, lora: bool) -> dict[str, Any]:
        return {"optim": {"lr": 1e-5 if lora else 1e-6}, "checkpoint": {"keep_best": "val/reward"}}

    def verification_arguments(self) -> dict[str, Any]:
        """Uses short completions and a pseudo-random reward, as equal rewards give no gradient."""
        return {
            "max_completion_length": 6,
            "rewards": [f"{__package__}.rewards.hash_reward"],
            "mask_truncated_completions": False,
            **dict.fromkeys(("reward_weights", "tolerance", "pattern", "soft_punish_cache")),
        }

    @cached_property
    def reward_functions(self) -> Rewards:
        """The reward functions. Users' own are imported on first use."""
        from .rewards import Rewards

        limit = self.max_completion_length
        overlong = limit - (self.soft_punish_cache or limit / 5), limit
        return Rewards(
            self.reward_specs, self.tolerance, self.pattern, overlong, self.tool_settings
        )

    def check_columns(self, columns: Collection[str]) -> None:
        self.reward_functions.check_columns(columns)

    def prepare(self, batch: Batch) -> None:
        """Scores every replica's rollouts, and sets the advantages of this replica's records."""
        from .scoring import log_scores

        scores = self._score(batch)
        wanted = len(scores.groups)
        for _ in range(self.max_resample_times if batch.training else 0):
            if missing := wanted - int(scores.has_signal.sum()):
                scores = scores.with_more(self._score(batch.sample_more(missing)))
        if not scores.groups:
            return
        log_scores(batch, self.reward_functions.names, scores)
        totals = scores.totals
        if self.max_resample_times and batch.training:
            batch.log("resampled_prompts", len(scores.groups) - wanted, 1)
            totals = np.where(scores.has_signal[:, None], totals, np.nan)
        rows = {group.index: row for row, group in enumerate(scores.groups)}
        by_row = advantages(totals, self.scale_rewards)
        needs_kl = self.beta and not self.max_resample_times
        for record in batch.records:
            row = rows[record.index]
            record.advantages, record.answer_mask = by_row[row], scores.mask[row]
            record.skip = not (scores.has_signal[row] or (needs_kl and scores.mask[row].any()))

    def _score(self, batch: Batch) -> Scores:
        from .scoring import Scores, score_batch

        groups, user_metrics = score_batch(batch, self.reward_functions, self.num_iterations)
        given = self.reward_weights or ()  # an environment's reward comes last, and has weight 1
        weights = [*given, *[1] * (len(self.reward_functions.names) - len(given))]
        return Scores(groups, user_metrics, weights, self.mask_truncated_completions)

    def sums(
        self, record: Record, log_probs: Sequence[Tensor], **per_token: Sequence[Tensor]
    ) -> Mapping[str, Tensor | float]:
        import torch

        from nemo_vlm.parallel.mappings import to_device

        assert record.old_log_probs is not None and record.advantages is not None
        policy = torch.cat(list(log_probs))
        lengths = np.array([len(answer) for answer in record.answers])

        def for_each_token(per_answer: np.ndarray) -> Tensor:
            return to_device(per_answer.repeat(lengths).astype(np.float32), policy.device)

        log_ratio = log_weight = policy - torch.cat(list(record.old_log_probs))
        if self.importance_sampling_level == "sequence":
            answers = log_ratio.split(lengths.tolist())
            log_weight = torch.cat([answer.mean().expand(len(answer)) for answer in answers])
        losses, is_clipped = self._policy_loss(
            policy, log_weight.exp(), for_each_token(record.advantages)
        )
        terms = {"clipped_share": is_clipped}
        if record.ref_log_probs is not None:
            difference = torch.cat(list(record.ref_log_probs)) - policy
            terms["kl"] = difference.exp() - difference - 1
            losses = losses + self.beta * log_ratio.exp() * terms["kl"]
        terms["loss"] = losses / for_each_token(lengths) if self.loss_type == "grpo" else losses
        mask = for_each_token(_answer_mask(record))
        return {name: (terms[name] * mask).sum() for name in ("loss", *self.metrics)}

    def _policy_loss(
        self, log_probs: Tensor, ratio: Tensor, advantage: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns each token's loss and whether it was clipped. Every tensor is `[tokens]`."""
        if self.loss_type == "cispo":  # it clips the weight, so every token keeps a gradient
            clipped = ratio.detach().clamp(max=self.epsilon_high or _CISPO_MAX_RATIO)
            losses = -clipped * advantage * log_probs
        else:
            clipped = ratio.clamp(1 - self.epsilon, 1 + (self.epsilon_high or self.epsilon))
            losses = -(ratio * advantage).minimum(clipped * advantage)
        return losses, (clipped - ratio) * advantage < 0

    def counts(self, record: Record) -> Mapping[str, float]:
        answers = len(record.answers)
        tokens = int(_answer_mask(record) @ [len(answer) for answer in record.answers])
        if record.skip and self.max_resample_times:
            answers = tokens = 0
        divisors = {"dr_grpo": answers * self.max_completion_length, "grpo": answers}
        return {"loss": divisors.get(self.loss_type, tokens)} | dict.fromkeys(self.metrics, tokens)

    def _check_numbers(self) -> None:
        require(
            self.temperature > 0, "objective.temperature must be above 0, or answers are equal."
        )
        require(
            self.num_generations > 1 and self.top_k != 1,
            "GRPO compares a prompt's answers. It needs objective.num_generations of 2 or more, "
            "and an objective.top_k other than 1.",
        )
        for key in ("beta", "tolerance", "max_resample_times"):
            value = getattr(self, key) or 0
            require(value >= 0, f"objective.{key} must be at least 0, not {value}.")
        for key in ("epsilon", "epsilon_high", "soft_punish_cache"):
            value = getattr(self, key)
            require(value is None or value > 0, f"objective.{key} must be above 0, not {value}.")
        require(
            (self.soft_punish_cache or 0) <= self.max_completion_length,
            "objective.soft_punish_cache must be at most objective.max_completion_length.",
        )
        require(
            self.loss_type != "cispo"
            or (self.epsilon == GRPO.epsilon and (self.epsilon_high or 1) >= 1),
            "objective.loss_type=cispo takes no objective.epsilon, and its objective.epsilon_high "
            "is the largest ratio itself. Set that to 1 or more, or leave it at 5.",
        )

    def _check_rewards(self) -> None:
        targets = [spec.target for spec in self.reward_specs]
        require(
            (targets or self.environment)
            and len({spec.name for spec in self.reward_specs}) == len(targets),
            "objective.rewards must list at least one reward, and no two with the same name.",
        )
        require(
            len(self.reward_weights or targets) == len(targets),
            f"objective.reward_weights must have a number for each of the {len(targets)} rewards.",
        )
        require(
            (self.pattern is not None) == ("format" in targets),
            "The reward format and objective.pattern, its regular expression, need each other.",
        )
        for key, reward in ("tolerance", "number"), ("soft_punish_cache", "soft_overlong"):
            require(
                getattr(self, key) is None or reward in targets,
                f"objective.{key} does nothing without {reward} in objective.rewards.",
            )
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise UserError(f"objective.pattern is not a regular expression: {error}.") from None


def _answer_mask(record: Record) -> np.ndarray:
    """Returns `[answers]`: whether each answer is in the loss. All are, unless `prepare` said."""
    return np.ones(len(record.answers), bool) if record.answer_mask is None else record.answer_mask
