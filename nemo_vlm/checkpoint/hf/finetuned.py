"""Reads a fine-tuned model as its saved tensors and adapters on top of its base weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from nemo_vlm.checkpoint.hf.hf_weights import hf_tensor_layout, table_names, weight_locations
from nemo_vlm.checkpoint.hf.safetensors_io import Region, TensorFolder
from nemo_vlm.checkpoint.hf.token_rows import TokenRows, grown, read_padded, replace_rows
from nemo_vlm.checkpoint.pretrained.adapters import DOWN, TOKEN_ROWS, UP, AdapterFolder
from nemo_vlm.checkpoint.pretrained.lineage import PretrainedParts
from nemo_vlm.checkpoint.pretrained.sources import PretrainedModel
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import PARTS, Part
from nemo_vlm.models.architecture import holds_experts
from nemo_vlm.planning.shapes import Shapes, is_token_table, transposed_weights


class WeightReader(Protocol):
    """A source of weights, which are read by nemo-vlm's names."""

    shapes: Shapes

    def read(self, name: str, region: Region | None = None) -> Tensor: ...


def part_of(name: str) -> Any:
    """Returns the model part that a weight or layer belongs to, such as "decoder"."""
    return name.partition(".")[0]


class Adapter(NamedTuple):
    """Holds a LoRA adapter, which adds `scale * up @ down` to a layer's weight."""

    down: Tensor  # A: [rank, inputs], or for experts [experts, rank, inputs]
    up: Tensor  # B: [outputs, rank], or [experts, outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.down.shape[-2]

    def within(self, region: Region) -> "Adapter":
        """Returns the adapter of a region of the layer's weight."""
        *experts, rows, columns = region
        return Adapter(self.down[*experts, :, columns], self.up[*experts, rows], self.scale)

    def transposed(self) -> "Adapter":
        """Returns the adapter of the transposed weight."""
        return Adapter(self.up.mT, self.down.mT, self.scale)

    @classmethod
    def joined(cls, adapters: list["Adapter"]) -> "Adapter":
        """Returns one adapter, with scale 1, that equals the sum of `adapters`."""
        ups = [adapter.up * adapter.scale for adapter in adapters]
        downs = [adapter.down for adapter in adapters]
        return cls(torch.cat(downs, dim=-2), torch.cat(ups, dim=-1), 1)


def _merged(weight: Tensor, adapters: list[Adapter], region: Region | None) -> Tensor:
    """Adds the adapters to a region of their weight, in fp32."""
    add_product = torch.baddbmm if weight.ndim == 3 else torch.addmm
    for adapter in adapters:
        down, up, scale = adapter.within(region) if region else adapter
        weight = add_product(weight.float(), up, down, alpha=scale)
    return weight


