"""The one tensor that passes between pipeline stages.

megatron-core follows the gradient of only one, so the deepstack taps travel joined to the hidden
state. So does the word on which samples' media could be read, which only the first stage knows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def bundle(tensors: list[Tensor], usable: Tensor, dtype: torch.dtype) -> Tensor:
    """Tensors `[rows, width]` and `[samples]`, as `[tensors, rows + a few, width]`."""
    tensors = tensors or [usable.new_zeros(0, 1)]
    width = tensors[0].shape[1]
    flags = F.pad(usable, (0, _flag_rows(len(usable), width) * width - len(usable))).view(-1, width)
    rows = [block.to(dtype) for tensor in tensors for block in (tensor, flags)]
    return torch.cat(rows).view(len(tensors), -1, width)


def unbundle(joined: Tensor, samples: int) -> tuple[list[Tensor], Tensor]:
    rows = joined.shape[1] - _flag_rows(samples, joined.shape[2])
    usable = joined.detach()[0, rows:].flatten()[:samples]
    return list(joined[:, :rows].unbind()) if rows else [], usable


def _flag_rows(samples: int, width: int) -> int:
    return samples // width + 1
