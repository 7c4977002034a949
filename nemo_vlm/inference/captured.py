"""Runs decoding steps as CUDA graphs, as a token's kernels take longer to launch than to run."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nemo_vlm.config.layers import AttentionSpec, MLPSpec
from nemo_vlm.data.pack import Pack
from nemo_vlm.models.fillers import FILLER
from nemo_vlm.models.model import Model
from nemo_vlm.nn.attention import AttentionMetadata
from nemo_vlm.nn.kv_cache import KVCache, Newest
from nemo_vlm.nn.packed_attention import padded_keys
from nemo_vlm.nn.rotary import Rotation, text_rotation
from nemo_vlm.parallel.mappings import to_device

_KEYS_STEP = 256
_MOST_GRAPHS = 8  # each holds the memory of its step


def can_capture(model: Model) -> bool:
    """Returns whether a CUDA graph can replay a step. Other layers may need host-side data."""
    setup, run = model.setup, model.run
    is_ours = all(type(spec) in (AttentionSpec, MLPSpec) for spec in run.model.decoder.sublayers)
    is_unsharded = run.strategy.ranks_per_replica == 1
    return setup.compiles and setup.device.type == "cuda" and is_unsharded and is_ours


class CapturedSteps:
    """Replays decoding steps. Graphs have fixed shapes, so batch and key lengths are bucketed."""

    def __init__(self, model: Model, cache: KVCache) -> None:
        (chunk,) = model.bare_chunks
        assert chunk.decoder is not None
        self.decoder, self.cache, self.device = chunk.decoder, cache, model.setup.device
        self._graphs: dict[tuple[int, int], Callable[..., Tensor]] = {}
        self._capacity = 0  # of the cache that the graphs point into

    @torch.no_grad()
    def logits(self, pack: Pack) -> Tensor:
        """Returns the logits for a pack of one token per answer. The next call overwrites them."""
        if self._capacity != self.cache.capacity:
            self._graphs, self._capacity = {}, self.cache.capacity
        count, longest = len(pack.tokens), int(pack.boundaries.key_lengths.max())
        shape = max(1 << (count - 1).bit_length(), 2), longest + -longest % _KEYS_STEP
        repeated = np.arange(shape[0]).clip(max=count - 1)  # padding repeats the last answer
        key_rows, seen = (array[repeated] for array in padded_keys(pack.boundaries, shape[1]))
        rows = key_rows[:, -1].copy()
        rows[count:] = self._capacity - 1  # padding writes to a row that no answer reaches
        rotation = text_rotation(pack.positions.T[repeated], self.decoder.decoder, self.device)
        arrays = pack.tokens[repeated], rows, key_rows, seen
        inputs = rotation.cos, rotation.sin, *(to_device(array, self.device) for array in arrays)
        if shape not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[shape] = capture(self._step, inputs)
        self.cache.advance(count)
        return self._graphs[shape](*inputs)[:count]

    def _step(self, cos: Tensor, sin: Tensor, tokens: Tensor, *newest: Tensor) -> Tensor:
        metadata = AttentionMetadata(
            FILLER.boundaries, Rotation(cos, sin), True, None, self.cache, Newest(*newest)
        )
        return self.decoder.step(tokens, metadata)


def capture(function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Callable[..., Tensor]:
    function(*inputs)  # warm-up: compiles, and lets libraries allocate their workspaces
    graph = torch.cuda.CUDAGraph()
    # This first frees what training left cached. Other threads may wait for copies meanwhile.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = function(*inputs)

    def replay(*given: Tensor) -> Tensor:
        for fixed, tensor in zip(inputs, given, strict=True):
            fixed.copy_(tensor)
        graph.replay()
        return output

    return replay
