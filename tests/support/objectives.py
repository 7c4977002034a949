"""Data and rewards for the built-in objectives."""

import json
from pathlib import Path

WRONG = ["maybe", "It is a blue circle, I think.", "two"]


def by_tokens(completion_ids, **_):
    """A reward that differs between almost any two completions."""
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def some_groups(completion_ids, number):
    """A reward that is constant in every third group, and None for some other completions."""
    return [
        1.0 if n % 3 == 0 else None if ids[0] % 5 == 0 else float(ids[0] % 3)
        for ids, n in zip(completion_ids, number, strict=True)
    ]


def write_jsonl(records, file):
    Path(file).write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def as_pairs(records):
    """Turns records into preference pairs in ms-swift's format."""
    return [record | {"rejected_response": WRONG[n % 3]} for n, record in enumerate(records)]


def as_feedback(records):
    """Labels two of every three records' answers as desirable, in ms-swift's format."""
    return [record | {"label": n % 3 != 1} for n, record in enumerate(records)]


def numbered(records):
    """Adds the `number` column that `some_groups` reads."""
    return [record | {"number": n} for n, record in enumerate(records)]
