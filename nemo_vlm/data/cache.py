"""Files under `cache_dir`, which may be shared with other runs, full or unwritable."""

import contextlib
import logging
import multiprocessing.util
import secrets
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from nemo_vlm.config.errors import UserError

logger = logging.getLogger(__name__)


class Cache:
    def __init__(self, cache_dir: str, quiet: bool) -> None:
        self.folder = Path(cache_dir).expanduser().absolute() / "data"
        # Named now and made when needed, so that forked workers share it and we remove it.
        self.spare = Path(tempfile.gettempdir(), f"nemo-vlm-{secrets.token_hex(8)}")
        # Unlike atexit, this runs at the end of a forked rank too, and never in its workers.
        multiprocessing.util.Finalize(None, shutil.rmtree, (self.spare, True), exitpriority=0)
        self._silent = quiet

    def keep(self, name: str, write: Callable[[BinaryIO], object]) -> None:
        """For a file that only saves time."""
        try:
            write_whole(self.folder / name, write)
        except OSError:
            self._warn()

    def need(self, name: str, write: Callable[[BinaryIO], object]) -> Path:
        """For a file that the run reads from. The name must identify the contents."""
        try:
            if not (self.folder / name).exists():
                write_whole(self.folder / name, write)
            return self.folder / name
        except OSError:
            pass
        try:
            self.spare.mkdir(mode=0o700, exist_ok=True)
            write_whole(self.spare / name, write)
        except OSError as error:
            raise UserError(
                f"Cannot write a working copy of the data under {self.folder.parent} or "
                f"{self.spare.parent} ({error.strerror}). Set cache_dir to a folder with room."
            ) from None
        return self.spare / name

    def warn_if_spare_used(self) -> None:
        """Workers cannot warn only once, so their parent asks afterwards."""
        if self.spare.exists():
            self._warn()

    def remove(self, pattern: str, but: str) -> None:
        with contextlib.suppress(OSError):
            for path in self.folder.glob(pattern):
                if not path.name.startswith(but):
                    path.unlink()

    def _warn(self) -> None:
        if not self._silent:
            logger.warning(
                "cache_dir (%s) is full or unwritable, so every start will read the data again.",
                self.folder.parent,
            )
        self._silent = True


def write_whole(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Readers see all of the file or none of it, even if another run writes it too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as stream:
            write(stream)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
