"""Defines `Conversation`, which every data format is read into, and its parts."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]
File = Path | bytes  # a path, or the contents of a file that the record embeds


class SampleError(Exception):
    """Signals that a sample cannot be used. The message is the cause, without file and line."""


@dataclass(frozen=True)
class BadSample:
    """Records where a skipped sample is and why it was skipped. It is a row of `skipped.jsonl`."""

    file: str
    line: int  # from 1; in a file without lines, such as Parquet, the record's number
    cause: str


@dataclass(frozen=True)
class MediaOverrides:
    """Holds a record's settings for one image or video. None means the run's setting applies."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    fps: float | None = None
    nframes: int | None = None
    max_frames: int | None = None
    video_start: float | None = None  # seconds
    video_end: float | None = None


@dataclass(frozen=True)
class Augmentation:
    """Holds all that is needed to augment one image in the same way in any process."""

    name: str  # `data.augment`: a preset, or the import path of a function
    seed: tuple[int, ...]
    max_pixels: int  # a larger image is shrunk to this while the function works on it
    # The image's boxes as x1, y1, x2, y2 in its pixels. None means that nothing may move.
    boxes: tuple[tuple[float, ...], ...] | None = ()


@dataclass(frozen=True)
class Image:
    """Describes an image, or a page of a document, by its file and size. It holds no pixels."""

    file: File
    width: int  # from the header, EXIF rotation applied; for a PDF, the size to render at
    height: int
    settings: MediaOverrides | None = None
    page: int | None = None  # from 1, in a PDF or a TIFF of several pages
    points: tuple[float, float] | None = None  # a PDF page's width and height, in 1/72 inch
    augmentation: Augmentation | None = None  # applied when it is decoded, and keeps its size

    @property
    def extent(self) -> tuple[float, float]:
        """Returns the width and height in the units of a record's boxes: pixels, or PDF points."""
        return self.points or (self.width, self.height)


@dataclass(frozen=True)
class Video:
    """Describes a video by its file, its size in pixels and its timing. It holds no frames."""

    file: File | tuple[File, ...]  # a video file, or an image file for each frame
    width: int  # rotation applied
    height: int
    times: tuple[float, ...]  # of every frame, in seconds from the first
    duration: float  # through the end of the last frame
    settings: MediaOverrides | None = None

    @property
    def window(self) -> range:
        """Returns the indexes of the frames between `video_start` and `video_end`."""
        overrides, times = self.settings or MediaOverrides(), self.times
        stop = (
            len(times) if overrides.video_end is None else bisect_right(times, overrides.video_end)
        )
        return range(bisect_left(times, overrides.video_start or 0), stop)

    @property
    def window_seconds(self) -> float:
        """Returns how long the frames in `window` last, in seconds."""
        window = self.window
        end = self.times[window.stop] if window.stop < len(self.times) else self.duration
        return end - self.times[window.start]


Media = Image | Video
Pages = tuple[Image, ...]  # what one image file gives: an image, or some pages of a document


@dataclass(frozen=True)
class Box:
    """Holds a bounding box or a point, in pixels of the original `image`.

    It is rescaled and written as text when the sample is encoded, as models differ in both.
    """

    image: Image
    coordinates: tuple[float, ...]  # x1, y1, x2, y2, or x, y
    notation: str | None = None  # of a box that was written in the text, such as `[{}, {}, {}, {}]`


@dataclass(frozen=True)
class BoxLabel:
    """Holds the name of the object that a box surrounds."""

    text: str


@dataclass(frozen=True)
class Turn:
    """Holds one message of a conversation, with its text, media and boxes in order."""

    role: Role
    parts: tuple[str | Media | Box | BoxLabel, ...]
    supervised: bool = False  # whether it counts in the loss; only an assistant turn can
    tool_calls: tuple[dict[str, Any], ...] = ()  # in the form that chat templates take
    reasoning: str = ""  # the thinking before an answer, if the record stores it separately


