"""Turns a transformers model's outputs at the labels into losses and log-probabilities."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_vlm.data.batching.pack import Pack
from nemo_vlm.nn.cross_entropy import apply_temperature
from nemo_vlm.nn.embedding import LazyLogits, PerToken, VocabParallelEmbedding
from nemo_vlm.parallel.groups import ProcessGroups
from nemo_vlm.parallel.mappings import to_device


class FusedTable(VocabParallelEmbedding):
    """Our fused output layer and loss, on a weight that the transformers model owns."""

    def __init__(self, weight: Tensor, softcap: float | None = None) -> None:
        nn.Module.__init__(self)
        self.weight, self.size, self.softcap = weight, len(weight), softcap
        self.groups, self.use_compile, self.new_rows = ProcessGroups(), False, None

    @classmethod
    def of(cls, model: Any) -> "FusedTable":
        softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
        table = cls((head := model.get_output_embeddings()).weight, softcap)
        table.new_rows = getattr(head, "new_rows", None)
        return table


class FinishedLogits(FusedTable):
    """Takes the place of the output layer where the model has computed the logits itself."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__(logits.new_empty(logits.shape[1], 0))

    def _gathered_logits(self, rows: Tensor) -> Tensor:
        return rows

    def losses(self, rows: Tensor, targets: Tensor, temperature: float = 1) -> Tensor:
        logits = apply_temperature(rows.float(), temperature)
        return F.cross_entropy(logits, targets, reduction="none")

    def summed_loss(self, rows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return (self.losses(rows, targets) * weights).sum()


class Head:
    """Implements `OutputHead`.

    Args:
        table: The output layer.
        is_transient: Whether its weight is gone after this pack, as it is with FSDP.
    """

    def __init__(self, table: FusedTable, is_transient: bool) -> None:
        self._table, self._is_transient = table, is_transient

    def loss(self, hidden: Tensor, pack: Pack, sample_mask: Tensor) -> Tensor:
        weights = sample_mask[to_device(pack.label_samples, hidden.device)]
        total = self._table.summed_loss(hidden, to_device(pack.targets, hidden.device), weights)
        return torch.stack([total, weights.sum()])

    def token_log_probs(
        self,
        hidden: Tensor,
        pack: Pack,
        per_token: PerToken | None,
        temperature: float = 1,
        teacher: LazyLogits | None = None,
    ) -> dict[str, Tensor]:
        targets = to_device(pack.targets, hidden.device)
        return self._table.token_log_probs(hidden, targets, per_token, temperature, teacher)

    def lazy_logits(self, hidden: Tensor) -> LazyLogits:
        if not self._is_transient:
            return LazyLogits(self._table, hidden)
        logits = self._table.logits(hidden)
        return LazyLogits(FinishedLogits(logits), logits)
