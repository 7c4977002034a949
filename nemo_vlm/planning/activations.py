"""The memory that one pack takes on its way through one pipeline chunk, part by part."""

from collections.abc import Callable, Iterator

from nemo_vlm.config.model import (
    PARTS,
    MergerConfig,
    MLPConfig,
    Part,
    PerceiverConfig,
    StackConfig,
)
from nemo_vlm.config.run import RunConfig
from nemo_vlm.planning.demand import PackSize
from nemo_vlm.planning.layers import Layers, Use, in_turn
from nemo_vlm.planning.recompute import layer_groups
from nemo_vlm.planning.stages import Chunk


def has_gradient(config: RunConfig, part: Part) -> bool:
    """Gradients flow back only as far as the first part that is trained."""
    return any(earlier in config.trained_parts for earlier in PARTS[: PARTS.index(part) + 1])


class Activations:
    def __init__(self, config: RunConfig, pack: PackSize, device: str) -> None:
        self.config, self.model, self.pack = config, config.model, pack
        self.layers = {part: Layers(config, part, device) for part in PARTS}

    def of(self, chunk: Chunk) -> dict[str, Use]:
        """In the order of the forward pass."""
        return {
            "vision": in_turn(self._vision(chunk)),
            "connector": self._connector() if chunk.has_connector else Use(),
            "decoder": in_turn(self._decoder(chunk)),
            "loss": self._loss() if chunk.is_last else Use(),
            # The schedule holds what a chunk sent until it receives the gradient of it.
            "handoff": Use() if chunk.is_last else Use(sent := self.handoff(chunk), 2 * sent),
        }

    def handoff(self, chunk: Chunk) -> float:
        """The hidden state and the taps that `chunk` sends on."""
        model, layers = self.model, self.layers["decoder"]
        if chunk.vision.stop < model.vision.depth:
            taps = sum(layer < chunk.vision.stop for layer in model.taps)
            return (1 + taps) * layers.hidden(model.vision, self.pack.patches)
        taps = len(model.taps[chunk.decoder.stop :])
        return (1 + taps) * layers.hidden(model.decoder, self.pack.tokens)

    def _vision(self, chunk: Chunk) -> Iterator[Use]:
        vision, layers, patches = self.model.vision, self.layers["vision"], self.pack.patches
        hidden = layers.whole(patches, vision.hidden_size)
        if chunk.is_first:
            pixels = layers.whole(patches, vision.patch_values)
            yield Use(pixels * layers.trained, pixels * (1 + 4 / layers.size) + hidden)
        if not chunk.vision:
            return
        if not has_gradient(self.config, "vision"):
            taps = sum(layer < chunk.vision.stop for layer in self.model.taps)
            yield Use(0, layers.forward_only(vision, patches).peak + taps * hidden)
            return
        rotary = bool(vision.rotary_base)
        yield Use(rotary * self._rotary_tables(vision, patches))
        image = self.pack.largest_image
        window = (vision.window_size // vision.patch_size) ** 2 if vision.window_size else image
        full, windowed = (
            layers.layer(vision, patches, patches, reach, rotary) for reach in (image, window)
        )
        unwindowed = vision.full_attention_layers
        yield from self._stack(
            "vision", chunk.vision, patches, lambda i: full if i in unwindowed else windowed
        )
        if chunk.has_connector and vision.final_norm:
            yield Use(hidden)

    def _connector(self) -> Use:
        model, layers, pack = self.model, self.layers["connector"], self.pack
        connector, outputs = model.connector, model.decoder.hidden_size
        features, streams = (
            layers.whole(pack.patches, model.vision.hidden_size),
            len(model.taps) + 1,
        )
        if not has_gradient(self.config, "connector"):
            return Use(0, streams * (features + layers.whole(pack.tokens, outputs)) + 3 * features)
        match connector:
            case PerceiverConfig():
                return in_turn([Use(features), *self._perceiver(connector)])
            case MergerConfig():
                merged = model.vision.hidden_size * model.merge_size**2
                mlp = layers.mlp(
                    StackConfig(hidden_size=merged, ffn_hidden_size=merged), pack.visual
                )
                use = in_turn([Use(features), mlp] * streams)
            case MLPConfig():
                inner = connector.ffn_hidden_size or outputs
                sizes = StackConfig(hidden_size=model.vision.hidden_size, ffn_hidden_size=inner)
                use = layers.mlp(sizes, pack.patches)
            case _:
                use = Use(layers.linear(["projection"], features, pack.visual), 3 * features)
        if connector.recompute_granularity == "full":
            use = Use(streams * features, use.peak)
        return Use(0, use.peak) if connector.cpu_offloading and not layers.on_cpu else use

    def _perceiver(self, stack: PerceiverConfig) -> Iterator[Use]:
        layers, pack = self.layers["connector"], self.pack
        plain = layers.layer(stack, pack.visual, pack.visual, stack.hidden_steps, rotary=False)
        cross = layers.attention(stack, pack.visual, pack.patches, pack.largest_image, rotary=False)
        norm = Use(layers.hidden(stack, pack.visual))
        first, block = in_turn([norm, cross, plain]), stack.depth // stack.num_layers
        yield from self._stack(
            "connector", range(stack.depth), pack.visual, lambda i: plain if i % block else first
        )
        yield norm

    def _decoder(self, chunk: Chunk) -> Iterator[Use]:
        decoder, layers, pack = self.model.decoder, self.layers["decoder"], self.pack
        if not chunk.decoder:
            return
        hidden = layers.hidden(decoder, pack.tokens)
        if chunk.has_embedding:
            yield Use(0, 2 * hidden)
        taps = len(self.model.taps[chunk.decoder.start :])
        yield Use(self._rotary_tables(decoder, pack.tokens) + taps * hidden)
        sizes = decoder, pack.tokens, pack.keys, pack.longest_sample, True
        layer, last = layers.layer(*sizes), layers.layer(*sizes, mlp_rows=pack.labels)
        final = decoder.depth - 1
        yield from self._stack(
            "decoder", chunk.decoder, pack.tokens, lambda i: last if i == final else layer
        )

    def _loss(self) -> Use:
        decoder, layers, labels = self.model.decoder, self.layers["decoder"], self.pack.labels
        norm = layers.whole(labels, decoder.hidden_size)
        loss = layers.loss(decoder.hidden_size, decoder.vocab_size, labels)
        return Use(norm + loss.kept, norm + loss.peak)

    def _stack(
        self, part: Part, indexes: range, rows: int, layer: Callable[[int], Use]
    ) -> Iterator[Use]:
        stack, layers = self.model.stacks[part], self.layers[part]
        hidden = layers.hidden(stack, rows)
        offloaded = stack.cpu_offloading and not layers.on_cpu
        for group, again in layer_groups(stack, indexes):
            uses = [layer(index) for index in group]
            if again:
                kept = hidden / (layers.tensor if stack.distribute_saved_activations else 1)
                uses = [Use(kept, in_turn(uses).peak + hidden)]
            yield from (Use(0, use.peak) if offloaded else use for use in uses)

    def _rotary_tables(self, stack: StackConfig, rows: int) -> float:
        return 4 * stack.head_size * rows / self.config.strategy.context_parallel_size
