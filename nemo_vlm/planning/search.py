"""Estimates a run in every parallel layout that its GPUs allow, and ranks the layouts."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.layout_checks import check_layout, expert_parallel_sizes, tensor_parallel_sizes
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import PartConfig
from nemo_vlm.config.run import PipelineLayers, RunConfig
from nemo_vlm.planning.activations import has_gradient
from nemo_vlm.planning.memory import StageMemory, estimate_memory
from nemo_vlm.planning.parameters import ParameterCounts, stage_parameters
from nemo_vlm.planning.sample_sizes import SampleSizes
from nemo_vlm.planning.stages import Chunk, plan_stages
from nemo_vlm.planning.step_time import HardwareSpeeds, StepTimer

MAX_STAGES = 16
_NO_MODEL_PARALLELISM: dict[str, Any] = {
    f"{kind}_parallel_size": 1
    for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
}


@dataclass(frozen=True)
class LayoutEstimate:
    """The estimated memory of each pipeline stage, and the step time, for one config."""

    config: RunConfig
    stages: list[StageMemory]
    step_seconds: float

    @property
    def peak(self) -> int:
        """The bytes on the rank that needs the most memory."""
        return max(stage.total for stage in self.stages)


class Planner:
    """Estimates and ranks parallel layouts for one model and dataset.

    Args:
        config: The run.
        sample_sizes: The sizes of the training samples.
        speeds: The GPU's compute speed and bandwidths.
        usable_bytes: The bytes that tensors may take on one GPU.
        teacher: A frozen second model whose weights the ranks also hold.
        device: "cpu" or "cuda".
    """

    def __init__(
        self,
        config: RunConfig,
        sample_sizes: SampleSizes,
        speeds: HardwareSpeeds,
        usable_bytes: float,
        teacher: ModelConfig | None = None,
        device: str = "cuda",
    ) -> None:
        self.config, self.sample_sizes, self.usable_bytes = config, sample_sizes, usable_bytes
        self._teacher, self._device = teacher, device
        self._timer = StepTimer(config, sample_sizes, speeds)
        self._chunks: dict[object, list[Chunk]] = {}  # a cache: balancing many stages is slow

    def fits(self, estimate: LayoutEstimate) -> bool:
        """Returns whether the peak memory of every rank is within `usable_bytes`."""
        return estimate.peak <= self.usable_bytes

    def estimate(self, config: RunConfig) -> LayoutEstimate:
        """Returns the estimate for `config` exactly as it is."""
        return self._fastest_that_fits([config])

    def search_layouts(self, config: RunConfig) -> list[LayoutEstimate]:
        """Returns every layout, ranked, each with the fastest recompute setting that fits.

        A layout that never fits gets the recompute setting with the least memory.
        """
        return self.ranked(
            [
                self._fastest_that_fits([*_recompute_variants(c)])
                for c in self._valid_layouts(config)
            ]
        )

    def _valid_layouts(self, config: RunConfig) -> Iterator[RunConfig]:
        """Yields the parallel layouts that the teacher, if there is one, also supports."""
        for layout in _parallel_layouts(config):
            with suppress(UserError):
                if self._teacher:
                    check_layout(layout.for_teacher(self._teacher), training=False)
                yield layout

    def ranked(self, estimates: list[LayoutEstimate]) -> list[LayoutEstimate]:
        """Sorts estimates: those that fit by step time, then the others by peak memory."""
        return sorted(estimates, key=lambda e: (0, e.step_seconds) if self.fits(e) else (1, e.peak))

    def _fastest_that_fits(self, variants: list[RunConfig]) -> LayoutEstimate:
        """Returns the estimate of the fastest variant that fits, or else of the last variant.

        The variants must differ only in their recompute settings, with the least memory last.
        """
        chunks = self._cached_chunks(variants[0])
        parameters = stage_parameters(variants[0], chunks)
        if self._teacher:
            teacher = variants[0].for_teacher(self._teacher)
            teacher_parameters = stage_parameters(teacher, self._cached_chunks(teacher))
            parameters = list(map(ParameterCounts.with_frozen, parameters, teacher_parameters))

        def stage_memory(config: RunConfig) -> list[StageMemory]:
            """Estimates the memory of each pipeline stage."""
            return estimate_memory(config, self.sample_sizes, chunks, parameters, self._device)

        def step_seconds(config: RunConfig) -> float:
            """Estimates the duration of one optimizer step."""
            return self._timer.seconds(config, chunks, parameters)

        smallest = LayoutEstimate(
            variants[-1], stage_memory(variants[-1]), step_seconds(variants[-1])
        )
        faster = sorted(variants[:-1], key=step_seconds) if self.fits(smallest) else []
        estimates = (
            LayoutEstimate(config, stage_memory(config), step_seconds(config)) for config in faster
        )
        return next(filter(self.fits, estimates), smallest)

    def _cached_chunks(self, config: RunConfig) -> list[Chunk]:
        """Returns the model's pipeline chunks, which are planned once per pipeline layout."""
        strategy = config.strategy
        key = (
            strategy.pipeline_model_parallel_size,
            strategy.virtual_pipeline_model_parallel_size,
            strategy.pipeline_num_layers,
            config.peft,
            config.objective.type,  # distinguishes a teacher from its student
        )
        if key not in self._chunks:
            self._chunks[key] = plan_stages(config, self.sample_sizes.workload)
        return self._chunks[key]


