"""Refuses a parallel layout that cannot run, with the numbers that would."""

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.model import PARTS, ModelConfig, StackConfig
from nemo_vlm.config.run import RunConfig, StrategyConfig


def check_layout(config: RunConfig, *, training: bool) -> None:
    strategy = config.strategy
    _check_tensor_parallel(config.model, strategy.tensor_model_parallel_size)
    _check_world_size(config)
    _check_pipeline(strategy)
    require(
        not strategy.sequence_parallel or strategy.tensor_model_parallel_size > 1,
        "strategy.sequence_parallel splits tokens among tensor-parallel ranks. Set "
        "strategy.tensor_model_parallel_size to 2 or more, or turn it off.",
    )
    require(
        not strategy.tp_comm_overlap or strategy.sequence_parallel,
        "strategy.tp_comm_overlap hides sequence parallelism's gathers and scatters. Set "
        "strategy.sequence_parallel=true, or turn it off.",
    )
    if training and config.model.decoder.fp8:
        _check_fp8(config.model.decoder, strategy.tensor_model_parallel_size)
    for part in PARTS:
        if training and config.model.part(part).distribute_saved_activations:
            require(
                strategy.tensor_model_parallel_size > 1 and not strategy.sequence_parallel,
                f"model.{part}.distribute_saved_activations needs "
                "strategy.tensor_model_parallel_size of 2 or more, and sequence_parallel off, "
                "which already splits them.",
            )


def tensor_parallel_sizes(model: ModelConfig) -> list[int]:
    """Every tensor-parallel size that this model can run with."""
    stacks = model.stacks.values()
    sizes = range(1, min(stack.num_attention_heads for stack in stacks) + 1)
    return [size for size in sizes if all(_splits(stack, size) for stack in stacks)]


def _splits(stack: StackConfig, ranks: int) -> bool:
    whole_kv_heads = stack.kv_heads % ranks == 0
    shared_kv_heads = ranks % stack.kv_heads == 0 and stack.kv_heads * stack.head_size % ranks == 0
    return stack.num_attention_heads % ranks == 0 and (whole_kv_heads or shared_kv_heads)


def _check_tensor_parallel(model: ModelConfig, ranks: int) -> None:
    for part, stack in model.stacks.items():
        if not _splits(stack, ranks):
            raise UserError(
                f"strategy.tensor_model_parallel_size={ranks} cannot split model.{part}'s "
                f"{stack.num_attention_heads} attention heads and {stack.kv_heads} KV heads. "
                f"This model works with {', '.join(map(str, tensor_parallel_sizes(model)))}."
            )


def _check_fp8(decoder: StackConfig, ranks: int) -> None:
    """A CPU could take any width, but then a config that ran there would fail on a GPU."""
    queries, keys = (n * decoder.head_size for n in (decoder.num_attention_heads, decoder.kv_heads))
    for name, width in {
        "hidden_size": decoder.hidden_size,
        "queries": queries / ranks,
        "keys and values": 2 * keys / ranks,
        "ffn_hidden_size": -(-decoder.ffn_size // ranks),
    }.items():
        require(
            width % 16 == 0,
            f"model.decoder.fp8 needs widths that are multiples of 16, but a rank has {width:g} "
            f"of the decoder's {name}. Turn it off"
            + (", or lower strategy.tensor_model_parallel_size." if ranks > 1 else "."),
        )


def _check_world_size(config: RunConfig) -> None:
    strategy, trainer = config.strategy, config.trainer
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
