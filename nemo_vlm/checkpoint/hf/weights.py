"""Opens checkpoints, adapters and Hugging Face folders as `WeightReader`s, and hashes them."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_vlm.checkpoint.hf.bitsandbytes import ModelFolder
from nemo_vlm.checkpoint.hf.finetuned import (
    Adapter,
    PeftWeights,
    TunedWeights,
    WeightReader,
    part_of,
)
from nemo_vlm.checkpoint.hf.hf_weights import HFWeights
from nemo_vlm.checkpoint.hf.safetensors_io import Region, TensorFolder, digest
from nemo_vlm.checkpoint.hf.token_rows import TokenRows, grown
from nemo_vlm.checkpoint.manifest import read_manifest
from nemo_vlm.checkpoint.pretrained.agreement import imported_classes
from nemo_vlm.checkpoint.pretrained.lineage import (
    PretrainedParts,
    find_base,
    pretrained_references,
    read_origin,
)
from nemo_vlm.checkpoint.pretrained.settings import stored_vocab_size
from nemo_vlm.checkpoint.pretrained.sources import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    PretrainedModel,
    locate,
    read_export_record,
    read_json,
)
from nemo_vlm.checkpoint.tensors import Reader
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.files import as_dict, read_config
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import PARTS, Part
from nemo_vlm.config.progress import progress
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.registry import COMPOSED_TYPE, find_architecture
from nemo_vlm.planning.shapes import FROZEN, NEW_ROWS, new_rows_name

_MASTER_PREFIX = "optimizer.master."


def find_sources(model: ModelConfig) -> PretrainedParts:
    """Locates the pretrained model of each part that has one."""
    located = {name: locate(name) for name in set(pretrained_references(model).values())}
    return {part: located[name] for part, name in pretrained_references(model).items()}


def open_sources(model: ModelConfig, sources: PretrainedParts) -> dict[Part, WeightReader]:
    """Returns a weight reader for each part. Parts with the same source share one reader."""
    opened: dict[Part, WeightReader] = {}
    for source in dict.fromkeys(sources.values()):
        parts = [part for part in sources if sources[part] == source]
        opened |= dict.fromkeys(parts, open_source(model, source, parts))
    return opened


def open_source(model: ModelConfig, source: PretrainedModel, parts: list[Part]) -> WeightReader:
    """Returns a reader of `parts` from a checkpoint, a PEFT adapter or a Hugging Face model."""
    if source.is_checkpoint:
        _check_trusted(model, source.folder)
        return CheckpointWeights(source.folder)
    if source.base:
        expected = read_export_record(source.folder).get("base_fingerprint")
        _check_unchanged(dict.fromkeys(PARTS, source.base), expected, f"adapter {source.folder}")
        return PeftWeights(
            model,
            source,
            open_source(_before_growing(model, source.base), source.base, list(PARTS)),
        )
    config, files = HFConfig.read(source.folder / "config.json"), ModelFolder(source.folder)
    if model.uses_transformers:
        from nemo_vlm.checkpoint.hf.converted import ConvertedWeights  # slow to import

        return ConvertedWeights(files, model)
    if config.get("model_type") == COMPOSED_TYPE:
        return files
    if model.add_token_ids and "decoder" in parts:
        model = _before_growing(model, source)
    return HFWeights(files, find_architecture(config), model, parts)


def _before_growing(model: ModelConfig, source: PretrainedModel) -> ModelConfig:
    """Returns the model with the vocabulary size of `source`, if that is smaller."""
    if model.uses_transformers:  # its reader takes the shapes from the files
        return model
    return model.with_vocab_size(min(model.decoder.vocab_size, stored_vocab_size(source)))


def _check_trusted(model: ModelConfig, checkpoint: Path) -> None:
    """Raises `UserError` if a checkpoint would import a layer class that the user did not name."""
    saved = read_config(checkpoint / "config.yaml").model
    require(
        model.trust_remote_code or not saved.trust_remote_code,
        f"{checkpoint} used its model's own code. If you trust it, add "
        "model.trust_remote_code=true.",
    )
    stored = imported_classes(as_dict(saved))
    for key, target in stored.items() - imported_classes(as_dict(model)).items():
        if key != "connector":
            raise UserError(
                f"The {key} of {checkpoint} is the class {target}, which this model does not have. "
                "Export the checkpoint, and use the export."
            )


def fingerprint_sources(sources: PretrainedParts) -> str:
    """Returns a hash that depends on every byte of the weights, and not on their location."""
    digests = {source: _digests(source) for source in set(sources.values())}
    described = [(part, digests[source]) for part, source in sorted(sources.items())]
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _digests(source: PretrainedModel) -> list[str]:
    """Returns the hashes of a source's weight files, followed by those of an adapter's base."""
    if source.is_checkpoint:
        return [entry.sha256 for entry in read_manifest(source.folder).values()]
    if source.base:
        # Of the adapter's settings, only the base's path may change.
        settings = read_json(source.folder / ADAPTER_CONFIG) | {"base_model_name_or_path": None}
        return [digest(source.folder / ADAPTER_FILE), repr(settings), *_digests(source.base)]
    shards, digests = TensorFolder(source.folder).shards, []
    sizes = [shard.stat().st_size for shard in shards]
    with (
        progress("Fingerprinting the weights", sum(sizes), "bytes") as advance,
        ThreadPoolExecutor(8) as threads,
    ):
        for size, shard_digest in zip(sizes, threads.map(digest, shards), strict=True):
            digests.append(shard_digest)
            advance(size)
    return digests


def describe_origin(sources: PretrainedParts, with_fingerprint: bool) -> dict[str, Any]:
    """Returns the JSON record of where each part's pretrained weights came from."""
    return {
        "sources": {
            part: {
                "reference": source.name,
                "address": source.address,
                "folder": str(source.folder.resolve()),
            }
            for part, source in sources.items()
        },
        "fingerprint": fingerprint_sources(sources) if with_fingerprint else None,
    }


