"""What every form of record is read into."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]
File = Path | bytes  # a path, or the contents of a file that the record embeds


class BadSample(Exception):
    """This sample cannot be trained on. The message is the cause, without file and line."""


@dataclass(frozen=True)
class Problem:
    """A row of `skipped.jsonl`."""

    file: str
    line: int  # from 1; the record's number where there are no lines
    cause: str


@dataclass(frozen=True)
class Image:
    file: File
    width: int  # from the header, EXIF rotation applied
    height: int


@dataclass(frozen=True)
class Video:
    file: File | tuple[File, ...]  # one clip, or its frames
    width: int  # rotation applied
    height: int
    times: tuple[float, ...]  # of every frame, in seconds from the first
    duration: float  # through the end of the last frame


Media = Image | Video


@dataclass(frozen=True)
class Box:
    """A box or a point in the original pixels of `image`; each family writes it its own way."""

    image: Image
    coordinates: tuple[float, ...]  # x1, y1, x2, y2, or x, y


@dataclass(frozen=True)
class Reference:
    """The name of the thing that a box surrounds."""

    text: str


@dataclass(frozen=True)
class Turn:
    role: Role
    parts: tuple[str | Media | Box | Reference, ...]
    supervised: bool = False  # only an assistant turn can be
    tool_calls: tuple[dict[str, Any], ...] = ()  # in the form that chat templates take


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    id: str | int | None = None  # the record's own
    tools: tuple[dict[str, Any], ...] = ()

    @property
    def media(self) -> list[Media]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Media)]
