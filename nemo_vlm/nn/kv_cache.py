"""Caches the keys and values, or the recurrent states, that generation has computed so far.

A *store* is one tensor of the cache. Each token has a *row* in the key and value stores, and each
answer has a *slot* in the stores of recurrent states. A table lists each slot's rows, so answers
can share their prompt's rows and nothing is ever moved. Row 0 and slot 0 are scratch space, to
which the padding of a batch writes.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nemo_vlm.data.batching.pack import Boundaries, Ints
from nemo_vlm.parallel.mappings import to_device

TABLE = "table"  # names the `[slots, keys]` table among the stores


class KVCache:
    """Holds the stores, each of which is allocated when a layer first writes to it.

    Keys are cached after the Ulysses all-to-all, so a rank holds all rows of its shard of the
    heads.

    Args:
        has_addresses: Whether to keep an *address* for each store: a tensor with the store's
            pointer and row stride, which outlives the store. Kernels find a store through its
            address, so a CUDA graph stays valid when the cache is freed for a training step and
            allocated again.
    """

    def __init__(self, has_addresses: bool = False) -> None:
        self.has_addresses = has_addresses
        self.addresses: dict[Hashable, Tensor] = {}
        self.reset()

    def reset(self, rows: int = 1, slots: int = 1) -> None:
        """Frees the stores, and sets the sizes of the next ones."""
        self.rows, self.slots = rows, slots
        self.stores: dict[Hashable, Tensor] = {}

    def put(self, name: Hashable, store: Tensor) -> None:
        """Adds or replaces a store, and updates its address in place."""
        self.stores[name] = store
        if self.has_addresses:
            address = to_device(np.array([store.data_ptr(), store.stride(0)]), store.device)
            self.addresses.setdefault(name, address).copy_(address)

    def write(self, name: Hashable, length: int, index: Tensor, values: Tensor) -> None:
        """Writes `values` at `index` of a store. A new store gets `length` entries."""
        if name not in self.stores:
            self.put(name, values.new_empty(length, *values.shape[1:]))
            self.stores[name][0].zero_()
        self.stores[name].index_copy_(0, index, values)


@dataclass(frozen=True, eq=False)
class Prefill:
    """Where a pack of prompts writes its keys, values and states in the cache.

    With `past`, the pack holds more tokens for answers that are in the cache already, such as a
    tool's result. Sample i then continues `slots[i]`: it attends to the rows `past[i]` and to
    itself, and starts from that slot's recurrent states. Such a pack shares no prefixes, and its
    positions go on from those of the earlier tokens.
    """

    cache: KVCache
    rows: Tensor  # [tokens]
    slots: Tensor  # [answers]
    prompt_ends: Ints  # [answers]: the row in the pack of each prompt's last token
    past: Sequence[Ints] | None = None  # for each sample, the cache rows of its earlier tokens

    @classmethod
    def for_dummy_pack(cls, device: torch.device) -> "Prefill":
        """Returns a `Prefill` that writes a dummy pack's one token to a throwaway cache."""
        spare = torch.zeros(1, dtype=torch.int64, device=device)
        return cls(KVCache(), spare, spare, np.zeros(1, dtype=np.int64))

    def save_keys(self, layer: Hashable, key: Tensor, value: Tensor) -> None:
        """Stores the pack's `[tokens, kv_heads, head_size]` keys and values."""
        self.cache.write((layer, "key"), self.cache.rows, self.rows, key)
        self.cache.write((layer, "value"), self.cache.rows, self.rows, value)

    def keys_with_past(self, layer: Hashable) -> tuple[Tensor, Tensor, Boundaries]:
        """Returns a layer's stored keys and values, and which of them each sample attends to."""
        stores = self.cache.stores
        return stores[layer, "key"], stores[layer, "value"], self._boundaries_with_past

    @cached_property
    def _boundaries_with_past(self) -> Boundaries:
        assert self.past is not None
        new = np.split(self.rows.cpu().numpy(), self.prompt_ends[:-1] + 1)
        keys = [np.concatenate(rows) for rows in zip(self.past, new, strict=True)]
        return Boundaries.of([*map(len, new)], [*map(len, keys)], np.concatenate(keys))

    def past_states(self, name: Hashable) -> Tensor | None:
        """Returns the `[answers, ...]` states that the samples continue from, if they do."""
        return None if self.past is None else self.cache.stores[name].index_select(0, self.slots)

    def save_states(self, name: Hashable, states: Tensor) -> None:
        """Stores the `[answers, ...]` states that the answers start from."""
        self.cache.write(name, self.cache.slots, self.slots, states)
