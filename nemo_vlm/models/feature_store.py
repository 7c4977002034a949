"""Stores tensors in a folder of limited size, writing them from a background thread."""

import hashlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nemo_vlm.data.cache import write_atomically

logger = logging.getLogger(__name__)

_DIGEST_BYTES = hashlib.sha256().digest_size
_MAX_QUEUED_BYTES = 2**30  # with more than this queued, new entries are dropped


class Store:
    """An on-disk LRU cache of tensors. Writes are atomic, and a checksum detects damaged files."""

    def __init__(self, folder: Path, max_bytes: float) -> None:
        self.folder, self.max_bytes = folder, max_bytes
        self._reserved_bytes = 0.0  # bytes that may be written before the folder is measured again
        self._writable = True
        self._unwritten: dict[str, Tensor] = {}
        self._writer = ThreadPoolExecutor(1)

    def get(self, name: str, device: torch.device) -> Tensor | None:
        """Returns the tensor's bytes as uint8 on `device`, or None if it is not stored."""
        values = self._unwritten.get(name)
        values = self._read(self.folder / name, device.type == "cuda") if values is None else values
        return None if values is None else values.to(device, non_blocking=True)

    def put(self, name: str, tensor: Tensor) -> None:
        """Queues the tensor for writing, without waiting for the disk or for the GPU."""
        queued_bytes = sum(map(len, list(self._unwritten.values())))
        fits = tensor.nbytes + _DIGEST_BYTES <= self.max_bytes and queued_bytes < _MAX_QUEUED_BYTES
        if self._writable and fits and name not in self._unwritten:
            self._unwritten[name] = tensor.flatten().view(torch.uint8).to("cpu", non_blocking=True)
            copied = torch.get_device_module(tensor.device).Event()
            copied.record()
            self._writer.submit(self._write, name, copied)

    def flush(self) -> None:
        """Waits until every queued tensor is written."""
        if self._unwritten:
            self._writer.submit(int).result()

    def _read(self, path: Path, pinned: bool) -> Tensor | None:
        """Returns a file's bytes, or None if it is missing or its checksum is wrong.

        Touches a valid file, to mark it as recently used.
        """
        try:
            with path.open("rb") as file:
                size = max(os.fstat(file.fileno()).st_size - _DIGEST_BYTES, 0)
                values = torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
                file.readinto(values.numpy().data)
                checksum = file.read()
        except OSError:
            return None
        if checksum != _checksum(values.numpy().data):
            return None
        with suppress(OSError):
            path.touch()  # eviction goes by modification time
        return values

    def _write(self, name: str, copied: torch.Event) -> None:
        """Writes a queued tensor once it is on the host. A disk error stops further caching."""
        copied.synchronize()
        values = self._unwritten[name].numpy().data
        size = len(values) + _DIGEST_BYTES
        try:
            if size > self._reserved_bytes:
                self._evict_and_reserve(size)
            write_atomically(
                self.folder / name, lambda file: file.writelines([values, _checksum(values)])
            )
            self._reserved_bytes -= size
        except OSError as error:
            if self._writable:
                logger.warning(
                    "cache_dir is full or unwritable (%s), so no more vision features are cached.",
                    error.strerror,
                )
            self._writable = False
        finally:
            del self._unwritten[name]

    def _evict_and_reserve(self, size: int) -> None:
        """Evicts the oldest entries to free `size` bytes, or 1% of the limit if that is more.

        It reserves no more than that, because other runs write to the same folder.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        self._reserved_bytes = max(size, self.max_bytes / 100)
        entries = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, Path(entry.path)))
        excess = sum(entry[1] for entry in entries) + self._reserved_bytes - self.max_bytes
        for _, length, path in sorted(entries):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= length


def _checksum(values: memoryview) -> bytes:
    """Hashes the words' sum, which finds lost or zeroed blocks much faster than a full hash."""
    words = np.frombuffer(values, np.uint64, len(values) // 8)
    summary = len(values), int(words.sum()), bytes(values[words.nbytes :])
    return hashlib.sha256(repr(summary).encode()).digest()
