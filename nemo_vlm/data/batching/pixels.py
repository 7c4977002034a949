"""Decodes and resizes a pack's images and videos, but only those in one rank's shard of patches."""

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

from nemo_vlm.config.parts import VisionConfig
from nemo_vlm.data.batching.pack import Pack, Picture, shard_rows
from nemo_vlm.data.conversation import Augmentation, Image, Media, SampleError
from nemo_vlm.data.encoding.sample import Sample
from nemo_vlm.data.media.decode import read_frames, read_image
from nemo_vlm.models.media.placement import Size, VisionTransform

Pixels = NDArray[np.uint8]  # [patches, channel * frame * row * column]
# Reads a sample's media again, given its index in the dataset. See `without_large_media`.
ReadMedia = Callable[[int], Sequence[Media]]

_SMALL_FILE_BYTES = 16384  # about what a short sample's tokens and positions take


@dataclass(frozen=True)
class MediaToDecode:
    """One image or video of a pack, and the vision inputs to make from it."""

    media: Media | None  # None if `without_large_media` dropped it
    index: int  # the dataset index of a sample that uses it
    place: int  # its index in that sample's media
    first_row: int  # the row of its first patch in the pack; the rest follow
    transforms: list[VisionTransform] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)  # all that use it, as `Pack.samples` indexes
    augmentation: Augmentation | None = None  # of a dropped image

    def without_large_media(self) -> Self:
        """Drops a video or a large embedded image, so that planned steps take little memory."""
        file = self.media.file if isinstance(self.media, Image) else None
        is_small = isinstance(file, Path) or (file is not None and len(file) <= _SMALL_FILE_BYTES)
        augmentation = getattr(self.media, "augmentation", self.augmentation)
        return self if is_small else replace(self, media=None, augmentation=augmentation)

    def read(self, read_media: ReadMedia) -> Media:
        """Returns the image or video, and reads it again if `without_large_media` dropped it."""
        media = self.media or read_media(self.index)[self.place]
        if self.augmentation and isinstance(media, Image):
            return replace(media, augmentation=self.augmentation)
        return media


@dataclass(frozen=True)
class DecodedPatches:
    """One rank's shard of a pack's patches, and the samples whose media failed to decode."""

    pixels: Pixels
    causes: dict[int, str]  # why a sample's media failed, by its index in `Pack.samples`

    def fill(self, pack: Pack) -> Pack:
        """Returns the pack with its `pixels` and its `decoded` mask."""
        return replace(pack, pixels=self.pixels, decoded=decoded_mask(pack, self.causes))


