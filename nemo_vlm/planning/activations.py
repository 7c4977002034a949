"""Estimates the activation memory of one micro-batch in one pipeline chunk."""

from collections.abc import Collection, Iterator
from functools import cache

from nemo_vlm.config.layers import LayerInput, MemoryUsage, cross_layer_tensors, sequential_usage
from nemo_vlm.config.parts import PARTS, Part, StackConfig
from nemo_vlm.config.run import RunConfig
from nemo_vlm.planning.layers import ActivationSizer
from nemo_vlm.planning.sample_sizes import PackSize
from nemo_vlm.planning.stages import Chunk


def has_gradient(trained_parts: Collection[Part], part: Part) -> bool:
    """Returns whether the backward pass reaches `part`. It stops at the first trained part."""
    return any(earlier in trained_parts for earlier in PARTS[: PARTS.index(part) + 1])


class ActivationEstimator:
    """Estimates one rank's activation memory, in bytes, for a micro-batch of the size `pack`."""

    def __init__(self, config: RunConfig, pack: PackSize, device: str) -> None:
        self.config, self.model, self.pack = config, config.model, pack
        self.sizers = {part: ActivationSizer(config, part, device) for part in PARTS}
        # The vision layers also hold the class and register tokens of each image.
        images = pack.patches // max(pack.largest_image, 1)
        self.vision_rows = pack.patches + images * self.model.vision.prefix_tokens

    def by_part(self, chunk: Chunk) -> dict[str, MemoryUsage]:
        """Returns the memory of each part of `chunk`, in the order of the forward pass."""
        return {
            "vision": sequential_usage(self._vision(chunk)),
            "connector": self._connector() if chunk.has_connector else MemoryUsage(),
            "decoder": sequential_usage(self._decoder(chunk)),
            "loss": self._loss() if chunk.is_last else MemoryUsage(),
            # The schedule keeps a chunk's output until that output's gradient arrives.
            "handoff": MemoryUsage()
            if chunk.is_last
            else MemoryUsage(sent := self.handoff_bytes(chunk), 2 * sent),
        }

    def handoff_bytes(self, chunk: Chunk) -> float:
        """Returns the bytes that `chunk` sends to the next chunk.

        These are the hidden state, the taps (features from intermediate vision layers), and any
        tensors that later layers share.
        """
        model, sizer = self.model, self.sizers["decoder"]
        if chunk.vision.stop < model.vision.depth:
            taps = sum(layer < chunk.vision.stop for layer in model.taps)
            return (1 + taps) * sizer.hidden(model.vision, self.vision_rows)
        taps = len(model.taps[chunk.decoder.stop :])
        cross_layer = self._cross_layer_bytes(chunk.decoder.stop) if chunk.decoder.stop else 0
        return (1 + taps) * sizer.hidden(model.decoder, self.pack.tokens) + cross_layer

    def _cross_layer_bytes(self, layers_done: int) -> float:
        """Returns the bytes that later layers read in addition to the hidden state."""
        sizer, tokens = self.sizers["decoder"], self.pack.tokens
        return sum(
            sizer.replicated(tokens, tensor.columns)
            * (sizer.sp_size if tensor.tensor_parallel else 1)
            for tensor in cross_layer_tensors(
                self.model.decoder, layers_done, sizer.tp_size
            ).values()
        )

    def _vision(self, chunk: Chunk) -> Iterator[MemoryUsage]:
        """Yields the activation memory of the vision encoder's part of a chunk."""
        vision, sizer, patches = self.model.vision, self.sizers["vision"], self.vision_rows
        hidden = sizer.replicated(patches, vision.hidden_size)
        if chunk.is_first:
            pixels = sizer.replicated(patches, vision.patch_values)
            yield MemoryUsage(
                pixels * sizer.weights_trained, pixels * (1 + 4 / sizer.element_size) + hidden
            )
            yield MemoryUsage(hidden * (vision.embedding_norm and sizer.weights_trained))
        if not chunk.vision:
            return
        if not has_gradient(self.config.trained_parts, "vision"):
            taps = sum(layer < chunk.vision.stop for layer in self.model.taps)
            yield MemoryUsage(0, sizer.forward_only(vision, patches).peak + taps * hidden)
            return
        rotary = bool(vision.rotary_base)
        yield MemoryUsage(rotary * self._rotary_tables(vision, patches))
        image_patches = self.pack.largest_image + vision.prefix_tokens
        window = (
            (vision.window_size // vision.patch_size) ** 2 if vision.window_size else image_patches
        )
        measure = cache(sizer.layer)

        def layer(index: int) -> MemoryUsage:
            """Returns the activation memory of one vision layer."""
            max_keys = image_patches if index in vision.full_attention_layers else window
            return measure(vision.layers[index], LayerInput(patches, patches, max_keys, rotary))

        yield from sizer.stack(vision, chunk.vision, patches, layer)
        if chunk.has_connector and vision.final_norm:
            yield MemoryUsage(hidden)

    def _connector(self) -> MemoryUsage:
        """Returns the connector's activation memory."""
        model, sizer, pack = self.model, self.sizers["connector"], self.pack
        outputs = model.decoder.hidden_size
        features = sizer.replicated(pack.patches, model.vision.hidden_size)
        streams = len(model.taps) + 1
        if not has_gradient(self.config.trained_parts, "connector"):
            return MemoryUsage(
                0, streams * (features + sizer.replicated(pack.tokens, outputs)) + 3 * features
            )
        return model.connector.activations(model.connector_sizes, sizer, pack)

    def _decoder(self, chunk: Chunk) -> Iterator[MemoryUsage]:
        """Yields the activation memory of the decoder's part of a chunk."""
        decoder, sizer, pack = self.model.decoder, self.sizers["decoder"], self.pack
        if not chunk.decoder:
            return
        hidden = sizer.hidden(decoder, pack.tokens)
        if chunk.has_embedding:
            yield MemoryUsage(0, 2 * hidden)
        taps = len(self.model.taps[chunk.decoder.start :])
        yield MemoryUsage(self._rotary_tables(decoder, pack.tokens) + taps * hidden)
        # Per-layer inputs count twice where they are made, as their norm saves its input.
        yield MemoryUsage(self._cross_layer_bytes(chunk.decoder.start) * (1 + chunk.has_embedding))
        inputs = LayerInput(pack.tokens, pack.keys, pack.longest_sample, rotary=True)
        measure = cache(sizer.layer)

        def layer(index: int) -> MemoryUsage:
            """Returns the activation memory of one decoder layer."""
            mlp_rows = pack.labels if index == decoder.depth - 1 else None
            return measure(decoder.layers[index], inputs, mlp_rows)

        yield from sizer.stack(decoder, chunk.decoder, pack.tokens, layer)

    def _loss(self) -> MemoryUsage:
        """Returns the activation memory of the final norm, the output layer and the loss."""
        decoder, sizer, labels = self.model.decoder, self.sizers["decoder"], self.pack.labels
        norm = sizer.replicated(labels, decoder.hidden_size)
        loss = sizer.loss(decoder.hidden_size, decoder.vocab_size, labels)
        return MemoryUsage(norm + loss.kept, norm + loss.peak)

    def _rotary_tables(self, stack: StackConfig, rows: int) -> float:
        """Returns the bytes of the RoPE tables for `rows` tokens or patches."""
        return 4 * stack.head_size * rows / self.config.strategy.context_parallel_size
