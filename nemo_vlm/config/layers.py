"""Defines the base specs, which describe a layer's weights, FLOPs and memory without torch.

A layer is a token mixer and a feed-forward, each behind a norm and added to the residual stream.
Planning, config checks and load balancing read the specs. `examples/short_conv.py` adds a mixer.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil, prod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from nemo_vlm.config.parts import Normalization, StackConfig

if TYPE_CHECKING:
    from torch import nn

    from nemo_vlm.nn.setup import ModelSetup
    from nemo_vlm.planning.layers import ActivationSizer


class Weight(NamedTuple):
    """Describes a weight's shape and how it is sharded."""

    shape: tuple[int, ...]  # of the whole weight, without fusing or padding
    partition_dim: int | None = None  # the axis that tensor parallelism splits; None is replicated
    is_linear: bool = False  # the matrix of a `ColumnLinear` or `RowLinear`, which LoRA can adapt
    expert_parallel: bool = False  # its first axis counts experts, which expert parallelism splits
    is_constant: bool = False  # it is loaded and exported, but never trained
    is_transposed: bool = False  # it stacks experts as `[experts, inputs, outputs]`


Weights = dict[str, Weight]


def linear(name: str, inputs: int, outputs: int, bias: bool, partition_dim: int | None) -> Weights:
    """Returns a linear layer's weights.

    Args:
        name: The layer's name within its module.
        inputs: The number of input features.
        outputs: The number of output features.
        bias: Whether the layer has a bias.
        partition_dim: 0 for column-parallel, 1 for row-parallel, or None for replicated.
    """
    biases = {f"{name}.bias": Weight((outputs,), 0 if partition_dim == 0 else None)} if bias else {}
    return {f"{name}.weight": Weight((outputs, inputs), partition_dim, is_linear=True)} | biases


def norm(name: str, width: int, kind: Normalization, partition_dim: int | None = None) -> Weights:
    """Returns a normalization layer's weights."""
    names = ("weight", "bias") if kind == "LayerNorm" else ("weight",)
    return {f"{name}.{suffix}": Weight((width,), partition_dim) for suffix in names}


def prefixed(prefix: str, weights: Weights) -> Weights:
    """Returns the weights with a parent module's name in front of each name."""
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}


def linear_flops(weights: Iterable[Weight]) -> int:
    """Returns the forward FLOPs per token of the linear layers among these weights."""
    return 2 * sum(prod(weight.shape) for weight in weights if weight.is_linear)


@dataclass(frozen=True)
class MemoryUsage:
    """The bytes of activations that one module, or several in a row, take on one rank."""

    kept: float = 0  # saved from the forward pass for the backward pass
    peak: float = 0  # the most at once in either pass, `kept` included


def sequential_usage(usages: Iterable[MemoryUsage]) -> MemoryUsage:
    """Combines modules that run in order. Each one's peak includes what earlier ones saved."""
    kept = peak = 0.0
    for usage in usages:
        peak = max(peak, kept + usage.peak, kept + usage.kept)
        kept += usage.kept
    return MemoryUsage(kept, peak)


class LayerInput(NamedTuple):
    """The size of a packed micro-batch, before any ranks split it."""

    rows: float  # its tokens, or in the vision encoder its patches
    keys: float = 0  # keys in all; exceeds `rows` with shared prefixes and in cross-attention
    keys_per_query: float = 0  # the most that any query sees
    rotary: bool = False


class CrossLayerTensor(NamedTuple):
    """Describes a `[rows, columns]` tensor that a layer reads beside the hidden state."""

    columns: int  # on one rank
    producer_layer: int  # the layer that makes it, or -1 for the embedding
    tensor_parallel: bool = False  # tensor-parallel ranks split its columns, and never its rows


@dataclass(frozen=True, eq=False, kw_only=True)
class SublayerSpec(ABC):
    """Describes a token mixer or a feed-forward. The fields a subclass adds are its config keys."""

    stack: StackConfig
    layers: tuple[int, ...] | None = None  # the layers that are of this kind; None is all
    index: int = 0  # of its layer, for a kind that sets it in `for_layer`

    supports_context_parallel: ClassVar[bool] = True
    # Whether torch.compile can trace the module. A subclass does not inherit this.
    can_compile: ClassVar[bool] = False
    # The names of its linear layers that `peft.modules` accepts. Only built-in kinds add names.
    lora_modules: ClassVar[tuple[str, ...]] = ()
    # For each key whose None means "derive it", the property that has the value in effect.
    effective_keys: ClassVar[dict[str, str]] = {}
    serves_in_float32: ClassVar[bool] = True  # whether vLLM and SGLang have fp32 kernels for it

    @abstractmethod
    def build(self, setup: "ModelSetup") -> "nn.Module":
        """Returns this rank's module, which maps `[rows, hidden_size]` to the same shape."""

    @abstractmethod
    def weights(self) -> Weights:
        """Returns the module's weights, under the names that checkpoints store."""

    @abstractmethod
    def activations(self, sizes: "ActivationSizer", pack: LayerInput) -> MemoryUsage:
        """Returns the bytes that the module saves for its backward pass, and its peak.

        `sizes` gives the bytes that a tensor of a given shape takes on one rank.
        """

    def inference_bytes(self, sizes: "ActivationSizer", pack: LayerInput) -> float:
        """Returns the peak bytes with no backward pass. Planning adds four hidden states."""
        return self.activations(sizes, pack).peak

    def flops_per_token(self) -> int:
        """Returns the forward FLOPs per token, counting a multiply-add as two."""
        return linear_flops(self.weights().values())

    def for_layer(self, index: int) -> Self:
        """Returns the spec for layer `index`. Override it if the settings vary by layer."""
        return self

    def cross_layer_inputs(self, tp_size: int) -> dict[str, CrossLayerTensor]:
        """Describes what the module takes from `metadata.cross_layer`, by name."""
        return {}

    def check(self) -> None:  # noqa: B027
        """Raises a `UserError` for settings that cannot be built."""

    def tp_size_error(self, tp_size: int) -> str | None:
        """Returns what `tp_size` ranks cannot split evenly, such as "6 heads", or None."""
        return None

    def fp8_widths(self, tp_size: int) -> dict[str, float]:
        """Returns a rank's size of each matmul dimension that tensor parallelism splits."""
        return {
            name: ceil(weight.shape[weight.partition_dim] / tp_size)
            for name, weight in self.weights().items()
            if weight.is_linear and weight.partition_dim is not None
        }

    def scaled_down(self) -> dict[str, Any]:
        """Returns smaller values for this spec's widths, for `nemo-vlm-verify` on a large model."""
        return {}


