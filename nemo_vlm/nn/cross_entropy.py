"""Computes a summed cross-entropy and its gradient in the same pass as the logits."""

from typing import Any

import torch
from torch import Tensor

from nemo_vlm.device.kernels import add_matmul
from nemo_vlm.nn.compiled import maybe_compile
from nemo_vlm.nn.matmul import weight_gradient
from nemo_vlm.parallel.groups import Group
from nemo_vlm.parallel.mappings import gather_rows


class SummedCrossEntropy(torch.autograd.Function):
    """Fuses the output layer with a summed cross-entropy, `chunk_size` labels at a time.

    The vocabulary is split over `group`, and `targets` count from this rank's first token. The
    forward pass also computes the gradients, which the backward pass only scales.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        targets: Tensor,
        loss_mask: Tensor,
        vocab_size: int,
        chunk_size: int,
        group: Group,
        compiles: bool,
        softcap: float | None = None,
    ) -> Tensor:
        total, grad_input = rows.new_zeros((), dtype=torch.float32), torch.empty_like(rows)
        grad_weight = grad_logits = last = None
        if weight.requires_grad and len(rows) > chunk_size:
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        for start in range(0, len(rows), chunk_size):
            if grad_weight is not None and grad_logits is not None:
                add_matmul(grad_weight[:vocab_size], grad_logits.T, rows[last])
            last, grad_logits = slice(start, start + chunk_size), None  # frees the last chunk's
            logits = capped(rows[last] @ weight[:vocab_size].T, softcap)
            losses, grad_logits = _losses(logits, targets[last], loss_mask[last], group, compiles)
            if softcap:
                torch.ops.aten.tanh_backward(
                    grad_logits, logits.div_(softcap), grad_input=grad_logits
                )
            del logits
            total += losses.sum()
            torch.mm(grad_logits, weight[:vocab_size], out=grad_input[last])
        # The last labels' matmul waits for the backward pass, which can add it to the buffer.
        deferred = (grad_logits, rows[last]) if weight.requires_grad else (None, None)
        ctx.save_for_backward(grad_input, grad_weight, *deferred)
        ctx.weight = weight
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_input, earlier, grad_logits, rows = ctx.saved_tensors
        grad_weight = None
        if grad_logits is not None:
            grad_weight = weight_gradient(ctx.weight, grad_logits, _times(rows, grad_output))
        if earlier is not None:
            (ctx.weight.main_grad if grad_weight is None else grad_weight).addcmul_(
                earlier, grad_output
            )
        return _times(grad_input, grad_output), grad_weight, *[None] * 7


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return (logits / softcap).tanh_() * softcap if softcap else logits


def _times(tensor: Tensor, grad_output: Tensor) -> Tensor:
    """Multiplies in fp32, as an fp16 loss scale may itself be too large for fp16."""
    return (tensor.float() * grad_output).to(tensor.dtype)


def _losses(
    logits: Tensor, targets: Tensor, loss_mask: Tensor, group: Group, compiles: bool
) -> tuple[Tensor, Tensor]:
    """Returns each label's masked loss, and their sum's gradient with respect to the logits."""
    columns = targets.clamp(0, logits.shape[1] - 1)[:, None]
    is_own = columns[:, 0] == targets
    own_targets = logits.gather(1, columns)[:, 0].float().where(is_own, 0)
    own_lse = maybe_compile(_logsumexp, compiles)(logits)
    by_rank = gather_rows(torch.stack([own_targets, own_lse])[None], group)
    target_logits, lse = by_rank[:, 0].sum(dim=0), by_rank[:, 1].logsumexp(dim=0)
    gradient = maybe_compile(_masked_softmax, compiles)(logits, lse, loss_mask)
    at_targets = ((target_logits - lse).expm1() * loss_mask).to(gradient.dtype)[:, None]
    gradient.scatter_(1, columns, at_targets.where(is_own[:, None], gradient.gather(1, columns)))
    return (lse - target_logits) * loss_mask, gradient


def _logsumexp(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(dim=1)


def _masked_softmax(logits: Tensor, lse: Tensor, loss_mask: Tensor) -> Tensor:
    return (logits - lse[:, None]).exp_().mul_(loss_mask[:, None]).to(logits.dtype)
