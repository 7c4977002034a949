"""Turns `key=value`, as people type it, into Hydra's grammar.

That grammar rejects or misreads most sentences and many paths. The schema says which keys hold
text, and their values are quoted here.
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

# Text that names something to read. Under --multirun, commas between such names make a sweep.
_INPUTS = ("pretrained", "tokenizer", "media_root", "train", "val", "image", "video", "baseline")
_TEXT = (str, Path, DataSource)


def to_hydra(key: str, value: str, kind: Any, sweeping: bool) -> str:
    """Returns the override that sets `key`, of type `kind`, whether or not a YAML file has it."""
    if get_origin(kind) is dict:
        with suppress(ValueError):  # JSON, as servers take it, quotes keys, and Hydra does not
            value = quote(json.loads(value))
    takes_list = any(item in _TEXT for item in get_args(kind))
    if value == "null" or not is_text(kind):
        parse(f"{key}={value}")
    elif sweeping and re.fullmatch(r"choice\(.*\)", value, re.DOTALL):
        value = ",".join(map(quote, parse(f"{key}={value}").sweep_iterator()))
    elif takes_list or key.rpartition(".")[2] in _INPUTS:
        choices = _split(value) if sweeping and not _exists(value) else [value]
        value = ",".join(quote(_names(choice, takes_list)) for choice in choices)
    else:
        value = quote(value)
    return f"++{key}={value}"


def is_text(kind: Any) -> bool:
    """Returns whether a key of this type takes text, or a list of texts."""
    return get_origin(kind) is not dict and any(item in _TEXT for item in (kind, *get_args(kind)))


def parse(override: str) -> Override:
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        raise UserError(
            f"Cannot read {override}. Write lists as [a,b], and put other text with "
            f"punctuation in a second pair of quotes: key=\"'text'\"."
        ) from None


def _names(text: str, takes_list: bool) -> Any:
    """Returns the path as typed. If it does not exist, it may be a list or a quoted name."""
    if _exists(text):
        return text
    if takes_list and text.startswith("[") and text.endswith("]"):
        return [_names(item, False) for item in _split(text[1:-1]) if item]
    if re.fullmatch(r"""'.*'|".*"|\{\s*\w+\s*:.*\}""", text, re.DOTALL):
        return parse(f"entry={text}").value()
    return text


def _split(text: str) -> list[str]:
    """Splits at commas, but not in quotes, brackets or braces, nor in the name of a file."""
    pieces, items = text.split(","), []
    while pieces:
        runs = [",".join(pieces[:count]).strip() for count in range(1, len(pieces) + 1)]
        whole = [run for run in reversed(runs) if _exists(run)] or filter(_is_closed, runs)
        items.append(next(iter(whole), runs[0]))
        del pieces[: items[-1].count(",") + 1]
    return items


def _is_closed(text: str) -> bool:
    if text[:1] in ("'", '"'):
        return len(text) > 1 and text.endswith(text[0])
    return text.count("[") == text.count("]") and text.count("{") == text.count("}")


def _exists(text: str) -> bool:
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
