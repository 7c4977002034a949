"""Compares JSON answers field by field."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from typing import Any

from nemo_vlm.evaluation.text import canonical_text

FieldCounts = Counter[tuple[str, str]]  # how often each (field, value) occurs

_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}\[\],]|[^\s{}\[\],:"]+')


def parse_json(text: str) -> dict[str, Any] | list[Any] | None:
    """Parses a JSON object or array, with or without a Markdown code fence.

    Numbers are kept as strings. Returns None for any other text.
    """
    fenced = _CODE_FENCE.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1] if fenced else text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def count_fields(value: Any) -> FieldCounts:
    """Counts the (field, normalized value) pairs of a parsed JSON value."""
    return Counter((name, leaf) for _, name, leaf in leaves(value))


def leaves(value: Any, path: str = "", name: str = "") -> Iterator[tuple[str, str, str]]:
    """Yields the path, the field and the normalized value of each leaf of a parsed JSON value.

    Nested names are joined with dots. The items of a list share a field, such as `items.price`, and
    each has its own path, such as `items[0].price`.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, _child(path, key), _child(name, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaves(item, _child(path, index), name)
    else:
        yield path, name, _normalize_value(value if isinstance(value, str) else json.dumps(value))


def leaf_spans(text: str) -> Iterator[tuple[str, int, int]]:
    """Yields the path, start and end of each leaf's value in a text that `parse_json` accepts.

    Unlike in `leaves`, an empty list or object within the JSON counts as a leaf.
    """
    fenced = _CODE_FENCE.fullmatch(text)
    keys: list[str | int | None] = []  # None while an object awaits its next key
    for match in _JSON_TOKEN.finditer(text, *(fenced.span(1) if fenced else ())):
        if match[0] in ("{", "["):
            keys.append(None if match[0] == "{" else 0)
        elif match[0] in ("}", "]"):
            keys.pop()
        elif match[0] == ",":
            keys[-1] = keys[-1] + 1 if isinstance(keys[-1], int) else None
        elif not keys:  # the whole JSON is empty
            return
        elif keys[-1] is None:
            keys[-1] = json.loads(match[0])
        else:
            yield reduce(_child, keys, ""), *match.span()


def _child(path: str, key: str | int | None) -> str:
    if isinstance(key, int):
        return f"{path}[{key}]"
    return f"{path}.{key}" if path else str(key)


def _normalize_value(text: str) -> str:
    """Normalizes a value so that `12.50` equals `12.5`, but the code `007` does not equal 7."""
    text = canonical_text(text)
    if re.fullmatch(r"-?(0|[1-9]\d*)\.\d+", text):
        return text.rstrip("0").removesuffix(".")
    return text
