"""Every source of weights, read in the same way: by our names, one block at a time."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from nemo_vlm.checkpoint.manifest import read_manifest
from nemo_vlm.checkpoint.tensors import Reader
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import read_config
from nemo_vlm.config.model import PARTS, ModelConfig, Part
from nemo_vlm.families.fields import Fields
from nemo_vlm.families.registry import COMPOSED_TYPE, find_architecture
from nemo_vlm.families.sources import Source, locate, read_json
from nemo_vlm.hf.files import Region, TensorFolder, digest
from nemo_vlm.hf.published import PublishedWeights
from nemo_vlm.planning.shapes import Shapes

ORIGIN = "origin.json"  # in a checkpoint's assets: the weights that its run started from
_MASTER = "optimizer.master."

Sources = dict[Part, Source]


class Weights(Protocol):
    shapes: Shapes

    def read(self, name: str, region: Region | None = None) -> Tensor: ...


def part_of(name: str) -> Any:
    return name.partition(".")[0]


def references(model: ModelConfig) -> dict[Part, str]:
    """What the config names as the source of each part that has one."""
    if model.pretrained:
        return dict.fromkeys(PARTS, model.pretrained)
    named: dict[Part, str | None] = {
        "vision": model.vision.pretrained,
        "decoder": model.decoder.pretrained,
    }
    return {part: reference for part, reference in named.items() if reference}


def find_sources(model: ModelConfig) -> Sources:
    located = {reference: locate(reference) for reference in set(references(model).values())}
    return {part: located[reference] for part, reference in references(model).items()}


def open_sources(model: ModelConfig, sources: Sources) -> dict[Part, Weights]:
    opened: dict[Part, Weights] = {}
    for source in dict.fromkeys(sources.values()):
        parts = [part for part in sources if sources[part] == source]
        opened |= dict.fromkeys(parts, open_source(model, source, parts))
    return opened


def open_source(model: ModelConfig, source: Source, parts: list[Part]) -> Weights:
    if source.is_checkpoint:
        return CheckpointWeights(source.folder)
    config, files = Fields.read(source.folder / "config.json"), TensorFolder(source.folder)
    if config.get("model_type") == COMPOSED_TYPE:
        return files
    return PublishedWeights(files, find_architecture(config), model, parts)


def fingerprint_sources(sources: Sources) -> str:
    """Depends on every byte of the weights, and not on where they lie."""
    digests = {}
    for source in set(sources.values()):
        if source.is_checkpoint:
            digests[source] = [entry.sha256 for entry in read_manifest(source.folder).values()]
        else:
            with ThreadPoolExecutor(8) as threads:
                digests[source] = list(threads.map(digest, TensorFolder(source.folder).shards))
    described = [(part, digests[source]) for part, source in sorted(sources.items())]
    return hashlib.sha256(repr(described).encode()).hexdigest()


def describe_origin(sources: Sources, with_fingerprint: bool) -> dict[str, Any]:
    return {
        "sources": {
            part: {"address": source.address, "folder": str(source.folder.resolve())}
            for part, source in sources.items()
        },
        "fingerprint": fingerprint_sources(sources) if with_fingerprint else None,
    }


def _check_origin(checkpoint: Path, sources: Sources) -> None:
    """A LoRA checkpoint means nothing on other weights than those it was trained on."""
    expected = read_json(checkpoint / "assets" / ORIGIN).get("fingerprint")
    if expected and expected != fingerprint_sources(sources):
        names = " and ".join(sorted({source.address for source in sources.values()}))
        raise UserError(
            f"The base model {names} has changed since the LoRA checkpoint {checkpoint} was "
            "trained on it. Put the original weights back."
        )


class CheckpointWeights:
    """One of our checkpoints as a whole model: fp32 masters preferred, and adapters merged in."""

    def __init__(self, folder: Path) -> None:
        self._reader = Reader(folder)
        self.folder = folder
        self.config = read_config(folder / "config.yaml")
        self.origin = read_json(folder / "assets" / ORIGIN)
        self.saved = {
            name: shape for name, shape in self._reader.shapes.items() if part_of(name) in PARTS
        }
        self.adapted = [
            name.removesuffix(".lora_a") for name in self.saved if name.endswith(".lora_a")
        ]
        self.base_sources = self._find_base() if self.config.peft else {}
        self._base = open_sources(self.config.model, self.base_sources)
        self.shapes = {
            name: shape
            for part, weights in self._base.items()
            for name, shape in weights.shapes.items()
            if part_of(name) == part
        } | {
            name: shape
            for name, shape in self.saved.items()
            if not name.endswith((".lora_a", ".lora_b"))
        }

    def read(self, name: str, region: Region | None = None) -> Tensor:
        if name in self.saved:
            weight = self.read_saved(name, region)
        else:
            weight = self._base[part_of(name)].read(name, region)
        layer, lora = name.removesuffix(".weight"), self.config.peft
        if not lora or layer not in self.adapted:
            return weight
        rows, columns = region or (slice(None), slice(None))
        down = self.read_saved(f"{layer}.lora_a")[:, columns].float()
        up = self.read_saved(f"{layer}.lora_b")[rows].float()
        return torch.addmm(weight.float(), up, down, alpha=lora.alpha / lora.rank)

    def read_saved(self, name: str, region: Region | None = None) -> Tensor:
        has_master = _MASTER + name in self._reader.shapes
        return self._reader.read(_MASTER + name if has_master else name, region)

    def dtype(self, name: str) -> torch.dtype:
        return self._reader.dtypes.get(name, torch.float32)

    def surviving_sources(self) -> dict[Part, Weights]:
        """Those of the run's sources that are still on this machine, and still fit the model."""
        found: dict[Part, Weights] = {}
        for part, place in self.origin.get("sources", {}).items():
            try:
                found[part] = open_source(self.config.model, locate(place["folder"]), [part])
            except UserError:
                continue
        return found

    def _find_base(self) -> Sources:
        sources: Sources = {}
        for part, place in self.origin["sources"].items():
            # The folder pins the revision of a hub model; its address serves on another machine.
            here = Path(place["folder"]).is_dir()
            try:
                source = locate(place["folder"] if here else place["address"])
            except UserError:
                raise UserError(
                    f"{self.folder} holds only what LoRA trained, and its base model "
                    f"{place['address']} cannot be found. Put it back, or link to it from there."
                ) from None
            is_hub = place["address"] != place["folder"]
            sources[part] = replace(source, reference=place["address"], is_hub=is_hub)
        _check_origin(self.folder, sources)
        return sources
