"""Keeping API keys, tokens and passwords out of run folders and logs.

A secret is known by its name: that of an environment variable, of a callback's argument, or of a
key on the command line. Its value is then hidden wherever it appears.
"""

import dataclasses
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from nemo_vlm.config.run import RunConfig

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(^|[._+-])((api|access|secret|private|auth)[_-]?(key|token)|token|secret|password|passwd"
    r"|credentials?|auth|authorization|webhook(_url)?)$",
    re.I,
)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_SHORTEST = 8  # a shorter value is hidden only under its own name: it may be an ordinary word


def scrub(text: str, config: RunConfig) -> str:
    return _scrubber(config)(text)


def without_secrets(config: RunConfig) -> RunConfig:
    """The config as it may be written down or sent to a logger."""
    return _cleaned(config, _scrubber(config))


def command_line(config: RunConfig) -> list[str]:
    clean = _scrubber(config)
    named = re.compile(r"([\w.+-]+)([=:]\s*)([^,{}\s]+)")  # also inside a {key: value} override

    def hide(match: re.Match[str]) -> str:
        return match[1] + match[2] + HIDDEN if _SECRET_NAME.search(match[1]) else match[0]

    return [named.sub(hide, clean(word)) for word in sys.argv]


def _scrubber(config: RunConfig) -> Callable[[str], str]:
    values = {
        value
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) or name.upper().endswith("_KEY")
    }
    values |= set(_secret_values(config.trainer.callbacks))
    longest_first = sorted((v for v in values if len(v) >= _SHORTEST), key=len, reverse=True)

    def clean(text: str) -> str:
        for value in longest_first:
            text = text.replace(value, HIDDEN)
        return _URL_PASSWORD.sub(HIDDEN, text)

    return clean


def _secret_values(tree: Any, name: str = "") -> Iterator[str]:
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from _secret_values(value, str(key))
    elif isinstance(tree, list | tuple):
        for value in tree:
            yield from _secret_values(value, name)
    elif _SECRET_NAME.search(name):
        yield str(tree)


def _cleaned(tree: Any, clean: Callable[[str], str], name: str = "") -> Any:
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        names = [field.name for field in dataclasses.fields(tree)]
        return dataclasses.replace(tree, **{n: _cleaned(getattr(tree, n), clean) for n in names})
    if isinstance(tree, dict):
        return {key: _cleaned(value, clean, str(key)) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(_cleaned(value, clean, name) for value in tree)
    if tree is None or isinstance(tree, bool):
        return tree
    if _SECRET_NAME.search(name):
        return HIDDEN
    return clean(tree) if isinstance(tree, str) else tree
