"""A conversation as the text of its chat template, with the supervised stretches marked."""

import logging
import re
from functools import cache
from itertools import groupby
from os.path import commonprefix
from typing import Any

from nemo_vlm.data.conversation import BadSample, Box, Conversation, Image, Media, Reference, Turn
from nemo_vlm.data.template import Message, TemplateFailure
from nemo_vlm.data.tokenizer import SUPERVISION, Tokenizer
from nemo_vlm.families.media.rules import MediaRules

_FIX = "set data.chat_template to one that can"


class Chat:
    """Each image or video is still a single placeholder in the texts that this returns."""

    def __init__(self, tokenizer: Tokenizer, rules: MediaRules) -> None:
        self._escape, self._template, self._rules = tokenizer.escape, tokenizer.template, rules
        self._video_kind = "image" if rules.video_token == rules.image_token else "video"
        self._template_writes_media = self._template.writes_part(
            "image", rules.image_token
        ) and self._template.writes_part(self._video_kind, rules.video_token)

    def training_text(self, conversation: Conversation) -> str:
        messages, tools = self._messages(conversation)
        text = self._render(messages, tools, prompt=False)
        pieces, done = [], 0
        for place, turn in enumerate(conversation.turns):
            if turn.supervised:
                prompt = self._render(messages[:place], tools, prompt=True)
                start, stop = self._find_answer(text, prompt)
                pieces += [text[done:start], text[start:stop]]
                done = stop
        return SUPERVISION.join([*pieces, text[done:]])

    def prompt_text(self, conversation: Conversation) -> str:
        return self._render(*self._messages(conversation), prompt=True)

    def plain_text(self, turn: Turn) -> str:
        """What a turn says, without its media."""
        return "".join(self.write(part) for part in turn.parts if not isinstance(part, Media))

    def write(self, part: str | Box | Reference) -> str:
        if isinstance(part, Box):
            return self._rules.box(part.coordinates, (part.image.width, part.image.height))
        return self._rules.reference(part.text) if isinstance(part, Reference) else part

    def _find_answer(self, text: str, prompt: str) -> tuple[int, int]:
        """Where the answer to `prompt` lies in the text of the whole conversation.

        A prompt need not be a prefix of that text: templates drop the reasoning of earlier turns.
        But both have as many turns before the answer, and users cannot type the end of a turn.
        """
        end = self._template.end_of_turn
        *earlier, opening = prompt.split(end)
        rest = text.split(end, len(earlier))[-1]
        shared = commonprefix([rest, opening])  # noqa: RUF071
        # A prompt's <think> and an answer's <table> begin alike, by chance.
        start = len(shared if shared == opening else re.sub(r"<[^<>\s]*\Z", "", shared))
        stop = rest.find(end, start)
        if stop < 0 or start < len(opening.removesuffix(self._template.generation_prompt)):
            raise BadSample(f"the chat template does not keep an answer after its prompt; {_FIX}")
        offset = len(text) - len(rest)
        return offset + start, offset + stop + len(end)

    def _render(self, messages: list[Message], tools: list[Any] | None, prompt: bool) -> str:
        try:
            return self._template.render(messages, tools, prompt=prompt)
        except TemplateFailure as error:
            raise BadSample(f"the chat template fails on this conversation: {error}") from None

    def _messages(self, conversation: Conversation) -> tuple[list[Message], list[Any] | None]:
        if conversation.tools and "tools" not in self._template.source:
            _warn_of_unwritten_tools()
        try:
            messages = [self._message(turn) for turn in conversation.turns]
            return messages, self._escape_all(conversation.tools) or None
        except UnicodeEncodeError:
            raise BadSample("the text holds half a surrogate pair, which is not Unicode") from None

    def _message(self, turn: Turn) -> Message:
        if turn.role not in self._template.roles:
            raise BadSample(f"the chat template cannot write a {turn.role} turn; {_FIX}")
        parts: list[dict[str, str]] = []
        # Neighbouring texts are escaped as one, or two halves could make a special token.
        for _, neighbours in groupby(turn.parts, lambda part: isinstance(part, Media)):
            texts = []
            for part in neighbours:
                if isinstance(part, Media):
                    parts.append(self._media_part(part))
                else:
                    texts.append(self.write(part))
            if text := self._escape("".join(texts)):
                parts.append({"type": "text", "text": text})
        if all(part["type"] == "text" for part in parts):
            message = self._template.message(turn.role, "".join(part["text"] for part in parts))
        else:
            message = {"role": turn.role, "content": parts}
        if turn.tool_calls:
            if "tool_calls" not in self._template.source:
                raise BadSample(f"the chat template cannot write tool calls; {_FIX}")
            message["tool_calls"] = self._escape_all(turn.tool_calls)
        return message

    def _media_part(self, media: Media) -> dict[str, str]:
        rules, is_image = self._rules, isinstance(media, Image)
        if self._template_writes_media:
            return {"type": "image" if is_image else self._video_kind}
        placeholder = rules.image_token if is_image else rules.video_token
        return {"type": "text", "text": rules.opening + placeholder + rules.closing}

    def _escape_all(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape_all(key): self._escape_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape_all(item) for item in value]
        return self._escape(value) if isinstance(value, str) else value


@cache
def _warn_of_unwritten_tools() -> None:
    logging.getLogger(__name__).warning(
        "Some records list tools, but the chat template does not write them, so the model does "
        "not see them. Set data.chat_template to one that does."
    )
