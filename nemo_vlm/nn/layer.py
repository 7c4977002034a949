"""Defines the transformer layer that the vision encoder, Perceiver and decoder all use."""

import weakref
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.layers import SublayerSpec
from nemo_vlm.config.parts import StackConfig
from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.nn.attention.module import Attention, AttentionMetadata
from nemo_vlm.nn.compiled import compiled, mark_rows_dynamic
from nemo_vlm.nn.dropout import residual_dropout
from nemo_vlm.nn.linear import Linear
from nemo_vlm.nn.norms import stack_norm
from nemo_vlm.nn.opaque import make_handle, opaque
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.nn.weights import derived_seed, is_buffer, sharded_parameters
from nemo_vlm.parallel.groups import ProcessGroups
from nemo_vlm.parallel.mappings import padded_length, take_rows

Context = tuple[AttentionMetadata, Tensor]  # cross-attention's metadata and inputs


class RowSelector:
    """Selects the rows `index` of a pack from a tensor that is sharded by rows."""

    def __init__(self, index: Ints, groups: ProcessGroups) -> None:
        self.index, self.groups = index, groups
        # The handle's length tells a compiled graph how many rows this rank gets.
        rows = padded_length(len(index), groups) // groups.rows.size()
        self.handle = make_handle(weakref.ref(self), size=rows)

    def __call__(self, rows: Tensor) -> Tensor:
        return self._take(rows)

    @opaque(lambda self, rows: (len(self.handle), rows.shape[1]))
    def _take(self, rows: Tensor) -> Tensor:
        """Returns the selected rows, which may come from other ranks."""
        return take_rows(rows, self.index, self.groups)


