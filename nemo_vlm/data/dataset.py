"""Opens a run's training and validation datasets, which read each sample on demand."""

import copy
import hashlib
import logging
import os
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.hub import is_on_hub
from nemo_vlm.config.run import DataConfig, RunConfig
from nemo_vlm.data import faults, mixing
from nemo_vlm.data.augment.augmenter import Augmenter
from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.data.cache import Cache
from nemo_vlm.data.conversation import BadSample, Conversation, SampleError
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.data.index import count_records, index_files
from nemo_vlm.data.index_cache import FileIndex
from nemo_vlm.data.readers import digits
from nemo_vlm.data.readers.hub import hub_files
from nemo_vlm.data.readers.sources import SourceFile, find_files
from nemo_vlm.data.record_files import RecordFiles

logger = logging.getLogger(__name__)


class Dataset:
    """A selection of the usable samples of some indexed data files.

    Only the index is in memory. `dataset[i]` reads a record from its file and returns it as a
    `Conversation`.

    Attributes:
        bad_samples: The samples that were rejected when the files were indexed.
        records: The number of samples, the rejected ones included.
        tokens: `[samples]`, the estimated length of each sample.
        patches: `[samples]`, the number of image and video patches.
        costs: `[samples]`, the estimated FLOPs of a forward pass.
        media_costs: `[samples]`, the part of `costs` that samples with the same first image or
            video can share.
        media_groups: `[samples]`, an id that is equal for samples with the same first image or
            video.
        augmenter: For a training set with `data.augment`, what `in_step` applies.
    """

    augmenter: Augmenter | None = None
    _epoch: int | None = None

    def __init__(
        self,
        indexes: Sequence[FileIndex],
        selected: Ints,
        bad_samples: list[BadSample],
        data: DataConfig,
    ) -> None:
        """Selects samples from the indexed files.

        Args:
            indexes: One index for each file.
            selected: The samples to use, numbered across all the files. A number may repeat.
            bad_samples: The samples that indexing rejected.
            data: The settings with which records are read.
        """
        self.bad_samples = bad_samples
        self.records = len(selected) + len(bad_samples)
        self._indexes = indexes
        self._selected = selected
        self._file_starts = np.cumsum([0, *(len(index.rows) for index in indexes)])
        self._files = RecordFiles(data)
        self.tokens = self._column("tokens").astype(np.int64)
        self.patches = self._column("patches").astype(np.int64)
        self.costs = self._column("cost")
        self.media_costs = self._column("media_cost")
        groups = mixing.media_groups(int(self._file_starts[-1]), *mixing.media_links(indexes))
        self.media_groups = groups[selected]
        # A mixing weight may repeat a text-only record. The copies have no media to share.
        text_only = np.flatnonzero(self.patches == 0)
        self.media_groups[text_only] = self._file_starts[-1] + text_only

    def __len__(self) -> int:
        return len(self._selected)

    def __getitem__(self, sample: int) -> Conversation:
        index, row = self._find(sample)
        conversation, checksum = self._files.read(
            index.path, index.file_format, int(row["start"]), int(row["size"])
        )
        if checksum != row["checksum"]:
            raise SampleError("the record has changed since the run started")
        conversation = conversation.sample(int(row["end"]))
        if self.augmenter and self._epoch is not None:
            return self.augmenter(conversation, self._epoch, int(sample))
        return conversation

    def in_step(self, number: int) -> "Dataset":
        """Returns a view whose samples are augmented for a step, counted from 0 over all epochs."""
        if not self.augmenter:
            return self
        view = copy.copy(self)
        view._epoch = number // -(-len(self) // self._files.data.global_batch_size)
        return view

    def bad_sample(self, sample: int, cause: str) -> BadSample:
        """Returns a sample's file and line as a `BadSample` with this cause."""
        index, row = self._find(sample)
        return BadSample(str(index.path), int(row["line"]), cause)

    def intersection(self, other: "Dataset") -> "Dataset":
        """Returns the samples that `other`, the same files indexed for another model, also has."""
        other_keys = set(map(other._sample_key, range(len(other))))
        kept = np.array(
            [self._sample_key(sample) in other_keys for sample in range(len(self))], bool
        )
        cause = "the other model cannot use this sample, so it is left out of the comparison"
        dropped = [self.bad_sample(sample, cause) for sample in np.flatnonzero(~kept).tolist()]
        return Dataset(
            self._indexes, self._selected[kept], self.bad_samples + dropped, self._files.data
        )

    @property
    def files(self) -> dict[str, int]:
        """Maps each file's path to its number of usable samples."""
        return {str(index.path): len(index.rows) for index in self._indexes}

    @property
    def columns(self) -> list[str]:
        """Returns the keys that at least one record has a value for. Only prompt data has any."""
        return list(faults.notices_of(self._indexes).columns)

    @property
    def recurring(self) -> NDArray[np.bool_]:
        """Returns a `[samples]` mask of those whose first image or video another sample uses."""
        return np.bincount(self.media_groups)[self.media_groups] > 1

    @cached_property
    def fingerprint(self) -> str:
        """Returns a hash of the records' contents and order, but not of file paths or times."""
        digest = hashlib.sha256(self._column("checksum").data)
        digest.update(self.media_groups.data)
        return digest.hexdigest()[:32]

    @property
    def sizes_fingerprint(self) -> str:
        """Returns a hash of each sample's token and patch counts. It reads no pixels."""
        return hashlib.sha256(np.stack([self.tokens, self.patches]).data).hexdigest()[:32]

    def _column(self, name: str) -> np.ndarray:
        """Returns one field of the index (see `ROW`) for every selected sample."""
        return np.concatenate([index.rows[name] for index in self._indexes])[self._selected]

    def _sample_key(self, sample: int) -> tuple[Path, int, int]:
        """Returns what identifies a sample for any model: its file, line and sample number."""
        index, row = self._find(sample)
        return index.path, int(row["line"]), int(row["end"])

    def _find(self, sample: int) -> tuple[FileIndex, np.void]:
        """Returns the index of the file that holds a sample, and the sample's row in it."""
        record = self._selected[sample]
        file = int(self._file_starts.searchsorted(record, side="right")) - 1
        return self._indexes[file], self._indexes[file].rows[record - self._file_starts[file]]


