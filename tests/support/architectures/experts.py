"""A tower, a projector and a decoder with experts."""

from tests.support.architectures import chats
from tests.support.architectures.families import (
    GLM,
    MUSE,
    NATIVE_RESOLUTION,
    OMNI,
    PIXTRAL,
    QWEN,
    QWEN3_VL,
    SAM,
    TWO_TILES,
)
from tests.support.architectures.spec import (
    PATCH,
    SIDE,
    SLIDING,
    TEXT_WIDTH,
    VISION_WIDTH,
    WINDOW,
    Architecture,
    layers,
    mrope,
    square,
)

_LATENT = {"num_key_value_heads": 4}
_DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_DEEPSEEK_OCR = Architecture(
    chats.NO_TEMPLATE,
    image="<image>\n",
    ids={"image_token_id": "<image>"},
    text=_DENSE_THEN_SPARSE,
)

EXPERTS = {
    "kimi_k25": Architecture(
        chats.KIMI,
        image="<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n",
        video="<|kimi_k25_video_placeholder|>",
        ids={
            "image_token_id": "<|media_pad|>",
            "video_token_id": "<|kimi_k25_video_placeholder|>",
            "vision_start_token_id": "<|media_begin|>",
            "vision_end_token_id": "<|media_end|>",
        },
        config={"projection_hidden_size": VISION_WIDTH},
        text=_LATENT,
        pixels={"max_patches": 36},
    ),
    "llama4": Architecture(
        chats.LLAMA4,
        image="<|image|>",
        ids={
            "image_token_index": "<|patch|>",
            "boi_token_index": "<|image_start|>",
            "eoi_token_index": "<|image_end|>",
        },
        special="<|tile_x_separator|> <|tile_y_separator|>",
        text={
            "no_rope_layer_interval": 2,
            "attention_chunk_size": 2 * WINDOW,
            "floor_scale": 16,
            "num_experts_per_tok": 1,
        },
        vision={
            "intermediate_size": 4 * VISION_WIDTH,
            "projector_input_dim": 48,
            "projector_output_dim": 48,
            "vision_output_dim": 48,
        },
        pixels=TWO_TILES,
        processor={"patch_size": PATCH},
    ),
    "qwen3_vl_moe": QWEN3_VL,
    "qwen3_omni_moe_thinker": OMNI.but(
        text=QWEN3_VL.text, vision=QWEN3_VL.vision, processor_of="qwen3_omni_moe"
    ),
    "glm4v_moe": GLM.but(text={"head_dim": 16}, processor_of="glm4v"),
    "aria": Architecture(
        chats.CHATML,
        image="<fim_prefix><|img|><fim_suffix>",
        named={"image_token": "<|img|>"},
        config={"projector_patch_to_query_dict": {49: 4, 196: 8}},
        vision={"image_size": 980, "patch_size": 70},  # the processor allows 490 or 980 pixels
        processor={"size_conversion": {490: 4, 980: 8}},
    ),
    "deepseek_ocr2": _DEEPSEEK_OCR.but(
        # The model has 144 queries for a tile and 256 for an image, which fixes their grids.
        vision={
            "sam_config": SAM
            | {"image_size": 64, "patch_size": 1, "global_attn_indexes": [], "window_size": 4}
            | {"downsample_channels": [16, VISION_WIDTH]},
            "encoder_config": {"vocab_size": 8},
        },
        pixels={"size": square(64), "tile_size": 48, "patch_size": 1},
        processor={"patch_size": 1},
    ),
    "unlimited_ocr": _DEEPSEEK_OCR.but(
        text={"sliding_window": WINDOW},
        vision={"sam_config": SAM | {"patch_size": 4, "downsample_channels": [16, VISION_WIDTH]}},
        pixels=TWO_TILES | {"tile_size": SIDE, "maximum_pad_value": SIDE},
        processor={"patch_size": 4},
    ),
    "dots3_note": Architecture(
        chats.CHATML,
        image="<|img|><|imgpad|><|endofimg|>",
        video="<|video_pad|>",
        ids={
            "image_token_id": "<|imgpad|>",
            "video_token_id": "<|video_pad|>",
            "audio_token_id": "<|audio_comp_pad|>",
        },
        config={
            "audio_config": {
                "downsample_hidden_size": 8,
                "adapter_input_size": VISION_WIDTH,
                "adapter_out_dim": TEXT_WIDTH,
            }
        },
        text=_LATENT
        | _DENSE_THEN_SPARSE
        | layers("indexed_attention", "sliding_attention")
        | {"sliding_window": WINDOW, "per_layer_config": {}},
        vision=_DENSE_THEN_SPARSE
        | {"adapter_in_dim": VISION_WIDTH, "adapter_out_dim": TEXT_WIDTH, "per_layer_config": {}},
        pixels=NATIVE_RESOLUTION | {"temporal_patch_size": 1},
        classes={"feature_extractor": "Dots3NoteFeatureExtractor"},
    ),
    "ernie4_5_vl_moe": Architecture(
        chats.ERNIE,
        image="<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",
        video="<|VIDEO_START|><|VIDEO_PLACEHOLDER|><|VIDEO_END|>",
        named={
            "image_token": "<|IMAGE_PLACEHOLDER|>",
            "image_start_token": "<|IMAGE_START|>",
            "image_end_token": "<|IMAGE_END|>",
            "video_token": "<|VIDEO_PLACEHOLDER|>",
            "video_start_token": "<|VIDEO_START|>",
            "video_end_token": "<|VIDEO_END|>",
        },
        text=mrope(3, 3, 2) | {"num_hidden_layers": 3, "moe_intermediate_size": [32, 16]},
        pixels=NATIVE_RESOLUTION,
        frames={"draw_on_frames": False, "min_frames": 2},  # drawing needs a font file
    ),
    "hy_v4_vl": QWEN.but(text=_LATENT | mrope(2, 1, 1), vision={"max_image_size": 64}),
    "minimax_m3_vl": Architecture(
        chats.CHATML,
        image="]<]image[>[",
        video="]<]video[>[",
        ids={
            "image_token_index": "]<]image[>[",
            "video_token_index": "]<]video[>[",
        },
        special=["]<]start of image[>[", "]<]end of image[>["],
        text=_DENSE_THEN_SPARSE
        | layers("full_attention", "minimax_m3_sparse")
        | {"rotary_dim": 8, "index_block_size": 4, "index_topk_blocks": 3},
        pixels=NATIVE_RESOLUTION,
    ),
    "mistral_large4": PIXTRAL.but(text=_LATENT | {"final_logit_softcapping": 3.0}),
    "muse_spark": MUSE.but(
        ids={"audio_token_id": "<|audio|>"},
        config={
            "audio_config": {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_hidden_layers": 4}
        },
        text={"moe_hidden_size": 32},
        classes={"feature_extractor": "MuseSparkFeatureExtractor"},
    ),
    "step3p7": Architecture(
        chats.CHATML,
        image="<im_patch>",
        ids={"image_token_id": "<im_patch>"},
        special="<im_start> <im_end> <patch_start> <patch_end> <patch_newline>",
        text=SLIDING | _DENSE_THEN_SPARSE | {"query_pre_attn_scalar": 16},
        vision={"image_size": 64, "mlp_ratio": 3.0},
        pixels={"size": square(64), "patch_size": SIDE, "vision_patch_size": PATCH},
    ),
}
