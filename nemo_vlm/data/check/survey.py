"""Encodes every sample and decodes its media, to find bad samples and collect statistics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import groupby

import numpy as np

from nemo_vlm.config.parts import VisionConfig
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data import faults
from nemo_vlm.data.augment.augmenter import Augmenter
from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.data.batching.pixels import read_pictures
from nemo_vlm.data.check.figures import Distribution, PackingStats, simulate_packing, summarize
from nemo_vlm.data.conversation import BadSample, Image, Media, SampleError
from nemo_vlm.data.dataset import Dataset, mix, open_cache, source_files
from nemo_vlm.data.encoding.encoder import SampleEncoder, open_encoder
from nemo_vlm.data.index import index_files
from nemo_vlm.data.index_cache import FileIndex
from nemo_vlm.data.notices import Notices
from nemo_vlm.data.parallel_map import parallel_map, split_work
from nemo_vlm.models.media.placement import VisionTransform

UNREAD_MEDIA_CAUSE = "no sample of its file has media, and a key is not read (see data.ignore)"
_MEASURES = (
    "tokens",
    "supervised_tokens",
    "visual_tokens",
    "image_width",
    "image_height",
    "video_seconds",
    "video_frames",
)


@dataclass(frozen=True)
class ScanResult:
    """What nemo-vlm-check-data found in the training and validation data."""

    encoder: SampleEncoder
    files: list[FileIndex]
    dataset: Dataset  # every sample that indexing accepts, once
    good: Ints  # the indexes in `dataset` of the samples that also encode and decode
    bad_samples: list[BadSample]  # from indexing and from decoding, in file order
    distributions: dict[str, Distribution]  # by the names in `_MEASURES`
    overlong: int  # samples over data.seq_length, whether left out or truncated
    packing: PackingStats | None  # None if there is no usable training sample
    augmented: int  # `data.augment` applies to this many of `dataset`'s first samples

    @property
    def records(self) -> int:
        """The number of records scanned, good and bad."""
        return len(self.good) + len(self.bad_samples)

    @property
    def notices(self) -> Notices:
        """The notices of all scanned files, combined."""
        return faults.notices_of(self.files)


@dataclass
class _Inspection:
    """The result of `_inspect` for some of the samples."""

    causes: dict[int, str]  # why each bad sample failed, by its index in the dataset
    measures: dict[str, np.ndarray]
    truncated: int


def scan_data(config: RunConfig) -> ScanResult:
    """Reads all training and validation samples as training would, ignoring cached indexes."""
    data, encoder, cache = config.data, open_encoder(config), open_cache(config.cache_dir)
    augmenter = Augmenter(data, config.seed) if data.augment else None
    train, val = source_files(data, cache)
    read = partial(index_files, data=data, encoder=encoder, cache=cache, quiet=False, refresh=True)
    train_indexes, val_indexes = (
        read([file.path for file in files], windows=[file.window for file in files])
        for files in (train, val)
    )
    unique: dict[object, FileIndex] = {}
    for index in (*train_indexes, *val_indexes):
        known = unique.get(index.key, index)
        unique[index.key] = max(known, index, key=lambda candidate: candidate.records)
    indexes = list(unique.values())
    count = sum(len(index.rows) for index in indexes)
    dataset = Dataset(indexes, np.arange(count), faults.bad_samples_of(indexes), data)
    dataset.augmenter = augmenter
    training_keys = {index.key for index in train_indexes}
    augmented = sum(len(i.rows) for i in indexes if augmenter and i.key in training_keys)

    untruncated = None
    if data.truncate:
        untruncated = open_encoder(replace(config, data=replace(data, truncate=False)))
    decoding_error = lru_cache(maxsize=16)(partial(_decoding_error, config.model.vision))
    inspect = partial(_inspect, dataset, augmented, encoder, untruncated, decoding_error)
    # Samples on the same image or video are made neighbours, so that it is decoded only once.
    tasks = split_work(np.argsort(dataset.media_groups, kind="stable"))
    parts = list(parallel_map(inspect, tasks, [len(task) for task in tasks], "Decoding"))
    causes = {sample: cause for part in parts for sample, cause in part.causes.items()}
    file_start = 0
    for index in indexes:
        if faults.unread_media_error(index, data):
            causes |= dict.fromkeys(
                range(file_start, file_start + len(index.rows)), UNREAD_MEDIA_CAUSE
            )
        file_start += len(index.rows)
    bad_samples = dataset.bad_samples + [dataset.bad_sample(*item) for item in causes.items()]
    file_order = {str(index.path): position for position, index in enumerate(indexes)}
    bad_samples.sort(key=lambda bad: (file_order[bad.file], bad.line))
    measures = {name: np.concatenate([part.measures[name] for part in parts]) for name in _MEASURES}
    too_long = sum("data.seq_length" in bad.cause for bad in bad_samples)

    packing = None
    if any(len(index.rows) for index in train_indexes):
        train_set, _ = mix(train, train_indexes, data, data.val_fraction)
        packing = simulate_packing(train_set, encoder, config)
    return ScanResult(
        encoder=encoder,
        files=indexes,
        dataset=dataset,
        good=np.setdiff1d(np.arange(count), list(causes)),
        bad_samples=bad_samples,
        distributions={name: summarize(values) for name, values in measures.items() if len(values)},
        overlong=too_long + sum(part.truncated for part in parts),
        packing=packing,
        augmented=augmented,
    )


def _inspect(
    dataset: Dataset,
    augmented: int,
    encoder: SampleEncoder,
    untruncated: SampleEncoder | None,
    decoding_error: Callable[[Media, Sequence[VisionTransform]], str | None],
    samples: Ints,
) -> _Inspection:
    """Encodes and decodes the samples, of which those below the index `augmented` are augmented.

    One that `untruncated` rejects counts as truncated.
    """
    causes, truncated = {}, 0
    measures: dict[str, list[float]] = {name: [] for name in _MEASURES}
    for index in samples.tolist():
        try:
            conversation = (dataset.in_step(0) if index < augmented else dataset)[index]
            sample = encoder.encode(conversation)
            measured: list[tuple[str, float]] = [
                ("tokens", len(sample)),
                ("supervised_tokens", len(sample.targets)),
                ("visual_tokens", sum(transform.tokens for transform in sample.transforms)),
            ]
            for (_, media), inputs in groupby(sample.shown_inputs, lambda v: (v.place, v.media)):
                transforms = tuple(vision_input.transform for vision_input in inputs)
                if cause := decoding_error(media, transforms):
                    raise SampleError(cause)
                measured += _media_measures(media, transforms)
        except SampleError as error:
            causes[index] = str(error)
            continue
        for name, value in measured:
            measures[name].append(value)
        if untruncated:
            try:
                untruncated.measure(conversation)
            except SampleError:
                truncated += 1
    arrays = {name: np.array(values, np.float32) for name, values in measures.items()}
    return _Inspection(causes, arrays, truncated)


def _decoding_error(
    vision: VisionConfig, media: Media, transforms: Sequence[VisionTransform]
) -> str | None:
    """Decodes an image or video, and returns why that failed, or None."""
    try:
        for _ in read_pictures(media, transforms, vision):
            pass
    except SampleError as error:
        return str(error)
    return None


def _media_measures(media: Media, transforms: Sequence[VisionTransform]) -> list[tuple[str, float]]:
    """Returns an image's size, or a video's length and sampled frames, as (name, value)."""
    if isinstance(media, Image):
        return [("image_width", media.width), ("image_height", media.height)]
    frames = {frame for transform in transforms for frame in transform.frames}
    return [("video_seconds", media.window_seconds), ("video_frames", len(frames))]
