"""Defines the settings of a model's vision encoder and decoder, and those that all parts share."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

if TYPE_CHECKING:
    from nemo_vlm.config.layers import ExtraEmbeddingSpec, LayerSpec, SublayerSpec

Part = Literal["vision", "connector", "decoder"]
PARTS: tuple[Part, ...] = ("vision", "connector", "decoder")
Activation = Literal[
    "gelu", "gelu_tanh", "quick_gelu", "squared_relu", "geglu", "geglu_tanh", "reglu", "swiglu"
]
Normalization = Literal["LayerNorm", "RMSNorm", "ZeroCenteredRMSNorm"]  # last: scale is 1 + weight
Interpolation = Literal["bilinear_aligned", "bilinear_antialias", "bicubic", "bicubic_antialias"]


@dataclass(frozen=True, kw_only=True)
class PartConfig:
    """A part's gradient checkpointing and offloading settings. They change no result."""

    recompute_granularity: Literal["full", "selective"] | None = None
    recompute_method: Literal["uniform", "block", "custom"] | None = None  # None is uniform
    recompute_num_layers: int | None = None  # None is 1
    custom_recompute_split: tuple[int, ...] | None = None
    distribute_saved_activations: bool = False
    cpu_offloading: bool = False

    # For each key whose None means "derive it", the property that has the value in effect.
    effective_keys: ClassVar[dict[str, str]] = {}

    @property
    def full_recompute_keys(self) -> list[str]:
        """The keys that are set and that only refine `recompute_granularity=full`."""
        names = (
            "recompute_method",
            "recompute_num_layers",
            "custom_recompute_split",
            "distribute_saved_activations",
        )
        return [name for name in names if getattr(self, name)]


