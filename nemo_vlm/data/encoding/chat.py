"""Renders a conversation with its chat template, and marks the supervised spans."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from os.path import commonprefix
from typing import Any

from nemo_vlm.config.tools import WITH_TOOLS
from nemo_vlm.data.conversation import Box, BoxLabel, Conversation, Image, Media, SampleError, Turn
from nemo_vlm.data.encoding import boxes
from nemo_vlm.data.encoding.template import Message, TemplateFailure
from nemo_vlm.data.encoding.tokenizer import SUPERVISION, Tokenizer, any_of, with_reasoning
from nemo_vlm.models.media.rules import MediaRules

_FIX = "set data.chat_template to one that can"
_TOOLS_FIX = f"set data.chat_template={WITH_TOOLS}"
_RECENT_TURNS = 16  # about how many turns before an answer are rendered to find where it starts
_JSON_VALUE = re.compile(r'[:,\[]\s*"\Z')  # text that ends by opening a JSON string value
# A generation prompt may have opened the block, so data often has only the closing tag.
_INLINE_REASONING = re.compile(r"(?:\s*<think>)?(.*?)</think>\n*", re.DOTALL)

_SPLIT = "data.split_turns=auto makes each answer a separate sample"
DROPS_EARLIER_REASONING = (
    f"the chat template drops the reasoning of an earlier turn, so it is not trained on; "
    f"{_SPLIT}, which keeps its reasoning"
)
DROPS_ALL_REASONING = (
    f"the chat template drops the reasoning, so it is not trained on; {_FIX} write it, or leave "
    "it out with data.ignore=[messages.reasoning_content]"
)
DROPS_TOOLS = (
    f"the chat template does not write the record's tools; {_TOOLS_FIX}, or set data.ignore=[tools]"
)
THINKING_IS_OFF = (
    "an answer has reasoning, but the generation prompt turns thinking off; "
    "set data.chat_template_kwargs.enable_thinking=true"
)


class ChatRenderer:
    """Renders conversations as text, in which each image or video is a single placeholder."""

    def __init__(self, tokenizer: Tokenizer, rules: MediaRules, as_generated: bool = False) -> None:
        """Detects whether the template writes the media placeholders itself.

        Args:
            tokenizer: Provides the chat template, and escapes users' text.
            rules: The model's media rules.
            as_generated: Whether a sample's only supervised answer follows the whole generation
                prompt, as it does at inference. It matters if `Template.omits_empty_reasoning`.
        """
        self._escape, self._template, self._rules = tokenizer.escape, tokenizer.template, rules
        self._as_generated = as_generated
        self._ends = re.compile(any_of([self._template.end_of_turn, self._template.end_of_call]))
        self._video_kind = "image" if rules.video_token == rules.image_token else "video"
        self._template_writes_media = self._template.writes_part(
            "image", rules.image_token
        ) and self._template.writes_part(self._video_kind, rules.video_token)

    def training_text(self, conversation: Conversation) -> str:
        """Renders a conversation, with a `SUPERVISION` marker on each side of each answer.

        Only supervised answers are marked. A span includes the token that ends the turn.
        """
        messages, tools = self._messages(conversation)
        text = self._render(messages, tools, add_generation_prompt=False)
        pieces, done = [], 0
        for _, start, stop in self._answer_spans(conversation, messages, tools, text):
            pieces += [text[done:start], text[start:stop]]
            done = stop
        if self._as_generated and self._template.omits_empty_reasoning and len(pieces) == 2:
            prompt = self._render(messages[:-1], tools, add_generation_prompt=True)
            if self._template.reasoning_tags[1] not in pieces[1]:
                pieces[0] = prompt
        return SUPERVISION.join([*pieces, text[done:]])

    def warnings(self, conversation: Conversation) -> Iterator[str]:
        """Yields a warning for each mismatch between the conversation and the chat template."""
        template = self._template
        if conversation.tools and "tools" not in template.source:
            yield DROPS_TOOLS
        if template.thinking_is_off and any(map(self._reasoning, conversation.turns)):
            yield THINKING_IS_OFF
        elif template.omits_empty_reasoning and not self._as_generated:
            yield (
                "the generation prompt ends in an empty reasoning block that the chat template "
                f"leaves out of finished answers; {_SPLIT}, which follows that prompt"
            )

    def reasoning_texts(self, conversation: Conversation) -> Iterator[tuple[str, str | None]]:
        """Yields each supervised answer's reasoning, with a warning if the template drops it."""
        messages, tools = self._messages(conversation)
        by_marker = {}
        for position, turn in enumerate(conversation.turns):
            if reasoning := self._reasoning(turn):
                # Render a marker in its place: the reasoning's text might also occur in the answer.
                marker = f"{SUPERVISION}{position}{SUPERVISION}"
                by_marker[marker] = position, self._escape(reasoning)
                if "reasoning_content" in messages[position]:
                    messages[position]["reasoning_content"] = marker
                else:
                    messages[position] |= self._template.message(
                        turn.role, with_reasoning(marker, "A")
                    )
        rendered = set(
            self._render(messages, tools, add_generation_prompt=False).split(SUPERVISION)[1::2]
        )
        question = self._template.message("user", "Q")
        for marker, (position, reasoning) in by_marker.items():
            if str(position) in rendered:
                yield reasoning, None
            else:
                as_last = self._render(
                    [question, messages[position]], None, add_generation_prompt=False
                )
                yield (
                    reasoning,
                    DROPS_EARLIER_REASONING if marker in as_last else DROPS_ALL_REASONING,
                )

    def prompt_text(self, conversation: Conversation) -> str:
        """Renders a conversation followed by the generation prompt."""
        return self._render(*self._messages(conversation), add_generation_prompt=True)

    def results_text(self, results: Sequence[tuple[str, tuple[str | Image, ...]]]) -> str:
        """Renders what follows a turn's tool calls: their results, then the generation prompt.

        Args:
            results: The tool's name and the result's parts, for each call.
        """
        calls = tuple(
            {"type": "function", "id": f"{n:09}", "function": {"name": name, "arguments": {}}}
            for n, (name, _) in enumerate(results)
        )
        turns = Turn("user", ("a",)), Turn("assistant", (), tool_calls=calls)
        before, _ = self._messages(Conversation(turns))
        replies = [
            self._message(Turn("tool", parts))
            | {"name": self._escape(name), "tool_call_id": call["id"]}
            for call, (name, parts) in zip(calls, results, strict=True)
        ]
        # The text before may change when results follow it, but its number of turns does not.
        turns_before = len(self._ends.findall(self._render(before, None, False)))
        text = self._render(before + replies, None, add_generation_prompt=True)
        return self._ends.split(text, maxsplit=turns_before)[-1]

    def plain_text(self, turn: Turn) -> str:
        """Returns a turn's text, without its media."""
        return self._join_parts([part for part in turn.parts if not isinstance(part, Media)], turn)

    def ground_truth_text(self, turn: Turn) -> str:
        """Returns the ground truth text of an answer, reasoning included, for the metrics."""
        reasoning = turn.reasoning.strip() if self._template.writes_reasoning else ""
        return with_reasoning(reasoning, self.plain_text(turn))

    def _reasoning(self, turn: Turn) -> str:
        """Returns a supervised turn's reasoning, from its field or from `<think>` in its text."""
        if not has_reasoning(turn):
            return ""
        inline = _INLINE_REASONING.match(self.plain_text(turn))
        return (turn.reasoning or (inline[1] if inline else "")).strip()

    def write(self, part: str | Box | BoxLabel) -> str:
        """Returns the text of one part. A box or its label is formatted as the model writes it."""
        return part if isinstance(part, str) else boxes.write(part, self._rules)

    def _join_parts(self, parts: list[Any], turn: Turn) -> str:
        """Joins the text of a turn's parts. A box label inside a JSON string is escaped."""
        texts = [""]
        for part in parts:
            in_string = turn.role == "assistant" and _JSON_VALUE.search(texts[-1][-8:]) is not None
            texts.append(
                part if isinstance(part, str) else boxes.write(part, self._rules, in_string)
            )
        return "".join(texts)

    def _answer_spans(
        self, conversation: Conversation, messages: list[Message], tools: Any, text: str
    ) -> Iterator[tuple[Turn, int, int]]:
        """Yields each supervised turn with its start and stop in `text`, the whole conversation.

        An answer starts where its prompt ends. But the rendered prompt need not be a prefix of
        `text`, because templates drop the reasoning of earlier turns. So the answer is found by
        counting end-of-turn tokens: both have the same number before it, and users cannot type one.
        To avoid quadratic time, the prompts of a long conversation leave out its middle turns.
        """
        starts = [0, *(match.end() for match in self._ends.finditer(text))]
        answers = [
            position for position, turn in enumerate(conversation.turns) if turn.role == "assistant"
        ]

        def prompt(recent: int, position: int) -> tuple[int, str]:
            """Renders the prompt of the turn at `position`, skipping history before `recent`.

            Returns the number of finished turns in the prompt, and the text after them.
            """
            history = messages[: answers[0]] + messages[recent:position]
            *ended, opening = self._ends.split(
                self._render(history, tools, add_generation_prompt=True)
            )
            return len(ended), opening

        recent, skipped_turns = answers[0] if answers else 0, 0
        for number, position in enumerate(answers):
            turn, skip_more = conversation.turns[position], position - recent > _RECENT_TURNS
            if not (turn.supervised or skip_more):
                continue
            ended, opening = prompt(recent, position)
            ended += skipped_turns
            if turn.supervised:
                span = self._find_answer(text, starts, ended, opening)
                # A template that numbers its turns needs them all.
                span = span or self._find_answer(text, starts, *prompt(answers[0], position))
                if not span:
                    raise SampleError(
                        f"the chat template does not keep an answer after its prompt; {_FIX}"
                    )
                yield turn, *span
            if skip_more:
                recent = answers[number - 1]
                skipped_turns = ended - prompt(recent, position)[0]

    def _find_answer(
        self, text: str, starts: list[int], ended: int, opening: str
    ) -> tuple[int, int] | None:
        """Returns the start and stop of an answer in `text`, or None if its prompt is not there.

        Args:
            text: The whole rendered conversation.
            starts: The offset in `text` of each turn.
            ended: The number of finished turns in the answer's prompt.
            opening: The rest of that prompt, such as the assistant's header.
        """
        if ended + 1 >= len(starts):
            return None
        rest = text[starts[ended] : starts[ended] + len(opening)]
        shared = commonprefix([rest, opening])  # noqa: RUF071
        # Ignore a partial tag: a prompt's <think> and an answer's <table> both start with "<t".
        start = len(shared if shared == opening else re.sub(r"<[^<>\s]*\Z", "", shared))
        # After a tool's result, a prompt may only open the reasoning.
        history = opening.removesuffix(self._template.generation_prompt)
        if start < len(history.removesuffix(self._template.reasoning_tags[0])):
            return None
        return starts[ended] + start, starts[ended + 1]

    def _render(
        self, messages: list[Message], tools: list[Any] | None, add_generation_prompt: bool
    ) -> str:
        """Applies the chat template, and raises `SampleError` if it fails."""
        try:
            return self._template.render(
                messages, tools, add_generation_prompt=add_generation_prompt
            )
        except TemplateFailure as error:
            raise SampleError(f"the chat template fails on this conversation: {error}") from None

    def _messages(self, conversation: Conversation) -> tuple[list[Message], list[Any] | None]:
        """Converts a conversation to the template's messages and tools, with all text escaped."""
        try:
            messages = [self._message(turn) for turn in conversation.turns]
            return messages, self._escape_all(conversation.tools) or None
        except UnicodeEncodeError:
            raise SampleError(
                "the text holds half a surrogate pair, which is not Unicode"
            ) from None

    def _message(self, turn: Turn) -> Message:
        """Converts a turn to a message, or raises `SampleError` if the template would lose data."""
        if turn.role not in self._template.roles:
            raise SampleError(f"the chat template cannot write a {turn.role} turn; {_FIX}")
        if turn.role == "assistant" and self._template.writes_reasoning and not turn.reasoning:
            turn = self._extract_reasoning(turn)
        parts: list[dict[str, str]] = []
        # Adjacent texts are escaped together, or two halves could join into a special token.
        for is_media, neighbours in groupby(turn.parts, lambda part: isinstance(part, Media)):
            run: list[Any] = list(neighbours)
            if is_media:
                parts += map(self._media_part, run)
            elif text := self._escape(self._join_parts(run, turn)):
                parts.append({"type": "text", "text": text})
        if all(part["type"] == "text" for part in parts):
            message = self._template.message(turn.role, "".join(part["text"] for part in parts))
        else:
            message = {"role": turn.role, "content": parts}
        if turn.reasoning:
            message["reasoning_content"] = self._escape(turn.reasoning)
        if turn.tool_calls:
            if "tool_calls" not in self._template.source:
                raise SampleError(f"the chat template cannot write tool calls; {_TOOLS_FIX}")
            if self._template.puts_call_text_last and self.plain_text(turn).strip():
                raise SampleError(
                    "the chat template writes a tool call's text after the result; "
                    "remove the text, or give it as reasoning_content"
                )
            message["tool_calls"] = self._escape_all(turn.tool_calls)
        return message

    def _extract_reasoning(self, turn: Turn) -> Turn:
        """Moves inline `<think>` reasoning to the turn's field, where the template expects it."""
        text = self.plain_text(turn)
        inline = _INLINE_REASONING.match(text)
        if not inline or "<think>" in inline[1]:  # text before it would be lost
            return turn
        return replace(turn, parts=(text[inline.end() :],), reasoning=inline[1].strip("\n"))

    def _media_part(self, media: Media) -> dict[str, str]:
        """Returns an image or video part for the template, or else the placeholder as text."""
        rules, is_image = self._rules, isinstance(media, Image)
        if self._template_writes_media and (is_image or not rules.video_is_text):
            return {"type": "image" if is_image else self._video_kind}
        placeholder = rules.image_token if is_image else rules.video_token
        return {"type": "text", "text": rules.opening + placeholder + rules.closing}

    def _escape_all(self, value: Any) -> Any:
        """Escapes every string in a JSON-like value."""
        if isinstance(value, dict):
            return {self._escape_all(key): self._escape_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape_all(item) for item in value]
        return self._escape(value) if isinstance(value, str) else value


def has_reasoning(turn: Turn) -> bool:
    """Returns whether a turn is supervised and has reasoning, in its field or inline."""
    inline = (isinstance(part, str) and "</think>" in part for part in turn.parts)
    return turn.supervised and (bool(turn.reasoning) or any(inline))
