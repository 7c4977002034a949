"""Reads and writes the configs of Llama, Qwen2 and Qwen3 decoders, which other families reuse."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

from nemo_vlm.config.layers import SublayerSpec
from nemo_vlm.config.parts import DecoderConfig, StackConfig
from nemo_vlm.models.architecture import Architecture, PartWriter, Settings, within
from nemo_vlm.models.hf_config import HFConfig

Spec = TypeVar("Spec", bound=SublayerSpec)

GATED_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": "reglu"}

DECODER_NAMES = {
    "decoder.embedding": "{text}embed_tokens",
    **within(
        "decoder.layers.*",
        "{text}layers.*",
        {
            "attention_norm": "input_layernorm",
            "attention.q": "self_attn.q_proj",
            "attention.k": "self_attn.k_proj",
            "attention.v": "self_attn.v_proj",
            "attention.o": "self_attn.o_proj",
            "attention.q_norm": "self_attn.q_norm",
            "attention.k_norm": "self_attn.k_norm",
            "mlp_norm": "post_attention_layernorm",
            "mlp.gate": "mlp.gate_proj",
            "mlp.up": "mlp.up_proj",
            "mlp.down": "mlp.down_proj",
        },
    ),
    "decoder.final_norm": "{text}norm",
    "decoder.output": "lm_head",
}

_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "attention_dropout": 0.0,
    "attention_bias": False,
    "mlp_bias": False,
}
QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_SCALING_FIELDS = {
    "linear": (),
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "truncate"),
    "llama3": ("low_freq_factor", "high_freq_factor"),
}


def read_llama(text: HFConfig) -> dict[str, Any]:
    """Converts a Llama config to the settings of `model.decoder`."""
    text = text.with_defaults(**_LLAMA_DEFAULTS)
    if text["mlp_bias"] != text["attention_bias"]:
        text.raise_unsupported("mlp_bias", "it must equal attention_bias")
    text.require(qk_layer_norms=False)
    return read_decoder(text) | {"bias": text["mlp_bias"], "qkv_bias": text["attention_bias"]}


def read_qwen2(text: HFConfig) -> dict[str, Any]:
    """Converts a Qwen2 config to the settings of `model.decoder`."""
    return read_decoder(text) | _read_windows(text) | {"qkv_bias": True}


def read_qwen3(text: HFConfig) -> dict[str, Any]:
    """Converts a Qwen3 config to the settings of `model.decoder`."""
    text = text.with_defaults(head_dim=128)
    text.require(attention_bias=False)
    return read_decoder(text) | _read_windows(text) | {"qk_layernorm": True}


def read_decoder(text: HFConfig, partly_rotary: bool = False) -> dict[str, Any]:
    """Reads the settings that all Llama-style decoders have in common.

    Args:
        text: The decoder's config, with its defaults.
        partly_rotary: Whether to allow a `partial_rotary_factor`, which the caller then reads.
    """
    text.require(is_causal=True, rope_interleaved=False)
    for section in () if partly_rotary else (text, rope_section(text)):
        section.require(partial_rotary_factor=1.0)
    text.require(attention_chunk_size=None, per_layer_config={})
    heads = text["num_attention_heads"]
    if heads < 1:
        text.raise_unsupported("num_attention_heads", "it must be at least 1")
    return {
        "num_layers": text["num_hidden_layers"],
        "hidden_size": text["hidden_size"],
        "ffn_hidden_size": text["intermediate_size"],
        "num_attention_heads": heads,
        "num_query_groups": text.get("num_key_value_heads", heads),
        "kv_channels": text.get("head_dim", text["hidden_size"] // heads),
        "vocab_size": text["vocab_size"],
        "activation": text.choose("hidden_act", GATED_ACTIVATIONS),
        "normalization": "RMSNorm",
        "layernorm_epsilon": text["rms_norm_eps"],
        "bias": False,
        "qkv_bias": False,
        "qk_layernorm": False,
        "attention_dropout": text.get("attention_dropout", 0.0),
        "max_position_embeddings": text["max_position_embeddings"],
        "rotary_base": float(rope_section(text).get("rope_theta") or text["rope_theta"]),
        "rope_scaling": _read_scaling(text),
        "mrope_section": None,
        "mrope_interleaved": False,
        "sliding_window": None,
        "sliding_window_layers": [],
    }


def rope_section(config: HFConfig) -> HFConfig:
    """Returns the RoPE section. Its name before transformers 5, `rope_scaling`, wins if set."""
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def _read_scaling(text: HFConfig) -> dict[str, Any] | None:
    """Returns the settings of `model.decoder.rope_scaling`, or None if RoPE is not scaled."""
    rope = rope_section(text)
    rope.require(full_attention=None, sliding_attention=None)
    type_key = "rope_type" if rope.get("rope_type") else "type"
    kind = rope.get(type_key, "default")
    if kind in ("default", "mrope"):
        return None
    if kind not in _SCALING_FIELDS:
        rope.raise_unsupported(type_key, f"supported: default, {', '.join(_SCALING_FIELDS)}")
    scaling = {"type": kind, "factor": rope.get("factor")}
    scaling |= {key: rope.get(key) for key in _SCALING_FIELDS[kind] if rope.get(key) is not None}
    if kind != "linear":
        key, longest = "original_max_position_embeddings", text["max_position_embeddings"]
        scaling[key] = text.get(key, rope.get(key, longest))
        scaling["factor"] = rope.get("factor", longest / scaling[key])
    if scaling["factor"] is None:
        rope.raise_unsupported("factor", "RoPE scaling needs a factor")
    if kind == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim"):
        growth = 0.1 * math.log(max(scaling["factor"], 1))
        ratio = (growth * rope.get("mscale") + 1) / (growth * rope.get("mscale_all_dim") + 1)
        scaling.setdefault("attention_factor", ratio)
    return scaling


def _read_windows(text: HFConfig) -> dict[str, Any]:
    """Returns the sliding window's size and the layers that use it."""
    window = text.get("sliding_window") if text.get("use_sliding_window") else None
    depth = text["num_hidden_layers"]
    if (kinds := text.get("layer_types")) is None:
        layers = list(range(text["max_window_layers"], depth)) if window else []
    else:
        allowed = ["full_attention", "sliding_attention"] if window else ["full_attention"]
        if len(kinds) != depth or any(kind not in allowed for kind in kinds):
            text.raise_unsupported(
                "layer_types", f"each of {depth} layers must be {' or '.join(allowed)}"
            )
        layers = [index for index, kind in enumerate(kinds) if kind == "sliding_attention"]
    return {"sliding_window": window if layers else None, "sliding_window_layers": layers}


