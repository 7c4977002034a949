"""Loads pretrained weights into a model. Each rank reads only its own shards."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, cast

import torch
from torch import Tensor

from nemo_vlm.checkpoint.hf.finetuned import Adapter, TunedWeights, WeightReader, part_of
from nemo_vlm.checkpoint.hf.hf_weights import HFWeights
from nemo_vlm.checkpoint.hf.new_tokens import GrownTables
from nemo_vlm.checkpoint.hf.safetensors_io import Region
from nemo_vlm.checkpoint.hf.token_rows import grown
from nemo_vlm.checkpoint.hf.weights import find_sources, fingerprint_sources, open_sources
from nemo_vlm.checkpoint.pretrained.lineage import pretrained_references
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import Part
from nemo_vlm.config.progress import progress
from nemo_vlm.config.run import LoraConfig
from nemo_vlm.nn.quantized import unquantize
from nemo_vlm.parallel.sharding import Shard, ShardedParameter
from nemo_vlm.planning.shapes import (
    FROZEN,
    NEW_ROWS,
    Shapes,
    adapter_shapes,
    check_adapters,
    weight_shapes,
)


def open_pretrained(model: ModelConfig) -> dict[Part, WeightReader]:
    """Returns a weight reader for each model part that has pretrained weights."""
    return open_sources(model, find_sources(model))


def earlier_adapters(
    model: ModelConfig, sources: dict[Part, WeightReader], lora: LoraConfig | None
) -> Callable[[str], list[Adapter]]:
    """Returns a function that lists the adapters that earlier runs trained for a layer.

    An adapter that `lora` continues to train is left out.
    """
    continued = _continued_layers(model, sources, lora)

    def read(layer: str) -> list[Adapter]:
        """Returns a layer's pretrained adapters, except one that this run goes on training."""
        source = sources.get(part_of(layer))
        if not isinstance(source, TunedWeights):
            return []
        return source.adapters(layer, include_latest=layer not in continued)

    return read


@torch.no_grad()
def load_weights(
    model: ModelConfig,
    sources: dict[Part, WeightReader],
    shards: Iterable[Shard],
    lora: LoraConfig | None = None,
    to_quantize: Iterable[ShardedParameter] = (),
    unmerged: Collection[str] = (),
) -> None:
    """Copies pretrained values into this rank's weights.

    New adapters, and parts with no pretrained source, keep their initial values.

    Args:
        model: The model's config.
        sources: The result of `open_pretrained`.
        shards: This rank's weights, except the quantized ones.
        lora: The run's LoRA settings. Adapters that continue the source's are loaded from it.
        to_quantize: This rank's quantized weights.
        unmerged: The layers that keep the source's adapters in a separate frozen adapter. In
            all other layers, those adapters are merged into the weights.
    """
    shards, quantized = list(shards), []
    for sharded in (p for p in to_quantize if vars(p.parameter)["part"] in sources):
        if any(_stays_unquantized(model, sources, block.name) for block in sharded.blocks):
            unquantize(sharded.parameter)
            shards += sharded.shards()
        else:
            quantized.append(sharded)
    pretrained = sorted((p for p in shards if part_of(p.name) in sources), key=lambda p: p.name)
    weights: list[Any] = [
        *pretrained,
        *(block for sharded in quantized for block in sharded.blocks),
    ]
    _check_shapes(model, sources, {p.name: tuple(p.shape) for p in weights if not _is_adapter(p)})
    continued = _continued_layers(model, sources, lora)
    earlier = earlier_adapters(model, sources, lora)
    has_new_tokens = model.add_token_ids and "decoder" in sources
    tables = GrownTables(model, sources["decoder"]) if has_new_tokens else None

    def read(name: str, region: Region) -> Tensor:
        """Reads a region of a weight, without the adapters that stay unmerged."""
        layer, _, kind = name.rpartition(".")
        if tables and name in tables.shapes:
            return tables.read(name, region)
        if layer in unmerged and kind != "bias":
            return cast(TunedWeights, sources[part_of(name)]).read_without_adapters(name, region)
        if layer in continued and kind != "bias":
            return continued[layer].read_without_latest_adapter(name, region)
        return sources[part_of(name)].read(name, region)

    size = sum(p.data.nbytes for p in pretrained) + sum(p.parameter.nbytes for p in quantized)
    with progress("Loading the weights", size, "bytes") as advance:
        for shard in filter(lambda shard: shard.data.numel(), pretrained):
            layer, _, kind = shard.name.rpartition(".")
            if not _is_adapter(shard):
                shard.data.copy_(read(shard.name, shard.region))
            elif kind.startswith(FROZEN):
                if adapters := earlier(layer):
                    _load_adapter(shard, Adapter.joined(adapters), scale=1)
            elif lora and layer in continued:
                _load_adapter(shard, continued[layer].adapter(layer), lora.alpha / lora.rank)
            advance(shard.data.nbytes)
        for sharded in quantized:
            vars(sharded.parameter)["quantized"].fill(sharded, read)
            advance(sharded.parameter.nbytes)