def open_datasets(config: RunConfig, encoder: SampleEncoder) -> tuple[Dataset, Dataset | None]:
    """Returns the training set, and the validation set or None.

    The validation set is `data.val`, or else the `data.val_fraction` of the training data that is
    held out. Without `data.train`, the built-in digits dataset is used.
    """
    augmenter = Augmenter(config.data, config.seed) if config.data.augment else None
    cache = open_cache(config.cache_dir)
    train_files, val_files = source_files(config.data, cache)
    indexes = _index_and_validate("data.train", train_files, config.data, encoder, cache)
    train, held_out = mix(train_files, indexes, config.data, config.data.val_fraction)
    train.augmenter = augmenter
    return train, _validation_set(val_files, config.data, encoder, cache) if val_files else held_out


def open_validation(
    config: RunConfig, encoder: SampleEncoder, leave_out: Collection[Path] = ()
) -> Dataset:
    """Opens `data.val` without reading the training data, or the digits if no data is set.

    Files in `leave_out` are skipped when a folder or a glob in `data.val` matches them.
    """
    cache = open_cache(config.cache_dir)
    if config.data.val:
        excluded = [SourceFile(path, 1.0) for path in leave_out]
        return _validation_set(
            _split_files("val", config.data, cache, excluded), config.data, encoder, cache
        )
    if config.data.train:
        raise UserError("There is no validation data. Set data.val.")
    return _validation_set(_digits_files("val", config.data, cache), config.data, encoder, cache)


