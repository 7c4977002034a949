"""Floating-point operations of a forward pass: matrix products and attention, two per multiply-add.

A backward pass costs about twice as much where weights are trained, and as much where they are not.
"""

from collections.abc import Collection, Iterable, Sequence
from math import prod

from nemo_vlm.config.model import (
    MergerConfig,
    MLPConfig,
    ModelConfig,
    Part,
    PerceiverConfig,
    PixelShuffleConfig,
    StackConfig,
)

Grid = Sequence[int]  # temporal slices, rows and columns of patches


class Costs:
    def __init__(self, model: ModelConfig) -> None:
        self.model = model
        decoder = model.decoder
        self._decoder_token = per_token(decoder)
        self._decoder_pair = _per_pair(decoder)
        self._sliding_layers = len(decoder.sliding_window_layers) if decoder.sliding_window else 0
        self._decoder_layers = decoder.depth

    def patch_embedding(self, grid: Grid) -> int:
        vision = self.model.vision
        return 2 * prod(grid) * vision.patch_values * vision.hidden_size

    def vision_layer(self, grid: Grid, index: int) -> int:
        vision = self.model.vision
        slices, rows, columns = grid
        if vision.window_size and index not in vision.full_attention_layers:
            side = vision.window_size // vision.patch_size
            pairs = _pairs_in_windows(rows, side) * _pairs_in_windows(columns, side)
        else:
            pairs = (rows * columns) ** 2
        return prod(grid) * per_token(vision) + slices * pairs * _per_pair(vision)

    def vision(self, grid: Grid) -> int:
        layers = range(self.model.vision.depth)
        return self.patch_embedding(grid) + sum(self.vision_layer(grid, index) for index in layers)

    def connector(self, grid: Grid) -> int:
        """A custom connector is unknown, and counts as nothing."""
        model = self.model
        inputs, outputs, patches = model.vision.hidden_size, model.decoder.hidden_size, prod(grid)
        match connector := model.connector:
            case PerceiverConfig():
                return grid[0] * _perceiver(connector, grid[1] * grid[2], inputs, outputs)
            case MergerConfig():
                merged = inputs * model.merge_size**2
                return (1 + len(model.taps)) * 2 * patches * inputs * (merged + outputs)
            case PixelShuffleConfig():
                return 2 * patches * inputs * outputs
            case MLPConfig():
                return 2 * patches * (connector.ffn_hidden_size or outputs) * (inputs + outputs)
        return 0

    def decoder_layer(self, tokens: int, index: int) -> int:
        """For one sample."""
        decoder = self.model.decoder
        window = decoder.sliding_window if index in decoder.sliding_window_layers else None
        return tokens * self._decoder_token + _causal_pairs(tokens, window) * self._decoder_pair

    def decoder(self, tokens: int) -> int:
        """All layers, for one sample."""
        pairs = (self._decoder_layers - self._sliding_layers) * _causal_pairs(tokens, None)
        if self._sliding_layers:
            pairs += self._sliding_layers * _causal_pairs(tokens, self.model.decoder.sliding_window)
        return self._decoder_layers * tokens * self._decoder_token + pairs * self._decoder_pair

    def last_mlp(self, tokens: int) -> int:
        """`decoder` and `pack` count it for every token, and the model runs it only for labels."""
        return tokens * _mlp_per_token(self.model.decoder)

    def output_head(self, labels: int) -> int:
        return 2 * labels * self.model.decoder.hidden_size * self.model.decoder.vocab_size

    def pack(
        self, grids: Iterable[Grid], queries: Iterable[int], keys: Iterable[int], labels: int
    ) -> dict[Part, int]:
        """Each part's work on a pack, from its views and the lengths of its segments."""
        views = [[int(side) for side in grid] for grid in grids]
        # A segment after a shared prefix is the end of a sample whose beginning is already done.
        layers = sum(
            self.decoder(int(seen)) - self.decoder(int(seen - own))
            for own, seen in zip(queries, keys, strict=True)
        )
        return {
            "vision": sum(map(self.vision, views)),
            "connector": sum(map(self.connector, views)),
            "decoder": layers + self.output_head(labels),
        }


def training_flops(
    forward: dict[Part, int], trained_in_full: Collection[Part], trained: Collection[Part]
) -> int:
    """Forward and backward. Gradients flow back only as far as the first part that is trained."""
    total, has_gradients = 0, False
    for part, flops in forward.items():
        has_gradients |= part in trained
        total += flops * (1 + has_gradients + (part in trained_in_full))
    return total


def per_token(stack: StackConfig) -> int:
    """The linear layers of one transformer layer."""
    attention = 2 * (stack.num_attention_heads + stack.kv_heads) * stack.head_size
    return 2 * stack.hidden_size * attention + _mlp_per_token(stack)


def _mlp_per_token(stack: StackConfig) -> int:
    return 2 * stack.hidden_size * (3 if stack.gated else 2) * stack.ffn_size


def _per_pair(stack: StackConfig) -> int:
    """One query's score for one key, and its share of that key's value."""
    return 4 * stack.num_attention_heads * stack.head_size


def _causal_pairs(tokens: int, window: int | None) -> int:
    seen = min(tokens, window or tokens)
    return seen * (seen + 1) // 2 + (tokens - seen) * seen


def _pairs_in_windows(length: int, side: int) -> int:
    whole, ragged = divmod(length, side)
    return whole * side**2 + ragged**2


def _perceiver(stack: PerceiverConfig, patches: int, inputs: int, outputs: int) -> int:
    """For one temporal slice."""
    latents = stack.hidden_steps
    layer = latents * per_token(stack) + latents**2 * _per_pair(stack)
    queries_and_output = 4 * latents * stack.hidden_size * stack.num_attention_heads
    keys_and_values = 4 * patches * inputs * stack.kv_heads
    cross = (queries_and_output + keys_and_values) * stack.head_size
    cross += latents * patches * _per_pair(stack)
    projection = 2 * latents * stack.hidden_size * outputs
    return stack.depth * layer + stack.num_layers * cross + projection
