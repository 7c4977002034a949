"""Decodes a pack's views into pictures, and only those whose patches one rank holds."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import PIL.Image
import PIL.ImageChops
from numpy.typing import NDArray

from nemo_vlm.config.model import VisionConfig
from nemo_vlm.data.conversation import BadSample, Image, Media
from nemo_vlm.data.media.decode import read_frames, read_image
from nemo_vlm.data.pack import Pack, Picture, shard_rows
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
        return replace(pack, pixels=self.pixels, decoded=_usable(pack, self.causes))


@dataclass(frozen=True)
class Uncut:
    """What a worker sends: pictures are a half to a sixth of their patches."""

    pictures: tuple[Picture, ...]
    causes: dict[int, str]
    rows: int
    vision: VisionConfig

    def attach(self, pack: Pack) -> Pack:
        return replace(pack, pictures=self.pictures, decoded=_usable(pack, self.causes))

    def fill(self, pack: Pack) -> Pack:
        return self.cut().fill(pack)

    def cut(self) -> Decoded:
        """On the host, for a caller who wants to look at the patches."""
        side, frames = self.vision.patch_size, self.vision.temporal_patch_size
        pixels = np.zeros((self.rows, 3, frames, side, side), dtype=np.uint8)
        for picture in self.pictures:
            row, (given, height, _, channels) = picture.row, picture.values.shape
            squares = picture.values.reshape(given, height // side, side, -1, side, channels)
            patches = squares.transpose(1, 3, 5, 0, 2, 4).reshape(-1, channels, given, side, side)
            pixels[max(row, 0) : row + len(patches)] = patches[max(-row, 0) : self.rows - row]
        return Decoded(pixels.reshape(self.rows, self.vision.patch_values), self.causes)


def _usable(pack: Pack, causes: dict[int, str]) -> NDArray[np.bool_]:
    return ~np.isin(np.arange(len(pack.samples)), list(causes))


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
    """These rows of a pack's patches. A file that fails leaves zeros, and its cause."""
    return decode_uncut(sources, rows, vision, read_media).cut()


def decode_uncut(
    sources: list[Source],
    rows: range,
    vision: VisionConfig,
    read_media: Callable[[int], Sequence[Media] | Mapping[int, Media]],
    hashes: bool = False,
) -> Uncut:
    """The pictures with these rows of a pack's patches. A file that fails leaves only its cause.

    `read_media` gives a sample's media again, for a source that has dropped its own.
    """
    pictures: list[Picture] = []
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
            frames = _read(media, [cut for _, cut in wanted], vision, _in_fewest_channels)
            slices = [
                _stacked(list(islice(frames, len(cut.frames) or 1)), vision) for _, cut in wanted
            ]
        except BadSample as error:
            causes = dict.fromkeys(source.samples, str(error)) | causes
            continue
        pictures += [
            Picture(row, values, hashlib.sha256(values.data).digest() if hashes else b"")
            for (row, _), values in zip(wanted, slices, strict=True)
        ]
    return Uncut(tuple(pictures), causes, len(rows), vision)


def read_pictures(
    media: Media, cuts: Sequence[Cut], vision: VisionConfig
) -> Iterator[PIL.Image.Image]:
    """Each cut's picture, or its frames one by one, reading the file once."""
    return _read(media, cuts, vision, lambda image: image)


def _read(
    media: Media,
    cuts: Sequence[Cut],
    vision: VisionConfig,
    prepare: Callable[[PIL.Image.Image], PIL.Image.Image],
) -> Iterator[PIL.Image.Image]:
    resample = PIL.Image.Resampling[vision.resample.upper()]
    if isinstance(media, Image):
        resized: dict[tuple[Size, ...], PIL.Image.Image] = {(): prepare(read_image(media))}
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


def _in_fewest_channels(rgb: PIL.Image.Image) -> PIL.Image.Image:
    """Scans are often grey in a colour file. One channel resizes to the very same values."""
    if not _is_grey(rgb.resize((16, 16), PIL.Image.Resampling.NEAREST).split()):
        return rgb
    channels = rgb.split()
    return channels[0] if _is_grey(channels) else rgb


def _is_grey(channels: Sequence[PIL.Image.Image]) -> bool:
    red, *others = channels
    return not any(PIL.ImageChops.subtract_modulo(red, other).getbbox() for other in others)


def _stacked(frames: list[PIL.Image.Image], vision: VisionConfig) -> NDArray[np.uint8]:
    """`Picture.values`. The last frame fills a video's last slice."""
    values = [np.atleast_3d(np.asarray(frame)) for frame in frames]
    if len(values) == 1:
        return values[0][None]
    return np.stack(values + values[-1:] * (vision.temporal_patch_size - len(values)))
