"""Pairs a generated answer with its ground truth, its question and its images."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

from PIL.Image import Image as PILImage
from PIL.Image import Resampling

from nemo_vlm.data.conversation import (
    Box,
    BoxLabel,
    Conversation,
    File,
    Image,
    Media,
    SampleError,
    Video,
)
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.data.encoding.boxes import is_grounding
from nemo_vlm.data.media.decode import read_frames, read_image
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.evaluation.choices import read_options
from nemo_vlm.evaluation.metrics import GroundTruth, MetricTerms, is_right, metric_terms

FRAMES_SHOWN = 4  # for each video


@dataclass(frozen=True)
class ScoredExample:
    """A generated answer with everything that is needed to score and display it.

    It keeps only text in memory. A record may embed its images, so `thumbnails` reads it again.
    """

    answer: Answer
    truth: GroundTruth
    question: str  # the user turn that was answered
    id: str | int | None
    images: list[str | None]  # file names, with None for an image that the record embeds
    videos: list[str | None]  # likewise. A list of frames is named after its first frame.
    read_conversation: Callable[[], Conversation]

    @classmethod
    def from_conversation(
        cls, read_conversation: Callable[[], Conversation], answer: Answer
    ) -> Self:
        """Builds an example from a function that reads the sample's conversation."""
        conversation = read_conversation()
        pictures = (media for media in conversation.media if isinstance(media, Image))
        images = [_file_name(image.file, image.page) for image in pictures]
        clips = (media.file for media in conversation.media if isinstance(media, Video))
        videos = [_file_name(file[0] if isinstance(file, tuple) else file) for file in clips]
        truth = ground_truth_of(conversation, answer.ground_truth)
        return cls(
            answer,
            truth,
            _last_question(conversation),
            conversation.id,
            images,
            videos,
            read_conversation,
        )

    @classmethod
    def from_dataset(cls, dataset: Dataset, answer: Answer) -> Self:
        """Builds an example from the sample of `dataset` that `answer` belongs to."""
        return cls.from_conversation(partial(dataset.__getitem__, answer.index), answer)

    @cached_property
    def terms(self) -> MetricTerms:
        """This answer's numerator and denominator in each built-in metric."""
        return metric_terms(self.answer.prediction, self.truth)

    @property
    def right(self) -> bool:
        """Whether the answer is correct, by the metric that best suits its record."""
        return is_right(self.terms)

    def thumbnails(self, max_side: int) -> Iterator[PILImage]:
        """Yields every image and a few frames of every video, at most `max_side` pixels a side."""
        with suppress(SampleError):  # a file changed after generation; the text is still shown
            for media in self.read_conversation().media:
                yield from _thumbnails(media, max_side)


def ground_truth_of(conversation: Conversation, reference: str | None) -> GroundTruth:
    """Returns the ground truth that answers to a conversation are scored against.

    Args:
        conversation: The sample.
        reference: The record's solution or last assistant turn, as the model would write it.
    """
    references = filter(None, dict.fromkeys([reference, *conversation.references]))
    options = read_options(_last_question(conversation))
    return GroundTruth(
        tuple(references), conversation.references, options, is_grounding(conversation)
    )


def _last_question(conversation: Conversation) -> str:
    turn = conversation.last_question
    return "".join(map(_part_as_text, turn.parts)).strip() if turn else ""


def _file_name(file: File, page: int | None = None) -> str | None:
    if isinstance(file, bytes):
        return None
    return f"{file}#page={page}" if page else str(file)


def _part_as_text(part: str | Media | Box | BoxLabel) -> str:
    """Returns a part of a turn as plain text. An image or video becomes an empty string."""
    if isinstance(part, Box):
        return "[" + ", ".join(f"{value:g}" for value in part.coordinates) + "]"
    if isinstance(part, BoxLabel):
        return part.text
    return part if isinstance(part, str) else ""


def _thumbnails(media: Media, max_side: int) -> Iterator[PILImage]:
    """Yields an image, or evenly spaced frames of a video, at most `max_side` pixels a side."""
    scale = min(1.0, max_side / max(media.width, media.height))
    size = (max(1, round(media.width * scale)), max(1, round(media.height * scale)))
    if isinstance(media, Image):
        yield read_image(media).resize(size, Resampling.BICUBIC)
    else:
        last = len(media.times) - 1
        frames = sorted({round(last * i / (FRAMES_SHOWN - 1)) for i in range(FRAMES_SHOWN)})
        yield from read_frames(media, frames, size, Resampling.BICUBIC)
