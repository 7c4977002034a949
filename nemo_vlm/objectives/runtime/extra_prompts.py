"""Draws more prompts for a step than the data loader gave it."""

from dataclasses import replace

import numpy as np

from nemo_vlm.data.batching.loader import StepBatch
from nemo_vlm.data.conversation import SampleError
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.models.interface import VisionLanguageModel
from nemo_vlm.nn.weights import derived_seed
from nemo_vlm.parallel import collectives


class ExtraPrompts:
    """Draws prompts that a step does not have yet, in an order set by the seed and the step number.

    The epoch's order does not change, so a drawn prompt still has its own step.

    Args:
        step: This replica's share of the step. Drawn prompts are added to its `samples`.
        dataset: The dataset to draw from.
        encoder: The run's sample encoder.
        model: Supplies the run's seed and process groups.
    """

    def __init__(
        self, step: StepBatch, dataset: Dataset, encoder: SampleEncoder, model: VisionLanguageModel
    ) -> None:
        self.step, self.dataset, self.encoder = step, dataset, encoder
        self.replicas = model.groups.data
        seed = derived_seed(model.run.seed, "extra prompts", step.number) % 2**32
        # NumPy keeps this generator's stream the same in every release, so a resume cannot differ.
        self._random = np.random.RandomState(seed)
        self._taken: set[int] = set()

    def draw(self, count: int) -> StepBatch:
        """Returns this replica's share of `count` new prompts. Every rank must call this."""
        step, samples = self.step, {}
        for index in self._indexes(count)[self.replicas.rank() :: self.replicas.size()]:
            try:
                samples[index] = self.encoder.prompt(self.dataset[index])
            except SampleError as error:
                step.bad_samples.append(self.dataset.bad_sample(index, str(error)))
        step.samples |= samples
        ground_truths = {index: sample.ground_truth for index, sample in samples.items()}
        assert step.repack
        return replace(
            step.repack(samples), samples=samples, ground_truths=ground_truths, repack=step.repack
        )

    def _indexes(self, count: int) -> list[int]:
        self._taken.update(*collectives.all_gather_object(list(self.step.samples), timeout=False))
        indexes: list[int] = []
        while len(indexes) < count and len(self._taken) < len(self.dataset):
            if (index := int(self._random.randint(len(self.dataset)))) not in self._taken:
                self._taken.add(index)
                indexes.append(index)
        return indexes