class FeedForwardSpec(SublayerSpec):
    """Describes a module that works on each token alone, and is called as `module(rows)`."""

    # If true, it is called as `module(rows, residual, metadata, keep)`, and returns the layer's
    # output for the rows that `keep` picks. A router needs that, as it must see every row.
    adds_residual: ClassVar[bool] = False

    def extra_embedding(self) -> "ExtraEmbeddingSpec | None":
        """Returns the spec of a second embedding that it takes an input from, if any."""
        return None

    def expert_count(self) -> int:
        """Returns the number of routed experts, or 0 for a dense layer."""
        return 0

    def ep_elements_per_token(self) -> int:
        """Counts the elements of each token that expert-parallel ranks exchange."""
        return 0


class MixerSpec(SublayerSpec):
    """Describes a module that mixes tokens, called as `module(rows, metadata)`."""

    # A subclass sets each of these to True if its module does what the comment says.
    supports_context_parallel: ClassVar[bool] = False  # exchanges tokens among CP ranks
    can_share_prefix: ClassVar[bool] = False  # follows `metadata.boundaries.key_rows`
    can_generate: ClassVar[bool] = False  # keeps what later tokens need in `metadata.cache`

    def flops_per_pair(self) -> int:
        """Counts the forward FLOPs of one query-key pair. Linear-time mixers have none."""
        return 0

    def cp_elements_per_token(self, tp_size: int, cp_size: int) -> int:
        """Counts the elements that a context-parallel rank exchanges for each of its tokens."""
        return 0


class ExtraEmbeddingSpec(ABC):
    """Describes a second embedding, which gives each decoder layer an input of its own.

    Its module is called as `module(hidden, tokens, is_pad)`, where `hidden` is the first layer's
    `[rows, hidden_size]` input and `is_pad` marks the rows with token id 0, visual tokens included.
    It returns a `[rows, width]` tensor for each layer, under the key `layer_input_name(index)`. The
    layer lists that key in `cross_layer_inputs`, and finds the tensor in `metadata.layer_input`.
    """

    name: ClassVar[str]  # its weights are stored under `decoder.<name>.`

    @abstractmethod
    def build(self, setup: "ModelSetup") -> "nn.Module":
        """Returns this rank's module."""

    @abstractmethod
    def weights(self) -> Weights:
        """Returns the module's weights, under the names that checkpoints store."""


class LayerSpec(NamedTuple):
    """Describes one layer of a stack. Layers of the same kinds are equal."""

    mixer: MixerSpec
    feed_forward: FeedForwardSpec

    @property
    def can_compile(self) -> bool:
        """Whether torch.compile can be applied to the layer."""
        stack = self.mixer.stack
        # A graph that recomputes attention or the activation would draw their dropout masks anew.
        has_dropout = stack.attention_dropout or stack.ffn_dropout
        if has_dropout and stack.recompute_granularity == "selective":
            return False
        return all(vars(type(spec)).get("can_compile") for spec in self)

    def weights(self, cross_attention: Weights | None = None) -> Weights:
        """Returns the layer's weights, with those of its `cross_attention` if it has any."""
        stack, branches = self.mixer.stack, {"attention": self.mixer.weights()}
        if cross_attention:
            branches["cross_attention"] = cross_attention
        weights: Weights = {}
        for name, branch_weights in (branches | {"mlp": self.feed_forward.weights()}).items():
            weights |= norm(f"{name}_norm", stack.hidden_size, stack.normalization)
            weights |= prefixed(name, branch_weights)
        return weights

    def flops_per_token(self) -> int:
        return self.mixer.flops_per_token() + self.feed_forward.flops_per_token()


def layer_input_name(index: int) -> str:
    """Returns the name of the input that layer `index` takes from an extra embedding."""
    return f"input {index}"


def cross_layer_tensors(stack: StackConfig, done: int, tp_size: int) -> dict[str, CrossLayerTensor]:
    """Returns the tensors that exist after the first `done` layers and that later layers read."""
    specs = [spec for layer in stack.layers[done:] for spec in (layer.mixer, layer.feed_forward)]
    wanted = [pair for spec in specs for pair in spec.cross_layer_inputs(tp_size).items()]
    return {name: tensor for name, tensor in wanted if tensor.producer_layer < done}
