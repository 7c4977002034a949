"""Fuses the output layer with the cross-entropy, so that fp32 logits are never stored."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_vlm.nn.compiled import call_on_rows
from nemo_vlm.nn.matmul import has_main_grad, weight_gradient
from nemo_vlm.nn.new_rows import LocalRows
from nemo_vlm.parallel.device import onednn
from nemo_vlm.parallel.device.kernels import add_matmul
from nemo_vlm.parallel.groups import ProcessGroup
from nemo_vlm.parallel.mappings import gather_rows


class Softmax(NamedTuple):
    """Computes a softmax over a vocabulary that is sharded among the ranks of `group`."""

    vocab_size: int  # on this rank, without padding. Targets count from its first token.
    chunk_size: int  # the most labels whose logits are in memory at once
    group: ProcessGroup
    use_compile: bool
    softcap: float | None = None
    temperature: float = 1

    def chunks(self, num_labels: int) -> list[slice]:
        """Returns the slices of labels whose logits are computed together."""
        return [slice(i, i + self.chunk_size) for i in range(0, num_labels, self.chunk_size)]

    def logits(self, rows: Tensor, weight: Tensor, new: LocalRows | None = None) -> Tensor:
        """Projects `[labels, width]` to this rank's `[labels, vocab_size]` soft-capped logits."""
        logits = onednn.linear(rows, weight[: self.vocab_size])
        return apply_softcap(new.replace_logits(logits, rows) if new else logits, self.softcap)

    def backward(
        self,
        grad_logits: Tensor,
        rows: Tensor,
        weight: Tensor,
        new: LocalRows | None,
        grad_new: Tensor | None,
        out: Tensor,
    ) -> None:
        """Writes the gradient of `rows` into `out`, and adds that of any new rows to `grad_new`."""
        if new is None or grad_new is None:
            torch.mm(grad_logits, weight[: self.vocab_size], out=out)
        else:
            through_new_rows = new.backward(grad_logits, rows, grad_new)
            torch.addmm(through_new_rows, grad_logits, weight[: self.vocab_size], out=out)

    def log_probs(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the targets' log-probabilities and the log-sum-exp, each `[labels]` in fp32."""
        columns, is_local = self._columns(targets)
        target_logits = (
            logits.gather(1, columns).float().where(is_local, 0)[:, 0] / self.temperature
        )
        local_lse = call_on_rows(_logsumexp, self.use_compile, logits, self.temperature)
        by_rank = gather_rows(torch.stack([target_logits, local_lse])[None], self.group)
        lse = by_rank[:, 1].logsumexp(dim=0)
        return by_rank[:, 0].sum(dim=0) - lse, lse

    def gradient(
        self, logits: Tensor, targets: Tensor, log_probs: Tensor, lse: Tensor, weights: Tensor
    ) -> Tensor:
        """Returns the gradient of `-(weights * log_probs).sum()` for the uncapped logits."""
        (columns, is_local), weights = self._columns(targets), weights / self.temperature
        result = call_on_rows(_softmax, self.use_compile, logits, lse, weights, self.temperature)
        at_targets = (log_probs.expm1() * weights).to(result.dtype)[:, None]
        result.scatter_(1, columns, at_targets.where(is_local, result.gather(1, columns)))
        if self.softcap:
            torch.ops.aten.tanh_backward(result, logits / self.softcap, grad_input=result)
        return result

    def _columns(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each target's column, clamped to this rank's shard, and whether it is local."""
        columns = targets.clamp(0, self.vocab_size - 1)
        return columns[:, None], (columns == targets)[:, None]


class TokenLogProbs(torch.autograd.Function):
    """Computes the targets' `[labels]` log-probabilities from `[labels, width]` hidden states.

    The backward pass recomputes the logits chunk by chunk, unless there is only one chunk.
    `new_rows`, if given, are the fields of a `LocalRows`.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, targets: Tensor, softmax: Softmax, *new_rows: Tensor
    ) -> Any:
        chunks, results = softmax.chunks(len(rows)), []
        new = LocalRows(*new_rows) if new_rows else None
        kept_logits = softmax.logits(rows, weight, new) if len(chunks) == 1 else None
        for chunk in chunks:
            logits = (
                softmax.logits(rows[chunk], weight, new) if kept_logits is None else kept_logits
            )
            results.append(softmax.log_probs(logits, targets[chunk]))
            del logits
        log_probs, lse = map(torch.cat, zip(*results, strict=True))
        ctx.save_for_backward(rows, kept_logits, targets, log_probs, lse)
        ctx.weight, ctx.softmax, ctx.new = weight, softmax, new
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (rows, kept_logits, *per_label), weight, softmax = (
            ctx.saved_tensors,
            ctx.weight,
            ctx.softmax,
        )
        grad_input, grad_weight = torch.empty_like(rows), None
        grad_new = _zero_gradient(new := ctx.new)
        if accumulates := has_main_grad(weight):
            grad_weight = weight.main_grad
        elif weight.requires_grad:
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        for chunk in softmax.chunks(len(rows)):
            logits = (
                softmax.logits(rows[chunk], weight, new) if kept_logits is None else kept_logits
            )
            grad_logits = softmax.gradient(logits, *(t[chunk] for t in (*per_label, -grad_output)))
            softmax.backward(grad_logits, rows[chunk], weight, new, grad_new, grad_input[chunk])
            if grad_weight is not None:
                add_matmul(grad_weight[: softmax.vocab_size], grad_logits.T, rows[chunk])
            del logits, grad_logits
        return grad_input, None if accumulates else grad_weight, None, None, None, grad_new


class SummedCrossEntropy(torch.autograd.Function):
    """Computes the masked sum of the targets' cross-entropies.

    The forward pass also computes the gradients, so the logits are computed only once. The backward
    pass just scales those gradients. `new_rows`, if given, are the fields of a `LocalRows`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        targets: Tensor,
        loss_mask: Tensor,
        softmax: Softmax,
        *new_rows: Tensor,
    ) -> Tensor:
        total, grad_input = rows.new_zeros((), dtype=torch.float32), torch.empty_like(rows)
        chunks, vocab_size = softmax.chunks(len(rows)), softmax.vocab_size
        grad_weight = grad_logits = last = None
        grad_new = _zero_gradient(new := LocalRows(*new_rows) if new_rows else None)
        if weight.requires_grad and len(chunks) > 1:
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        for chunk in chunks:
            if grad_weight is not None and grad_logits is not None:
                add_matmul(grad_weight[:vocab_size], grad_logits.T, rows[last])
            last, grad_logits = chunk, None  # frees the previous chunk's gradient
            logits = softmax.logits(rows[chunk], weight, new)
            log_probs, lse = softmax.log_probs(logits, targets[chunk])
            grad_logits = softmax.gradient(logits, targets[chunk], log_probs, lse, loss_mask[chunk])
            del logits
            total -= (log_probs * loss_mask[chunk]).sum()
            softmax.backward(grad_logits, rows[chunk], weight, new, grad_new, grad_input[chunk])
        # Defer the last chunk's weight gradient to the backward pass, which can accumulate it
        # straight into DDP's buffer.
        deferred = (grad_logits, rows[last]) if weight.requires_grad else (None, None)
        ctx.save_for_backward(grad_input, grad_new, grad_weight, *deferred)
        ctx.weight = weight
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_input, grad_new, earlier_chunks, grad_logits, rows = ctx.saved_tensors
        grad_weight = None
        if grad_logits is not None:
            grad_weight = weight_gradient(
                ctx.weight, grad_logits, _scale_in_fp32(rows, grad_output)
            )
        if earlier_chunks is not None:
            (ctx.weight.main_grad if grad_weight is None else grad_weight).addcmul_(
                earlier_chunks, grad_output
            )
        grad_new = None if grad_new is None else grad_new * grad_output
        return _scale_in_fp32(grad_input, grad_output), grad_weight, *[None] * 4, grad_new


def _zero_gradient(new: LocalRows | None) -> Tensor | None:
    """Returns fp32 zeros in which to sum the gradient of the new rows, if there are any."""
    return torch.zeros_like(new.weight, dtype=torch.float32) if new else None


def apply_softcap(logits: Tensor, softcap: float | None) -> Tensor:
    """Applies logit soft-capping, `softcap * tanh(logits / softcap)`, if `softcap` is set."""
    return (logits / softcap).tanh_() * softcap if softcap else logits


def _scale_in_fp32(tensor: Tensor, grad_output: Tensor) -> Tensor:
    """Multiplies in fp32, as an fp16 loss scale may itself be too large for fp16."""
    return (tensor.float() * grad_output).to(tensor.dtype)


def apply_temperature(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits.float() / temperature


def _logsumexp(logits: Tensor, temperature: float) -> Tensor:
    """Returns each row's log-sum-exp in fp32, after applying the temperature."""
    return apply_temperature(logits, temperature).float().logsumexp(dim=1)


def _softmax(logits: Tensor, lse: Tensor, weights: Tensor, temperature: float) -> Tensor:
    """Returns the probabilities, with each row multiplied by its weight."""
    scaled = apply_temperature(logits, temperature)
    return (scaled - lse[:, None]).exp_().mul_(weights[:, None]).to(logits.dtype)
