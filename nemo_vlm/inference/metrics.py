"""Scores generated answers against their references."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from string import ascii_uppercase
from typing import Any

Corners = tuple[float, float, float, float]  # x1, y1, x2, y2
Fields = Counter[tuple[str, str]]  # how often each (field, value) occurs
Options = dict[str, str] | None  # of a multiple-choice question, by letter
# Every metric is a ratio of sums over the answers. This has one answer's terms, by metric.
Tally = dict[str, tuple[float, float]]

BUILT_IN = (
    *("exact_match", "token_f1", "anls", "choice_accuracy"),
    *("json_parse_rate", "field_f1", "box_accuracy"),
)

_NUMBER = r"\s*(-?\d+(?:\.\d+)?)\s*"
_BOX = re.compile(
    rf"\({_NUMBER},{_NUMBER}\)\s*,\s*\({_NUMBER},{_NUMBER}\)"  # (x1,y1),(x2,y2)
    rf"|\[{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}\]"  # [x1, y1, x2, y2]
)
_WANTED = "wanted "  # before a field's metric in a tally: the reference has that field
_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_LABEL = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[.):]\s+")
_LEADING = re.compile(r"\(?([A-Za-z])(?:[.):](?!\w)|\Z|\n)")
_STATED = re.compile(r"(?i:answer|option|choice)(?: is)?:?\s*\(?([A-Z])(?:[.,):](?!\w)|\Z|\n)")


def scores(pairs: Sequence[tuple[str, str]]) -> dict[str, float]:
    """Returns every metric that applies to these (prediction, reference) pairs."""
    return totals([tally(prediction, [reference]) for prediction, reference in pairs])


def tally(prediction: str, references: Sequence[str], options: Options = None) -> Tally:
    """Returns an answer's terms in each metric that applies, by its best reference."""
    prediction, references = conclusion(prediction), list(map(conclusion, references))
    terms: Tally = {
        metric.__name__: (max(metric(prediction, each) for each in references), 1)
        for metric in (exact_match, token_f1, anls)
    }
    if letters := {chosen(each, options) for each in references if options} - {None}:
        terms["choice_accuracy"] = chosen(prediction, options or {}) in letters, 1
    if structured := [each for each in references if parse_json(each) is not None]:
        terms |= max((_json_tally(prediction, each) for each in structured), key=_field_f1)
    if boxed := [each for each in references if parse_boxes(each)]:
        terms["box_accuracy"] = max(box_accuracy(prediction, each) for each in boxed), 1
    return terms


def totals(tallies: Iterable[Tally]) -> dict[str, float]:
    """Returns each metric's score. A field that no reference has gets no score of its own."""
    terms: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for each in tallies:
        for name, pair in each.items():
            terms[name].append(pair)
    sums = {name: [math.fsum(side) for side in zip(*terms[name], strict=True)] for name in terms}
    return {
        name: above / below
        for name, (above, below) in sums.items()
        if below and not name.startswith(_WANTED)
        if not name.startswith("field_f1/") or _WANTED + name in sums
    }


def is_right(prediction: str, reference: str, options: Options = None) -> bool:
    """Returns whether the prediction matches the reference's choice, boxes, JSON fields or text."""
    prediction, reference = conclusion(prediction), conclusion(reference)
    if options and (letter := chosen(reference, options)):
        return chosen(prediction, options) == letter
    if parse_boxes(reference):
        return box_accuracy(prediction, reference) == 1
    if (wanted := parse_json(reference)) is not None:
        given = parse_json(prediction)
        return given is not None and _fields(given) == _fields(wanted)
    return exact_match(prediction, reference)


def partial_credit(terms: Tally) -> float:
    """Returns how near an answer comes, from 0 to 1, by the metric that suits its reference."""
    names = ("choice_accuracy", "box_accuracy", "field_f1", "token_f1")
    return next(terms[n][0] / terms[n][1] for n in names if n in terms and terms[n][1])


def exact_match(prediction: str, reference: str) -> bool:
    """Compares two texts, ignoring reasoning, case, surrounding space and a final full stop."""
    return _plain(conclusion(prediction)) == _plain(conclusion(reference))


def conclusion(text: str) -> str:
    """Drops the reasoning block, even an empty one, that Qwen3's templates put before answers."""
    return text.rpartition("</think>")[2]


def _plain(text: str) -> str:
    return text.strip().removesuffix(".").rstrip().casefold()


def token_f1(prediction: str, reference: str) -> float:
    """Returns F1 over words, ignoring order, case and punctuation. `12.50` is one word."""
    given, wanted = (
        Counter(re.findall(r"\w+(?:(?<=\d)[.,]\d+)*", text.casefold()))
        for text in (prediction, reference)
    )
    if not given and not wanted:
        return float(exact_match(prediction, reference))
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


def anls(prediction: str, reference: str) -> float:
    """Returns the normalised Levenshtein similarity, or 0 if it is 0.5 or less."""
    given, wanted = (" ".join(text.lower().split()) for text in (prediction, reference))
    distance = edit_distance(given, wanted) / max(len(given), len(wanted), 1)
    return 1 - distance if distance < 0.5 else 0.0