def with_gpu_count(config: RunConfig, gpus: int, per_node: int) -> RunConfig:
    """Returns the config on `gpus` GPUs, spread over as few equal nodes as possible.

    A config that already has that many ranks is returned unchanged.
    """
    if gpus == config.trainer.world_size:
        return config
    devices = max(count for count in range(1, min(per_node, gpus) + 1) if gpus % count == 0)
    trainer = replace(config.trainer, devices=devices, num_nodes=gpus // devices)
    return replace(config, trainer=trainer)


def _parallel_layouts(config: RunConfig) -> Iterator[RunConfig]:
    """Yields a config for each valid mix of tensor, pipeline, context and expert parallelism.

    Sequence parallelism and the distributed optimizer save memory and add no communication, so they
    are on wherever they apply. Tensor-parallel ranks stay within one node.
    """
    model, gpus = config.model, config.trainer.world_size
    if model.uses_transformers:  # data parallelism, in one form or the other
        plain = replace(config.strategy, **_NO_MODEL_PARALLELISM, fsdp=False)
        yield replace(config, strategy=replace(plain, use_distributed_optimizer=gpus > 1))
        if gpus > 1 and not model.quantize:
            sharded = replace(plain, use_distributed_optimizer=False, fsdp=True)
            yield replace(config, strategy=sharded)
        return
    num_heads = min(stack.num_attention_heads for stack in model.stacks.values())
    splits_context = all(spec.supports_context_parallel for spec in model.sublayers)
    for tensor_size, num_stages, context_size in product(
        [size for size in tensor_parallel_sizes(model) if config.trainer.devices % size == 0],
        range(1, min(MAX_STAGES, model.decoder.depth) + 1),
        range(1, num_heads + 1) if splits_context else [1],
    ):
        if (
            gpus % (tensor_size * num_stages * context_size)
            or tensor_size * context_size > num_heads
        ):
            continue
        strategy = replace(
            config.strategy,
            tensor_model_parallel_size=tensor_size,
            pipeline_model_parallel_size=num_stages,
            virtual_pipeline_model_parallel_size=None,
            context_parallel_size=context_size,
            sequence_parallel=tensor_size > 1,
            use_distributed_optimizer=gpus > tensor_size * num_stages,
            pipeline_num_layers=PipelineLayers(vision=None, decoder=None),
        )
        for expert_size in expert_parallel_sizes(replace(config, strategy=strategy)):
            # Tensor-parallel ranks that hold the same experts can shard their optimizer state.
            shards_expert_state = (
                bool(model.decoder.num_experts) and gpus > expert_size * num_stages
            )
            with_experts = replace(
                strategy,
                expert_model_parallel_size=expert_size,
                use_distributed_optimizer=strategy.use_distributed_optimizer or shards_expert_state,
            )
            yield replace(config, strategy=with_experts)


def _recompute_variants(config: RunConfig) -> Iterator[RunConfig]:
    """Yields a config for each pair of vision and decoder recompute modes, least memory last."""

    def with_mode(part: Any, mode: Any) -> Any:
        """Returns a part's config with `mode` as its only recompute setting."""
        return replace(part, **vars(PartConfig(recompute_granularity=mode)))

    model, modes = config.model, config.model.recompute_modes
    connector = replace(model.connector, distribute_saved_activations=False)
    for vision, decoder in product(
        modes if has_gradient(config.trained_parts, "vision") else [None], modes
    ):
        parts = with_mode(model.vision, vision), with_mode(model.decoder, decoder)
        yield replace(
            config, model=replace(model, vision=parts[0], connector=connector, decoder=parts[1])
        )
