"""Makes a transformers decoder attend within the segments of a pack.

The model still decides what each token sees. It describes a sliding window, a chunk or an image's
two-way attention as a mask function, which is evaluated here for one segment at a time.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from nemo_vlm.config.model import AttentionBackend
from nemo_vlm.data.batching.pack import Boundaries
from nemo_vlm.nn.attention.packed import attend
from nemo_vlm.parallel.mappings import to_device

_PACKED = {"sdpa": "packed_sdpa", "eager": "packed_eager"}  # by the implementation they extend


@dataclass(frozen=True)
class MaskRule:
    """Says which keys a query sees, as the model described it to transformers' mask builder."""

    function: Any
    use_vmap: bool
    window: int | None
    device: torch.device

    def evaluate(self, queries: int, earlier: int) -> Tensor:
        """Returns the `[1, 1, queries, earlier + queries]` mask of queries after `earlier` keys."""
        options: dict[str, Any] = {"use_vmap": self.use_vmap, "allow_is_causal_skip": False}
        mask: Any = sdpa_mask(
            1, queries, earlier + queries, earlier, 0, self.function, device=self.device, **options
        )
        return mask

    def evaluate_alone(self, queries: int, earlier: int) -> Tensor:
        """Like `evaluate`, for a rule that was made for the queries without the earlier keys."""
        positions = torch.arange(earlier + queries, device=self.device)
        distances = positions[earlier:, None] - positions[:earlier]
        sees_earlier = distances < (self.window or earlier + queries)
        return torch.cat([sees_earlier[None, None], self.evaluate(queries, 0)], dim=-1)


@dataclass(frozen=True, eq=False)
class PackMask:
    """Takes the place of a decoder's attention mask.

    Attributes:
        boundaries: The pack's segments.
        backend: The kernel for plain causal attention.
        rules: A rule for each segment, or none until the decoder has made one.
        made_alone: Whether each rule was made for its segment as if nothing came before it.
    """

    boundaries: Boundaries
    backend: AttentionBackend
    rules: Sequence[MaskRule] = ()
    made_alone: bool = True

    ndim = 4  # transformers reads this and `shape` before it passes a finished mask on

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, 1, int(self.boundaries.cu_seqlens_q[-1]), int(self.boundaries.cu_seqlens_k[-1])

    def as_padding_mask(self, length: int, device: torch.device) -> Tensor:
        """Returns a mask of `length` real tokens, which takes this object to `_make_mask`."""
        carrier = torch.ones(1, length, dtype=torch.bool, device=device)
        vars(carrier)["pack_mask"] = self
        return carrier

    @cached_property
    def is_causal(self) -> bool:
        return all(rule.function is causal_mask_function for rule in self.rules)

    @cached_property
    def masks(self) -> list[Tensor]:
        """Each segment's `[1, 1, queries, keys]` mask, which all layers of one kind share."""
        evaluate = MaskRule.evaluate_alone if self.made_alone else MaskRule.evaluate
        lengths = self.boundaries.query_lengths.tolist(), self.boundaries.key_lengths.tolist()
        return [
            evaluate(rule, queries, keys - queries)
            for rule, queries, keys in zip(self.rules, *lengths, strict=True)
        ]


def _make_mask(
    mask_function: Any = causal_mask_function,
    attention_mask: Any = None,
    use_vmap: bool = False,
    local_size: int | None = None,
    device: Any = None,
    **_: Any,
) -> MaskRule | PackMask:
    """Stands in for transformers' mask builder, and returns a description instead of a tensor."""
    if isinstance(attention_mask, PackMask):
        return attention_mask
    rule = MaskRule(mask_function, use_vmap, local_size, device)
    if (mask := getattr(attention_mask, "pack_mask", None)) is None:
        return rule
    return replace(mask, rules=[rule] * len(mask.boundaries.query_lengths), made_alone=False)


def _attend(
    is_eager: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attends over `[1, heads, rows, head_size]`, and returns `[1, rows, heads, head_size]`."""
    plain: Any = sdpa_attention_forward
    if is_eager:  # each model defines its own, with its soft cap or attention sinks
        plain = sys.modules[type(module).__module__].eager_attention_forward
    mask = args[0] if args else kwargs.pop("attention_mask", None)
    if not isinstance(mask, PackMask):
        return plain(module, query, key, value, mask, *args[1:], **kwargs)
    bounds = mask.boundaries
    has_extras = any(kwargs.get(name) is not None for name in ("softcap", "position_bias"))
    if mask.is_causal and not (is_eager or has_extras) and query.shape[3] == value.shape[3]:
        q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        scale = kwargs.get("scaling")
        return attend(q, k, v, bounds, causal=True, scale=scale, backend=mask.backend)[None], None
    if bounds.key_rows is not None:
        key_rows = to_device(bounds.key_rows, key.device)
        key, value = key.index_select(2, key_rows), value.index_select(2, key_rows)
    # A sliding window's cache, which only a lone segment has, holds just the newest keys.
    key_lengths = bounds.key_lengths.tolist() if len(mask.masks) > 1 else [key.shape[2]]
    queries = query.split(bounds.query_lengths.tolist(), dim=2)
    keys, values = key.split(key_lengths, dim=2), value.split(key_lengths, dim=2)
    results = []
    for q, k, v, visible in zip(queries, keys, values, mask.masks, strict=True):
        visible = visible[..., -k.shape[2] :]
        if is_eager:
            visible = torch.where(visible, q.new_zeros(()), torch.finfo(q.dtype).min)
        results.append(plain(module, q, k, v, visible, *args[1:], **kwargs)[0])
    return torch.cat(results, dim=1), None


for _original, _name in _PACKED.items():
    AttentionInterface.register(_name, partial(_attend, _original == "eager"))
    AttentionMaskInterface.register(_name, _make_mask)


@contextmanager
def attention_implementations(names: Iterable[tuple[Any, str]]) -> Iterator[None]:
    """Sets the attention implementation of each `(config, name)`, but not of its sub-configs."""
    changes = list(names)
    before = [(config, config._attn_implementation) for config, _ in changes]
    try:
        for config, name in changes:
            config._attn_implementation_internal = name
        yield
    finally:
        for config, name in before:
            config._attn_implementation_internal = name


def packed_attention(*configs: Any) -> Any:
    """Returns a context in which the modules that have these configs take a `PackMask`."""
    return attention_implementations((each, _PACKED[each._attn_implementation]) for each in configs)
