"""Describes attention, which is the default token mixer."""

from math import ceil, gcd
from typing import TYPE_CHECKING

from nemo_vlm.config.errors import require
from nemo_vlm.config.layers import (
    LayerInput,
    MemoryUsage,
    MixerSpec,
    Weight,
    Weights,
    linear,
    norm,
)
from nemo_vlm.nn.linear_spec import linear_spec

if TYPE_CHECKING:
    from torch import nn

    from nemo_vlm.nn.setup import ModelSetup
    from nemo_vlm.planning.layers import ActivationSizer


class AttentionSpec(MixerSpec):
    """Describes the weights, FLOPs and activation memory of `Attention`.

    Keep it in step with `module.py`. `benchmarks/memory.py` shows when the two differ.
    """

    supports_context_parallel = can_share_prefix = can_generate = can_compile = True
    lora_modules = ("q", "k", "v", "o")

    def build(self, setup: "ModelSetup") -> "nn.Module":
        from nemo_vlm.nn.attention.module import Attention

        return Attention(self.stack, setup)

    def weights(self, context_width: int | None = None) -> Weights:
        """Returns the layer's weights. With `context_width`, those of cross-attention."""
        stack, width, head = self.stack, self.stack.hidden_size, self.stack.head_size
        queries, keys = stack.num_attention_heads * head, stack.kv_heads * head
        gates = queries * stack.attention_output_gate
        weights = linear("q", width, queries + gates, stack.has_qkv_bias, partition_dim=0)
        for name in self.kv_projections():
            weights |= linear(
                name, context_width or width, keys, stack.has_qkv_bias, partition_dim=0
            )
        weights |= linear("o", queries, width, stack.bias, partition_dim=1)
        for name in "q" + self.kv_projections()[:1] if stack.qk_layernorm else "":
            weights |= norm(f"{name}_norm", head, stack.normalization)
        if stack.headscale:
            weights["head_scale"] = Weight((stack.num_attention_heads,), partition_dim=0)
        if stack.transformer_block_type in ("normformer", "sandwich"):
            weights |= norm("output_norm", width, stack.normalization)
        if stack.layer_scale:
            weights["output_scale"] = Weight((width,))
        return weights | linear_spec(stack).extra_weights(weights)

    def kv_projections(self) -> str:
        """Returns which of the projections `k` and `v` the layer has."""
        return "kv"

    def suits_flash(self) -> bool:
        """Returns whether FlashAttention supports the head size. If not, SDPA is used."""
        return self.stack.head_size % 8 == 0 and self.stack.head_size <= 256

    def activations(self, sizes: "ActivationSizer", pack: LayerInput) -> MemoryUsage:
        stack, (rows, keys, keys_per_query, rotary) = self.stack, pack
        linears = linear_spec(stack)
        hidden = sizes.replicated(rows, stack.hidden_size)
        heads = stack.num_attention_heads // sizes.tp_size
        kv_heads = max(stack.kv_heads // sizes.tp_size, 1)
        head = rows / sizes.cp_size * stack.head_size * sizes.element_size
        query, key = heads * head, kv_heads * head
        fused = query + 2 * sizes.sharded(rows, stack.kv_heads * stack.head_size)
        # The Ulysses exchange pads the heads, and copies KV heads that several ranks need.
        local_heads = ceil(heads / sizes.cp_size)
        local_query = local_heads * head * sizes.cp_size
        has_dropout = bool(stack.attention_dropout and sizes.has_dropout)
        flash = sizes.may_flash and self.suits_flash() and not has_dropout
        # Without flash attention a GPU repeats the KV heads.
        queries_per_kv = gcd(local_heads, heads // kv_heads) if flash or sizes.on_cpu else 1
        local_key = local_query / queries_per_kv * keys / max(rows, 1)
        core = gradients = 2 * local_query + 2 * local_key  # q, k, v and the result
        is_kv_copied = sizes.cp_size > 1 or keys > rows or not (flash or sizes.on_cpu)
        if stack.qk_layernorm:  # the norms save views of the fused projection
            core += fused - key * (not is_kv_copied)
        elif rotary and not is_kv_copied:
            core += query + key  # v is a view, which keeps the unrotated q and k alive with it
        if has_dropout and sizes.on_cpu:  # no fused kernel: every score, its mask and their product
            core += 3 * local_heads * rows * keys_per_query * 4
        selective = stack.recompute_granularity == "selective"
        # The output projection reuses the kernel's saved result, unless that is first concatenated
        # or exchanged.
        copied = selective or not flash or sizes.cp_size > 1
        output = max(sizes.linear(["o"], query, rows) - query * (not copied), 0)
        output += query * (stack.headscale + 3 * stack.attention_output_gate)
        output += hidden * (stack.transformer_block_type in ("normformer", "sandwich"))
        output += hidden * (stack.layer_scale and sizes.weights_trained)
        output += linears.extra_saved_bytes(sizes, 1, query, hidden)
        before = sizes.linear("qkv", hidden, rows) + linears.extra_saved_bytes(
            sizes, 3, hidden, fused
        )
        kept = before + (fused if selective else core) + output
        return MemoryUsage(kept, before + core + fused * selective + gradients)

    def inference_bytes(self, sizes: "ActivationSizer", pack: LayerInput) -> float:
        return 0

    def flops_per_pair(self) -> int:
        return 4 * self.stack.num_attention_heads * self.stack.head_size

    def cp_elements_per_token(self, tp_size: int, cp_size: int) -> int:
        counts = self.stack.num_attention_heads, self.stack.kv_heads
        return 2 * cp_size * sum(ceil(n / tp_size / cp_size) for n in counts) * self.stack.head_size

    def check(self) -> None:
        stack, key, heads = self.stack, self.stack.key, self.stack.num_attention_heads
        require(
            stack.kv_channels or stack.hidden_size % heads == 0,
            f"{key}.num_attention_heads ({heads}) does not divide {key}.hidden_size "
            f"({stack.hidden_size}). Choose a number that does, or set {key}.kv_channels.",
        )
        require(
            heads % stack.kv_heads == 0,
            f"{key}.num_query_groups ({stack.kv_heads}) must divide {key}.num_attention_heads "
            f"({heads}).",
        )

    def tp_size_error(self, tp_size: int) -> str | None:
        heads, kv_heads = self.stack.num_attention_heads, self.stack.kv_heads
        shares_kv_heads = tp_size % kv_heads == 0 and kv_heads * self.stack.head_size % tp_size == 0
        splits = heads % tp_size == 0 and (kv_heads % tp_size == 0 or shares_kv_heads)
        return None if splits else f"{heads} attention heads and {kv_heads} KV heads"

    def fp8_widths(self, tp_size: int) -> dict[str, float]:
        stack, head = self.stack, self.stack.head_size / tp_size
        queries, keys = stack.num_attention_heads * head, stack.kv_heads * head
        return {"queries": queries, "keys and values": 2 * keys}
