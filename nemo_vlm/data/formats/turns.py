"""Builds the final `Turn`s from a record's messages, its media and the configured prompts."""

import re
from collections.abc import Callable, Sequence
from itertools import chain

from nemo_vlm.config.run import DataConfig
from nemo_vlm.data.conversation import Pages, SampleError, Turn, Video
from nemo_vlm.data.formats import tags
from nemo_vlm.data.formats.key_tracker import KeyTracker
from nemo_vlm.data.formats.messages import MediaPart, Message
from nemo_vlm.data.formats.settings import file_with_overrides
from nemo_vlm.data.formats.tags import Draft
from nemo_vlm.data.formats.values import RecordFields, as_text, is_empty

# Qwen-VL's <img> tag around a file name or a URL. OCR datasets put descriptions in the same tag.
_INLINE_IMAGE = re.compile(r"<img>\s*([^<>\n]{1,4096}\.\w{2,5}|(?:\w+://|data:)[^<>\s]+)\s*</img>")


def read_inline_images(messages: list[Message]) -> None:
    """Turns each `<img>path</img>` into an image part."""
    for message in messages:
        for part in message.content:
            if isinstance(part, str) and "<img>" in part:
                _replace_tags(message, _INLINE_IMAGE, lambda path: MediaPart("image", path, {}))
                break


def assemble_turns(
    messages: list[Message],
    record_media: dict[str, Sequence[Pages | Video]],
    open_part: Callable[[MediaPart], Pages | Video],
    record: RecordFields,
    data: DataConfig,
    tracker: KeyTracker,
    solution: str | None,
) -> tuple[tuple[Turn, ...], Turn | None]:
    """Inserts media, boxes and default prompts into the messages, and returns them as turns.

    Args:
        messages: The parsed turns. They are changed in place.
        record_media: The media in the record's columns, under "image" and "video".
        open_part: Opens the image or video that a content part names.
        record: The record's unread fields, from which `system` and `objects` are popped.
        data: Supplies `data.prompt` and `data.system`.
        tracker: Tracks the record's unread keys.
        solution: The ground truth, if the record stores it apart from its last answer.

    Returns:
        The conversation's turns, and the ground truth as an assistant turn or None.
    """
    question = _first_user_turn(messages)
    if data.prompt:
        _add_default_prompt(question, data.prompt)
    system = _system_prompt(messages[0], record, data)
    drafts: list[Draft] = [message.content for message in messages]  # type: ignore[misc]
    inputs = [d for d, message in zip(drafts, messages, strict=True) if message.role != "assistant"]
    first_user: Draft = question.content  # type: ignore[assignment]
    if MediaPart in map(type, chain.from_iterable(drafts)):
        for kind, media in record_media.items():
            _fill_parts(messages, kind, media, open_part)
    elif any(record_media.values()):
        tags.place_media(inputs, first_user, record_media["image"], record_media["video"])
    elif not question.in_parts and (count := _count_image_tags(inputs)):
        raise tracker.missing_error(f"{count} <image> tag(s), but the record names no image")
    if all(map(is_empty, first_user)):
        raise tracker.missing_error(
            "no question and no media; data.prompt gives such records a question"
        )
    solution_parts: Draft = [solution] if solution else []
    drafts_with_boxes = drafts
    if tags.count([solution_parts], "<bbox>"):
        if tags.count(drafts[-1:], "<bbox>"):
            solution_parts = []  # the boxes belong to the last answer, which repeats the solution
        else:
            drafts_with_boxes = [*drafts, solution_parts]
    tags.fill_objects(drafts_with_boxes, record, tracker)

    turns = [
        Turn(
            message.role,
            _merge_text(parts),
            message.supervised,
            message.tool_calls,
            message.reasoning,
        )
        for message, parts in zip(messages, drafts, strict=True)
    ]
    if system:
        turns.insert(0, Turn("system", (system,)))
    return tuple(turns), Turn("assistant", _merge_text(solution_parts)) if solution_parts else None


def _system_prompt(first: Message, record: RecordFields, data: DataConfig) -> str | None:
    """Returns the system text to add, if the record does not begin with a system turn."""
    if first.role != "system":
        system = record.pop("system", None)
        return data.system if is_empty(system) else as_text(system)
    if first.content == [record.get("system")]:
        del record["system"]
    return None


