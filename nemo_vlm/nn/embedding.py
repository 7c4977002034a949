"""Defines the embedding and output table, whose rows are sharded among tensor-parallel ranks."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_vlm.config.errors import require
from nemo_vlm.data.batching.pack import shard_rows
from nemo_vlm.nn.cross_entropy import (
    Softmax,
    SummedCrossEntropy,
    TokenLogProbs,
    apply_softcap,
    apply_temperature,
)
from nemo_vlm.nn.matmul import has_main_grad, linear
from nemo_vlm.nn.new_rows import NewRows
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel.mappings import enter_tensor_region, leave_tensor_region
from nemo_vlm.parallel.sharding import ShardedParameter
from nemo_vlm.planning.layers import LOGITS_AT_ONCE

PerToken = Callable[..., Mapping[str, Tensor]]  # as `Objective.per_token`


class LazyLogits(NamedTuple):
    """An output layer and its `[labels, width]` inputs, from which to compute logits in chunks."""

    head: "VocabParallelEmbedding"
    rows: Tensor


class Lookup(torch.autograd.Function):
    """Looks up rows and adds their gradient to DDP's buffer, with no table-sized temporary."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, local_ids: Tensor) -> Tensor:
        ctx.table, ctx.local_ids = table, local_ids
        return F.embedding(local_ids, table)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.table.main_grad.index_add_(0, ctx.local_ids, gradient.float())
        return None, None


def _look_up(table: Tensor, local_ids: Tensor) -> Tensor:
    """Returns the table's rows at `[tokens]` ids."""
    return Lookup.apply(table, local_ids) if has_main_grad(table) else F.embedding(local_ids, table)


