"""Reads the pickles in a checkpoint without running code from them."""

import io
import pickle
from enum import Enum, EnumType
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import filesystem, metadata

# These are all the types in torch's `.metadata`. They only hold values.
_METADATA_TYPES: dict[str, Any] = {
    "Metadata": metadata.Metadata,
    "MetadataIndex": metadata.MetadataIndex,
    "StorageMeta": metadata.StorageMeta,
    "TensorProperties": metadata.TensorProperties,
    "TensorStorageMetadata": metadata.TensorStorageMetadata,
    "ChunkStorageMetadata": metadata.ChunkStorageMetadata,
    "_MEM_FORMAT_ENCODING": metadata._MEM_FORMAT_ENCODING,
    "_StorageInfo": filesystem._StorageInfo,
    "_get_layout": torch.serialization._get_layout,
    "Size": torch.Size,
    **{name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}

# The state of a callback often has these types, besides tensors and plain Python values.
_STATE_TYPES: list[Any] = [
    bytes,
    PosixPath,
    np.ndarray,
    np.dtype,
    np.empty(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bBhHiIlLefd"},
]


class _MetadataUnpickler(pickle.Unpickler):
    """Rejects every class that is not in `_METADATA_TYPES`."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        if module.partition(".")[0] != "torch" or name not in _METADATA_TYPES:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return _METADATA_TYPES[name]


def _enum_member(owner: Any, name: str) -> Enum:
    """Replaces `getattr`, with which some releases of Python, such as 3.11.2, pickle an enum."""
    if not isinstance(owner, EnumType) or name not in owner.__members__:
        raise pickle.UnpicklingError(f"it reads the attribute {name}")
    return owner[name]


def load_metadata(file: Path) -> metadata.Metadata:
    """Reads torch's `.metadata` file, and raises `UnpicklingError` if it names other types."""
    with file.open("rb") as stream:
        return _MetadataUnpickler(stream).load()


def dumps(state: Any) -> bytes:
    """Serializes `state` with `torch.save`."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def loads(content: bytes) -> Any:
    """Deserializes what `dumps` wrote, onto the CPU. It accepts only types that run no code."""
    with torch.serialization.safe_globals(_STATE_TYPES):
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def can_be_restored(state: Any) -> bool:
    """Returns whether `state` survives `dumps` and then `loads`."""
    try:
        loads(dumps(state))
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True