@dataclass(frozen=True)
class DecodedPictures:
    """The decoded pictures that a worker sends back, which are not yet cut into patches.

    They are a half to a sixth of the size of the patches, which repeat frames and grey channels.
    """

    pictures: tuple[Picture, ...]
    causes: dict[int, str]  # as in `DecodedPatches`
    rows: int  # the number of patches in this rank's shard
    vision: VisionConfig

    def attach(self, pack: Pack) -> Pack:
        """Returns the pack with its `pictures` and its `decoded` mask."""
        return replace(pack, pictures=self.pictures, decoded=decoded_mask(pack, self.causes))

    def fill(self, pack: Pack) -> Pack:
        """Returns the pack with its `pixels` and its `decoded` mask."""
        return self.patchify().fill(pack)

    def patchify(self) -> DecodedPatches:
        """Cuts the pictures into patches on the CPU. Training does this on the GPU instead."""
        side, frames = self.vision.patch_size, self.vision.temporal_patch_size
        pixels = np.zeros((self.rows, 3, frames, side, side), dtype=np.uint8)
        for picture in self.pictures:
            row, (num_frames, height, _, channels) = picture.row, picture.values.shape
            squares = picture.values.reshape(num_frames, height // side, side, -1, side, channels)
            patches = squares.transpose(1, 3, 5, 0, 2, 4).reshape(
                -1, channels, num_frames, side, side
            )
            pixels[max(row, 0) : row + len(patches)] = patches[max(-row, 0) : self.rows - row]
        return DecodedPatches(pixels.reshape(self.rows, self.vision.patch_values), self.causes)


def decoded_mask(pack: Pack, causes: dict[int, str]) -> NDArray[np.bool_]:
    """Returns a `[samples]` mask that is false where a sample's media failed to decode."""
    return ~np.isin(np.arange(len(pack.samples)), list(causes))


def with_pixels(
    pack: Pack,
    samples: Sequence[Sample] | Mapping[int, Sample],
    vision: VisionConfig,
    shard: tuple[int, int] = (0, 1),
) -> Pack:
    """Returns the pack with its `pixels`, decoded in this process.

    Args:
        pack: The pack.
        samples: The samples that the pack was made from.
        vision: The vision encoder's config.
        shard: The (rank, size) of the group that shards the patches.

    Raises:
        SampleError: If an image or video cannot be decoded.
    """
    decoded = decode(list_media(pack, samples), shard_rows(pack.patches, *shard), vision)
    for cause in decoded.causes.values():
        raise SampleError(cause)
    return decoded.fill(pack)


def list_media(pack: Pack, samples: Sequence[Sample] | Mapping[int, Sample]) -> list[MediaToDecode]:
    """Returns a pack's images and videos in order. One in a shared prefix is listed once."""
    sources: dict[int, MediaToDecode] = {}  # by the row of their first token
    for number, packed in enumerate(pack.samples):
        sample, media_index = samples[packed.index], None
        for vision_input, rows in zip(sample.vision_inputs, sample.vision_rows, strict=True):
            if vision_input.place != media_index:
                media_index = vision_input.place
                candidate = MediaToDecode(
                    vision_input.media, packed.index, media_index, first_row=0
                )
                source = sources.setdefault(packed.rows[rows[0]], candidate)
                source.samples.append(number)
            if source.samples[0] == number:
                source.transforms.append(vision_input.transform)
    listed, row = [], 0
    for _, source in sorted(sources.items()):
        listed.append(replace(source, first_row=row))
        row += sum(transform.patches for transform in source.transforms)
    return listed


def decode(
    sources: list[MediaToDecode],
    rows: range,
    vision: VisionConfig,
    read_media: ReadMedia = lambda _: (),
) -> DecodedPatches:
    """Decodes these rows of a pack's patches. The rows of a file that fails are zeros."""
    return decode_pictures(sources, rows, vision, read_media).patchify()


def decode_pictures(
    sources: list[MediaToDecode],
    rows: range,
    vision: VisionConfig,
    read_media: ReadMedia,
    hashes: bool = False,
) -> DecodedPictures:
    """Decodes the pictures that cover some rows of a pack's patches.

    A file that fails does not raise. Its pictures are left out, and its samples get a cause.

    Args:
        sources: The pack's images and videos, from `list_media`.
        rows: The rows of the patches that this rank needs.
        vision: The vision encoder's config.
        read_media: Reads the media of a source that does not hold it.
        hashes: Whether to set each picture's `digest`, for the feature cache.
    """
    pictures: list[Picture] = []
    causes: dict[int, str] = {}
    for source in sources:
        wanted = [
            (row - rows.start, transform)
            for row, transform in _temporal_slices(source, vision.temporal_patch_size)
            if max(row, rows.start) < min(row + transform.patches, rows.stop)
        ]
        if not wanted:
            continue
        try:
            media = source.read(read_media)
            frames = read_pictures(
                media, [transform for _, transform in wanted], vision, _single_channel_if_grey
            )
            slices = [
                _stack_frames(list(islice(frames, len(transform.frames) or 1)), vision)
                for _, transform in wanted
            ]
        except SampleError as error:
            causes = dict.fromkeys(source.samples, str(error)) | causes
            continue
        pictures += [
            Picture(row, values, hashlib.sha256(values.data).digest() if hashes else b"")
            for (row, _), values in zip(wanted, slices, strict=True)
        ]
    return DecodedPictures(tuple(pictures), causes, len(rows), vision)


def read_pictures(
    media: Media,
    transforms: Sequence[VisionTransform],
    vision: VisionConfig,
    prepare: Callable[[PIL.Image.Image], PIL.Image.Image] = lambda image: image,
) -> Iterator[PIL.Image.Image]:
    """Reads an image or video once, and yields its resized and cropped pictures.

    Args:
        media: The image or video.
        transforms: What to make from it. Each yields one picture of an image, or each of its frames
            of a video.
        vision: The vision encoder's config, which names the resampling filter.
        prepare: Applied to an image before it is resized. It is not applied to video frames.
    """
    resample = PIL.Image.Resampling[vision.resample.upper()]
    if isinstance(media, Image):
        resized: dict[tuple[Size, ...], PIL.Image.Image] = {(): prepare(read_image(media))}
        for transform in transforms:
            for done, size in enumerate(transform.sizes):
                if (sizes := transform.sizes[: done + 1]) not in resized:
                    resized[sizes] = resized[sizes[:-1]].resize(size, resample)
            whole = resized[transform.sizes]
            yield whole.crop(transform.crop) if transform.crop else whole
    else:
        first, *later = transforms[0].sizes
        frames = [frame for transform in transforms for frame in transform.frames]
        for picture in read_frames(media, frames, first, resample):
            for size in later:
                picture = picture.resize(size, resample)
            yield picture.crop(crop) if (crop := transforms[0].crop) else picture


def _temporal_slices(source: MediaToDecode, depth: int) -> Iterator[tuple[int, VisionTransform]]:
    """Yields each temporal slice's first patch row, and a transform for that slice alone."""
    row = source.first_row
    for transform in source.transforms:
        slices, rows, columns = transform.grid
        for number in range(slices):
            frames = transform.frames[number * depth : (number + 1) * depth]
            if slices == 1:
                yield row, transform
            else:
                yield row, replace(transform, grid=(1, rows, columns), frames=frames)
            row += rows * columns


def _single_channel_if_grey(rgb: PIL.Image.Image) -> PIL.Image.Image:
    """Returns one channel if an RGB image is grey, such as a scan. It resizes to equal values."""
    if not _is_grey(rgb.resize((16, 16), PIL.Image.Resampling.NEAREST).split()):
        return rgb
    channels = rgb.split()
    return channels[0] if _is_grey(channels) else rgb


def _is_grey(channels: Sequence[PIL.Image.Image]) -> bool:
    red, *others = channels
    return not any(PIL.ImageChops.subtract_modulo(red, other).getbbox() for other in others)


def _stack_frames(frames: list[PIL.Image.Image], vision: VisionConfig) -> NDArray[np.uint8]:
    """Stacks frames into `Picture.values`, repeating the last to fill a video's last slice."""
    values = [np.atleast_3d(np.asarray(frame)) for frame in frames]
    if len(values) == 1:
        return values[0][None]
    return np.stack(values + values[-1:] * (vision.temporal_patch_size - len(values)))