def _stays_unquantized(model: ModelConfig, sources: dict[Part, WeightReader], name: str) -> bool:
    """Returns whether a 4-bit source left this weight unquantized, as many do for some layers."""
    source = sources[part_of(name)]
    while isinstance(source, TunedWeights) and part_of(name) in source.base:
        source = source.base[part_of(name)]
    return isinstance(source, HFWeights) and source.skips_quantizing(name, model.quantize)


def check_weights(model: ModelConfig, lora: LoraConfig | None = None) -> None:
    """Validates the pretrained weights before any model is built.

    Raises `UserError` for a missing file, a missing or unknown tensor, a wrong shape, or an adapter
    whose rank is too high for `lora` to continue.
    """
    check_adapters(model, lora)
    sources = open_pretrained(model)
    _check_shapes(model, sources, weight_shapes(model))
    for layer, source in _continued_layers(model, sources, lora).items():
        if lora and (rank := source.adapter(layer).rank) > lora.rank:
            raise UserError(
                f"The adapter of {model.pretrained} has rank {rank}, which is higher than "
                f"peft.rank={lora.rank}. Use peft=continue, and leave peft.rank unset."
            )


def pretrained_parts(model: ModelConfig) -> set[Part]:
    """Returns the parts that `load_weights` fills."""
    return set(pretrained_references(model))


def fingerprint(model: ModelConfig) -> str:
    """Returns a hash of the pretrained weights, which ignores randomly initialized parts."""
    return fingerprint_sources(find_sources(model))


def _is_adapter(shard: Shard) -> bool:
    return shard.name.endswith(("lora_a", "lora_b"))


def _continued_layers(
    model: ModelConfig, sources: dict[Part, WeightReader], lora: LoraConfig | None
) -> dict[str, TunedWeights]:
    """Returns the layers whose adapters the run trains further, each with its source."""
    source = sources.get("connector")
    if not lora or lora.new_adapter or not isinstance(source, TunedWeights):
        return {}
    trained = adapter_shapes(model, lora)
    return {layer: source for layer in source.adapted if f"{layer}.lora_a" in trained}


def _load_adapter(shard: Shard, adapter: Adapter, scale: float) -> None:
    """Loads an adapter into a shard. Any extra LoRA ranks keep their initial, no-op values."""
    (*experts, rows, columns), rank = shard.region, adapter.rank
    if shard.name.endswith("_a"):
        shard.data[..., :rank, :] = adapter.down[*experts, :, columns]
    else:
        shard.data[..., :rank] = adapter.up[*experts, rows] * (adapter.scale / scale)


def _check_shapes(model: ModelConfig, sources: dict[Part, WeightReader], shapes: Shapes) -> None:
    """Raises `UserError` if a source lacks one of the weights or has it in another shape."""
    vocab_size = model.decoder.vocab_size if model.add_token_ids else 0
    stored = {part: grown(source.shapes, vocab_size) for part, source in sources.items()}
    for name, shape in shapes.items():
        part = part_of(name)
        if part not in sources or name.endswith(f".{NEW_ROWS}"):
            continue
        if (stored_shape := stored[part].get(name)) == shape:
            continue
        model_name = pretrained_references(model)[part]
        if stored_shape is None:
            raise UserError(f"{model_name} lacks the tensor {name}, which this model needs.")
        raise UserError(
            f"In {model_name}, {name} has shape {list(stored_shape)} where this model needs "
            f"{list(shape)}. Use the settings that it was trained with."
        )
