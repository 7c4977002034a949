"""Counts the parameters on one rank of each pipeline stage."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import cast

from nemo_vlm.config.model import NF4_BLOCK, Quantization, nf4_blocks
from nemo_vlm.config.parts import Part
from nemo_vlm.config.run import RunConfig
from nemo_vlm.planning.shapes import adapter_weights, model_weights, new_row_weights
from nemo_vlm.planning.stages import Chunk


@dataclass(frozen=True)
class ParameterCounts:
    """The parameter counts of one rank.

    Attributes:
        held: The unquantized parameters in memory, including a reference model's copy.
        trained: The parameters that get gradients.
        trained_experts: The part of `trained` that is in experts, which are replicated over a
            different group of ranks.
        quantized_bytes: The bytes of quantized and FP8 weights, which are not counted in `held`.
        dequantized: The most parameters that one matrix product dequantizes.
        gathered: With FSDP, the most parameters that are gathered at once, beside the shards.
        gathered_trained: The part of `gathered` that gets gradients.
    """

    held: int
    trained: int
    trained_experts: int = 0
    quantized_bytes: int = 0
    dequantized: int = 0
    gathered: int = 0
    gathered_trained: int = 0

    def with_frozen(self, frozen: "ParameterCounts") -> "ParameterCounts":
        """Returns the counts with a frozen model, such as a teacher, added on the same rank."""
        return replace(
            self,
            held=self.held + frozen.held,
            quantized_bytes=self.quantized_bytes + frozen.quantized_bytes,
            dequantized=max(self.dequantized, frozen.dequantized),
            gathered=max(self.gathered, frozen.gathered),
        )


def stage_parameters(config: RunConfig, chunks: list[Chunk]) -> list[ParameterCounts]:
    """Returns the counts for one rank of each stage. A custom connector is not counted."""
    if config.is_fully_sharded:
        return [_sharded_parameters(config)]
    strategy, in_full = config.strategy, config.trained_in_full
    num_stages, num_ranks = (
        strategy.pipeline_model_parallel_size,
        strategy.tensor_model_parallel_size,
    )
    adapters = adapter_weights(config.model, config.peft) if config.peft else {}
    if config.new_rows:
        adapters |= new_row_weights(config.model, len(config.new_rows))
    in_fp8 = [part for part, stack in config.model.stacks.items() if getattr(stack, "fp8", False)]
    tied = config.model.decoder.share_embeddings_and_output_weights
    held, trained, experts, quantized_bytes = ([0] * num_stages for _ in range(4))
    products = [Counter[object]() for _ in range(num_stages)]  # sizes of fused quantized weights
    for name, weight in (model_weights(config.model) | adapters).items():
        path, shape, width = name.split("."), list(weight.shape), weight.shape[-1]
        if (axis := weight.partition_dim) is not None:
            shape[axis] = ceil(shape[axis] / num_ranks)
        if weight.expert_parallel:
            shape[0] //= strategy.expert_model_parallel_size
        count = prod(shape)
        trains = name in adapters or (path[0] in in_full and not weight.is_constant)
        for index in _chunks_holding(path, chunks, tied) if len(chunks) > 1 else [0]:
            if weight.is_linear and (kind := config.quantized_parts.get(cast(Part, path[0]))):
                products[index % num_stages][(*path[:-2], axis, width)] += count
                quantized_bytes[index % num_stages] += _quantized_bytes(kind, shape, width)
                continue
            if weight.is_linear and path[1] == "layers" and path[0] in in_fp8:
                # FP8 keeps a rounded copy of the weight, and its transpose, for each step.
                quantized_bytes[index % num_stages] += 2 * count
            held[index % num_stages] += count * (1 + (trains and config.reference == "weights"))
            trained[index % num_stages] += count * trains
            experts[index % num_stages] += count * trains * weight.expert_parallel
    return [
        ParameterCounts(
            held[i], trained[i], experts[i], quantized_bytes[i], max([0, *products[i].values()])
        )
        for i in range(num_stages)
    ]


def _sharded_parameters(config: RunConfig) -> ParameterCounts:
    """Returns the counts for one rank of FSDP.

    It gathers whatever is outside the decoder's layers for a whole pack. Of those layers it holds
    two: the one that runs, and the next.
    """
    adapters = adapter_weights(config.model, config.peft) if config.peft else {}
    held = trained = 0
    units: dict[str, Counter[bool]] = defaultdict(Counter)  # by layer, then by whether it trains
    for name, weight in (model_weights(config.model) | adapters).items():
        in_full = name.partition(".")[0] in config.trained_in_full and not weight.is_constant
        trains, (rows, *rest) = in_full or name in adapters, weight.shape
        count = ceil(rows / config.trainer.world_size) * prod(rest)
        held += count * (1 + (trains and config.reference == "weights"))
        trained += count * trains
        layer = re.match(r"decoder\..*?\.\d+\.", name)
        units[layer[0] if layer else ""][trains] += prod(weight.shape)
    outside = units.pop("")
    largest = max(units.values(), key=Counter.total)
    gathered = outside.total() + 2 * largest.total()
    return ParameterCounts(
        held, trained, gathered=gathered, gathered_trained=outside[True] + largest[True]
    )


def _quantized_bytes(kind: Quantization | None, shape: list[int], width: int) -> int:
    """Returns the bytes of a quantized shard and its fp32 scales. `width` is unsharded."""
    rows, columns = prod(shape[:-1]), shape[-1]
    if kind == "int8":
        return rows * (columns + 4)
    return rows * (nf4_blocks(columns, width, columns) * (NF4_BLOCK // 2 + 4) + 1)


def replicated_parameters(config: RunConfig, counts: ParameterCounts) -> list[tuple[int, int]]:
    """Returns `(parameters, ranks with a copy)` for the trained dense and expert weights."""
    strategy = config.strategy
    copies = 1 if strategy.fsdp else config.data_parallel_size * strategy.context_parallel_size
    in_stage = copies * strategy.tensor_model_parallel_size
    return [
        (counts.trained - counts.trained_experts, copies),
        (counts.trained_experts, in_stage // strategy.expert_model_parallel_size),
    ]


def _chunks_holding(path: list[str], chunks: list[Chunk], tied: bool) -> Iterator[int]:
    """Yields the index of each chunk that holds a weight. `path` is its name, split at dots."""
    for index, chunk in enumerate(chunks):
        match path:
            case ["connector", *_] | ["vision", "final_norm", *_]:
                holds = chunk.has_connector
            case [part, "layers", layer, *_]:
                holds = int(layer) in getattr(chunk, part)
            case ["vision", *_]:
                holds = chunk.is_first
            case ["decoder", "embedding", *_]:
                holds = chunk.has_embedding or (chunk.is_last and tied)
            case ["decoder", "final_norm" | "output", *_]:
                holds = chunk.is_last
            case _:  # an extra embedding
                holds = chunk.has_embedding
        if holds:
            yield index
