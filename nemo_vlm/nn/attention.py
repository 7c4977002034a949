"""Defines the attention layer: self-attention, or cross-attention to inputs of another width."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_vlm.config.model import StackConfig
from nemo_vlm.data.pack import Boundaries
from nemo_vlm.nn.compiled import region
from nemo_vlm.nn.dropout import own_randomness
from nemo_vlm.nn.fused import Rotate
from nemo_vlm.nn.kv_cache import KVCache, Newest
from nemo_vlm.nn.linear import ColumnLinear, RowLinear
from nemo_vlm.nn.norms import build_norm
from nemo_vlm.nn.packed_attention import attend, attend_newest
from nemo_vlm.nn.rotary import Rotation
from nemo_vlm.nn.setup import Setup
from nemo_vlm.parallel import ulysses
from nemo_vlm.parallel.sharding import ShardedParameter


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Tells a token mixer which rows of a pack each row sees, and where they are."""

    boundaries: Boundaries
    rotation: Rotation | None = None
    causal: bool = False
    window: int | None = None
    cache: KVCache | None = None
    newest: Newest | None = None  # in a captured decoding step, in place of the boundaries


class Attention(nn.Module):
    """Computes attention with megatron-core's linear layers.

    That library's own attention interleaves q, k and v by group, which leaves no block for an
    adapter, and cannot cross-attend to another width.
    """

    def __init__(self, stack: StackConfig, setup: Setup, context_width: int | None = None) -> None:
        super().__init__()
        self.stack, self.groups, self.setup = stack, setup.groups, setup
        width, queries = stack.hidden_size, stack.num_attention_heads * stack.head_size
        keys = dict.fromkeys("kv", stack.kv_heads * stack.head_size)
        column = partial(
            ColumnLinear, bias=stack.has_qkv_bias, std=stack.init_method_std, setup=setup
        )
        self.from_rows = column(width, {"q": queries} | ({} if context_width else keys))
        self.from_context = column(context_width, keys) if context_width else None
        self.o = RowLinear("o", queries, width, stack.bias, stack.output_std, setup)

        def norm(width: int, present: bool) -> nn.Module | None:
            if not present:
                return None
            return build_norm(width, stack.normalization, stack.layernorm_epsilon, setup)

        # By these two names megatron-core knows to sum their gradients over tensor-parallel ranks.
        self.q_layernorm = norm(stack.head_size, stack.qk_layernorm)
        self.k_layernorm = norm(stack.head_size, stack.qk_layernorm)
        self.output_norm = norm(width, stack.transformer_block_type == "normformer")
        heads = stack.num_attention_heads // self.groups.tensor.size()
        self.head_scale = (
            nn.Parameter(torch.ones(heads, **setup.factory)) if stack.headscale else None
        )

    def forward(
        self, rows: Tensor, metadata: AttentionMetadata, context: Tensor | None = None
    ) -> Tensor:
        """Maps `[rows, width]` to the same shape."""
        projected = [self.from_rows(rows)]
        if self.from_context:
            projected += self.from_context.split(self.from_context(context))
        elif self.groups.tensor.size() > self.stack.kv_heads:
            projected = list(self.from_rows.split(*projected))
        core = partial(self._core, metadata)
        selective = self.stack.recompute_granularity == "selective"
        if selective and any(tensor.requires_grad for tensor in projected):
            attended = tensor_parallel.checkpoint(core, False, *projected)
        else:
            attended = core(*projected)
        if self.head_scale is not None:
            attended = attended * self.head_scale[:, None]
        output = self.o(attended.flatten(1))
        return self.output_norm(output) if self.output_norm else output

    def _core(
        self, metadata: AttentionMetadata, columns: Tensor, *keys_and_values: Tensor
    ) -> Tensor:
        """Returns `[rows, heads, head_size]`. `columns` holds q, and k and v unless given."""
        tables = (
            (metadata.rotation.cos, metadata.rotation.sin) if metadata.rotation else (None, None)
        )
        compiles = self.setup.compiles and bool(metadata.rotation or self.q_layernorm)
        query, key, value = region(_heads, compiles)(
            self, *tables, columns, *map(self._own_kv_heads, keys_and_values)
        )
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
        """Sets aside the rows that only make the pack divide among ranks."""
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


def _heads(
    layer: Attention, cos: Tensor | None, sin: Tensor | None, *columns: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q, k and v as `[rows, heads, head_size]`, normalised and rotated."""
    fused = len(columns) == 1
    query, key, value = (
        tensor.unflatten(1, (-1, layer.stack.head_size))
        for tensor in (layer.from_rows.split(*columns) if fused else columns)
    )
    if layer.q_layernorm and layer.k_layernorm:
        query, key = layer.q_layernorm(query), layer.k_layernorm(key)
    if cos is not None:
        query, key = Rotate.of(query, cos, sin), Rotate.of(key, cos, sin)
    # The gradient of a view that left the graph would be padded and added outside it.
    return query, key, value.clone() if torch.compiler.is_compiling() else value


def _first(tensor: Tensor, rows: int) -> Tensor:
    return tensor[:rows] if rows < len(tensor) else tensor  # a slice's gradient costs a copy