@dataclass(frozen=True, kw_only=True)
class StackConfig(PartConfig):
    """The settings of a stack of transformer layers."""

    num_layers: int = 2
    hidden_size: int = 64
    ffn_hidden_size: int | None = None  # None is 4 * hidden_size
    num_attention_heads: int = 4
    num_query_groups: int | None = None  # KV heads; None is one per head
    kv_channels: int | None = None  # a head's size; None is hidden_size / heads
    activation: Activation = "gelu"
    bias: bool = True
    qkv_bias: bool | None = None  # None follows bias
    qk_layernorm: bool = False
    normalization: Normalization = "LayerNorm"
    layernorm_epsilon: float = 1e-5
    # A sandwich has a norm before and after each sublayer.
    transformer_block_type: Literal["pre_ln", "post_ln", "normformer", "sandwich"] = "pre_ln"
    headscale: bool = False
    layer_scale: bool = False  # a learned scale for each channel of a sublayer's output
    attention_output_gate: bool = False  # q is twice as wide: each head's query, then its gate
    v_layernorm: bool = False  # an RMSNorm with no weight on each head's values
    clipped_linears: bool = False  # each linear layer's input and output have stored bounds
    normalize_attention_scores: bool = True
    fp32_residual_connection: bool = False
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    ffn_dropout: float = 0.0
    init_method_std: float = 0.02
    output_layer_init_std: float | None = None  # None is init_method_std / sqrt(2 * depth)
    # A replacement for attention, or for the MLP: its `_target_`, `layers` and other settings.
    mixer: dict[str, Any] | None = field(default=None, hash=False)
    feed_forward: dict[str, Any] | None = field(default=None, hash=False)

    key: ClassVar[str] = "model"  # where it is in a config, for messages
    effective_keys: ClassVar[dict[str, str]] = {
        "ffn_hidden_size": "ffn_size",
        "num_query_groups": "kv_heads",
        "kv_channels": "head_size",
        "qkv_bias": "has_qkv_bias",
    }

    @cached_property
    def layers(self) -> tuple["LayerSpec", ...]:
        """Each layer's spec. Asking for them imports the classes that `_target_` names."""
        from nemo_vlm.config.layer_kinds import layer_specs  # here, as that module imports this one

        return layer_specs(self)

    def family_option(self, name: str) -> Any:
        """Returns a family's spec for the boolean key `name`, or None if the key is off."""
        from nemo_vlm.config.layer_kinds import option_spec  # here, as that module imports this one

        return option_spec(self, name) if getattr(self, name) else None

    def __getstate__(self) -> dict[str, Any]:
        """Pickles without the cached specs: a worker gets a notebook's classes after its config."""
        return {name: value for name, value in vars(self).items() if name != "layers"}

    @property
    def sublayers(self) -> list["SublayerSpec"]:
        """The distinct mixer and feed-forward specs of the stack's layers."""
        return list(dict.fromkeys(spec for layer in self.layers for spec in layer))

    @property
    def depth(self) -> int:
        """How many transformer layers the stack has."""
        return self.num_layers

    @property
    def ffn_size(self) -> int:
        return self.ffn_hidden_size or 4 * self.hidden_size

    @property
    def kv_heads(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def has_qkv_bias(self) -> bool:
        return self.bias if self.qkv_bias is None else self.qkv_bias

    @property
    def gated(self) -> bool:
        return self.activation in ("geglu", "geglu_tanh", "reglu", "swiglu")

    @property
    def output_std(self) -> float:
        """The initial standard deviation of the weights that write to the residual stream."""
        return self.output_layer_init_std or self.init_method_std / (2 * self.depth) ** 0.5

    @property
    def has_dropout(self) -> bool:
        return bool(self.hidden_dropout or self.attention_dropout or self.ffn_dropout)

    @property
    def num_experts(self) -> int:
        """How many experts each of its expert layers has, or 0 if it has none."""
        return max(layer.feed_forward.expert_count() for layer in self.layers)

    @property
    def can_generate(self) -> bool:
        """Whether every layer's mixer can decode with a KV cache."""
        return all(layer.mixer.can_generate for layer in self.layers)

    @property
    def can_share_prefix(self) -> bool:
        """Whether samples with a common prefix can store that prefix once in a pack."""
        return all(layer.mixer.can_share_prefix for layer in self.layers)


@dataclass(frozen=True, kw_only=True)
class VisionConfig(StackConfig):
    """The `model.vision.*` settings."""

    key = "model.vision"
    pretrained: str | None = None  # for model=composed
    patch_size: int = 8
    temporal_patch_size: int = 1  # frames in one patch; an image is repeated to fill them
    patch_bias: bool = True
    image_size: int = 32  # images, or their tiles, become squares of this side; 0 keeps their shape
    # That square is cut from the center, and spans this share of the shorter side; 0 stretches.
    center_crop: float = 0.0
    naflex: bool = False  # with image_size=0: scale every image, up or down, to data.max_pixels
    spatial_merge_size: int = 1  # the sides of a grid of patches are multiples of this
    position_table_size: int = 4  # side of the learned table, interpolated to other grids; 0: none
    position_interpolation: Interpolation = "bilinear_aligned"
    # These tokens go before each image's patches in the layers, and never reach the connector.
    class_token: bool = False  # it has the first row of the position table
    num_register_tokens: int = 0
    # Encode columns and rows separately, each with a position table and half of the rotation.
    axial_positions: bool = False
    channels_last: bool = False  # the patch embedding reads `[frame, row, column, channel]`
    position_init_std: float | None = None  # of the position table; None is init_method_std
    rotary_base: float | None = None  # of the 2-D rotary positions; None has none
    window_size: int | None = None  # in pixels; None is full attention in every layer
    full_attention_layers: tuple[int, ...] = ()
    deepstack_layers: tuple[int, ...] = ()  # layers whose outputs (taps) also go to the decoder
    embedding_norm: bool = False  # a norm before the first layer
    final_norm: bool = True
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)
    resample: Literal["bilinear", "bicubic", "lanczos"] = "bicubic"
    fp8: bool = False  # run the layers' matrix multiplications in FP8

    @property
    def patch_values(self) -> int:
        """The length of one flattened patch, `[channel, frame, row, column]`."""
        return 3 * self.temporal_patch_size * self.patch_size**2

    @property
    def side_before_crop(self) -> int:
        """The length that an image's shorter side is resized to, with `center_crop`."""
        return round(self.image_size / self.center_crop)

    @property
    def table_pixels(self) -> int:
        """The area of the image whose patches match the position table, or else of 16 x 16."""
        return ((self.position_table_size or 16) * self.patch_size) ** 2

    @property
    def prefix_tokens(self) -> int:
        """How many class and register tokens go before the patches of an image or video slice."""
        return self.class_token + self.num_register_tokens

    @property
    def interpolates_positions(self) -> bool:
        """Whether an image's grid of patches may differ from the position table's."""
        return self.image_size // self.patch_size != self.position_table_size > 0


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """The RoPE scaling settings, named as in transformers."""

    type: Literal["linear", "yarn", "llama3", "proportional"]
    factor: float
    partial_rotary_factor: float = 1.0  # proportional: the share of frequencies that are not 0
    original_max_position_embeddings: int | None = None  # yarn and llama3
    attention_factor: float | None = None  # yarn; None is 0.1 * ln(factor) + 1
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(StackConfig):
    """The `model.decoder.*` settings."""

    key = "model.decoder"
    pretrained: str | None = None  # for model=composed
    vocab_size: int = 320
    share_embeddings_and_output_weights: bool = False
    max_position_embeddings: int = 32768
    rotary_base: float = 10000.0
    rotary_percent: float = 1.0  # the fraction of each head, from its start, that RoPE rotates
    rope_scaling: RopeScaling | None = None
    mrope_section: tuple[int, ...] | None = None  # frequencies for time, height, width; None is 1-D
    mrope_interleaved: bool = False
    sliding_window: int | None = None  # how many tokens a token attends to, itself included
    sliding_window_layers: tuple[int, ...] = ()
    bidirectional_images: bool = False  # in sliding layers, an image's tokens all see each other
    scale_embeddings: bool = False  # by the square root of hidden_size
    final_logit_softcapping: float | None = None  # logits become cap * tanh(logits / cap)
    moe_aux_loss_coeff: float | None = None  # None is 0 with pretrained experts, else 0.01
    fp8: bool = False  # run the layers' matrix multiplications in FP8

    @property
    def rotary_size(self) -> int:
        """How many dimensions of each head RoPE rotates."""
        return int(self.head_size * self.rotary_percent)

    @property
    def extra_embedding(self) -> "ExtraEmbeddingSpec | None":
        """The spec of the second embedding that the layers take inputs from, if they have one."""
        return self.layers[0].feed_forward.extra_embedding()
