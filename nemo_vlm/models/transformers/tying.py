"""Finds checkpoints whose config ties the output layer to the embedding, though the two differ.

Some config classes tie them by default, and their published checkpoints do not say otherwise.
transformers then goes by the weights, and so do we.
"""

from functools import lru_cache
from pathlib import Path

from safetensors import safe_open

from nemo_vlm.checkpoint.pretrained.sources import read_headers

_ROWS = 256  # tables that were trained apart differ in any rows


def stores_two_tables(folder: Path) -> bool:
    """Returns whether a folder's weights have an output layer that differs from the embedding."""
    files = sorted(folder.glob("model*.safetensors"))
    return _differ(tuple((file, file.stat().st_mtime_ns) for file in files))


@lru_cache(maxsize=8)
def _differ(files: tuple[tuple[Path, int], ...]) -> bool:
    places = {name: file for file, _ in files for name in read_headers(file)}
    first_rows = []
    for ending in ("lm_head.weight", "embed_tokens.weight"):
        if not (name := min((n for n in places if n.endswith(ending)), key=len, default=None)):
            return False
        with safe_open(places[name], "pt") as file:
            first_rows.append(file.get_slice(name)[:_ROWS].float())
    return not first_rows[0].equal(first_rows[1])
