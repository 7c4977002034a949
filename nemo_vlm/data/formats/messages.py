"""Turns in every dialect (LLaVA, OpenAI, TRL, FineVision...) as one kind of message."""

from dataclasses import dataclass
from typing import Any

from nemo_vlm.data.conversation import BadSample, Role
from nemo_vlm.data.formats.values import (
    Record,
    as_text,
    is_empty,
    plain_name,
    unpacked,
    with_plain_keys,
)

TURN_KEYS = ("conversations", "messages", "conversation", "texts")

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "tool_response", "function"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
_EXCHANGE_KEYS = {key: _ROLES[key] for key in ("system", "user", "human", "assistant", "gpt")}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
}


@dataclass(slots=True)
class MediaPart:
    kind: str  # "image" or "video"
    source: Any  # None takes the record's next one
    fields: Record  # the whole part, which may time a list of frames


@dataclass(slots=True)
class Message:
    """A turn whose tags and media are not yet filled in."""

    role: Role
    content: list[str | MediaPart]
    supervised: bool = False
    tool_calls: tuple[Record, ...] = ()
    in_parts: bool = False  # the content was a list of typed parts


def read_messages(turns: Any, nesting: int) -> list[Message]:
    turns = unpacked(turns, nesting)
    if isinstance(turns, dict) and all(isinstance(column, list) for column in turns.values()):
        # Hugging Face datasets may store a list of objects as an object of lists.
        turns = [dict(zip(turns, row, strict=False)) for row in zip(*turns.values(), strict=False)]
    if not isinstance(turns, list):
        raise BadSample(f"the turns should be a list, not {turns!r:.60}")
    messages: list[Message] = []
    for raw in turns:
        turn = with_plain_keys(raw, "a turn")
        if "from" in turn or "role" in turn:
            message = _message(turn, nesting)
            if not message.content and messages and _continues(messages[-1], message):
                messages[-1].tool_calls += message.tool_calls
            else:
                messages.append(message)
        else:
            messages += _exchange(turn, raw)
    return messages


def _continues(last: Message, call: Message) -> bool:
    """ms-swift gives each of an answer's tool calls a turn of its own."""
    return last.role == call.role == "assistant" and last.supervised == call.supervised


def _exchange(turn: Record, raw: Record) -> list[Message]:
    """A question and its answer in one object."""
    if {"user", "human"}.isdisjoint(map(plain_name, raw)):
        raise BadSample(f"a turn has no role: {raw!r:.60}")
    texts = {role: as_text(turn[key]) for key, role in _EXCHANGE_KEYS.items() if key in turn}
    return [
        *([Message("system", [texts["system"]])] if texts.get("system") else []),
        Message("user", [texts.get("user", "")]),
        Message("assistant", [texts.get("assistant", "")], _has_loss(turn)),
    ]


def _message(turn: Record, nesting: int) -> Message:
    name = turn["from"] if "from" in turn else turn["role"]
    content = turn["value"] if "value" in turn else turn.get("content")
    plain = plain_name(str(name))
    if plain in _CALL_ROLES:
        return Message("assistant", [], _has_loss(turn), _tool_calls(content, nesting))
    role = _ROLES.get(plain)
    if role is None:
        raise BadSample(f"unknown role {name!r:.40}; use system, user, assistant or tool")
    if isinstance(content, str):
        message = Message(role, [as_text(content)])
        if len(turn) > 2 and role != "assistant" and "<image>" not in content:
            _show_own_images(message, turn)
    elif content is None and role != "assistant":
        raise BadSample(f"a {role} turn has no content or value")
    elif role != "user" and not _is_parts(content):
        message = Message(role, [as_text(content)])  # a number, or an answer that is JSON
    else:
        parts = content if isinstance(content, list) else [content]
        message = Message(role, [_part(part) for part in parts], in_parts=True)
    if role == "assistant":
        message.supervised = _has_loss(turn)
        if calls := turn.get("tool_calls"):
            message.tool_calls = _tool_calls(calls, nesting)
    return message


def _show_own_images(message: Message, turn: Record) -> None:
    """A turn may list its images beside its text, as Ollama's do."""
    if not is_empty(own := turn.get("images", turn.get("image"))):
        sources = own if isinstance(own, list) else [own]
        message.content[:0] = [MediaPart("image", source, {}) for source in sources]
        message.in_parts = True


def _is_parts(content: Any) -> bool:
    """Not so an answer in JSON that merely has a key `text`, as those of OCR do."""
    if isinstance(content, dict):
        part = with_plain_keys(content, "a part")
        return part.keys() == {"type", "text"} and part["type"] in _TEXT_PARTS
    listed = content if isinstance(content, list) else []
    keys = [with_plain_keys(part, "a part").keys() for part in listed if isinstance(part, dict)]
    return any("type" in names or names == {"text"} for names in keys)


def _part(raw: Any) -> str | MediaPart:
    if not isinstance(raw, dict | list):
        return as_text(raw)
    part = with_plain_keys(raw, "a part of a turn")
    implied = next((key for key in (*_MEDIA_PARTS, "text") if key in part), None)
    name = plain_name(str(part.get("type", implied)))
    if name in _TEXT_PARTS:
        if "text" not in part:
            raise BadSample("a text part has no text")
        return as_text(part["text"])
    if name not in _MEDIA_PARTS:
        raise BadSample(f"a part of unknown type {name!r:.40}; use text, image or video")
    kind = _MEDIA_PARTS[name]
    if "video_start" in part or "video_end" in part:
        raise BadSample("video_start and video_end are not supported; cut the clip first")
    sources = (part.get(key) for key in (kind, f"{kind}_url", "url", "path"))
    return MediaPart(kind, next((s for s in sources if not is_empty(s)), None), part)


def _has_loss(turn: Record) -> bool:
    """ms-swift's `loss`, or OpenAI's `weight`."""
    if "loss" not in turn and "weight" not in turn:
        return True
    value = plain_name(str(turn.get("loss", turn.get("weight"))))
    if value not in ("true", "1", "1.0", "false", "0", "0.0"):
        raise BadSample(f"a turn's loss or weight should be true or false, not {value!r:.40}")
    return value in ("true", "1", "1.0")


def _tool_calls(calls: Any, nesting: int) -> tuple[Record, ...]:
    calls = unpacked(calls, nesting)
    as_text(calls)  # refuses text that no tokenizer takes
    found = []
    for raw in calls if isinstance(calls, list) else [calls]:
        call = with_plain_keys(raw, "a tool call")
        function = with_plain_keys(call.get("function", call), "a tool call's function")
        if not isinstance(function.get("name"), str):
            raise BadSample("a tool call has no name")
        arguments = unpacked(function.get("arguments", {}), nesting)
        function = {"name": function["name"], "arguments": arguments}
        found.append({"type": "function", "function": function})
    return tuple(found)


def read_tools(tools: Any, nesting: int) -> tuple[Record, ...]:
    """The functions that the model may call, as chat templates take them."""
    if is_empty(tools):
        return ()
    tools = unpacked(tools, nesting)
    as_text(tools)
    listed = [unpacked(tool, nesting) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in listed):
        raise BadSample(f"tools should be a list of objects, not {tools!r:.60}")
    return tuple(t if "function" in t else {"type": "function", "function": t} for t in listed)
