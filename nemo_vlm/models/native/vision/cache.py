"""Caches a frozen vision encoder's features on disk, so that it encodes each image only once."""

import hashlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_vlm.config.parts import PartConfig
from nemo_vlm.data.batching.pack import Ints, Pack
from nemo_vlm.models.feature_store import Store
from nemo_vlm.models.native.vision.encoder import VisionEncoder
from nemo_vlm.models.native.vision.patches import cut_patches
from nemo_vlm.nn.quantized import dequantized_values
from nemo_vlm.parallel.device import onednn
from nemo_vlm.parallel.device.meters import matmul_flops
from nemo_vlm.planning.flops import Grid

logger = logging.getLogger(__name__)

_ENCODER_SHARE = 0.5  # the share of a square matmul's FLOP rate that the encoder reaches
_LAYER_SECONDS = 2e-4  # Python's overhead per layer, for an image that is encoded alone
_MAX_LOST_SECONDS = 2.0  # caching stops once reading has cost this much more than encoding


class _Entry(NamedTuple):
    """Describes one vision input of a pack: its cache key, and its rows among the patches."""

    name: str
    rows: range
    grid: Ints
    recurs: bool


class FeatureCache:
    """Caches features under a hash of the encoder's weights and of the input pixels.

    An entry is therefore never stale, and runs can share the folder.

    Args:
        encoder: The whole vision encoder, frozen.
        folder: Where to store the features.
        max_bytes: The folder's size limit.
        flops: Returns the FLOPs of encoding a grid. If given, the cache turns itself off once
            reading has proved slower than encoding.
    """

    def __init__(
        self,
        encoder: VisionEncoder,
        folder: Path,
        max_bytes: float,
        flops: Callable[[Grid], int] | None = None,
    ) -> None:
        self.encoder, self.folder, self.max_bytes = encoder, folder, max_bytes
        self.recurring: NDArray[np.bool_] | None = None  # which samples' media to keep; None is all
        self.hits: list[list[int]] = []  # the grids of cache hits; the caller clears the list
        # Whether to encode cache misses as one batch. Rounding then depends on which inputs
        # missed, and on a CPU batching is no faster.
        self.together = self._weight.is_cuda and not torch.are_deterministic_algorithms_enabled()
        self.is_worthwhile = True  # False once reading has proved slower than encoding
        self._store, self._flops, self._lost_s = Store(folder, max_bytes), flops, 0.0
        self._rate = _ENCODER_SHARE * matmul_flops(self._weight.dtype)

    def serves(self, pack: Pack) -> bool:
        """Returns whether to use the cache. A pack with no recurring media is encoded directly."""
        recurs = any(self._recurs(pack, sample) for sample in pack.grid_samples)
        # If inputs are encoded one by one, keep that up so that rounding does not change mid-run.
        return recurs and (self.is_worthwhile or not self.together)

    def features(self, pack: Pack) -> list[Tensor]:
        """Returns the features and taps of the pack's vision inputs, `[patches, width]` each.

        Encodes the inputs that are not cached, and queues those that recur for writing to disk.
        """
        entries = self._entries(pack)
        features = {entry.name: self._read(entry) for entry in entries}
        missing = list(
            {entry.name: entry for entry in entries if features[entry.name] is None}.values()
        )
        for batch in [missing] if missing and self.together else [[entry] for entry in missing]:
            for entry, stacked in zip(batch, self._encode(pack, batch), strict=True):
                features[entry.name] = stacked
                if entry.recurs and self.is_worthwhile:
                    self._store.put(entry.name, stacked)
        return list(torch.cat([features[entry.name] for entry in entries], dim=1).unbind())  # type: ignore[misc]

    def flush(self) -> None:
        """Waits until the new entries are on disk."""
        self._store.flush()

    def _recurs(self, pack: Pack, sample: int) -> bool:
        """Returns whether a sample will be seen again. A dummy image has sample -1."""
        return sample >= 0 and (
            self.recurring is None or self.recurring[pack.samples[sample].index]
        )

    def _entries(self, pack: Pack) -> list[_Entry]:
        """Returns an entry for each vision input in the pack, keyed by a hash of its pixels."""
        edges, entries = pairwise([0, *np.cumsum(pack.grids.prod(axis=1)).tolist()]), []
        for edge, grid, sample in zip(edges, pack.grids, pack.grid_samples, strict=True):
            rows, name = range(*edge), hashlib.sha256(self._identity + grid.tobytes())
            if pack.pixels is not None:
                name.update(np.ascontiguousarray(pack.pixels[slice(*edge)]).data)
            for picture in pack.pictures or ():
                if picture.row in rows:
                    name.update(picture.digest or picture.values.data)
            entries.append(_Entry(name.hexdigest(), rows, grid, self._recurs(pack, sample)))
        return entries

    def _encode(self, pack: Pack, entries: list[_Entry]) -> tuple[Tensor, ...]:
        """Encodes the inputs, and returns a `[1 + taps, patches, width]` tensor for each."""
        vision, device = self.encoder.vision, self._weight.device
        pixels = torch.cat([cut_patches(pack, entry.rows, vision, device) for entry in entries])
        encoded = self.encoder(pixels, np.stack([entry.grid for entry in entries]))
        stacked = torch.stack([encoded.features, *encoded.taps])
        return stacked.split([len(entry.rows) for entry in entries], dim=1)

    def _read(self, entry: _Entry) -> Tensor | None:
        """Returns an entry's cached features or None, and tracks whether reading saves time.

        Appends a hit to `hits`, and turns the cache off once reading has proved too slow.
        """
        start, vision = time.perf_counter(), self.encoder.vision
        values = self._store.get(entry.name, self._weight.device) if self.is_worthwhile else None
        if values is None:
            return None
        self.hits.append(entry.grid.tolist())
        if self._flops:
            overhead = 0 if self.together else _LAYER_SECONDS * vision.depth
            saved_s = self._flops(self.hits[-1]) / self._rate + overhead
            self._lost_s += time.perf_counter() - start - saved_s
        if self._lost_s > _MAX_LOST_SECONDS:
            self.is_worthwhile = False
            logger.info("Vision features are no longer cached: reading is slower than encoding.")
        return values.view(self._weight.dtype).view(-1, len(entry.rows), vision.hidden_size)

    @property
    def _weight(self) -> Tensor:
        """An encoder weight, which gives the encoder's device and dtype."""
        return self.encoder.patch_embedding.weight

    @cached_property
    def _identity(self) -> bytes:
        """A hash of everything but the input that affects the features."""
        settings = replace(self.encoder.vision, pretrained=None, **vars(PartConfig()))
        setup, device = self.encoder.setup, self._weight.device.type
        kernels = (
            device,
            setup.use_compile,
            setup.attention_backend,
            self.together,
            onednn.is_enabled(),
            torch.__version__,
        )
        digest = hashlib.sha256(repr((settings, self._weight.dtype, kernels)).encode())
        for parameter in self.encoder.parameters():
            values = dequantized_values(parameter).detach()
            digest.update(values.flatten().view(torch.uint8).cpu().numpy().data)
        return digest.digest()