class Layer(nn.Module):
    """A token mixer, optional cross-attention and a feed-forward, each with a norm and a residual.

    With `setup.compiles` the whole layer is one graph, which all layers of the same type share.

    Args:
        stack: The config of the layer stack.
        index: The layer's index in the whole stack, across pipeline stages.
        setup: The run's process groups, dtype and options.
        context_width: The width of the inputs to cross-attend to. None means no cross-attention.
    """

    # megatron-core 0.21's schedules ask each decoder layer whether Transformer Engine captures it.
    config = SimpleNamespace(cuda_graph_impl="none")

    def __init__(
        self, stack: StackConfig, index: int, setup: ModelSetup, context_width: int | None = None
    ) -> None:
        super().__init__()
        spec = stack.layers[index]
        self.input_layernorm = stack_norm(stack, setup)
        self.self_attention = _build_sublayer(spec.mixer, setup, index, "mixer")
        if context_width:
            self.pre_cross_attn_layernorm = stack_norm(stack, setup)
            self.cross_attention = Attention(stack, setup, context_width)
        self.pre_mlp_layernorm = stack_norm(stack, setup)
        self.mlp = _build_sublayer(spec.feed_forward, setup, index, "feed_forward")
        self.stack, self.index, self.crosses = stack, index, bool(context_width)
        self.setup, self.can_generate = setup, spec.mixer.can_generate
        self.adds_residual = spec.feed_forward.adds_residual
        self.use_compile = setup.use_compile and spec.can_compile

    def forward(
        self,
        hidden: Tensor,
        metadata: AttentionMetadata,
        context: Context | None = None,
        keep: RowSelector | None = None,
    ) -> Tensor:
        """Maps `[rows, width]` to the same shape, or to the rows that `keep` selects.

        Args:
            hidden: This rank's rows of the residual stream.
            metadata: The pack's boundaries, positions and cache.
            context: The inputs of cross-attention. A layer without cross-attention ignores them.
            keep: Selects the rows whose output is needed. The others skip the feed-forward.
        """
        if metadata.cache and not self.can_generate:
            raise UserError(f"{self.stack.key}.mixer cannot generate, as it keeps no cache.")
        if self.setup.fp8 and self.training:
            for module in self._submodules:
                if isinstance(module, Linear):
                    module.round_weight_to_fp8()
        context = context if self.crosses else None
        sized = hidden, *(context[1:] if context else ()), *([keep.handle] if keep else ())
        # A single row runs uncompiled, as torch would compile a separate graph for it.
        if (
            self.use_compile
            and all(tensor.shape[0] > 1 for tensor in sized)
            and not self._has_hooks()
        ):
            return self._run_compiled(hidden, metadata, context, keep)
        return self._compute(hidden, metadata, context, keep)

    def _compute(
        self,
        hidden: Tensor,
        metadata: AttentionMetadata,
        context: Context | None,
        keep: RowSelector | None,
    ) -> Tensor:
        """Runs self-attention, any cross-attention, and the feed-forward block."""
        hidden = self._residual_block(hidden, self.input_layernorm, self.self_attention, metadata)
        if context:
            norm = self.pre_cross_attn_layernorm
            hidden = self._residual_block(hidden, norm, self.cross_attention, *context)
        if self.adds_residual:
            normed = _apply_norm(hidden, self.pre_mlp_layernorm)
            return self.mlp(normed, hidden, metadata, keep or (lambda rows: rows))
        hidden = keep(hidden) if keep else hidden
        return self._residual_block(hidden, self.pre_mlp_layernorm, self.mlp)

    def _residual_block(self, hidden: Tensor, norm: Any, block: nn.Module, *others: Any) -> Tensor:
        """Runs `block` with its pre- or post-norm, dropout and residual connection."""
        stack = self.stack
        is_post_norm = stack.transformer_block_type == "post_ln"
        inputs = hidden.to(norm.weight.dtype) if is_post_norm else _apply_norm(hidden, norm)
        update = residual_dropout(block(inputs, *others), self)
        hidden = (hidden.float() if stack.fp32_residual_connection else hidden) + update
        return _apply_norm(hidden, norm) if is_post_norm else hidden

    def _run_compiled(
        self,
        hidden: Tensor,
        metadata: AttentionMetadata,
        context: Context | None,
        keep: RowSelector | None,
    ) -> Tensor:
        """Runs `_compute` as a compiled graph.

        A layer that training backpropagates through uses its training graph even when no gradient
        is needed. A second graph would round differently, and a reference model's log-probabilities
        or a recomputed forward pass must match bit for bit.
        """
        differentiates = self.setup.has_gradient and not metadata.cache
        needs_gradient = torch.is_grad_enabled()

        def prepared(tensor: Tensor) -> Tensor:
            """Returns the tensor, or a detached one that requires a gradient where needed."""
            # Weight gradients are accumulated as a side effect of computing input gradients, so the
            # inputs must require one.
            if differentiates and not (tensor.requires_grad and needs_gradient):
                return tensor.detach().requires_grad_()
            return tensor

        hidden, in_graph = prepared(hidden), metadata.for_graph(prepared)
        mark_rows_dynamic(hidden, *in_graph.row_tensors())
        if context:
            context = context[0].for_graph(prepared), prepared(context[1])
            mark_rows_dynamic(context[1])
        if keep:
            mark_rows_dynamic(keep.handle)
        with torch.set_grad_enabled(differentiates):
            output = compiled(Layer._compute)(self, hidden, in_graph, context, keep)
        for name in in_graph.cross_layer.keys() - metadata.cross_layer.keys():
            produced = in_graph.cross_layer[name]
            metadata.cross_layer[name] = produced if needs_gradient else produced.detach()
        return output if needs_gradient else output.detach()

    def _has_hooks(self) -> bool:
        """Returns whether a submodule or weight has a hook, which a shared graph would skip."""
        return any(self._module_hooks) or any(w._backward_hooks for w in self._weights)

    @cached_property
    def _submodules(self) -> list[nn.Module]:
        return list(self.modules())[1:]

    @cached_property
    def _module_hooks(self) -> list[dict[int, Any]]:
        return [
            hooks
            for m in self._submodules
            for hooks in (m._forward_pre_hooks, m._forward_hooks, m._backward_hooks)
        ]

    @cached_property
    def _weights(self) -> list[nn.Parameter]:
        """The layer's trainable parameters."""
        return [weight for weight in self.parameters() if weight.requires_grad]


def _apply_norm(hidden: Tensor, norm: Any) -> Tensor:
    return norm(hidden.to(norm.weight.dtype))


def _build_sublayer(spec: SublayerSpec, setup: ModelSetup, index: int, slot: str) -> nn.Module:
    """Builds a spec's module, and checks that its weights match `spec.weights()`."""
    if slot == "mixer" and setup.groups.sequence_parallel:
        require(
            any(weight.partition_dim is not None for weight in spec.weights().values()),
            f"{type(spec).__name__} has no ColumnLinear to gather a pack's rows, so it would mix "
            "only this rank's. Set strategy.sequence_parallel=false.",
        )
    gpus = [setup.device] if setup.device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=setup.seed is not None):
        # torch's modules draw random weights, and replicas must start equal.
        if setup.seed is not None:
            torch.manual_seed(derived_seed(setup.seed, spec.stack.key, index, slot))
        module = spec.build(setup)
    # Only rank 0 checks, because a later rank may hold only the padding of a small weight.
    if setup.groups.tensor.rank() == 0:
        weights = (tensor for tensor in sharded_parameters(module, "") if not is_buffer(tensor))
        blocks = [block for sharded in weights for block in sharded.blocks]
        built = {(b.name[1:], b.shape) for b in blocks if ".lora_" not in b.name}
        described = {(name, weight.shape) for name, weight in spec.weights().items()}
        require(
            built == described,
            f"{type(spec).__name__}.weights() lists {sorted(described - built)}, but its module "
            f"has {sorted(built - described)}. Make the two agree.",
        )
    return module
