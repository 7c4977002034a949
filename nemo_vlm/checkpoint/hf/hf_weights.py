"""Maps Hugging Face tensors to nemo-vlm's weights, and reads them under nemo-vlm's names."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from itertools import product

import torch
from torch import Tensor

from nemo_vlm.checkpoint.hf.safetensors_io import FLOATS, Region, TensorFolder
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import Part
from nemo_vlm.models.architecture import EXPERT_LAYERS, Architecture, holds_experts
from nemo_vlm.models.transformers.spec import transformers_tables
from nemo_vlm.planning.shapes import Shapes, weight_shapes

OUTPUT = "lm_head.weight"
EMBEDDING = "decoder.embedding.weight"
_PATCH_EMBEDDING = "vision.patch_embedding.weight"
_BUFFERS = ("*.inv_freq", "*.position_ids")  # old versions of transformers saved these


@dataclass(frozen=True)
class HFTensor:
    """Describes a Hugging Face tensor as nemo-vlm's weights `names`, concatenated by rows."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    transposed: bool = False  # it holds experts as `[experts, inputs, outputs]`
    expert_rows: tuple[int, slice] | None = None  # it holds only these rows of this expert
    # An embedding's further rows. Each is the mean row, whose logit is never the highest.
    extra_rows: int = 0
    constant: float | None = None  # its value, if it holds none of our weights

    def gather(self, read: Callable[[str], Tensor]) -> Tensor:
        """Returns the tensor's values in stored order, not yet reshaped to `shape`.

        Args:
            read: Returns a nemo-vlm weight, given its name.
        """
        if self.constant is not None:
            return torch.full(self.shape, self.constant)
        first, *others = map(read, self.names)
        if self.extra_rows:
            others = [first.mean(dim=0).expand(self.extra_rows, -1)]
        whole = torch.cat([first, *others]) if others else first
        return (
            whole[self.expert_rows] if self.expert_rows else whole.mT if self.transposed else whole
        )


def table_names(model: ModelConfig) -> tuple[str, str]:
    """Returns our name of the token embedding, and transformers' name of the output layer."""
    return transformers_tables(model) if model.uses_transformers else (EMBEDDING, OUTPUT)


def hf_tensor_layout(
    model: ModelConfig, architecture: Architecture, roots: dict[str, str], shapes: Shapes
) -> dict[str, HFTensor]:
    """Returns the tensors in which transformers holds the weights in `shapes`, by their names.

    Args:
        model: The model's config.
        architecture: The family's table of weight names.
        roots: The prefix of each top-level module in the Hugging Face names.
        shapes: The shapes of nemo-vlm's weights, by name.
    """
    hf_tensors = {}
    for hf_name, names in architecture.translate(shapes, roots).items():
        rest = shapes[names[0]][1:]
        if names == [_PATCH_EMBEDDING] and not model.vision.channels_last:
            side, frames = model.vision.patch_size, model.vision.temporal_patch_size
            rest = (3, *(frames, side, side)[-architecture.patch_dimensions :])
        rows, extra_rows = sum(shapes[name][0] for name in names), 0
        if names[0] in (EMBEDDING, "decoder.output.weight"):
            extra_rows = max(architecture.vocab_size - rows, 0)
        shape = (rows + extra_rows, *rest)
        if hf_name.endswith(architecture.batched):
            shape = (1, 1, *shape)[-3:]
        elif hf_name.endswith(architecture.scalars):
            shape = ()
        hf_tensors[hf_name] = HFTensor(tuple(names), shape, extra_rows=extra_rows)
    return hf_tensors


def placeholder_tensors(model: ModelConfig, architecture: Architecture) -> dict[str, HFTensor]:
    """Returns the tensors that transformers needs and never uses. Weights are 1, the rest 0."""
    return {
        name: HFTensor((), shape, constant=float(name.endswith(".weight")))
        for name, shape in architecture.placeholders(model).items()
    }


def with_expert_layout(
    hf_tensors: dict[str, HFTensor], stored_names: Collection[str], transposed: Collection[str]
) -> dict[str, HFTensor]:
    """Returns `hf_tensors` with the experts laid out as in a particular set of files.

    Files store experts fused as in the modules, fused and transposed, or as one tensor per expert.

    Args:
        hf_tensors: The tensors as transformers' modules hold them.
        stored_names: The names of the tensors in the files.
        transposed: The fused expert tensors that the files store transposed.
    """
    in_files = {}
    for hf_name, stored in hf_tensors.items():
        module, _, kind = hf_name.rpartition(".")
        if holds_experts(hf_name) and f"{module}.0.down_proj.weight" in stored_names:
            (count, outputs, inputs), layers = stored.shape, EXPERT_LAYERS[kind]
            rows = outputs // len(layers)
            for expert, (position, layer) in product(range(count), enumerate(layers)):
                expert_rows = expert, slice(position * rows, (position + 1) * rows)
                name = f"{module}.{expert}.{layer}.weight"
                in_files[name] = HFTensor(stored.names, (rows, inputs), expert_rows=expert_rows)
        elif hf_name in transposed:
            in_files[hf_name] = replace(stored, shape=_transpose(stored.shape), transposed=True)
        else:
            in_files[hf_name] = stored
    return in_files


def transposed_experts(
    hf_tensors: dict[str, HFTensor], architecture: Architecture, file_shapes: Shapes | None
) -> list[str]:
    """Returns the names of the fused expert tensors that are stored transposed.

    As in transformers, this is detected from the shape alone, so a square tensor never counts as
    transposed. With `file_shapes=None`, the layout of the family's Hub checkpoints is assumed.
    """
    return [
        hf_name
        for hf_name, stored in hf_tensors.items()
        if architecture.transposes_experts and holds_experts(hf_name)
        if stored.shape != (shape := _transpose(stored.shape))
        if file_shapes is None or file_shapes.get(hf_name) == shape
    ]


