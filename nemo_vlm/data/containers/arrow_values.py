"""Columns whose stored values are not what their writer meant."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from nemo_vlm.data.conversation import BadSample
from nemo_vlm.data.formats.values import parse_json

_JSON = "arrow.json"  # what Hugging Face datasets makes of values of mixed types


def converters(schema: pa.Schema, nesting: int) -> dict[str, Callable[[Any], Any]]:
    """For the columns that need one. They are not given nulls."""
    found: dict[str, Callable[[Any], Any]] = {}
    for column in schema:
        if column.type == pa.float32():
            found[column.name] = lambda number: float(str(np.float32(number)))  # 0.1 stays 0.1
        elif _JSON in str(column.type):
            found[column.name] = partial(_parsed, kind=column.type, nesting=nesting)
    for name, classes in _class_names(schema).items():
        if name in schema.names and pa.types.is_integer(schema.field(name).type):
            found[name] = classes.get  # -1 is no class
    return found


def in_microseconds(schema: pa.Schema) -> pa.Schema | None:
    """If a column has pandas' nanoseconds, which Python's times cannot hold."""
    columns = [
        column.with_type(pa.timestamp("us", column.type.tz))
        if pa.types.is_timestamp(column.type) and column.type.unit == "ns"
        else column
        for column in schema
    ]
    return None if columns == list(schema) else pa.schema(columns)


def _class_names(schema: pa.Schema) -> dict[str, dict[int, Any]]:
    """Hugging Face datasets stores a ClassLabel's number, and its names in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: dict(enumerate(feature["names"]))
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}


def _parsed(value: Any, kind: pa.DataType, nesting: int) -> Any:
    if isinstance(value, str) and getattr(kind, "extension_name", None) == _JSON:
        if value.startswith(("[", "{")):
            return parse_json(value, nesting)
        with suppress(BadSample):  # its writer takes 007 for a number, and leaves it unquoted
            return parse_json(value, nesting)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _parsed(value[field.name], field.type, nesting) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parsed(item, kind.value_type, nesting) for item in value]
    return value
