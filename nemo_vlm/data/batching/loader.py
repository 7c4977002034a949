"""Loads one rank's micro-batches step by step, while worker processes prefetch the next ones."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import islice

from nemo_vlm.config.run import DataConfig, RunConfig, TrainerConfig
from nemo_vlm.data.batching.pack import Pack, shard_rows
from nemo_vlm.data.batching.packing import pack, shares_prefixes
from nemo_vlm.data.batching.pixels import (
    DecodedPictures,
    MediaToDecode,
    list_media,
)
from nemo_vlm.data.batching.steps import StepSampler
from nemo_vlm.data.batching.workers import Workers
from nemo_vlm.data.conversation import BadSample, SampleError
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.data.encoding.sample import Sample

_MAX_WORKERS = 32  # caps the default; that many decode thousands of images a second


@dataclass(eq=False)
class StepBatch:
    """One data-parallel rank's part of a training step, packed into micro-batches.

    Attributes:
        number: The step, counted from 0.
        packs: The micro-batches, without pixels. They are the same on all ranks of a model replica.
        bad_samples: The samples that failed. The list grows as the packs' media are decoded.
        ground_truths: For prompts, the ground truth of each, by its index in the dataset.
        sources: The images and videos of each pack.
        load: Returns the pack at an index with its `pixels`. None on a rank that needs no pixels.
        decode: Returns the pack at an index with its `pictures`. None where `load` is.
        samples: The encoded samples by their index in the dataset, unless they are conversations.
        repack: Builds this step again from other samples, such as the prompts with their rollouts.
    """

    number: int
    packs: list[Pack]
    bad_samples: list[BadSample]
    ground_truths: dict[int, str | None]
    sources: list[list[MediaToDecode]]
    load: Callable[[int], Pack] | None = field(default=None, repr=False)
    decode: Callable[[int], Pack] | None = field(default=None, repr=False)
    samples: dict[int, Sample] = field(default_factory=dict, repr=False)
    repack: Callable[[Mapping[int, Sample]], "StepBatch"] | None = field(default=None, repr=False)

    def decoded(self) -> Iterator[Pack]:
        """Yields the packs, with `pictures` on a rank that needs them. Nothing is cached."""
        return map(self.decode, range(len(self.packs))) if self.decode else self.loaded()

    def loaded(self) -> Iterator[Pack]:
        """Yields the packs with `pixels`, which are cut into patches on the CPU."""
        return map(self.load, range(len(self.packs))) if self.load else iter(self.packs)


@dataclass(frozen=True)
class _WorkerTasks:
    """The two tasks that a worker runs: planning a step's packs, and decoding a pack's media."""

    dataset: Dataset
    encoder: SampleEncoder
    data: DataConfig
    steps: StepSampler
    rank: int
    prompts: bool
    hash_pictures: bool  # for the feature cache

    def plan(self, number: int, max_pack_tokens: int | None, share_prefixes: bool) -> StepBatch:
        """Reads, encodes and packs this rank's samples of a step, without decoding media."""
        encode = self.encoder.prompt if self.prompts else self.encoder.encode
        dataset, samples, bad_samples = self.dataset.in_step(number), {}, []
        for index in self.steps.rank_samples(number, self.rank).tolist():
            try:
                samples[index] = encode(dataset[index])
            except SampleError as error:
                bad_samples.append(self.dataset.bad_sample(index, str(error)))
        packs = pack(samples, self.data.in_packs_of(max_pack_tokens), share_prefixes)
        ground_truths = {i: sample.ground_truth for i, sample in samples.items() if self.prompts}
        sources = [
            [source.without_large_media() for source in list_media(packed, samples)]
            for packed in packs
        ]
        prompt_samples = samples if self.data.holds != "conversations" else {}
        return StepBatch(number, packs, bad_samples, ground_truths, sources, samples=prompt_samples)

    def decode(self, sources: list[MediaToDecode], rows: range) -> DecodedPictures:
        """Decodes the pictures that cover these rows of a pack's patches."""
        read_media = lru_cache(maxsize=1)(lambda index: self.dataset[index].media)
        return self.encoder.decode_media(sources, rows, read_media, self.hash_pictures)


