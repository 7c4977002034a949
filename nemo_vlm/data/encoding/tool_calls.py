"""Reads tool calls from a model's text, with transformers' response parser."""

from collections.abc import Sequence
from typing import Any

from nemo_vlm.config.errors import UserError
from nemo_vlm.data.encoding.template import Message, TemplateFailure
from nemo_vlm.data.encoding.tokenizer import Tokenizer, any_of

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# The `tool_calls` field of a response template, for checkpoints that come without one.
_CALL_FORMATS = (
    {  # JSON in tags: Qwen2.5, Qwen3, InternVL, and our own templates
        "open_pattern": r"\s*<tool_call>",
        "close_pattern": r"</tool_call>\s*",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    {  # a tag for each argument: Qwen3.5
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^\n>]+)>",
        "close_pattern": r"</tool_call>\s*",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>"
        },
        "transform": _NAMED,
    },
    {  # like JSON, with bare keys and a token for the quotation mark
        "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
        "close_pattern": r"<tool_call\|>\s*",
        "content": "json",
        "content_args": {"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
        "transform": _NAMED,
    },
    {  # a list of calls in Python's syntax, which is parsed and never evaluated: LFM2
        "open": "<|tool_call_start|>",
        "close_pattern": r"<\|tool_call_end\|>\s*",
        "content": "python-call-list",
        "transform": {
            "type": "function",
            "function": {"name": "{name}", "arguments": "{arguments}"},
        },
        "transform_each": True,
        "repeats": False,
    },
)
_PROBE = {"type": "function", "function": {"name": "look", "arguments": {"at": "a b"}}}


class CallParser:
    """Parses a sampled turn into an assistant message, as TRL does.

    It uses the checkpoint's response template, or else the known format that reads back a call that
    the chat template wrote.

    Args:
        tokenizer: The model's tokenizer and chat template.
        schemas: The tools' JSON schemas, which give untyped arguments their types.
    """

    def __init__(self, tokenizer: Tokenizer, schemas: list[Any]) -> None:
        self._tokenizer, self._schemas, template = tokenizer, schemas, tokenizer.template
        opening, closing = template.reasoning_tags
        stops = (tokenizer.decode([stop], control_tokens=True) for stop in tokenizer.stop_ids)
        fields = {
            "reasoning_content": {"open": opening, "close_pattern": any_of([closing]) + r"\s*"},
            "content": {
                "close_pattern": any_of(filter(None, stops)),
                "content_args": {"strip": False},
                "repeats": True,
                "join": "",
            },
        }
        known = [
            {
                "start_anchor": "assistant",
                "fields": fields | {"tool_calls": {"repeats": True} | calls},
            }
            for calls in _CALL_FORMATS
        ]
        call = template.message("assistant", "") | {"tool_calls": [_PROBE | {"id": "0" * 9}]}
        try:
            written = template.render([template.message("user", "QUESTION"), call])
        except TemplateFailure:
            written = ""
        for self._format in filter(None, [tokenizer.response_template, *known]):
            message = self._parse_text(written.partition("QUESTION")[2])
            if message and message.get("tool_calls") == [_PROBE]:
                return
        raise UserError(
            "The chat template writes tool calls in a format that cannot be parsed. Add a "
            "response_template to the model's tokenizer_config.json, or set "
            "data.chat_template=with_tools."
        )

    def parse(self, tokens: Sequence[int], preceding: str) -> Message | None:
        """Returns a turn as a message with any `tool_calls`, or None if a call is malformed.

        Args:
            tokens: The turn's tokens, with its stop token.
            preceding: The end of the text before the turn, which may have opened the reasoning.
        """
        opening = self._tokenizer.template.reasoning_tags[0]
        is_open = preceding.rstrip().endswith(opening.rstrip())
        return self._parse_text(
            opening * is_open + self._tokenizer.decode(tokens, control_tokens=True)
        )

    def _parse_text(self, text: str) -> Message | None:
        from transformers.utils.chat_parsing import parse_response

        try:
            message = parse_response(text, self._format, prefix="", tools=self._schemas)
            for call in message.get("tool_calls", ()):
                function = call["function"]
                function["name"].encode()  # raises unless it is valid text
                function["arguments"] = function.get("arguments") or {}
        except Exception:  # a model's text can fail in any way, such as by nesting too deeply
            return None
        return {"role": "assistant"} | message | {"content": message.get("content") or ""}
