"""Defines the attention layer: self-attention, or cross-attention to inputs of another width."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_vlm.config.model import StackConfig
from nemo_vlm.data.pack import Boundaries, Ints
from nemo_vlm.nn.clipped import column_linear, row_linear
from nemo_vlm.nn.compiled import maybe_compile
from nemo_vlm.nn.dropout import own_randomness
from nemo_vlm.nn.kv_cache import KVCache, Newest
from nemo_vlm.nn.norms import stack_norm, unweighted_norm
from nemo_vlm.nn.packed_attention import attend, attend_newest
from nemo_vlm.nn.rotary import Rotation, rotate
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel import ulysses
from nemo_vlm.parallel.sharding import ShardedParameter

Heads = tuple[Tensor, Tensor, Tensor, Tensor | None]  # q, k, v and the output's gate


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Tells a token mixer which rows of a pack each row sees, and where they are."""

    boundaries: Boundaries
    rotation: Rotation | None = None
    causal: bool = False
    window: int | None = None
    cache: KVCache | None = None
    newest: Newest | None = None  # in a captured decoding step, in place of the boundaries
    ahead: Ints | None = None  # [rows]: how many later rows each one sees, though it is causal
    # What a spec's `reads` describes. A layer that makes such a tensor puts it here.
    cross_layer: dict[str, Tensor] = field(default_factory=dict)
    # Takes a router's `[rows, experts]` logits and its top k, and returns the logits to route by.
    observe_router: Callable[[Tensor, int], Tensor] | None = None


