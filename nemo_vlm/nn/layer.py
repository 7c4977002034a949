"""Defines the transformer layer that every part uses."""

from collections.abc import Callable
from functools import partial
from typing import Any

# megatron-core would import these on first use: in each rank, not once before the ranks fork.
import megatron.core.transformer.moe.experts
import megatron.core.transformer.moe.moe_layer
import megatron.core.transformer.multi_token_prediction  # noqa: F401
import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.layers import SublayerSpec
from nemo_vlm.config.model import StackConfig
from nemo_vlm.nn.attention import Attention, AttentionMetadata
from nemo_vlm.nn.compiled import maybe_compile
from nemo_vlm.nn.norms import stack_norm
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.nn.weights import derived_seed, sharded_parameters

Keep = Callable[[Tensor], Tensor]  # picks some of a pack's rows


class Layer(TransformerLayer):
    """Extends megatron-core's layer, with the token mixer and feed-forward that its spec builds.

    It adds packed cross-attention, post-norm and an fp32 residual.
    """

    def __init__(
        self, stack: StackConfig, index: int, setup: ModelSetup, context_width: int | None = None
    ) -> None:
        spec, norm = stack.layers[index], partial(stack_norm, stack, setup)
        builders: dict[str, Callable[[], nn.Module]] = {
            "input_layernorm": norm,
            "self_attention": lambda: _built(spec.mixer, setup, index, "mixer"),
            "pre_mlp_layernorm": norm,
            "mlp": lambda: _built(spec.feed_forward, setup, index, "feed_forward"),
        }
        if context_width:
            builders["pre_cross_attn_layernorm"] = norm
            builders["cross_attention"] = lambda: Attention(stack, setup, context_width)
        groups = setup.groups
        super().__init__(
            setup.megatron_config(
                num_layers=stack.depth,
                hidden_size=stack.hidden_size,
                hidden_dropout=stack.hidden_dropout,
            ),
            TransformerLayerSubmodules(**{name: _spec(build) for name, build in builders.items()}),
            layer_number=index + 1,
            pg_collection=ProcessGroupCollection(tp=groups.tensor, cp=groups.context, pp=None),
        )
        self.stack, self.index, self.crosses = stack, index, bool(context_width)
        self.compiles, self.can_generate = setup.compiles, spec.mixer.can_generate
        self.adds_residual = spec.feed_forward.adds_residual

    def forward(
        self,
        hidden: Tensor,
        metadata: AttentionMetadata,
        context: tuple[AttentionMetadata, Tensor] | None = None,
        keep: Keep | None = None,
    ) -> Tensor:
        """Maps `[rows, width]` to the same. Only the rows that `keep` picks go through the MLP."""
        if metadata.cache and not self.can_generate:
            raise UserError(f"{self.stack.key}.mixer cannot generate, as it keeps no cache.")
        stream = self._branch(hidden, None, self.input_layernorm, self.self_attention, metadata)
        if self.crosses:
            assert context is not None
            norm = self.pre_cross_attn_layernorm
            stream = self._branch(*stream, norm, self.cross_attention, *context)
        hidden, update = stream
        if self.adds_residual:
            norm, fp32 = self.pre_mlp_layernorm, self.stack.fp32_residual_connection
            hidden, normed = maybe_compile(_add_and_norm, self.compiles)(hidden, update, norm, fp32)
            return self.mlp(normed, hidden, metadata, keep or (lambda rows: rows))
        if keep:
            hidden, update = keep(_added(hidden, update, self.stack.fp32_residual_connection)), None
        hidden, update = self._branch(hidden, update, self.pre_mlp_layernorm, self.mlp)
        return _added(hidden, update, self.stack.fp32_residual_connection)

    def _branch(
        self, hidden: Tensor, update: Tensor | None, norm: Any, branch: nn.Module, *arguments: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the hidden state, and an update that the next norm's pass is to add to it."""
        add_and_norm = maybe_compile(_add_and_norm, self.compiles)
        fp32 = self.stack.fp32_residual_connection
        if self.stack.transformer_block_type == "post_ln":
            update = self._dropped(branch(hidden.to(norm.weight.dtype), *arguments))
            return add_and_norm(hidden, update, norm, fp32)[1], None
        if update is None:
            normed = maybe_compile(_normed, self.compiles)(hidden, norm)
        else:
            hidden, normed = add_and_norm(hidden, update, norm, fp32)
        return hidden, self._dropped(branch(normed, *arguments))

    def _dropped(self, update: Tensor) -> Tensor:
        """Applies dropout outside the compiled regions, which would draw other masks."""
        return F.dropout(update, self.hidden_dropout, self.training)


def _added(hidden: Tensor, update: Tensor | None, fp32: bool) -> Tensor:
    return hidden if update is None else (hidden.float() if fp32 else hidden) + update


def _normed(hidden: Tensor, norm: Any) -> Tensor:
    return norm(hidden.to(norm.weight.dtype))


def _add_and_norm(
    hidden: Tensor, update: Tensor | None, norm: Any, fp32: bool
) -> tuple[Tensor, Tensor]:
    hidden = _added(hidden, update, fp32)
    return hidden, _normed(hidden, norm)


def _built(spec: SublayerSpec, setup: ModelSetup, index: int, slot: str) -> nn.Module:
    """Builds a spec's module, and refuses one whose weights are not those that it describes."""
    if slot == "mixer" and setup.groups.sequence_parallel:
        require(
            any(weight.partition_dim is not None for weight in spec.weights().values()),
            f"{type(spec).__name__} has no ColumnLinear to gather a pack's rows, so it would mix "
            "only this rank's. Set strategy.sequence_parallel=false.",
        )
    gpus = [setup.device] if setup.device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=setup.seed is not None):
        if setup.seed is not None:  # torch's own modules draw, and replicas must start alike
            torch.manual_seed(derived_seed(setup.seed, spec.stack.key, index, slot))
        module = spec.build(setup)
    if setup.groups.tensor.rank() == 0:  # a later rank may have only padding of a small weight
        blocks = [block for placed in sharded_parameters(module, "") for block in placed.blocks]
        built = {(b.name[1:], b.shape) for b in blocks if ".lora_" not in b.name}
        described = {(name, weight.shape) for name, weight in spec.weights().items()}
        require(
            built == described,
            f"{type(spec).__name__}.weights() lists {sorted(described - built)} where its module "
            f"has {sorted(built - described)}. Make the two agree.",
        )
    return module


def _spec(build: Callable[[], nn.Module]) -> type:
    """Wraps `build` as a class that ignores megatron-core's arguments, as ours use StackConfig."""
    return type("Spec", (), {"__new__": lambda _class, **_megatron_arguments: build()})
