"""Measures how much of a training update survives in 16 bits, to choose an export's dtype.

A step can move a weight by less than the gap between two bfloat16 numbers. Rounding then restores
the weight's value from before training.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from nemo_vlm.checkpoint.hf.finetuned import TunedWeights, WeightReader, part_of
from nemo_vlm.config.parts import PARTS, Part
from nemo_vlm.config.progress import progress
from nemo_vlm.planning.shapes import Shapes, is_token_table

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
SAFETENSORS_CODES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
_MIN_FRACTION_KEPT = 0.999
_HALF_DTYPES = ("bfloat16", "float16")
_CHUNK_SIZE = 2**17  # values compared at once, which is as many as stay in the cache


@dataclass(frozen=True)
class UpdateRetention:
    """The fraction of a training update that remains after rounding to each 16-bit dtype.

    Attributes:
        fractions: By dtype, `1 - |rounding error|² / |update|²` for the model part where that is
            lowest. It is None if rounding changes weights whose update is unknown.
    """

    fractions: dict[str, float | None]

    def keeps(self, dtype: str) -> bool:
        """Returns whether rounding to `dtype` keeps practically all of the update."""
        return dtype == "float32" or (self.fractions[dtype] or 0) >= _MIN_FRACTION_KEPT

    def describe(self, dtype: str) -> str:
        """Returns the fraction that `dtype` keeps as text, such as "all" or "97.5%"."""
        fraction = 1.0 if dtype == "float32" else self.fractions[dtype]
        if fraction is None:
            return "an unknown fraction"
        return "all" if fraction == 1 else f"{math.floor(fraction * 1e4) / 100:g}%"


def measure_retention(
    shapes: Shapes,
    read: Callable[[str], Tensor],
    before: dict[Part, WeightReader | None],
    new_ids: Sequence[int] = (),
) -> UpdateRetention:
    """Measures the fraction of the update that survives rounding to each 16-bit dtype.

    Args:
        shapes: The weights to measure.
        read: Returns a trained weight, given its name.
        before: Each part's weights before training, or None if they are unavailable. A randomly
            initialized part has no entry.
        new_ids: The tokens that training added. Their rows' update is unknown, and counts as none.
    """
    updates: dict[str, float] = defaultdict(float)
    errors: dict[tuple[str, str], float] = defaultdict(float)
    with progress("Measuring the update", len(shapes), "tensors") as advance:
        for name in shapes:
            part, weight = part_of(name), read(name)
            base = before.get(part)
            if weight.is_floating_point():
                start = base.read(name) if base and name in base.shapes else weight.new_zeros(())
                if start.ndim and is_token_table(name):
                    start = _with_new_rows_of(weight, start, new_ids)
                pairs = (t.flatten().split(_CHUNK_SIZE) for t in (weight, start.expand_as(weight)))
                for trained, initial in zip(*pairs, strict=True):
                    exact = trained.float()
                    updates[part] += _squared_distance(exact, initial)
                    for dtype in _HALF_DTYPES:
                        if (rounded := trained.to(getattr(torch, dtype))) is not trained:
                            errors[part, dtype] += _squared_distance(exact, rounded)
            advance(1)

    def fraction(part: Part, dtype: str) -> float | None:
        """Returns the fraction of a part's update that `dtype` keeps, or None if unknown."""
        error, update, base = errors[part, dtype], updates[part], before.get(part)
        if not error:
            return 1.0
        if part in before and base is None:
            return None
        if not update:  # nothing is lost, unless the base holds an earlier run's update
            is_unknown = isinstance(base, TunedWeights) or (part == "decoder" and new_ids)
            return None if is_unknown else 1.0
        return max(0.0, 1 - error / update)

    def lowest_fraction(dtype: str) -> float | None:
        """Returns the lowest kept fraction among the parts, or None if any is unknown."""
        known = [kept for part in PARTS if (kept := fraction(part, dtype)) is not None]
        return min(known) if len(known) == len(PARTS) else None

    return UpdateRetention({dtype: lowest_fraction(dtype) for dtype in _HALF_DTYPES})


def _with_new_rows_of(trained: Tensor, start: Tensor, new_ids: Sequence[int]) -> Tensor:
    """Returns the table `start`, with the trained rows of new tokens and of any that it lacks.

    Giving a token its first row is a large change, which would hide the loss of a small update.
    """
    if len(start) == len(trained) and not new_ids:
        return start
    result = torch.cat([start, trained[len(start) :]])
    result[list(new_ids)] = trained[list(new_ids)].to(result.dtype)
    return result


def _squared_distance(first: Tensor, second: Tensor) -> float:
    difference = first - second.float()
    return torch.dot(difference, difference).item()
