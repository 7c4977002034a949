"""Translates `key=value`, as people type it, into Hydra's override grammar.

That grammar rejects or misreads most sentences and many paths. So the values of keys that hold
text, according to the schema, are quoted here.
"""

import glob
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import escape
from nemo_vlm.config.run import DataSource

# Keys that name a file or a model to read. With --multirun, commas in their values make a sweep.
_PATH_KEYS = ("pretrained", "tokenizer", "media_root", "train", "val", "image", "video", "baseline")
_TEXT_TYPES = (str, Path, DataSource)


def to_hydra(key: str, value: str, kind: Any, sweeping: bool) -> str:
    """Returns the Hydra override that sets `key`, whether or not a YAML file has that key.

    Args:
        key: The dotted key.
        value: The value as the user typed it.
        kind: The key's type in the schema, or None if the schema does not have it.
        sweeping: Whether `--multirun` is on.
    """
    if get_origin(kind) is dict:
        with suppress(ValueError):  # accept JSON too, whose quoted keys Hydra rejects
            value = quote(json.loads(value))
    if key == "generation.stop" and value.startswith(('["', '"')):
        with suppress(ValueError):  # JSON has escapes for line breaks
            return f"++{key}={quote(json.loads(value))}"
    takes_list = any(item in _TEXT_TYPES for item in get_args(kind))
    if value == "null" or not is_text(kind):
        parse(f"{key}={value}")
    elif sweeping and re.fullmatch(r"choice\(.*\)", value, re.DOTALL):
        value = ",".join(map(quote, parse(f"{key}={value}").sweep_iterator()))
    elif takes_list or key.rpartition(".")[2] in _PATH_KEYS:
        choices = _split_at_commas(value) if sweeping and not _path_exists(value) else [value]
        value = ",".join(quote(_parse_paths(choice, takes_list)) for choice in choices)
    else:
        value = quote(value)
    return f"++{key}={value}"


def is_text(kind: Any) -> bool:
    """Returns whether a key of this type takes text, or a list of texts."""
    return get_origin(kind) is not dict and any(
        item in _TEXT_TYPES for item in (kind, *get_args(kind))
    )


def parse(override: str) -> Override:
    """Parses one override with Hydra's grammar, and raises a `UserError` if it is invalid."""
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        raise UserError(
            f"Cannot read {override}. Write lists as [a,b], and put other text with "
            f"punctuation in a second pair of quotes: key=\"'text'\"."
        ) from None


def _parse_paths(text: str, takes_list: bool) -> Any:
    """Returns `text` if that path exists. Otherwise parses it as a list, mapping or quoted path."""
    if _path_exists(text):
        return text
    if takes_list and text.startswith("[") and text.endswith("]"):
        return [_parse_paths(item, False) for item in _split_at_commas(text[1:-1]) if item]
    if re.fullmatch(r"""'.*'|".*"|\{\s*\w+\s*:.*\}""", text, re.DOTALL):
        return parse(f"entry={text}").value()
    return text


def _split_at_commas(text: str) -> list[str]:
    """Splits at commas, except inside quotes, brackets, braces or an existing file's name."""
    pieces, items = text.split(","), []
    while pieces:
        candidates = [",".join(pieces[:count]).strip() for count in range(1, len(pieces) + 1)]
        complete = [
            candidate for candidate in reversed(candidates) if _path_exists(candidate)
        ] or filter(_is_balanced, candidates)
        items.append(next(iter(complete), candidates[0]))
        del pieces[: items[-1].count(",") + 1]
    return items


def _is_balanced(text: str) -> bool:
    """Returns whether `text` closes the quotes, brackets and braces that it opens."""
    if text[:1] in ("'", '"'):
        return len(text) > 1 and text.endswith(text[0])
    return text.count("[") == text.count("]") and text.count("{") == text.count("}")


def _path_exists(text: str) -> bool:
    """Returns whether `text` is an existing path, or a glob with a match."""
    path = os.path.expanduser(text)  # noqa: PTH111 - unlike pathlib's, these two never raise
    if os.path.exists(path):  # noqa: PTH110
        return True
    return "*" in path and not path.startswith("[") and any(glob.iglob(path))  # noqa: PTH207


def quote(value: Any) -> str:
    """Quotes `value` so that Hydra reads it back unchanged."""
    if isinstance(value, QuotedString):
        value = value.text
    if isinstance(value, list):
        return f"[{','.join(map(quote, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{quote(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        return QuotedString(escape(value), Quote.double).with_quotes()
    return "null" if value is None else str(value)
