"""Tiny random checkpoints of every published architecture, saved by transformers.

Their sizes suit every layout: four layers a part, four heads, two KV heads, and FFN widths and a
vocabulary that do not divide by four.
"""

import atexit
import copy
import json
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer  # noqa: F401  (slow to import, and forked ranks inherit it)

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm")
VOCAB_SIZE = 383
TILE = 32  # SmolVLM's and SigLIP's image size

_CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_QWEN_TOKENS = _CHATML_TOKENS + [
    f"<|{name}|>"
    for name in (
        *("object_ref_start", "object_ref_end", "box_start", "box_end", "quad_start", "quad_end"),
        *("vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"),
    )
]
_QWEN_MARKUP = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
_SMOLVLM_TOKENS = [
    *_CHATML_TOKENS,
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    *("<fake_token_around_image>", "<image>", "<end_of_utterance>"),
]
_CORPUS = [
    "system\nYou are a helpful assistant.\nuser\nassistant\nUser: Assistant:\n\n",
    "What is in the picture? What colour is this image? Describe the video. It is a red square.",
    "How many are there? There are two of them, and the answer is yes or no. 0.5 seconds",
]

_CHATML = (
    "{% for turn in messages %}"
    "DEFAULT_SYSTEM"
    "{{ '<|im_start|>' + turn.role + '\\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}{{ '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}{% endif %}"
    "{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_DEFAULT_SYSTEM = (
    "{% if loop.first and turn.role != 'system' %}"
    "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}{% endif %}"
)
_SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for turn in messages %}"
    "{% set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string"
    " else turn.content %}"
    "{{ turn.role.capitalize() + (':' if parts[0].type == 'image' else ': ') }}"
    "{% for part in parts %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{{ '<end_of_utterance>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)

_TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 90,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 54,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "image_size": TILE,
    "patch_size": 8,
}
_QWEN_VISION = {"depth": 4, "num_heads": 4}
_QWEN_WIDTHS = {"hidden_size": 32, "intermediate_size": 54, "out_hidden_size": 64}


def _mrope(section, **fields):
    return (
        _TEXT | {"rope_parameters": _TEXT["rope_parameters"] | {"mrope_section": section}} | fields
    )


# transformers' model class and its config, by our name for the architecture.
_MODELS = {
    "qwen2_vl": (
        "Qwen2VLForConditionalGeneration",
        {
            "text_config": _mrope([2, 3, 3]),
            "vision_config": _QWEN_VISION | {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2},
        },
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {
            "text_config": _mrope([2, 3, 3]),
            "vision_config": _QWEN_VISION
            | _QWEN_WIDTHS
            | {"window_size": 56, "fullatt_block_indexes": [1, 3], "tokens_per_second": 2},
            "tie_word_embeddings": True,
        },
    ),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        {
            "text_config": _mrope([6, 3, 3], head_dim=24),
            "vision_config": _QWEN_VISION
            | _QWEN_WIDTHS
            | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]},
            "tie_word_embeddings": True,
        },
    ),
    "smolvlm": (
        "Idefics3ForConditionalGeneration",
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _SIGLIP,
            "scale_factor": 2,
            "pad_token_id": 0,
        },
    ),
    "siglip": (
        "SiglipModel",
        {
            "vision_config": _SIGLIP,
            "text_config": {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
            | {"num_attention_heads": 4, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 2},
        },
    ),
    "llama": ("LlamaForCausalLM", _TEXT | {"tie_word_embeddings": True}),
    "qwen2": ("Qwen2ForCausalLM", _TEXT),
    "qwen3": ("Qwen3ForCausalLM", _TEXT | {"head_dim": 24}),
}


def tiny_checkpoint(family, folder, **config_changes) -> Path:
    """Write a checkpoint into `folder`, which the caller may then change.

    Changes are merged into the config as transformers 5 nests it, such as
    `text_config={"use_sliding_window": True}`. `dtype="bfloat16"` and `max_shard_size="100KB"`
    change how it is saved.
    """
    shutil.copytree(_saved(family, json.dumps(config_changes)), folder, dirs_exist_ok=True)
    return Path(folder)


