"""Counts the FLOPs of a forward pass: matrix products and attention, at two per multiply-add.

A backward pass costs about twice as much where weights are trained, and the same where they are
frozen.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from math import prod

from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import Part, StackConfig

Grid = Sequence[int]  # temporal slices, rows and columns of patches


class FlopCounter:
    """Counts the forward FLOPs of a model's parts. A `grid` describes one image or video."""

    def __init__(self, model: ModelConfig) -> None:
        self.model = model
        self._vision, self._decoder = layer_flops(model.vision), layer_flops(model.decoder)
        self._connector: dict[tuple[int, int, int], int] = {}  # a cache, by grid
        self._last_mlp = model.decoder.layers[-1].feed_forward.flops_per_token()
        # `decoder` runs for every record at start-up, so the layers are summed once, here.
        self._decoder_token = sum(token for token, _ in self._decoder)
        self._decoder_pair: Counter[int | None] = Counter()  # by window
        for index, (_, pair) in enumerate(self._decoder):
            self._decoder_pair[self._window(index)] += pair

    def patch_embedding(self, grid: Grid) -> int:
        """Returns the forward FLOPs of embedding the patches of one image or video."""
        vision = self.model.vision
        return 2 * prod(grid) * vision.patch_values * vision.hidden_size

    def vision_layer(self, grid: Grid, index: int) -> int:
        """Returns the FLOPs of the vision layer `index` for one image or video."""
        vision = self.model.vision
        slices, rows, columns = grid
        length = vision.prefix_tokens + rows * columns
        if vision.window_size and index not in vision.full_attention_layers:
            side = vision.window_size // vision.patch_size
            pairs = _pairs_in_windows(rows, side) * _pairs_in_windows(columns, side)
        else:
            pairs = length**2
        token, pair = self._vision[index]
        return slices * (length * token + pairs * pair)

    def vision(self, grid: Grid) -> int:
        """Returns the FLOPs of the whole vision encoder for one image or video."""
        layers = range(self.model.vision.depth)
        return self.patch_embedding(grid) + sum(self.vision_layer(grid, index) for index in layers)

    def connector(self, grid: Grid) -> int:
        """Returns the connector's FLOPs for one image or video, or 0 for a custom connector."""
        key = int(grid[0]), int(grid[1]), int(grid[2])
        if key not in self._connector:
            self._connector[key] = self.model.connector.flops(self.model.connector_sizes, key)
        return self._connector[key]

    def decoder_layer(self, tokens: int, index: int) -> int:
        """Returns the FLOPs of the decoder layer `index` for one sample of `tokens` tokens."""
        token, pair = self._decoder[index]
        return tokens * token + _causal_pairs(tokens, self._window(index)) * pair

    def decoder(self, tokens: int) -> int:
        """Returns the FLOPs of all decoder layers for one sample of `tokens` tokens."""
        total = tokens * self._decoder_token
        for window, pair in self._decoder_pair.items():
            total += _causal_pairs(tokens, window) * pair
        return total

    def _window(self, index: int) -> int | None:
        """Returns a decoder layer's sliding window, or None for full attention."""
        decoder = self.model.decoder
        return decoder.sliding_window if index in decoder.sliding_window_layers else None

    def last_mlp(self, tokens: int) -> int:
        """Returns the FLOPs of the last layer's MLP for `tokens` tokens.

        That MLP runs only on tokens with a label, although `pack` counts it for every token.
        """
        return tokens * self._last_mlp

    def output_head(self, labels: int) -> int:
        """Returns the FLOPs of the logits for `labels` tokens."""
        return 2 * labels * self.model.decoder.hidden_size * self.model.decoder.vocab_size

    def pack(
        self, grids: Iterable[Grid], queries: Iterable[int], keys: Iterable[int], labels: int
    ) -> dict[Part, int]:
        """Returns each part's forward FLOPs for one packed micro-batch.

        Args:
            grids: The patch grid of each image or video.
            queries: The number of tokens in each attention segment.
            keys: The number of tokens that each segment attends to, including any shared prefix.
            labels: The number of tokens with a label.
        """
        vision_inputs = [[int(side) for side in grid] for grid in grids]
        # A segment after a shared prefix costs its whole sample minus that prefix.
        layers = sum(
            self.decoder(int(num_keys)) - self.decoder(int(num_keys - num_queries))
            for num_queries, num_keys in zip(queries, keys, strict=True)
        )
        return {
            "vision": sum(map(self.vision, vision_inputs)),
            "connector": sum(map(self.connector, vision_inputs)),
            "decoder": layers + self.output_head(labels),
        }


def training_flops(
    forward: dict[Part, int], trained_in_full: Collection[Part], trained: Collection[Part]
) -> int:
    """Returns the FLOPs of the forward and backward passes together.

    The backward pass stops at the first trained part.

    Args:
        forward: Each part's forward FLOPs, in the order of the forward pass.
        trained_in_full: The parts whose base weights get gradients.
        trained: The parts that are trained, in full or through LoRA.
    """
    total, has_gradients = 0, False
    for part, flops in forward.items():
        has_gradients |= part in trained
        total += flops * (1 + has_gradients + (part in trained_in_full))
    return total


def layer_flops(stack: StackConfig) -> list[tuple[int, int]]:
    """Returns each layer's FLOPs per token and per query-key pair."""
    return [(layer.flops_per_token(), layer.mixer.flops_per_pair()) for layer in stack.layers]


def _causal_pairs(tokens: int, window: int | None) -> int:
    """Returns the number of query-key pairs in causal attention, with an optional window."""
    max_keys = min(tokens, window or tokens)
    return max_keys * (max_keys + 1) // 2 + (tokens - max_keys) * max_keys


def _pairs_in_windows(length: int, side: int) -> int:
    """Returns the query-key pairs along one axis that is cut into windows of `side` patches."""
    full_windows, remainder = divmod(length, side)
    return full_windows * side**2 + remainder**2