def _transpose(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Swaps the last two axes of a three-dimensional shape."""
    return shape[0], shape[2], shape[1]


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    """Returns the names that match any of the glob patterns."""
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def weight_locations(
    hf_tensors: dict[str, HFTensor], shapes: Shapes
) -> dict[str, tuple[str, slice]]:
    """Maps each nemo-vlm weight to the Hugging Face tensor that holds it, and its rows there."""
    locations = {}
    for hf_name, stored in hf_tensors.items():
        row = 0
        for name in stored.names:
            locations[name] = hf_name, slice(row, row := row + shapes[name][0])
    return locations


class HFWeights:
    """Reads a Hugging Face model's weights under nemo-vlm's names.

    Opening it validates every tensor's header, so that no weight is silently left random.
    """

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
        hf_tensors = hf_tensor_layout(
            model, architecture, architecture.roots_in(files.shapes), self.shapes
        )
        self._locations = weight_locations(hf_tensors, self.shapes)
        self._transposed = transposed_experts(hf_tensors, architecture, files.shapes)
        hf_tensors = with_expert_layout(hf_tensors, files.shapes, self._transposed)
        self._expert_tensors: dict[tuple[str, int], list[tuple[str, slice]]] = {}
        for hf_name, stored in hf_tensors.items():
            if stored.expert_rows:
                expert, rows = stored.expert_rows
                self._expert_tensors.setdefault((stored.names[0], expert), []).append(
                    (hf_name, rows)
                )
        self._check(hf_tensors)
        if set(parts) == set(architecture.parts):
            unused = (*architecture.unused, *architecture.untrained(model), *_BUFFERS)
            unused += tuple(architecture.placeholders(model))
            self._check_unused(files.shapes.keys() - hf_tensors.keys(), unused)

    def read(self, name: str, region: Region | None = None) -> Tensor:
        """Returns a weight, or only `region` of it."""
        hf_name, stored_rows = self._locations[name]
        first, *others = region or tuple(slice(0, size) for size in self.shapes[name])
        rows = slice(stored_rows.start + first.start, stored_rows.start + first.stop)
        if name == _PATCH_EMBEDDING:
            return self._files.read(hf_name, (rows,)).flatten(1)[:, others[0]]
        if (name, 0) in self._expert_tensors:
            experts = range(rows.start, rows.stop)
            return torch.stack([self._read_expert(name, expert, *others) for expert in experts])
        if hf_name in self._transposed:
            return self._files.read(hf_name, (rows, *reversed(others))).mT
        if len(self._files.shapes[hf_name]) != len(self.shapes[name]):  # it has other axes of 1
            return self._files.read(hf_name).reshape(self.shapes[name])[rows, *others]
        return self._files.read(hf_name, (rows, *others))

    def skips_quantizing(self, name: str, kind: str | None) -> bool:
        """Returns whether the files quantize other weights as `kind`, but not this weight."""
        kinds, hf_name = getattr(self._files, "kinds", {}), self._locations[name][0]
        # transformers cannot quantize fused experts, so they were not skipped on purpose.
        return kind in kinds.values() and hf_name not in kinds and not holds_experts(hf_name)

    def _read_expert(self, name: str, expert: int, rows: slice, columns: slice) -> Tensor:
        """Reads a region of one expert from files that store each expert separately."""
        parts = []
        for hf_name, stored_rows in self._expert_tensors[name, expert]:
            start, stop = max(rows.start, stored_rows.start), min(rows.stop, stored_rows.stop)
            if start < stop:
                region = slice(start - stored_rows.start, stop - stored_rows.start), columns
                parts.append(self._files.read(hf_name, region))
        return torch.cat(parts)

    def _check(self, hf_tensors: dict[str, HFTensor]) -> None:
        """Raises `UserError` unless the files hold every weight, in its shape and as floats."""
        files = self._files
        if unknown := sorted(self.shapes.keys() - self._locations.keys()):
            raise UserError(
                f"{files.folder} has no tensor for the weight {unknown[0]}. "
                "Remove the overrides that add it, or use model.pretrained=null."
            )
        check_tensors(files, {hf_name: stored.shape for hf_name, stored in hf_tensors.items()})
        for hf_name in hf_tensors:
            if files.dtypes[hf_name] not in FLOATS:
                raise UserError(
                    f"{files.folder} is quantized ({hf_name} is {files.dtypes[hf_name]}), and "
                    "only bitsandbytes' 4-bit format is supported. Use the original, "
                    "unquantized checkpoint."
                )

    def _check_unused(self, leftover: set[str], unused: Collection[str]) -> None:
        """Raises `UserError` for a leftover tensor that matches no pattern in `unused`."""
        files = self._files
        # Some tied checkpoints store the embedding twice.
        if OUTPUT in leftover and torch.equal(files.read(OUTPUT), self.read(EMBEDDING)):
            leftover = leftover - {OUTPUT}
        if extra := sorted(leftover.difference(matching(leftover, unused))):
            fix = "set tie_word_embeddings to false" if extra == [OUTPUT] else "correct it"
            raise UserError(
                f"{files.folder} has the tensor {extra[0]}{_and_more(extra)}, which the model in "
                f"its config.json would not use. If config.json is wrong, {fix}."
            )


def check_tensors(files: TensorFolder, expected: Shapes) -> None:
    """Raises `UserError` if the files lack an expected tensor or have it in another shape."""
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
    """Returns the " and N more" that follows the first name in a message."""
    return f" and {len(names) - 1} more" if len(names) > 1 else ""
