"""Data and rewards for DPO, GRPO and distillation."""

import json
from pathlib import Path

WRONG = ["maybe", "It is a blue circle, I think.", "two"]


def by_tokens(completion_ids, **_):
    """Differs between almost any two answers."""
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def some_groups(completion_ids, number):
    """Is equal within every third group, and does not apply to some answers of the others."""
    return [
        1.0 if n % 3 == 0 else None if ids[0] % 5 == 0 else float(ids[0] % 3)
        for ids, n in zip(completion_ids, number, strict=True)
    ]


def write_jsonl(records, file):
    Path(file).write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def as_pairs(records):
    """In ms-swift's form."""
    return [record | {"rejected_response": WRONG[n % 3]} for n, record in enumerate(records)]


def numbered(records):
    return [record | {"number": n} for n, record in enumerate(records)]
