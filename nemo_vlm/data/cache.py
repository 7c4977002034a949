"""Files under `cache_dir`, which may be shared with other runs, full or unwritable."""

import contextlib
import fcntl
import logging
import multiprocessing.util
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from nemo_vlm.atomic import atomic_write
from nemo_vlm.config.errors import UserError

logger = logging.getLogger(__name__)


class Cache:
    def __init__(self, cache_dir: str, quiet: bool) -> None:
        self.folder = Path(cache_dir).expanduser().absolute() / "data"
        self._readers = self.folder.with_name("readers")
        # Named now and made when needed, so that forked workers share it and we remove it.
        self.spare = Path(tempfile.gettempdir(), f"nemo-vlm-{secrets.token_hex(8)}")
        # Unlike atexit, this runs at the end of a forked rank too, and never in its workers.
        multiprocessing.util.Finalize(None, shutil.rmtree, (self.spare, True), exitpriority=0)
        self._silent = quiet

    def keep(self, name: str, write: Callable[[BinaryIO], object]) -> None:
        """Writes a file that only saves time, so a failure is only a warning."""
        try:
            write_atomically(self.folder / name, write)
        except OSError:
            self._warn()

    def need(self, name: str, write: Callable[[BinaryIO], object]) -> Path:
        """Returns a file that the run reads, writing it if need be. `name` identifies its contents.

        If the cache cannot take it, it goes to a temporary folder that ends with the run.
        """
        try:
            if not (self.folder / name).exists():
                write_atomically(self.folder / name, write)
            return self.folder / name
        except OSError:
            pass
        try:
            self.spare.mkdir(mode=0o700, exist_ok=True)
            write_atomically(self.spare / name, write)
        except OSError as error:
            raise UserError(
                f"Cannot write a working copy of the data under {self.folder.parent} or "
                f"{self.spare.parent} ({error.strerror}). Set cache_dir to a folder with room."
            ) from None
        return self.spare / name

    def warn_if_spare_used(self) -> None:
        """Warns if `need` used the temporary folder. The parent calls it for all its workers."""
        if self.spare.exists():
            self._warn()

    def hold(self, prefix: str) -> None:
        """Keeps other runs from removing the files that start with `prefix` while we live."""
        with contextlib.suppress(OSError):
            _own_list(self._readers, os.getpid()).write(f"{prefix}\n".encode())

    def remove(self, pattern: str, but: str) -> None:
        """Removes matching files, unless they start with `but` or a live run may hold them."""
        with contextlib.suppress(OSError):
            stale = [path for path in self.folder.glob(pattern) if not path.name.startswith(but)]
            # An index is loaded whole, so its run has no more need of the file.
            held = tuple(_held(self._readers)) if any(p.suffix != ".npz" for p in stale) else ()
            for path in stale:
                if path.suffix == ".npz" or not path.name.startswith(held):
                    path.unlink(missing_ok=True)

    def _warn(self) -> None:
        if not self._silent:
            logger.warning(
                "cache_dir (%s) is full or unwritable, so every start will read the data again.",
                self.folder.parent,
            )
        self._silent = True


@lru_cache(maxsize=32)  # keeps the files open
def _own_list(folder: Path, process: int) -> BinaryIO:
    """Opens this process's list of held prefixes, which is locked until the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{process}-{secrets.token_hex(8)}.held"
    with atomic_write(path, cache=True) as partial:  # or it could be seen before it is locked
        stream = partial.open("ab", buffering=0)
        with contextlib.suppress(OSError):  # where there are no locks, `_held` fails too
            fcntl.flock(stream, fcntl.LOCK_EX)
    multiprocessing.util.Finalize(None, path.unlink, (True,), exitpriority=0)
    return stream


def _held(folder: Path) -> Iterator[str]:
    """Yields the prefixes that live runs hold, and removes the lists of dead runs."""
    for path in folder.glob("*.held"):
        with contextlib.suppress(FileNotFoundError), path.open() as stream:
            try:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield from stream.read().split()
            else:
                path.unlink()


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Writes a cache file atomically, even if another run writes it too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, cache=True) as partial, partial.open("wb") as stream:
        write(stream)
