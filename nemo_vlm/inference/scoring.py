"""Scores an evaluation's answers one by one, and compares two models' scores."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import isclass, signature
from typing import Any, NamedTuple

import numpy as np

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.progress import progress
from nemo_vlm.config.user_code import as_score, import_target, reworded
from nemo_vlm.inference.examples import Example
from nemo_vlm.inference.metrics import BUILT_IN, Tally, conclusion, tally

CONFIDENCE = 0.95

MetricSettings = Mapping[str, Mapping[str, Any]]  # by name: a _target_ and its arguments


@dataclass(frozen=True)
class OwnMetric:
    """Wraps a user's `function(prediction, references)`, which gives a number or None."""

    name: str
    function: Callable[[str, list[str]], Any]

    def __call__(self, example: Example, label: str) -> float | None:
        references = [conclusion(text).strip() for text in example.references]
        try:
            value = self.function(conclusion(example.answer.prediction).strip(), references)
        except Exception as error:
            raise UserError(
                f"metrics.{self.name} raised {type(error).__name__}: {error!s:.300} on {label}. "
                "Mend it, or have it return None for such an answer."
            ) from None
        return as_score(value, f"metrics.{self.name}", label)


def own_metrics(settings: MetricSettings) -> list[OwnMetric]:
    """Imports each `_target_`. The keys beside it go to a function's calls, or make a class."""
    metrics = []
    for name, given in settings.items():
        arguments = dict(given)
        target = arguments.pop("_target_", None)
        require(target, f"metrics.{name} has no _target_. Set it to your function or class.")
        require(
            name not in (*BUILT_IN, "loss", "samples", "skipped", "cut_off"),
            f"metrics.{name} would hide the built-in {name}. Give it another name.",
        )
        setting = f"metrics.{name}._target_={target}"
        found = import_target(target, setting)
        with reworded(f"{setting} cannot be used", "It is called with (prediction, references)."):
            function: Any = found(**arguments) if isclass(found) else partial(found, **arguments)
            signature(function).bind("", [])
        metrics.append(OwnMetric(name, function))
    return metrics


def tally_all(
    examples: Sequence[Example], labels: Sequence[str], own: Sequence[OwnMetric] = ()
) -> list[Tally]:
    """Returns each answer's part in every metric. A label says where its record is."""
    tallies = []
    with progress("Scoring", len(examples), "answers") as advance:
        for example, label in zip(examples, labels, strict=True):
            values = {metric.name: metric(example, label) for metric in own}
            tallies.append(
                tally(example.answer.prediction, example.references, example.options)
                | {name: (value, 1) for name, value in values.items() if value is not None}
            )
            advance(1)
    return tallies


class Difference(NamedTuple):
    value: float
    low: float  # NaN, if all the records are of one group
    high: float


def difference(
    name: str, ours: Sequence[Tally], theirs: Sequence[Tally], groups: Sequence[int]
) -> Difference:
    """Returns our score less theirs on the same records, with a paired t interval.

    Questions about one image are not independent, so the records of a group count as one draw. A
    score is a ratio of sums, whose variance comes from the delta method.
    """
    from scipy.stats import t

    _, group = np.unique(groups, return_inverse=True)
    scores, shares, applies = [], [], np.zeros(group.max() + 1, bool)
    for tallies in (ours, theirs):
        parts = np.array([each.get(name, (0, 0)) for each in tallies], dtype=float)
        above, below = (np.bincount(group, column) for column in parts.T)
        scores.append(above.sum() / below.sum())
        shares.append((above - scores[-1] * below) / below.sum())
        applies |= below > 0
    value, count = float(scores[0] - scores[1]), int(applies.sum())
    if count < 2:
        return Difference(value, math.nan, math.nan)
    variance = np.square(shares[0] - shares[1]).sum() * count / (count - 1)
    margin = float(t.ppf((1 + CONFIDENCE) / 2, count - 1) * math.sqrt(variance))
    return Difference(value, value - margin, value + margin)
