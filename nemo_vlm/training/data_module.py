"""The LightningDataModule, whose data loaders yield one whole optimizer step at a time."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray

from nemo_vlm.building import make_loader
from nemo_vlm.checkpoint.hf.load import pretrained_parts
from nemo_vlm.config.errors import require
from nemo_vlm.config.run import DataSource, RunConfig
from nemo_vlm.data.batching.loader import StepBatch, StepLoader
from nemo_vlm.data.conversation import Conversation, SampleError
from nemo_vlm.data.dataset import Dataset, open_cache, open_datasets
from nemo_vlm.data.encoding.encoder import open_encoder
from nemo_vlm.data.readers.in_memory import Records, check_records, write_records
from nemo_vlm.parallel.collectives import all_gather_object, rank_zero_first
from nemo_vlm.parallel.groups import initialize_model_parallel
from nemo_vlm.planning.stages import Workload

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class _EpochLoader:
    """A Lightning data loader. Each iteration over it yields the rest of the current epoch."""

    length: int
    steps: Callable[[], Iterator[StepBatch]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[StepBatch]:
        yield from self.steps()


class VLMDataModule(LightningDataModule):
    """Loads a run's training and validation data.

    A Lightning batch is a `StepBatch`: this rank's packed micro-batches for one whole optimizer
    step. The attributes are available once the Trainer has started.

    Args:
        config: The run's config, from `nemo_vlm.load_config`. Give `VLMModule` the same one.
        train: Training records to use instead of the files in `data.train`, as a list of dicts or a
            `datasets.Dataset`. Every rank must pass the same records in the same order.
        val: Validation records to use instead of `data.val`, in the same form.

    Attributes:
        train_set: The indexed training data.
        val_set: The indexed validation data, if there is any.
        encoder: Turns a conversation into tokens. It holds the tokenizer.
        prompts: The loader of the validation prompts to generate answers for, if there are any.
        steps_per_epoch: The number of optimizer steps in an epoch.
        total_steps: The number of optimizer steps in the run.
    """

    # While the data is open, its config. In-memory records appear there as cached files.
    opened: RunConfig | None = None
    validates = True

    def __init__(
        self, config: RunConfig, train: Records | None = None, val: Records | None = None
    ) -> None:
        super().__init__()
        self.config = config
        by_split = {"train": train, "val": val}
        self._records = {
            split: records for split, records in by_split.items() if records is not None
        }
        for split, records in self._records.items():
            check_records(records, split)
        require(
            val is None or not config.data.val_fraction,
            "val and data.val_fraction both say what to validate on. Give only one.",
        )
        if train is not None and not config.data.train and not pretrained_parts(config.model):
            logger.warning(
                "With no data.train and no pretrained model, the config's defaults are the digits "
                "example's. Check its optim.*, trainer.* and data.global_batch_size."
            )

    def open(self, run: RunConfig) -> None:
        """Indexes the data and starts the loader workers. It does nothing if they are already open.

        The strategy calls this on every rank, before the model takes up memory.

        Args:
            run: Supplies the parallel layout (`strategy`) and the run's length (`trainer`).
        """
        config = replace(self.config, strategy=run.strategy, trainer=run.trainer)
        if self.opened and (self.opened.strategy, self.opened.trainer) == (
            run.strategy,
            run.trainer,
        ):
            return
        self.close()
        initialize_model_parallel(config.strategy)
        self.encoder = open_encoder(config)
        config, self.train_set, val_set = self._read(config)
        self.val_set = val_set if self.validates else None
        self.waited_s = 0.0  # total seconds spent waiting for training data
        load = partial(make_loader, prompts=config.data.holds == "prompts")
        self._train = load(self.train_set, self.encoder, config, training=True)
        self._val = self.prompts = None
        if self.val_set is not None:
            self._val = load(self.val_set, self.encoder, config)
            if limit := config.trainer.val_generate_samples:
                self.prompts = make_loader(
                    self.val_set, self.encoder, config, prompts=True, limit=limit
                )
        self.steps_per_epoch = self._train.per_epoch
        trainer = config.trainer
        self.total_steps = trainer.max_steps or (trainer.max_epochs or 1) * self.steps_per_epoch
        self._val_check_interval = trainer.val_check_interval or 1.0
        vars(self).pop("recurring", None)
        self.opened = config

    def _read(self, config: RunConfig) -> tuple[RunConfig, Dataset, Dataset | None]:
        """Opens the datasets. Rank 0 indexes the files, and the other ranks read its cached index.

        Returns:
            The config with in-memory records replaced by files, the training set, and the
            validation set.
        """

        def read() -> tuple[RunConfig, Dataset, Dataset | None]:
            """Writes in-memory records to cached files, and opens the datasets."""
            files: dict[str, Any] = {
                split: (
                    DataSource(
                        path=str(write_records(records, split, open_cache(config.cache_dir)))
                    ),
                )
                for split, records in self._records.items()
            }
            with_files = replace(config, data=replace(config.data, **files))
            return with_files, *open_datasets(with_files, self.encoder)

        with_files, train, val = rank_zero_first(read)
        # There is no timeout, because a node with a separate cache has to index the files again.
        fingerprints = [
            dataset.fingerprint for dataset in (train, val) if self._records and dataset is not None
        ]
        require(
            all(other == fingerprints for other in all_gather_object(fingerprints, timeout=False)),
            "The ranks were given different records. Give each of them all the records, in the "
            "same order: seed any shuffle or split in your script.",
        )
        return with_files, train, val

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the open data out of a pickled copy, as the receiving rank opens it itself."""
        excluded = ("opened", "encoder", "train_set", "val_set", "prompts", "_train", "_val")
        return {k: v for k, v in vars(self).items() if k not in excluded} | {"trainer": None}

    def samples_in(self, step: StepBatch, training: bool) -> int:
        """Returns the number of samples in the step, over all ranks."""
        loader, size = self._train if training else self._val, self.config.data.global_batch_size
        assert loader is not None
        return min(size, loader.samples - step.number % loader.per_epoch * size)

    @property
    def workload(self) -> Workload:
        """The mean patches and tokens of a training sample, used to balance pipeline stages."""
        return Workload(float(self.train_set.patches.mean()), float(self.train_set.tokens.mean()))

    @cached_property
    def recurring(self) -> NDArray[np.bool_] | None:
        """A `[samples]` mask of the training samples whose media are read more than once.

        Only their vision features are worth caching. None means all samples.
        """
        is_seen_twice = self.config.data.holds == "prompts" or self.config.reference
        if self.config.data.augment and not is_seen_twice:
            return np.zeros(len(self.train_set), bool)
        if is_seen_twice or self.total_steps > self.steps_per_epoch:
            return None
        groups = self.train_set.media_groups
        return np.bincount(groups)[groups] > 1

    def validates_at(self, step: int) -> bool:
        """Returns whether to validate after `step`, which counts from 1."""
        interval = self._val_check_interval
        if isinstance(interval, float):  # counted within each epoch, as Lightning does
            step_in_epoch = (step - 1) % self.steps_per_epoch + 1
            due = step_in_epoch % max(int(interval * self.steps_per_epoch), 1) == 0
        else:
            due = step % interval == 0
        return due or step == self.total_steps

    def train_dataloader(self) -> _EpochLoader:
        trainer = self.trainer
        assert trainer is not None
        steps = self._train.steps(trainer.global_step, self.total_steps)

        def rest_of_epoch() -> Iterator[StepBatch]:
            left = self.steps_per_epoch - trainer.global_step % self.steps_per_epoch
            return islice(iter(lambda: self._timed(next, steps, None), None), left)

        return _EpochLoader(
            self.steps_per_epoch, lambda: map(self._with_timed_pixels, rest_of_epoch())
        )

    def val_dataloader(self) -> _EpochLoader | list[StepBatch]:
        val = self._val
        return _EpochLoader(val.per_epoch, lambda: val.steps(0, val.per_epoch)) if val else []

    def _with_timed_pixels(self, step: StepBatch) -> StepBatch:
        """Returns the step, changed so that waiting for its pixels also counts in `waited_s`."""
        return replace(step, decode=partial(self._timed, step.decode)) if step.decode else step

    def _timed(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function`, and adds the time that it takes to `waited_s`."""
        start = time.perf_counter()
        result = function(*arguments)
        self.waited_s += time.perf_counter() - start
        return result

    def loader(self, split: str) -> StepLoader | None:
        """Returns the loader of the "train" or "val" split, or None if there is no such data."""
        return self._train if split == "train" else self._val

    def limit_packs(self, tokens: int | None) -> None:
        """Caps every loader's packs at `tokens` tokens. None removes the cap."""
        for loader in self._loaders():
            loader.max_pack_tokens = tokens

    def stop_sharing_prefixes(self) -> None:
        """Makes every loader pack whole samples, for a model that cannot share their prefixes."""
        for loader in self._loaders():
            loader.share_prefixes = False

    def probe_samples(self) -> list[Conversation]:
        """Returns two short training samples for a model's self-check. One has media, if any do."""
        dataset, samples = self.train_set, []
        by_length = np.argsort(dataset.tokens, kind="stable")
        for index in dict.fromkeys(
            [*by_length[dataset.patches[by_length] > 0][:1], *by_length[:2]]
        ):
            with suppress(SampleError):
                samples.append(dataset[int(index)])
        return samples[:2]

    def repack(self, step: StepBatch, split: str) -> StepBatch:
        """Returns the same step, packed again under the current `limit_packs` cap."""
        loader = self.loader(split)
        assert loader is not None
        return next(loader.steps(step.number, step.number + 1))

    def check_workers(self) -> None:
        """Raises if a loader's worker process has died."""
        for loader in self._loaders():
            loader.workers.check_alive()

    def _loaders(self) -> Iterator[StepLoader]:
        """Returns those of the training, validation and prompt loaders that exist."""
        return filter(None, (self._train, self._val, self.prompts))

    def close(self) -> None:
        """Stops the loaders' worker processes."""
        for loader in self._loaders() if self.opened else ():
            loader.close()
        self.opened = None

    def teardown(self, stage: str) -> None:
        self.close()

    def on_exception(self, exception: BaseException) -> None:
        self.close()


class OpenedDataModule(VLMDataModule):
    """A `VLMDataModule` that opens its data at once, for use in an already launched rank.

    Args:
        config: The run's config.
        validates: If false, the validation data is ignored.
    """

    def __init__(self, config: RunConfig, validates: bool = True) -> None:
        super().__init__(config)
        self.validates = validates
        self.open(config)
