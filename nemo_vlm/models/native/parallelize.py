"""Applies parallelism, adapters, compilation, recompute and precision to a model, in order.

megatron-core's layers are sharded as they are built, so that no rank ever holds a whole model.
The first steps therefore fill in the `ModelSetup` that every layer is built with.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from megatron.core.transformer import TransformerConfig
from torch import nn

from nemo_vlm.config.errors import require
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import PARTS, Part
from nemo_vlm.config.run import RunConfig, StrategyConfig
from nemo_vlm.models.native.chunk import ModelChunk
from nemo_vlm.nn.attention.backends import choose_backend
from nemo_vlm.nn.compiled import prepare_compiler
from nemo_vlm.nn.float16 import Float16Module
from nemo_vlm.nn.lora import is_adapter
from nemo_vlm.nn.new_rows import is_new_rows
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.nn.weights import is_buffer, sharded_parameters
from nemo_vlm.parallel.device.backend import chosen_precision, weights_dtype
from nemo_vlm.parallel.groups import ProcessGroups
from nemo_vlm.parallel.sharding import ShardedParameter
from nemo_vlm.planning.stages import Chunk

TIED = ("decoder.embedding.weight", "decoder.embedding.new_rows")


class Parallelized(NamedTuple):
    """Holds the result of `parallelize`: this rank's chunks, and their settings and parameters."""

    setup: ModelSetup
    megatron_config: TransformerConfig
    bare_chunks: list[ModelChunk]
    chunks: nn.ModuleList  # `bare_chunks`, wrapped in `Float16Module` in half precision
    sharded_parameters: list[ShardedParameter]
    attention_note: str  # a line on the chosen kernel, for the start of a run


def parallelize(
    config: RunConfig, plan: list[Chunk], groups: ProcessGroups, device: torch.device
) -> Parallelized:
    """Builds this rank's chunks of `plan`. Training adds data parallelism, in `wrap_in_ddp`."""
    model, precision, note = config.model, chosen_precision(config.trainer.precision), ""

    # 1. Tensor, sequence, context and expert parallelism.
    dtype, overlap = weights_dtype(config.trainer.precision), config.strategy.tp_comm_overlap
    setup = ModelSetup(groups, dtype, device, tp_comm_overlap=overlap, seed=config.seed)

    # 2. Compilation and the attention kernel. A model on the meta device is only counted.
    if device.type != "meta":
        _check_fp8(model, device)
        attention, note = choose_backend(
            model.attention_backend, model.stacks.values(), dtype, device
        )
        use_compile = _prepare_compilation(model, config.cache_dir, device)
        setup = replace(setup, use_compile=use_compile, attention_backend=attention)

    # 3. Adapters, quantized weights and FP8, which each part gets from `ModelSetup.for_part`.
    # 4. Pipeline parallelism. Each chunk's stacks group their own layers for recompute.
    megatron_config = _schedule_config(model, config.strategy, setup)
    local_indexes = range(groups.pipeline.rank(), len(plan), groups.pipeline.size())
    with device:
        bare = [ModelChunk(config, plan, index, setup, megatron_config) for index in local_indexes]

    # 5. Half precision.
    chunks = nn.ModuleList(
        chunk if precision == "32" else Float16Module(chunk, precision) for chunk in bare
    )

    # 6. Freezing, and what DDP and the optimizer must know of each parameter.
    return Parallelized(setup, megatron_config, bare, chunks, mark_parameters(bare, config), note)


def _prepare_compilation(model: ModelConfig, cache_dir: str, device: torch.device) -> bool:
    """Returns whether to compile the layers, and sets up the compiler's cache if so."""
    wanted = model.compile
    if use_compile := device.type == "cuda" if wanted == "auto" else wanted:
        prepare_compiler(cache_dir)
    return use_compile


def _check_fp8(model: ModelConfig, device: torch.device) -> None:
    """Raises a `UserError` if FP8 is on and the GPU does not support it."""
    for stack in model.fp8_stacks:
        require(
            device.type == "cpu" or torch.cuda.get_device_capability() >= (8, 9),
            f"{stack.key}.fp8 needs a GPU of the Ada or Hopper generation, or later. Turn it off.",
        )


def mark_parameters(chunks: list[ModelChunk], config: RunConfig) -> list[ShardedParameter]:
    """Freezes what is not trained, and sets the attributes that megatron-core reads."""
    return [sharded for chunk in chunks for sharded in _mark_chunk(chunk, config.trained_in_full)]


def current_buffers(chunks: list[ModelChunk]) -> Iterator[ShardedParameter]:
    """Yields the persistent buffers, looked up again since a module may have reassigned one."""
    for chunk, part in product(chunks, PARTS):
        tensors = sharded_parameters(module, part) if (module := getattr(chunk, part)) else ()
        for sharded in filter(is_buffer, tensors):
            sharded.parameter.__dict__.update(part=part, shared=False)
            yield sharded


def _mark_chunk(chunk: ModelChunk, trained_in_full: tuple[Part, ...]) -> Iterator[ShardedParameter]:
    """Does the work of `mark_parameters` for one chunk, and yields its parameters."""
    plan = chunk.chunk
    for part in PARTS:
        for sharded in sharded_parameters(module, part) if (module := getattr(chunk, part)) else ():
            parameter = sharded.parameter
            if part not in trained_in_full and not (is_adapter(sharded) or is_new_rows(sharded)):
                parameter.requires_grad_(False)
            is_tied = bool(chunk.decoder and chunk.decoder.tied and set(sharded.names) & set(TIED))
            parameter.__dict__.update(
                part=part,
                allreduce=not sharded.expert_parallel,  # experts have their own buffers
                tensor_model_parallel=sharded.tensor_parallel or sharded.expert_parallel,
                # Each rank applies a replicated weight to its own rows, so the gradients add up.
                sequence_parallel=not (sharded.tensor_parallel or sharded.expert_parallel),
                shared_embedding=is_tied and not (plan.has_embedding and plan.is_last),
                shared=is_tied and not plan.has_embedding,  # a copy, counted and saved once
            )
            yield sharded


def _schedule_config(
    model: ModelConfig, strategy: StrategyConfig, setup: ModelSetup
) -> TransformerConfig:
    """Returns the config that megatron-core's pipeline schedules and DDP read."""
    stages = strategy.pipeline_model_parallel_size
    virtual = strategy.virtual_pipeline_model_parallel_size
    fp32_residual = any(stack.fp32_residual_connection for stack in model.stacks.values())
    return setup.megatron_config(
        num_layers=stages * (virtual or 1),
        pipeline_model_parallel_size=stages,
        virtual_pipeline_model_parallel_size=virtual,
        context_parallel_size=strategy.context_parallel_size,
        pipeline_dtype=torch.float32 if fp32_residual else setup.dtype,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # variable lengths require it, even with no experts
        batch_p2p_comm=False,  # if batched, two virtual stages get each other's tensors
        calculate_per_token_loss=True,  # leaves the loss and the gradients' sum unscaled
        qk_layernorm=True,  # sums the gradients of any Q and K norms over tensor-parallel ranks
    )
