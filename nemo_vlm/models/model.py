"""This rank's share of the model: its chunks, and the weights that they hold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.transformer import TransformerConfig
from numpy.typing import NDArray
from torch import Tensor, nn

from nemo_vlm.config.errors import require
from nemo_vlm.config.model import PARTS
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.pack import Pack
from nemo_vlm.device.backend import chosen_precision, current_device, weights_dtype
from nemo_vlm.models.chunk import ModelChunk, Outcome, PackLoss
from nemo_vlm.models.decoder import Decoder
from nemo_vlm.models.fillers import FILLER, with_an_image
from nemo_vlm.models.handoff import bundle_shape
from nemo_vlm.models.objective import SFT, Objective
from nemo_vlm.models.vision.cache import FeatureCache
from nemo_vlm.nn.attention_backends import choose_backend
from nemo_vlm.nn.compiled import prepare_compiler
from nemo_vlm.nn.float16 import Float16Module
from nemo_vlm.nn.kv_cache import KVCache
from nemo_vlm.nn.lora import is_adapter
from nemo_vlm.nn.setup import Setup
from nemo_vlm.nn.weights import placements
from nemo_vlm.parallel.groups import Groups
from nemo_vlm.parallel.pieces import Piece, Placement
from nemo_vlm.parallel.schedule import run_schedule
from nemo_vlm.planning.costs import Costs
from nemo_vlm.planning.stages import Workload, plan_stages

TIED = "decoder.embedding.weight"


class Model(nn.Module):
    """Holds this rank's chunks. Weights are zeros and ones until they are initialised or loaded."""

    def __init__(
        self,
        config: RunConfig,
        groups: Groups,
        workload: Workload | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.run, self.groups = config, groups
        self.plan = plan_stages(config, workload)
        precision = chosen_precision(config.trainer.precision)
        self.setup, self.attention_note = _setup(config, groups, device or current_device())
        self.config = _schedule_config(config, self.setup)
        own = range(groups.pipeline.rank(), len(self.plan), groups.pipeline.size())
        with self.setup.device:
            self.bare_chunks = [
                ModelChunk(config, self.plan, i, self.setup, self.config) for i in own
            ]
        # What the schedule calls. Training wraps each once more, in megatron-core's DDP.
        self.chunks = nn.ModuleList(
            chunk if precision == "32" else Float16Module(chunk, precision)
            for chunk in self.bare_chunks
        )
        self.placements = [placed for chunk in self.bare_chunks for placed in self._place(chunk)]
        self.in_flight: Pack | None = None
        # The distributed optimizer may still be gathering the last step's weights.
        self.await_weights: Callable[[], None] = lambda: None
        self.train()

    @cached_property
    def objective(self) -> Objective:
        """Builds the objective on first use, so that generating imports none of a user's code."""
        settings = self.run.objective
        return SFT() if settings.type == "sft" else settings.build()

    def _place(self, chunk: ModelChunk) -> Iterator[Placement]:
        """Marks each parameter with what megatron-core's DDP and optimizer read from it."""
        for part in PARTS:
            for placement in placements(module, part) if (module := getattr(chunk, part)) else ():
                parameter = placement.parameter
                if part not in self.run.trained_in_full and not is_adapter(placement):
                    parameter.requires_grad_(False)
                is_tied = (
                    chunk.decoder is not None and chunk.decoder.tied and placement.name == TIED
                )
                parameter.__dict__.update(
                    part=part,
                    tensor_model_parallel=placement.divided,
                    # Each rank applies a whole weight to its own rows, so their gradients add up.
                    sequence_parallel=not placement.divided,
                    shared_embedding=is_tied
                    and not (chunk.chunk.has_embedding and chunk.chunk.is_last),
                    shared=is_tied
                    and not chunk.chunk.has_embedding,  # a copy, counted and saved once
                )
                yield placement

    def pieces(self, weights: Iterable[Placement] | None = None) -> list[Piece]:
        """Returns the checkpoint shards of `weights`, or by default of all this rank's weights."""
        self.await_weights()
        return [
            piece
            for placement in (self.placements if weights is None else weights)
            for piece in placement.pieces(replica=self.replica(placement))
        ]

    def replica(self, placement: Placement, divided_by_data: bool = False) -> int:
        """Returns this rank's replica id among the ranks that hold the same shard, from 0."""
        groups = self.groups
        data = 0 if divided_by_data else groups.data_and_context.rank()
        tensor = 0 if placement.divided else groups.tensor.rank()
        return (data * groups.tensor.size() + tensor) * 2 + placement.parameter.__dict__["shared"]

    def run_packs(
        self,
        packs: Sequence[Pack],
        loaded: Iterator[Pack],
        finish: Callable[[Pack, Outcome], Tensor],
        *,
        backward: bool = False,
        cache: KVCache | None = None,
        loss: PackLoss = Decoder.loss,
    ) -> None:
        """Runs the schedule over `packs`; the first chunk takes them from `loaded`, with pixels.

        On the last stage `finish` gets each outcome, and returns what is to be differentiated.
        """
        model, groups = self.run.model, self.groups
        stages = groups.pipeline.size() if len(self.chunks) > 1 else 1
        count = -(-max(len(packs), 1) // stages) * stages  # a virtual pipeline takes whole rounds

        def completed(some: Iterable[Pack]) -> Iterator[Pack]:
            filled = islice(chain(some, repeat(FILLER)), count)
            if backward and self.run.trained_parts[0] != "decoder":
                return (with_an_image(pack, model, groups.pixel_shard) for pack in filled)
            return filled

        def forward(chunk: nn.Module, pack: Pack) -> Tensor:
            self.in_flight = pack
            # A filler's keys stay out of the cache, but it too must give logits.
            result = chunk(pack, cache if pack.samples or not cache else KVCache(capacity=1), loss)
            return finish(pack, result) if isinstance(result, Outcome) else result

        batches = [completed(loaded if c.chunk.is_first else packs) for c in self.bare_chunks]
        shapes = [
            [bundle_shape(model, chunk, pack, groups) for pack in completed(packs)]
            for chunk in self.plan[:-1]
        ]
        with torch.set_grad_enabled(backward):
            run_schedule(list(self.chunks), batches, count, shapes, forward, groups, not backward)
        if not backward or self.setup.device.type == "cpu":  # a GPU's step must not wait
            self.flush_features()

    def flush_features(self) -> None:
        if features := self.bare_chunks[0].feature_cache:
            features.flush()

    @property
    def can_cache_features(self) -> bool:
        """Whether one rank holds the whole vision encoder and sees whole images."""
        return self.plan[0].has_connector and self.groups.tensor_and_context.size() == 1

    def use_feature_cache(self, recurring: NDArray[np.bool_] | None = None) -> None:
        """Turns the cache on where it is exact, for the `recurring` samples or by default all."""
        first, settings = self.bare_chunks[0], self.run.feature_cache
        frozen = "vision" not in self.run.trained_parts
        if settings.enabled and frozen and self.can_cache_features and first.vision:
            folder = Path(self.run.cache_dir, "features")
            cache = first.feature_cache or FeatureCache(
                first.vision, folder, settings.max_gb * 1e9, Costs(self.run.model).vision
            )
            first.feature_cache, cache.recurring = cache, recurring

    def from_last_stage(self, values: Tensor) -> Tensor:
        """Broadcasts `values` from the last pipeline stage to the others, in place."""
        group = self.groups.pipeline
        if group.size() > 1:
            dist.broadcast(values, group=group, group_src=group.size() - 1)
        return values


def _setup(config: RunConfig, groups: Groups, device: torch.device) -> tuple[Setup, str]:
    """Returns the layers' shared settings, and a log line on the chosen attention kernel."""
    model, dtype = config.model, weights_dtype(config.trainer.precision)
    if device.type == "meta":  # it is only being counted
        return Setup(groups, dtype, device), ""
    if compiles := device.type == "cuda" if model.compile == "auto" else model.compile:
        prepare_compiler(config.cache_dir)
    require(
        not model.decoder.fp8
        or device.type == "cpu"
        or torch.cuda.get_device_capability() >= (8, 9),
        "model.decoder.fp8 needs a GPU of the Ada or Hopper generation, or later. Turn it off.",
    )
    attention = choose_backend(model.attention_backend, model.stacks.values(), dtype, device)
    setup = Setup(
        groups,
        dtype,
        device,
        compiles=compiles,
        attention_backend=attention.backend,
        tp_comm_overlap=config.strategy.tp_comm_overlap,
    )
    return setup, attention.note


def _schedule_config(config: RunConfig, setup: Setup) -> TransformerConfig:
    strategy = config.strategy
    stages = strategy.pipeline_model_parallel_size
    virtual = strategy.virtual_pipeline_model_parallel_size
    fp32_residual = any(stack.fp32_residual_connection for stack in config.model.stacks.values())
    return setup.megatron_config(
        num_layers=stages * (virtual or 1),
        pipeline_model_parallel_size=stages,
        virtual_pipeline_model_parallel_size=virtual,
        context_parallel_size=strategy.context_parallel_size,
        pipeline_dtype=torch.float32 if fp32_residual else setup.dtype,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # variable lengths insist on it, with no experts too
        batch_p2p_comm=False,  # batched, two virtual stages swap each other's tensors
        calculate_per_token_loss=True,  # leaves the loss and the gradients' sum unscaled
        qk_layernorm=True,  # sums the gradients of any Q and K norms over tensor-parallel ranks
    )
