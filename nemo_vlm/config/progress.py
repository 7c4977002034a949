"""Shows the progress of a long phase, and the time that is left."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from rich.console import Console

_FIRST_LINE_S = 5.0  # a phase that ends sooner is not worth a line in a log
_BETWEEN_LINES_S = 10.0

Advance = Callable[[int], None]


@contextmanager
def progress(label: str | None, total: int, unit: str) -> Iterator[Advance]:
    """Yields a function to call with the amount of work that was just done.

    Rank 0 shows it on stderr: a bar that goes when the phase ends, or in a log file a line now and
    then. `unit` is a plural, and "bytes" are shown in MB or GB. Without a label nothing is shown.
    """
    if not label or os.environ.get("RANK", "0") != "0":
        yield unseen
        return
    bar = Bar.on_stderr(total)
    began, done = time.monotonic(), 0
    due = began + (0 if bar else _FIRST_LINE_S)

    def advance(amount: int) -> None:
        nonlocal done, due
        done = min(done + amount, total)
        if (now := time.monotonic()) < due:
            return
        due = now + (Bar.interval_s if bar else _BETWEEN_LINES_S)
        status = _count(done, total, unit)
        if done:
            status += f"  {time_left((now - began) * (total - done) / done)}"
        if bar:
            bar.draw(label, done, status)
        else:
            with suppress(OSError):
                print(f"{label}  {status}", file=sys.stderr, flush=True)

    try:
        advance(0)
        yield advance
    finally:
        if bar:
            bar.close()


def unseen(amount: int) -> None:
    """Ignores progress, where none is shown."""


def time_left(seconds: float) -> str:
    return f"{timedelta(seconds=round(seconds))} left"


def _count(done: int, total: int, unit: str) -> str:
    if unit != "bytes":
        return f"{done:,}/{total:,} {unit}"
    size, name = (1e9, "GB") if total >= 1e9 else (1e6, "MB")
    return f"{done / size:,.1f}/{total / size:,.1f} {name}"


class Bar:
    """A progress bar on a terminal. A second one goes under the first."""

    interval_s = 0.1
    _open: ClassVar[list["Bar"]] = []

    def __init__(self, console: "Console", total: int, transient: bool) -> None:
        from rich.progress import BarColumn, Progress, TextColumn

        self._progress: Progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=self._open[0]._progress.console if self._open else console,
            auto_refresh=False,  # a thread that holds a lock must not be running at a fork
            transient=transient,
            redirect_stdout=sys.stdout.isatty(),
            redirect_stderr=sys.stderr.isatty(),
        )
        self._task = self._progress.add_task("", total=total, status="", visible=False)
        self._open.append(self)
        with suppress(OSError):
            self._progress.start()
            console.show_cursor()  # or a killed run would leave the terminal without one

    @staticmethod
    def on_stderr(total: int) -> "Bar | None":
        """Returns a bar that vanishes when it closes, or None if stderr cannot show one."""
        if not sys.stderr.isatty():
            return None
        from rich.console import Console  # here, as a config's checks have no use for it

        console = Console(stderr=True)
        return None if console.is_dumb_terminal else Bar(console, total, transient=True)

    def draw(self, label: str, done: int, status: str) -> None:
        with suppress(OSError):
            self._progress.update(
                self._task,
                description=label,
                completed=done,
                status=status,
                visible=True,
                refresh=True,
            )

    def close(self) -> None:
        if self in self._open:
            self._open.remove(self)
            with suppress(OSError):
                self._progress.stop()
