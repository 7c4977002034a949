"""Lists the name and shape of every weight of a model.

The names are the same in every parallel layout. Checkpoints, weight tables and adapters all use
them, although the layers store q, k and v, and gate and up, fused and padded.
"""

import re
from dataclasses import replace

from nemo_vlm.config.errors import require
from nemo_vlm.config.layers import Weight, Weights, norm, prefixed
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import DecoderConfig, StackConfig, VisionConfig
from nemo_vlm.config.run import LoraConfig
from nemo_vlm.models.native.vision.spec import position_spec
from nemo_vlm.models.transformers.spec import transformers_weights

Shapes = dict[str, tuple[int, ...]]
TRAINED, FROZEN = "lora", "frozen_lora"  # an adapter's tensors are `<layer>.<kind>_a` and `_b`
NEW_ROWS = "new_rows"  # `<table>.new_rows` replaces the rows of `model.add_token_ids` in a table
_TOKEN_TABLE = re.compile(
    r"decoder\.(output|(\w+\.)?embedding)\.weight"  # in a native model
    r"|decoder\.(.+\.)?(embed_tokens|embed_tokens_per_layer|lm_head)\.weight"  # in transformers'
)


def weight_shapes(model: ModelConfig) -> Shapes:
    """Returns the full, unsharded shape of each weight, by name.

    A custom connector's weights are left out. They keep their names under `connector.module.`.
    """
    return {name: weight.shape for name, weight in model_weights(model).items()}


def transposed_weights(model: ModelConfig) -> set[str]:
    """Returns the names of the stacked experts that are `[experts, inputs, outputs]`."""
    return {name for name, weight in model_weights(model).items() if weight.is_transposed}


def adapter_shapes(model: ModelConfig, lora: LoraConfig) -> Shapes:
    """Returns the full, unsharded shape of each LoRA weight, by name."""
    return {name: weight.shape for name, weight in adapter_weights(model, lora).items()}


def model_weights(model: ModelConfig) -> Weights:
    """Returns each weight's shape and sharding, by name."""
    if model.uses_transformers:
        return transformers_weights(model)
    weights = prefixed("vision", _vision_weights(model.vision))
    weights |= prefixed("connector", model.connector.weights(model.connector_sizes))
    return weights | prefixed("decoder", _decoder_weights(model.decoder))


def adapter_weights(model: ModelConfig, lora: LoraConfig) -> Weights:
    """Returns `<linear layer>.lora_a` and `.lora_b` for each layer that `lora` targets."""
    adapters: Weights = {}
    for name, weight in model_weights(model).items():
        layer, path = name.removesuffix(".weight"), name.split(".")
        if weight.is_linear and path[0] in lora.parts and lora.targets(path[-2]):
            (*experts, outputs, inputs), split = weight.shape, weight.partition_dim
            for kind, shape, axis in ("a", (lora.rank, inputs), 1), ("b", (outputs, lora.rank), 0):
                adapters[f"{layer}.lora_{kind}"] = Weight(
                    (*experts, *shape),
                    axis if split == axis else None,
                    expert_parallel=weight.expert_parallel,
                )
    return adapters


def is_token_table(name: str) -> bool:
    """Returns whether the weight has a row for each token: an embedding, or the output layer."""
    return bool(_TOKEN_TABLE.fullmatch(name))


def new_rows_name(table: str) -> str:
    """Returns the name of the new rows that belong to the weight `table`."""
    return f"{table.removesuffix('.weight')}.{NEW_ROWS}"


def new_row_weights(model: ModelConfig, count: int) -> Weights:
    """Returns `count` new rows for each table. One tensor-parallel rank may hold them all."""
    return {
        new_rows_name(name): Weight((count, weight.shape[1]))
        for name, weight in model_weights(model).items()
        if is_token_table(name)
    }


def check_adapters(model: ModelConfig, lora: LoraConfig | None) -> None:
    """Raises if `peft.parts` or `peft.modules` names something that LoRA cannot adapt."""
    if not lora:
        return
    is_custom = model.connector.is_black_box
    require(
        not (is_custom and "connector" in lora.parts),
        "LoRA cannot adapt a custom connector. Move connector from peft.parts to "
        "peft.train_in_full.",
    )
    layers = [name.split(".") for name in adapter_shapes(model, lora)]
    for module in lora.modules or ():
        require(
            any(replace(lora, modules=(module,)).targets(layer[-2]) for layer in layers),
            f"peft.modules: no layer in {', '.join(lora.parts)} is a {module!r}. "
            "Remove it, or leave peft.modules unset to adapt every linear layer.",
        )
    for part in lora.parts:
        require(
            any(layer[0] == part for layer in layers),
            f"peft.parts: peft.modules matches no layer of the {part}. Remove the part, "
            "or leave peft.modules unset to adapt every linear layer.",
        )


def _vision_weights(vision: VisionConfig) -> Weights:
    """Returns the vision encoder's weights: its embeddings and its layers."""
    width = vision.hidden_size
    weights = {"patch_embedding.weight": Weight((width, vision.patch_values))}
    if vision.patch_bias:
        weights["patch_embedding.bias"] = Weight((width,))
    if vision.position_table_size:
        weights["position_embedding.weight"] = Weight(position_spec(vision).table_shape(vision))
    if vision.class_token:
        weights["class_token"] = Weight((width,))
    if vision.num_register_tokens:
        weights["register_tokens"] = Weight((vision.num_register_tokens, width))
    if vision.embedding_norm:
        weights |= norm("embedding_norm", width, vision.normalization)
    return weights | _stack_weights(vision, vision.final_norm)


def _decoder_weights(decoder: DecoderConfig) -> Weights:
    """Returns the decoder's weights: its embeddings, its layers and any untied output layer."""
    table = Weight((decoder.vocab_size, decoder.hidden_size), partition_dim=0)
    output = {} if decoder.share_embeddings_and_output_weights else {"output.weight": table}
    embeddings = {"embedding.weight": table}
    if extra := decoder.extra_embedding:
        embeddings |= prefixed(extra.name, extra.weights())
    return embeddings | _stack_weights(decoder, final_norm=True) | output


def _stack_weights(stack: StackConfig, final_norm: bool) -> Weights:
    """Returns the weights of a stack's transformer layers, and of its final norm if it has one."""
    weights: Weights = {}
    for index, layer in enumerate(stack.layers):
        weights |= prefixed(f"layers.{index}", layer.weights())
    last = norm("final_norm", stack.hidden_size, stack.normalization) if final_norm else {}
    return weights | last