class Attention(nn.Module):
    """Computes attention with megatron-core's linear layers.

    That library's own attention interleaves q, k and v by group, which leaves no block for an
    adapter, and cannot cross-attend to another width.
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
        width, queries = stack.hidden_size, stack.num_attention_heads * stack.head_size
        keys = dict.fromkeys(kv_projections, stack.kv_heads * stack.head_size)
        own = {"q": queries * (1 + stack.attention_output_gate)} | ({} if context_width else keys)
        column = partial(column_linear, stack, bias=stack.has_qkv_bias, setup=setup)
        self.from_rows = column(width, own)
        self.from_context = column(context_width, keys) if context_width else None
        self.o = row_linear(stack, "o", queries, width, setup)

        def norm(width: int, present: bool) -> nn.Module | None:
            return stack_norm(stack, setup, width) if present else None

        # By these two names megatron-core knows to sum their gradients over tensor-parallel ranks.
        self.q_layernorm = norm(stack.head_size, stack.qk_layernorm)
        self.k_layernorm = norm(stack.head_size, stack.qk_layernorm and bool(keys))
        self.output_norm = norm(width, stack.transformer_block_type in ("normformer", "sandwich"))
        heads = stack.num_attention_heads // self.groups.tensor.size()
        self.head_scale = (
            nn.Parameter(torch.ones(heads, **setup.factory)) if stack.headscale else None
        )

    def forward(
        self, rows: Tensor, metadata: AttentionMetadata, context: Tensor | None = None
    ) -> Tensor:
        """Maps `[rows, width]` to the same shape."""
        projected = [self.from_rows(rows)]
        if self.from_context is not None:
            projected += self.from_context.split(self.from_context(context))
        elif self.groups.tensor.size() > self.stack.kv_heads:
            projected = list(self.from_rows.split(*projected))
        return self._output(self._selective(partial(self._core, metadata), *projected))

    def _selective(self, core: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        selective = self.stack.recompute_granularity == "selective"
        if selective and any(tensor.requires_grad for tensor in inputs):
            return tensor_parallel.checkpoint(core, False, *inputs)
        return core(*inputs)

    def _output(self, attended: Tensor) -> Tensor:
        if self.head_scale is not None:
            attended = attended * self.head_scale[:, None]
        output = self.o(attended.flatten(1))
        return self.output_norm(output) if self.output_norm else output

    def _core(
        self, metadata: AttentionMetadata, columns: Tensor, *keys_and_values: Tensor
    ) -> Tensor:
        """Returns `[rows, heads, head_size]`. `columns` holds q, and k and v unless given."""
        *heads, gate = self._heads(metadata, columns, *map(self._own_kv_heads, keys_and_values))
        attended = self._mix(metadata, *heads)  # type: ignore[arg-type]
        return attended if gate is None else attended * gate

    def _heads(self, metadata: AttentionMetadata, *columns: Tensor) -> Heads:
        rotation = metadata.rotation
        tables = (rotation.cos, rotation.sin) if rotation else (None, None)
        compiles = self.setup.compiles and bool(rotation or self.q_layernorm)
        return maybe_compile(_heads, compiles)(self, *tables, *columns)

    def _mix(
        self, metadata: AttentionMetadata, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        heads, context = query.shape[1], self.groups.context
        if context.size() > 1:
            query, key, value = ulysses.scatter_heads(query, key, value, context)
        attended = self._attend(metadata, query, key, value)
        return ulysses.gather_heads(attended, heads, context) if context.size() > 1 else attended

    def _own_kv_heads(self, columns: Tensor) -> Tensor:
        """Returns this rank's KV heads, all-gathering them if ranks outnumber KV heads."""
        group, kv_heads = self.groups.tensor, self.stack.kv_heads
        if group.size() <= kv_heads:
            return columns
        whole = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(columns, group)
        head = group.rank() * kv_heads // group.size()
        return whole.chunk(kv_heads, dim=1)[head]

    def _attend(
        self, metadata: AttentionMetadata, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Attends over the real rows. Those that pad the pack for sharding get zeros."""
        scale = None if self.stack.normalize_attention_scores else 1.0
        if metadata.cache and (newest := metadata.newest):
            key, value = metadata.cache.write(self, newest.rows, key, value)
            return attend_newest(query, key, value, *newest.within(metadata.window), scale)
        boundaries = metadata.boundaries
        queries = int(boundaries.cu_seqlens_q[-1])
        keys = int(boundaries.cu_seqlens_k[-1]) if boundaries.key_rows is None else queries
        key, value = _first(key, keys), _first(value, keys)
        if metadata.cache:
            key, value = metadata.cache.extend(self, key, value)
        dropout = self.stack.attention_dropout if self.training else 0.0
        with own_randomness(self.groups) if dropout else nullcontext():
            attended = attend(
                _first(query, queries),
                key,
                value,
                boundaries,
                causal=metadata.causal,
                window=metadata.window,
                ahead=metadata.ahead,
                scale=scale,
                dropout=dropout,
                backend=self.setup.attention_backend,
            )
        padding = len(query) - queries
        return F.pad(attended, (0, 0, 0, 0, 0, padding)) if padding else attended

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        if self.head_scale is not None:
            lengths = {f"{path}.head_scale": self.stack.num_attention_heads}
            yield ShardedParameter.split(self.head_scale, lengths, 0, self.groups.tensor)


def _heads(layer: Attention, cos: Tensor | None, sin: Tensor | None, *columns: Tensor) -> Heads:
    """Returns each as `[rows, heads, head_size]`, normalised and rotated."""
    stack, gate = layer.stack, None
    query, key, value = (
        tensor.unflatten(1, (-1, stack.head_size))
        for tensor in (layer.from_rows.split(*columns) if len(columns) == 1 else columns)
    )
    if stack.attention_output_gate:
        query, gate = query.unflatten(1, (-1, 2)).unbind(2)
        gate = gate.sigmoid()
    query = positioned(query, layer.q_layernorm, cos, sin)
    key = positioned(key, layer.k_layernorm, cos, sin)
    if stack.v_layernorm:
        value = unweighted_norm(value, stack.layernorm_epsilon)
    # The gradient of a view that left the graph would be padded and added outside it.
    return query, key, value.clone() if torch.compiler.is_compiling() else value, gate


def positioned(
    heads: Tensor, norm: nn.Module | None, cos: Tensor | None, sin: Tensor | None
) -> Tensor:
    """Normalises and rotates queries or keys."""
    heads = norm(heads) if norm else heads
    return heads if cos is None or sin is None else rotate(heads, cos, sin)


def _first(tensor: Tensor, rows: int) -> Tensor:
    return tensor[:rows] if rows < len(tensor) else tensor  # a slice's gradient costs a copy
