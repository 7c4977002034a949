"""The name and shape of every weight of a model.

These names are the same in every layout. Checkpoints, weight tables and adapters all use them,
though the layers hold q, k and v, and gate and up, fused and padded.
"""

from nemo_vlm.config.model import (
    MergerConfig,
    MLPConfig,
    ModelConfig,
    Normalization,
    PerceiverConfig,
    PixelShuffleConfig,
    StackConfig,
)
from nemo_vlm.config.run import LoraConfig

Shapes = dict[str, tuple[int, ...]]


def weight_shapes(model: ModelConfig) -> Shapes:
    """All but a custom connector's, which are its own names under `connector.module.`."""
    return _vision(model) | _connector(model) | _decoder(model)


def adapter_shapes(model: ModelConfig, lora: LoraConfig) -> Shapes:
    """`<linear layer>.lora_a` and `.lora_b` for each layer that `lora` targets."""
    modules = lora.modules or ("q", "k", "v", "o", "gate", "up", "down", "projection")
    shapes: Shapes = {}
    for name, shape in weight_shapes(model).items():
        layer, _, kind = name.rpartition(".")
        path = layer.split(".")
        if kind == "weight" and path[0] in lora.parts and path[-1] in modules:
            shapes[f"{layer}.lora_a"] = (lora.rank, shape[1])
            shapes[f"{layer}.lora_b"] = (shape[0], lora.rank)
    return shapes


def _vision(model: ModelConfig) -> Shapes:
    vision = model.vision
    width = vision.hidden_size
    shapes = _linear("vision.patch_embedding", vision.patch_values, width, vision.patch_bias)
    if vision.position_table_size:
        shapes["vision.position_embedding.weight"] = (vision.position_table_size**2, width)
    for index in range(vision.depth):
        shapes |= _layer(f"vision.layers.{index}", vision)
    if vision.final_norm:
        shapes |= _norm("vision.final_norm", width, vision.normalization)
    return shapes


def _connector(model: ModelConfig) -> Shapes:
    connector, inputs, outputs = (
        model.connector,
        model.vision.hidden_size,
        model.decoder.hidden_size,
    )
    merged = inputs * model.merge_size**2
    shapes: Shapes = {}
    match connector:
        case PerceiverConfig(hidden_size=width):
            shapes["connector.latents"] = (connector.hidden_steps, width)
            for index in range(connector.depth):
                crosses = index % (1 + connector.num_self_attention_per_cross_attention) == 0
                shapes |= _layer(
                    f"connector.layers.{index}", connector, inputs if crosses else None
                )
            shapes |= _norm("connector.final_norm", width, connector.normalization)
            shapes |= _linear("connector.projection", width, outputs, connector.bias)
        case MergerConfig():
            taps = {f"connector.deepstack.{tap}": merged for tap in range(len(model.taps))}
            for name, norm_width in ({"connector": inputs} | taps).items():
                shapes |= _norm(f"{name}.norm", norm_width, connector.normalization)
                shapes |= _linear(f"{name}.mlp.up", merged, merged, True)
                shapes |= _linear(f"{name}.mlp.down", merged, outputs, True)
        case PixelShuffleConfig():
            shapes |= _linear("connector.projection", merged, outputs, False)
        case MLPConfig():
            width = connector.ffn_hidden_size or outputs
            shapes |= _linear("connector.mlp.up", inputs, width, True)
            shapes |= _linear("connector.mlp.down", width, outputs, True)
    return shapes


def _decoder(model: ModelConfig) -> Shapes:
    decoder = model.decoder
    table = (decoder.vocab_size, decoder.hidden_size)
    shapes: Shapes = {"decoder.embedding.weight": table}
    for index in range(decoder.depth):
        shapes |= _layer(f"decoder.layers.{index}", decoder)
    shapes |= _norm("decoder.final_norm", decoder.hidden_size, decoder.normalization)
    if not decoder.share_embeddings_and_output_weights:
        shapes["decoder.output.weight"] = table
    return shapes


def _layer(name: str, stack: StackConfig, context_width: int | None = None) -> Shapes:
    width, kind = stack.hidden_size, stack.normalization
    normformer = stack.transformer_block_type == "normformer"
    queries, keys = stack.num_attention_heads * stack.head_size, stack.kv_heads * stack.head_size
    attentions = {"attention": width} | (
        {"cross_attention": context_width} if context_width else {}
    )
    shapes: Shapes = {}
    for role, source_width in attentions.items():
        attention = f"{name}.{role}"
        shapes |= _norm(f"{attention}_norm", width, kind)
        shapes |= _linear(f"{attention}.q", width, queries, stack.has_qkv_bias)
        shapes |= _linear(f"{attention}.k", source_width, keys, stack.has_qkv_bias)
        shapes |= _linear(f"{attention}.v", source_width, keys, stack.has_qkv_bias)
        shapes |= _linear(f"{attention}.o", queries, width, stack.bias)
        if stack.qk_layernorm:
            shapes |= _norm(f"{attention}.q_norm", stack.head_size, kind)
            shapes |= _norm(f"{attention}.k_norm", stack.head_size, kind)
        if stack.headscale:
            shapes[f"{attention}.head_scale"] = (stack.num_attention_heads,)
        if normformer:
            shapes |= _norm(f"{attention}.output_norm", width, kind)
    shapes |= _norm(f"{name}.mlp_norm", width, kind)
    if stack.gated:
        shapes |= _linear(f"{name}.mlp.gate", width, stack.ffn_size, stack.bias)
    shapes |= _linear(f"{name}.mlp.up", width, stack.ffn_size, stack.bias)
    if normformer:
        shapes |= _norm(f"{name}.mlp.inner_norm", stack.ffn_size, kind)
    return shapes | _linear(f"{name}.mlp.down", stack.ffn_size, width, stack.bias)


def _linear(name: str, inputs: int, outputs: int, bias: bool) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | _bias(name, outputs, bias)


def _norm(name: str, width: int, kind: Normalization) -> Shapes:
    return {f"{name}.weight": (width,)} | _bias(name, width, kind == "LayerNorm")


def _bias(name: str, width: int, present: bool) -> Shapes:
    return {f"{name}.bias": (width,)} if present else {}
