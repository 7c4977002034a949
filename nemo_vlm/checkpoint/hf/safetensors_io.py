"""Reads and writes a folder of safetensors files, one tensor at a time."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import safe_open
from torch import Tensor

from nemo_vlm.checkpoint.pretrained.sources import (
    WEIGHTS_FILE,
    WEIGHTS_INDEX,
    read_headers,
    read_json,
)
from nemo_vlm.config.errors import UserError
from nemo_vlm.planning.shapes import Shapes

Region = tuple[slice, ...]  # part of a tensor, as one slice for each axis
FLOATS = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPES = FLOATS | {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
SHARD_BYTES = 5 * 10**9
# transformers 5.4 and 5.5 saved Qwen3.5's decoder and encoder weights with this extra prefix.
_SURPLUS_PREFIX = re.compile(r"^model\.(?:language_model\.)+(?=language_model\.|visual\.)")


class TensorFolder:
    """Reads a Hugging Face folder's tensors by stored name. Opening it reads only headers."""

    def __init__(self, folder: Path, shards: list[Path] | None = None) -> None:
        self.folder = folder
        self.shards = shards or _find_shards(folder)
        self.shapes: Shapes = {}
        self.dtypes: dict[str, str] = {}
        self._locations: dict[str, tuple[Path, str]] = {}
        for shard in self.shards:
            for stored, (shape, dtype) in read_headers(shard).items():
                name = _SURPLUS_PREFIX.sub("model.", stored)
                self.shapes[name], self.dtypes[name] = shape, dtype
                self._locations[name] = shard, stored

    def read(self, name: str, region: Region | None = None) -> Tensor:
        """Returns a tensor, or only `region` of it."""
        # The file is mapped anew each time, so pages already read do not pile up in this process.
        shard, stored = self._locations[name]
        with safe_open(shard, "pt") as file:
            return file.get_slice(stored)[region] if region else file.get_tensor(stored)


def digest(file: Path) -> str:
    """Returns a file's SHA-256, from its name in the Hub's cache or else by hashing it once."""
    file = file.resolve()
    if file.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", file.name):
        return file.name
    status = file.stat()
    return _digest(file, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _digest(file: Path, version: tuple[int, ...]) -> str:
    """Hashes a file. `version` only invalidates the cache when the file changes."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_shards(
    folder: Path, shapes: Shapes, dtypes: dict[str, str], read: Callable[[str], Tensor]
) -> None:
    """Writes one safetensors file, or numbered shards and an index, as transformers does.

    Args:
        folder: The folder to write into.
        shapes: The shape of each tensor, by name.
        dtypes: The safetensors dtype of each tensor, such as "BF16".
        read: Returns a tensor's values, given its name.
    """
    split = split_state_dict_into_shards_factory(
        {name: _num_bytes(shape, dtypes[name]) for name, shape in shapes.items()},
        get_storage_size=int,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        write_tensors(folder / file, {name: shapes[name] for name in names}, dtypes, read)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / WEIGHTS_INDEX, index)


def write_tensors(
    file: Path, shapes: Shapes, dtypes: dict[str, str], read: Callable[[str], Tensor]
) -> None:
    """Writes a safetensors file, with arguments like those of `write_shards`.

    It holds one tensor in memory at a time, whereas the safetensors library needs them all.
    """
    # The widest types come first, which keeps every tensor aligned.
    names = sorted(shapes, key=lambda name: -DTYPES[dtypes[name]].itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        start, end = end, end + _num_bytes(shapes[name], dtypes[name])
        header[name] = {"dtype": dtypes[name], "shape": shapes[name], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            tensor = read(name).to(DTYPES[dtypes[name]]).reshape(math.prod(shapes[name]))
            stream.write(tensor.contiguous().view(torch.uint8).numpy().data)
            # This starts writing to disk, and frees the page cache of what is already there.
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_json(file: Path, content: object) -> None:
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _num_bytes(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * DTYPES[dtype].itemsize


def _find_shards(folder: Path) -> list[Path]:
    """Returns a folder's safetensors files, or raises `UserError` if any is missing."""
    if (folder / WEIGHTS_FILE).is_file():
        return [folder / WEIGHTS_FILE]
    if names := sorted(set(read_json(folder / WEIGHTS_INDEX).get("weight_map", {}).values())):
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise UserError(
                f"{folder} lacks the shard {missing[0]} ({len(missing)} of {len(names)} are "
                "missing). Copy or download the model again."
            )
        return [folder / name for name in names]
    if any(folder.glob("model-*.safetensors")):
        raise UserError(f"{folder} has shards but no {WEIGHTS_INDEX}. Copy or download it again.")
    pickles = [file.name for kind in ("bin", "pt", "pth") for file in folder.glob(f"*.{kind}")]
    contents = f"only pickles ({min(pickles)}), which can run code" if pickles else "no safetensors"
    raise UserError(
        f"{folder} has {contents}. Weights must be in {WEIGHTS_FILE} or its shards; "
        "transformers' save_pretrained writes them."
    )
