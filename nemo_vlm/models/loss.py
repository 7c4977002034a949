"""A step's loss: the mean over all its supervised tokens, on all ranks."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_vlm.data.conversation import Problem
from nemo_vlm.data.loader import Step
from nemo_vlm.data.pack import Pack
from nemo_vlm.models.chunk import Outcome
from nemo_vlm.models.model import Model
from nemo_vlm.parallel import waiting
from nemo_vlm.parallel.rows import to_device


@dataclass(frozen=True)
class Totals:
    """Over all ranks. Samples that turned out bad count in none of the numbers."""

    loss_sum: float = 0.0  # from `queue_loss`, a scalar on the device
    labels: int = 0
    tokens: int = 0
    problems: tuple[Problem, ...] = ()

    @property
    def loss(self) -> float:
        return self.loss_sum / self.labels if self.labels else float("nan")

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(mine + vars(other)[name] for name, mine in vars(self).items()))


def step_loss(model: Model, step: Step, backward: bool = False) -> Totals:
    """With `backward`, the loss's gradients are added to the chunks' buffers."""
    totals = queue_loss(model, step, backward)
    return replace(totals, loss_sum=float(totals.loss_sum))


def queue_loss(model: Model, step: Step, backward: bool = False) -> Totals:
    """`step_loss` without a wait for the device, where it leaves `loss_sum`."""
    groups = model.groups
    first_in_replica = groups.tensor_and_context.rank() == 0
    own_labels = sum(len(pack.targets) for pack in step.packs)
    own_tokens = sum(len(sample.rows) for pack in step.packs for sample in pack.samples)
    planned, tokens = (
        count / model.run.strategy.ranks_per_replica
        for count in waiting.summed([own_labels, own_tokens])
    )
    sums = torch.zeros(3, dtype=torch.float64, device=model.setup.device)

    def finish(pack: Pack, outcome: Outcome) -> Tensor:
        lengths = np.array([len(sample.rows) for sample in pack.samples], dtype=np.float32)
        sums[:2] += outcome.values.detach() * (groups.tensor.rank() == 0)
        sums[2] += outcome.usable.float() @ to_device(lengths, sums.device) * first_in_replica
        return outcome.values[0] / max(planned, 1)

    model.run_packs(step.packs, step.decoded(), finish, backward=backward)
    if dist.get_world_size() > 1:
        dist.all_reduce(sums)
    labels, found = planned, []
    if waiting.any_rank(bool(step.problems)):  # only the device knows which samples were left out
        (labels, tokens), found = sums[1:].tolist(), all_problems(step.problems)
    if backward and 0 < labels < planned:  # a sample's media failed only when they were decoded
        for chunk in model.chunks:
            chunk.scale_gradients(planned / labels)  # type: ignore[operator]
    return Totals(cast(float, sums[0]), round(labels), round(tokens), tuple(found))


def all_problems(own: list[Problem]) -> list[Problem]:
    """Every rank's, each once."""
    return list(dict.fromkeys(problem for found in waiting.gather(own) for problem in found))
