"""Implements the model interface with nemo-vlm's vision encoder, connector and decoder."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.batching.pack import DUMMY_PACK, Boundaries, Ints, Pack, PackedSample
from nemo_vlm.models.interface import (
    Capabilities,
    ModelOutput,
    PackLoss,
    VisionLanguageModel,
    cross_entropy,
)
from nemo_vlm.models.native.chunk import MicroBatch
from nemo_vlm.models.native.decoding import Decoding
from nemo_vlm.models.native.dummy_inputs import with_dummy_image
from nemo_vlm.models.native.parallelize import current_buffers, mark_parameters, parallelize
from nemo_vlm.models.native.stage_io import bundle_shape
from nemo_vlm.models.native.vision.cache import FeatureCache
from nemo_vlm.nn.attention.module import CacheAccess
from nemo_vlm.nn.kv_cache import KVCache, Prefill
from nemo_vlm.nn.layer import Layer
from nemo_vlm.nn.linear import Linear
from nemo_vlm.nn.moe.grouped import GroupedLinear
from nemo_vlm.nn.moe.load_balance import LoadBalance
from nemo_vlm.nn.stack import LayerStack
from nemo_vlm.parallel import collectives
from nemo_vlm.parallel.device.backend import current_device
from nemo_vlm.parallel.groups import ProcessGroups
from nemo_vlm.parallel.mappings import to_device
from nemo_vlm.parallel.schedule import run_schedule
from nemo_vlm.parallel.sharding import ShardedParameter
from nemo_vlm.planning.fit import with_full_recompute
from nemo_vlm.planning.flops import FlopCounter
from nemo_vlm.planning.recompute import fully_recomputed
from nemo_vlm.planning.stages import Workload, plan_stages


class NativeModel(VisionLanguageModel):
    """Holds this rank's pipeline chunks. Its weights must still be initialized or loaded.

    Args:
        config: The run's config.
        groups: This rank's process groups.
        workload: The size of a typical sample, by which the pipeline stages are balanced.
        device: Where to build it. By default, this rank's device.
    """

    def __init__(
        self,
        config: RunConfig,
        groups: ProcessGroups,
        workload: Workload | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(config, groups)
        self.plan = plan_stages(config, workload)
        built = parallelize(config, self.plan, groups, device or current_device())
        self.setup, self._attention_note = built.setup, built.attention_note
        self.device, self.dtype = self.setup.device, self.setup.dtype
        self.attention_backend = self.setup.attention_backend
        self.megatron_config = built.megatron_config
        self.sharded_parameters = built.sharded_parameters
        self.bare_chunks, self.chunks = built.bare_chunks, built.chunks
        self.train()

    @cached_property
    def capabilities(self) -> Capabilities:
        decoder = self.run.model.decoder
        return Capabilities(
            generation=decoder.can_generate,
            branches=decoder.can_share_prefix,
            shared_prefixes=decoder.can_share_prefix,
            # One rank must hold the whole vision encoder and see whole images.
            feature_cache=self.plan[0].has_connector and self.groups.tensor_and_context.size() == 1,
            gradient_checkpointing=with_full_recompute(self.run).model != self.run.model,
        )

    def notes(self) -> list[str]:
        notes = []
        if self.device.type != "cpu":  # a CPU has only one attention kernel
            notes.append(self._attention_note)
        if self.setup.use_compile:
            notes.append("The layers are compiled, which slows the first step.")
        if len(self.plan) > 1:
            vision = [len(chunk.vision) for chunk in self.plan]
            decoder = [len(chunk.decoder) for chunk in self.plan]
            notes.append(
                f"The pipeline's chunks hold {vision} vision and {decoder} decoder layers."
            )
        return notes

    @property
    def layers(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, Layer)]

    @property
    def embedding_stage(self) -> int:
        chunk = next(index for index, chunk in enumerate(self.plan) if chunk.has_embedding)
        return chunk % self.groups.pipeline.size()

    @property
    def vocab_size(self) -> int:
        return self.run.model.decoder.vocab_size

    def current_buffers(self) -> Iterator[ShardedParameter]:
        return current_buffers(self.bare_chunks)

    def set_frozen_adapters(self, rank: Callable[[str], int | None]) -> set[str]:
        owners: dict[Tensor, Linear | GroupedLinear] = {
            module.weight: module
            for module in self.modules()
            if isinstance(module, Linear | GroupedLinear)
        }
        adapted: set[str] = set()
        for sharded in (p for p in self.sharded_parameters if p.parameter in owners):
            fused = [name.removesuffix(".weight") for name in sharded.names]
            if lora_ranks := [
                layer_rank for layer_rank in map(rank, fused) if layer_rank is not None
            ]:
                owners[sharded.parameter].set_frozen_adapter(max(lora_ranks))
                adapted.update(fused if max(lora_ranks) else ())
        self.sharded_parameters = mark_parameters(self.bare_chunks, self.run)
        return adapted

    def run_packs(
        self,
        packs: Sequence[Pack],
        loaded: Iterator[Pack],
        finish: Callable[[Pack, ModelOutput], Tensor],
        *,
        backward: bool = False,
        caches: Sequence[CacheAccess] | None = None,
        loss: PackLoss = cross_entropy,
        balance: LoadBalance | None = None,
        count: int | None = None,
    ) -> None:
        """Runs megatron-core's pipeline schedule over the packs.

        Dummy packs follow them, up to `count` micro-batches, or as many as the other ranks run.
        """
        model, groups = self.run.model, self.groups
        stages = groups.pipeline.size() if len(self.chunks) > 1 else 1
        count = count or self._max_over_expert_ranks(max(len(packs), 1))
        count += -count % stages  # a virtual pipeline needs a multiple of the stage count

        def padded(packs: Iterable[Pack]) -> Iterator[Pack]:
            """Appends dummy packs, and adds dummy images if the vision side is trained."""
            with_dummies = islice(chain(packs, repeat(DUMMY_PACK)), count)
            if backward and self.run.trained_parts[0] != "decoder":
                return (with_dummy_image(pack, model, groups.pixel_shard) for pack in with_dummies)
            return with_dummies

        def micro_batches(packs: Iterable[Pack]) -> Iterator[MicroBatch]:
            """Yields each padded pack with its loss function and KV cache access."""
            for_dummy_pack = None if caches is None else Prefill.for_dummy_pack(self.setup.device)
            for pack, cache in zip(
                padded(packs), chain(caches or (), repeat(for_dummy_pack)), strict=False
            ):
                yield MicroBatch(pack, loss, cache, balance)

        def forward(chunk: nn.Module, batch: MicroBatch) -> Tensor:
            """Runs one model chunk, recording its pack in `in_flight`. The last calls `finish`."""
            pack = self.in_flight = batch.pack
            result = chunk(batch)
            return finish(pack, result) if isinstance(result, ModelOutput) else result

        batches = [micro_batches(loaded if c.chunk.is_first else packs) for c in self.bare_chunks]
        shapes = [
            [bundle_shape(model, chunk, pack, groups) for pack in padded(packs)]
            for chunk in self.plan[:-1]
        ]
        with self.running(backward):
            run_schedule(list(self.chunks), batches, count, shapes, forward, groups, not backward)
        self.in_flight = None
        if not backward or self.setup.device.type == "cpu":  # a GPU training step must not block
            self.flush_features()

    @contextmanager
    def running(self, backward: bool) -> Iterator[None]:
        """Also drops the weights' FP8 copies afterwards, as the next update makes them stale."""
        try:
            with super().running(backward):
                yield
        finally:
            for module in self.modules() if self.run.model.fp8_stacks else ():
                if isinstance(module, Linear):
                    module.fp8_weight = None

    def load_balance(self, tokens: float, backward: bool) -> LoadBalance | None:
        model = self.run.model
        if not model.decoder.num_experts:
            return None
        scale = None
        if backward and model.aux_loss_coeff:
            # megatron-core's schedule applies fp16's loss scale only to the main loss.
            scale_loss = self.megatron_config.grad_scale_func or torch.clone
            per_token = model.aux_loss_coeff / (tokens or math.inf)
            scale = scale_loss(torch.full((1,), per_token, device=self.device))
        return LoadBalance(model.decoder, self.setup, scale)

    @cached_property
    def decoding(self) -> Decoding:
        """The KV cache, and on a rank that holds the whole decoder the CUDA graphs."""
        holds_whole_model = self.run.strategy.ranks_per_replica == self.groups.expert.size() == 1
        return Decoding(self.setup, self.bare_chunks[0].decoder if holds_whole_model else None)

    @property
    def kv_cache(self) -> KVCache:
        return self.decoding.cache

    def start_generation(self) -> None:
        self.decoding.start()

    def decode_step(self, inputs: Ints, choose: Callable[[Tensor], Tensor]) -> Tensor:
        if self.decoding.decoder:  # no other rank takes part, so no schedule is needed
            with self.running(backward=False):
                return choose(self.decoding.logits(inputs))
        tokens = torch.zeros(inputs.shape[1], dtype=torch.int64, device=self.device)

        def finish(pack: Pack, output: ModelOutput) -> Tensor:
            """Chooses the next tokens from the logits and writes them into `tokens`."""
            if pack.samples:
                tokens.copy_(choose(output.values))
            return output.values

        pack, step = _decode_pack(*inputs[:2]), self.decoding.step(to_device(inputs, self.device))
        self.run_packs([pack], iter([pack]), finish, caches=[step])
        return self.from_last_stage(tokens)

    def finish_generation(self) -> None:
        """Runs dummy packs until all ranks finish, as other ranks need this rank's experts."""
        while num_packs := self._max_over_expert_ranks(0):
            self.run_packs([], iter(()), lambda _, out: out.values, caches=[], count=num_packs)

    def _max_over_expert_ranks(self, packs: int) -> int:
        """Returns the largest pack count of any rank, if expert parallelism is on.

        Expert-parallel ranks exchange tokens in every layer, so all must run the same number.
        """
        return max(collectives.all_gather_object(packs)) if self.groups.expert.size() > 1 else packs

    @property
    def feature_cache(self) -> FeatureCache | None:
        return self.bare_chunks[0].feature_cache

    def drop_feature_cache(self) -> None:
        self.bare_chunks[0].feature_cache = None

    def use_feature_cache(self, recurring: NDArray[np.bool_] | None = None) -> None:
        first, settings = self.bare_chunks[0], self.run.feature_cache
        frozen = "vision" not in self.run.trained_parts
        if settings.enabled and frozen and self.capabilities.feature_cache and first.vision:
            folder = Path(self.run.cache_dir, "features")
            cache = first.feature_cache or FeatureCache(
                first.vision, folder, settings.max_gb * 1e9, FlopCounter(self.run.model).vision
            )
            first.feature_cache, cache.recurring = cache, recurring

    def recompute_fully(self) -> None:
        for layers in self.modules():
            if isinstance(layers, LayerStack):
                layers.stack = fully_recomputed(layers.stack)


def _decode_pack(tokens: Ints, positions: Ints) -> Pack:
    """Builds the pack of a decoding step: one token for each answer. The cache holds the rest."""
    rows: Ints = np.arange(len(tokens))
    return replace(
        DUMMY_PACK,
        samples=(PackedSample(0, rows[:0]),) * len(tokens),  # only their number matters
        tokens=tokens,
        positions=np.tile(positions, (3, 1)),
        boundaries=Boundaries.of(np.ones_like(rows)),
        visual_sources=np.full_like(rows, -1),
        label_rows=rows,
        targets=np.zeros_like(rows),
        label_samples=rows,
    )