class TunedWeights(ABC):
    """Reads a fine-tuned model's weights as a full model, with its adapters merged in.

    The base may itself be fine-tuned. The "latest" adapter of a layer is the one that this model
    trained, as opposed to those from earlier runs.
    """

    folder: Path
    shapes: Shapes
    saved: Shapes  # the tensors stored in `folder`, as opposed to in the base
    adapted: list[str]  # the layers for which this model trained an adapter
    base_sources: PretrainedParts
    base: dict[Part, WeightReader]  # empty if `folder` stores every weight
    continues = False  # whether this model continued training the base's adapters
    token_ids: Sequence[int] = ()  # the tokens that this model added, or whose rows it singled out

    @abstractmethod
    def read_saved(self, name: str, region: Region | None = None) -> Tensor:
        """Returns a tensor that is stored in `folder`, with no adapter merged in."""

    @abstractmethod
    def adapter(self, layer: str) -> Adapter:
        """Returns the adapter that this model trained for a layer in `adapted`."""

    @abstractmethod
    def new_rows(self, name: str) -> TokenRows | None:
        """Returns the rows of the weight `name` that were trained apart from it, if any."""

    @property
    def saved_parts(self) -> set[Part]:
        """The model parts that have base weights, not only adapters, stored in `folder`."""
        return {part_of(name) for name in self.saved.keys() & self.shapes.keys()}

    def read(self, name: str, region: Region | None = None) -> Tensor:
        """Returns a weight, or only `region` of it, with all adapters merged in."""
        latest = self._latest_adapter(name.removesuffix(".weight"))
        return _merged(self.read_without_latest_adapter(name, region), latest, region)

    def read_without_latest_adapter(self, name: str, region: Region | None = None) -> Tensor:
        """Returns a weight with only the adapters of earlier runs merged in."""
        if name in self.saved:
            frozen = self.frozen_adapters(name.removesuffix(".weight"))
            weight = _merged(self.read_saved(name, region), frozen, region)
        else:
            weight = self.read_base(name, region)
        return replace_rows(weight, self.new_rows(name), region)

    def read_without_adapters(self, name: str, region: Region | None = None) -> Tensor:
        """Returns a weight with none of the adapters that `adapters` lists merged in."""
        if name in self.saved:
            return self.read_saved(name, region)
        base = self._tuned_base(name)
        return base.read_without_adapters(name, region) if base else self.read_base(name, region)

    def adapters(self, layer: str, include_latest: bool = True) -> list[Adapter]:
        """Returns a layer's adapters from earlier runs, followed by the latest if asked for."""
        earlier = self.frozen_adapters(layer)
        if f"{layer}.weight" not in self.saved and (base := self._tuned_base(layer)):
            earlier = base.adapters(layer, include_latest=not self.continues_adapter(layer))
        return earlier + (self._latest_adapter(layer) if include_latest else [])

    def frozen_adapters(self, layer: str) -> list[Adapter]:
        """Returns the adapters of earlier runs that `folder` stores next to the layer's weight."""
        return []

    def rounded_earlier_adapters(self, part: Part) -> bool:
        """Returns whether training saw the part's earlier adapters only merged and rounded."""
        return False

    def _latest_adapter(self, layer: str) -> list[Adapter]:
        return [self.adapter(layer)] if layer in self.adapted else []

    def _tuned_base(self, name: str) -> "TunedWeights | None":
        """Returns the weight's base, if it is fine-tuned and its adapters stayed unmerged."""
        base = self.base.get(part := part_of(name))
        is_separate = isinstance(base, TunedWeights) and not self.rounded_earlier_adapters(part)
        return cast(TunedWeights, base) if is_separate else None

    def read_base(self, name: str, region: Region | None = None) -> Tensor:
        """Returns a weight of the base model, without any adapter that this model continued."""
        base = self.base[part_of(name)]
        if isinstance(base, TunedWeights) and self.continues_adapter(name.removesuffix(".weight")):
            return base.read_without_latest_adapter(name, region)
        return read_padded(base.read, base.shapes, self.shapes, name, region)

    def continues_adapter(self, layer: str) -> bool:
        """Returns whether this model's adapter for the layer replaces the base's."""
        return self.continues and layer in self.adapted

    def before_training(self, part: Part) -> WeightReader | None:
        """Returns the weights from which this part's latest training began, if available."""
        base = self.base.get(part)
        is_trained = part in self.saved_parts or part in map(part_of, self.adapted)
        is_trained |= part == "decoder" and bool(self.token_ids)
        if isinstance(base, TunedWeights) and not is_trained:
            return base.before_training(part)
        return base