def layer_types(text: HFConfig, other: str, full_every: int) -> list[str]:
    """Returns each layer's type, which is `full_attention` or `other`.

    If the file has no `layer_types`, one layer in every `full_every` has full attention.
    """
    depth, allowed = text["num_hidden_layers"], ("full_attention", other)
    if (kinds := text.get("layer_types")) is None:
        if full_every < 1:
            text.raise_unsupported(
                "layer_types", "without it, full layers need an interval of 1 or more"
            )
        return [allowed[(index + 1) % full_every > 0] for index in range(depth)]
    if not isinstance(kinds, list) or len(kinds) != depth or any(k not in allowed for k in kinds):
        text.raise_unsupported(
            "layer_types", f"each of {depth} layers must be {' or '.join(allowed)}"
        )
    return kinds


def find_kind(decoder: DecoderConfig, kind: type[Spec]) -> Spec | None:
    """Returns the decoder's first mixer or feed-forward spec of the class `kind`, or None."""
    return next((spec for spec in decoder.sublayers if isinstance(spec, kind)), None)


def write_stack(stack: StackConfig) -> dict[str, Any]:
    """Returns the config.json keys for the sizes of a stack of layers."""
    return {
        "num_hidden_layers": stack.num_layers,
        "hidden_size": stack.hidden_size,
        "intermediate_size": stack.ffn_size,
        "num_attention_heads": stack.num_attention_heads,
        "num_key_value_heads": stack.kv_heads,
        "rms_norm_eps": stack.layernorm_epsilon,
        "attention_dropout": stack.attention_dropout,
    }


