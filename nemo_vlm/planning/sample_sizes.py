"""Describes the sizes of a run's samples, and bounds the size of its largest micro-batch."""

from dataclasses import dataclass
from itertools import cycle
from math import ceil, prod

import numpy as np
from numpy.typing import NDArray

from nemo_vlm.config.run import RunConfig
from nemo_vlm.models.media.placement import VisionTransform
from nemo_vlm.models.media.rules import MediaRules
from nemo_vlm.planning.stages import Workload

_DEFAULT_IMAGE_SIDE = 1024  # pixels, assumed when data.max_pixels is unset


@dataclass(frozen=True)
class SampleSize:
    """The exact size of one sample."""

    tokens: int
    labels: int
    transforms: tuple[VisionTransform, ...]
    gathered: int = 0  # extra attention keys: the prompt's, for each completion that shares it

    @property
    def patches(self) -> int:
        """The number of patches in all of the sample's images and videos."""
        return sum(transform.patches for transform in self.transforms)


@dataclass(frozen=True)
class PackSize:
    """The size of one packed micro-batch, before sharding."""

    tokens: int
    keys: int  # attention keys; more than `tokens` when samples share a prefix
    labels: int
    patches: int
    visual: int  # visual tokens, which the connector outputs
    longest_sample: int
    largest_image: int  # in patches


@dataclass(frozen=True, eq=False)
class SampleSizes:
    """The size statistics of a dataset, from which memory and step time are estimated."""

    tokens: NDArray[np.int64]  # of every sample, in descending order
    patches: NDArray[np.int64]  # of every sample, sorted separately in descending order
    density: float  # the highest ratio of a sample's patches to the tokens that it adds to a pack
    workload: Workload
    typical: tuple[SampleSize, ...]
    largest: tuple[SampleSize, ...]
    keys_per_token: int = 1  # an upper bound; above 1 only with shared prefixes
    shared_text: int = 0  # tokens in the longest text prefix that samples share
    largest_bundle: int = 0  # most tokens of samples that share an image; 0 if sharing is rare

    def fullest_pack(self, config: RunConfig) -> tuple[PackSize, int]:
        """Returns the largest pack and the number of packs in a data-parallel rank's worst step."""
        data, samples = config.data, samples_per_replica(config)
        tokens, patches = (np.resize(a[:samples], samples) for a in (self.tokens, self.patches))
        longest, shortest = int(tokens[0]), int(self.tokens[-1])
        if not data.packing:
            return self._pack(longest, longest, int(patches[0])), samples
        # Samples that share an image stay in one pack, even if it exceeds data.pack_length.
        limit = max(data.pack_limit, min(self.largest_bundle, data.seq_length))
        min_added_tokens = 1 if self.largest_bundle else max(shortest - self.shared_text, 1)
        max_samples = max(
            min(limit // min_added_tokens, self.keys_per_token * limit // shortest), 1
        )
        unshared = int(tokens[:max_samples].sum())
        length = max(longest, min(unshared, limit))
        keys = min(unshared, self.keys_per_token * length)
        if self.keys_per_token > 1:  # a prefix also attends to itself
            keys += min(length, keys // 2)
        pack_patches = min(int(patches[:max_samples].sum()), ceil(length * self.density))
        num_packs = min(ceil(tokens.sum() / length), samples)
        return self._pack(length, keys, max(pack_patches, int(patches[0]))), num_packs

    def usual_packs(self, config: RunConfig) -> int:
        """Returns the number of packs that a data-parallel rank has in a typical step."""
        samples = samples_per_replica(config)
        samples_per_pack = max(config.data.pack_limit // self.workload.tokens, 1)
        return ceil(samples / samples_per_pack) if config.data.packing else samples

    def _pack(self, tokens: int, keys: int, patches: int) -> PackSize:
        """Completes a pack's size with the worst label and visual-token ratios of the examples."""
        examples = self.typical + self.largest
        transforms = [transform for example in examples for transform in example.transforms]
        label_ratio = max(example.labels / example.tokens for example in examples)
        tokens_per_patch = max(
            (transform.tokens / transform.patches for transform in transforms), default=0
        )
        return PackSize(
            tokens=tokens,
            keys=ceil(keys * max(1 + example.gathered / example.tokens for example in examples)),
            labels=min(ceil(label_ratio * keys), tokens),  # sharing saves tokens, not labels
            patches=patches,
            visual=min(ceil(tokens_per_patch * patches), tokens),
            longest_sample=int(self.tokens[0]),
            largest_image=max((prod(transform.grid[1:]) for transform in transforms), default=0),
        )


def samples_per_replica(config: RunConfig) -> int:
    """Returns the most samples that one data-parallel rank gets in a step."""
    return ceil(config.data.global_batch_size / config.data_parallel_size)


def worst_case_sample_sizes(config: RunConfig, rules: MediaRules) -> SampleSizes:
    """Returns worst-case sizes for a run whose data is unknown.

    Every sample has `data.seq_length` tokens, all from images and all with a label.
    """
    length = config.data.seq_length
    side = int((config.data.max_pixels or 0) ** 0.5) or _DEFAULT_IMAGE_SIDE
    transforms: list[VisionTransform] = []
    vision_inputs, remaining = cycle(rules.place_image((side, side)).transforms), length
    while remaining > 0:
        transforms.append(next(vision_inputs))
        remaining -= transforms[-1].tokens
    # The last image overshoots the length, so the patches are scaled down to it.
    patches = sum(transform.patches for transform in transforms) * length // (length - remaining)
    example, requirements = (
        SampleSize(length, length, tuple(transforms)),
        config.objective.requirements,
    )
    if requirements.records in ("pairs", "prompts"):
        completions = requirements.rollouts.num_generations if requirements.rollouts else 2
        sampled = (
            completions * requirements.rollouts.max_completion_length
            if requirements.rollouts
            else 0
        )
        example = SampleSize(
            length + sampled, sampled or length, example.transforms, completions * length
        )
        length = example.tokens
    return SampleSizes(
        tokens=np.array([length]),
        patches=np.array([patches]),
        density=patches / length,
        workload=Workload(patches, length),
        typical=(example,),
        largest=(),
    )
