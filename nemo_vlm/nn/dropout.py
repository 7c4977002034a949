"""Applies dropout whose masks match only on ranks that hold the same activations."""

from contextlib import AbstractContextManager, nullcontext

import torch.nn.functional as F
from megatron.core.tensor_parallel import get_cuda_rng_tracker, model_parallel_cuda_manual_seed
from torch import Tensor

from nemo_vlm.nn.weights import derived_seed
from nemo_vlm.parallel.groups import Groups


def seed_dropout(seed: int, groups: Groups) -> None:
    """Seeds megatron-core's generators from `seed` and this rank's place in the layout."""
    place = (groups.data.rank(), groups.pipeline.rank(), groups.rows.rank())
    # A CPU generator reads only 32 bits, and megatron-core adds small offsets.
    model_parallel_cuda_manual_seed(derived_seed(seed, *place) % 2**31)


def own_randomness(groups: Groups) -> AbstractContextManager[None]:
    """Gives each tensor-parallel rank its own masks, for activations split by head or column."""
    return get_cuda_rng_tracker().fork() if groups.tensor.size() > 1 else nullcontext()


def tensor_parallel_dropout(columns: Tensor, rate: float, training: bool, groups: Groups) -> Tensor:
    if not (rate and training):
        return columns
    with own_randomness(groups):
        return F.dropout(columns, rate)
