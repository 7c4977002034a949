"""Implements sequence packing: concatenates samples into packs, storing shared prefixes once."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nemo_vlm.config.run import DataConfig, RunConfig
from nemo_vlm.data.batching.pack import Boundaries, Ints, Pack, PackedSample
from nemo_vlm.data.encoding.branches import common_length
from nemo_vlm.data.encoding.sample import Sample

# Sharing a prefix means gathering its keys, which pays off for text only from about this length.
LONG_PREFIX = 128
# Each sample gathers its own copy of the prefix's keys. This bounds the number of gathered keys, as
# a multiple of the pack's token limit.
KEYS_PER_TOKEN = 8


@dataclass(frozen=True)
class _Bundle:
    """Samples that must be in the same pack, because they share their first `prefix` tokens."""

    indexes: list[int]
    prefix: int
    size: int  # how many tokens they count for against the pack's limit


def shares_prefixes(config: RunConfig, training: bool) -> bool:
    """Returns whether samples with a common prefix store and compute it only once.

    Sharing is off when training with dropout, because the samples would share dropout masks.
    """
    data = config.data
    wanted = data.share_prefixes and data.packing and config.model.decoder.can_share_prefix
    return wanted and not (training and config.has_dropout)


def pack(
    samples: Sequence[Sample] | Mapping[int, Sample], data: DataConfig, share: bool = False
) -> list[Pack]:
    """Packs samples into micro-batches of at most `data.pack_limit` tokens.

    A longer sample gets a pack to itself. So do samples that share their first image or video,
    which stay together up to `data.seq_length` tokens.

    Args:
        samples: The samples. Each one's key or position becomes its `PackedSample.index`.
        data: The data config. If `data.packing` is false, each sample is its own pack.
        share: Whether to store common prefixes once (see `shares_prefixes`).

    Returns:
        The packs, without pixels.
    """
    indexed = samples if isinstance(samples, Mapping) else dict(enumerate(samples))
    if not data.packing:
        return [_build_pack([_single_bundle(index, indexed)], indexed) for index in indexed]
    if share:
        bundles = _bundle_by_prefix(indexed, data.pack_limit, data.seq_length)
    else:
        bundles = [_single_bundle(index, indexed) for index in indexed]
    return [_build_pack(contents, indexed) for contents in _best_fit(bundles, data.pack_limit)]


def _single_bundle(index: int, samples: Mapping[int, Sample]) -> _Bundle:
    """Returns a bundle of one sample, with no shared prefix."""
    return _Bundle([index], 0, len(samples[index]))


def _bundle_by_prefix(
    samples: Mapping[int, Sample], pack_length: int, seq_length: int
) -> list[_Bundle]:
    """Groups samples that begin with the same media, or else with the same long text."""
    by_media: dict[Hashable, list[int]] = defaultdict(list)
    for index, sample in samples.items():
        by_media[_media_prefix_key(sample) if sample.vision_inputs else index].append(index)
    bundles: list[_Bundle] = []
    by_text: dict[Hashable, list[int]] = defaultdict(list)
    for indexes in by_media.values():
        if len(indexes) > 1:
            bundles += _split_into_bundles(indexes, samples, seq_length)
            continue
        sample = samples[indexes[0]]
        text_length = sample.vision_rows[0][0] if sample.vision_inputs else sample.prompt_length
        key = sample.tokens[:LONG_PREFIX].tobytes() if text_length >= LONG_PREFIX else indexes[0]
        by_text[key] += indexes
    for indexes in by_text.values():
        bundles += _split_into_bundles(indexes, samples, pack_length)
    return bundles


def _media_prefix_key(sample: Sample) -> Hashable:
    """Returns a key that is equal for samples that match through their first image or video."""
    first = sample.first_transforms
    end = sample.vision_rows[len(first) - 1][-1] + 1
    return sample.vision_inputs[0].media, *first, sample.tokens[:end].tobytes()


def _split_into_bundles(
    indexes: list[int], samples: Mapping[int, Sample], limit: int
) -> Iterator[_Bundle]:
    """Groups samples with a common prefix into as few bundles as stay within `limit`."""
    while indexes:
        first = samples[indexes[0]]
        bundle, prefix, total = _single_bundle(indexes[0], samples), len(first), len(first)
        for count, index in enumerate(indexes[1:], start=2):
            prefix = min(prefix, common_length(first, samples[index]))
            total += len(samples[index])
            size = max(total - (count - 1) * prefix, total // KEYS_PER_TOKEN)
            if size > limit:
                break
            bundle = _Bundle(indexes[:count], prefix, size)
        yield bundle
        indexes = indexes[len(bundle.indexes) :]


def _best_fit(bundles: list[_Bundle], length: int) -> list[list[_Bundle]]:
    """Puts each bundle, largest first, into the fullest pack that has room for it."""
    packs: list[list[_Bundle]] = []
    free_space: list[tuple[int, int]] = []  # (free tokens, pack number), sorted
    for bundle in sorted(bundles, key=lambda bundle: -bundle.size):
        slot = bisect_left(free_space, (bundle.size, 0))
        free, number = free_space.pop(slot) if slot < len(free_space) else (length, len(packs))
        if number == len(packs):
            packs.append([])
        packs[number].append(bundle)
        insort(free_space, (free - bundle.size, number))
    return packs


def _build_pack(bundles: list[_Bundle], samples: Mapping[int, Sample]) -> Pack:
    """Concatenates the bundles' samples into one pack, and computes its attention segments."""
    packed: list[PackedSample] = []
    queries: list[int] = []
    keys: list[Ints] = []
    length = 0
    for bundle in bundles:
        shared = np.arange(length, length + bundle.prefix)
        length += bundle.prefix
        if bundle.prefix:
            queries.append(bundle.prefix)
            keys.append(shared)
        for index in bundle.indexes:
            sample = samples[index]
            rows = np.r_[shared, length : (length := length + len(sample) - bundle.prefix)]
            packed.append(PackedSample(index, rows, sample.answers, sample.fields))
            # Each segment is its number of queries and the rows of its keys.
            prompt_length = stop = sample.prompt_length
            segments = [(prompt_length - bundle.prefix, rows[:prompt_length])]
            for count, _ in sample.branches:
                segments.append(
                    (count, np.r_[rows[:prompt_length], rows[stop : (stop := stop + count)]])
                )
            queries += [count for count, _ in segments if count]
            keys += [visible for count, visible in segments if count]
    key_lengths = [len(rows) for rows in keys]
    key_rows = np.concatenate(keys) if key_lengths != queries else None

    tokens = np.empty(length, dtype=np.int64)
    positions = np.empty((3, length), dtype=np.int64)
    is_visual = np.zeros(length, dtype=bool)
    grids, grid_samples = [], []
    members = [samples[member.index] for member in packed]
    for number, (member, sample) in enumerate(zip(packed, members, strict=True)):
        tokens[member.rows], positions[:, member.rows] = sample.tokens, sample.positions
        for vision_input, rows in zip(sample.vision_inputs, sample.vision_rows, strict=True):
            if not is_visual[member.rows[rows[0]]]:
                is_visual[member.rows[rows]] = True
                grids.append(vision_input.transform.grid)
                grid_samples.append(number)
    label_rows = [m.rows[sample.label_rows] for m, sample in zip(packed, members, strict=True)]
    return Pack(
        samples=tuple(packed),
        tokens=tokens,
        positions=positions,
        boundaries=Boundaries.of(queries, key_lengths, key_rows),
        visual_sources=np.where(is_visual, is_visual.cumsum() - 1, -1),
        grids=np.array(grids, dtype=np.int64).reshape(-1, 3),
        grid_samples=np.array(grid_samples, dtype=np.int64),
        label_rows=np.concatenate(label_rows),
        targets=np.concatenate([sample.targets for sample in members]),
        label_samples=np.arange(len(packed)).repeat([len(rows) for rows in label_rows]),
    )