def edit_distance(first: str, second: str) -> int:
    """Returns the Levenshtein distance by Myers' method, as answers can be whole pages.

    A column of the usual table is two integers, whose bits mark where it rises and falls.
    """
    places: dict[str, int] = defaultdict(int)
    for place, character in enumerate(first):
        places[character] |= 1 << place
    column = (1 << len(first)) - 1
    rises, falls = column, 0
    for character in second:
        matches = places[character] | falls
        same_as_diagonal = (((matches & rises) + rises) ^ rises) | matches
        row_rises = (falls | ~(same_as_diagonal | rises)) << 1 | 1
        row_falls = (rises & same_as_diagonal) << 1
        rises = (row_falls | ~(same_as_diagonal | row_rises)) & column
        falls = row_rises & same_as_diagonal & column
    return len(second) + rises.bit_count() - falls.bit_count()


def read_options(question: str) -> dict[str, str]:
    """Returns each option's text by its letter, if the question lists them from A on."""
    labels: list[re.Match[str]] = []
    for label in _LABEL.finditer(question):
        if label[1] == "A" and len(labels) < 2:  # an earlier "A." ended a sentence
            labels = [label]
        elif label[1] == ascii_uppercase[len(labels) : len(labels) + 1]:
            labels.append(label)
    if len(labels) < 2:
        return {}
    ends = [label.start() for label in labels[1:]] + [len(question)]
    return {
        label[1]: question[label.end() : end].partition("\n")[0].strip()
        for label, end in zip(labels, ends, strict=True)
    }


def chosen(answer: str, options: dict[str, str]) -> str | None:
    """Returns the letter that an answer is, begins with, states, or whose option it repeats."""
    answer = answer.replace("*", "").strip()
    if answer in options:
        return answer
    for letter, text in options.items():
        if text.rstrip(".,;").casefold() == answer.rstrip(".").casefold():
            return letter
    found = [*_STATED.findall(answer)[-1:], *(m[1] for m in [_LEADING.match(answer)] if m)]
    return next((letter.upper() for letter in found if letter.upper() in options), None)


def parse_json(text: str) -> dict[str, Any] | list[Any] | None:
    """Parses a JSON object or array, bare or fenced, or returns None. Numbers stay text."""
    fenced = _CODE_FENCE.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1] if fenced else text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def json_scores(pairs: Sequence[tuple[str, str]]) -> dict[str, float]:
    """Returns the parse rate, and the F1 of (field, value) pairs, overall and for each field."""
    return totals(_json_tally(*pair) for pair in pairs)


def _json_tally(prediction: str, reference: str) -> Tally:
    value = parse_json(prediction)
    ours, theirs = _fields(value or {}), _fields(parse_json(reference))
    right, given, wanted = (
        Counter(name for name, _ in fields.elements()) for fields in (ours & theirs, ours, theirs)
    )
    terms: Tally = {
        "json_parse_rate": (value is not None, 1),
        "field_f1": (2 * right.total(), given.total() + wanted.total()),
    }
    for name, count in (wanted + given).items():
        if name:
            terms[f"field_f1/{name}"] = 2 * right[name], count
    return terms | {f"{_WANTED}field_f1/{name}": (1, 1) for name in wanted}


def _field_f1(terms: Tally) -> float:
    above, below = terms["field_f1"]
    return above / below if below else 1.0


def _fields(value: Any) -> Fields:
    return Counter(_leaves(value, ""))


def _leaves(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """Yields (field, value) pairs. Nested names are joined with dots; list items share a name."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}" if name else key)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, name)
    else:
        yield name, _value(value if isinstance(value, str) else json.dumps(value))


def _value(text: str) -> str:
    """Normalises a value so that `12.50` equals `12.5`, but the code `007` does not equal 7."""
    text = _plain(text)
    if re.fullmatch(r"-?(0|[1-9]\d*)\.\d+", text):
        return text.rstrip("0").removesuffix(".")
    return text


def parse_boxes(text: str) -> list[Corners]:
    """Returns the boxes in `text`, in any family's notation."""
    boxes = []
    for match in _BOX.finditer(text):
        x1, y1, x2, y2 = (float(number) for number in match.groups() if number is not None)
        if x1 < x2 and y1 < y2:
            boxes.append((x1, y1, x2, y2))
    return boxes


def iou(first: Corners, second: Corners) -> float:
    """Returns the intersection over union, which is the same in pixels and in thousandths."""
    overlap = math.prod(
        max(0.0, min(first[axis + 2], second[axis + 2]) - max(first[axis], second[axis]))
        for axis in (0, 1)
    )
    areas = sum((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (first, second))
    return overlap / (areas - overlap)


def box_accuracy(prediction: str, reference: str) -> float:
    """Returns the share of boxes matched one to one at IoU 0.5 or more. An extra box is a miss."""
    given, wanted = parse_boxes(prediction), parse_boxes(reference)
    matched = sum(overlap >= 0.5 for overlap in paired_overlaps(given, wanted))
    return matched / max(len(given), len(wanted), 1)


def paired_overlaps(given: list[Corners], wanted: list[Corners]) -> list[float]:
    """Pairs boxes one to one, the closest first, and returns each pair's IoU."""
    overlaps = [(iou(a, b), i, j) for i, a in enumerate(given) for j, b in enumerate(wanted)]
    paired: dict[int, int] = {}
    for _, i, j in sorted(overlaps, reverse=True):
        if i not in paired and j not in paired.values():
            paired[i] = j
    return [iou(given[i], wanted[j]) for i, j in paired.items()]