def write_decoder(decoder: DecoderConfig, token_ids: dict[str, int]) -> dict[str, Any]:
    """Returns the keys that `read_decoder` reads, in the form of the hub's files."""
    rope: dict[str, Any] = {}
    if scaling := decoder.rope_scaling:
        keys = ["factor", *_SCALING_FIELDS.get(scaling.type, ())]
        keys += [] if scaling.type == "linear" else ["original_max_position_embeddings"]
        rope = {key: asdict(scaling)[key] for key in keys if asdict(scaling)[key] is not None}
        rope["rope_type"] = scaling.type
    if decoder.mrope_section:
        rope = {"rope_type": "default", "mrope_section": list(decoder.mrope_section)} | rope
    if decoder.mrope_interleaved:
        rope["mrope_interleaved"] = True
    return write_stack(decoder) | {
        "vocab_size": decoder.vocab_size,
        "hidden_act": hf_value(decoder.activation, GATED_ACTIVATIONS),
        "max_position_embeddings": decoder.max_position_embeddings,
        "rope_theta": decoder.rotary_base,
        "rope_scaling": rope or None,
        "bos_token_id": token_ids.get("<|endoftext|>"),
        "eos_token_id": token_ids.get("<end_of_utterance>", token_ids.get("<|im_end|>")),
        "tie_word_embeddings": decoder.share_embeddings_and_output_weights,
    }


def write_windows(decoder: DecoderConfig) -> dict[str, Any]:
    """Returns the config.json keys for sliding-window attention."""
    sliding = decoder.sliding_window_layers if decoder.sliding_window else ()
    return {
        "use_sliding_window": bool(sliding),
        "sliding_window": decoder.sliding_window,
        "max_window_layers": min(sliding, default=decoder.num_layers),
        "layer_types": [
            "sliding_attention" if index in sliding else "full_attention"
            for index in range(decoder.num_layers)
        ],
    }


def hf_value(value: str, choices: dict[Any, str]) -> Any:
    """Returns transformers' name for one of our values. This inverts `HFConfig.choose`.

    A value with no such name is returned unchanged, and raises an error when it is read back.
    """
    return next((hf_name for hf_name, name in choices.items() if name == value), value)


def read_weight_tying(config: HFConfig) -> dict[str, bool]:
    """Returns the decoder setting that ties the input and output embeddings."""
    return {"share_embeddings_and_output_weights": bool(config.get("tie_word_embeddings"))}


def write_biases(decoder: DecoderConfig) -> dict[str, Any]:
    """Returns the keys of Llama's config.json that say which linear layers have a bias."""
    return {"attention_bias": decoder.has_qkv_bias, "mlp_bias": decoder.bias}


def _standalone(
    model_type: str,
    read_text: Callable[[HFConfig], dict[str, Any]],
    write_text: Callable[[DecoderConfig], dict[str, Any]],
    defaults: dict[str, Any],
) -> Architecture:
    """Returns the architecture of a text-only decoder, for use in a composed model.

    Args:
        model_type: Its `model_type` in config.json.
        read_text: Converts its config to the settings of `model.decoder`.
        write_text: Returns the keys of its config that `write_decoder` does not.
        defaults: What transformers uses for missing keys.
    """

    def write(decoder: DecoderConfig) -> dict[str, Any]:
        """Returns the config of transformers' model."""
        config = {"model_type": model_type, "head_dim": decoder.head_size}
        return config | write_decoder(decoder, {}) | write_text(decoder)

    def read(config: HFConfig, processor: HFConfig) -> Settings:
        """Converts a text-only model's Hugging Face config to `model.decoder` settings."""
        decoder = read_text(config.with_defaults(**defaults)) | read_weight_tying(config)
        return {"model": {"decoder": decoder}, "data": {}}

    return Architecture(
        model_types=(model_type,),
        parts=("decoder",),
        read=read,
        names=DECODER_NAMES,
        roots={"text": ("model.",)},
        part_writer=PartWriter(config=lambda model: write(model.decoder)),
    )


LLAMA = _standalone("llama", read_llama, write_biases, {})
QWEN2 = _standalone("qwen2", read_qwen2, write_windows, QWEN_DEFAULTS)
QWEN3 = _standalone("qwen3", read_qwen3, write_windows, QWEN_DEFAULTS)
