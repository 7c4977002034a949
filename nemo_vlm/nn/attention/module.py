"""Defines the attention layer: self-attention, or cross-attention to inputs of another width."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_vlm.config.parts import StackConfig
from nemo_vlm.data.batching.pack import Boundaries, Ints
from nemo_vlm.nn.attention.packed import attend, choose_kernel, flash_with_backward
from nemo_vlm.nn.decode_step import DecodeStep
from nemo_vlm.nn.dropout import tensor_parallel_rng
from nemo_vlm.nn.kv_cache import Prefill
from nemo_vlm.nn.linear_spec import linear_spec
from nemo_vlm.nn.norms import layer_scale, stack_norm, unweighted_norm
from nemo_vlm.nn.opaque import Recorded, make_handle, opaque
from nemo_vlm.nn.recompute import selectively_recomputed
from nemo_vlm.nn.rotary import Rotation
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel import ulysses
from nemo_vlm.parallel.sharding import ShardedParameter

Heads = tuple[Tensor, Tensor, Tensor, Tensor | None]  # q, k, v and the output's gate
CacheAccess = Prefill | DecodeStep


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Describes a pack to a token mixer: which rows attend to which, and their positions."""

    boundaries: Boundaries
    rotation: Rotation | None = None  # the rotary embedding's tables
    causal: bool = False
    window: int | None = None  # the sliding window, in keys
    cache: CacheAccess | None = None  # while the model generates
    ahead: Ints | None = None  # [rows]: how many later rows each one sees despite `causal`
    # Tensors that pass between layers, as declared by a spec's `cross_layer_inputs`. The layer that
    # produces one stores it here.
    cross_layer: dict[str, Tensor] = field(default_factory=dict)
    layer_input: Tensor | None = None  # [rows, width]: from an `ExtraEmbeddingSpec`'s module
    # Takes a router's `[rows, experts]` logits and its top k, and returns the logits to route by.
    observe_router: Callable[[Tensor, int], Tensor] | None = None
    handle: Tensor | None = None  # passes this object to `@opaque` calls in a compiled layer

    def for_graph(self, prepare: Callable[[Tensor], Tensor]) -> Self:
        """Returns a copy for a compiled layer, with `prepare` applied to each input activation."""
        inputs = {
            "cross_layer": {name: prepare(tensor) for name, tensor in self.cross_layer.items()},
            "layer_input": None if self.layer_input is None else prepare(self.layer_input),
            "handle": make_handle(self),
        }
        copy = object.__new__(type(self))  # several times as fast as dataclasses.replace
        vars(copy).update(vars(self), **inputs)
        return copy

    def row_tensors(self) -> list[Tensor]:
        """Returns the tensors whose first dimension follows the pack's length."""
        tables = (self.rotation.cos, self.rotation.sin) if self.rotation else ()
        layer_inputs = () if self.layer_input is None else (self.layer_input,)
        return [*tables, *layer_inputs, *self.cross_layer.values()]


