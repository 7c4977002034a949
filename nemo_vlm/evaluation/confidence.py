"""Computes the confidence of answers and of JSON fields, and the accuracy of the most confident."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nemo_vlm.data.formats.writer import CONFIDENCE, FIELD_CONFIDENCE
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.evaluation.examples import ScoredExample
from nemo_vlm.evaluation.final_answer import final_answer
from nemo_vlm.evaluation.json_fields import count_fields, leaf_spans, leaves, parse_json

_DECIMALS = 6
_KEPT_PERCENTAGES = (100, 90, 75, 50, 25)


class Cutoff(NamedTuple):
    """What is left when the answers or fields below a confidence are set aside."""

    percentage: int  # the share to keep. More are kept if they tie at the threshold.
    threshold: float  # the lowest confidence that is kept
    kept: int
    accuracy: float  # of those that are kept


def least_probability(probabilities: Sequence[float]) -> float:
    """Returns the confidence of some tokens. It is 0 if there are none, or if one is NaN."""
    least = min((0.0 if math.isnan(p) else p for p in probabilities), default=0.0)
    return round(least, _DECIMALS)


def field_confidence(
    answer: str, text: str, spans: Sequence[tuple[int, int]], probabilities: Sequence[float]
) -> dict[str, float]:
    """Returns the confidence of each value of a JSON answer, by its path.

    Args:
        answer: The final answer, which `parse_json` must accept.
        text: All the generated text.
        spans: The start and end of each token in `text`.
        probabilities: The probability of each token.
    """
    if (offset := text.rfind(answer)) < 0:
        return {}
    starts, ends = zip(*spans, strict=True)
    confidence = {}
    for path, start, end in leaf_spans(answer):
        if answer[end - 1].isdigit():  # the next token chose not to add another digit
            end += 1
        first, stop = bisect_right(ends, offset + start), bisect_left(starts, offset + end)
        confidence[path] = least_probability(probabilities[first:stop])
    return confidence


def confidence_keys(answer: Answer) -> dict[str, object]:
    """Returns the keys that give an answer's confidence in a line of output."""
    keys: dict[str, object] = {} if answer.confidence is None else {CONFIDENCE: answer.confidence}
    return keys | ({FIELD_CONFIDENCE: answer.field_confidence} if answer.field_confidence else {})


def fields_right(example: ScoredExample) -> dict[str, bool]:
    """Returns whether each value of a JSON answer is in the reference, as `field_f1` counts it."""
    value = parse_json(final_answer(example.answer.prediction))
    references = [parsed for parsed in map(parse_json, example.truth.answers) if parsed is not None]
    if value is None or not references:
        return {}
    fields = count_fields(value)
    unmatched = max(
        map(count_fields, references),
        key=lambda expected: (fields & expected).total() / (fields.total() + expected.total() or 1),
    )
    right = {}
    for path, name, leaf in leaves(value):
        right[path] = unmatched[name, leaf] > 0
        unmatched[name, leaf] -= 1
    return right


def accuracy_by_confidence(examples: Sequence[ScoredExample]) -> dict[str, list[Cutoff]]:
    """Returns how accuracy changes as the least confident are set aside.

    The keys are `answers` and `fields`, each only if there are any with a confidence.
    """
    answers = [(e.answer.confidence, e.right) for e in examples if e.answer.confidence is not None]
    fields = [
        (example.answer.field_confidence[path], is_right)
        for example in examples
        for path, is_right in fields_right(example).items()
        if path in example.answer.field_confidence
    ]
    results = {"answers": answers, "fields": fields}
    return {name: list(_cutoffs(pairs)) for name, pairs in results.items() if pairs}


def _cutoffs(results: Sequence[tuple[float, bool]]) -> Iterator[Cutoff]:
    """Yields a cutoff for each percentage, from pairs of a confidence and whether it was right."""
    descending = sorted((confidence for confidence, _ in results), reverse=True)
    for percentage in _KEPT_PERCENTAGES:
        threshold = descending[math.ceil(len(results) * percentage / 100) - 1]
        kept = [is_right for confidence, is_right in results if confidence >= threshold]
        yield Cutoff(percentage, threshold, len(kept), sum(kept) / len(kept))


def cutoff_metrics(cutoffs: dict[str, list[Cutoff]]) -> dict[str, float]:
    """Returns the cutoffs as metrics, such as `confidence/fields/accuracy_at_50`."""
    return {
        f"confidence/{name}/{column}_at_{cutoff.percentage}": getattr(cutoff, column)
        for name, rows in cutoffs.items()
        for cutoff in rows
        for column in ("accuracy", "threshold")
    }


def cutoff_table(name: str, cutoffs: Sequence[Cutoff]) -> dict[str, list[str]]:
    """Returns the formatted cells of each row of the table for `answers` or `fields`."""
    return {f"most confident {name}": ["count", "confidence from", "accuracy"]} | {
        f"{percentage}%": [f"{kept:,}", f"{threshold:.{_DECIMALS}f}", f"{accuracy:.4f}"]
        for percentage, threshold, kept, accuracy in cutoffs
    }
