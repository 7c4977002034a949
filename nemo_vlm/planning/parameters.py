"""How many parameters a rank of each pipeline stage holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, prod

from nemo_vlm.config.run import RunConfig
from nemo_vlm.planning.shapes import adapter_weights, model_weights
from nemo_vlm.planning.stages import Chunk


@dataclass(frozen=True)
class Parameters:
    held: int
    trained: int


def stage_parameters(config: RunConfig, chunks: list[Chunk]) -> list[Parameters]:
    """Counts each stage's parameters. A custom connector's are unknown, and left out."""
    stages = config.strategy.pipeline_model_parallel_size
    ranks = config.strategy.tensor_model_parallel_size
    adapters = adapter_weights(config.model, config.peft) if config.peft else {}
    in_full, held, trained = config.trained_in_full, [0] * stages, [0] * stages
    for name, (shape, axis, _) in (model_weights(config.model) | adapters).items():
        path, count = name.split("."), prod(shape)
        if axis is not None:
            count = count // shape[axis] * ceil(shape[axis] / ranks)
        for index in _holders(path, chunks, config):
            held[index % stages] += count
            trained[index % stages] += count * (name in adapters or path[0] in in_full)
    return [Parameters(*counts) for counts in zip(held, trained, strict=True)]


def _holders(path: list[str], chunks: list[Chunk], config: RunConfig) -> Iterator[int]:
    tied = config.model.decoder.share_embeddings_and_output_weights
    for index, chunk in enumerate(chunks):
        match path:
            case ["connector", *_] | ["vision", "final_norm", *_]:
                holds = chunk.has_connector
            case [part, "layers", layer, *_]:
                holds = int(layer) in getattr(chunk, part)
            case ["vision", *_]:
                holds = chunk.is_first
            case ["decoder", "embedding", *_]:
                holds = chunk.has_embedding or (chunk.is_last and tied)
            case _:
                holds = chunk.is_last
        if holds:
            yield index
