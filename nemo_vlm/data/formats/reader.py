"""From a record in any form to a conversation."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from nemo_vlm.config.run import DataConfig
from nemo_vlm.data.conversation import BadSample, Conversation, Media, Video
from nemo_vlm.data.formats import rows
from nemo_vlm.data.formats.messages import (
    TURN_KEYS,
    MediaPart,
    Message,
    read_messages,
    read_tools,
)
from nemo_vlm.data.formats.turns import assemble
from nemo_vlm.data.formats.values import (
    Record,
    as_numbers,
    as_text,
    is_empty,
    parse_json,
    plain_name,
    unpacked,
    with_plain_keys,
)
from nemo_vlm.data.media.files import IMAGE_SUFFIXES, STILL_STARTS, VIDEO_SUFFIXES, MediaFiles
from nemo_vlm.data.media.headers import video_of_frames

Members = dict[str, bytes]  # the files beside a record in a tar, by name

_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")


class RecordReader:
    """Reads the records of one file, whose relative media paths start at `root`."""

    def __init__(self, data: DataConfig, files: MediaFiles, root: str) -> None:
        self.data = data
        self.files = files
        self.root = root
        self.nesting = data.limits.nesting

    def read(self, raw: Any, members: Members | None = None) -> Conversation:
        record = with_plain_keys(raw, "a record")
        images = self._sources(record, self.data.columns.image, rows.IMAGE_KEYS)
        videos = self._sources(record, self.data.columns.video, rows.VIDEO_KEYS)
        messages = self._turns(record)
        tools = None if messages is None else record.get("tools")
        is_flat = messages is None
        if messages is None:
            messages = rows.row_messages(record, dict.fromkeys(map(plain_name, raw)), self.data)
        if not (images or videos or members or self._says_where_media_are(raw, messages)):
            images, videos = rows.other_media(record, self.data, is_flat)
        if not is_empty(record.get("audios")):
            raise BadSample("audio is not supported, and the record has audios")
        _check_answers(messages)
        if len(videos) > 1 and all(map(_is_frame, videos)):
            videos = [videos]
        if members:
            images, videos = _from_members(members, images, videos, messages)
        system = record.get("system")
        turns = assemble(
            messages,
            [self.files.image(source, self.root) for source in images],
            [self._video(source, record, place) for place, source in enumerate(videos)],
            self.data.prompt,
            self.data.system if is_empty(system) else as_text(system),
            open_part=lambda part: self._part(part, record),
            objects=record.get("objects"),
            nesting=self.nesting,
        )
        identifier = record.get("id")
        if identifier is not None and not isinstance(identifier, int):
            identifier = identifier.hex() if isinstance(identifier, bytes) else as_text(identifier)
        return Conversation(turns, identifier, read_tools(tools, self.nesting))

    def _turns(self, record: Record) -> list[Message] | None:
        """None for a flat record."""
        answer = self.data.columns.answer
        if answer and all(plain_name(name) in record for name in answer):
            return None
        for key in TURN_KEYS:
            if record.get(key):
                return read_messages(record[key], self.nesting)
        if isinstance(record.get("prompt"), list) and isinstance(record.get("completion"), list):
            prompt = read_messages(record["prompt"], self.nesting)  # TRL trains on the completion
            for message in prompt:
                message.supervised = False
            return prompt + read_messages(record["completion"], self.nesting)
        keys = record.keys()
        return [] if keys & TURN_KEYS and keys.isdisjoint(rows.ANSWER_KEYS) else None

    def _says_where_media_are(self, raw: Record, messages: list[Message]) -> bool:
        """In a media column, even an empty one, or in its parts."""
        columns = self.data.columns
        named = (*(columns.image or ()), *(columns.video or ()))
        keys = {*rows.IMAGE_KEYS, *rows.VIDEO_KEYS, *map(plain_name, named)}
        return not keys.isdisjoint(map(plain_name, raw)) or bool(_naming_parts(messages))

    def _sources(self, record: Record, named: Sequence[str] | None, usual: Sequence[str]) -> list:
        """All the columns that the user named, or else the first usual one that is filled."""
        if named and (keys := [key for key in map(plain_name, named) if key in record]):
            return [source for key in keys for source in self._listed(record[key])]
        for key in usual:
            if key in record and (sources := self._listed(record[key])):
                return sources
        return []

    def _listed(self, value: Any) -> list:
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            if "['" in value:  # a list as pandas writes one into a table
                return [single or double for single, double in _QUOTED.findall(value)]
            value = parse_json(value, self.nesting)
        if isinstance(value, list):
            return [item for item in value if not is_empty(item)]
        return [] if is_empty(value) else [value]

    def _part(self, part: MediaPart, record: Record) -> Media:
        if part.kind == "image":
            return self.files.image(part.source, self.root)
        return self._video(part.source, record | part.fields, 0)

    def _video(self, source: Any, fields: Record, place: int) -> Video:
        """`timestamps` and `fps` may hold one entry for each of the record's videos."""
        if not isinstance(source, list):
            return self.files.video(source, self.root)
        fps = unpacked(fields.get("fps"), self.nesting)
        if isinstance(fps, list) and place < len(fps):
            fps = fps[place]
        (fps,) = as_numbers([self.data.fps if is_empty(fps) else fps], "fps")
        if fps < 1e-6:
            raise BadSample(f"fps should be above 0, not {fps:g}")
        times = unpacked(fields.get("timestamps"), self.nesting)
        if isinstance(times, list) and place < len(times) and isinstance(times[place], list | None):
            times = times[place]
        frames = [self.files.image(frame, self.root) for frame in source]
        return video_of_frames(
            frames, fps, None if is_empty(times) else as_numbers(times, "timestamps")
        )


