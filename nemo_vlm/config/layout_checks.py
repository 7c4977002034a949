"""Validates a parallel layout. Its errors suggest sizes that would work."""

from nemo_vlm.config.backend_checks import check_backend_layout
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import PARTS, StackConfig
from nemo_vlm.config.run import RunConfig, StrategyConfig, TrainerConfig


def check_layout(config: RunConfig, *, training: bool) -> None:
    """Raises a `UserError` if the model cannot run in the configured parallel layout.

    Args:
        config: The run's config.
        training: Whether the run trains. Otherwise it only generates or evaluates.
    """
    strategy = config.strategy
    check_backend_layout(config)
    if not config.model.uses_transformers:
        _check_tensor_parallel(config.model, strategy.tensor_model_parallel_size)
    for spec in config.model.sublayers:
        require(
            spec.supports_context_parallel or strategy.context_parallel_size == 1,
            f"{spec.stack.key}'s {type(spec).__name__} does not support context parallelism. Set "
            "strategy.context_parallel_size=1.",
        )
    _check_world_size(strategy, config.trainer)
    _check_pipeline(strategy)
    _check_expert_parallel(config)
    require(
        not strategy.sequence_parallel or strategy.tensor_model_parallel_size > 1,
        "strategy.sequence_parallel splits tokens among tensor-parallel ranks. Set "
        "strategy.tensor_model_parallel_size to 2 or more, or turn it off.",
    )
    require(
        not strategy.tp_comm_overlap or strategy.sequence_parallel,
        "strategy.tp_comm_overlap overlaps sequence parallelism's communication. Set "
        "strategy.sequence_parallel=true, or turn it off.",
    )
    _check_generation(config, training)
    for part, stack in config.model.stacks.items():
        if training and stack in config.model.fp8_stacks:
            require(
                part in config.trained_parts,
                f"{stack.key}.fp8 does nothing, as only a part that is trained uses FP8. "
                "Turn it off.",
            )
            _check_fp8(stack, strategy.tensor_model_parallel_size)
    for part in PARTS:
        if training and config.model.part(part).distribute_saved_activations:
            require(
                strategy.tensor_model_parallel_size > 1 and not strategy.sequence_parallel,
                f"model.{part}.distribute_saved_activations needs "
                "strategy.tensor_model_parallel_size of 2 or more, and sequence_parallel off, "
                "which already splits them.",
            )


def tensor_parallel_sizes(model: ModelConfig) -> list[int]:
    """Returns every tensor-parallel size that this model can run with."""
    sizes = range(1, min(stack.num_attention_heads for stack in model.stacks.values()) + 1)
    specs = model.sublayers
    return [size for size in sizes if not any(spec.tp_size_error(size) for spec in specs)]


def expert_parallel_sizes(config: RunConfig) -> list[int]:
    """Returns the sizes that divide both the experts and the ranks of one pipeline stage."""
    ranks_per_stage = config.trainer.world_size // config.strategy.pipeline_model_parallel_size
    experts = config.model.decoder.num_experts or 1
    return [
        size
        for size in range(1, ranks_per_stage + 1)
        if ranks_per_stage % size == experts % size == 0
    ]


def _check_expert_parallel(config: RunConfig) -> None:
    """Raises a `UserError` if the experts cannot be split among the expert-parallel ranks."""
    size, sizes = config.strategy.expert_model_parallel_size, expert_parallel_sizes(config)
    experts = config.model.decoder.num_experts
    require(
        experts or size == 1,
        "strategy.expert_model_parallel_size does nothing in a model with no experts. Remove it.",
    )
    require(
        size in sizes,
        f"strategy.expert_model_parallel_size={size} must divide the {experts} experts and the "
        "ranks of one pipeline stage. With these trainer.devices it can be "
        f"{', '.join(map(str, sizes))}.",
    )


def _check_tensor_parallel(model: ModelConfig, tp_size: int) -> None:
    """Raises a `UserError` if a layer cannot be split among `tp_size` ranks."""
    for spec in model.sublayers:
        if indivisible := spec.tp_size_error(tp_size):
            sizes = ", ".join(map(str, tensor_parallel_sizes(model)))
            raise UserError(
                f"strategy.tensor_model_parallel_size={tp_size} cannot split {spec.stack.key}'s "
                f"{indivisible}. This model works with {sizes}."
            )


def _check_generation(config: RunConfig, training: bool) -> None:
    """Raises a `UserError` if the run generates text but a mixer has no KV cache."""
    data = config.data
    validates = data.val or data.val_fraction or not data.train  # the built-in digits have a split
    if not training or (validates and config.trainer.val_generate_samples):
        require(
            config.model.decoder.can_generate,
            "model.decoder.mixer cannot generate, as it keeps no cache. "
            + ("Set trainer.val_generate_samples=0." if training else "It can only be trained."),
        )


def _check_fp8(stack: StackConfig, tp_size: int) -> None:
    """Validates FP8 widths, on a CPU too, so that a config tested there also runs on a GPU."""
    require(not stack.num_experts, f"{stack.key}.fp8 has no kernel for experts. Turn it off.")
    widths = [item for spec in stack.sublayers for item in spec.fp8_widths(tp_size).items()]
    for name, width in [("hidden_size", stack.hidden_size), *widths]:
        require(
            width % 16 == 0,
            f"{stack.key}.fp8 needs widths that are multiples of 16, but a rank has {width:g} "
            f"of its {name}. Turn it off"
            + (", or lower strategy.tensor_model_parallel_size." if tp_size > 1 else "."),
        )


def _check_world_size(strategy: StrategyConfig, trainer: TrainerConfig) -> None:
    replica, nodes = strategy.ranks_per_replica, trainer.num_nodes
    if trainer.world_size % replica:
        devices = [count for count in range(1, 3 * replica + 1) if count * nodes % replica == 0]
        raise UserError(
            f"One copy of the model takes {replica} ranks "
            f"(tensor {strategy.tensor_model_parallel_size} × pipeline "
            f"{strategy.pipeline_model_parallel_size} × context {strategy.context_parallel_size}), "
            f"but trainer.devices × trainer.num_nodes is {trainer.world_size}. "
            f"Set trainer.devices to {', '.join(map(str, devices[:3]))}, ..."
        )


def _check_pipeline(strategy: StrategyConfig) -> None:
    """Raises a `UserError` if the pipeline-parallel settings are inconsistent."""
    require(
        strategy.virtual_pipeline_model_parallel_size != 1,
        "strategy.virtual_pipeline_model_parallel_size=1 is a plain pipeline. Set it to 2 or "
        "more, or remove it.",
    )
    layers = strategy.pipeline_num_layers
    for key, is_set in (
        ("virtual_pipeline_model_parallel_size", strategy.virtual_pipeline_model_parallel_size),
        ("pipeline_num_layers", layers.vision or layers.decoder),
    ):
        require(
            not is_set or strategy.pipeline_model_parallel_size > 1,
            f"strategy.{key} needs a pipeline. Set strategy.pipeline_model_parallel_size to 2 "
            "or more, or remove it.",
        )
