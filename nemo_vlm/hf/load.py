"""Loads pretrained weights into a model. Each rank reads only its own shards."""

from collections.abc import Iterable

import torch

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.model import ModelConfig, Part
from nemo_vlm.config.progress import progress
from nemo_vlm.config.run import LoraConfig
from nemo_vlm.families.lineage import references
from nemo_vlm.hf.tuned import Adapter, TunedWeights, Weights, part_of
from nemo_vlm.hf.weights import find_sources, fingerprint_sources, open_sources
from nemo_vlm.parallel.sharding import Shard
from nemo_vlm.planning.shapes import Shapes, adapter_shapes, weight_shapes


@torch.no_grad()
def load_weights(
    model: ModelConfig, shards: Iterable[Shard], lora: LoraConfig | None = None
) -> None:
    """Fills the shards. New adapters, and parts with no source, keep their initial values.

    A source's own adapters are merged into its weights, so new ones of any rank start from exactly
    the model that was trained. If `lora` continues them, they are loaded into its adapters instead.
    """
    sources = open_sources(model, find_sources(model))
    sourced = sorted((p for p in shards if part_of(p.name) in sources), key=lambda p: p.name)
    _check_shapes(model, sources, {p.name: tuple(p.shape) for p in sourced if not _is_adapter(p)})
    continued = _continued(model, sources, lora)

    def fill(shard: Shard) -> None:
        source, (layer, _, kind) = sources[part_of(shard.name)], shard.name.rpartition(".")
        if layer in continued and kind != "bias":
            assert lora and isinstance(source, TunedWeights)
            if _is_adapter(shard):
                _take_over(shard, source.adapter(layer), lora)
            else:
                shard.data.copy_(source.read_unadapted(shard.name, shard.region))
        elif not _is_adapter(shard):
            shard.data.copy_(source.read(shard.name, shard.region))

    with progress("Loading the weights", sum(p.data.nbytes for p in sourced), "bytes") as advance:
        for shard in filter(lambda shard: shard.data.numel(), sourced):
            fill(shard)
            advance(shard.data.nbytes)


def check_weights(model: ModelConfig, lora: LoraConfig | None = None) -> None:
    """Refuses a missing file, a missing or unknown tensor or a wrong shape, from the headers."""
    sources = open_sources(model, find_sources(model))
    _check_shapes(model, sources, weight_shapes(model))
    for layer, source in _continued(model, sources, lora).items():
        if lora and (rank := source.adapter(layer).rank) > lora.rank:
            raise UserError(
                f"The adapter of {model.pretrained} has rank {rank}, so it cannot go on with "
                f"peft.rank={lora.rank}. Use peft=continue, and leave peft.rank unset."
            )


def sourced_parts(model: ModelConfig) -> set[Part]:
    """Returns the parts that `load_weights` fills."""
    return set(references(model))


def fingerprint(model: ModelConfig) -> str:
    """Returns a hash of the pretrained weights, which ignores randomly initialized parts."""
    return fingerprint_sources(find_sources(model))


def _is_adapter(shard: Shard) -> bool:
    return shard.name.endswith((".lora_a", ".lora_b"))


def _continued(
    model: ModelConfig, sources: dict[Part, Weights], lora: LoraConfig | None
) -> dict[str, TunedWeights]:
    """Returns the layers whose adapters the run trains further, each with its source."""
    source = sources.get("connector")
    if not lora or lora.new_adapter or not isinstance(source, TunedWeights):
        return {}
    own = adapter_shapes(model, lora)
    return {layer: source for layer in source.adapted if f"{layer}.lora_a" in own}


def _take_over(shard: Shard, adapter: Adapter, lora: LoraConfig) -> None:
    """Loads an adapter into a shard. Ranks beyond its own keep their initial, no-op values."""
    (*experts, rows, columns), rank = shard.region, adapter.rank
    if shard.name.endswith(".lora_a"):
        shard.data[..., :rank, :] = adapter.down[*experts, :, columns]
    else:
        rescale = adapter.scale / (lora.alpha / lora.rank)
        shard.data[..., :rank] = adapter.up[*experts, rows] * rescale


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
