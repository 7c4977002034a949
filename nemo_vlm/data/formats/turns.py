"""Messages, media and the configured prompts become turns."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from nemo_vlm.data.conversation import BadSample, Media, Turn
from nemo_vlm.data.formats import tags
from nemo_vlm.data.formats.messages import MediaPart, Message
from nemo_vlm.data.formats.tags import Draft
from nemo_vlm.data.formats.values import is_empty

_INLINE_IMAGE = re.compile(r"<img>[^<>\n]{1,500}\.(?:jpe?g|png|webp)</img>", re.IGNORECASE)


def assemble(
    messages: list[Message],
    images: Sequence[Media],
    videos: Sequence[Media],
    prompt: str | None,
    system: str | None,
    open_part: Callable[[MediaPart], Media],
    objects: Any,
    nesting: int,
) -> tuple[Turn, ...]:
    """`open_part` opens the file that a part itself names."""
    question = _first_question(messages)
    if prompt:
        _ask(question, prompt)
    drafts: list[Draft] = [message.content for message in messages]  # type: ignore[misc]
    inputs = [d for d, message in zip(drafts, messages, strict=True) if message.role != "assistant"]
    first_user: Draft = question.content  # type: ignore[assignment]
    if any(m.in_parts and not all(isinstance(p, str) for p in m.content) for m in messages):
        _fill_parts(messages, {"image": images, "video": videos}, open_part)
    elif images or videos:
        tags.place_media(inputs, first_user, images, videos)
    elif not question.in_parts and (count := tags.count(inputs, "<image>")):
        raise BadSample(f"{count} <image> tag(s), but the record names no image")
    elif any(isinstance(text, str) and _INLINE_IMAGE.search(text) for text in first_user):
        # The first Qwen-VL's form. Training on the text alone would look like success.
        raise BadSample("<img>path</img> is not read; write <image>, and list the path in images")
    if all(map(is_empty, first_user)):
        raise BadSample("no question and no media; data.prompt gives a question to such records")
    if not is_empty(objects):
        tags.place_objects(drafts, objects, nesting)

    turns = [
        Turn(message.role, _joined(parts), message.supervised, message.tool_calls)
        for message, parts in zip(messages, drafts, strict=True)
    ]
    if system and turns[0].role != "system":
        turns.insert(0, Turn("system", (system,)))
    return tuple(turns)


def _first_question(messages: list[Message]) -> Message:
    """The first user turn, which is added if there is none."""
    for message in messages:
        if message.role == "user":
            return message
    place = next(place for place, message in enumerate(messages) if message.role != "system")
    messages.insert(place, Message("user", []))
    return messages[place]


def _ask(question: Message, prompt: str) -> None:
    """Gives the prompt to a turn that has no words."""
    texts = [part for part in question.content if isinstance(part, str)]
    if not is_empty(tags.without_media_tags("".join(texts))):
        return
    if all(map(is_empty, question.content)):
        question.content[:] = [prompt]
    else:  # it already says where its media go
        question.content.append(tags.without_media_tags(prompt))


def _fill_parts(
    messages: list[Message],
    listed: dict[str, Sequence[Media]],
    open_part: Callable[[MediaPart], Media],
) -> None:
    parts = [part for m in messages for part in m.content if isinstance(part, MediaPart)]
    for kind, media in listed.items():
        own = [part for part in parts if part.kind == kind]
        bare = sum(part.source is None for part in own)
        # The record's list may repeat the files that its parts name.
        if bare != len(media) and (bare or len(own) != len(media)):
            raise BadSample(f"{bare} {kind} part(s) to fill for {len(media)} {kind}(s)")
    remaining = {kind: iter(media) for kind, media in listed.items()}
    for message in messages:
        for place, part in enumerate(message.content):
            if not isinstance(part, MediaPart):
                continue
            if message.role == "assistant":
                raise BadSample(f"an assistant turn cannot show {part.kind}s")
            found = next(remaining[part.kind]) if part.source is None else open_part(part)
            message.content[place] = found  # type: ignore[call-overload]


def _joined(parts: Draft) -> tuple[tags.Part, ...]:
    """Without empty or neighbouring strings, so that every form gives the same parts."""
    joined: Draft = []
    for part in parts:
        if not isinstance(part, str):
            joined.append(part)
        elif joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif part:
            joined.append(part)
    return tuple(joined)