class Attention(nn.Module):
    """Multi-head or grouped-query attention, built on megatron-core's linear layers.

    megatron-core's attention is not used. It interleaves q, k and v by query group, which leaves no
    contiguous block for a LoRA adapter, and it cannot cross-attend to inputs of another width.

    Args:
        stack: The config of the layer stack.
        setup: The run's process groups, dtype and options.
        context_width: For cross-attention, the width of the inputs to the k and v projections.
        kv_projections: Which of the projections `k` and `v` the layer has.
    """

    def __init__(
        self,
        stack: StackConfig,
        setup: ModelSetup,
        context_width: int | None = None,
        kv_projections: str = "kv",
    ) -> None:
        super().__init__()
        self.stack, self.groups, self.setup = stack, setup.groups, setup
        self.handle = make_handle(weakref.ref(self))
        self.scale = None if stack.normalize_attention_scores else 1.0
        self.splits_rows = self.groups.context.size() > 1
        self.gathers_kv = self.groups.tensor.size() > stack.kv_heads
        width, queries = stack.hidden_size, stack.num_attention_heads * stack.head_size
        keys = dict.fromkeys(kv_projections, stack.kv_heads * stack.head_size)
        row_outputs = {"q": queries * (1 + stack.attention_output_gate)} | (
            {} if context_width else keys
        )
        linears = linear_spec(stack)
        column = partial(linears.build_column, stack, bias=stack.has_qkv_bias, setup=setup)
        self.from_rows = column(width, row_outputs)
        self.from_context = column(context_width, keys) if context_width else None
        self.o = linears.build_row(stack, "o", queries, width, setup)

        def norm(width: int, present: bool) -> nn.Module | None:
            """Builds a norm of this width, or returns None if the layer has none."""
            return stack_norm(stack, setup, width) if present else None

        # megatron-core finds these norms by name, to all-reduce their gradients across
        # tensor-parallel ranks.
        self.q_layernorm = norm(stack.head_size, stack.qk_layernorm)
        self.k_layernorm = norm(stack.head_size, stack.qk_layernorm and bool(keys))
        self.output_norm = norm(width, stack.transformer_block_type in ("normformer", "sandwich"))
        self.output_scale = layer_scale(stack, setup)
        heads = stack.num_attention_heads // self.groups.tensor.size()
        self.head_scale = (
            nn.Parameter(torch.ones(heads, **setup.factory)) if stack.headscale else None
        )

    def forward(
        self, rows: Tensor, metadata: AttentionMetadata, context: Tensor | None = None
    ) -> Tensor:
        """Maps `[rows, width]` to the same shape.

        Args:
            rows: The normalized hidden states.
            metadata: The pack's boundaries, positions and cache.
            context: For cross-attention, the `[keys, context_width]` inputs to attend to.
        """
        projected = [self.from_rows(rows)]
        if self.from_context is not None:
            projected += self.from_context.split(self.from_context(context))
        elif self.gathers_kv:
            projected = list(self.from_rows.split(*projected))
        core = partial(self._core, metadata)
        return self._output(selectively_recomputed(self.stack, core, *projected))

    def _output(self, attended: Tensor) -> Tensor:
        """Applies the head scales, the output projection, and the output's norm and scale."""
        if self.head_scale is not None:
            attended = attended * self.head_scale[:, None]
        output = self.o(attended.flatten(1))
        output = self.output_norm(output) if self.output_norm else output
        return output if self.output_scale is None else output * self.output_scale

    def _core(
        self, metadata: AttentionMetadata, columns: Tensor, *keys_and_values: Tensor
    ) -> Tensor:
        """Computes everything between the projections, which selective recompute runs twice.

        `columns` holds q, and also k and v unless those are passed separately. The result is
        `[rows, heads, head_size]`.
        """
        *heads, gate = self._heads(metadata, columns, *map(self._local_kv_heads, keys_and_values))
        attended = self._mix(metadata, *heads)  # type: ignore[arg-type]
        return attended if gate is None else attended * gate

    def _heads(self, metadata: AttentionMetadata, *columns: Tensor) -> Heads:
        """Splits the projections into `[rows, heads, head_size]`, and applies norms and RoPE."""
        stack, gate = self.stack, None
        query, key, value = (
            tensor.unflatten(1, (-1, stack.head_size))
            for tensor in (self.from_rows.split(*columns) if len(columns) == 1 else columns)
        )
        if stack.attention_output_gate:
            query, gate = query.unflatten(1, (-1, 2)).unbind(2)
            gate = gate.sigmoid()
        query = norm_and_rotate(query, self.q_layernorm, metadata.rotation)
        key = norm_and_rotate(key, self.k_layernorm, metadata.rotation)
        if stack.v_layernorm:
            value = unweighted_norm(value, stack.layernorm_epsilon)
        return query, key, value, gate

    def _mix_with_flash(
        self, metadata: AttentionMetadata, query: Tensor, key: Tensor, value: Tensor
    ) -> Recorded | None:
        """Returns `_mix`'s result and backward function, if it is a single FlashAttention call."""
        boundaries, window = metadata.boundaries, metadata.window
        backend, stack = self.setup.attention_backend, self.stack
        kernel = choose_kernel(backend, query, boundaries, window, metadata.ahead, self._dropout)
        is_whole = not self.splits_rows and query.shape[0] == boundaries.cu_seqlens_q[-1]
        # The kernel would leave the gradients of padding keys uninitialized.
        is_whole &= boundaries.key_rows is not None or key.shape[0] == boundaries.cu_seqlens_k[-1]
        if kernel != "flash" or not is_whole or stack.cpu_offloading:
            return None
        causal, scale = metadata.causal, self.scale
        return flash_with_backward(query, key, value, boundaries, causal, window, scale)

    @opaque(lambda self, metadata, query, key, value: query.shape, _mix_with_flash)
    def _mix(
        self, metadata: AttentionMetadata, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Attends, with the Ulysses all-to-all before and after under context parallelism."""
        heads, context = query.shape[1], self.groups.context
        if context.size() > 1:
            query, key, value = ulysses.scatter_heads(query, key, value, context)
        attended = self._attend(metadata, query, key, value)
        return ulysses.gather_heads(attended, heads, context) if context.size() > 1 else attended

    def _local_kv_heads(self, columns: Tensor) -> Tensor:
        """Returns this rank's KV heads, all-gathering them if ranks outnumber KV heads."""
        return self._gathered_kv_head(columns) if self.gathers_kv else columns

    @opaque(lambda self, columns: (len(columns), self.stack.head_size))
    def _gathered_kv_head(self, columns: Tensor) -> Tensor:
        group, kv_heads = self.groups.tensor, self.stack.kv_heads
        gathered = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(columns, group)
        head = group.rank() * kv_heads // group.size()
        return gathered.chunk(kv_heads, dim=1)[head]

    def _attend(
        self, metadata: AttentionMetadata, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Attends over the real rows. Rows that only pad the pack for sharding get zeros."""
        boundaries, cache, dropout = metadata.boundaries, metadata.cache, self._dropout
        queries = int(boundaries.cu_seqlens_q[-1])
        keys = int(boundaries.cu_seqlens_k[-1]) if boundaries.key_rows is None else queries
        real = _first_rows(query, queries), _first_rows(key, keys), _first_rows(value, keys)
        if isinstance(cache, DecodeStep):
            attended = cache.attend(self._cache_name, *real, metadata.window, self.scale)
        else:
            if cache:
                cache.save_keys(self._cache_name, *real[1:])
                if cache.past is not None:
                    key, value, boundaries = cache.keys_with_past(self._cache_name)
                    real = real[0], key, value
            with tensor_parallel_rng(self.groups) if dropout else nullcontext():
                attended = attend(
                    *real,
                    boundaries,
                    causal=metadata.causal,
                    window=metadata.window,
                    ahead=metadata.ahead,
                    scale=self.scale,
                    dropout=dropout,
                    backend=self.setup.attention_backend,
                )
        padding = len(query) - queries
        return F.pad(attended, (0, 0, 0, 0, 0, padding)) if padding else attended

    @property
    def _cache_name(self) -> Hashable:
        """The key under which this layer's keys and values are stored in the KV cache."""
        return self

    @property
    def _dropout(self) -> float:
        """The attention dropout probability, which is 0 in evaluation mode."""
        return self.stack.attention_dropout if self.training else 0.0

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        if self.head_scale is not None:
            lengths = {f"{path}.head_scale": self.stack.num_attention_heads}
            yield ShardedParameter.split(self.head_scale, lengths, 0, self.groups.tensor)


def norm_and_rotate(heads: Tensor, norm: nn.Module | None, rotation: Rotation | None) -> Tensor:
    """Applies the QK norm and then RoPE, if any, to `[rows, heads, head_size]`."""
    heads = norm(heads) if norm else heads
    return rotation(heads) if rotation else heads


def _first_rows(tensor: Tensor, rows: int) -> Tensor:
    return tensor[:rows] if rows < len(tensor) else tensor  # slicing costs a copy in backward
