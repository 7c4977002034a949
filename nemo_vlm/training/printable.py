"""Text from users' files and from models, made safe to print."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

# Control codes but for tab and newline, codes that reorder text, and what UTF-8 cannot encode.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with whatever a terminal would obey spelt out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str, width: int) -> str:
    text = " ".join(printable(text).split())
    return text if len(text) <= width else text[: width - 3] + "..."


@contextmanager
def unless_closed(stream: TextIO) -> Iterator[None]:
    """Flushes what is written inside. A closed pipe or terminal is no reason to end a run."""
    try:
        yield
        stream.flush()
    except OSError:
        # The text is still in the buffer, and would fail the flush at each fork and at the exit.
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
