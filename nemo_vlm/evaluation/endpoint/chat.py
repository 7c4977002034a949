"""Converts a record to a chat completion request, and the server's completion to an answer."""

import io
import json
import math
import mimetypes
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, groupby
from typing import Any

import PIL.Image

from nemo_vlm.config.run import GenerationConfig
from nemo_vlm.data.conversation import Conversation, File, Image, Media, SampleError, Turn, Video
from nemo_vlm.data.encoding.template import THINK_TAGS
from nemo_vlm.data.encoding.tokenizer import with_reasoning
from nemo_vlm.data.media.decode import read_image
from nemo_vlm.data.media.images import open_picture, open_stream, orientation
from nemo_vlm.data.readers.in_memory import data_uri
from nemo_vlm.evaluation.endpoint.client import Completion
from nemo_vlm.evaluation.final_answer import after_reasoning


def question_fields(conversation: Conversation, write: Callable[[Turn], str]) -> dict[str, Any]:
    """Returns the `messages` and `tools` that ask a record's last question.

    Args:
        conversation: The record. Its last answer is left out.
        write: Returns a turn's text, with its boxes in the model's format.

    Raises:
        SampleError: An image or video cannot be read or sent.
    """
    messages, call_ids = [], (f"call{number:05}" for number in count())
    open_calls: deque[str] = deque()  # the API links each result to its call, and records do not
    for turn in conversation.question.turns:
        message: dict[str, Any] = {"role": turn.role, "content": write(turn)}
        if any(isinstance(part, Media) for part in turn.parts):
            message["content"] = list(_content_parts(turn, write))
        if turn.reasoning:
            message["reasoning_content"] = turn.reasoning
        if turn.tool_calls:
            message["tool_calls"] = [_tool_call(call, next(call_ids)) for call in turn.tool_calls]
            open_calls = deque(call["id"] for call in message["tool_calls"])
        if turn.role == "tool":
            message["tool_call_id"] = open_calls.popleft() if open_calls else next(call_ids)
        messages.append(message)
    return {"messages": messages} | ({"tools": conversation.tools} if conversation.tools else {})


def sampling_fields(settings: GenerationConfig) -> dict[str, Any]:
    """Returns the request's fields for the `generation.*` keys."""
    fields: dict[str, Any] = {
        "max_tokens": settings.max_new_tokens,
        "temperature": settings.temperature,
    }
    if settings.temperature:
        fields["top_p"] = settings.top_p
    if settings.temperature and settings.top_k:  # not in OpenAI's API, so only if it is asked for
        fields["top_k"] = settings.top_k
    if settings.json_schema:
        schema = {"name": "answer", "schema": json.loads(settings.json_schema)}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields


def read_completion(completion: Completion, stops: tuple[str, ...]) -> tuple[str, bool]:
    """Returns the prediction as a local model would write it, and whether it was cut off.

    The `stops` are applied here, because a server would apply them to the reasoning too.
    """
    text, reasoning, is_cut_off = completion
    if reasoning and is_cut_off and not text:
        return f"{THINK_TAGS[0]}\n{reasoning}", True
    start = len(text) - len(after_reasoning(text).lstrip())
    if places := [place for stop in stops if (place := text.find(stop, start)) >= 0]:
        text, is_cut_off = text[: min(places)], False
    return with_reasoning(reasoning, text.rstrip()), is_cut_off


def _content_parts(turn: Turn, write: Callable[[Turn], str]) -> Iterator[dict[str, Any]]:
    for is_media, neighbours in groupby(turn.parts, lambda part: isinstance(part, Media)):
        if not is_media:
            yield {"type": "text", "text": write(replace(turn, parts=tuple(neighbours)))}
            continue
        for part in neighbours:
            if isinstance(part, Image):
                yield {"type": "image_url", "image_url": {"url": _image_uri(part)}}
            elif isinstance(part, Video):
                yield {"type": "video_url", "video_url": {"url": _video_uri(part)}}


def _tool_call(call: dict[str, Any], call_id: str) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(arguments := function.get("arguments", {}), str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def _image_uri(image: Image) -> str:
    """Returns an image as training reads it, before resizing: upright, opaque and in 8-bit RGB.

    A JPEG or PNG file that is already so is sent as it is, and any other as a PNG.
    """
    decoded = read_image(image)
    if image.page is None:
        with open_picture(image.file, math.inf) as picture:
            if (
                isinstance(picture, PIL.Image.Image)
                and (picture.format, picture.mode) in (("JPEG", "RGB"), ("PNG", "RGB"))
                and orientation(picture) == 1
                and not picture.has_transparency_data
            ):
                return data_uri(f"image/{str(picture.format).lower()}", _read(image.file))
    decoded.save(contents := io.BytesIO(), "PNG")
    return data_uri("image/png", contents.getvalue())


def _video_uri(video: Video) -> str:
    if isinstance(video.file, tuple) or len(video.window) < len(video.times):
        raise SampleError("a server takes whole video files, and not frames or a part of a video")
    kind = None if isinstance(video.file, bytes) else mimetypes.guess_type(video.file)[0]
    return data_uri(kind or "video/mp4", _read(video.file))


def _read(file: File) -> bytes:
    try:
        with open_stream(file) as stream:
            return stream.read()
    except OSError as error:
        raise SampleError(f"cannot read {file!s:.200}: {error.strerror}") from None
