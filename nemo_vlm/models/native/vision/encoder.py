"""Defines the vision transformer. The families' encoders differ only in their config."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_vlm.config.parts import VisionConfig
from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.models.native.vision.patches import (
    PatchGeometry,
    patch_geometry,
)
from nemo_vlm.models.native.vision.spec import position_spec
from nemo_vlm.nn.attention.module import AttentionMetadata
from nemo_vlm.nn.layer import Layer
from nemo_vlm.nn.norms import stack_norm
from nemo_vlm.nn.recompute import State
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.nn.stack import LayerStack
from nemo_vlm.nn.weights import initialize_standalone
from nemo_vlm.parallel.mappings import local_shard, take_rows, to_device
from nemo_vlm.parallel.sharding import ShardedParameter
from nemo_vlm.planning.stages import Chunk


class VisionOutput(NamedTuple):
    """The vision encoder's final features, and the intermediate ones (taps) for DeepStack."""

    features: Tensor
    taps: list[Tensor]  # the outputs of `deepstack_layers`, shaped as the features are


class VisionEncoder(nn.Module):
    """Holds the whole vision encoder, or the layers of it that are on one pipeline stage.

    Args:
        vision: The encoder's config.
        setup: The process groups, dtype and device. Without it, the encoder is a standalone module
            that initializes its weights itself.
        chunk: The pipeline chunk whose layers to build. By default, all layers.
    """

    def __init__(
        self, vision: VisionConfig, setup: ModelSetup | None = None, chunk: Chunk | None = None
    ) -> None:
        super().__init__()
        is_standalone, setup = setup is None, setup or ModelSetup()
        self.vision, self.groups, width = vision, setup.groups, vision.hidden_size
        self.setup, self.positions = setup, position_spec(vision)
        self.embeds, self.finishes = not chunk or chunk.is_first, not chunk or chunk.has_connector
        if self.embeds:
            self.patch_embedding = nn.Linear(
                vision.patch_values, width, vision.patch_bias, **setup.factory
            )
            if vision.patch_bias:
                nn.init.zeros_(self.patch_embedding.bias)
            if vision.position_table_size:
                table = torch.zeros(self.positions.table_shape(vision), **setup.factory)
                self.position_embedding = nn.ParameterDict({"weight": table})
            if vision.class_token:
                self.class_token = nn.Parameter(torch.zeros(width, **setup.factory))
            if count := vision.num_register_tokens:
                self.register_tokens = nn.Parameter(torch.zeros(count, width, **setup.factory))
            if vision.embedding_norm:
                self.embedding_norm = stack_norm(vision, setup)
        self.layers = LayerStack(vision, chunk.vision if chunk else range(vision.depth), setup)
        if self.finishes and vision.final_norm:
            self.final_norm = stack_norm(vision, setup)
        if is_standalone:
            initialize_standalone(self)

    def forward(self, pixels: Tensor, grids: Ints | Tensor | None = None) -> VisionOutput:
        """Encodes images `[batch, 3, height, width]` into `[batch, patches, width]`.

        With `grids` (`[inputs, 3]`), it takes `[patches, values]` and returns `[patches, width]`.
        uint8 pixels are normalized here; floating ones are taken as they are.
        """
        if grids is not None:
            grids = np.array(grids.tolist())
            features, *taps = self.encode([self.embed(pixels, grids)], grids)
            return VisionOutput(features, taps)
        side, frames = self.vision.patch_size, self.vision.temporal_patch_size
        squares = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5)
        patches = (
            squares[:, :, :, :, None].repeat_interleave(frames, dim=4).flatten(3).flatten(0, 2)
        )
        features, taps = self(patches, np.array([[1, *squares.shape[1:3]]] * len(pixels)))
        by_image = (len(pixels), -1)
        return VisionOutput(
            features.unflatten(0, by_image), [t.unflatten(0, by_image) for t in taps]
        )

    def embed(self, pixels: Tensor, grids: Ints) -> Tensor:
        """Maps this rank's `[patches, values]`, in row-major order, to the first layer's input."""
        vision, groups, device = self.vision, self.groups, pixels.device
        if pixels.dtype == torch.uint8:
            colour = np.array([vision.image_mean, vision.image_std], dtype=np.float32)
            mean, std = to_device(colour, device)[:, :, None]
            pixels = (pixels.unflatten(1, (3, -1)) / 255).sub_(mean).div_(std).flatten(1)
        if vision.channels_last:
            pixels = pixels.unflatten(1, (3, -1)).mT.flatten(1)
        hidden = self.patch_embedding(pixels.to(self.patch_embedding.weight.dtype))
        if vision.position_table_size:
            corners, weights = (
                to_device(local_shard(array, groups, groups.rows), device)
                for array in self.positions.table_rows(vision, grids)
            )
            table = self.position_embedding["weight"].float().flatten(0, -2)
            positions = F.embedding_bag(corners, table, per_sample_weights=weights, mode="sum")
            hidden = hidden + positions.to(hidden.dtype)
        geometry = self._geometry(grids)
        if geometry.order is not None:
            hidden = take_rows(hidden, geometry.order, groups)
        if vision.prefix_tokens:
            hidden = hidden + self._prefix_rows(geometry)
        return self.embedding_norm(hidden) if vision.embedding_norm else hidden

    def _prefix_rows(self, geometry: PatchGeometry) -> Tensor:
        """Returns this rank's `[rows, width]` class and register tokens, with zeros at patches."""
        vision, groups, slices = self.vision, self.groups, geometry.slices
        tokens: list[Tensor] = [self.register_tokens] if vision.num_register_tokens else []
        if vision.class_token:
            position = self.position_embedding["weight"][0] if vision.position_table_size else 0
            tokens.insert(0, (self.class_token + position)[None])
        table, zeros_row = F.pad(torch.cat(tokens), (0, 0, 0, 1)), vision.prefix_tokens
        starts = slices.cu_seqlens_q[:-1].repeat(slices.query_lengths)
        index = np.minimum(np.arange(len(starts)) - starts, zeros_row)
        index = local_shard(index, groups, groups.rows, fill=zeros_row)
        # In fp32, as the gradient of a token is a sum over all images.
        rows = F.embedding(to_device(index, table.device), table.float(), padding_idx=zeros_row)
        return rows.to(table.dtype)

    def encode(self, tensors: list[Tensor], grids: Ints) -> list[Tensor]:
        """Runs this chunk's layers on `[hidden, *taps]`, and appends their taps to the result."""
        vision, groups, geometry = self.vision, self.groups, self._geometry(grids)
        hidden, *taps = tensors
        rotation = None
        if vision.rotary_base:
            patch_coordinates = local_shard(geometry.places, groups, groups.context)
            rotation = self.positions.rotation(
                patch_coordinates, vision.head_size, vision.rotary_base, hidden.device
            )
        full = AttentionMetadata(geometry.slices, rotation)
        windowed = AttentionMetadata(geometry.windows, rotation)

        def step(layer: Layer, state: State) -> State:
            """Runs one layer, and returns its hidden state, also as a tap if DeepStack uses it."""
            metadata = full if layer.index in vision.full_attention_layers else windowed
            outputs = {"hidden": layer(state["hidden"], metadata)}
            if layer.index in vision.deepstack_layers:
                outputs[f"tap {layer.index}"] = outputs["hidden"]
            return outputs

        hidden, *new_taps = self.layers({"hidden": hidden}, step).values()
        if not self.finishes:
            return [hidden, *taps, *new_taps]
        dtype = next(self.parameters()).dtype
        tensors = [tensor.to(dtype) for tensor in (hidden, *taps, *new_taps)]
        if vision.final_norm:
            tensors[0] = self.final_norm(tensors[0])
        if geometry.order is None:
            return tensors
        return [take_rows(tensor, geometry.patch_rows, groups) for tensor in tensors]

    def _geometry(self, grids: Ints) -> PatchGeometry:
        """Returns the patches' order, coordinates and attention windows for these grids."""
        vision = self.vision
        square = vision.patch_size * vision.spatial_merge_size  # windows never cut a merged square
        window = vision.window_size and vision.window_size // square * vision.spatial_merge_size
        return patch_geometry(tuple(map(tuple, grids.tolist())), window, vision.prefix_tokens)

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        """Yields the embeddings and prefix tokens, which every rank holds in full."""
        std = self.vision.init_method_std
        stds = {
            "patch_embedding.weight": std,
            "patch_embedding.bias": None,
            "position_embedding.weight": self.vision.position_init_std or std,
            "class_token": std,
            "register_tokens": std,
        }
        for name, parameter in self.named_parameters():
            if name in stds:
                yield ShardedParameter.replicated(f"{path}.{name}", parameter, stds[name])
