"""Builds this rank's share of the model, and its data loaders, for training or inference."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from nemo_vlm.checkpoint.hf.finetuned import part_of
from nemo_vlm.checkpoint.hf.load import (
    earlier_adapters,
    load_weights,
    open_pretrained,
    pretrained_parts,
)
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.batching.loader import StepLoader
from nemo_vlm.data.conversation import Conversation
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.models.interface import VisionLanguageModel
from nemo_vlm.models.native.model import NativeModel
from nemo_vlm.nn.lora import is_adapter
from nemo_vlm.nn.quantized import quantized
from nemo_vlm.nn.weights import initialize, is_buffer
from nemo_vlm.parallel import collectives
from nemo_vlm.parallel.device.allocator import reuse_freed_memory
from nemo_vlm.parallel.device.backend import HAS_GPU
from nemo_vlm.parallel.groups import ProcessGroups, initialize_model_parallel
from nemo_vlm.parallel.sharding import ShardedParameter
from nemo_vlm.planning.shapes import FROZEN, Shapes
from nemo_vlm.planning.stages import Workload


def build_model(
    config: RunConfig, groups: ProcessGroups, workload: Workload | None = None
) -> VisionLanguageModel:
    """Builds this rank's share of the model, without initializing or loading its weights."""
    if config.model.uses_transformers:
        # Imported here, as transformers' models take seconds to import.
        from nemo_vlm.models.transformers.model import TransformersModel

        return TransformersModel(config, groups)
    return NativeModel(config, groups, workload)


def load_model(
    config: RunConfig,
    workload: Workload | None = None,
    encoder: SampleEncoder | None = None,
    samples: Sequence[Conversation] = (),
) -> VisionLanguageModel:
    """Builds this rank's share of the model, and loads or initializes its weights.

    Every rank must call this.

    Args:
        config: The run's config.
        workload: The mean size of a sample, used to balance the pipeline stages.
        encoder: The run's encoder, if one is open.
        samples: A few of the user's samples, for the transformers backend's self-check.
    """
    # Skip this where memory is tight. Large blocks kept for reuse fragment the heap, which costs a
    # gigabyte in a 3B model's QLoRA step.
    if not (HAS_GPU or config.memory.is_asked or config.model.quantize):
        reuse_freed_memory()
    model = build_model(config, initialize_model_parallel(config.strategy), workload)
    initialize(new_parameters(model), config.seed)
    load_pretrained(model)
    # A barrier with no timeout, as some pipeline stages have far more to read than others.
    collectives.all_gather_object(None, timeout=False)
    model.check_shortcuts(encoder, samples)
    return model


def load_pretrained(model: VisionLanguageModel) -> None:
    """Loads the pretrained weights into the model.

    LoRA adapters from earlier runs are merged into the weights, except where half precision or
    quantization would round their update. There they stay separate, as frozen adapters.
    """
    config, sources = model.run, open_pretrained(model.run.model)
    earlier = earlier_adapters(config.model, sources, config.peft)

    def frozen_rank(layer: str) -> int:
        merge_would_round = model.dtype != torch.float32 or part_of(layer) in config.quantized_parts
        is_separate = merge_would_round and not config.model.merge_adapters
        return sum(adapter.rank for adapter in earlier(layer)) if is_separate else 0

    unmerged = model.set_frozen_adapters(frozen_rank)
    stored = {name for source in sources.values() for name in source.shapes}
    plain = [p for p in model.sharded_parameters if not quantized(p.parameter)]
    plain = [p for p in plain if not is_buffer(p) or p.name in stored]  # a source may lack a buffer
    quantized_weights = [p for p in model.sharded_parameters if quantized(p.parameter)]
    load_weights(
        config.model, sources, model.shards(plain), config.peft, quantized_weights, unmerged
    )


def match_frozen_adapters(model: VisionLanguageModel, saved: Shapes) -> None:
    """Adds or removes frozen LoRA adapters, so that the model matches a checkpoint.

    Args:
        model: The model to change. Layers that the checkpoint omits are left as they are.
        saved: The names and shapes of the checkpoint's tensors.
    """

    def rank(layer: str) -> int | None:
        if lora_a_shape := saved.get(f"{layer}.{FROZEN}_a"):
            return lora_a_shape[-2]
        return 0 if f"{layer}.weight" in saved else None

    model.set_frozen_adapters(rank)


def new_parameters(model: VisionLanguageModel) -> list[ShardedParameter]:
    """Returns the parameters that no pretrained model supplies, such as new LoRA adapters."""
    sourced = pretrained_parts(model.run.model)
    return [
        p
        for p in model.sharded_parameters
        if is_adapter(p) or vars(p.parameter)["part"] not in sourced
    ]


def make_loader(
    dataset: Dataset,
    encoder: SampleEncoder,
    config: RunConfig,
    training: bool = False,
    prompts: bool = False,
    limit: int | None = None,
) -> StepLoader:
    """Returns a loader that yields this rank's share of each step.

    Args:
        dataset: The data to load.
        encoder: The run's sample encoder.
        config: The run's config.
        training: Whether the batches are for training, which shuffles them if `data.shuffle` is on.
        prompts: Whether to load only the prompts, for generation.
        limit: The maximum number of samples to load, or None for all.
    """
    groups = initialize_model_parallel(config.strategy)
    return StepLoader(
        dataset,
        encoder,
        with_pack_length(config),
        rank=groups.data.rank(),
        ranks=groups.data.size(),
        pixel_shard=groups.pixel_shard,
        training=training,
        prompts=prompts,
        limit=limit,
    )


def with_pack_length(config: RunConfig) -> RunConfig:
    """Returns the config with a default `data.pack_length` for a CPU, if it has none.

    At that length a pack's activations fit the CPU's cache. Longer packs only use more memory.
    """
    if HAS_GPU or config.data.pack_length:
        return config
    length = max(2**18 // config.model.decoder.hidden_size, 256)
    return replace(config, data=replace(config.data, pack_length=length))
