"""Creates and locks a run's folder, and maintains its run.json."""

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
from nemo_vlm.config.migrations import upgrade_run_record, with_version
from nemo_vlm.config.run import RunConfig
from nemo_vlm.run_folder.secrets import command_line

logger = logging.getLogger(__name__)

_RUN_OUTPUTS = (
    "run.json",
    "config.yaml",
    "metrics.jsonl",
    "skipped.jsonl",
    "report.html",
    "val_answers.jsonl",
    "checkpoints",
    "hf",
)
_PACKAGES = ("torch", "megatron-core", "lightning", "hydra-core", "transformers", "tokenizers")
_DATA_PACKAGES = ("numpy", "pillow", "av", "pyarrow")


class RunFolder:
    """Manages the folder that `run_dir` names. Only rank 0 changes it."""

    def __init__(self, run_dir: str) -> None:
        self.path = Path(run_dir)
        self.checkpoints = self.path / "checkpoints"
        self.export = self.path / "hf"
        self._record_file = self.path / "run.json"
        self._lock_descriptor: int | None = None
        self._is_new = False

    @property
    def how_to_resume(self) -> str:
        """Returns a sentence that tells the user how to resume this run."""
        return f"To resume, run the same command with run_dir={shlex.quote(str(self.path))}"

    def claim(self) -> None:
        """Creates the folder if needed, and locks it until `release` or the process's end."""
        with self.writing():
            self._check_no_foreign_files()
            self._is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        if not try_lock(descriptor):
            os.close(descriptor)
            raise UserError(
                f"Another run is using {self.path}. Wait for it to end, or choose another run_dir."
            )
        self._lock_descriptor = descriptor

    def release(self) -> None:
        """Unlocks the folder, and deletes it if `claim` created it and no run started there."""
        if self._lock_descriptor is None:
            return
        with contextlib.suppress(OSError):
            if self._is_new and not self.record():
                (self.path / ".lock").unlink()
                self.path.rmdir()
        os.close(self._lock_descriptor)
        self._lock_descriptor = None

    def record(self) -> dict[str, Any]:
        """Returns the content of run.json, or {} if it is missing, damaged or another program's."""
        try:
            record = json.loads(self._record_file.read_bytes())
        except (OSError, ValueError):
            return {}
        if not isinstance(record, dict) or record.get("tool") != "nemo-vlm":
            return {}
        return upgrade_run_record(record, self._record_file)

    def update_record(self, **fields: Any) -> None:
        """Merges `fields` into run.json, and creates that file if needed."""
        text = json.dumps(with_version({"tool": "nemo-vlm", **self.record(), **fields}), indent=1)
        with self.writing(), atomic_write(self._record_file) as partial:
            partial.write_text(text + "\n")

    def record_start(self, config: RunConfig, step: int, fingerprints: dict[str, Any]) -> None:
        """Adds this start's time, command line and package versions to run.json.

        Args:
            config: The run's config, which is used to hide secrets in the command line.
            step: The step that the run resumes after, or 0 for a new run.
            fingerprints: The hashes of the base weights, the data and the tokenizer.
        """
        start = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "after_step": step,
            "command": command_line(config),
            "versions": _package_versions(),
        }
        starts = [*self.record().get("starts", []), start]
        self.update_record(fingerprints=fingerprints, starts=starts, stopped_early=None)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turns an OSError in the block, such as a full disk, into a `UserError`."""
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror or error}. "
                "Free some space there, or choose another run_dir."
            ) from None

    def _check_no_foreign_files(self) -> None:
        """Raises a `UserError` if a run would overwrite files that no run of ours wrote."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run_dir={self.path} is a file. Choose a folder.")
        existing = [name for name in _RUN_OUTPUTS if os.path.lexists(self.path / name)]
        if existing and not self.record() and not any(self.checkpoints.glob(f"step-*/{RECORD}")):
            raise UserError(
                f"{self.path} is not a training run's folder, and a run would overwrite its "
                f"{', '.join(existing)}. Choose another run_dir."
            )


def check_folder_is_free(config: RunConfig) -> None:
    """Raises the errors that `RunFolder.claim` would, before the slow import of torch."""
    folder = RunFolder(config.run_dir)
    if folder.path.exists():
        folder.claim()
        folder.release()


def try_lock(descriptor: int) -> bool:
    """Locks an open file until it is closed. Returns False if another process holds it."""
    for _ in range(10):  # a run that has just been killed takes a moment to die
        try:
            # lockf, because forked workers would inherit flock's lock and could outlive us.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                time.sleep(0.1)
                continue
            logger.warning("run_dir's file system has no locks. Do not start a second run in it.")
        return True
    return False


def _package_versions() -> dict[str, str]:
    versions = {"nemo-vlm": __version__, "python": platform.python_version()}
    for package in (*_PACKAGES, *_DATA_PACKAGES):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