def mix(
    files: Sequence[SourceFile],
    indexes: Sequence[FileIndex],
    data: DataConfig,
    val_fraction: float = 0,
) -> tuple[Dataset, Dataset | None]:
    """Splits indexed files into training and validation data, and applies the mixing weights.

    Args:
        files: The files with their weights.
        indexes: The index of each file, in the same order.
        data: The data config.
        val_fraction: The fraction of the samples to hold out for validation.

    Returns:
        The weighted mix, and the held-out samples (None if `val_fraction` is 0).
    """
    files = files[: len(indexes)]  # data.max_samples may leave the later files unread
    held_out = validated = np.zeros(sum(len(index.rows) for index in indexes), bool)
    if val_fraction and data.has_first_rules:
        held_out = validated = mixing.split_by_rules_v1(
            len(held_out), *mixing.media_and_conversation_links(indexes), val_fraction
        )
    elif val_fraction:
        draws = np.concatenate([index.rows["draw"] for index in indexes])
        held_out, validated = mixing.split(draws, *mixing.media_links(indexes), val_fraction)
    if (unused := int((held_out & ~validated).sum())) and _is_rank_zero():
        logger.warning(
            "%s held-out sample(s) share an image or video with a training sample, so they are "
            "not used. To choose the validation samples yourself, set data.val.",
            f"{unused:,}",
        )
    selected, file_start = [], 0
    for file, index in zip(files, indexes, strict=True):
        kept = file_start + np.flatnonzero(~held_out[file_start : file_start + len(index.rows)])
        selected.append(mixing.repeat_by_weight(kept, file.weight))
        file_start += len(index.rows)
    mixed = Dataset(indexes, np.concatenate(selected), faults.bad_samples_of(indexes), data)
    return mixed, Dataset(indexes, np.flatnonzero(validated), [], data) if val_fraction else None


def open_cache(cache_dir: str) -> Cache:
    """Returns the data cache under `cache_dir`. Only rank 0 logs its warnings."""
    return Cache(cache_dir, quiet=not _is_rank_zero())


def source_files(data: DataConfig, cache: Cache) -> tuple[list[SourceFile], list[SourceFile]]:
    """Returns the training files and the validation files, or the digits if no data is set."""
    val = _split_files("val", data, cache)
    if data.train:
        return _split_files("train", data, cache, leave_out=val), val
    return _digits_files("train", data, cache), val or (
        [] if data.val_fraction else _digits_files("val", data, cache)
    )


def _split_files(
    split: digits.Split, data: DataConfig, cache: Cache, leave_out: Collection[SourceFile] = ()
) -> list[SourceFile]:
    """Expands the paths, globs and Hub datasets of `data.train` or `data.val` into files."""
    key, count = f"data.{split}", partial(count_records, data=data, cache=cache)
    return [
        file
        for source in getattr(data, split)
        for file in (
            hub_files(source, key, count, data)
            if is_on_hub(source)
            else find_files(source, key, data, leave_out)
        )
    ]


def _digits_files(split: digits.Split, data: DataConfig, cache: Cache) -> list[SourceFile]:
    """Returns the file of one split of the built-in digits, and writes it if it is not cached."""
    pairs = data.holds_preferences
    name = f"digits-{split}{'-pairs' if pairs else ''}-v{digits.VERSION}.jsonl"
    return [
        SourceFile(cache.get_or_write(name, partial(digits.write_split, split, pairs=pairs)), 1.0)
    ]


def _is_rank_zero() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _validation_set(
    files: list[SourceFile], data: DataConfig, encoder: SampleEncoder, cache: Cache
) -> Dataset:
    """Indexes and validates the files of `data.val`, and returns their dataset."""
    indexes = _index_and_validate("data.val", files, data, encoder, cache)
    return mix(files, indexes, data)[0]


def _index_and_validate(
    key: str, files: list[SourceFile], data: DataConfig, encoder: SampleEncoder, cache: Cache
) -> list[FileIndex]:
    """Indexes the files of the config key `key`, raises if they are too bad, and logs warnings."""
    paths, windows = [file.path for file in files], [file.window for file in files]
    indexes = index_files(paths, data, encoder, cache, quiet=not _is_rank_zero(), windows=windows)
    faults.validate_indexes(key, indexes, data)
    if _is_rank_zero():
        for index in indexes:
            for note in index.notes:
                logger.warning("%s %s.", index.path, note)
        notices = faults.notices_of(indexes)
        for message in notices.messages():
            logger.warning("%s: %s", key, message)
        if notices.without_media:
            logger.info("%s: %d sample(s) have no image or video.", key, notices.without_media)
        if bad_samples := faults.bad_samples_of(indexes):
            causes = faults.format_bad_samples(bad_samples)
            logger.warning("Leaving out %d bad sample(s) of %s:\n%s", len(bad_samples), key, causes)
    return indexes
