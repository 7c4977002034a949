"""Implements `memory.fit`: chooses the fastest pack length and recompute settings that fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import Part
from nemo_vlm.config.run import RunConfig
from nemo_vlm.planning.activations import has_gradient
from nemo_vlm.planning.advice import layout_overrides, memory_saving_configs
from nemo_vlm.planning.recompute import fully_recomputed
from nemo_vlm.planning.sample_sizes import SampleSizes
from nemo_vlm.planning.search import LayoutEstimate, Planner
from nemo_vlm.planning.step_time import HardwareSpeeds

_HEADROOM = 0.1  # for fragmentation, and for what is not estimated
_HEAP_GAPS = 0.25  # on a CPU, the extra fraction lost to malloc's gaps and alignment
_SHRINK_FACTOR = 0.8  # the ratio between successive pack lengths that are tried
_SPEEDS = HardwareSpeeds(100, 100, 20)  # a modest GPU
# The host's time for one layer and one pack, forward and backward, from benchmarks/host.py.
_LAUNCH_SECONDS = {"compiled": 1.7e-3, "plain": 2.4e-3}


@dataclass(frozen=True)
class MemoryBudget:
    """The memory available to one rank.

    Attributes:
        total: The bytes that the rank may use.
        used: The part of `total` that is already taken by things other than tensors.
        device: "cpu" or "cuda".
    """

    total: float
    used: float
    device: str


@dataclass(frozen=True)
class FittedSettings:
    """The settings that `memory.fit` chose, and the memory that they need."""

    model: ModelConfig  # with the chosen recompute settings
    pack_length: int | None  # None leaves the packs as they are configured
    needed: float  # the estimated peak in bytes, including non-tensor memory
    note: str  # a summary for the start-up overview


class MemoryFitter:
    """Searches pack lengths and recompute settings for the fastest that fit in memory.

    Args:
        config: The run, with the device's default pack length unless `user_set_packing`.
        sample_sizes: The sizes of the training samples.
        budget: The memory available to one rank.
        user_set_packing: Whether the user configured the packing, which is then not changed.
        teacher: A frozen second model whose weights the ranks also hold.
    """

    def __init__(
        self,
        config: RunConfig,
        sample_sizes: SampleSizes,
        budget: MemoryBudget,
        user_set_packing: bool,
        teacher: ModelConfig | None = None,
    ) -> None:
        self.config, self.sample_sizes, self.budget = config, sample_sizes, budget
        self.user_set_packing = user_set_packing
        usable_bytes = budget.total * (1 - _HEADROOM) - budget.used
        usable_bytes *= 1 - _HEAP_GAPS * (budget.device == "cpu")
        self.planner = Planner(config, sample_sizes, _SPEEDS, usable_bytes, teacher, budget.device)

    def choose(self) -> FittedSettings:
        """Returns the fastest settings that fit, or raises `UserError` if the run cannot fit.

        A run that fits only by using the headroom gets the settings with the least memory.
        """
        config, budget = self.config, self.budget
        lengths = [None, *(() if self.user_set_packing else self._pack_lengths())]
        candidates = [
            self._longest_to_fit(variant, lengths) for variant in self._recompute_variants()
        ]
        fitting = [pair for pair in candidates if self.planner.fits(pair[1])]
        length, best = min(
            fitting, key=lambda pair: self._step_seconds(pair[1]), default=candidates[-1]
        )
        needed = budget.used + best.peak
        # If only the user's settings keep the run from fitting, OOM recovery will change them.
        if needed > budget.total and (config.memory.is_asked or not self._can_fit(config)):
            raise UserError(self._error_message(needed))
        model = best.config.model
        pack_overrides = [f"data.pack_length={length}"] if length else []
        chosen = " ".join(pack_overrides + layout_overrides(config, replace(config, model=model)))
        note = f"about {needed / 1e9:.3g} GB of {budget.total / 1e9:.3g}"
        note += f", so memory.fit chose {chosen}" if chosen else ", with the settings as given"
        return FittedSettings(model, length, needed, note)

    def _pack_lengths(self) -> Iterator[int]:
        """Yields decreasing pack lengths down to the longest sample, then 1 (a sample per pack)."""
        data, sizes = self.config.data, self.sample_sizes
        length = max(data.pack_limit, min(sizes.largest_bundle, data.seq_length))
        while (length := int(length * _SHRINK_FACTOR)) > sizes.tokens[0]:
            yield length
        yield from (int(sizes.tokens[0]), 1)

    def _recompute_variants(self) -> Iterator[RunConfig]:
        """Yields a config for each choice of the unset recompute settings, least memory last."""

        def modes(part: Part) -> list[Any]:
            """Returns a part's config with each recompute mode that may be chosen for it."""
            stack = self.config.model.stacks[part]
            if stack.recompute_granularity or not has_gradient(self.config.trained_parts, part):
                return [stack]
            return [
                replace(stack, recompute_granularity=m) for m in self.config.model.recompute_modes
            ]

        for vision, decoder in product(modes("vision"), modes("decoder")):
            model = replace(self.config.model, vision=vision, decoder=decoder)
            yield replace(self.config, model=model)

    def _longest_to_fit(
        self, config: RunConfig, lengths: list[int | None]
    ) -> tuple[int | None, LayoutEstimate]:
        """Returns the first length that fits, or else the last one, with its estimate."""
        for length in lengths:
            if self.planner.fits(estimate := self._estimate(config, length)):
                break
        return length, estimate

    def _estimate(self, config: RunConfig, length: int | None) -> LayoutEstimate:
        """Estimates the run with packs of `length` tokens, or as configured for None."""
        return self.planner.estimate(replace(config, data=config.data.in_packs_of(length)))

    def _step_seconds(self, estimate: LayoutEstimate) -> float:
        """Returns the step time, including kernel launches on a GPU.

        The launches make very short packs slower than recompute.
        """
        config = estimate.config
        num_layers = sum(stack.depth for stack in config.model.stacks.values())
        num_launches = (
            self.sample_sizes.usual_packs(config) * num_layers * (self.budget.device != "cpu")
        )
        num_stages = config.strategy.pipeline_model_parallel_size
        per_launch = _LAUNCH_SECONDS["compiled" if config.model.compile else "plain"]
        return estimate.step_seconds + num_launches / num_stages * per_launch

    def _min_memory_estimate(self, config: RunConfig) -> LayoutEstimate:
        """Estimates the run with full recompute and one sample per pack."""
        return self._estimate(with_full_recompute(config), 1)

    def _can_fit(self, config: RunConfig) -> bool:
        """Returns whether the run fits with full recompute and one sample per pack."""
        return self.budget.used + self._min_memory_estimate(config).peak <= self.budget.total

    def _error_message(self, needed: float) -> str:
        """Describes how much memory is missing, and the changes that would make the run fit."""
        config, budget, sizes = self.config, self.budget, self.sample_sizes
        fixes = [
            change for change, lighter in memory_saving_configs(config) if self._can_fit(lighter)
        ]
        if self._can_fit(config):
            fixes = ["data.pack_length and each recompute_granularity left unset"]
        model_state = max(
            stage.total - stage.activations for stage in self._min_memory_estimate(config).stages
        )
        if budget.used + model_state < budget.total:
            key = "data.max_pixels" if sizes.patches[0] else "data.seq_length"
            fixes.append(f"a smaller {key} (the largest sample has {sizes.tokens[0]:,} tokens)")
        fixes.append("more GPUs, in a layout that nemo-vlm-plan finds")
        return (
            f"This run needs about {needed / 1e9:.3g} GB on a rank, which has "
            f"{budget.total / 1e9:.3g}: {(needed - budget.total) / 1e9:.2g} GB too little. "
            "Any one of these would let it fit:\n"
            + "".join(f"  {fix}\n" for fix in fixes)
            + "To try anyway, set memory.fit=false and leave memory.limit_gb unset."
        )


def with_full_recompute(config: RunConfig) -> RunConfig:
    """Returns the config with gradient checkpointing on every layer of every stack."""
    stacks: dict[Any, Any] = {k: fully_recomputed(v) for k, v in config.model.stacks.items()}
    return replace(config, model=replace(config.model, **stacks))
