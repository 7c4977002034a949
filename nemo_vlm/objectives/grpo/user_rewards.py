"""Imports and calls user-defined reward functions, written for TRL, ms-swift or verl."""

import asyncio
import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.schema import nearest
from nemo_vlm.config.user_code import as_score, import_target, user_code_errors
from nemo_vlm.data.formats.values import get_path, normalize_key
from nemo_vlm.objectives.rollout import Rollout
from nemo_vlm.tools.threads import event_loop

from .reward_inputs import PER_COMPLETION, Form, has_environments, reward_arguments
from .reward_spec import BUILT_IN_REWARDS, RewardSpec

logger = logging.getLogger(__name__)

_TRAINER_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")
_VERL_COMPLETION_ARGUMENTS = ("solution_str", "predict_str")
_VERL_ARGUMENTS = (*_VERL_COMPLETION_ARGUMENTS, "ground_truth", "data_source", "extra_info")
_UNSUPPORTED_ARGUMENTS = {
    "solution_strs": "verl's form for a batch",
    "reward_input": "EasyR1's form",
    "reward_inputs": "EasyR1's form",
}
Values = list[float | None]  # one for each completion; None where the reward does not apply


class RewardLog:
    """Collects what reward functions pass to TRL's `log_metric` and `log_extra` callbacks."""

    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.extras: dict[str, list[Any]] = {}  # each column has one item for each completion

    def log_metric(self, name: str, value: float) -> None:
        """Records one value of a metric."""
        self.metrics[name].append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        """Records a column of the rollouts table. Values that are not numbers become text."""
        self.extras[column] = [v if isinstance(v, int | float | None) else str(v) for v in values]


