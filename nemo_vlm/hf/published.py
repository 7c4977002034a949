"""Reads a Hugging Face folder's weights under our names."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatch

import torch
from torch import Tensor

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.model import ModelConfig, Part
from nemo_vlm.families.architecture import Architecture
from nemo_vlm.hf.files import FLOATS, Region, TensorFolder
from nemo_vlm.planning.shapes import Shapes, weight_shapes

OUTPUT = "lm_head.weight"
EMBEDDING = "decoder.embedding.weight"
_PATCH_EMBEDDING = "vision.patch_embedding.weight"
_BUFFERS = ("*.inv_freq", "*.position_ids")  # old versions of transformers saved these


@dataclass(frozen=True)
class Stored:
    """Describes a Hugging Face tensor: our weights `names`, concatenated and given this shape."""

    names: tuple[str, ...]
    shape: tuple[int, ...]


def stored_form(
    model: ModelConfig, architecture: Architecture, roots: dict[str, str], shapes: Shapes
) -> dict[str, Stored]:
    """Returns how transformers stores the weights in `shapes`."""
    form = {}
    for theirs, names in architecture.translate(shapes, roots).items():
        rest = shapes[names[0]][1:]
        if names == [_PATCH_EMBEDDING]:
            side, frames = model.vision.patch_size, model.vision.temporal_patch_size
            rest = (3, *(frames, side, side)[-architecture.patch_dimensions :])
        form[theirs] = Stored(tuple(names), (sum(shapes[name][0] for name in names), *rest))
    return form


def places_in(form: dict[str, Stored], shapes: Shapes) -> dict[str, tuple[str, slice]]:
    """Maps each of our weights to their tensor, and to our rows of it."""
    places = {}
    for theirs, stored in form.items():
        row = 0
        for name in stored.names:
            places[name] = theirs, slice(row, row := row + shapes[name][0])
    return places


class PublishedWeights:
    """Reads published weights. Opening checks every header, so that no weight stays random."""

    def __init__(
        self,
        files: TensorFolder,
        architecture: Architecture,
        model: ModelConfig,
        parts: Collection[Part],
    ) -> None:
        self._files = files
        self.shapes = {
            name: shape
            for name, shape in weight_shapes(model).items()
            if name.partition(".")[0] in parts
        }
        form = stored_form(model, architecture, architecture.roots_in(files.shapes), self.shapes)
        self._places = places_in(form, self.shapes)
        self._check(form)
        if set(parts) == set(architecture.parts):
            self._check_rest(files.shapes.keys() - form.keys(), architecture)

    def read(self, name: str, region: Region | None = None) -> Tensor:
        theirs, own = self._places[name]
        first, *others = region or tuple(slice(0, size) for size in self.shapes[name])
        rows = slice(own.start + first.start, own.start + first.stop)
        if name == _PATCH_EMBEDDING:
            return self._files.read(theirs, (rows,)).flatten(1)[:, others[0]]
        return self._files.read(theirs, (rows, *others))

    def _check(self, form: dict[str, Stored]) -> None:
        files = self._files
        if unknown := sorted(self.shapes.keys() - self._places.keys()):
            raise UserError(
                f"{files.folder} has nothing for the weight {unknown[0]}. "
                "Remove the overrides that add it, or use model.pretrained=null."
            )
        check_tensors(files, {theirs: stored.shape for theirs, stored in form.items()})
        for theirs in form:
            if files.dtypes[theirs] not in FLOATS:
                raise UserError(
                    f"{files.folder} is quantised ({theirs} is {files.dtypes[theirs]}), and "
                    "cannot be trained. Use the checkpoint that it was made from."
                )

    def _check_rest(self, rest: set[str], architecture: Architecture) -> None:
        files, unused = self._files, (*architecture.unused, *_BUFFERS)
        # Some tied checkpoints store the embedding twice.
        if OUTPUT in rest and torch.equal(files.read(OUTPUT), self.read(EMBEDDING)):
            rest = rest - {OUTPUT}
        if extra := sorted(name for name in rest if not any(fnmatch(name, p) for p in unused)):
            fix = "set tie_word_embeddings to false" if extra == [OUTPUT] else "correct it"
            raise UserError(
                f"{files.folder} has the tensor {extra[0]}{_and_more(extra)}, which the model in "
                f"its config.json would not use. If config.json is wrong, {fix}."
            )


def check_tensors(files: TensorFolder, expected: Shapes) -> None:
    if missing := [name for name in expected if name not in files.shapes]:
        raise UserError(
            f"{files.folder} lacks the tensor {missing[0]}{_and_more(missing)}. "
            "Copy or download the model again."
        )
    for name, shape in expected.items():
        if files.shapes[name] != shape:
            raise UserError(
                f"In {files.folder}, {name} has shape {list(files.shapes[name])} where the config "
                f"needs {list(shape)}. Use the config.json that belongs to these weights."
            )


def _and_more(names: list[str]) -> str:
    return f" and {len(names) - 1} more" if len(names) > 1 else ""
