"""Chooses each answer's next token from its logits, on the device."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_vlm.config.run import GenerationConfig
from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.nn.weights import derived_seed


class Guide(Protocol):
    """Limits what the answers may say, and where they end. It knows each answer by its slot."""

    def start(self, slots: Ints) -> None:
        """Begins a new answer in each of these slots."""

    def mask(self, logits: Tensor, slots: Ints) -> None:
        """Sets the `[answers, vocabulary]` logits of the tokens that may not come next to -inf.

        Only the last pipeline stage calls this.
        """

    def advance(self, slots: Ints, tokens: Ints) -> NDArray[np.bool_]:
        """Appends a token to each answer, and returns which answers are complete with it."""


class SamplingOptions(NamedTuple):
    """Sampling options that are not config keys, mostly for rollouts.

    Attributes:
        copies: The number of answers to each prompt. They share one prefill.
        step: The training step. With the seed, the sample and the copy, it determines the random
            numbers.
        banned: Tokens that are never chosen.
        cut_repetition_after: Beyond this many tokens, an answer that repeats itself is cut off.
        guide: Constrains the answers, and may end them before a stop token.
        probabilities: Whether to record the probability of each chosen token.
    """

    copies: int = 1
    step: int | None = None
    banned: tuple[int, ...] = ()
    cut_repetition_after: int | None = None
    guide: Guide | None = None
    probabilities: bool = False

    def uniforms(self, seed: int, sample: int, copy: int, tokens: int) -> NDArray[np.float32]:
        """Returns the `[tokens]` uniform random numbers in (0, 1] for sampling one answer.

        They depend only on the arguments and `step`, so batching does not change the answer.
        """
        answer_seed = derived_seed(seed, sample, *(() if self.step is None else (self.step, copy)))
        # Exclude 0, which would select the first token even if its probability is 0.
        return 1 - np.random.default_rng(answer_seed).random(tokens, dtype=np.float32)


def choose_tokens(logits: Tensor, settings: GenerationConfig, uniforms: Tensor) -> Tensor:
    """Chooses one token for each row of logits, greedily or by inverse transform sampling.

    Args:
        logits: `[rows, vocabulary]`.
        settings: Supplies `temperature` (0 is greedy), `top_k` and `top_p`.
        uniforms: `[rows]` random numbers in (0, 1], at which to invert each row's CDF.

    Returns:
        `[rows]` token ids.
    """
    if not settings.temperature:
        return logits.argmax(dim=-1)
    tokens = None
    if settings.top_k:
        logits, tokens = logits.topk(min(settings.top_k, logits.shape[1]))
    # Sort only for top-p, as sorting the vocabulary takes longer than a small model's step.
    elif settings.top_p < 1:
        logits, tokens = logits.sort(descending=True, stable=True)
    if settings.temperature != 1:
        logits = logits.float() / settings.temperature
    probs = logits.softmax(dim=-1, dtype=torch.float32)
    if settings.top_p < 1:
        probs = probs * (probs.cumsum(dim=-1) - probs < settings.top_p)
    cdf = probs.cumsum_(dim=-1)
    indices = torch.searchsorted(cdf, uniforms[:, None] * cdf[:, -1:])
    indices = indices.clamp_(max=cdf.shape[1] - 1)  # NaN logits would point past the end
    return (indices if tokens is None else tokens.gather(1, indices))[:, 0]


def token_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    """Returns the `[rows]` probabilities of `[rows]` tokens under `[rows, vocabulary]` logits."""
    return logits.softmax(dim=-1, dtype=torch.float32).gather(1, tokens[:, None])[:, 0]
