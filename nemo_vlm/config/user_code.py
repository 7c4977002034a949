"""Imports the classes and functions that a config names, and checks what they return."""

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

from nemo_vlm.config.errors import UserError, require


@contextmanager
def user_code_errors(failure: str, advice: str) -> Iterator[None]:
    """Turns any error in the block into the `UserError` `<failure>: <cause>. <advice>`."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise UserError(f"{failure}: {cause}. {advice}") from error


def import_target(target: str, setting: str, advice: str = "") -> Any:
    """Imports and returns the class, function or module that a dotted path names.

    Args:
        target: A path such as `package.module.Class` or `module:function`.
        setting: The user's `key=value`, which starts the error message.
        advice: A sentence to add to that message.
    """
    advice = f"Its module must be on PYTHONPATH. {advice}".rstrip()
    with user_code_errors(f"{setting} cannot be imported", advice):
        owner, _, name = target.replace(":", ".").rpartition(".")
        return getattr(_import_owner(owner), name) if owner else import_module(name)


def import_function(target: str, setting: str, contract: str) -> Callable[..., Any]:
    """Imports a function or a callable object, or builds a callable class without arguments.

    Args:
        target: Its import path.
        setting: The user's `key=value`, which starts an error message.
        contract: What it should be, such as "a function that takes a record".
    """
    function = import_target(target, setting)
    if isinstance(function, type):
        with user_code_errors(f"{setting} cannot be built", "The class gets no arguments."):
            function = function()
    require(callable(function), f"{setting} cannot be called. Name {contract}.")
    return function


def describe_error(error: Exception) -> str:
    """Returns the type and message of a user's function's error, and the line that led to it."""
    message = str(error).partition("\n")[0]
    description = f"{type(error).__name__}: {message:.200}" if message else type(error).__name__
    frames = traceback.extract_tb(error.__traceback__)[1:]  # the first is the function's caller
    if not frames:
        return description
    last = [frame for frame in frames if frame.filename == frames[0].filename][-1]
    return f"{description} (at {Path(last.filename).name}:{last.lineno})"


def _import_owner(path: str) -> Any:
    """Imports a module, or a class in one. `pkgutil.resolve_name` rejects names with hyphens."""
    parent, _, name = path.rpartition(".")
    owner = _import_owner(parent) if parent else None
    is_module = not parent or (hasattr(owner, "__path__") and find_spec(path))
    return import_module(path) if is_module else getattr(owner, name)


def instantiate(key: str, target: str, arguments: dict[str, Any]) -> Any:
    """Imports `target`, and calls it with `arguments`. `key` is its section, for messages."""
    setting = f"{key}._target_={target}"
    factory = import_target(target, setting)
    with user_code_errors(
        f"{setting} cannot be built", "The keys beside _target_ are its arguments."
    ):
        return factory(**arguments)


def as_score(value: Any, source: str, place: str) -> float | None:
    """Validates what a reward or a metric returned for one answer, and returns it as a float.

    Args:
        value: A finite number, a 0-d array of one, or None where the function does not apply.
        source: The function's name, for the error message.
        place: The sample's file and line, for the error message.
    """
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    require(
        value is None or (isinstance(number, Real) and math.isfinite(number)),
        f"{source} returned {value!r:.60} on {place}. It must return a finite number, or None "
        "where it does not apply.",
    )
    return None if value is None else float(number)