def _count_image_tags(drafts: Sequence[Draft]) -> int:
    texts = (part for parts in drafts for part in parts if isinstance(part, str))
    numbered = sum(len(tags.NUMBERED_IMAGE_TAG.findall(text)) for text in texts)
    return tags.count(drafts, "<image>") + numbered


def _first_user_turn(messages: list[Message]) -> Message:
    """Returns the first user turn, after inserting an empty one if there is none."""
    for message in messages:
        if message.role == "user":
            return message
    index = next(index for index, message in enumerate(messages) if message.role != "system")
    messages.insert(index, Message("user", []))
    return messages[index]


def _add_default_prompt(question: Message, prompt: str) -> None:
    """Adds `data.prompt` to a user turn that has no text."""
    texts = [part for part in question.content if isinstance(part, str)]
    if not is_empty(tags.without_media_tags("".join(texts))):
        return
    if all(map(is_empty, question.content)):
        question.content[:] = [prompt]
    else:  # the turn already has tags or parts that place its media
        question.content.append(tags.without_media_tags(prompt))


def _fill_parts(
    messages: list[Message],
    kind: str,
    record_media: Sequence[Pages | Video],
    open_part: Callable[[MediaPart], Pages | Video],
) -> None:
    """Replaces each content part of one kind, "image" or "video", with its media.

    A part that names a file is opened. The others take `record_media` in order, and so do tags if
    there are too few such parts.
    """

    def parts_of(message: Message) -> list[tuple[int, MediaPart]]:
        """Returns the message's media parts of this kind, each with its index in the content."""
        parts = enumerate(message.content)
        return [(i, p) for i, p in parts if isinstance(p, MediaPart) and p.kind == kind]

    opened, placeholders = [], 0
    for message in messages:
        for index, part in parts_of(message):
            if message.role == "assistant":
                raise SampleError(f"an assistant turn cannot show {kind}s")
            if part.source is None:
                placeholders += 1
            else:
                opened.append(file_with_overrides(open_part(part), part.fields))
                message.content[index] = opened[-1]  # type: ignore[call-overload]
    all_named = not placeholders and len(opened) == len(record_media)
    if all_named and all(map(_is_same_file, opened, record_media)):
        return  # the record's list repeats the files that its parts name
    if placeholders < len(record_media):
        tag = re.compile(f"<({kind})>")
        for message in messages:
            if message.role != "assistant":
                _replace_tags(message, tag, lambda kind: MediaPart(kind, None, {}))
    unfilled = [
        (message, *indexed_part) for message in messages for indexed_part in parts_of(message)
    ]
    if len(unfilled) != len(record_media):
        slots = "part(s) or tag(s)" if placeholders < len(record_media) else "part(s)"
        raise SampleError(
            f"{len(unfilled)} {kind} {slots} to fill for {len(record_media)} {kind}(s)"
        )
    for (message, index, part), media in zip(unfilled, record_media, strict=True):
        message.content[index] = file_with_overrides(media, part.fields)  # type: ignore[call-overload]


def _is_same_file(*files: Pages | Video) -> bool:
    """Returns whether two media are one file. Bytes and a path are compared by image size."""
    one, other = (file if isinstance(file, Video) else file[0] for file in files)
    if type(one.file) is type(other.file):
        return one.file == other.file
    return (one.width, one.height) == (other.width, other.height)


def _replace_tags(
    message: Message, tag: re.Pattern[str], make_part: Callable[[str], MediaPart]
) -> None:
    """Replaces each match of `tag` in the text with `make_part` of the match's one group."""
    content: list[str | MediaPart] = []
    for part in message.content:
        if isinstance(part, str):
            content += [
                make_part(text) if i % 2 else text for i, text in enumerate(tag.split(part))
            ]
        else:
            content.append(part)
    message.content[:] = content


def _merge_text(parts: Draft) -> tuple[tags.Part, ...]:
    """Lists pages singly and joins adjacent strings, so that all formats yield the same parts."""
    joined: list[tags.Part] = []
    for part in parts:
        if isinstance(part, tuple):
            joined += part
        elif not isinstance(part, str):
            joined.append(part)
        elif joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif part:
            joined.append(part)
    return tuple(joined)
