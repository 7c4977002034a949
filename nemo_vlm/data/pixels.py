"""Decodes a pack's views into rows of patches, and only those that one rank holds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from nemo_vlm.config.model import VisionConfig
from nemo_vlm.data.conversation import BadSample, Image, Media
from nemo_vlm.data.media.decode import read_frames, read_image
from nemo_vlm.data.pack import Pack, shard_rows
from nemo_vlm.data.sample import Sample
from nemo_vlm.families.media.layout import Cut, Size

Pixels = NDArray[np.uint8]  # [patches, channel * frame * row * column]

_LIGHT_BYTES = 16384  # about what a short sample's tokens and positions take


@dataclass(frozen=True)
class Source:
    """One image or video of a pack."""

    media: Media | None  # None once `lightened` has dropped it
    index: int  # of a sample that shows it, in its dataset
    place: int  # among that sample's media
    first_row: int  # of its patches, which are consecutive
    cuts: list[Cut] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)  # all that show it, as places in the pack

    def lightened(self) -> Self:
        """Fit to be kept for every sample of a step: no large embedded file, no video's times."""
        file = self.media.file if isinstance(self.media, Image) else None
        is_light = isinstance(file, Path) or (file is not None and len(file) <= _LIGHT_BYTES)
        return self if is_light else replace(self, media=None)


@dataclass(frozen=True)
class Decoded:
    pixels: Pixels
    causes: dict[int, str]  # why a sample's media failed, by its place in the pack

    def fill(self, pack: Pack) -> Pack:
        decoded = np.ones(len(pack.samples), dtype=bool)
        decoded[list(self.causes)] = False
        return replace(pack, pixels=self.pixels, decoded=decoded)


def with_pixels(
    pack: Pack,
    samples: Sequence[Sample] | Mapping[int, Sample],
    vision: VisionConfig,
    shard: tuple[int, int] = (0, 1),
) -> Pack:
    """For the samples that `pack` was made of. Raises BadSample if a file does not decode."""
    decoded = decode(
        list_sources(pack, samples),
        shard_rows(pack.patches, *shard),
        vision,
        lambda index: {view.place: view.media for view in samples[index].views},
    )
    for cause in decoded.causes.values():
        raise BadSample(cause)
    return decoded.fill(pack)


def list_sources(pack: Pack, samples: Sequence[Sample] | Mapping[int, Sample]) -> list[Source]:
    sources: dict[int, Source] = {}  # by the row of their first token
    for number, packed in enumerate(pack.samples):
        sample, place = samples[packed.index], None
        for view, rows in zip(sample.views, sample.view_rows, strict=True):
            if view.place != place:
                place = view.place
                new = Source(view.media, packed.index, place, first_row=0)
                source = sources.setdefault(packed.rows[rows[0]], new)
                source.samples.append(number)
            if source.samples[0] == number:
                source.cuts.append(view.cut)
    listed, row = [], 0
    for _, source in sorted(sources.items()):
        listed.append(replace(source, first_row=row))
        row += sum(cut.patches for cut in source.cuts)
    return listed


def decode(
    sources: list[Source],
    rows: range,
    vision: VisionConfig,
    read_media: Callable[[int], Sequence[Media] | Mapping[int, Media]],
) -> Decoded:
    """These rows of a pack's patches. A file that fails leaves zeros, and its cause.

    `read_media` gives a sample's media again, for a source that has dropped its own.
    """
    pixels = np.zeros((len(rows), vision.patch_values), dtype=np.uint8)
    causes: dict[int, str] = {}
    for source in sources:
        wanted = [
            (row - rows.start, cut)
            for row, cut in _slices(source, vision.temporal_patch_size)
            if max(row, rows.start) < min(row + cut.patches, rows.stop)
        ]
        if not wanted:
            continue
        try:
            media = source.media or read_media(source.index)[source.place]
            pictures = read_pictures(media, [cut for _, cut in wanted], vision)
            for row, cut in wanted:
                patches = _patches(list(islice(pictures, len(cut.frames) or 1)), vision)
                pixels[max(row, 0) : row + cut.patches] = patches[max(-row, 0) : len(rows) - row]
        except BadSample as error:
            (first, _), (last, cut) = wanted[0], wanted[-1]
            pixels[max(first, 0) : last + cut.patches] = 0
            causes = dict.fromkeys(source.samples, str(error)) | causes
    return Decoded(pixels, causes)


def read_pictures(
    media: Media, cuts: Sequence[Cut], vision: VisionConfig
) -> Iterator[PIL.Image.Image]:
    """Each cut's picture, or its frames one by one, reading the file once."""
    resample = PIL.Image.Resampling[vision.resample.upper()]
    if isinstance(media, Image):
        resized: dict[tuple[Size, ...], PIL.Image.Image] = {(): read_image(media)}
        for cut in cuts:
            for done, size in enumerate(cut.sizes):
                if (sizes := cut.sizes[: done + 1]) not in resized:
                    resized[sizes] = resized[sizes[:-1]].resize(size, resample)
            yield resized[cut.sizes].crop(cut.crop) if cut.crop else resized[cut.sizes]
    else:
        first, *later = cuts[0].sizes
        frames = [frame for cut in cuts for frame in cut.frames]
        for picture in read_frames(media, frames, first, resample):
            for size in later:
                picture = picture.resize(size, resample)
            yield picture


def _slices(source: Source, depth: int) -> Iterator[tuple[int, Cut]]:
    """Each temporal slice as a cut of its own, with the row of its first patch."""
    row = source.first_row
    for cut in source.cuts:
        slices, rows, columns = cut.grid
        for number in range(slices):
            frames = cut.frames[number * depth : (number + 1) * depth]
            yield row, replace(cut, grid=(1, rows, columns), frames=frames) if slices > 1 else cut
            row += rows * columns


def _patches(pictures: list[PIL.Image.Image], vision: VisionConfig) -> Pixels:
    """One slice's patches, row by row. A single picture fills every frame of the slice."""
    side, (width, height) = vision.patch_size, pictures[0].size
    rows, columns = height // side, width // side
    patches = np.empty((rows, columns, 3, vision.temporal_patch_size, side, side), dtype=np.uint8)
    for frame, picture in enumerate(pictures):
        values = np.asarray(picture).reshape(rows, side, columns, side, 3)
        patches[:, :, :, frame] = values.transpose(0, 2, 4, 1, 3)
    patches[:, :, :, len(pictures) :] = patches[:, :, :, len(pictures) - 1, None]
    return patches.reshape(rows * columns, -1)