def _check_answers(messages: list[Message]) -> None:
    answers = [message for message in messages if message.supervised]
    if not answers:
        unsupervised = any(message.role == "assistant" for message in messages)
        reason = "every assistant turn has loss: false" if unsupervised else "no assistant turn"
        raise BadSample(f"no assistant text to learn from: {reason}")
    for message in answers:
        if not message.tool_calls and all(map(is_empty, message.content)):
            raise BadSample("no assistant text: an answer is empty")


def _naming_parts(messages: list[Message]) -> list[MediaPart]:
    return [p for m in messages for p in m.content if isinstance(p, MediaPart) and p.source]


def _is_frame(source: Any) -> bool:
    name = (source.get("bytes") or source.get("path")) if isinstance(source, dict) else source
    if isinstance(name, bytes) and name.startswith(STILL_STARTS):
        return True
    name = source.get("path") if isinstance(source, dict) else source
    if not isinstance(name, str):
        return False
    # Several GIFs are several clips.
    is_still = plain_name(name[-8:]).endswith(IMAGE_SUFFIXES) and not name.lower().endswith(".gif")
    return is_still or name.startswith("data:image/")


def _from_members(
    members: Members, images: list, videos: list, messages: list[Message]
) -> tuple[list, list]:
    """A tar's members stand for the files that the record names, or are its media if none."""
    by_name = {PurePosixPath(name).name: contents for name, contents in members.items()}
    by_name |= {name.partition(".")[2]: contents for name, contents in by_name.items()}

    def contents(source: Any) -> Any:
        if isinstance(source, list):
            return [contents(frame) for frame in source]
        name = source.get("url") if isinstance(source, dict) else source
        return by_name.get(PurePosixPath(name).name, source) if isinstance(name, str) else source

    def packed(sources: list, files: list[bytes]) -> list:
        """A record may still carry the names that its files had before they were packed."""
        sources = contents(sources)
        names = [s.get("url") if isinstance(s, dict) else s for s in sources]
        is_renamed = len(names) == len(files) and all(isinstance(name, str) for name in names)
        return files if is_renamed else sources

    parts = _naming_parts(messages)
    stills = [data for name, data in members.items() if name.lower().endswith(IMAGE_SUFFIXES)]
    clips = [data for name, data in members.items() if name.lower().endswith(VIDEO_SUFFIXES)]
    if not (images or videos or parts):
        return stills, clips
    for kind, files in ("image", stills), ("video", clips):
        own = [part for part in parts if part.kind == kind]
        for part, source in zip(own, packed([part.source for part in own], files), strict=True):
            part.source = source
    return packed(images, stills), packed(videos, clips)
