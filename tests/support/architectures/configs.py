"""Shrinks any of transformers' default configs, by the names of its fields."""

import copy
import dataclasses

from transformers import CONFIG_MAPPING, PreTrainedConfig

from tests.support.architectures.spec import PATCH, SIDE, TEXT_WIDTH, VISION_WIDTH


def _table(*rows):
    return {name: value for value, names in rows for name in names.split()}


_HEADS = (
    "num_attention_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads"
)
_WIDTHS = "hidden_size embed_dim d_model word_embed_proj_dim"
_EVERYWHERE = _table(
    (2, "num_hidden_layers depth layers num_layers encoder_layers decoder_layers"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (16, "head_dim swa_head_dim d_kv"),
    (96, "intermediate_size intermediate_size_mlp dense_intermediate_size mlp_dim d_ff"),
    (96, "ffn_dim encoder_ffn_dim decoder_ffn_dim"),
    # Between the tower and the decoder
    (TEXT_WIDTH, "out_hidden_size text_hidden_size projection_dim"),
    (48, "projector_hidden_size projection_intermediate_size projection_hidden_dim"),
    (48, "alignment_intermediate_size"),
    # Experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok top_k_experts moe_topk moe_k"),
    (1, "n_group topk_group first_k_dense_replace"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "shared_experts_intermediate_size moe_shared_expert_intermediate_size share_expert_dim"),
    # Latent attention
    (16, "kv_lora_rank q_lora_rank v_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim"),
    # Sparse attention, which picks fewer keys than a sample has
    (2, "index_n_heads indexer_n_heads"),
    (1, "indexer_kv_heads"),
    (16, "index_head_dim indexer_head_dim index_topk indexer_budget"),
    (4, "indexer_compress_ratio"),
    # Recurrent layers
    (16, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads linear_num_heads"),
    (8, "hc_lowrank"),
)
_DECODER = _EVERYWHERE | _table(
    (TEXT_WIDTH, _WIDTHS),
    (4, f"{_HEADS} swa_num_attention_heads num_sliding_attention_heads"),
    (4096, "max_position_embeddings"),
)
_TOWER = _EVERYWHERE | _table(
    (VISION_WIDTH, f"{_WIDTHS} encoder_hidden_size"),
    (2, _HEADS),
    (PATCH, "patch_size"),
    (SIDE, "image_size"),
    ((SIDE // PATCH) ** 2, "num_position_embeddings num_patches"),
    (SIDE // PATCH, "pos_emb_height pos_emb_width posemb_grid_size"),
)
_DECODERS = {"text_config", "decoder"}
_RANDOM_IN_TRAINING = ("dropout", "drop_path", "layerdrop", "jitter")


def make_config(model_type, architecture, tokenizer):
    """Returns the tiny config of `model_type`, with the ids and the vocabulary of `tokenizer`."""
    ids = tokenizer.convert_tokens_to_ids
    from_tokenizer = {
        "vocab_size": len(tokenizer) - len(architecture.input_only.split()),
        "vocabulary_map": tokenizer.get_added_vocab(),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        **{
            f"{name}_{suffix}": ids(token)
            for name, token in architecture.named.items()
            for suffix in ("id", "index")
        },
        **{name: ids(token) for name, token in architecture.ids.items()},
    }
    overrides = dict(architecture.config)
    for name, values in (
        ("text_config", architecture.text),
        ("vision_config", architecture.vision),
    ):
        if values:
            overrides[name] = values
    config_class = CONFIG_MAPPING[model_type]
    decoder = _DECODER | from_tokenizer
    overrides = _resolve(overrides, tokenizer)
    return config_class(**_shrink(config_class, {}, overrides, decoder, decoder))


def _resolve(value, tokenizer):
    """Returns a copy of `value`, with each function in it called on the tokenizer."""
    if isinstance(value, dict):
        return {name: _resolve(inner, tokenizer) for name, inner in value.items()}
    return value(tokenizer) if callable(value) else copy.deepcopy(value)


def _shrink(config_class, defaults, overrides, sizes, decoder_sizes):
    """Returns the arguments of `config_class`, and of its sub-configs under their names."""
    arguments = {name: sizes.get(name, value) for name, value in defaults.items()}
    for field in dataclasses.fields(config_class):
        if field.name in sizes:
            arguments[field.name] = sizes[field.name]
        elif isinstance(field.default, float) and any(s in field.name for s in _RANDOM_IN_TRAINING):
            arguments[field.name] = 0.0
    arguments |= overrides
    for name, spec in (config_class.sub_configs_defaults or {}).items():
        if spec.optional and name not in overrides:
            continue
        own = overrides.get(name, {})
        inner_class, inner_defaults = spec.config_class, copy.deepcopy(spec.init_kwargs)
        if not issubclass(inner_class, PreTrainedConfig):  # AutoConfig
            inner_type = own.setdefault("model_type", spec.model_type)
            inner_class = CONFIG_MAPPING[inner_type]
            inner_defaults = inner_defaults if inner_type == spec.model_type else {}
        inner_sizes = decoder_sizes if name in _DECODERS else _TOWER
        arguments[name] = _shrink(inner_class, inner_defaults, own, inner_sizes, decoder_sizes)
    return arguments