def edit_json(file, **changes):
    """Merge changes into one of a checkpoint's JSON files."""
    file.write_text(json.dumps(_merged(json.loads(file.read_text()), changes)))


@cache
def _saved(family, changes_json):
    changes = json.loads(changes_json)
    dtype = getattr(torch, changes.pop("dtype", "float32"))
    shard_size = changes.pop("max_shard_size", "1GB")
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{family}-"))
    owner = os.getpid()  # forked children inherit exit handlers
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder, ignore_errors=True))

    class_name, fields = _MODELS[family]
    model_class = getattr(transformers, class_name)
    tokenizer = None if family == "siglip" else _tokenizer(family)
    fields = _merged(fields | _token_ids(family, tokenizer), changes)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**copy.deepcopy(fields)))
        for name, parameter in model.named_parameters():
            # Noise everywhere, or two swapped norms or biases would go unseen.
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            std = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
            parameter.normal_(float(is_scale), std)
    if tokenizer is not None:
        model.generation_config.eos_token_id = tokenizer.eos_token_id
        model.generation_config.pad_token_id = tokenizer.pad_token_id
        tokenizer.save_pretrained(folder)
    transformers.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    for name, content in _processor_files(family, model.config).items():
        (folder / name).write_text(json.dumps(content, indent=2))
    return folder


def _merged(base, changes):
    return base | {
        key: _merged(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in changes.items()
    }


def _token_ids(family, tokenizer):
    if family == "smolvlm":
        return {"image_token_id": tokenizer.convert_tokens_to_ids("<image>")}
    if family not in FAMILIES:
        return {}
    tokens = {"image": "image_pad", "video": "video_pad"}
    tokens |= {name: name for name in ("vision_start", "vision_end")}
    return {
        f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>")
        for key, token in tokens.items()
    }


def _tokenizer(family):
    special = {"smolvlm": _SMOLVLM_TOKENS, "llama": _CHATML_TOKENS}.get(family, _QWEN_TOKENS)
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=256 + len(special) + 60,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(_CORPUS, trainer)
    if family.startswith("qwen"):
        bpe.add_tokens(_QWEN_MARKUP)
    system = "" if family.startswith("qwen3") else _DEFAULT_SYSTEM
    smolvlm = family == "smolvlm"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token="<end_of_utterance>" if smolvlm else "<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=_SMOLVLM_TEMPLATE if smolvlm else _CHATML.replace("DEFAULT_SYSTEM", system),
    )


def _processor_files(family, config):
    """In the form of the hub's files."""
    half = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if family not in (*FAMILIES, "siglip"):
        return {}
    vision = config.vision_config
    if family == "siglip":
        size = {"height": vision.image_size, "width": vision.image_size}
        processor = {"image_processor_type": "SiglipImageProcessor", "resample": 3, "size": size}
        return {"preprocessor_config.json": half | processor}
    if family == "smolvlm":
        name = {"processor_class": "Idefics3Processor"}
        tokens = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        processor = {
            "image_processor_type": "Idefics3ImageProcessor",
            "resample": 1,
            "max_image_size": {"longest_edge": vision.image_size},
            "size": {"longest_edge": 2 * vision.image_size},
        }
        return {
            "preprocessor_config.json": name | half | processor,
            "processor_config.json": name | {"image_seq_len": tokens},
        }
    token = (2 * vision.patch_size) ** 2
    processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": type(config).__name__.replace("Config", "Processor"),
        "patch_size": vision.patch_size,
        "temporal_patch_size": 2,
        "merge_size": 2,
    }
    if family == "qwen3_vl":
        processor |= half | {"size": {"shortest_edge": 4 * token, "longest_edge": 16384 * token}}
    else:
        processor |= {"min_pixels": 4 * token, "max_pixels": 16384 * token}
    return {"preprocessor_config.json": processor}