@dataclass(frozen=True)
class Conversation:
    """Holds one parsed record, before the chat template and the tokenizer are applied.

    Attributes:
        turns: The messages, in order.
        id: The record's `id`, if it has one.
        tools: The functions that the model may call, in the form that chat templates take.
        unread: The record's keys that were not read, by dotted path, each with its value.
        fields: The record's values by lower-case key, except its turns and media. An objective may
            read them.
        rejected: The rejected side of a preference pair. This conversation is the chosen side.
        also_rejected: Further rejected sides, each of which makes one more pair. Without
            `rejected`, each is a sample of its own.
        is_desirable: False if feedback marks the last answer as one to avoid.
        references: Answers to the last question that also count as correct.
        solution: The ground truth, if the record stores one apart from its last answer.
        record: The record as it was stored, or as the user's `data.format` function returned it.
            A reward function may read it.
        image_keys: The keys of `record` that hold its images.
        warnings: Messages for the user about how the record was interpreted.
        has_box_units: Whether boxes written in the text are known to be in the model's units.
        has_text_prompt: Whether the record stores its prompt as text, and not as a list of turns.
        split_key: The bytes whose hash assigns the record to the training or the validation split:
            its first image or video as the record refers to it, or else its first question.
    """

    turns: tuple[Turn, ...]
    id: str | int | None = None
    tools: tuple[dict[str, Any], ...] = ()
    unread: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    fields: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    rejected: "Conversation | None" = None
    also_rejected: "tuple[Conversation, ...]" = ()
    references: tuple[str, ...] = ()
    solution: Turn | None = None
    record: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    image_keys: tuple[str, ...] = field(default=(), compare=False, repr=False)
    warnings: tuple[str, ...] = field(default=(), compare=False)
    has_box_units: bool = field(default=False, compare=False)
    has_text_prompt: bool = field(default=False, compare=False)
    split_key: bytes = field(default=b"", compare=False, repr=False)
    is_desirable: bool = True

    @property
    def media(self) -> list[Media]:
        """Returns the images and videos of all turns, in order."""
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Media)]

    @property
    def question(self) -> "Conversation":
        """Returns the turns before the last answer, or all of them if there is no answer."""
        answers = [position for position, turn in enumerate(self.turns) if turn.role == "assistant"]
        return replace(self, turns=self.turns[: answers[-1]]) if answers else self

    @property
    def last_question(self) -> Turn | None:
        """Returns the last user turn before the last answer, or of all if there is no answer."""
        roles = [turn.role for turn in self.turns]
        answer_index = (
            len(roles) - 1 - roles[::-1].index("assistant") if "assistant" in roles else None
        )
        return next((t for t in reversed(self.turns[:answer_index]) if t.role == "user"), None)

    @property
    def true_answer(self) -> Turn | None:
        """Returns the ground truth: the solution, or else a last answer that is desirable."""
        answers = (turn for turn in reversed(self.turns) if turn.role == "assistant")
        return self.solution or (next(answers, None) if self.is_desirable else None)

    @property
    def answer_ends(self) -> list[int]:
        """Returns the number of turns up to and including each supervised answer."""
        return [count for count, turn in enumerate(self.turns, start=1) if turn.supervised]

    def sample(self, number: int) -> "Conversation":
        """Returns one of the samples that this record yields.

        Args:
            number: 0 selects the whole conversation. Otherwise it selects, for a preference record,
                `also_rejected[number - 1]` or the pair with it, and for any other record the first
                `number` turns.
        """
        if self.rejected and number:
            return replace(self, rejected=self.also_rejected[number - 1], also_rejected=())
        if self.also_rejected and number:
            return self.also_rejected[number - 1]
        return self.until(number)

    def until(self, end: int) -> "Conversation":
        """Returns the first `end` turns, with only the last supervised. 0 returns all as is."""
        if not end:
            return self
        history = (replace(turn, supervised=False) for turn in self.turns[: end - 1])
        cut = replace(self, turns=(*history, self.turns[end - 1]))
        return cut if end == len(self.turns) else replace(cut, references=(), solution=None)
