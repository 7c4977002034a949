"""JSON, and the plain values that a record's fields hold."""

import json
import math
from typing import Any, Self

from nemo_vlm.data.conversation import BadSample

Record = dict[str, Any]


class _TypedNumber(float):
    """Remembers its spelling, so that an answer of 1.50 is not taught as 1.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return _TypedNumber, (self.text,)


_DECODER = json.JSONDecoder(strict=False, parse_float=_TypedNumber)


def parse_json(text: str, nesting: int) -> Any:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20].strip()
        raise BadSample(f"broken JSON: {error.msg.removesuffix(' at')} near {near!r}") from None
    except ValueError:
        raise BadSample("broken JSON: a number is too long") from None
    except RecursionError:
        raise _too_deep(nesting) from None
    if text.count("[") + text.count("{") > nesting:
        check_nesting(value, nesting)
    return value


def check_nesting(value: Any, nesting: int) -> None:
    level = [value]
    for _ in range(nesting + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    raise _too_deep(nesting)


def _too_deep(nesting: int) -> BadSample:
    return BadSample(f"the record is nested more than {nesting} deep (data.limits.nesting)")


def plain_name(name: str) -> str:
    """A key, a role or a column's name, whatever its case and the spaces around it."""
    return name.strip().lower()


def with_plain_keys(value: Any, what: str) -> Record:
    """Without its null fields. A key that is already plain wins over other spellings."""
    if not isinstance(value, dict):
        raise BadSample(f"{what} should be an object with keys, not {value!r:.60}")
    plain: Record = {}
    for key, item in value.items():
        name = key.strip().lower()
        if item is not None and (name == key or name not in plain):
            plain[name] = item
    return plain


def is_empty(value: Any) -> bool:
    if value is None:
        return True
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return math.isnan(value)  # how pandas writes an empty cell
    if isinstance(value, dict):
        return all(item is None for item in value.values())
    return isinstance(value, list) and not value


def as_text(value: Any) -> str:
    """A string as it is, a number as it was typed, an object or a list as JSON."""
    if not isinstance(value, str):
        if is_empty(value):
            return ""
        if isinstance(value, _TypedNumber):
            return value.text
        if isinstance(value, bytes):
            raise BadSample("expected text, but found binary data")
        is_json = isinstance(value, dict | list | bool)
        value = json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = value[error.start]
            raise BadSample(f"the text has half of a Unicode surrogate pair, {half!a}") from None
    return value


def as_numbers(values: Any, what: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, values)) if isinstance(values, list) else (math.nan,)
    except (TypeError, ValueError, OverflowError):
        numbers = (math.nan,)
    if not all(abs(number) < 1e15 for number in numbers):
        raise BadSample(f"{what} should be numbers, not {values!r:.60}")
    return numbers


def unpacked(value: Any, nesting: int) -> Any:
    """A list or an object, which tables and some exporters store as a string of JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        return parse_json(value, nesting)
    return value
