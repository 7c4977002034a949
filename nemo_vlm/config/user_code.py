"""Imports the classes and functions that a config names, and checks what they return."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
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
        owner, _, name = target.replace(":", ".").rpartition(".")
        return getattr(_import_owner(owner), name) if owner else import_module(name)


def _import_owner(path: str) -> Any:
    """Returns a module, or a class in one. `pkgutil.resolve_name` refuses a name with a hyphen."""
    parent, _, name = path.rpartition(".")
    owner = _import_owner(parent) if parent else None
    is_module = not parent or (hasattr(owner, "__path__") and find_spec(path))
    return import_module(path) if is_module else getattr(owner, name)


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