class PeftWeights(TunedWeights):
    """Reads a PEFT adapter folder on top of its base. A tensor that fits no layer is an error."""

    def __init__(self, model: ModelConfig, source: PretrainedModel, base: WeightReader) -> None:
        assert source.base
        self.base_sources, self.base = dict.fromkeys(PARTS, source.base), dict.fromkeys(PARTS, base)
        self._adapter = adapter = AdapterFolder(
            source, "transformers" if model.uses_transformers else "native"
        )
        self.folder, self.shapes = source.folder, grown(base.shapes, adapter.vocab_size)
        self.token_ids = adapter.token_ids
        self._token_modules: dict[str, str] = {}  # by table: the module that has its new rows
        self._files = TensorFolder(source.folder, [adapter.file])
        self.saved, self.adapted, unread = {}, [], set(adapter.shapes)
        hf_tensors = hf_tensor_layout(model, adapter.architecture, adapter.roots, self.shapes)
        self._locations = weight_locations(hf_tensors, self.shapes)
        self._transposed = transposed_weights(model)
        for hf_name, stored in hf_tensors.items():
            module = hf_name.removesuffix(".weight")
            experts, *matrix = stored.shape or (1,)
            is_transposed = stored.names[0] in self._transposed
            if self._adapts(module, (experts, *matrix[::-1]) if is_transposed else stored.shape):
                self.adapted += [name.removesuffix(".weight") for name in stored.names]
                unread -= {module + DOWN, module + UP}
                # peft also saves the base weight of an adapted output layer, changed or not.
                if (base_weight := f"{module}.base_layer.weight") in unread and torch.equal(
                    self._read(base_weight), base.read(stored.names[0]).float()
                ):
                    unread.remove(base_weight)
            count = len(adapter.token_ids_of(module))
            if adapter.shapes.get(module + TOKEN_ROWS) == (count, *stored.shape[1:]):
                self._token_modules[stored.names[0]] = module
                unread.remove(module + TOKEN_ROWS)
            if adapter.shapes.get(hf_name) == stored.shape:
                self.saved |= {name: self.shapes[name] for name in stored.names}
                unread.remove(hf_name)
        embedding, output = table_names(model)
        # peft saves a tied embedding twice. If the copies differ, they can no longer be tied.
        if output in unread and torch.equal(self._read(output), self._stored_embedding(embedding)):
            unread.remove(output)
        elif output not in hf_tensors and (output in unread or self._changes(embedding)):
            raise UserError(
                f"{source.name} trains the embedding and the output layer separately, but "
                f"{source.base.name} ties them. Merge it with peft, and load the result."
            )
        if unread:
            raise UserError(
                f"{source.name} has the tensor {min(unread)}, which fits no layer of its base "
                f"model {source.base.name}. If that is the right base, merge the adapter "
                "with peft, and load the result."
            )
        for name in filter(is_token_table, self.shapes.keys() - self.saved.keys()):
            added = range(base.shapes[name][0], self.shapes[name][0])
            if not set(added) <= set(rows.ids if (rows := self.new_rows(name)) else ()):
                raise UserError(
                    f"{source.name} adds tokens, but lacks rows of {self._locations[name][0]}. "
                    "Merge it with peft, and load the result."
                )

    def read_saved(self, name: str, region: Region | None = None) -> Tensor:
        hf_name, rows = self._locations[name]
        return torch.atleast_1d(self._read(hf_name))[rows].reshape(self.shapes[name])[region or ...]

    def adapter(self, layer: str) -> Adapter:
        hf_name, rows = self._locations[f"{layer}.weight"]
        module = hf_name.removesuffix(".weight")
        down, up = (self._read(module + kind).flatten(1) for kind in (DOWN, UP))
        if holds_experts(module):  # peft lists A's rows by expert, and B's columns by rank
            count = self.shapes[f"{layer}.weight"][0]
            down, up = down.unflatten(0, (count, -1)), up.unflatten(1, (-1, count)).permute(2, 0, 1)
            adapter = Adapter(down, up, self._adapter.scale(module))
            return adapter.transposed() if f"{layer}.weight" in self._transposed else adapter
        if len(up) > len(up := up[rows]):  # fused layers may each use different LoRA ranks
            used = up.any(dim=0)
            down, up = down[used], up[:, used]
        return Adapter(down, up, self._adapter.scale(module))

    def new_rows(self, name: str) -> TokenRows | None:
        if not (module := self._token_modules.get(name)):
            return None
        return TokenRows(self._adapter.token_ids_of(module), self._read(module + TOKEN_ROWS))

    def _stored_embedding(self, embedding: str) -> Tensor:
        """Returns the embedding in fp32, as a tied copy of it would be saved: without new rows."""
        has_new_rows = embedding in self.saved and embedding in self._token_modules
        return (self.read_saved if has_new_rows else self.read)(embedding).float()

    def _adapts(self, module: str, shape: tuple[int, ...]) -> bool:
        """Returns whether the folder has an A and a B that fit a weight of this shape."""
        down, up = (self._adapter.shapes.get(module + kind, ()) for kind in (DOWN, UP))
        if down and holds_experts(module):
            width = shape[0] * self._adapter.rank(module)
            return (down, up) == ((width, shape[2]), (shape[1], width))
        return bool(down) and down[1:] == shape[1:] and up[:2] == (shape[0], down[0])

    def _changes(self, embedding: str) -> bool:
        return embedding in self.saved and not torch.equal(
            self.read_saved(embedding), self.read_base(embedding).float()
        )

    def _read(self, hf_name: str) -> Tensor:
        """Reads a tensor from the adapter's files, in float32."""
        return self._files.read(self._adapter.stored_names[hf_name]).float()
