"""A composed vision-language model, exported by nemo-vlm.

This file ships with the model, and needs only torch and transformers. The model is transformers'
LLaVA with another projector, which may read the features of other vision encoders.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("gelu", "geglu"), F.gelu),
    **dict.fromkeys(("gelu_tanh", "geglu_tanh"), partial(F.gelu, approximate="tanh")),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "squared_relu": lambda x: F.relu(x).square(),
    "reglu": F.relu,
    "swiglu": F.silu,
}


class ComposedConfig(transformers.LlavaConfig):
    """LLaVA's config, with the settings of the connector and of the features that it reads."""

    model_type = "composed_vlm"

    connector: dict | None = None  # named as nemo-vlm's `model.connector` settings
    vision_final_norm: bool = True  # whether features are taken after the encoder's final norm
    num_prefix_tokens: int = 0  # the class and register tokens, which are dropped


def _norm(settings: SimpleNamespace, width: int, is_present: bool = True) -> nn.Module:
    """Builds a norm of the connector's kind, or an identity if there is none at this place."""
    kind = nn.LayerNorm if settings.normalization == "LayerNorm" else nn.RMSNorm
    return kind(width, eps=settings.layernorm_epsilon) if is_present else nn.Identity()


class Attention(nn.Module):
    """The Perceiver's attention from the latents to inputs of the width `source_width`."""

    def __init__(self, settings: SimpleNamespace, source_width: int) -> None:
        super().__init__()
        width, heads = settings.hidden_size, settings.num_attention_heads
        self.head_size = settings.kv_channels
        self.scale = None if settings.normalize_attention_scores else 1.0
        queries, keys = heads * self.head_size, settings.num_query_groups * self.head_size
        self.q = nn.Linear(width, queries, settings.qkv_bias)
        self.k = nn.Linear(source_width, keys, settings.qkv_bias)
        self.v = nn.Linear(source_width, keys, settings.qkv_bias)
        self.o = nn.Linear(queries, width, settings.bias)
        self.q_norm = _norm(settings, self.head_size, settings.qk_layernorm)
        self.k_norm = _norm(settings, self.head_size, settings.qk_layernorm)
        self.head_scale = nn.Parameter(torch.ones(heads)) if settings.headscale else None
        has_norm = settings.transformer_block_type in ("normformer", "sandwich")
        self.output_norm = _norm(settings, width, has_norm)

    def forward(
        self, latents: Tensor, source: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Attends from `[images, latents, width]` to the unmasked `source`, or to itself."""
        source = latents if source is None else source
        query, key, value = (
            projected.unflatten(2, (-1, self.head_size)).transpose(1, 2)
            for projected in (self.q(latents), self.k(source), self.v(source))
        )
        attended = F.scaled_dot_product_attention(
            self.q_norm(query), self.k_norm(key), value, mask, scale=self.scale, enable_gqa=True
        ).transpose(1, 2)
        if self.head_scale is not None:
            attended = attended * self.head_scale[:, None]
        return self.output_norm(self.o(attended.flatten(2)))


class FeedForward(nn.Module):
    """The Perceiver's MLP, plain or gated."""

    def __init__(self, settings: SimpleNamespace) -> None:
        super().__init__()
        width, inner = settings.hidden_size, settings.ffn_hidden_size
        self.activation, block_type = settings.activation, settings.transformer_block_type
        self.gate = nn.Linear(width, inner, settings.bias) if "glu" in self.activation else None
        self.up = nn.Linear(width, inner, settings.bias)
        self.inner_norm = _norm(settings, inner, block_type == "normformer")
        self.down = nn.Linear(inner, width, settings.bias)
        self.output_norm = _norm(settings, width, block_type == "sandwich")

    def forward(self, latents: Tensor) -> Tensor:
        activate, up = _ACTIVATIONS[self.activation], self.up(latents)
        inner = activate(self.gate(latents)) * up if self.gate else activate(up)
        return self.output_norm(self.down(self.inner_norm(inner)))


class PerceiverLayer(nn.Module):
    """Self-attention, cross-attention if `input_width` is given, and an MLP."""

    def __init__(self, settings: SimpleNamespace, input_width: int | None) -> None:
        super().__init__()
        width = settings.hidden_size
        self.is_post_norm = settings.transformer_block_type == "post_ln"
        self.attention_norm, self.attention = _norm(settings, width), Attention(settings, width)
        self.cross_attention_norm = _norm(settings, width, bool(input_width))
        self.cross_attention = Attention(settings, input_width) if input_width else None
        self.mlp_norm, self.mlp = _norm(settings, width), FeedForward(settings)

    def forward(self, latents: Tensor, inputs: Tensor, mask: Tensor) -> Tensor:
        latents = self._residual(latents, self.attention_norm, self.attention)
        if self.cross_attention:
            norm = self.cross_attention_norm
            latents = self._residual(latents, norm, self.cross_attention, inputs, mask)
        return self._residual(latents, self.mlp_norm, self.mlp)

    def _residual(self, x: Tensor, norm: nn.Module, block: nn.Module, *others: Tensor) -> Tensor:
        return norm(x + block(x, *others)) if self.is_post_norm else x + block(norm(x), *others)


class Perceiver(nn.Module):
    """Resamples each image to a fixed number of tokens."""

    def __init__(self, settings: SimpleNamespace, inputs: int, outputs: int) -> None:
        super().__init__()
        self.block_depth = 1 + settings.num_self_attention_per_cross_attention
        self.latents = nn.Parameter(torch.zeros(settings.hidden_steps, settings.hidden_size))
        self.layers = nn.ModuleList(
            PerceiverLayer(settings, None if index % self.block_depth else inputs)
            for index in range(settings.num_layers * self.block_depth)
        )
        self.final_norm = _norm(settings, settings.hidden_size)
        self.projection = nn.Linear(settings.hidden_size, outputs, settings.bias)

    def forward(self, images: list[Tensor]) -> list[Tensor]:
        """Maps each image's `[rows, columns, inputs]` features to `[latents, outputs]`."""
        inputs, mask = _padded([features.flatten(0, 1) for features in images])
        latents = block_input = self.latents.expand(len(images), -1, -1)
        for done, layer in enumerate(self.layers, start=1):
            latents = layer(latents, inputs, mask[:, None, None])
            if done % self.block_depth == 0:
                latents = block_input = latents + block_input
        return list(self.projection(self.final_norm(latents)))


class PatchProjector(nn.Module):
    """Turns each square of patches into a token: the `mlp`, `merger` and `pixel_shuffle` types."""

    def __init__(self, settings: SimpleNamespace, inputs: int, outputs: int) -> None:
        super().__init__()
        self.side = getattr(settings, "merge_size", 1)
        merged = inputs * self.side**2
        self.norm = _norm(settings, inputs) if settings.type == "merger" else nn.Identity()
        self.is_linear = settings.type == "pixel_shuffle"
        if self.is_linear:
            self.projection = nn.Linear(merged, outputs, bias=False)
        else:
            inner = merged if settings.type == "merger" else settings.ffn_hidden_size or outputs
            layers = {"up": nn.Linear(merged, inner), "down": nn.Linear(inner, outputs)}
            self.mlp = nn.ModuleDict(layers)

    def forward(self, images: list[Tensor]) -> list[Tensor]:
        """Maps each image's `[rows, columns, inputs]` features to `[squares, outputs]`."""
        return [self._project(self._merge(self.norm(features))) for features in images]

    def _merge(self, features: Tensor) -> Tensor:
        squares = features.unflatten(1, (-1, self.side)).unflatten(0, (-1, self.side))
        return squares.transpose(1, 2).flatten(2).flatten(0, 1)

    def _project(self, merged: Tensor) -> Tensor:
        if self.is_linear:
            return self.projection(merged)
        return self.mlp["down"](F.gelu(self.mlp["up"](merged)))


def _padded(sequences: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the sequences as `[batch, length, width]`, and a mask that is false at padding."""
    masks = [sequence.new_ones(len(sequence), dtype=torch.bool) for sequence in sequences]
    return pad_sequence(sequences, batch_first=True), pad_sequence(masks, batch_first=True)


class ComposedModel(transformers.LlavaModel):
    """The vision encoder, the connector and the language model without its output layer."""

    config: ComposedConfig

    def __init__(self, config: ComposedConfig) -> None:
        transformers.LlavaPreTrainedModel.__init__(self, config)
        vision: Any = config.vision_config
        text: Any = config.text_config
        if vision.model_type == "qwen2_vl_vision":  # AutoModel does not know it
            self.vision_tower = Qwen2VisionTransformerPretrainedModel(vision)
        else:
            self.vision_tower = transformers.AutoModel.from_config(vision)
        if vision.model_type.startswith("qwen"):  # only group the patches, as its merger would
            self.vision_tower.merger = nn.Unflatten(0, (-1, vision.spatial_merge_size**2))  # type: ignore[assignment]
        settings = SimpleNamespace(**config.connector or {})
        kind = Perceiver if settings.type == "perceiver" else PatchProjector
        width = getattr(vision, "embed_dim", vision.hidden_size)
        self.multi_modal_projector = kind(settings, width, text.hidden_size)  # type: ignore[assignment]
        self.language_model = transformers.AutoModel.from_config(text)
        self.post_init()

    def get_image_features(  # type: ignore[override]
        self, pixel_values: Tensor, image_sizes: Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """Returns each image's `[tokens, width]` embeddings, as a list in `pooler_output`.

        Args:
            pixel_values: What the processor returned.
            image_sizes: `[images, 2]` heights and widths in pixels, also from the processor.
            **kwargs: LLaVA's other arguments, which are ignored.
        """
        vision: Any = self.config.vision_config
        sizes = [pixel_values.shape[-2:]] * len(pixel_values)
        sizes = sizes if image_sizes is None else image_sizes.tolist()
        grids = [
            (height // vision.patch_size, width // vision.patch_size) for height, width in sizes
        ]
        if vision.model_type.startswith("qwen"):
            features = self._encode_packed(pixel_values, grids)
        else:
            features = self._encode_batch(pixel_values, grids)
        return BaseModelOutputWithPooling(pooler_output=self.multi_modal_projector(features))

    def _encode_batch(self, pixel_values: Tensor, grids: list[tuple[int, int]]) -> list[Tensor]:
        """Returns each image's `[rows, columns, width]` features, from an encoder of batches."""
        config, vision = self.config, self.vision_tower.config
        options: dict[str, Any] = {"output_hidden_states": not config.vision_final_norm}
        if vision.model_type == "siglip2_vision_model":
            patches = map(partial(_split_patches, vision.patch_size), pixel_values, grids)
            pixel_values, mask = _padded(list(patches))
            shapes = torch.tensor(grids, device=mask.device)
            options |= {"pixel_attention_mask": mask, "spatial_shapes": shapes}
        elif not vision.model_type.startswith("dinov2"):  # DINOv2 always interpolates
            options["interpolate_pos_encoding"] = True
        output = self.vision_tower(pixel_values, **options)
        hidden = output.last_hidden_state if config.vision_final_norm else output.hidden_states[-1]
        return [
            features[config.num_prefix_tokens :][: rows * columns].unflatten(0, (rows, columns))
            for features, (rows, columns) in zip(hidden, grids, strict=True)
        ]

    def _encode_packed(self, pixel_values: Tensor, grids: list[tuple[int, int]]) -> list[Tensor]:
        """Returns each image's `[rows, columns, width]` features, from one of Qwen's encoders."""
        side = self.vision_tower.config.spatial_merge_size
        grid_thw = torch.tensor([(1, *grid) for grid in grids], device=pixel_values.device)
        squares = self.vision_tower(pixel_values, grid_thw=grid_thw).pooler_output
        images = squares.split([rows * columns // side**2 for rows, columns in grids])
        return [
            features.reshape(rows // side, columns // side, side, -1)
            .transpose(1, 2)
            .reshape(rows, columns, -1)
            for features, (rows, columns) in zip(images, grids, strict=True)
        ]


def _split_patches(patch_size: int, squares: Tensor, grid: tuple[int, int]) -> Tensor:
    """Cuts NaFlex's padded squares of pixels, each of whole patches, into `[patches, values]`."""
    side = round((squares.shape[1] / 3) ** 0.5) // patch_size
    rows, columns = grid[0] // side, grid[1] // side
    pixels = squares[: rows * columns].view(rows, columns, side, patch_size, side, -1)
    return pixels.permute(0, 2, 1, 4, 3, 5).flatten(4).flatten(0, 3)


class ComposedForConditionalGeneration(transformers.LlavaForConditionalGeneration):
    """The whole model, with the language model's output layer."""

    config: ComposedConfig

    def __init__(self, config: ComposedConfig) -> None:
        transformers.LlavaPreTrainedModel.__init__(self, config)
        text: Any = config.text_config
        self.model = ComposedModel(config)
        self.lm_head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)
        self.post_init()
