"""A run's data, as Lightning's dataloaders of steps."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch.distributed as dist
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray

from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.dataset import Dataset, open_datasets
from nemo_vlm.data.loader import Step, StepLoader
from nemo_vlm.inference.loading import make_encoder, make_loader
from nemo_vlm.parallel.waiting import gather, on_rank_zero
from nemo_vlm.planning.stages import Workload

T = TypeVar("T")


@dataclass
class _Epochs:
    """Each pass yields what is left of the current epoch."""

    length: int
    steps: Callable[[], Iterator[Step]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Step]:
        yield from self.steps()


class DataModule(LightningDataModule):
    def __init__(self, config: RunConfig, validates: bool = True) -> None:
        super().__init__()
        self.config, self.encoder = config, make_encoder(config)
        self.waited_s = 0.0  # for training data, in all
        self.train_set, val_set = self._open()
        self.val_set = val_set if validates else None
        # The workers are forked now, before the model takes up memory.
        self._train = make_loader(self.train_set, self.encoder, config, training=True)
        self._val = self.prompts = None
        if self.val_set is not None:
            self._val = make_loader(self.val_set, self.encoder, config)
            if limit := config.trainer.val_generate_samples:
                self.prompts = make_loader(
                    self.val_set, self.encoder, config, prompts=True, limit=limit
                )
        self.steps_per_epoch = self._train.per_epoch
        trainer = config.trainer
        self.total_steps = trainer.max_steps or (trainer.max_epochs or 1) * self.steps_per_epoch

    def _open(self) -> tuple[Dataset, Dataset | None]:
        """Rank 0 indexes the files, and the others then find its index in the cache."""
        opened = []
        on_rank_zero(lambda: opened.append(open_datasets(self.config, self.encoder)))
        datasets = opened[0] if dist.get_rank() == 0 else open_datasets(self.config, self.encoder)
        gather(None, patient=True)  # a node with a cache of its own has had to index them again
        return datasets

    @property
    def workload(self) -> Workload:
        return Workload(float(self.train_set.patches.mean()), float(self.train_set.tokens.mean()))

    @cached_property
    def recurring(self) -> NDArray[np.bool_] | None:
        """The training samples whose media the run will see again. None is all of them."""
        if self.total_steps > self.steps_per_epoch:
            return None
        groups = self.train_set.media_groups
        return np.bincount(groups)[groups] > 1

    def validates_at(self, step: int) -> bool:
        interval = self.config.trainer.val_check_interval or 1.0
        if isinstance(interval, float):  # counted within each epoch, as Lightning does
            within = (step - 1) % self.steps_per_epoch + 1
            due = within % max(int(interval * self.steps_per_epoch), 1) == 0
        else:
            due = step % interval == 0
        return due or step == self.total_steps

    def train_dataloader(self) -> _Epochs:
        trainer = self.trainer
        assert trainer is not None
        steps = self._train.steps(trainer.global_step, self.total_steps)

        def rest_of_epoch() -> Iterator[Step]:
            left = self.steps_per_epoch - trainer.global_step % self.steps_per_epoch
            return islice(iter(lambda: self._timed(next, steps, None), None), left)

        return _Epochs(self.steps_per_epoch, lambda: map(self._with_timed_pixels, rest_of_epoch()))

    def val_dataloader(self) -> _Epochs | list[Step]:
        val = self._val
        return _Epochs(val.per_epoch, lambda: val.steps(0, val.per_epoch)) if val else []

    def _with_timed_pixels(self, step: Step) -> Step:
        return replace(step, decode=partial(self._timed, step.decode)) if step.decode else step

    def _timed(self, function: Callable[..., T], *arguments: Any) -> T:
        start = time.perf_counter()
        result = function(*arguments)
        self.waited_s += time.perf_counter() - start
        return result

    def check_workers(self) -> None:
        for loader in self._loaders():
            loader.workers.check_alive()

    def _loaders(self) -> Iterator[StepLoader]:
        return filter(None, (self._train, self._val, self.prompts))

    def teardown(self, stage: str) -> None:
        for loader in self._loaders():
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")