def worker_count(data: DataConfig, trainer: TrainerConfig) -> int:
    """Returns `data.num_workers`, or else this rank's share of the node's CPU cores."""
    if data.num_workers is not None:
        return data.num_workers
    cores = (os.cpu_count() or 1) // trainer.devices
    if hasattr(os, "sched_getaffinity"):  # only Linux can confine a process to some of the cores
        allowed = len(os.sched_getaffinity(0))
        # srun gives each rank separate cores. Under other launchers, the ranks share these.
        cores = min(cores, allowed if "SLURM_STEP_ID" in os.environ else allowed // trainer.devices)
    return min(max(cores, 1), _MAX_WORKERS)


class StepLoader:
    """The data loader: yields one rank's `StepBatch` for each step.

    Attributes:
        per_epoch: The number of steps in an epoch.
        samples: The number of samples in an epoch.
        workers: The worker processes.
        max_pack_tokens: A further limit on a pack's length. It may be lowered between steps,
            after running out of memory.
        share_prefixes: Whether packs store a common prefix once. A model may turn it off.
    """

    def __init__(
        self,
        dataset: Dataset,
        encoder: SampleEncoder,
        config: RunConfig,
        *,
        rank: int,
        ranks: int,
        pixel_shard: tuple[int, int] | None,
        training: bool,
        prompts: bool = False,
        limit: int | None = None,
    ) -> None:
        """Forks the workers.

        Args:
            dataset: The samples to load.
            encoder: The run's encoder.
            config: The run's config.
            rank: This process's data-parallel rank.
            ranks: The data-parallel size.
            pixel_shard: The (rank, size) of the group that shards a pack's patches, or None on a
                pipeline stage that needs no pixels.
            training: Whether the steps are for training, which may shuffle and use dropout.
            prompts: Whether to encode prompts for generation, in place of whole conversations.
            limit: If set, only this many evenly spaced samples are used.
        """
        data = config.data
        shuffle = training and data.shuffle
        steps = StepSampler(
            dataset, config, shuffle=shuffle, ranks=ranks, training=training, limit=limit
        )
        self.per_epoch, self.samples = steps.per_epoch, steps.count
        self.share_prefixes = shares_prefixes(config, training)
        tasks = _WorkerTasks(
            dataset=dataset,
            encoder=encoder,
            data=data,
            steps=steps,
            rank=rank,
            prompts=prompts,
            hash_pictures=config.feature_cache.enabled and "vision" not in config.trained_parts,
        )
        self.workers = Workers(tasks, worker_count(config.data, config.trainer))
        self._dataset, self._data, self._shard = dataset, data, pixel_shard
        prefetch_bytes = data.prefetch_mb * 2**20 / config.trainer.devices
        self._max_rows = prefetch_bytes / config.model.vision.patch_values / encoder.bytes_per_value
        self.max_pack_tokens: int | None = None

    def steps(self, start: int, stop: int) -> Iterator[StepBatch]:
        """Yields the steps from `start` up to but not including `stop`, counted over all epochs."""

        def start_prefetching(first: int) -> _Prefetcher:
            numbers = range(first, stop)
            return _Prefetcher(
                self.workers,
                numbers,
                self._max_rows,
                self._shard,
                self.max_pack_tokens,
                self.share_prefixes,
            )

        prefetcher = start_prefetching(start)
        try:
            for number in range(start, stop):
                if prefetcher.max_pack_tokens != self.max_pack_tokens:
                    prefetcher.cancel()
                    prefetcher = start_prefetching(number)
                step = prefetcher.next_step()
                step.repack = partial(self._repack, step.number, step.bad_samples)
                yield (
                    step
                    if self._shard is None
                    else self._with_media(step, prefetcher.wait_for_pack)
                )
        finally:
            prefetcher.cancel()

    def ground_truths(self) -> Iterator[str | None]:
        """Yields the ground truth of each of this rank's prompts, without decoding media."""
        plans = _Prefetcher(self.workers, range(self.per_epoch), self._max_rows, shard=None)
        for _ in range(self.per_epoch):
            yield from plans.next_step().ground_truths.values()

    def close(self) -> None:
        """Stops the worker processes."""
        self.workers.close()

    def _repack(
        self, number: int, bad_samples: list[BadSample], samples: Mapping[int, Sample]
    ) -> StepBatch:
        """Packs a step from new samples. Media are decoded again, as each rank's patches change."""
        packs = pack(samples, self._data.in_packs_of(self.max_pack_tokens), self.share_prefixes)
        step = StepBatch(
            number, packs, bad_samples, {}, [list_media(packed, samples) for packed in packs]
        )
        if (shard := self._shard) is None:
            return step
        decoding = [
            self.workers.submit("decode", sources, shard_rows(packed.patches, *shard))
            for packed, sources in zip(packs, step.sources, strict=True)
        ]
        return self._with_media(step, lambda _, pack_index: decoding[pack_index].result())

    def _with_media(
        self, step: StepBatch, wait_for: Callable[[StepBatch, int], DecodedPictures]
    ) -> StepBatch:
        """Returns the step with `load` and `decode`, which also record samples whose media fail."""

        def wait_for_pictures(pack_index: int) -> DecodedPictures:
            """Waits for a pack's pictures, and adds any failures to `step.bad_samples`."""
            decoded = wait_for(step, pack_index)
            for sample, cause in decoded.causes.items():
                bad_sample = self._dataset.bad_sample(
                    step.packs[pack_index].samples[sample].index, cause
                )
                if bad_sample not in step.bad_samples:
                    step.bad_samples.append(bad_sample)
            return decoded

        return replace(
            step,
            load=lambda pack_index: wait_for_pictures(pack_index).fill(step.packs[pack_index]),
            decode=lambda pack_index: wait_for_pictures(pack_index).attach(step.packs[pack_index]),
        )


class _Prefetcher:
    """Keeps the workers busy: it plans a few steps ahead, and decodes within a memory budget.

    The budget, `max_rows`, is in patches. One pack is always decoded, even if it is larger.
    """

    def __init__(
        self,
        workers: Workers,
        numbers: range,
        max_rows: float,
        shard: tuple[int, int] | None,
        max_pack_tokens: int | None = None,
        share_prefixes: bool = False,
    ) -> None:
        self.max_pack_tokens, self._share_prefixes = max_pack_tokens, share_prefixes
        self._workers, self._numbers, self._shard = workers, iter(numbers), shard
        self._steps_ahead = len(workers.pids) + 1 if workers.pids else 0
        self._max_rows = max_rows
        self._planning: deque[Future[StepBatch]] = deque()
        self._planned: deque[StepBatch] = deque()
        # A pack is named by its step and its index in that step.
        self._waiting: deque[tuple[StepBatch, int]] = deque()  # not yet within the budget
        self._decoding: dict[tuple[StepBatch, int], Future[DecodedPictures]] = {}
        self._rows = 0  # patches that are being decoded, or are decoded and not yet taken

    def next_step(self) -> StepBatch:
        """Returns the next step's plan, and starts planning later steps."""
        free_slots = 1 + self._steps_ahead - len(self._planning) - len(self._planned)
        for number in islice(self._numbers, free_slots):
            packing = self.max_pack_tokens, self._share_prefixes
            self._planning.append(self._workers.submit("plan", number, *packing))
        if not self._planned:
            self._collect_plan()
        step = self._planned.popleft()
        # Drop the packs of earlier steps that the caller never took, to free their budget.
        while self._waiting and self._waiting[0][0].number < step.number:
            self._waiting.popleft()
        for key in [key for key in self._decoding if key[0].number < step.number]:
            self._release(key).cancel()
        self._fill_prefetch_budget()
        return step

    def wait_for_pack(self, step: StepBatch, pack_index: int) -> DecodedPictures:
        """Waits for one pack's pictures, and gives their budget to later packs."""
        if (step, pack_index) not in self._decoding:
            if (step, pack_index) in self._waiting:
                self._waiting.remove((step, pack_index))
            self._submit(step, pack_index)
        self._fill_prefetch_budget()
        decoded = self._decoding[step, pack_index].result()
        self._release((step, pack_index))
        self._fill_prefetch_budget()
        return decoded

    def cancel(self) -> None:
        """Cancels all planning and decoding that has not started, and frees the budget."""
        for plan in self._planning:
            plan.cancel()
        for key in list(self._decoding):
            self._release(key).cancel()
        self._planning.clear()
        self._waiting.clear()

    def _collect_plan(self) -> None:
        """Waits for the oldest plan, and queues its packs for decoding."""
        step = self._planning.popleft().result()
        self._planned.append(step)
        if self._shard is not None and self._steps_ahead:
            self._waiting += [(step, pack_index) for pack_index in range(len(step.packs))]

    def _fill_prefetch_budget(self) -> None:
        """Collects finished plans, and starts decoding as many packs as the budget allows."""
        while self._planning and self._planning[0].done():
            self._collect_plan()
        while self._waiting:
            num_patches = len(self._shard_rows(*self._waiting[0]))
            if self._decoding and self._rows + num_patches > self._max_rows:
                return
            self._submit(*self._waiting.popleft())

    def _submit(self, step: StepBatch, pack_index: int) -> None:
        """Sends a pack to the workers for decoding, and counts its patches against the budget."""
        rows = self._shard_rows(step, pack_index)
        self._decoding[step, pack_index] = self._workers.submit(
            "decode", step.sources[pack_index], rows
        )
        self._rows += len(rows)

    def _release(self, key: tuple[StepBatch, int]) -> Future[DecodedPictures]:
        """Stops tracking a pack, frees its budget, and returns its future."""
        self._rows -= len(self._shard_rows(*key))
        return self._decoding.pop(key)

    def _shard_rows(self, step: StepBatch, pack_index: int) -> range:
        """Returns the range of a pack's patches that this rank decodes."""
        assert self._shard is not None
        return shard_rows(step.packs[pack_index].patches, *self._shard)