def _check_unchanged(base: PretrainedParts, expected: str | None, adapter_name: str) -> None:
    """Raises `UserError` if the base's fingerprint differs: an adapter fits only its own base."""
    if expected and expected != fingerprint_sources(base):
        names = " and ".join(sorted({source.address for source in base.values()}))
        raise UserError(
            f"The base model {names} has changed since the {adapter_name} was trained on it. "
            "Restore the original weights."
        )


class CheckpointWeights(TunedWeights):
    """Reads a nemo-vlm checkpoint, using its fp32 master weights in place of 16-bit ones."""

    def __init__(self, folder: Path) -> None:
        self._reader = Reader(folder)
        self.folder = folder
        self.config = read_config(folder / "config.yaml")
        if self.config.model.uses_transformers:  # its first config.json may be gone
            model = replace(self.config.model, pretrained=str(folder))
            self.config = replace(self.config, model=model)
        self.origin = read_origin(folder)
        self.saved = {
            name: shape for name, shape in self._reader.shapes.items() if part_of(name) in PARTS
        }
        self.adapted = [
            name.removesuffix(".lora_a") for name in self.saved if name.endswith(".lora_a")
        ]
        self.base_sources = {}
        if self.config.saves_only_trained:
            lora, self.base_sources = self.config.peft, find_base(folder)
            self.continues = bool(lora and not lora.new_adapter)
            expected = self.origin["fingerprint"]
            _check_unchanged(self.base_sources, expected, f"LoRA checkpoint {folder}")
        self.base = open_sources(self.config.model, self.base_sources)
        self.shapes = {
            name: shape
            for part, weights in self.base.items()
            for name, shape in weights.shapes.items()
            if part_of(name) == part
        } | {
            name: shape
            for name, shape in self.saved.items()
            if not name.endswith(("lora_a", "lora_b", f".{NEW_ROWS}"))
        }
        self.token_ids = self.config.model.add_token_ids
        self.shapes = grown(self.shapes, max(self.token_ids, default=-1) + 1)

    @property
    def has_adapters(self) -> bool:
        """Whether the checkpoint stores any adapter, from this run or an earlier one."""
        return any(name.endswith("lora_a") for name in self.saved)

    def read_saved(self, name: str, region: Region | None = None) -> Tensor:
        has_master = _MASTER_PREFIX + name in self._reader.shapes
        return self._reader.read(_MASTER_PREFIX + name if has_master else name, region)

    def adapter(self, layer: str) -> Adapter:
        assert self.config.peft
        return self._read_adapter(f"{layer}.lora", self.config.peft.alpha / self.config.peft.rank)

    def new_rows(self, name: str) -> TokenRows | None:
        stored = new_rows_name(name)
        return TokenRows(self.token_ids, self.read_saved(stored)) if stored in self.saved else None

    def frozen_adapters(self, layer: str) -> list[Adapter]:
        name = f"{layer}.{FROZEN}"
        return [self._read_adapter(name, scale=1)] if f"{name}_a" in self.saved else []

    def rounded_earlier_adapters(self, part: Part) -> bool:
        is_half = self.dtype(next(iter(self.saved))).itemsize == 2
        return self.config.model.merge_adapters and (is_half or part in self.config.quantized_parts)

    def _read_adapter(self, name: str, scale: float) -> Adapter:
        down, up = (self.read_saved(f"{name}_{kind}").float() for kind in "ab")
        return Adapter(down, up, scale)

    def dtype(self, name: str) -> torch.dtype:
        """Returns the dtype in which the run stored a weight, or float32 if it did not store it."""
        return self._reader.dtypes.get(name, torch.float32)

    def before_training(self, part: Part) -> WeightReader | None:
        if self.config.saves_only_trained:
            return super().before_training(part)
        source = self.available_sources().get(part)
        if isinstance(source, TunedWeights) and part not in self.config.trained_parts:
            return source.before_training(part)
        return source

    def available_sources(self) -> dict[Part, WeightReader]:
        """Opens the run's pretrained sources that still exist locally and match the model."""
        readers: dict[Part, WeightReader] = {}
        for part, source in self.origin["sources"].items():
            try:
                readers[part] = open_source(self.config.model, locate(source["folder"]), [part])
            except UserError:
                continue
        return readers
