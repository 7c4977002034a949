"""The bytes that each kind of layer in `nemo_vlm.nn` saves for its backward pass, on one rank.

This follows that code tensor by tensor. `benchmarks/memory.py` shows when the two have drifted.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil, gcd

from nemo_vlm.config.model import Activation, Part, StackConfig
from nemo_vlm.config.run import RunConfig

LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**28}

# Tensors of the FFN's width that an activation saves, its input included.
_ACTIVATION_SAVES: dict[Activation, int] = {
    "gelu": 1,
    "gelu_tanh": 1,
    "quick_gelu": 2,
    "squared_relu": 1,
    "geglu": 3,
    "reglu": 3,
    "swiglu": 2,
}


@dataclass(frozen=True)
class Use:
    """Of memory, by a stretch of the model."""

    kept: float = 0  # from its forward pass until its backward pass
    peak: float = 0  # the most at once in either pass, with what it keeps


def in_turn(uses: Iterable[Use]) -> Use:
    """While one works, forwards or backwards, all before it still hold what they kept."""
    kept = peak = 0.0
    for use in uses:
        peak = max(peak, kept + use.peak, kept + use.kept)
        kept += use.kept
    return Use(kept, peak)


def element_bytes(config: RunConfig, device: str) -> int:
    precision = config.trainer.precision or ("32" if device == "cpu" else "bf16-mixed")
    return 4 if precision == "32" else 2


class Layers:
    """Those of one part. `rows` always counts a whole pack's."""

    def __init__(self, config: RunConfig, part: Part, device: str) -> None:
        strategy = config.strategy
        self.device, self.on_cpu = device, device == "cpu"
        self.size = element_bytes(config, device)
        self.may_flash = not (self.on_cpu or self.size == 4 or config.trainer.deterministic)
        self.tensor = strategy.tensor_model_parallel_size
        self.context = strategy.context_parallel_size
        self.sequence = self.tensor if strategy.sequence_parallel else 1
        self.trained = part in config.trained_in_full
        self.drops = part in config.trained_parts
        self.lora = config.peft if config.peft and part in config.peft.parts else None

    def whole(self, rows: float, width: float) -> float:
        """A tensor of which a rank has all columns."""
        return rows / self.context / self.sequence * width * self.size

    def divided(self, rows: float, width: float) -> float:
        """A tensor whose columns are divided among tensor-parallel ranks."""
        return rows / self.context * ceil(width / self.tensor) * self.size

    def hidden(self, stack: StackConfig, rows: float) -> float:
        """The residual stream."""
        widened = 4 / self.size if stack.fp32_residual_connection else 1
        return self.whole(rows, stack.hidden_size) * widened

    def linear(self, names: Iterable[str], inputs: float, rows: float) -> float:
        """Layers on one input. Only a weight's gradient needs it, so frozen ones save nothing."""
        if not (self.lora and (adapted := self._adapted(names))):
            return inputs * self.trained
        low = adapted * rows / self.context * self.lora.rank * self.size
        dropped = adapted * (inputs + self._mask(inputs, self.lora.dropout))
        return low + (dropped if self.lora.dropout else inputs)

    def weight_gradient(self, inputs: int, outputs: int) -> float:
        """Its product adds it to the gradient buffer, except in half precision on a CPU."""
        is_stored = self.trained and self.on_cpu and self.size < 4
        return inputs * outputs / self.tensor * self.size * is_stored

    def mlp(self, stack: StackConfig, rows: float) -> Use:
        names = ("gate", "up") if stack.gated else ("up",)
        hidden, inner = self.whole(rows, stack.hidden_size), self.divided(rows, stack.ffn_size)
        raised = len(names) * inner
        saved = _ACTIVATION_SAVES[stack.activation] * inner + self._mask(inner, stack.ffn_dropout)
        if stack.transformer_block_type == "normformer":
            saved += inner * (2 * 4 / self.size + 1)
        product = self.linear(["down"], inner, rows)
        before = self.linear(names, hidden, rows) + self._mask(hidden, stack.hidden_dropout)
        # Backwards: through the down layer, the activation and the up layer.
        gradient = self.weight_gradient(stack.hidden_size, stack.ffn_size)
        peak = max(
            saved + product + inner + gradient,
            saved + inner + raised,
            raised + len(names) * gradient,
        )
        selective = stack.recompute_granularity == "selective"
        kept = raised if selective else saved + product
        return Use(before + kept, before + peak + self._passing(stack, rows))

    def attention(
        self, stack: StackConfig, rows: float, keys: float, reach: float, rotary: bool
    ) -> Use:
        """`reach` is the most keys that one query sees."""
        hidden = self.whole(rows, stack.hidden_size)
        heads = stack.num_attention_heads // self.tensor
        kv_heads = max(stack.kv_heads // self.tensor, 1)
        head = rows / self.context * stack.head_size * self.size
        query, key = heads * head, kv_heads * head
        fused = query + 2 * self.divided(rows, stack.kv_heads * stack.head_size)
        # The Ulysses exchange pads the heads, and copies KV heads that several ranks need.
        own_heads = ceil(heads / self.context)
        own_query = own_heads * head * self.context
        drops = bool(stack.attention_dropout and self.drops)
        flash = self.may_flash and not drops
        # Without flash attention a GPU repeats the KV heads.
        served = gcd(own_heads, heads // kv_heads) if flash or self.on_cpu else 1
        own_key = own_query / served * keys / max(rows, 1)
        core = 2 * own_query + 2 * own_key  # q, k, v and the result
        moved = self.context > 1 or keys > rows or not (flash or self.on_cpu)
        if stack.qk_layernorm:  # it saves views of the fused product
            core += fused - key * (not moved)
        elif rotary and not moved:
            core += query + key  # v is a view, which keeps the unrotated q and k alive with it
        if drops and self.on_cpu:  # no fused kernel: every score, its mask and their product
            core += 3 * own_heads * rows * reach * 4
        selective = stack.recompute_granularity == "selective"
        # The kernel's own result feeds the output layer, unless it is first joined or exchanged.
        copied = selective or not flash or self.context > 1
        output = max(self.linear(["o"], query, rows) - query * (not copied), 0)
        output += query * stack.headscale + self._mask(hidden, stack.hidden_dropout)
        if stack.transformer_block_type == "normformer":
            output += hidden
        before = self.linear("qkv", hidden, rows)
        gradients = 2 * own_query + 2 * own_key + self._passing(stack, rows)
        kept = before + (fused if selective else core) + output
        return Use(kept, before + core + fused * selective + gradients)

    def layer(
        self,
        stack: StackConfig,
        rows: float,
        keys: float,
        reach: float,
        rotary: bool,
        mlp_rows: float | None = None,
    ) -> Use:
        """Each branch's norm saves its input."""
        mlp_rows = rows if mlp_rows is None else mlp_rows
        return in_turn(
            [
                Use(self.whole(rows, stack.hidden_size)),
                self.attention(stack, rows, keys, reach, rotary),
                Use(self.whole(mlp_rows, stack.hidden_size)),
                self.mlp(stack, mlp_rows),
            ]
        )

    def forward_only(self, stack: StackConfig, rows: float) -> Use:
        """A layer that no gradient reaches keeps nothing."""
        inner = (4 if stack.gated else 2) * self.divided(rows, stack.ffn_size)
        return Use(0, 4 * self.hidden(stack, rows) + inner)

    def loss(self, width: int, vocabulary: int, labels: float) -> Use:
        """The logits of one chunk of labels at a time. The last chunk's gradient is kept."""
        columns, rows = ceil(vocabulary / self.tensor), labels / self.context
        at_once = max(LOGITS_AT_ONCE[self.device] // columns, 1)
        chunked, logits = rows > at_once, min(rows, at_once) * columns
        inputs = rows * width * self.size
        earlier = 4 * width * columns * chunked * self.trained  # chunks' gradient of the table
        kept = inputs + (inputs + self.size * logits) * self.trained + earlier
        working = (self.size + 4 + 4 * (self.size < 4)) * logits
        table = self.size * logits + self.weight_gradient(width, vocabulary)
        return Use(kept, 2 * inputs + earlier + max(working, table))

    def _passing(self, stack: StackConfig, rows: float) -> float:
        """The residual stream's gradient, and that of a branch, gathered."""
        return self.hidden(stack, rows) + self.whole(rows, stack.hidden_size) * self.sequence

    def _adapted(self, names: Iterable[str]) -> int:
        return sum(name in (self.lora.modules or (name,)) for name in names) if self.lora else 0

    def _mask(self, tensor: float, rate: float) -> float:
        """Dropout saves a byte an element on a GPU, and a whole tensor on a CPU."""
        return (tensor if self.on_cpu else tensor / self.size) if rate and self.drops else 0
