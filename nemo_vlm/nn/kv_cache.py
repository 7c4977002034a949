"""Caches the keys and values, or the recurrent states, that generation has computed so far."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

Recurrent = tuple[Tensor, ...]  # what a recurrent layer needs to go on from a row


class Newest(NamedTuple):
    """Holds, on the device, the cache rows of each answer's new token and of the keys it sees."""

    rows: Tensor  # [answers]: where in the cache its own key goes
    key_rows: Tensor  # [answers, keys], with its own last
    seen: Tensor  # [answers, keys]: False where the earliest are padding

    def within(self, window: int | None) -> tuple[Tensor, Tensor]:
        latest = slice(-window if window else 0, None)
        return self.key_rows[:, latest], self.seen[:, latest]


class KVCache:
    """Stores each layer's rows in the order in which they came. Boundaries pick a sample's own.

    It sits after the Ulysses exchange, so a rank holds every row of its shard of the heads.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._stores: dict[nn.Module, Tensor] = {}
        self._lengths: dict[nn.Module, int] = {}
        # By layer and row: the state after that row, and whether only one answer goes on from it.
        self._states: dict[nn.Module, dict[int, tuple[Recurrent, bool]]] = {}

    def suspend(self, layer: nn.Module, states: Mapping[int, Recurrent], once: bool) -> None:
        """Stores the states after some rows. With `once`, resuming from one forgets it."""
        self._states.setdefault(layer, {}).update({row: (states[row], once) for row in states})

    def resume(self, layer: nn.Module, rows: list[int]) -> list[Recurrent]:
        stored = self._states[layer]
        return [(stored.pop(row) if stored[row][1] else stored[row])[0] for row in rows]

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Appends `[rows, kv_heads, head_size]` and returns all that the layer has stored."""
        if layer not in self._stores:
            self._stores[layer] = key.new_empty(2, self.capacity, *key.shape[1:])
        start = self._lengths.get(layer, 0)
        stop = self._lengths[layer] = start + len(key)
        store = self._stores[layer]
        store[0, start:stop], store[1, start:stop] = key, value
        return store[0, :stop], store[1, :stop]

    def write(
        self, layer: nn.Module, rows: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Writes `rows` and returns the layer's whole, fixed-shape store. `advance` must follow."""
        keys, values = self._stores[layer]
        return keys.index_copy_(0, rows, key), values.index_copy_(0, rows, value)

    def advance(self, rows: int) -> None:
        self._lengths = {layer: length + rows for layer, length in self._lengths.items()}

    def keep(self, rows: Tensor, capacity: int) -> None:
        """Moves these rows to the front and forgets the others. It never shrinks."""
        self.capacity = max(self.capacity, capacity)
        places = {row: place for place, row in enumerate(rows.tolist())} if self._states else {}
        for layer, states in self._states.items():
            self._states[layer] = {places[row]: states[row] for row in states if row in places}
        for layer, store in self._stores.items():
            kept = store[:, rows]
            if store.shape[1] < self.capacity:
                store = self._stores[layer] = store.new_empty(2, self.capacity, *store.shape[2:])
            store[:, : len(rows)], self._lengths[layer] = kept, len(rows)
