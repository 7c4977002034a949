"""Makes text from users' files and from models safe to print."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

# Matches control codes except tab and newline, codes that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""Returns `text` with terminal control codes escaped, as in `\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def encodable(text: str, stream: TextIO) -> str:
    """Escapes the characters that the stream cannot encode, as under an ASCII locale."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def one_line(text: str, width: int) -> str:
    """Returns `text` as one printable line, truncated to at most `width` characters."""
    text = " ".join(printable(text).split())
    return text if len(text) <= width else text[: width - 3] + "..."


@contextmanager
def ignore_write_errors(stream: TextIO) -> Iterator[None]:
    """Flushes `stream` after the block, and silences the stream if writing to it fails.

    A failure to print, even because of a full disk, must never stop a run.
    """
    try:
        yield
        stream.flush()
    except OSError:
        _redirect_to_null(stream)


def print_rank_zero(text: str = "") -> None:
    """Prints `text` on rank 0 only, with control codes escaped. A failure to print is ignored."""
    if int(os.environ.get("RANK", 0)) == 0:
        with ignore_write_errors(sys.stdout):
            print(encodable(printable(text), sys.stdout))


class PipeSafeStream:
    """Wraps a stream to discard output once its reader has gone, as after `| head` or a hang-up.

    The command then still writes its files and exits with its usual status. A full disk still
    raises.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._ignore_closed_reader():
            self._stream.write(encodable(text, self._stream))
        return len(text)

    def flush(self) -> None:
        with self._ignore_closed_reader():
            self._stream.flush()

    @contextmanager
    def _ignore_closed_reader(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not isinstance(error, ConnectionError) and error.errno != errno.EIO:
                raise
            _redirect_to_null(self._stream)


def _redirect_to_null(stream: TextIO) -> None:
    """Redirects a stream to the null device, so that flushing it at fork or exit does not fail."""
    with Path(os.devnull).open("w") as null_device:
        os.dup2(null_device.fileno(), stream.fileno())
