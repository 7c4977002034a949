"""Claims and locks a run's folder, and keeps its run.json."""

import contextlib
import errno
import fcntl
import importlib.metadata
import json
import logging
import os
import platform
import shlex
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from nemo_vlm import __version__
from nemo_vlm.atomic import atomic_write
from nemo_vlm.checkpoint.folders import RECORD
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.run import RunConfig
from nemo_vlm.run_folder.secrets import command_line

logger = logging.getLogger(__name__)

_WRITTEN_BY_A_RUN = (
    "run.json",
    "config.yaml",
    "metrics.jsonl",
    "skipped.jsonl",
    "checkpoints",
    "hf",
)
_PACKAGES = ("torch", "megatron-core", "lightning", "hydra-core", "transformers", "tokenizers")
_PACKAGES_FOR_DATA = ("numpy", "pillow", "av", "pyarrow")


class RunFolder:
    """Manages the folder that `run_dir` names. Only rank 0 changes it."""

    def __init__(self, run_dir: str) -> None:
        self.path = Path(run_dir)
        self.checkpoints = self.path / "checkpoints"
        self.export = self.path / "hf"
        self._record = self.path / "run.json"
        self._lock: int | None = None
        self._is_new = False

    @property
    def how_to_resume(self) -> str:
        return f"To resume, run the same command with run_dir={shlex.quote(str(self.path))}"

    def claim(self) -> None:
        """Creates the folder if needed, and locks it until `release` or the process's end."""
        with self.writing():
            self._refuse_others_files()
            self._is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        if not lock(descriptor):
            os.close(descriptor)
            raise UserError(
                f"Another run is using {self.path}. Wait for it to end, or choose another run_dir."
            )
        self._lock = descriptor

    def release(self) -> None:
        if self._lock is None:
            return
        with contextlib.suppress(OSError):
            if self._is_new and not self.record():  # a run that was refused leaves no folder
                (self.path / ".lock").unlink()
                self.path.rmdir()
        os.close(self._lock)
        self._lock = None

    def record(self) -> dict[str, Any]:
        """Returns what run.json holds, or nothing if another program wrote it."""
        try:
            record = json.loads(self._record.read_bytes())
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) and record.get("tool") == "nemo-vlm" else {}

    def note(self, **facts: Any) -> None:
        text = json.dumps({"tool": "nemo-vlm", **self.record(), **facts}, indent=1)
        with self.writing(), atomic_write(self._record) as partial:
            partial.write_text(text + "\n")

    def note_start(self, config: RunConfig, step: int, fingerprints: dict[str, Any]) -> None:
        start = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "after_step": step,
            "command": command_line(config),
            "versions": _versions(),
        }
        starts = [*self.record().get("starts", []), start]
        self.note(fingerprints=fingerprints, starts=starts, stopped_early=None)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror or error}. "
                "Free some space there, or choose another run_dir."
            ) from None

    def _refuse_others_files(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run_dir={self.path} is a file. Choose a folder.")
        taken = [name for name in _WRITTEN_BY_A_RUN if os.path.lexists(self.path / name)]
        if taken and not self.record() and not any(self.checkpoints.glob(f"step-*/{RECORD}")):
            raise UserError(
                f"{self.path} is not a training run's folder, and a run would overwrite its "
                f"{', '.join(taken)}. Choose another run_dir."
            )


def check_folder_is_free(config: RunConfig) -> None:
    """Refuses what `claim` would refuse, without waiting for torch to be imported."""
    folder = RunFolder(config.run_dir)
    if folder.path.exists():
        folder.claim()
        folder.release()


def lock(descriptor: int) -> bool:
    """Locks an open file until it is closed. Returns False if another process holds it."""
    for _ in range(10):  # a run that has just been killed takes a moment to die
        try:
            # lockf, because forked workers would inherit flock's lock and could outlive us.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                time.sleep(0.1)
                continue
            logger.warning("run_dir's file system has no locks, so a second run is not kept out.")
        return True
    return False


def _versions() -> dict[str, str]:
    versions = {"nemo-vlm": __version__, "python": platform.python_version()}
    for package in (*_PACKAGES, *_PACKAGES_FOR_DATA):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
