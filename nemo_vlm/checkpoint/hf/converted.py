"""Reads and writes the files of a model that the transformers backend runs.

transformers renames, merges and splits many tensors as it loads them, and undoes that as it saves.
Its own rules are applied here too, but to a few tensors at a time.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    apply_converters,
    apply_renamings,
    dot_natural_key,
    rename_source_key,
)

from nemo_vlm.checkpoint.hf.hf_weights import HFTensor
from nemo_vlm.checkpoint.hf.safetensors_io import FLOATS, Region, TensorFolder
from nemo_vlm.config.errors import UserError, first_line, require
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.models.transformers.spec import weight_name
from nemo_vlm.models.transformers.structure import describe
from nemo_vlm.planning.shapes import Shapes, is_token_table


@dataclass(frozen=True, eq=False)
class _Group:
    """Stored tensors that one converter turns into one or more of the model's weights."""

    first_name: str  # of those weights, in the model
    converter: WeightConverter
    patterns: dict[str, str]  # the pattern that each stored tensor matched


@dataclass(frozen=True, kw_only=True)
class _ConvertedTensor(HFTensor):
    """A stored tensor that is computed from the weights `names`."""

    compute: Callable[[Callable[[str], Tensor]], Tensor]

    def gather(self, read: Callable[[str], Tensor]) -> Tensor:
        return self.compute(read)


class FileLayout:
    """Relates the tensors in a model's files to its weights.

    Args:
        model: The model's config.
        stored: The shape of each tensor in the files.

    Attributes:
        shapes: The shape of each weight that the files hold, by our name.
        skipped: The stored tensors that transformers does not load.
    """

    def __init__(self, model: ModelConfig, stored: Shapes) -> None:
        self._module, self._stored = describe(model).module, stored
        state = self._module.state_dict(keep_vars=True)
        first_names: dict[int, str] = {}
        # A tied weight has several names in the model, of which ours uses the first.
        self._names = {k: weight_name(first_names.setdefault(id(v), k)) for k, v in state.items()}
        self._module_shapes = {key: tuple(value.shape) for key, value in state.items()}
        rules = get_model_conversion_mapping(self._module)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._renamed: dict[str, list[str]] = defaultdict(list)  # the stored names of a weight
        self._converted: dict[str, tuple[_Group, str]] = {}  # its group, and its name in the model
        self.skipped, groups = list[str](), dict[str, _Group]()
        prefix = self._module.base_model_prefix
        for name in sorted(stored, key=dot_natural_key):
            key, pattern = rename_source_key(name, self._renamings, converters, prefix, state)
            if key not in state and name in state:
                key, pattern = name, None
            if key not in state:
                self.skipped.append(name)
            elif pattern is None:
                self._renamed[self._names[key]].append(name)
            else:
                groups.setdefault(key, _Group(key, by_pattern[pattern], {})).patterns[name] = (
                    pattern
                )
        self.shapes: Shapes = {
            name: stored[keys[0]] or (1,) for name, keys in self._renamed.items()
        }
        for group in groups.values():
            converted = self._convert(group, lambda name: torch.empty(stored[name], device="meta"))
            for key, tensor in converted.items():
                self._converted[self._names[key]] = group, key
                self.shapes[self._names[key]] = tuple(tensor.shape) or (1,)

    def _convert(self, group: _Group, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Returns a group's weights by their names in the model, given a reader of the files."""
        converter = copy.deepcopy(group.converter)
        for name, pattern in group.patterns.items():
            converter.add_tensor(group.first_name, name, pattern, read(name))  # type: ignore[arg-type]
        try:
            converted = self._run(converter, group.first_name)
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            raise UserError(
                f"The model's files do not make up its weight {group.first_name} "
                f"({first_line(error)}). Copy or download the model again."
            ) from None
        return {key: tensor for key, tensor in converted.items() if key in self._names}

    def _run(self, converter: Any, first_name: str) -> dict[str, Tensor]:
        results = converter.convert(first_name, model=self._module, config=self._module.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in results.items()}

    def reader(self, files: TensorFolder) -> Callable[[str, Region | None], Tensor]:
        """Returns a function that reads a weight, or a region of it, from `files`."""
        convert = lru_cache(maxsize=1)(partial(self._convert, read=files.read))

        def read(name: str, region: Region | None = None) -> Tensor:
            if name in self._converted:
                group, key = self._converted[name]
                return torch.atleast_1d(convert(group)[key])[region or ...]
            stored = self._renamed[name][0]
            return files.read(stored, region) if files.shapes[stored] else files.read(stored)[None]

        return read

    def check_tied_copies(self, files: TensorFolder) -> None:
        """Raises a `UserError` if a weight is stored twice, with different values."""
        for first, *others in self._renamed.values():
            for other in others:
                require(
                    files.read(first).float().equal(files.read(other).float()),
                    f"{files.folder} has different values in {first} and {other}, which its "
                    "config.json ties. Set tie_word_embeddings to false there.",
                )

    def tensors_to_write(self) -> dict[str, HFTensor]:
        """Returns each stored tensor that is made from the model's weights."""
        # New tokens may have made these longer than they are in the files.
        tables = {n: self._module_shapes[k] for k, n in self._names.items() if is_token_table(n)}
        tensors = {
            stored: HFTensor((name,), tables.get(name) or self._stored[stored])
            for name, names in self._renamed.items()
            for stored in names
        }
        members: dict[_Group, dict[str, str]] = defaultdict(dict)
        for name, (group, key) in self._converted.items():
            members[group][key] = name
        revert = lru_cache(maxsize=1)(lambda g, read: self._revert(g, members[g], read))
        for group, names in members.items():
            for stored in group.patterns:
                tensors[stored] = _ConvertedTensor(
                    tuple(names.values()),
                    self._stored[stored],
                    compute=lambda read, group=group, stored=stored: revert(group, read)[stored],  # type: ignore[misc]
                )
        return tensors

    def _revert(
        self, group: _Group, names: dict[str, str], read: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        """Returns a group's stored tensors, given a reader of the weights `names`."""
        reverse: Any = group.converter.reverse_transform()
        first_names = []
        for key in sorted(names, key=dot_natural_key):
            first_name, pattern = apply_converters(key, [reverse])
            values = read(names[key]).reshape(self._module_shapes[key])
            reverse.add_tensor(first_name, key, pattern, values)
            first_names.append(first_name)
        results = self._run(reverse, first_names[0])

        def bare(name: str) -> str:
            return name.removeprefix(f"{self._module.base_model_prefix}.")

        by_name = {bare(name): tensor for name, tensor in results.items()}
        return {n: by_name[bare(apply_renamings(n, self._renamings))] for n in group.patterns}


class ConvertedWeights:
    """Reads a Hugging Face folder's weights under the names that the transformers backend uses."""

    def __init__(self, files: TensorFolder, model: ModelConfig) -> None:
        layout = FileLayout(model, files.shapes)
        layout.check_tied_copies(files)
        self.shapes, self._read = layout.shapes, layout.reader(files)
        expected = describe(model).weights
        for name, stored in layout.tensors_to_write().items():
            require(
                files.dtypes[name] in FLOATS
                or stored.names[0] not in expected
                or expected[stored.names[0]].is_constant,
                f"{files.folder} is quantized ({name} is {files.dtypes[name]}), and only "
                "bitsandbytes' 4-bit format is supported. Use the unquantized checkpoint.",
            )

    def read(self, name: str, region: Region | None = None) -> Tensor:
        return self._read(name, region)
