"""Builds the arguments of a user's reward function, as TRL would."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import PIL.Image

from nemo_vlm.data.conversation import Image, Media, Turn
from nemo_vlm.objectives.rollout import Rollout
from nemo_vlm.tools.episode import with_observation

# How prompts and completions are passed. `data` follows each record's own form, as TRL does.
Form = Literal["data", "messages", "text"]
PER_COMPLETION = ("prompts", "completions", "completion_ids")


class _Messages(list):
    """A completion as a list of messages. Using it as a string raises an error."""

    def __contains__(self, item: object) -> bool:
        return super().__contains__(_reject_text(item))

    def __eq__(self, other: object) -> bool:
        return super().__eq__(_reject_text(other))

    def count(self, item: Any) -> int:
        return super().count(_reject_text(item))


def _reject_text(value: Any) -> Any:
    if isinstance(value, str):
        raise TypeError("a completion is a list of messages, and not text")
    return value


def reward_arguments(
    names: Iterable[str], rollouts: Sequence[Rollout], form: Form
) -> dict[str, list[Any]]:
    """Returns the value of each named parameter: a list with one item for each completion."""

    def values(name: str, rollout: Rollout) -> list[Any]:
        if name == "completion_ids":
            return [list(ids) for ids in rollout.token_ids]
        if name == "environments" and has_environments(rollout):
            return [episode.environment for episode in rollout.episodes]
        if name == "prompts" and any(episode.observation for episode in rollout.episodes):
            unstored = replace(rollout.conversation, record={})  # that lacks the observation
            prompts = (with_observation(unstored, each.observation) for each in rollout.episodes)
            return [_prompt(replace(rollout, conversation=each), form) for each in prompts]
        if name == "completions" and rollout.episodes and form != "text":
            return [_Messages(episode.messages()) for episode in rollout.episodes]
        if name == "completions" and _is_text(rollout, form):
            return list(rollout.completions)
        if name == "completions":
            return [_Messages([{"role": "assistant", "content": c}]) for c in rollout.completions]
        value = _prompt(rollout, form) if name == "prompts" else rollout.column(name)
        return [value] * len(rollout.token_ids)

    return {name: [v for rollout in rollouts for v in values(name, rollout)] for name in names}


def has_environments(rollout: Rollout) -> bool:
    """Returns whether a rollout's completions each acted in an environment."""
    return any(episode.environment is not None for episode in rollout.episodes)


def _is_text(rollout: Rollout, form: Form) -> bool:
    """Returns whether the prompt and completions are passed as strings, rather than messages."""
    return rollout.conversation.has_text_prompt if form == "data" else form == "text"


def _prompt(rollout: Rollout, form: Form) -> Any:
    """Returns the prompt as a string or as a list of messages."""
    conversation, turns = rollout.conversation, rollout.conversation.turns
    turns = turns[:-1] if turns[-1].role == "assistant" else turns
    if _is_text(rollout, form):
        return rollout.plain_text(conversation.last_question or turns[-1])
    if form == "data" and conversation.media:
        images = iter(rollout.images)
        return [{"role": turn.role, "content": _content(rollout, turn, images)} for turn in turns]
    if form == "data" and isinstance(messages := conversation.record.get("prompt"), list):
        return messages
    return [{"role": turn.role, "content": rollout.plain_text(turn)} for turn in turns]


def _content(
    rollout: Rollout, turn: Turn, images: Iterator[PIL.Image.Image]
) -> list[dict[str, Any]]:
    """Returns a turn as a list of typed parts, taking its images from `images` in order."""
    parts: list[dict[str, Any]] = []
    for part in turn.parts:
        if isinstance(part, Image):
            parts.append({"type": "image", "image": next(images)})
        elif isinstance(part, Media):
            parts.append({"type": "video", "video": part.file})
        else:
            parts.append({"type": "text", "text": rollout.plain_text(Turn(turn.role, (part,)))})
    return parts
