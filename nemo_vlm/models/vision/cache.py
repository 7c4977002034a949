"""A frozen vision encoder's features, kept on disk so that it sees each image only once."""

import hashlib
import logging
import os
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_vlm.config.model import PartConfig
from nemo_vlm.data.cache import write_whole
from nemo_vlm.data.pack import Pack
from nemo_vlm.models.vision.encoder import VisionEncoder
from nemo_vlm.parallel.rows import to_device

logger = logging.getLogger(__name__)

_DIGEST_BYTES = hashlib.sha256().digest_size


class FeatureCache:
    """An entry is named after the encoder's weights and the very pixels that it was given.

    So nothing is ever stale, and runs can share the folder. An entry appears whole, and ends with
    a checksum in case the machine loses power before it reaches the disk.
    """

    def __init__(self, encoder: VisionEncoder, folder: Path, max_bytes: float) -> None:
        self.encoder, self.folder, self.max_bytes = encoder, folder, max_bytes
        self.recurring: NDArray[np.bool_] | None = None  # which samples' media to keep; None is all
        self._room = 0.0  # bytes that may be written before the folder is measured again
        self._writable = True
        self._arriving: dict[Path, tuple[Tensor, torch.Event]] = {}  # on their way to the host
        self.hits: list[list[int]] = []  # the grids that were found; whoever reads it empties it

    def serves(self, pack: Pack) -> bool:
        """A pack with nothing worth keeping is better encoded in one go."""
        return any(self._recurs(pack, sample) for sample in pack.view_samples)

    def _recurs(self, pack: Pack, sample: int) -> bool:
        return sample >= 0 and (
            self.recurring is None or self.recurring[pack.samples[sample].index]
        )

    def features(self, pack: Pack) -> list[Tensor]:
        """The features and taps of all the pack's views, `[patches, width]` each."""
        assert pack.pixels is not None
        views = np.split(pack.pixels, np.cumsum(pack.grids.prod(axis=1))[:-1])
        found = []
        for pixels, grid, sample in zip(views, pack.grids, pack.view_samples, strict=True):
            name = hashlib.sha256(self._identity + grid.tobytes())
            name.update(np.ascontiguousarray(pixels).data)
            path = self.folder / name.hexdigest()
            self.flush(wait=False)
            stacked = self._read(path, len(pixels))
            if stacked is None:
                # One at a time: in a batch, rounding would depend on what else was missing.
                encoded = self.encoder(to_device(pixels, self._weight.device), grid[None])
                stacked = torch.stack([encoded.features, *encoded.taps])
                if self._recurs(pack, sample):
                    self._send_to_host(path, stacked)
            else:
                self.hits.append(grid.tolist())
            found.append(stacked)
        self.flush(wait=False)
        return list(torch.cat(found, dim=1).unbind())

    def flush(self, wait: bool = True) -> None:
        """Writes the new entries; without `wait`, only those that have reached the host."""
        for path, (stacked, arrived) in list(self._arriving.items()):
            if wait or arrived.query():
                arrived.synchronize()
                self._write(path, stacked)
                del self._arriving[path]

    def _send_to_host(self, path: Path, stacked: Tensor) -> None:
        """Into pinned memory, without waiting for the work that a GPU has queued."""
        arrived = torch.get_device_module(stacked.device).Event()
        self._arriving[path] = stacked.to("cpu", non_blocking=True), arrived
        arrived.record()

    @property
    def _weight(self) -> Tensor:
        return self.encoder.patch_embedding.weight

    @cached_property
    def _identity(self) -> bytes:
        settings = replace(self.encoder.vision, pretrained=None, **vars(PartConfig()))
        arithmetic = (settings, self._weight.dtype, self._weight.device.type, torch.__version__)
        digest = hashlib.sha256(repr(arithmetic).encode())
        for parameter in self.encoder.parameters():
            digest.update(_raw(parameter))
        return digest.digest()

    def _read(self, path: Path, patches: int) -> Tensor | None:
        try:
            with path.open("rb") as file:
                size = max(os.fstat(file.fileno()).st_size - _DIGEST_BYTES, 0)
                values = torch.empty(size, dtype=torch.uint8, pin_memory=self._weight.is_cuda)
                file.readinto(values.numpy().data)
                checksum = file.read()
        except OSError:
            return None
        if checksum != _checksum(values.numpy().data):
            return None
        with suppress(OSError):
            path.touch()  # the least recently used go first
        stacked = values.to(self._weight.device, non_blocking=True).view(self._weight.dtype)
        return stacked.view(-1, patches, self.encoder.vision.hidden_size)

    def _write(self, path: Path, stacked: Tensor) -> None:
        size = stacked.nbytes + _DIGEST_BYTES
        if not self._writable or size > self.max_bytes:
            return
        values = _raw(stacked)
        try:
            if size > self._room:
                self._make_room(size)
            write_whole(path, lambda file: file.writelines([values, _checksum(values)]))
            self._room -= size
        except OSError as error:
            self._writable = False
            logger.warning(
                "cache_dir is full or unwritable (%s), so no more vision features are kept.",
                error.strerror,
            )

    def _make_room(self, size: int) -> None:
        """Frees a little more than `size`. Other runs write here too, so it claims no more."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._room = max(size, self.max_bytes / 100)
        entries = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, Path(entry.path)))
        excess = sum(entry[1] for entry in entries) + self._room - self.max_bytes
        for _, length, path in sorted(entries):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= length


def _checksum(values: memoryview) -> bytes:
    """A sum finds lost or zeroed blocks, many times faster than a hash of them all."""
    words = np.frombuffer(values, np.uint64, len(values) // 8)
    summary = len(values), int(words.sum()), bytes(values[words.nbytes :])
    return hashlib.sha256(repr(summary).encode()).digest()


def _raw(tensor: Tensor) -> memoryview:
    return tensor.detach().flatten().view(torch.uint8).cpu().numpy().data
