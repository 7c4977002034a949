"""Fill a model from its pretrained weights. Each rank reads only the blocks that it holds."""

from collections.abc import Iterable

import torch

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.model import ModelConfig, Part
from nemo_vlm.hf.weights import (
    Weights,
    find_sources,
    fingerprint_sources,
    open_sources,
    part_of,
    references,
)
from nemo_vlm.parallel.pieces import Piece
from nemo_vlm.planning.shapes import Shapes, weight_shapes


@torch.no_grad()
def load_weights(model: ModelConfig, pieces: Iterable[Piece]) -> None:
    """Adapters, and parts with no source, keep their initial values.

    A source's own adapters are merged into its weights, so new ones of any rank start from
    exactly the model that was trained.
    """
    sources = open_sources(model, find_sources(model))
    loaded = [
        piece
        for piece in pieces
        if part_of(piece.name) in sources and not piece.name.endswith((".lora_a", ".lora_b"))
    ]
    _check_shapes(model, sources, {piece.name: tuple(piece.shape) for piece in loaded})
    for piece in sorted(loaded, key=lambda piece: piece.name):
        if piece.data.numel():
            piece.data.copy_(sources[part_of(piece.name)].read(piece.name, piece.region))


def check_weights(model: ModelConfig) -> None:
    """Refuse a missing shard, a missing or unknown tensor or a wrong shape, from the headers."""
    _check_shapes(model, open_sources(model, find_sources(model)), weight_shapes(model))


def sourced_parts(model: ModelConfig) -> set[Part]:
    """The parts that `load_weights` fills."""
    return set(references(model))


def fingerprint(model: ModelConfig) -> str:
    """Identifies the pretrained weights. It says nothing of parts that start at random."""
    return fingerprint_sources(find_sources(model))


def _check_shapes(model: ModelConfig, sources: dict[Part, Weights], shapes: Shapes) -> None:
    for name, shape in shapes.items():
        part = part_of(name)
        if part not in sources or (found := sources[part].shapes.get(name)) == shape:
            continue
        reference = references(model)[part]
        if found is None:
            raise UserError(f"{reference} lacks the tensor {name}, which this model needs.")
        raise UserError(
            f"In {reference}, {name} has shape {list(found)} where this model needs "
            f"{list(shape)}. Use the settings that it was trained with."
        )
