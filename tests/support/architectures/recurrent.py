"""A tower, a projector and a decoder with recurrent or convolutional layers."""

from dataclasses import replace

from tests.support.architectures import chats
from tests.support.architectures.families import (
    GLM,
    QWEN,
)
from tests.support.architectures.spec import (
    PATCH,
    SIDE,
    VISION_WIDTH,
    WINDOW,
    Architecture,
    layers,
    mrope,
    square,
)

_DELTA_NET = layers("linear_attention", "full_attention") | mrope(
    2, 1, 1, partial_rotary_factor=0.5, mrope_interleaved=True
)
_QWEN3_5 = QWEN.but(text=_DELTA_NET)
_QWEN4 = _QWEN3_5.but(text=layers("linear_attention", "indexed_attention"))
_MINICPM = Architecture(
    chats.CHATML,
    image="<|image_pad|>\n",
    video="<|video_pad|>\n",
    named={
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "image_start_token": "<image>",
        "image_end_token": "</image>",
        "slice_start_token": "<slice>",
        "slice_end_token": "</slice>",
        "image_id_start_token": "<image_id>",
        "image_id_end_token": "</image_id>",
    },
    config={"insert_layer_id": 0},
    text=_DELTA_NET,
    vision={"patch_size": 4},
    pixels={"patch_size": 4, "scale_resolution": SIDE, "max_slice_nums": 2},
)
_INKLING = Architecture(
    chats.CHATML,
    image="<|content_image|><|unused_200054|>",
    ids={"image_token_id": "<|unused_200054|>"},
    text=layers("hybrid_sliding", "hybrid")
    | {"sliding_window_size": WINDOW, "d_rel": 4, "rel_extent": 32},
)
_INKLING2 = _INKLING.but(
    # The head has rows past the tokenizer's last, which the model drops from its logits.
    text={
        "vocab_size": 384,
        "unpadded_vocab_size": len,
        "n_layers_per_attn_res_block": 1,
        "final_logit_softcapping": 3.0,
    },
    pixels={"size": square(2 * PATCH)},
)

RECURRENT = {
    "minicpmv4_6": _MINICPM,
    "lfm2_vl": Architecture(
        chats.LFM,
        ids={"image_token_id": "<image>"},
        special="<|image_start|> <|image_end|> <|img_thumbnail|> "
        "<|img_row_1_col_1|> <|img_row_1_col_2|> <|img_row_2_col_1|>",
        text=layers("conv", "full_attention") | {"block_auto_adjust_ff_dim": False},
        vision={"vision_use_head": False},
        pixels={
            "encoder_patch_size": PATCH,
            "tile_size": SIDE,
            "max_tiles": 2,
            "min_image_tokens": 2,
            "max_image_tokens": 4,
        },
    ),
    "qwen4": _QWEN4,
    "qwen4_moe": _QWEN4.but(
        text={
            "ple_layer_ids": [1],
            "ple_embed_dim": 32,
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 64,
            "split_ngram_parts": 2,
        }
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "minicpm_ocr": _MINICPM,
    "minicpmv4_7": _MINICPM.but(
        ids={
            "image_start_id": "<image>",
            "image_end_id": "</image>",
            "slice_start_id": "<slice>",
            "slice_end_id": "</slice>",
            "newline_id": "Ċ",
        }
    ),
    "lfm3_vl": QWEN.but(
        chat=chats.LFM,
        text=layers("conv", "sliding_attention", "full_attention") | {"sliding_window": WINDOW},
        vision=layers("conv", "full_attention"),
    ),
    "glm5_next": replace(GLM, text={}, pixels={}).but(
        text=layers("linear_attention", "indexed_attention")
        | {
            "mlp_layer_types": ["dense", "sparse"],
            "num_key_value_heads": 4,
            "qk_rope_head_dim": 0,
            "qk_nope_head_dim": 16,
            "index_kpool": 4,
        },
        pixels={"min_image_tokens": 2, "max_image_tokens": 16},
    ),
    "nemotron_h_omni": Architecture(
        chats.CHATML,
        image="<image>\n",
        video="<video>\n",
        ids={"image_token_id": "<image>", "video_token_id": "<video>"},
        special="<img> </img> <so_embedding>",
        config={"vision_hidden_size": VISION_WIDTH},
        text={
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "ssm_state_size": 8,
            "n_groups": 2,
            "chunk_size": 16,
        },
        vision={"max_img_size": 64},
        pixels={"min_num_patches": 4, "max_num_patches": 36},
        frames={"video_target_num_patches": 16, "norm_mean": [0.5] * 3, "norm_std": [0.5] * 3},
        classes={"feature_extractor": "ParakeetFeatureExtractor"},
    ),
    "inkling_mm_model": _INKLING.but(
        ids={
            "audio_token_id": "<|unused_200053|>",
            "image_bos_token_id": "<|content_image|>",
            "audio_bos_token_id": "<|content_audio_input|>",
        },
        config={"audio_config": {"n_mel_bins": 4, "mel_vocab_size": 16}},
        text={"mlp_layer_types": ["dense", "sparse"], "logits_mup_width_multiplier": 2.0},
        vision={"n_layers": 2, "patch_size": 16},
        pixels={"size": square(16)},
        classes={"feature_extractor": "InklingFeatureExtractor"},
    ),
    "inkling2": _INKLING2,
    "inkling2_loop": _INKLING2.but(
        text=layers("hybrid_sliding", "hybrid_sliding", "hybrid")
        | {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "loop_gate_rank": 8}
    ),
}
RECURRENT["qwen4_exp"] = RECURRENT["qwen4_moe"]
