"""Accepts records that are in memory: a list of dicts, or a `datasets.Dataset`.

They are written once to a file in the cache, named after its contents. That file is then indexed,
checked, fingerprinted and read by the workers like any other data file.
"""

import base64
import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.data.cache import Cache
from nemo_vlm.data.media.files import JPEG_PNG_MAGIC
from nemo_vlm.data.media.images import image_bytes

Records = Sequence[Mapping[str, Any]]  # or a datasets.Dataset

PREFIX = "in-memory-"  # starts the name of each file that `write_records` writes


def check_records(records: Any, split: str) -> None:
    """Raises `UserError` unless `records` is a non-empty list or dataset for this `split`."""
    is_list = isinstance(records, Sequence) and not isinstance(records, str | bytes)
    require(
        is_list or _is_dataset(records),
        f"{split} must be a list of records or one split of a datasets.Dataset, not a "
        f"{type(records).__name__}. Name files in the config's data.{split}.",
    )
    require(len(records), f"{split} has no records.")


def write_records(records: Any, split: str, cache: Cache) -> Path:
    """Writes the records to the cache and returns the file. Record N, from 1, is its line N."""
    # A Dataset's stored columns are copied without decoding, unless a transform changes them.
    is_stored = _is_dataset(records) and records.format["type"] != "custom"
    blocks, suffix = (_arrow_blocks, "arrow") if is_stored else (_json_lines, "jsonl")
    digest = hashlib.sha256()
    for block in blocks(records):
        digest.update(block)
    name = f"{PREFIX}{split}-{digest.hexdigest()[:16]}.{suffix}"
    return cache.get_or_write(name, lambda out: out.writelines(blocks(records)))


def _is_dataset(records: Any) -> bool:
    """Returns whether `records` looks like a Hugging Face `Dataset`."""
    return all(hasattr(records, name) for name in ("features", "format", "__len__"))


def _arrow_blocks(dataset: Any) -> Iterator[Any]:
    """Yields the bytes of an Arrow stream that holds the dataset, a batch at a time."""
    import pyarrow as pa

    schema, buffer = dataset.features.arrow_schema, io.BytesIO()  # has ClassLabel names
    with pa.ipc.new_stream(buffer, schema) as writer:
        for table in dataset.with_format("arrow").iter(batch_size=256):
            writer.write_table(table.select(schema.names).cast(schema).combine_chunks())
            yield buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()


def _json_lines(records: Records) -> Iterator[bytes]:
    """Yields each record as a line of JSON. Raises a `UserError` if one cannot be converted."""
    for number, record in enumerate(records, start=1):
        try:
            if not isinstance(record, Mapping):
                raise TypeError(f"it is a {type(record).__name__}, not a dict")
            yield json.dumps(to_json_types(record)).encode() + b"\n"
        except (TypeError, OSError) as error:
            raise UserError(f"Record {number} cannot be used: {error}.") from None


def to_json_types(value: Any) -> Any:
    """Converts a value to JSON's types. PIL images and bytes become data URIs."""
    if isinstance(value, Image):
        return data_uri("image/png", image_bytes(value))
    if isinstance(value, bytes):
        return data_uri("image/*" if value.startswith(JPEG_PNG_MAGIC) else "*/*", value)
    if isinstance(value, Mapping):
        if isinstance(value.get("bytes"), bytes):  # how Hugging Face datasets stores a file
            return to_json_types(value["bytes"])
        return {key: to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_types(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist") and value.ndim < 2:  # NumPy's and torch's numbers and vectors
        return to_json_types(value.tolist())
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"it holds a {type(value).__name__}. Use text, numbers, lists, dicts, paths, bytes and "
        "PIL images"
    )


def data_uri(kind: str, contents: bytes) -> str:
    """Returns a file's contents as a URI, with the media type `kind`."""
    return f"data:{kind};base64,{base64.b64encode(contents).decode()}"
