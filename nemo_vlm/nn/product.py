"""A linear layer's product, arranged for the few rows that generation has."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 8


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of `[rows, inputs]`.

    On a few rows a CPU's BLAS spends its time repacking the weight, or uses one thread. With the
    weight on the left, in a block for each thread, it does neither.
    """
    if rows.is_cuda or torch.is_grad_enabled() or not 0 < len(rows) <= _FEW_ROWS:
        return F.linear(rows, weight, bias)
    blocks = math.gcd(torch.get_num_threads(), len(weight))
    columns = torch.bmm(weight.unflatten(0, (blocks, -1)), rows.T.expand(blocks, -1, -1))
    result = columns.flatten(0, 1).T.clone(memory_format=torch.contiguous_format)
    return result if bias is None else result.add_(bias)
