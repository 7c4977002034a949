"""The keys and values that generation has computed so far."""

from torch import Tensor, nn


class KVCache:
    """Each layer's rows, in the order in which they came. Boundaries pick a sample's own.

    It sits after the Ulysses exchange, so a rank holds every row of its share of the heads.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._stores: dict[nn.Module, Tensor] = {}
        self._lengths: dict[nn.Module, int] = {}

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Appends `[rows, kv_heads, head_size]` and returns all that the layer has stored."""
        if layer not in self._stores:
            self._stores[layer] = key.new_empty(2, self.capacity, *key.shape[1:])
        start = self._lengths.get(layer, 0)
        stop = self._lengths[layer] = start + len(key)
        store = self._stores[layer]
        store[0, start:stop], store[1, start:stop] = key, value
        return store[0, :stop], store[1, :stop]
