"""Scores an evaluation's answers one by one, and compares two models' scores."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import isclass, signature
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.progress import progress
from nemo_vlm.config.run import DataConfig
from nemo_vlm.config.user_code import as_score, import_target, user_code_errors
from nemo_vlm.data.conversation import BadSample
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.data.faults import format_bad_samples
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.evaluation.examples import ScoredExample
from nemo_vlm.evaluation.final_answer import final_answer
from nemo_vlm.evaluation.metrics import METRICS, MetricTerms

CONFIDENCE = 0.95

MetricSettings = Mapping[str, Mapping[str, Any]]  # by name: a _target_ and its arguments


@dataclass(frozen=True)
class UserMetric:
    """A user-defined `function(prediction, references)`, which returns a number or None."""

    name: str
    function: Callable[[str, list[str]], Any]

    def __call__(self, example: ScoredExample, label: str) -> float | None:
        """Scores one example. `label` names its record in an error message."""
        try:
            value = self.function(final_answer(example.answer.prediction), [*example.truth.answers])
        except Exception as error:
            raise UserError(
                f"metrics.{self.name} raised {type(error).__name__}: {error!s:.300} on {label}. "
                "Fix it, or have it return None for such an answer."
            ) from None
        return as_score(value, f"metrics.{self.name}", label)


def user_metrics(settings: MetricSettings) -> list[UserMetric]:
    """Imports and validates the user-defined metrics of the `metrics.*` settings.

    The keys beside a `_target_` are passed to every call of a function, or to the constructor of a
    class.
    """
    metrics = []
    for name, metric_settings in settings.items():
        arguments = dict(metric_settings)
        target = arguments.pop("_target_", None)
        require(target, f"metrics.{name} has no _target_. Set it to your function or class.")
        require(
            name not in (*METRICS, "loss", "samples", "skipped", "cut_off"),
            f"metrics.{name} would hide the built-in {name}. Give it another name.",
        )
        setting = f"metrics.{name}._target_={target}"
        function_or_class = import_target(target, setting)
        with user_code_errors(
            f"{setting} cannot be used", "It is called with (prediction, references)."
        ):
            function: Any = (
                function_or_class(**arguments)
                if isclass(function_or_class)
                else partial(function_or_class, **arguments)
            )
            signature(function).bind("", [])
        metrics.append(UserMetric(name, function))
    return metrics


def check_bad_fraction(data: DataConfig, dataset: Dataset, undecodable: list[BadSample]) -> None:
    """Raises a `UserError` if the share of bad records is above `data.max_bad_fraction`."""
    bad_samples = [*dataset.bad_samples, *undecodable]
    require(
        len(bad_samples) / dataset.records <= data.max_bad_fraction,
        f"{len(bad_samples):,} of the {dataset.records:,} records of data.val are bad, more than "
        f"data.max_bad_fraction={data.max_bad_fraction:g}:\n{format_bad_samples(bad_samples)}\n"
        "Fix them, or raise data.max_bad_fraction.",
    )


def record_location(dataset: Dataset, answer: Answer) -> str:
    """Returns the file and line of an answer's record, such as "val.jsonl, line 3"."""
    location = dataset.bad_sample(answer.index, "")
    return f"{Path(location.file).name}, line {location.line}"


def score_examples(
    examples: Sequence[ScoredExample],
    labels: Sequence[str],
    custom_metrics: Sequence[UserMetric] = (),
) -> list[MetricTerms]:
    """Returns each example's numerator and denominator in every metric.

    Args:
        examples: The answers to score.
        labels: The file and line of each example's record, for error messages.
        custom_metrics: The user-defined metrics, which are computed besides the built-in ones.
    """
    all_terms = []
    with progress("Scoring", len(examples), "answers") as advance:
        for example, label in zip(examples, labels, strict=True):
            values = {metric.name: metric(example, label) for metric in custom_metrics}
            terms = {name: (value, 1.0) for name, value in values.items() if value is not None}
            all_terms.append(example.terms | terms)
            advance(1)
    return all_terms


class Difference(NamedTuple):
    """The difference between two models' scores, with its confidence interval."""

    value: float
    low: float  # both bounds are NaN if all the records are in one group
    high: float


def differences(
    names: Collection[str],
    model_terms: Sequence[MetricTerms],
    baseline_terms: Sequence[MetricTerms],
    groups: Sequence[int],
) -> dict[str, Difference]:
    """Returns the model's score minus the baseline's in each metric, with a paired t interval.

    A score is a ratio of sums, so its variance comes from the delta method.

    Args:
        names: The metrics to compare.
        model_terms: The model's metric terms for each record.
        baseline_terms: The baseline's metric terms for the same records.
        groups: Each record's group. Questions about the same image are not independent, so the
            records of a group count as one observation.
    """
    # For each metric and group: the model's numerator and denominator, then the baseline's. This is
    # sparse, because JSON keys may be data, which gives many `field_f1/<key>` metrics.
    sums: dict[str, dict[int, list[float]]] = {name: {} for name in names}
    for column, all_terms in ((0, model_terms), (2, baseline_terms)):
        for group, terms in zip(groups, all_terms, strict=True):
            for name in terms.keys() & sums.keys():
                group_sums = sums[name].setdefault(group, [0.0] * 4)
                group_sums[column] += terms[name][0]
                group_sums[column + 1] += terms[name][1]
    return {name: _difference(np.array([*by_group.values()])) for name, by_group in sums.items()}


def _difference(sums: NDArray[np.float64]) -> Difference:
    """Computes one metric's difference and interval from its `[groups, 4]` sums."""
    numerators, denominators = sums[:, 0::2], sums[:, 1::2]  # each [groups, 2]
    scores = numerators.sum(axis=0) / denominators.sum(axis=0)
    value, num_groups = float(scores[0] - scores[1]), int(denominators.any(axis=1).sum())
    if num_groups < 2:
        return Difference(value, math.nan, math.nan)
    residuals = (numerators - scores * denominators) / denominators.sum(axis=0)
    variance = np.square(residuals[:, 0] - residuals[:, 1]).sum() * num_groups / (num_groups - 1)
    margin = float(stdtrit(num_groups - 1, (1 + CONFIDENCE) / 2) * math.sqrt(variance))
    return Difference(value, value - margin, value + margin)
