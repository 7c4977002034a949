"""Pairs a generated answer with its question and pictures, for people to read."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from PIL.Image import Image as Picture
from PIL.Image import Resampling

from nemo_vlm.data.conversation import (
    BadSample,
    Box,
    Conversation,
    File,
    Image,
    Media,
    Reference,
    Video,
)
from nemo_vlm.data.media.decode import read_frames, read_image
from nemo_vlm.inference.answers import Answer
from nemo_vlm.inference.metrics import is_right, read_options

FRAMES_SHOWN = 4


@dataclass(frozen=True)
class Example:
    conversation: Conversation
    answer: Answer

    @property
    def references(self) -> list[str]:
        """Returns every answer that counts as right, the record's own first."""
        given = [self.answer.reference, *self.conversation.references]
        return list(dict.fromkeys(text for text in given if text is not None))

    @cached_property
    def options(self) -> dict[str, str]:
        return read_options(self.question)

    @cached_property
    def right(self) -> bool:
        return any(is_right(self.answer.prediction, r, self.options) for r in self.references)

    @property
    def question(self) -> str:
        """Returns the text of the user turn that was answered."""
        turns = self.conversation.turns
        answered = max(
            (i for i, turn in enumerate(turns) if turn.role == "assistant"), default=None
        )
        asked = [turn for turn in turns[:answered] if turn.role == "user"]
        return "".join(map(_text, asked[-1].parts)).strip() if asked else ""

    @property
    def images(self) -> list[str | None]:
        """Returns the images' file names, with None for an image embedded in the record."""
        return [_name(media.file) for media in self.conversation.media if isinstance(media, Image)]

    @property
    def videos(self) -> list[str | None]:
        """Returns the videos' file names. A list of frames is named by its first frame."""
        files = (media.file for media in self.conversation.media if isinstance(media, Video))
        return [_name(file[0] if isinstance(file, tuple) else file) for file in files]

    def pictures(self, side: int) -> Iterator[Picture]:
        """Yields every image and a few frames of every video, with no side over `side`."""
        for media in self.conversation.media:
            try:
                yield from _thumbnails(media, side)
            except BadSample:  # the file changed after it was answered; the text still shows
                continue


def _name(file: File) -> str | None:
    return None if isinstance(file, bytes) else str(file)


def _text(part: str | Media | Box | Reference) -> str:
    if isinstance(part, Box):
        return "[" + ", ".join(f"{value:g}" for value in part.coordinates) + "]"
    if isinstance(part, Reference):
        return part.text
    return part if isinstance(part, str) else ""


def _thumbnails(media: Media, side: int) -> Iterator[Picture]:
    scale = min(1.0, side / max(media.width, media.height))
    size = (max(1, round(media.width * scale)), max(1, round(media.height * scale)))
    if isinstance(media, Image):
        yield read_image(media).resize(size, Resampling.BICUBIC)
    else:
        last = len(media.times) - 1
        frames = sorted({round(last * i / (FRAMES_SHOWN - 1)) for i in range(FRAMES_SHOWN)})
        yield from read_frames(media, frames, size, Resampling.BICUBIC)