class VocabParallelEmbedding(tensor_parallel.VocabParallelEmbedding):
    """A token embedding or output layer, sharded by vocabulary across tensor-parallel ranks.

    Args:
        size: The vocabulary size. It is padded to a multiple of the number of ranks.
        width: The hidden size.
        std: The standard deviation of the initial weights.
        setup: The run's process groups, dtype and options.
        softcap: The logit soft-capping value, if any.
    """

    def __init__(
        self, size: int, width: int, std: float, setup: ModelSetup, softcap: float | None = None
    ) -> None:
        group = setup.groups.tensor
        super().__init__(
            -(-size // group.size()) * group.size(),
            width,
            init_method=None,
            reduce_scatter_embeddings=setup.groups.sequence_parallel,
            config=setup.linear_config,
            tp_group=group,
        )
        nn.init.zeros_(self.weight)
        self.size, self.std, self.groups = size, std, setup.groups
        self.use_compile, self.softcap = setup.use_compile, softcap
        self.new_rows = (
            NewRows(setup.new_rows, self._vocab_range, width, setup) if setup.new_rows else None
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Embeds a context-parallel rank's `[tokens]` as this rank's `[rows, width]`."""
        local_vocab = self._vocab_range
        local_ids = tokens
        if is_sharded := self.groups.tensor.size() > 1:
            local_ids = (tokens - local_vocab.start).clamp(0, len(self.weight) - 1)
        rows = _look_up(self.weight, local_ids)
        if self.new_rows:
            slots, is_new = self.new_rows.find(local_ids)
            rows = _look_up(self.new_rows.weight, slots).where(is_new[:, None], rows)
        if is_sharded:
            rows = rows.where(
                ((tokens >= local_vocab.start) & (tokens < local_vocab.stop))[:, None], 0
            )
        return leave_tensor_region(rows, self.groups)

    def logits(self, rows: Tensor) -> Tensor:
        """Projects this rank's `[rows, width]` to its context-parallel rank's `[tokens, size]`."""
        return self._gathered_logits(enter_tensor_region(rows, self.groups))

    def _gathered_logits(self, rows: Tensor) -> Tensor:
        """Returns the logits of the whole vocabulary, all-gathered and without padding."""
        local = linear(rows, self.weight)
        if self.new_rows:
            local = self.new_rows.local.replace_logits(local, rows)
        local = apply_softcap(local, self.softcap)
        gathered = tensor_parallel.gather_from_tensor_model_parallel_region(
            local, self.groups.tensor
        )
        return gathered[:, : self.size]

    def summed_loss(self, rows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Returns the weighted sum of `losses`, without recomputing logits for the gradient."""
        if not torch.is_grad_enabled():
            return (self.losses(rows, targets) * weights).sum()
        rows, targets = enter_tensor_region(rows, self.groups), targets - self._vocab_range.start
        return SummedCrossEntropy.apply(
            rows, self.weight, targets, weights, self._softmax(), *self._local_new_rows
        )

    def _softmax(self, temperature: float = 1) -> Softmax:
        """Returns the settings of a softmax over this rank's vocabulary shard."""
        sizes = len(self._vocab_range), self._chunk_size
        return Softmax(*sizes, self.groups.tensor, self.use_compile, self.softcap, temperature)

    @property
    def _local_new_rows(self) -> tuple[Tensor, ...]:
        """The fields of this rank's `LocalRows`, or nothing if the table has no new rows."""
        return self.new_rows.local if self.new_rows else ()

    @property
    def _vocab_range(self) -> range:
        """The token ids in this rank's vocabulary shard."""
        return shard_rows(self.size, self.groups.tensor.rank(), self.groups.tensor.size())

    @property
    def _chunk_size(self) -> int:
        """The number of tokens whose logits are computed at once."""
        return max(LOGITS_AT_ONCE[self.weight.device.type] // len(self.weight), 1)

    def losses(self, rows: Tensor, targets: Tensor, temperature: float = 1) -> Tensor:
        """Returns the cross-entropy of each of a context-parallel rank's `[targets]`, in fp32."""
        rows, targets = enter_tensor_region(rows, self.groups), targets - self._vocab_range.start
        return -TokenLogProbs.apply(
            rows, self.weight, targets, self._softmax(temperature), *self._local_new_rows
        )

    def token_log_probs(
        self,
        rows: Tensor,
        targets: Tensor,
        per_token: PerToken | None,
        temperature: float = 1,
        teacher: LazyLogits | None = None,
    ) -> dict[str, Tensor]:
        """Returns the targets' `log_probs` and the results of `per_token`, each `[labels]`.

        Args:
            rows: This rank's `[rows, width]` hidden states at the labels.
            targets: The context-parallel rank's `[labels]` token ids.
            per_token: Called with each chunk's full logits, its targets, and the teacher's logits
                if there is a teacher. None skips gathering the logits.
            temperature: Divides this model's logits, but not the teacher's.
            teacher: The teacher's output layer and hidden states, for distillation.
        """
        if per_token is None:
            return {"log_probs": -self.losses(rows, targets, temperature)}

        def score(rows: Tensor, targets: Tensor, *teacher_hidden: Tensor) -> dict[str, Tensor]:
            """Runs the objective's `per_token` on the full logits of one chunk of tokens."""
            logits = apply_temperature(self._gathered_logits(rows).float(), temperature)
            teacher_logits = (
                [teacher.head._gathered_logits(*teacher_hidden).float()] if teacher else []
            )
            results = per_token(logits, targets, *teacher_logits)
            require(
                isinstance(results, Mapping)
                and all(
                    getattr(value, "shape", ())[:1] == targets.shape for value in results.values()
                ),
                "The objective's per_token must return a dict of tensors with one value per token.",
            )
            values = {name: value.float() for name, value in results.items()}
            return values | {"log_probs": -F.cross_entropy(logits, targets, reduction="none")}

        teacher_hidden = [enter_tensor_region(teacher.rows, self.groups)] if teacher else []
        return self._in_chunks(score, rows, targets, *teacher_hidden)

    def _in_chunks(self, function: PerToken, rows: Tensor, *others: Tensor) -> dict[str, Tensor]:
        """Applies `function` to a few labels at a time, and recomputes it in the backward pass."""
        rows = enter_tensor_region(rows, self.groups)
        chunk_size = -(-self._chunk_size // self.groups.tensor.size())
        if len(rows) <= chunk_size:
            return dict(function(rows, *others))
        chunks = zip(*(tensor.split(chunk_size) for tensor in (rows, *others)), strict=True)
        parts = [checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        yield ShardedParameter.split(
            self.weight, {f"{path}.weight": self.size}, 0, self.groups.tensor, self.std
        )
        if self.new_rows:
            yield self.new_rows.describe(path, self.std)
