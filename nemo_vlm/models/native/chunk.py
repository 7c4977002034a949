"""Defines the module for one pipeline stage, or for one virtual pipeline stage."""

from dataclasses import replace
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor, nn

from nemo_vlm.config.parts import PARTS
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.batching.pack import Pack
from nemo_vlm.models.interface import ModelOutput, PackLoss, cross_entropy
from nemo_vlm.models.native.decoder import Decoder
from nemo_vlm.models.native.stage_io import bundle, sent_shapes, unbundle
from nemo_vlm.models.native.vision.batches import encode_in_batches
from nemo_vlm.models.native.vision.cache import FeatureCache
from nemo_vlm.models.native.vision.encoder import VisionEncoder
from nemo_vlm.models.native.vision.patches import cut_patches
from nemo_vlm.nn.attention.module import CacheAccess
from nemo_vlm.nn.moe.load_balance import LoadBalance
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel.mappings import gather_rows, padded_length, take_rows, to_device
from nemo_vlm.planning.stages import Chunk


class MicroBatch:
    """Holds a chunk's arguments for one pack.

    `Float16Module` copies and casts whatever it finds in containers and dataclasses. A plain class
    keeps the loss's inputs, such as reference log-probabilities, out of its reach.
    """

    def __init__(
        self,
        pack: Pack,
        loss: PackLoss = cross_entropy,
        cache: CacheAccess | None = None,
        balance: LoadBalance | None = None,
    ) -> None:
        self.pack, self.loss, self.cache, self.balance = pack, loss, cache, balance


class ModelChunk(MegatronModule):
    """Holds a range of vision layers, possibly the connector, and a range of decoder layers.

    Args:
        run: The run's config.
        chunks: The plan of every chunk in the pipeline.
        index: Which of `chunks` to build.
        setup: The process groups, dtype and device that layers are built with.
        config: The settings that megatron-core's schedules read.
    """

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        run: RunConfig,
        chunks: list[Chunk],
        index: int,
        setup: ModelSetup,
        config: TransformerConfig,
    ) -> None:
        super().__init__(config)
        model, chunk = run.model, chunks[index]
        self.chunk, self.setup, self.trained_parts = chunk, setup, run.trained_parts
        self.model, self.post_process = model, chunk.is_last
        self.previous = None if chunk.is_first else chunks[index - 1]
        stages = setup.groups.pipeline.size()
        self.vp_stage = index // stages if len(chunks) > stages else None
        self.trains_earlier = any(
            part in run.trained_parts for earlier in chunks[:index] for part in earlier.parts
        )
        self.feature_cache: FeatureCache | None = None
        self._received: Tensor | None = None

        self.vision: VisionEncoder | None = None
        self.connector: nn.Module | None = None
        self.decoder: Decoder | None = None
        if "vision" in chunk.parts:
            vision = replace(model.vision, deepstack_layers=model.taps)
            self.vision = VisionEncoder(vision, setup.for_part("vision", run), chunk)
        if chunk.has_connector:
            connector_setup = setup.for_part("connector", run)
            self.connector = model.connector.build(model.connector_sizes, connector_setup)
        if "decoder" in chunk.parts:
            self.decoder = Decoder(model.decoder, setup.for_part("decoder", run), chunk)

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        """Stores the previous stage's output. megatron-core's schedule calls this."""
        self._received = received[0]

    def forward(self, batch: MicroBatch) -> Tensor | ModelOutput:
        """Returns the output on the last chunk, and on others the tensor for the next stage."""
        pack, cache, chunk, groups = batch.pack, batch.cache, self.chunk, self.setup.groups
        tensors: list[Tensor] = []
        if self.previous:
            shapes = sent_shapes(self.model, self.previous, pack, groups)
            tensors, sample_mask = unbundle(self._take_received(), shapes, len(pack.samples))
        else:
            sample_mask = self._sample_mask(pack)
        if self.vision and len(pack.grids):
            tensors = (
                self._encode_images(pack, is_generating=cache is not None)
                if chunk.is_first
                else self.vision.encode(tensors, pack.grids)
            )
            if self.connector:
                tokens = self.connector(tensors, pack.grids)
                tensors = [take_rows(rows, pack.visual_sources, groups) for rows in tokens]
        if self.decoder:
            if chunk.has_embedding:
                tensors = self.decoder.embed(tensors, pack)
            observer = batch.balance.observer(pack, sample_mask) if batch.balance else None
            tensors = self.decoder.decode(tensors, pack, cache, observer)
            if chunk.is_last and cache:
                return ModelOutput(self.decoder.logits(tensors[0], pack), sample_mask)
            if chunk.is_last:
                return ModelOutput(
                    batch.loss(self.decoder, tensors[0], pack, sample_mask), sample_mask
                )
        assert [tensor.shape for tensor in tensors] == sent_shapes(self.model, chunk, pack, groups)
        return bundle(tensors, sample_mask, self.config.pipeline_dtype)

    def train(self, mode: bool = True) -> Self:
        """Sets the mode, but keeps frozen parts in eval mode so that they have no dropout."""
        super().train(mode)
        for part in set(PARTS) - set(self.trained_parts):
            if module := getattr(self, part):
                module.eval()
        return self

    def _take_received(self) -> Tensor:
        """Returns the previous stage's output, detached if no earlier stage is trained.

        Clears the stored tensor, so call it once for each micro-batch.
        """
        received, self._received = self._received, None
        assert received is not None
        if self.trains_earlier or not torch.is_grad_enabled():
            return received
        # The schedule always sends a gradient back, so give it zeros and skip computing one.
        received.grad = torch.zeros_like(received)
        return received.detach()

    def _sample_mask(self, pack: Pack) -> Tensor:
        """Returns 1 for each sample whose media every rank decoded. Each rank reads a shard.

        This all-reduces, so the ranks that share the pack must call it together.
        """
        decoded = np.ones(len(pack.samples)) if pack.decoded is None else pack.decoded
        sample_mask = to_device(decoded.astype(np.float32), self.setup.device)
        group = self.setup.groups.tensor_and_context
        if group.size() > 1 and len(pack.grids) and len(sample_mask):
            dist.all_reduce(sample_mask, dist.ReduceOp.MIN, group=group)
        return sample_mask

    def _encode_images(self, pack: Pack, is_generating: bool) -> list[Tensor]:
        """Runs the patch embedding and this chunk's vision layers, or reads cached features."""
        assert self.vision is not None
        groups = self.setup.groups
        if self.feature_cache and self.feature_cache.serves(pack):
            return self.feature_cache.features(pack)
        is_whole = self.vision.finishes and groups.tensor_and_context.size() == 1
        if is_generating and is_whole and self.setup.device.type == "cpu":
            return encode_in_batches(self.vision, pack)
        rows = padded_length(pack.patches, groups) // groups.tensor_and_context.size()
        pixels = cut_patches(pack, range(rows), self.model.vision, self.setup.device)
        if not groups.sequence_parallel:
            pixels = gather_rows(pixels, groups.tensor)
        return self.vision.encode([self.vision.embed(pixels, pack.grids)], pack.grids)
