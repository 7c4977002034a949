"""Reads a multiple-choice question whose options are stored apart from it."""

import re
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from nemo_vlm.data.conversation import BadSample
from nemo_vlm.data.formats.values import Record, as_list, as_text, is_empty, plain_name


def with_options(question: str, answer: Any, row: Record, nesting: int) -> str:
    """Returns the question, with a lettered line for each option that it does not yet list."""
    options = _pop_options(row, answer, nesting)
    if options and _may_be_index(answer, options):
        raise BadSample(
            f"the answer {answer!r:.20} may count the options from 0 or from 1; "
            "give the option's letter or its text"
        )
    lines, is_asked = [], True
    for letter, option in options.items():
        label = rf"\(?{re.escape(letter)}[.):]\s+"
        text = re.sub(f"^{label}", "", as_text(option))
        lines.append(f"{letter}. {text}")
        is_asked = is_asked and bool(re.search(label + re.escape(text), question))
    return question if is_asked else "\n".join(filter(None, [question, *lines]))


def _may_be_index(answer: Any, options: dict[str, Any]) -> bool:
    answer = answer.strip() if isinstance(answer, str) else answer
    is_number = answer.isdecimal() if isinstance(answer, str) else type(answer) is int
    if not is_number or answer in options.values():
        return False
    # A table's 12 is text beside options that are numbers, but it is too large to count them.
    return float(str(answer)) <= len(options) or str(answer) not in map(as_text, options.values())


def _pop_options(row: Record, answer: Any, nesting: int) -> dict[str, Any]:
    """Takes the options, by letter, from a list, an object, or the columns A, B and so on."""
    for key in ("options", "choices"):
        options = as_list(row[key], nesting) if isinstance(row.get(key), str) else row.get(key)
        if isinstance(options, list):
            if len(options) > len(ascii_uppercase):
                raise BadSample(f"{len(options)} {key} are more than there are letters")
            options = dict(zip(ascii_uppercase, options, strict=False))
        if isinstance(options, dict) and not any(isinstance(o, list) for o in options.values()):
            del row[key]
            return {letter: option for letter, option in options.items() if not is_empty(option)}
    if "a" not in row or "b" not in row:
        return {}
    letters = [letter for letter in ascii_lowercase[:10] if not is_empty(row.get(letter))]
    is_choice = isinstance(answer, str) and plain_name(answer) in letters
    return {letter.upper(): row.pop(letter) for letter in letters} if is_choice else {}
