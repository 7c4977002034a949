"""Defines an episode: all the turns of one answer that may call tools."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.data.conversation import Conversation, Image
from nemo_vlm.data.encoding.branches import extended, text_sample
from nemo_vlm.data.encoding.sample import Sample
from nemo_vlm.data.encoding.template import Message
from nemo_vlm.data.html import data_uri
from nemo_vlm.data.media.decode import read_image
from nemo_vlm.tools.results import Parts, ToolResult

_THUMBNAIL_SIDE = 384


@dataclass(eq=False)
class SampledTurn:
    """One turn of the model's, and what its tool calls returned.

    Attributes:
        tokens: The sampled tokens, with the stop token.
        text: Their text.
        message: The turn as an assistant message, with any `tool_calls`.
        is_malformed: Whether it has a call that cannot be parsed, which ends the episode.
        results: The result of each call that was run.
        reply: The results as the model read them, through the next turn's generation prompt. It is
            None for the last turn, also if that turn's results did not fit.
    """

    tokens: Ints
    text: str
    message: Message
    is_malformed: bool = False
    results: list[ToolResult] = field(default_factory=list)
    reply: Sample | None = None


@dataclass(eq=False)
class Episode:
    """One answer to a prompt, with tools.

    Attributes:
        turns: The model's turns.
        observation: What the environment's `reset` added to the prompt's last message.
        prompt: With an environment, the encoded prompt, including that observation.
        environment: Its environment. Only the rank that runs the tools and the rewards has it.
        start_reward: Starts that environment's `get_reward`.
    """

    turns: list[SampledTurn] = field(default_factory=list)
    observation: Parts = ()
    prompt: Sample | None = None
    environment: Any = None
    start_reward: Callable[[], Future[Any]] | None = None

    @property
    def sampled_tokens(self) -> Ints:
        """The tokens that the model chose, which are the ones to train on."""
        return np.concatenate([turn.tokens for turn in self.turns])

    @property
    def token_ids(self) -> list[int]:
        """All tokens after the prompt, with the results, as in TRL's `completion_ids`."""
        return np.concatenate([piece.tokens for piece, _ in self._pieces()]).tolist()

    @property
    def results(self) -> list[ToolResult]:
        """The result of every call that was run."""
        return [result for turn in self.turns for result in turn.results]

    def as_sample(self, prompt: Sample) -> Sample:
        """Returns the whole sequence, whose targets are the sampled tokens.

        Args:
            prompt: The record's prompt, for an episode that has none of its own.
        """
        sample = self.prompt or prompt
        sample = replace(sample, label_rows=sample.label_rows[:0], targets=sample.targets[:0])
        for piece, is_sampled in self._pieces():
            sample = extended(sample, piece, supervised=is_sampled)
        return sample

    def messages(self) -> list[Message]:
        """Returns the assistant and tool messages, which TRL gives a reward as a completion."""
        messages = []
        for turn in self.turns:
            messages.append(turn.message)
            messages += [result.as_message() for result in turn.results] if turn.reply else []
        return messages

    def transcript(self, with_images: bool = True) -> tuple[dict[str, Any], ...]:
        """Returns each turn's `role` and `text`, and any thumbnails as data URIs in `images`."""

        def row(role: str, parts: Parts) -> dict[str, Any]:
            text = "".join(part if isinstance(part, str) else _describe(part) for part in parts)
            images = [part for part in parts if with_images and isinstance(part, Image)]
            uris = [data_uri(read_image(image), _THUMBNAIL_SIDE) for image in images]
            return {"role": role, "text": text, "images": uris}

        rows = [row("environment", self.observation)] if self.observation else []
        for turn in self.turns:
            rows.append(row("assistant", (turn.text,)))
            rows += [row("tool", result.parts) for result in turn.results]
        return tuple(rows)

    def _pieces(self) -> Iterator[tuple[Sample, bool]]:
        """Yields each turn and each reply, with whether the model sampled it."""
        for turn in self.turns:
            yield text_sample(turn.tokens), True
            if turn.reply:
                yield turn.reply, False


def with_observation(conversation: Conversation, observation: Parts) -> Conversation:
    """Returns a record with an environment's observation appended to its prompt's last message."""
    turns, last = list(conversation.turns), len(conversation.question.turns) - 1
    turns[last] = replace(turns[last], parts=(*turns[last].parts, *observation))
    return replace(conversation, turns=tuple(turns))


def _describe(image: Image) -> str:
    return f"[image of {image.width}x{image.height} pixels]"
