"""Runs the user's function that `data.format` names by its import path.

The function takes one record as it is stored and returns a dict in any built-in format. It runs
each time a record is read, in any process, so it must always return the same result for a record.
"""

import datetime
import hashlib
import inspect
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from numbers import Number
from typing import Any
from uuid import UUID

import PIL.Image

from nemo_vlm.config.errors import require
from nemo_vlm.config.user_code import describe_error, import_function, import_target
from nemo_vlm.data.conversation import SampleError
from nemo_vlm.data.formats.registry import FORMATS, is_user_format
from nemo_vlm.data.formats.values import RecordFields, check_nesting
from nemo_vlm.data.media.images import image_bytes

# What a JSON, CSV or Parquet file can hold, apart from lists and dicts.
_SCALARS = (str, bytes, Number, datetime.date, datetime.time, datetime.timedelta, UUID)
_CONTRACT = "a function that takes a record and returns a dict"


class UserFormat:
    """Converts records with a user's function, or with an instance of a user's callable class."""

    def __init__(self, import_path: str) -> None:
        self._setting = f"data.format={import_path}"
        _require_import_path(import_path)
        self._function = import_function(import_path, self._setting, _CONTRACT)

    def convert(self, raw: Any, max_nesting: int) -> RecordFields:
        """Returns the converted record. If the function fails, it raises `SampleError`."""
        keys = list(raw) if isinstance(raw, dict) else []  # the function may change `raw`
        try:
            record = self._function(raw)
        except MemoryError:  # not the record's fault: another rank may have room for it
            raise
        except Exception as error:
            cause = f"{self._setting} raised {describe_error(error)}"
            if isinstance(error, KeyError):
                cause += f"; the record has the keys {keys!r:.200}"
            raise SampleError(cause) from None
        if not isinstance(record, Mapping):
            raise SampleError(f"{self._setting} returned {record!r:.60}; it must return a dict")
        try:
            record = _as_stored_types(record)
        except (TypeError, OSError, RecursionError) as error:
            raise SampleError(f"{self._setting} returned an unusable record: {error}") from None
        check_nesting(record, max_nesting)
        return record


def format_fingerprint(name: str | None) -> str | None:
    """Returns a string that changes when `data.format` or the file with its function does."""
    if name is None or not is_user_format(name):
        return name
    _require_import_path(name)
    function = import_target(name, f"data.format={name}")
    for owner in (inspect.getmodule(function), function):  # a notebook's module has no source
        with suppress(TypeError, OSError):
            source = inspect.getsource(owner)  # type: ignore[arg-type]
            return f"{name}:{hashlib.sha256(source.encode()).hexdigest()}"
    return secrets.token_hex()  # a change could not be noticed, so no cached index may match


def _require_import_path(import_path: str) -> None:
    require(
        "." in import_path or ":" in import_path,
        f"data.format={import_path} is not a known format. Leave it unset to detect the format, "
        f"use {' or '.join(FORMATS)}, or give the import path of {_CONTRACT}.",
    )


def _as_stored_types(value: Any) -> Any:
    """Converts tuples, paths, PIL images and NumPy values to the types that a data file holds."""
    if isinstance(value, Mapping):
        return {str(key): _as_stored_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_stored_types(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, PIL.Image.Image):
        return image_bytes(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, _SCALARS):
        return value
    raise TypeError(
        f"it holds a {type(value).__name__}; use text, numbers, lists, dicts, paths, bytes and "
        "PIL images"
    )
