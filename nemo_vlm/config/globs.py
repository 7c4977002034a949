"""Globs over folders and files whose names have brackets."""

import glob


def with_literal_brackets(pattern: str) -> str:
    """Brackets stand for themselves where a name has them, and elsewhere for a set of letters."""
    parts = pattern.split("/")
    for place, part in enumerate(parts):
        if "[" in part:
            literal = part.replace("[", "[[]")
            if any(glob.iglob("/".join([*parts[:place], literal]), recursive=True)):  # noqa: PTH207
                parts[place] = literal
    return "/".join(parts)
