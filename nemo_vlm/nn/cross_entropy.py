"""Computes a summed cross-entropy and its gradient in the same pass as the logits."""

from typing import Any

import torch
from torch import Tensor

from nemo_vlm.device.kernels import add_matmul
from nemo_vlm.nn.compiled import region
from nemo_vlm.nn.matmul import weight_gradient
from nemo_vlm.parallel.groups import Group
from nemo_vlm.parallel.mappings import gather_rows


class SummedCrossEntropy(torch.autograd.Function):
    """Sums the cross-entropy of `rows @ table[:size].T`, with the vocabulary split over `group`.

    `targets` count from this rank's first token, and each loss is multiplied by its `weights`.
    The labels go `at_once` at a time. The backward pass needs only the sum's own gradient, a
    single number, to finish what this pass has made.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        table: Tensor,
        targets: Tensor,
        weights: Tensor,
        size: int,
        at_once: int,
        group: Group,
        compiles: bool,
    ) -> Tensor:
        total, of_rows = rows.new_zeros((), dtype=torch.float32), torch.empty_like(rows)
        of_table = of_logits = last = None
        if table.requires_grad and len(rows) > at_once:
            of_table = torch.zeros_like(table, dtype=torch.float32)
        for start in range(0, len(rows), at_once):
            if of_table is not None and of_logits is not None:
                add_matmul(of_table[:size], of_logits.T, rows[last])
            last, of_logits = slice(start, start + at_once), None  # which frees the earlier ones
            losses, of_logits = _losses(
                rows[last] @ table[:size].T, targets[last], weights[last], group, compiles
            )
            total += losses.sum()
            torch.mm(of_logits, table[:size], out=of_rows[last])
        # The last labels' matmul waits for the backward pass, which can add it to the buffer.
        waiting = (of_logits, rows[last]) if table.requires_grad else (None, None)
        ctx.save_for_backward(of_rows, of_table, *waiting)
        ctx.table = table
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        of_rows, earlier, of_logits, rows = ctx.saved_tensors
        of_table = None
        if of_logits is not None:
            of_table = weight_gradient(ctx.table, of_logits, _times(rows, factor))
        if earlier is not None:
            (ctx.table.main_grad if of_table is None else of_table).addcmul_(earlier, factor)
        return _times(of_rows, factor), of_table, *[None] * 6


def _times(tensor: Tensor, factor: Tensor) -> Tensor:
    """Multiplies in fp32, as an fp16 loss scale may itself be too large for fp16."""
    return (tensor.float() * factor).to(tensor.dtype)


def _losses(
    logits: Tensor, targets: Tensor, weights: Tensor, group: Group, compiles: bool
) -> tuple[Tensor, Tensor]:
    """Returns each label's weighted loss, and their sum's gradient with respect to the logits."""
    columns = targets.clamp(0, logits.shape[1] - 1)[:, None]
    is_own = columns[:, 0] == targets
    own_scores = logits.gather(1, columns)[:, 0].float().where(is_own, 0)
    own_totals = region(_log_totals, compiles)(logits)
    by_rank = gather_rows(torch.stack([own_scores, own_totals])[None], group)
    scores, totals = by_rank[:, 0].sum(dim=0), by_rank[:, 1].logsumexp(dim=0)
    gradient = region(_weighted_shares, compiles)(logits, totals, weights)
    at_targets = ((scores - totals).expm1() * weights).to(gradient.dtype)[:, None]
    gradient.scatter_(1, columns, at_targets.where(is_own[:, None], gradient.gather(1, columns)))
    return (totals - scores) * weights, gradient


def _log_totals(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(dim=1)


def _weighted_shares(logits: Tensor, totals: Tensor, weights: Tensor) -> Tensor:
    return (logits - totals[:, None]).exp_().mul_(weights[:, None]).to(logits.dtype)
