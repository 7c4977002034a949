"""The text decoder, or the stretch of it that a pipeline stage holds."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from nemo_vlm.config.model import DecoderConfig
from nemo_vlm.data.pack import Pack
from nemo_vlm.nn.attention import AttentionMetadata
from nemo_vlm.nn.embedding import PerToken, VocabParallelEmbedding
from nemo_vlm.nn.kv_cache import KVCache
from nemo_vlm.nn.layer import Layer
from nemo_vlm.nn.norms import build_norm
from nemo_vlm.nn.recompute import State
from nemo_vlm.nn.rotary import text_rotation
from nemo_vlm.nn.setup import Setup
from nemo_vlm.nn.stack import LayerStack
from nemo_vlm.parallel.mappings import gather_rows, share, take_rows, to_device
from nemo_vlm.planning.stages import Chunk


class Decoder(nn.Module):
    def __init__(self, decoder: DecoderConfig, setup: Setup, chunk: Chunk) -> None:
        super().__init__()
        self.decoder, self.groups, width = decoder, setup.groups, decoder.hidden_size
        table = partial(
            VocabParallelEmbedding, decoder.vocab_size, width, decoder.init_method_std, setup
        )
        self.tied = decoder.share_embeddings_and_output_weights
        if chunk.has_embedding or (chunk.is_last and self.tied):  # the last stage's is a copy
            self.embedding = table()
        self.layers = LayerStack(decoder, chunk.decoder, setup)
        if chunk.is_last:
            self.final_norm = build_norm(
                width, decoder.normalization, decoder.layernorm_epsilon, setup
            )
            if not self.tied:
                self.output = table()

    def embed(self, visual: list[Tensor], pack: Pack) -> list[Tensor]:
        """Fills in the text around the visual tokens, which are in their rows already, if any."""
        groups, device = self.groups, self.embedding.weight.device
        is_text = pack.visual_sources < 0
        # An image's token id may lie past the vocabulary.
        tokens = share(np.where(is_text, pack.tokens, 0), groups, groups.context)
        text = self.embedding(to_device(tokens, device))
        if not visual:
            return [text]
        image_embeds, *taps = visual
        own_is_text = to_device(share(is_text, groups, groups.rows), device)
        return [text.where(own_is_text[:, None], image_embeds.to(text.dtype)), *taps]

    def decode(self, tensors: list[Tensor], pack: Pack, cache: KVCache | None) -> list[Tensor]:
        """Takes the hidden state through these layers, adding the next tap after each.

        Returns it with the taps that are left. After the last layer it has only the label rows.
        """
        decoder, groups, indexes = self.decoder, self.groups, self.layers.indexes
        hidden, *taps = tensors
        positions = share(pack.positions.T, groups, groups.context)
        rotation = text_rotation(positions, decoder, hidden.device)
        full = AttentionMetadata(pack.boundaries, rotation, causal=True, cache=cache)
        labelled = partial(take_rows, index=pack.label_rows, groups=groups)

        def step(layer: Layer, state: State) -> State:
            keep = labelled if layer.index == decoder.depth - 1 else None
            hidden = layer(state["hidden"], self._attention_metadata(layer.index, full), keep=keep)
            if (tap := state.get(f"tap {layer.index}")) is not None:
                hidden = hidden + (keep(tap) if keep else tap).to(hidden.dtype)
            return {"hidden": hidden}

        due = {f"tap {index}": tap for index, tap in zip(indexes, taps, strict=False)}
        left = taps[len(indexes) : decoder.depth - indexes.start]
        return [self.layers({"hidden": hidden} | due, step)["hidden"], *left]

    def step(self, tokens: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Returns the logits after one more token of each answer. It needs the whole decoder.

        It reads nothing from the host, so a CUDA graph can capture it.
        """
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden, self._attention_metadata(layer.index, metadata))
        return self._head.logits(self._normed(hidden))

    def _attention_metadata(self, index: int, full: AttentionMetadata) -> AttentionMetadata:
        slides = index in self.decoder.sliding_window_layers
        return replace(full, window=self.decoder.sliding_window) if slides else full

    def loss(self, hidden: Tensor, pack: Pack, usable: Tensor) -> Tensor:
        """Returns this context-parallel rank's summed cross-entropy and label count, as `[2]`.

        `usable` is 1 for each sample whose media were read, and 0 for the others.
        """
        groups, device = self.groups, hidden.device
        targets = to_device(share(pack.targets, groups, groups.context), device)
        samples = to_device(share(pack.label_samples, groups, groups.context, fill=-1), device)
        weights = nn.functional.pad(usable.float(), (0, 1))[samples]  # padding takes the last, 0
        total = self._head.summed_loss(self._normed(hidden), targets, weights)
        return torch.stack([total, weights.sum()])

    def scores(self, hidden: Tensor, pack: Pack, per_token: PerToken | None) -> dict[str, Tensor]:
        """Returns `log_probs` and the results of `per_token`, each `[labels]` on every rank."""
        groups = self.groups
        targets = to_device(share(pack.targets, groups, groups.context), hidden.device)
        own = self._head.scores(self._normed(hidden), targets, per_token)
        return {name: gather_rows(own[name], groups.context)[: len(pack.targets)] for name in own}

    def logits(self, hidden: Tensor, pack: Pack) -> Tensor:
        """Returns the logits at the pack's labels, as `[labels, vocabulary]` on every rank."""
        own = self._head.logits(self._normed(hidden))
        return gather_rows(own, self.groups.context)[: len(pack.label_rows)]

    @property
    def _head(self) -> VocabParallelEmbedding:
        return self.embedding if self.tied else self.output

    def _normed(self, hidden: Tensor) -> Tensor:
        return self.final_norm(hidden.to(self._head.weight.dtype))
