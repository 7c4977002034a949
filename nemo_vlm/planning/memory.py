"""Estimates the peak tensor memory in training, for one rank of each pipeline stage."""

from collections.abc import Iterator
from dataclasses import dataclass

from nemo_vlm.config.layers import MemoryUsage, sequential_usage
from nemo_vlm.config.run import RunConfig
from nemo_vlm.planning.activations import ActivationEstimator
from nemo_vlm.planning.layers import element_bytes
from nemo_vlm.planning.parameters import ParameterCounts, replicated_parameters
from nemo_vlm.planning.sample_sizes import SampleSizes
from nemo_vlm.planning.stages import Chunk


@dataclass(frozen=True)
class StageMemory:
    """A rank's peak memory, in bytes."""

    weights: int
    gradients: int
    optimizer: int
    vision: int  # vision and connector activations at the peak, for all packs in flight
    decoder: int
    working: int  # short-lived tensors: the logits, a layer's gradients, buffers
    in_flight: int  # packs awaiting a backward pass; with virtual stages, counted per chunk
    offloaded: int = 0  # the optimizer's state in host memory, which is not in the total

    @property
    def activations(self) -> int:
        """The bytes of saved activations and of temporary tensors."""
        return self.vision + self.decoder + self.working

    @property
    def total(self) -> int:
        """The bytes of weights, gradients, optimizer state and activations."""
        return self.weights + self.gradients + self.optimizer + self.activations


def estimate_memory(
    config: RunConfig,
    sample_sizes: SampleSizes,
    chunks: list[Chunk],
    parameters: list[ParameterCounts],
    device: str = "cuda",
) -> list[StageMemory]:
    """Returns the peak memory of one rank of each pipeline stage. A stage's ranks are alike.

    Args:
        config: The run.
        sample_sizes: The sizes of the training samples.
        chunks: The result of `plan_stages`.
        parameters: The result of `stage_parameters`.
        device: "cpu" or "cuda".
    """
    strategy, size = config.strategy, element_bytes(config.trainer.precision, device)
    num_stages = strategy.pipeline_model_parallel_size
    pack, num_packs = sample_sizes.fullest_pack(config)
    activations = ActivationEstimator(config, pack, device)
    # Adam's two moments, plus fp32 master weights in half precision. A CPU run cannot offload.
    per_parameter = (4 if config.optim.moments == "bf16" else 8) + 4 * (size < 4)
    is_offloaded = config.optim.offload and device != "cpu"
    dequantized = size + 4 * (config.model.quantize == "int8" and size < 4)  # via fp32
    memories = []
    for stage, counts in enumerate(parameters):
        usages = [activations.by_part(chunk) for chunk in chunks[stage::num_stages]]
        peaks = [
            (*_at_peak(usages, waiting, running), sum(waiting) + 1)
            for waiting, running in set(_backward_passes(stage, num_stages, len(usages), num_packs))
        ]
        vision, decoder, working, _ = max(peaks, key=lambda peak: sum(peak[:3]))
        sharded = sum(count // copies for count, copies in replicated_parameters(config, counts))
        updated = sharded if strategy.use_distributed_optimizer else counts.trained
        # FSDP copies a unit's gradients to fp32 in order to reduce them.
        gathered = counts.gathered * size + counts.gathered_trained * (size + 4)
        memories.append(
            StageMemory(
                weights=counts.held * size + counts.quantized_bytes,
                gradients=counts.trained * 4,
                optimizer=updated * per_parameter * (not is_offloaded),
                vision=round(vision),
                decoder=round(decoder),
                working=round(working) + counts.dequantized * dequantized + gathered,
                in_flight=max(peak[3] for peak in peaks),
                offloaded=updated * per_parameter * is_offloaded,
            )
        )
    return memories


def _backward_passes(
    stage: int, num_stages: int, num_chunks: int, num_packs: int
) -> Iterator[tuple[tuple[int, ...], int]]:
    """Simulates megatron-core's pipeline schedule for one stage.

    Yields:
        For each backward pass, the number of other packs waiting in each of the stage's chunks, and
        the index of the chunk that runs.
    """
    later_stages = num_stages - stage - 1
    warmup = later_stages if num_chunks == 1 else 2 * later_stages + (num_chunks - 1) * num_stages
    num_packs = min(num_packs, 3 * num_stages)  # the schedule repeats after this many
    order = [  # a virtual pipeline pads with dummy micro-batches, which take no memory
        (chunk, first + offset < num_packs)
        for first in range(0, num_packs, num_stages)
        for chunk in range(num_chunks)
        for offset in range(num_stages)
    ]
    waiting, started = [0] * num_chunks, 0
    for done, (mirrored, is_real) in enumerate(order):
        for chunk, uses_memory in order[started : done + warmup + 1]:
            waiting[chunk] += uses_memory
        started = done + warmup + 1
        if is_real:
            waiting[num_chunks - 1 - mirrored] -= 1
            yield tuple(waiting), num_chunks - 1 - mirrored


def _at_peak(
    usages: list[dict[str, MemoryUsage]], waiting: tuple[int, ...], running: int
) -> tuple[float, float, float]:
    """Returns the vision, decoder and working bytes at the peak of one backward pass."""
    held = dict.fromkeys(usages[0], 0.0)
    for chunk, count in zip(usages, waiting, strict=True):
        for name in held:
            held[name] += count * chunk[name].kept
    peak = sequential_usage(usages[running].values()).peak
    total, before = sum(held.values()) + peak, 0.0
    for name, usage in usages[running].items():
        held[name] += usage.kept * (name != "loss")
        if before + max(usage.peak, usage.kept) >= peak:  # later parts are freed by then
            break
        before += usage.kept
    vision, decoder = held["vision"] + held["connector"], held["decoder"]
    return vision, decoder, total - vision - decoder
