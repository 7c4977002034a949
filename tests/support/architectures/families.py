"""What several architectures share, across the tables."""

from tests.support.architectures import chats
from tests.support.architectures.spec import (
    PATCH,
    SIDE,
    SLIDING,
    TEXT_WIDTH,
    Architecture,
    area,
    mrope,
    square,
    token_id,
)

CENTER_CROP = {"size": {"shortest_edge": SIDE}, "crop_size": square()}
TILE_GRIDS = {"image_grid_pinpoints": [[SIDE, 2 * SIDE], [2 * SIDE, SIDE]]}
TWO_TILES = {"size": square(), "max_patches": 2}
NATIVE_RESOLUTION = {"size": area(16, 64)}
SAM = {"output_channels": 8, "window_size": 2, "global_attn_indexes": [1]}

LLAVA = Architecture(
    chats.VICUNA,
    image="<image>\n",
    named={"image_token": "<image>"},
    vision={"num_hidden_layers": 3},  # the features come from the last but one
    pixels=CENTER_CROP,
    processor={
        "patch_size": PATCH,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    },
)
QWEN = Architecture(
    chats.CHATML,
    image="<|vision_start|><|image_pad|><|vision_end|>",
    video="<|vision_start|><|video_pad|><|vision_end|>",
    ids={
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    pixels=NATIVE_RESOLUTION,
)
QWEN3_VL = QWEN.but(
    # DeepStack adds to the image tokens after a layer, which only a later layer can pass on.
    text=mrope(4, 2, 2, mrope_interleaved=True) | {"num_hidden_layers": 3},
    vision={"depth": 3, "deepstack_visual_indexes": [0, 1]},
    processor_of="qwen3_vl",
)
GLM = Architecture(
    chats.GLM,
    image="<|begin_of_image|><|image|><|end_of_image|>",
    video="<|begin_of_video|><|video|><|end_of_video|>",
    ids={
        "image_token_id": "<|image|>",
        "video_token_id": "<|video|>",
        "image_start_token_id": "<|begin_of_image|>",
        "image_end_token_id": "<|end_of_image|>",
        "video_start_token_id": "<|begin_of_video|>",
        "video_end_token_id": "<|end_of_video|>",
    },
    text=mrope(2, 1, 1, partial_rotary_factor=0.5),
    pixels={"size": area(24, 80)},
)
PIXTRAL = Architecture(
    chats.MISTRAL,
    image="[IMG]",
    ids={"image_token_index": "[IMG]"},
    special="[IMG_BREAK] [IMG_END]",
    vision={"image_size": 64},
    pixels={"size": {"longest_edge": 64}},
    processor={"patch_size": PATCH, "spatial_merge_size": 2},
)
GEMMA3 = Architecture(
    chats.GEMMA,
    image="<start_of_image>",
    named={
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
    pixels={"size": square()},
    processor={"image_seq_length": 4},
)
GEMMA3_TEXT = SLIDING | {"query_pre_attn_scalar": 16}
MUSE = Architecture(
    chats.LLAMA4,
    image="<|patch|>",
    video="<|video|>",
    ids={"image_token_id": "<|patch|>", "video_token_id": "<|video|>"},
    special="<|image_start|> <|image_end|> <|vid_start|> <|vid_end|> <|vid_frame_separator|>",
    config={"out_hidden_size": 128},
    text=SLIDING | {"layer_rope_theta": [10000.0, 0]},
    vision={"layer_types": ["window_attention", "full_attention"]},
    pixels={"max_image_tokens": 12},
    frames={"max_video_frame_tokens": 4, "return_metadata": True},
)
OMNI = Architecture(
    chats.CHATML,
    image="<|vision_bos|><|IMAGE|><|vision_eos|>",
    video="<|vision_bos|><|VIDEO|><|vision_eos|>",
    named={
        "image_token": "<|IMAGE|>",
        "video_token": "<|VIDEO|>",
        "audio_token": "<|AUDIO|>",
        "vision_bos_token": "<|vision_bos|>",
        "vision_eos_token": "<|vision_eos|>",
        "audio_bos_token": "<|audio_bos|>",
        "audio_eos_token": "<|audio_eos|>",
    },
    ids={
        "audio_start_token_id": "<|audio_bos|>",
        "audio_end_token_id": "<|audio_eos|>",
    },
    config={
        "vision_start_token_id": token_id("<|vision_bos|>"),
        "audio_config": {"output_dim": TEXT_WIDTH, "downsample_hidden_size": 8},
    },
    pixels=NATIVE_RESOLUTION,
    tokenizer=NATIVE_RESOLUTION,
    classes={"feature_extractor": "WhisperFeatureExtractor"},
)
VQ = {"base_channels": 32, "latent_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1}
