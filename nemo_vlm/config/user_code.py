"""Imports the classes and functions that a config names, and checks what they return."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pkgutil import resolve_name
from typing import Any

from nemo_vlm.config.errors import UserError, require


@contextmanager
def reworded(failure: str, advice: str) -> Iterator[None]:
    """Turns any error of a user's code into a message."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise UserError(f"{failure}: {cause}. {advice}") from error


def import_target(target: str, setting: str, advice: str = "") -> Any:
    """Returns what a dotted path names. `setting` is how the user wrote it."""
    advice = f"Its module must be on PYTHONPATH. {advice}".rstrip()
    with reworded(f"{setting} cannot be imported", advice):
        try:
            return resolve_name(target)
        except AttributeError:  # It hides why a submodule did not import, unless told of one.
            return resolve_name(target if ":" in target else ":".join(target.rsplit(".", 1)))


def instantiate(key: str, target: str, arguments: dict[str, Any]) -> Any:
    setting = f"{key}._target_={target}"
    kind = import_target(target, setting)
    with reworded(f"{setting} cannot be built", "The keys beside _target_ are its arguments."):
        return kind(**arguments)


def as_score(value: Any, source: str, place: str) -> float | None:
    """Returns what a reward or a metric gave for one answer, which may be in a 0-d array."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    require(
        value is None or (isinstance(number, Real) and math.isfinite(number)),
        f"{source} returned {value!r:.60} on {place}. It must return a finite number, or None "
        "where it does not apply.",
    )
    return None if value is None else float(number)
