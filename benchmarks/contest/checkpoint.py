"""The benchmark's checkpoint: random weights in a published model's proportions."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

_MARKS = ("object_ref_start", "object_ref_end", "box_start", "box_end", "quad_start", "quad_end")
_VISION = ("vision_start", "vision_end", "vision_pad", "image_pad", "video_pad")
_SPECIAL_TOKENS = [f"<|{name}|>" for name in ("im_start", "im_end", *_MARKS, *_VISION)]
_SYSTEM = "You are a helpful assistant."
_DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\\n" + _SYSTEM + "<|im_end|>\\n' }}{% endif %}"
)
_CHATML = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}{{ '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}{% endif %}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_SMALL_QWEN3_VISION = {"depth": 6, "hidden_size": 256, "intermediate_size": 1024}
_SMALL_QWEN3_VISION |= {"num_heads": 4, "patch_size": 16}

# By name: the prefix of transformers' classes, the decoder and the vision encoder.
SIZES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "qwen2.5-vl-3b-quarter": (
        "Qwen2_5_VL",
        {"num_hidden_layers": 8, "hidden_size": 512, "intermediate_size": 2752, "vocab_size": 8192}
        | {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
        | {"rope_parameters": {"rope_theta": 1e6, "mrope_section": [16, 24, 24]}},
        {"depth": 8, "hidden_size": 320, "intermediate_size": 856, "num_heads": 4, "patch_size": 14}
        | {"window_size": 112, "fullatt_block_indexes": [7], "tokens_per_second": 2},
    ),
    "qwen3-vl-2b": (
        "Qwen3VL",
        {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151936}
        | {"rope_parameters": {"rope_theta": 5e6, "mrope_section": [24, 20, 20]}},
        {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
        | {"patch_size": 16, "deepstack_visual_indexes": [5, 11, 17]},
    ),
    "qwen3-vl-2b-thin": (  # its layers, with almost no arithmetic
        "Qwen3VL",
        {"num_hidden_layers": 28, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 320}
        | {"rope_parameters": {"rope_theta": 5e6, "mrope_section": [2, 1, 1]}},
        {"depth": 24, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        | {"patch_size": 16, "deepstack_visual_indexes": [5, 11, 17]}
        | {"num_position_embeddings": 16},
    ),
    "qwen3-vl-30b-a3b-quarter": (
        "Qwen3VLMoe",
        {"num_hidden_layers": 8, "hidden_size": 512, "vocab_size": 8192, "head_dim": 128}
        | {"num_attention_heads": 8, "num_key_value_heads": 1}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 192}
        | {"rope_parameters": {"rope_theta": 5e6, "mrope_section": [24, 20, 20]}},
        _SMALL_QWEN3_VISION | {"deepstack_visual_indexes": [1, 3, 5]},
    ),
    "qwen3.5-4b-quarter": (
        "Qwen3_5",
        {"num_hidden_layers": 8, "hidden_size": 640, "intermediate_size": 2304, "vocab_size": 8192}
        | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256}
        | {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
        | {"rope_parameters": {"rope_theta": 1e7, "mrope_section": [11, 11, 10]}},
        _SMALL_QWEN3_VISION,
    ),
    "internvl3-2b-quarter": (
        "InternVL",
        {"num_hidden_layers": 7, "hidden_size": 384, "intermediate_size": 2240, "vocab_size": 8192}
        | {"num_attention_heads": 3, "num_key_value_heads": 1},
        {"num_hidden_layers": 6, "hidden_size": 256, "intermediate_size": 1024}
        | {"num_attention_heads": 4, "attention_bias": True},
    ),
    "toy": (  # only to see that the benchmarks run
        "Qwen2_5_VL",
        {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 1024}
        | {"num_attention_heads": 4, "num_key_value_heads": 2}
        | {"rope_parameters": {"rope_theta": 1e6, "mrope_section": [2, 3, 3]}},
        {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 4, "patch_size": 14}
        | {"window_size": 112, "fullatt_block_indexes": [1], "tokens_per_second": 2},
    ),
}


def default_size() -> str:
    return "qwen3-vl-2b" if torch.cuda.is_available() else "qwen2.5-vl-3b-quarter"


def make_checkpoint(size: str, data: Iterable[Path], folder: Path) -> Path:
    """Write the model, with a tokenizer trained on these JSON Lines files, unless it is there."""
    if not (folder / "preprocessor_config.json").exists():  # the last file to be written
        prefix, text, _ = SIZES[size]
        write = _write_internvl if prefix == "InternVL" else _write_qwen
        torch.manual_seed(0)
        write(*SIZES[size], _train_tokenizer(data, text["vocab_size"]), folder)
    return folder


def _write_internvl(_: str, text: dict, vision: dict, tokenizer: Any, folder: Path) -> None:
    """Its processor writes the delimiters of an image itself, and knows its tokens by name."""
    tokenizer.chat_template = _CHATML.replace("<|vision_start|>", "").replace(
        "<|vision_end|>", "\\n"
    )
    names = {"start_image": "vision_start", "end_image": "vision_end"}
    names |= {"context_image": "image_pad", "video": "video_pad"}
    tokenizer.init_kwargs |= {f"{name}_token": f"<|{token}|>" for name, token in names.items()}
    tokenizer.save_pretrained(folder)
    config = transformers.InternVLConfig(
        text_config=text | {"model_type": "qwen2", "eos_token_id": tokenizer.eos_token_id},
        vision_config=vision,
        image_token_id=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
    )
    transformers.InternVLForConditionalGeneration(config).save_pretrained(folder)
    processor = {
        "processor_class": "InternVLProcessor",
        "image_processor_type": "GotOcr2ImageProcessor",
        "size": {"height": 448, "width": 448},
        "crop_to_patches": True,
        "max_patches": 2,  # 401,408 pixels, as for the other models
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2))


def _write_qwen(prefix: str, text: dict, vision: dict, tokenizer: Any, folder: Path) -> None:
    tokenizer.chat_template = _CHATML if prefix.startswith("Qwen3") else _DEFAULT_SYSTEM + _CHATML
    tokenizer.save_pretrained(folder)

    def token(name: str) -> int:
        return tokenizer.convert_tokens_to_ids(f"<|{name}|>")

    model_class = getattr(transformers, f"{prefix}ForConditionalGeneration")
    config = model_class.config_class(
        text_config=text | {"bos_token_id": token("endoftext"), "eos_token_id": token("im_end")},
        vision_config=vision | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=True,
        image_token_id=token("image_pad"),
        video_token_id=token("video_pad"),
        vision_start_token_id=token("vision_start"),
        vision_end_token_id=token("vision_end"),
    )
    dtype = torch.bfloat16 if prefix == "Qwen3VL" else torch.float32
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # a CPU takes a minute
        model_class(config).to(dtype).save_pretrained(folder)
    torch.cuda.empty_cache()

    patch = vision["patch_size"]
    processor = {
        "processor_class": f"{prefix}Processor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": patch,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "size": {"shortest_edge": 4 * (2 * patch) ** 2, "longest_edge": 16384 * (2 * patch) ** 2},
    }
    if prefix.startswith("Qwen3"):
        processor["processor_class"] = "Qwen3VLProcessor"
        processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2))


def _train_tokenizer(data: Iterable[Path], vocab_size: int) -> Any:
    """A small corpus runs out of merges first; the model's vocabulary keeps its size."""
    lines = (line for file in data for line in file.read_text().splitlines() if line.strip())
    corpus = [text for line in lines for text in _texts(json.loads(line))]
    corpus.append(f"system\n{_SYSTEM}\nuser\nassistant\n")
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(
        corpus, vocab_size, new_special_tokens=_SPECIAL_TOKENS, show_progress=False
    )
    tokenizer.eos_token = "<|im_end|>"
    return tokenizer


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
