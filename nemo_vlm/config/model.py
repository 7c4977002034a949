"""The architecture of a model: a vision encoder, a connector and a decoder."""

from dataclasses import dataclass, field, replace
from math import ceil, gcd
from typing import TYPE_CHECKING, Any, Literal, Union

from nemo_vlm.config.connectors import ConnectorConfig, ConnectorSizes, CountTokens
from nemo_vlm.config.layers import SublayerSpec
from nemo_vlm.config.parts import PARTS, DecoderConfig, Part, PartConfig, StackConfig, VisionConfig
from nemo_vlm.models.registry import CONNECTORS, FAMILY_NAMES

if TYPE_CHECKING:  # a type checker cannot follow the registry
    FamilyName = str
    AnyConnectorConfig = ConnectorConfig
else:
    FamilyName = Literal[FAMILY_NAMES]
    AnyConnectorConfig = Union[CONNECTORS]  # noqa: UP007

AttentionBackend = Literal["auto", "flash4", "flash3", "cudnn", "flash2", "sdpa"]
Backend = Literal["auto", "native", "transformers"]
Quantization = Literal["nf4", "fp4", "int8"]
FOUR_BITS = ("nf4", "fp4")
SPARED_FOUR_BITS: tuple[Part, ...] = ("vision", "connector")  # small, and sensitive to 4 bits
NF4_BLOCK = 64  # values that share a scale in four bits


def nf4_blocks(columns: int, width: int, first: int) -> int:
    """Returns the most quantization blocks that one row of a weight's shard can overlap.

    Args:
        columns: The shard's number of columns.
        width: The whole weight's number of columns.
        first: The shard's first column.
    """
    return ceil((columns + NF4_BLOCK - gcd(NF4_BLOCK, width, first)) / NF4_BLOCK)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The `model.*` settings."""

    # The family decides how media are resized and placed in the text, and the export format.
    family: FamilyName
    vision: VisionConfig
    connector: AnyConnectorConfig
    decoder: DecoderConfig
    pretrained: str | None = None
    tokenizer: str = "bytes"  # anything that `pretrained` may be, or the built-in byte-level one
    add_tokens: tuple[str, ...] = ()  # new tokens, whose rows train even if the decoder is frozen
    add_token_ids: tuple[int, ...] = ()  # those rows, in order; filled in from the tokenizer
    freeze: tuple[Part, ...] = ()
    tokens_per_second: float | None = None  # Qwen2.5-VL: time positions in one second of video
    tiled_image_size: int | None = None  # SmolVLM: an image's longest side before it is tiled
    do_image_splitting: bool = True  # SmolVLM: False resizes an image to a single tile
    compile: bool | Literal["auto"] = "auto"  # auto is on with a GPU
    attention_backend: AttentionBackend = "auto"
    quantize: Quantization | None = None  # of the frozen linear weights
    quantize_parts: tuple[Part, ...] | None = None  # None is all that are not trained in full
    int8_parts: tuple[Part, ...] | None = None  # quantized parts that use int8, not four bits
    merge_adapters: bool = False  # merge `pretrained`'s adapters, even if that rounds them
    backend: Backend = "auto"  # as the user asked. `family` says which was chosen.
    trust_remote_code: bool = False  # lets the transformers backend run a checkpoint's own code
    # For the transformers backend: changes to the settings of the checkpoint's processors.
    image_processor: dict[str, Any] = field(default_factory=dict, hash=False)
    video_processor: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def uses_transformers(self) -> bool:
        """Whether transformers' own model runs. The parts' sizes then only estimate its costs."""
        return self.family == "transformers"

    @property
    def recompute_modes(self) -> tuple[Any, ...]:
        """The values that `recompute_granularity` may have, with the least memory last."""
        return (None, "full") if self.uses_transformers else (None, "selective", "full")

    def part(self, name: Part) -> PartConfig:
        return getattr(self, name)

    def with_vocab_size(self, size: int) -> "ModelConfig":
        """Returns a copy whose embedding and output layer have `size` rows."""
        return replace(self, decoder=replace(self.decoder, vocab_size=size))

    @property
    def stacks(self) -> dict[Part, StackConfig]:
        """The parts that are made of transformer layers."""
        return {name: part for name in PARTS if isinstance(part := self.part(name), StackConfig)}

    @property
    def sublayers(self) -> list[SublayerSpec]:
        """The distinct mixer and feed-forward specs of all stacks."""
        return [spec for stack in self.stacks.values() for spec in stack.sublayers]

    @property
    def fp8_stacks(self) -> list[StackConfig]:
        return [stack for stack in (self.vision, self.decoder) if stack.fp8]

    @property
    def aux_loss_coeff(self) -> float:
        """The weight of the MoE load-balancing loss. It defaults to 0 for pretrained experts."""
        if self.decoder.moe_aux_loss_coeff is not None:
            return self.decoder.moe_aux_loss_coeff
        return 0.0 if self.pretrained or self.decoder.pretrained else 0.01

    @property
    def taps(self) -> tuple[int, ...]:
        """The vision layers whose outputs reach the decoder, if the connector has DeepStack."""
        return self.vision.deepstack_layers if self.connector.carries_taps else ()

    @property
    def merge_size(self) -> int:
        """The side of the square of patches that the connector makes one token of."""
        return self.connector.merge_side

    @property
    def connector_sizes(self) -> ConnectorSizes:
        """The sizes that the connector takes from the other two parts."""
        return ConnectorSizes(self.vision.hidden_size, self.decoder.hidden_size, len(self.taps))

    def token_counter(self) -> CountTokens:
        """Returns a function that counts the connector's tokens for a grid of patches."""
        return self.connector.token_counter(self.connector_sizes)