class UserReward:
    """A user-defined reward function, called with the arguments that its signature asks for.

    Attributes:
        target: The function's import path.
        function: The callable.
        names: Its named parameters, except those that the config sets.
        configured: The parameters that the config sets.
        required: Its parameters that have no default.
        takes_kwargs: Whether it accepts `**kwargs`, and so gets every available argument.
        is_verl_style: Whether it scores one completion in each call, as in verl.
    """

    def __init__(self, spec: RewardSpec) -> None:
        self.target, self.function = spec.target, _build(spec)
        parameters = inspect.signature(self.function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.names = [parameter.name for parameter in named if parameter.name not in spec.arguments]
        self.configured = set(spec.arguments)
        self.required = [
            parameter.name for parameter in named if parameter.default is parameter.empty
        ]
        self.takes_kwargs = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        self.is_verl_style = any(name in _VERL_COMPLETION_ARGUMENTS for name in self.names)
        # ms-swift's rewards expect completions as text and TRL's as messages, whatever the data
        # has. So each form is tried, and the first that works is kept.
        self._forms: list[Form] = ["data", "messages", "text"]
        for name in _UNSUPPORTED_ARGUMENTS.keys() & set(self.required):
            raise UserError(
                f"The reward {self.target} takes {name}, which is {_UNSUPPORTED_ARGUMENTS[name]}. "
                "Wrap it in a function(completions, solution, **columns) that returns a list of "
                "numbers."
            )

    def check_columns(self, columns: Collection[str]) -> None:
        """Raises if a required parameter is neither a standard argument nor one of `columns`."""
        known = {
            *PER_COMPLETION,
            *_TRAINER_ARGUMENTS,
            *(_VERL_ARGUMENTS if self.is_verl_style else ()),
        }
        known |= set(map(normalize_key, columns))
        for name in (name for name in self.required if normalize_key(name) not in known):
            suggestion = nearest(name, [*columns, *PER_COMPLETION])
            hint = f"Did you mean {suggestion}? " if suggestion else ""
            if name == "messages":
                hint = "That is ms-swift's form: take prompts instead. "
            elif "ground_truth" in self.required:
                hint = "In verl's form, the answer's parameter is solution_str. "
            raise UserError(
                f"The reward {self.target} takes {name}, which no record has. "
                f"{hint}It can take "
                f"{', '.join([*PER_COMPLETION, *columns]):.400}. Give any other parameter a value "
                "beside the reward's _target_."
            )

    async def score(
        self, rollouts: Sequence[Rollout], trainer_state: Any, log: RewardLog
    ) -> Values:
        """Returns the reward of each completion, passing them in the first form that works.

        Args:
            rollouts: The prompts, each with its completions.
            trainer_state: Passed to a reward that takes TRL's `trainer_state`.
            log: Collects what the reward logs.

        Raises:
            UserError: If the reward raises in every form. The message names the failing sample.
        """
        trainer_arguments = {"trainer_state": trainer_state}
        trainer_arguments |= {"log_metric": log.log_metric, "log_extra": log.log_extra}
        failures = []
        for form in self._forms:
            try:
                values = list(await self._call(rollouts, form, trainer_arguments))
            except Exception as error:
                failures.append(error)
                continue
            if failures:
                logger.info("The reward %s gets its completions as %s.", self.target, form)
            self._forms = [form]
            return self._validated(values, rollouts)
        # Score the rollouts one at a time, so that the error names the sample that fails.
        for rollout in rollouts if len(rollouts) > 1 else ():
            await self.score([rollout], trainer_state, RewardLog())
        where = rollouts[0].location
        if len(rollouts) > 1:
            where += " and the others of its step"
        first, *others = dict.fromkeys(f"{type(e).__name__}: {e!s:.300}" for e in failures)
        other = (
            f" With its completions in the other form, it raised {others[-1]}." if others else ""
        )
        raise UserError(
            f"The reward {self.target} raised {first} on {where}.{other} Fix it, or have it return "
            "None for such an answer."
        )

    async def _call(
        self, rollouts: Sequence[Rollout], form: Form, trainer_arguments: dict[str, Any]
    ) -> Any:
        """Calls the function with the arguments that it takes, and returns its raw results."""
        if self.is_verl_style:
            calls = [
                self._verl_arguments(rollout, text)
                for rollout in rollouts
                for text in rollout.completions
            ]
            results = [self.function(**kwargs) for kwargs in calls]
            results = await asyncio.gather(*results) if _is_async(self.function) else results
            return [
                result["score"] if isinstance(result, Mapping) else result for result in results
            ]
        columns = [name for rollout in rollouts for name in rollout.conversation.record]
        columns += ["environments"] * has_environments(rollouts[0])
        offered = dict.fromkeys([*PER_COMPLETION, *columns, "solution", *trainer_arguments])
        known = {*map(normalize_key, offered), "image", "images"}
        names = {*self.required, *(name for name in self.names if normalize_key(name) in known)}
        if self.takes_kwargs:
            names |= offered.keys() - self.configured
        arguments: dict[str, Any] = reward_arguments(
            names - trainer_arguments.keys(), rollouts, form
        )
        return await _await_if_needed(
            self.function(
                **arguments, **{n: trainer_arguments[n] for n in names & trainer_arguments.keys()}
            )
        )

    def _verl_arguments(self, rollout: Rollout, text: str) -> dict[str, Any]:
        """Returns the keyword arguments of a verl-style reward for the completion `text`."""
        ground_truth = get_path(
            rollout.conversation.record, "reward_model.ground_truth", nesting=64
        )
        arguments: dict[str, Any] = dict.fromkeys(_VERL_COMPLETION_ARGUMENTS, text)
        arguments["ground_truth"] = rollout.ground_truth if ground_truth is None else ground_truth
        names = {*self.required, *(n for n in self.names if n in _VERL_ARGUMENTS)}
        names |= {"ground_truth", "data_source", "extra_info"} if self.takes_kwargs else set()
        return {
            name: arguments[name] if name in arguments else rollout.column(name) for name in names
        }

    def _validated(self, values: list[Any], rollouts: Sequence[Rollout]) -> Values:
        """Returns the values as floats or None. Raises unless each completion has a valid one."""
        owners = [rollout for rollout in rollouts for _ in rollout.token_ids]
        require(
            len(values) == len(owners),
            f"The reward {self.target} returned {len(values)} values for {len(owners)} "
            f"completions, the first of {rollouts[0].location}. It must return one for each.",
        )
        return [
            as_score(value, f"The reward {self.target}", rollout.location)
            for value, rollout in zip(values, owners, strict=True)
        ]


def score_together(
    rewards: list[UserReward], rollouts: Sequence[Rollout], trainer_state: Any, log: RewardLog
) -> list[Values]:
    """Returns each reward's values. The other arguments are those of `UserReward.score`.

    Ordinary rewards run in turn on this thread, while the `async` ones run concurrently on another.
    """
    calls = {reward: partial(reward.score, rollouts, trainer_state, log) for reward in rewards}
    awaited = {
        reward: asyncio.run_coroutine_threadsafe(call(), event_loop())
        for reward, call in calls.items()
        if _is_async(reward.function)
    }
    values = {
        reward: _run_synchronously(call())
        for reward, call in calls.items()
        if reward not in awaited
    }
    return [awaited[reward].result() if reward in awaited else values[reward] for reward in rewards]


def _build(spec: RewardSpec) -> Callable[..., Any]:
    """Imports a reward, and returns the callable.

    The config's arguments go to a class's constructor or a factory function, or else to each call.
    """
    setting = f"objective.rewards: {spec.target}"
    advice = f"The built-in rewards are {', '.join(BUILT_IN_REWARDS)}."
    reward = import_target(spec.target, setting, advice)
    require(callable(reward), f"{setting} is not a function.")
    with user_code_errors(
        f"{setting} cannot be built", "The keys beside its _target_ are its arguments."
    ):
        if inspect.isclass(reward) or _is_factory(reward, spec.arguments):
            reward = reward(**spec.arguments)
        elif spec.arguments:
            reward = partial(reward, **spec.arguments)
        inspect.signature(reward)
    return reward


def _is_factory(function: Callable[..., Any], configured: Collection[str]) -> bool:
    """Returns whether a function builds a reward, as TRL's `get_*` functions do.

    Such a function takes none of a reward's arguments. `configured` names those that the config
    sets.
    """
    parameters = inspect.signature(function).parameters.values()
    has_factory_name = getattr(function, "__name__", "").startswith(("get_", "make_"))
    needs_more = any(p.default is p.empty and p.name not in configured for p in parameters)
    reward_parameters = (*PER_COMPLETION, *_VERL_ARGUMENTS, *_UNSUPPORTED_ARGUMENTS)
    return (has_factory_name or not needs_more) and all(
        p.name not in reward_parameters for p in parameters
    )


def _is_async(function: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


async def _await_if_needed(returned: Any) -> Any:
    return await returned if inspect.isawaitable(returned) else returned


def _run_synchronously(coroutine: Any) -> Any:
    """Runs a coroutine that never suspends, on this thread.

    An ordinary reward must run on the main thread, because it may use signals for timeouts.
    """
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    raise UserError("A reward returned something to await. Define it with async def.")
