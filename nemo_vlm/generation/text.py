"""Decodes an answer token by token, to relate places in its text to its tokens."""

from collections.abc import Callable, Sequence

from nemo_vlm.data.encoding.template import Template


class TextStream:
    """The text of a growing list of tokens.

    Args:
        decode: Returns the text of some tokens.

    Attributes:
        text: The text so far, without a last character whose bytes are incomplete.
        spans: The start and end in `text` of each token. The tokens of one character share theirs.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self.text, self._decode = "", decode
        self.spans: list[tuple[int, int]] = []
        # A token's text may depend on the token before it, as a leading space does.
        self._previous: list[int] = []
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """Appends a token, and returns the text that it adds."""
        self._pending.append(token)
        text = self._decode(self._previous + self._pending)
        if text.endswith("\ufffd"):
            return ""
        added = text[len(self._decode(self._previous)) :]
        self.spans += [(len(self.text), len(self.text) + len(added))] * len(self._pending)
        self._previous, self._pending = self._pending, []
        self.text += added
        return added


def answer_start(text: str, template: Template) -> int | None:
    """Returns where the answer begins, after any reasoning and whitespace.

    Args:
        text: What the model has generated, with its control tokens.
        template: The chat template, which has the delimiters of reasoning.

    Returns:
        An index into `text`, or None if the reasoning has not ended.
    """
    opening, closing = template.reasoning_tags
    _, is_closed, answer = text.rpartition(closing)
    if not is_closed and (template.opens_reasoning or text.lstrip().startswith(opening.rstrip())):
        return None
    return len(text) - len(answer.lstrip())


def find_stop(text: str, stops: Sequence[str], template: Template) -> int | None:
    """Returns where the first of the `stops` is in `text`, after any reasoning, or else None."""
    if (start := answer_start(text, template)) is None:
        return None
    return min((place for stop in stops if (place := text.find(stop, start)) >= 0), default=None)
