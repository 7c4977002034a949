"""Decides which samples are in each step, and which data-parallel rank gets each sample."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.batching.balance import balance
from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.data.batching.packing import shares_prefixes


class SampleCosts(Protocol):
    """The `[samples]` arrays that `StepSampler` needs from a `Dataset`."""

    @property
    def costs(self) -> NDArray:
        """Each sample's estimated compute cost, including its media."""

    @property
    def media_costs(self) -> NDArray:
        """The part of each sample's cost that samples with the same media can share."""

    @property
    def media_groups(self) -> NDArray:
        """An id for each sample's media, which is equal for samples that share them."""


class StepSampler:
    """Picks the samples of each step, and balances them over the data-parallel ranks.

    A step's samples depend only on the seed, the data and the step number, so resuming or changing
    the parallelism does not change them.

    Attributes:
        count: The number of samples in an epoch.
        per_epoch: The number of steps in an epoch.
    """

    def __init__(
        self,
        dataset: SampleCosts,
        config: RunConfig,
        *,
        shuffle: bool,
        ranks: int,
        training: bool = True,
        limit: int | None = None,
    ) -> None:
        """Sets up the sampler.

        Args:
            dataset: The costs and media groups of the samples.
            config: The run's config.
            shuffle: Whether each epoch has a new random order.
            ranks: The data-parallel size.
            training: Whether the steps are for training, in which dropout turns off prefix sharing.
            limit: If set, only this many evenly spaced samples are used.
        """
        self._dataset, self._config, self._shuffle, self._dp_size = dataset, config, shuffle, ranks
        is_augmented = training and config.data.augment  # then each sample has its own images
        self._shares_media = shares_prefixes(config, training) and not is_augmented
        total = len(dataset.costs)
        self.count = total if limit is None else min(limit, total)
        self.per_epoch = -(-self.count // config.data.global_batch_size)
        self._epoch: int | None = None

    def samples(self, step: int) -> Ints:
        """Returns the dataset indexes of a step's samples.

        Steps count from 0 over all epochs. An epoch's last step may have fewer samples.
        The most recent epoch's order is cached.
        """
        epoch, step_in_epoch = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            self._order, self._epoch = self._epoch_order(epoch), epoch
        size = self._config.data.global_batch_size
        return self._order[step_in_epoch * size : (step_in_epoch + 1) * size]

    def rank_samples(self, step: int, rank: int) -> Ints:
        """Returns the samples that one data-parallel rank takes in a step."""
        return self.samples(step)[self.owners(step) == rank]

    def owners(self, step: int) -> Ints:
        """Returns the rank of each of the step's samples, so that ranks get equal work."""
        samples, dataset = self.samples(step), self._dataset
        if self._dp_size == 1:
            return np.zeros_like(samples)
        shared_costs = dataset.media_costs[samples] * self._shares_media
        groups = dataset.media_groups[samples]
        return balance(dataset.costs[samples], shared_costs, groups, self._dp_size)

    def _epoch_order(self, epoch: int) -> Ints:
        """Returns an epoch's order. `data.group_by_media` keeps samples on one image together."""
        order = np.arange(self.count) * len(self._dataset.costs) // self.count
        if not self._shuffle:
            return order
        # NumPy keeps this generator's stream the same in every release, so a resume cannot differ.
        random = np.random.RandomState([self._config.seed % 2**32, epoch])
        if not self._config.data.group_by_media:
            return random.permutation(order)
        # Groups are numbered by where they first appear, since their ids may come from paths.
        _, firsts, groups = np.unique(
            self._dataset.media_groups[order], return_index=True, return_inverse=True
        )
        sort_keys = random.permutation(self.count)
        return order[np.lexsort((random.permutation(self.count), sort_keys[firsts[groups]]))]
