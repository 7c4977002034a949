"""A callback that makes our rollouts take the turns of two_turns.py."""

from collections import Counter
from functools import cache, partial
from typing import Any

import numpy as np
from lightning.pytorch import Callback

from nemo_vlm.generation.sampling import SamplingOptions
from nemo_vlm.objectives.runtime import rollouts

from .two_turns import force


class ForcedTurns(Callback):
    """Is also the `Guide` of each step's sampling, which knows a rollout by its slot."""

    def __init__(self, tool: str) -> None:
        self.tool = tool

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self.encode = cache(lambda text: module.data.encoder.tokenizer.encode(text)[0])
        self.turns, self.positions = Counter(), Counter()
        rollouts.SamplingOptions = partial(SamplingOptions, guide=self)

    def start(self, slots: np.ndarray) -> None:
        for slot in slots:
            self.turns[slot], self.positions[slot] = self.turns[slot] + 1, 0

    def mask(self, logits: Any, slots: np.ndarray) -> None:
        for row, slot in zip(logits, slots, strict=True):
            force(row, self.encode, self.tool, slot - 1, self.turns[slot] - 1, self.positions[slot])

    def advance(self, slots: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        self.positions.update(slots)
        return np.zeros(len(slots), dtype=bool)
