"""Reuses the outputs of a transformers model's vision encoders, in a pack and across steps."""

import copy
import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.utils import ModelOutput

from nemo_vlm.data.batching.pack import Pack
from nemo_vlm.models.feature_store import Store
from nemo_vlm.models.transformers.structure import find_encoders
from nemo_vlm.nn.quantized import dequantized_values
from nemo_vlm.parallel.device import onednn


class Features:
    """Wraps the vision encoders, so that they skip the inputs whose outputs are known.

    The encoders are wrapped, not the model's `get_image_features`, so that the cache holds while a
    separate connector trains.

    Attributes:
        store: Keeps a frozen encoder's outputs on disk, if set.
        recurring: Which samples' features to store. None is all.
        hits: The grids of the vision inputs that were read from `store`. The caller clears it.
    """

    def __init__(self, model: Any) -> None:
        self.encoders, self.hits = list(find_encoders(model)), list[list[int]]()
        self._model_config = model.config.to_json_string()
        self._used_layers = _feature_layers(model.config)
        self.store: Store | None = None
        self.recurring: NDArray[np.bool_] | None = None
        self._input: tuple[Pack, int] | None = None  # the vision input that the model is given
        self._recent: dict[tuple[bytes, int], Any] = {}
        self._identities: dict[nn.Module, bytes] = {}
        self._output_types: dict[str, type] = {}
        for encoder in self.encoders:
            vars(encoder)["forward"] = partial(self._encode, encoder, encoder.forward)

    @contextmanager
    def of(self, pack: Pack, number: int | None) -> Iterator[None]:
        """Says that the encoders are about to get `pack.media[number]`. None reuses nothing."""
        self._input, self._calls = None if number is None else (pack, number), count()
        try:
            yield
        finally:
            self._input = None

    def forget(self) -> None:
        """Drops the outputs that are in memory, which hold a pack's autograd graph."""
        self._recent.clear()

    def close_store(self) -> None:
        """Stops using the store, as the weights that name its entries are about to change."""
        self.store = None
        self._identities.clear()

    def flush(self) -> None:
        """Waits until the new entries are on disk."""
        if self.store:
            self.store.flush()

    def round_trip(self, device: torch.device) -> None:
        """Replaces the outputs in memory by what the store would return, for the self-check."""
        for key, output in self._recent.items():
            self._recent[key] = self._load(self._dump(output), device)

    def _encode(self, encoder: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        if self._input is None:
            return forward(*args, **kwargs)
        pack, number = self._input
        key = pack.media[number].digest, next(self._calls)
        if key not in self._recent:
            encode = partial(forward, *args, **kwargs)
            index = pack.samples[pack.grid_samples[number]].index
            is_stored = self.store and (self.recurring is None or self.recurring[index])
            if is_stored and is_frozen(encoder):
                self._recent[key] = self._through_store(encoder, key, encode, pack.grids[number])
            else:
                self._recent[key] = encode()
        return copy.copy(self._recent[key])  # the model adds its connector's output to it

    def _through_store(self, encoder: Any, key: object, encode: Callable, grid: Any) -> Any:
        """Returns an encoder's output from the store, or else computes and stores it."""
        assert self.store
        name = hashlib.sha256(self._identity(encoder) + repr(key).encode()).hexdigest()
        if (stored := self.store.get(name, torch.device("cpu"))) is not None:
            self.hits.append(grid.tolist())
            return self._load(stored, encoder.device)
        self.store.put(name, self._dump(output := encode()))
        return output

    def _identity(self, encoder: Any) -> bytes:
        """Returns a hash of everything but the input that affects an encoder's output."""
        if encoder not in self._identities:
            versions = torch.__version__, transformers.__version__
            kernels = encoder.device.type, onednn.is_enabled()
            described = repr((versions, kernels, self._model_config, self.encoders.index(encoder)))
            digest = hashlib.sha256(described.encode())
            for tensor in (*encoder.parameters(), *encoder.buffers()):
                # A copy, because FSDP can no longer free memory that NumPy has seen.
                values = dequantized_values(tensor).detach()
                digest.update(values.flatten().to("cpu", copy=True).view(torch.uint8).numpy().data)
            self._identities[encoder] = digest.digest()
        return self._identities[encoder]

    def _dump(self, output: Any) -> Tensor:
        """Returns an output as bytes. Its classes are stored by name, so no code is ever loaded."""

        def plain(value: Any) -> Any:
            if isinstance(value, ModelOutput):
                self._output_types[type(value).__name__] = type(value)
                return {type(value).__name__: {name: plain(v) for name, v in value.items()}}
            if isinstance(value, list | tuple):
                return type(value)(map(plain, value))
            return value.detach().clone() if isinstance(value, Tensor) else value

        if self._used_layers and (states := getattr(output, "hidden_states", None)):
            kept = {layer % len(states) for layer in self._used_layers}
            output = copy.copy(output)
            output["hidden_states"] = tuple(s if i in kept else None for i, s in enumerate(states))
        torch.save(plain(output), file := io.BytesIO())
        return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)

    def _load(self, stored: Tensor, device: torch.device) -> Any:
        def rebuilt(value: Any) -> Any:
            if isinstance(value, dict):
                ((kind, fields),) = value.items()
                return self._output_types[kind](**{k: rebuilt(v) for k, v in fields.items()})
            return type(value)(map(rebuilt, value)) if isinstance(value, list | tuple) else value

        return rebuilt(torch.load(io.BytesIO(stored.numpy().data), device, weights_only=True))


def _feature_layers(config: Any) -> list[int]:
    """Returns the encoder layers whose outputs a LLaVA reads. It asks for all, which are large."""
    layers = getattr(config, "vision_feature_layer", getattr(config, "vision_feature_layers", None))
    return [layers] if isinstance(layers, int) else list(layers or ())


def is_frozen(module: nn.Module) -> bool:
    return not any(weight.requires_grad for weight in module.parameters())
