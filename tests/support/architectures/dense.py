"""A tower, a projector and a dense decoder."""

from dataclasses import replace

from tests.support.architectures import chats
from tests.support.architectures.families import (
    GEMMA3,
    GEMMA3_TEXT,
    GLM,
    LLAVA,
    MUSE,
    NATIVE_RESOLUTION,
    OMNI,
    PIXTRAL,
    QWEN,
    QWEN3_VL,
    SAM,
    TILE_GRIDS,
    TWO_TILES,
    VQ,
)
from tests.support.architectures.spec import (
    PATCH,
    SIDE,
    SLIDING,
    TEXT_WIDTH,
    VISION_WIDTH,
    WINDOW,
    Architecture,
    area,
    layers,
    mrope,
    square,
    token_id,
)

_INTERNVL = Architecture(
    chats.CHATML,
    image="<IMG_CONTEXT>\n",
    named={
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
    },
    ids={"image_token_id": "<IMG_CONTEXT>"},
    config={"image_seq_length": 4},
    pixels=TWO_TILES,
    processor={"image_seq_length": 4},
)
_MOLMO = Architecture(
    replace(chats.CHATML, bos="<|im_end|>"),
    image="<|image|>",
    video="<|video|>",
    ids={
        "image_start_token_id": "<im_start>",
        "image_end_token_id": "<im_end>",
        "low_res_image_start_token_id": "<low_res_im_start>",
        "image_patch_id": "<im_patch>",
        "frame_start_token_id": "<frame_start>",
        "frame_end_token_id": "<frame_end>",
    },
    config={"adapter_config": {"vision_feature_layer": [1, 0]}},
    vision={"image_size": [SIDE, SIDE]},
    pixels={"size": square(), "max_crops": 2, "overlap_margins": [1, 1], "pooling_size": [2, 2]},
)
_WINDOWED_TOWER = {"window_size": SIDE, "fullatt_block_indexes": [1]}
_QWEN2_VL = QWEN.but(text=mrope(2, 3, 3))
_IDEFICS3 = Architecture(
    chats.IDEFICS,
    ids={"image_token_id": "<image>"},
    special="<fake_token_around_image> <global-img> "
    + " ".join(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
    processor={"image_seq_len": 4},
)
_SPLIT = {"size": {"longest_edge": 2 * SIDE}, "max_image_size": {"longest_edge": SIDE}}
_DEEPSEEK_VL = Architecture(
    chats.DEEPSEEK,
    image="<image_placeholder>",
    named={"image_token": "<image_placeholder>"},
    vision={"vision_use_head": False},
    pixels={"size": square()},
    processor={"num_image_tokens": 16},
)
_GEMMA4 = Architecture(
    chats.GEMMA4,
    image="<|image|>",
    video="<|video|>",
    named={
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
    ids={"video_token_id": "<|video|>"},
    text=SLIDING
    | {
        "global_head_dim": 32,
        "final_logit_softcapping": 3.0,
        "use_bidirectional_attention": "vision",
    },
    vision={"pooling_kernel_size": 2, "patch_size": 4},
    pixels={"max_soft_tokens": 70, "pooling_kernel_size": 2, "patch_size": 4},  # 70 is the least
    frames={"num_frames": 2},
)
_GOT = Architecture(
    replace(chats.CHATML, turn=None),
    image="<img><imgpad></img>\n",
    ids={"image_token_index": "<imgpad>"},
    special="<|im_start|>",
    # The processor writes 256 tokens for an image, whatever its size.
    vision=SAM | {"image_size": 128, "patch_size": 2, "global_attn_indexes": [], "window_size": 4},
    pixels={"size": square(128)},
    max_images=1,
    text_only=False,
)

DENSE = {
    "llava": LLAVA,
    "llava_next": LLAVA.but(chat=chats.MISTRAL, config=TILE_GRIDS, pixels=TILE_GRIDS),
    "llava_onevision": Architecture(
        chats.CHATML,
        video="<video>",
        ids={"image_token_index": "<image>", "video_token_index": "<video>"},
        config=TILE_GRIDS,
        pixels={"size": square()} | TILE_GRIDS,
        processor={"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    ),
    "internvl": _INTERNVL.but(video="<video>\n", named={"video_token": "<video>"}),
    "gemma3": GEMMA3.but(
        config={"mm_tokens_per_image": 4}, text=GEMMA3_TEXT, vision={"vision_use_head": False}
    ),
    "paligemma": Architecture(
        chats.Chat(bos="<bos>", eos="<eos>"),
        named={"image_token": "<image>"},
        pixels={"size": square(), "image_seq_length": 16},
        text_only=False,
    ),
    "mistral3": PIXTRAL,
    "glm4v": GLM,
    "paddleocr_vl": Architecture(
        chats.ERNIE,
        image="<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",
        named={"image_token": "<|IMAGE_PLACEHOLDER|>"},
        ids={
            "video_token_id": "<|video_pad|>",
            "vision_start_token_id": "<|IMAGE_START|>",
            "vision_end_token_id": "<|IMAGE_END|>",
        },
        text=mrope(2, 3, 3),
        pixels=NATIVE_RESOLUTION,
    ),
    "molmo2": _MOLMO.but(
        input_only="<im_start> <im_end> <im_patch> <im_col> <low_res_im_start> <|image|> <im_low> "
        "<frame_start> <frame_end> <|video|>",
        text={"additional_vocab_size": 16},
    ),
    "qwen3_vl": QWEN3_VL,
    "qwen2_vl": _QWEN2_VL.but(vision={"hidden_size": TEXT_WIDTH}),
    "qwen2_5_vl": _QWEN2_VL.but(vision=_WINDOWED_TOWER),
    "aya_vision": Architecture(
        chats.COHERE,
        ids={"image_token_index": "<|IMG_PATCH|>"},
        special="<|START_OF_IMG|> <|END_OF_IMG|> <|IMG_LINE_BREAK|>",
        text=SLIDING | {"logit_scale": 0.5},
        pixels=TWO_TILES,
        processor={"patch_size": 2 * PATCH, "img_size": SIDE},
    ),
    "cohere2_vision": Architecture(
        chats.COHERE,
        image="<|IMG_PATCH|>",
        named={
            "image_token": "<|IMG_PATCH|>",
            "boi_token": "<|START_OF_IMG|>",
            "eoi_token": "<|END_OF_IMG|>",
            "img_line_break_token": "<|IMG_LINE_BREAK|>",
        },
        text=SLIDING | {"logit_scale": 0.5},
        vision={"vision_use_head": False},
        pixels=TWO_TILES | {"patch_size": 2},  # here, the tokens along a tile's side
    ),
    "cohere_compass": Architecture(
        chats.COHERE,
        image="<|VISION_START|><|IMAGE_PAD|><|VISION_END|>",
        video="<|VISION_START|><|VIDEO_PAD|><|VISION_END|>",
        ids={name: token.upper() for name, token in QWEN.ids.items()},
        text=SLIDING
        | layers("sliding_attention", "sliding_attention", "full_attention")
        | {
            "logit_scale": 0.5,
            "rope_parameters": {
                "sliding_attention": mrope(3, 3, 2)["rope_parameters"],
                "full_attention": None,
            },
        },
        vision=QWEN3_VL.vision,
        pixels=NATIVE_RESOLUTION,
    ),
    "cosmos3_edge": QWEN.but(
        text=mrope(4, 2, 2),
        tokenizer={"return_mm_token_type_ids": True},
        frames={"return_metadata": True},
    ),
    "cosmos3_omni": QWEN3_VL,
    "deepseek_vl": _DEEPSEEK_VL,
    "deepseek_vl_hybrid": _DEEPSEEK_VL.but(
        config={"high_res_vision_config": SAM | {"image_size": 2 * SIDE}},
        pixels={"high_res_size": square(2 * SIDE)},
    ),
    "exaone4_5": QWEN.but(text=SLIDING, vision=_WINDOWED_TOWER),
    "fast_vlm": LLAVA.but(
        chat=chats.CHATML,
        vision={
            "hidden_size": VISION_WIDTH,
            "model_args": {
                "inference_mode": True,
                "layers": [1] * 5,
                "embed_dims": [16, 32, 32, 32, 32],
                "cls_ratio": 1.0,
            },
        },
        pixels={"size": {"shortest_edge": 128}, "crop_size": square(128)},
        processor={
            "patch_size": 64,
            "vision_feature_select_strategy": "full",
            "num_additional_image_tokens": 0,
        },
        classes={"processor": "LlavaProcessor", "image_processor": "CLIPImageProcessor"},
        noise=2.0,
        package="timm",
    ),
    "perception_lm": Architecture(
        chats.LLAMA3,
        image="<|image|>",
        video="<|video|>",
        named={"image_token": "<|image|>", "video_token": "<|video|>"},
        config={"projector_pooling_ratio": 2},
        vision={
            "architecture": "vit_pe_core_large_patch14_336",
            "model_args": {
                "embed_dim": VISION_WIDTH,
                "depth": 2,
                "num_heads": 2,
                "patch_size": PATCH,
                "img_size": [SIDE, SIDE],
                "ref_feat_shape": [4, 4],
                "global_pool": "",
                "use_post_transformer_norm": False,
                "init_values": 0.1,
            },
        },
        pixels={"size": square(), "tile_size": SIDE, "max_num_tiles": 2},
        processor={"patch_size": PATCH},
        max_images=1,  # the processor cannot stack images with different numbers of tiles
        package="timm",
    ),
    "gemma3n": GEMMA3.but(
        image="<image_soft_token>",
        named={
            "audio_token": "<audio_soft_token>",
            "boa_token": "<start_of_audio>",
            "eoa_token": "<end_of_audio>",
        },
        # The towers embed these themselves.
        input_only="<end_of_image> <image_soft_token> <end_of_audio> <audio_soft_token>",
        config={
            "vision_soft_tokens_per_image": 4,
            "audio_config": {
                "vocab_offset": token_id("<end_of_audio>"),
                "vocab_size": 2,
                "conf_num_hidden_layers": 1,
                "sscp_conv_channel_size": [4, 4],
            },
        },
        text=layers(*["sliding_attention", "full_attention"] * 2)
        | {
            "sliding_window": WINDOW,
            "vocab_size": len,
            "vocab_size_per_layer_input": token_id("<end_of_image>"),
            "hidden_size_per_layer_input": 8,
            "num_kv_shared_layers": 2,
            "laurel_rank": 8,
            "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
        },
        vision={
            "architecture": "test_convnext",  # MobileNet V5 has no small size
            "hidden_size": 64,
            "vocab_offset": token_id("<end_of_image>"),
            "vocab_size": 2,
        },
        pixels={"size": square(64)},
        classes={"feature_extractor": "Gemma3nAudioFeatureExtractor"},
        package="timm",
    ),
    "gemma4": _GEMMA4.but(
        text={"vocab_size_per_layer_input": len, "hidden_size_per_layer_input": 8},
        vision={"position_embedding_size": 64},
        classes={"feature_extractor": "Gemma4AudioFeatureExtractor"},
    ),
    "gemma4_unified": _GEMMA4.but(
        vision={
            "mm_embed_dim": VISION_WIDTH,
            "output_proj_dims": VISION_WIDTH,
            "mm_posemb_size": 64,
        },
        classes={"feature_extractor": "Gemma4UnifiedAudioFeatureExtractor"},
    ),
    "glm46v": GLM,
    "glm_ocr": GLM.but(text=mrope(2, 3, 3), processor_of="glm46v"),
    "glmga": GLM.but(classes={"processor": "Glm46VProcessor"}),
    "got_ocr2": _GOT,
    "granite4_vision": LLAVA.but(
        chat=chats.GRANITE,
        config=TILE_GRIDS
        | {
            "downsample_rate": "1/2",
            "deepstack_layer_map": [[-1, 0], [-2, 1]],
            "spatial_target_layers": [2, 3, 4, 5],
        },
        text={"num_hidden_layers": 6, "logits_scaling": 2.0, "embedding_multiplier": 3.0},
        vision={"hidden_size": 64},  # the Q-Former has a head for every 64
        pixels=TILE_GRIDS,
        processor={"downsample_rate": "1/2"},
    ),
    "granite_docling": _IDEFICS3.but(
        chat=chats.GRANITE,
        text={"num_hidden_layers": 3, "attention_multiplier": 0.25},
        vision={"scale_factor": 2, "num_hidden_layers": 3, "deepstack_visual_indexes": [0, 1]},
        pixels=TWO_TILES,
    ),
    "hunyuan_vl": Architecture(
        chats.CHATML,
        image="<|image_start|><|image_pad|><|image_end|>",
        named={
            "image_token": "<|image_pad|>",
            "image_start_token": "<|image_start|>",
            "image_end_token": "<|image_end|>",
        },
        ids={"im_start_id": "<|image_start|>", "im_end_id": "<|image_end|>"},
        text=mrope(2, 2, 2, 2),
        vision={"max_image_size": 64, "min_image_size": 16},
        pixels=NATIVE_RESOLUTION,
    ),
    "hyperclovax_vision_v2": QWEN.but(text={"logits_scaling": 0.5}, vision=_WINDOWED_TOWER),
    "idefics2": Architecture(
        chats.IDEFICS,
        ids={"image_token_id": "<image>"},
        config={
            "perceiver_config": {
                "hidden_size": TEXT_WIDTH,
                "resampler_n_latents": 4,
                "resampler_depth": 1,
                "resampler_n_heads": 4,
                "resampler_head_dim": 16,
            }
        },
        text={"sliding_window": WINDOW},
        pixels={"size": {"shortest_edge": 16, "longest_edge": SIDE}, "do_image_splitting": True},
        processor={"image_seq_len": 4},
    ),
    "idefics3": _IDEFICS3.but(pixels=_SPLIT),
    "smolvlm": _IDEFICS3.but(pixels=_SPLIT, package="num2words"),
    "janus": _DEEPSEEK_VL.but(
        named={"boi_token": "<begin_of_image>", "eoi_token": "<end_of_image>"},
        config={
            "vq_config": VQ | {"image_token_embed_dim": TEXT_WIDTH, "num_embeddings": 32},
        },
        vision={"num_image_tokens": 16},
    ),
    "lighton_ocr": PIXTRAL.but(
        chat=chats.CHATML,
        image="<|image_pad|>",
        named={
            "image_token": "<|image_pad|>",
            "image_break_token": "<|vision_pad|>",
            "image_end_token": "<|vision_end|>",
        },
    ),
    "llava_next_video": LLAVA.but(
        video="<video>\n", named={"video_token": "<video>"}, config=TILE_GRIDS, pixels=TILE_GRIDS
    ),
    "llava_onevision1_5": QWEN.but(pixels={"temporal_patch_size": 1}),
    "molmo3": _MOLMO.but(
        named={
            "image_token": "<|image|>",
            "video_token": "<|video|>",
            "image_patch_token": "<im_patch>",
            "image_col_token": "<im_col>",
            "image_start_token": "<im_start>",
            "image_end_token": "<im_end>",
            "low_res_image_start_token": "<low_res_im_start>",
            "image_low_res_token": "<im_low>",
            "frame_start_token": "<frame_start>",
            "frame_end_token": "<frame_end>",
            "point_patch_token": "<|point_patch|>",
            "point_subpatch_token": "<|point_subpatch|>",
            "point_location_token": "<|point_loc|>",
            "segmentation_mask_token": "<|seg_mask|>",
            "center_patch_token": "<|center_patch|>",
        },
        ids={
            "image_low_res_id": "<im_low>",
            "point_patch_id": "<|point_patch|>",
            "point_subpatch_id": "<|point_subpatch|>",
            "point_loc_id": "<|point_loc|>",
            "seg_mask_id": "<|seg_mask|>",
            "center_patch_id": "<|center_patch|>",
        },
        config={
            "point_query_dims": [16, 16, 16],
            "subpatch_hidden_size": 16,
            "patch_position_embedding_size": 16,
        },
    ),
    "muse_glimmer": MUSE,
    "ovis2": Architecture(
        chats.CHATML,
        image="<image>\n",
        ids={
            "image_token_id": "<IMG_ATOM>",
            "visual_indicator_token_ids": [
                f"<IMG_{name}>" for name in ("START", "GRID", "COL", "ROW", "END")
            ],
        },
        vision={"vocab_size": 32, "hidden_stride": 2},
        pixels=TWO_TILES | {"crop_to_patches": True},
        processor={"image_seq_length": 4},
    ),
    "ovis2_5": Architecture(
        chats.CHATML,
        image="<image>\n",
        video="<video>\n",
        named={
            "image_token": "<image>",
            "video_token": "<video>",
            "image_start_token": "<ovis_image_start>",
            "image_end_token": "<ovis_image_end>",
            "video_start_token": "<ovis_video_start>",
            "video_end_token": "<ovis_video_end>",
        },
        vision={"vocab_size": 32, "window_size": SIDE},
        pixels=NATIVE_RESOLUTION,
    ),
    "pp_chart2table": _GOT.but(chat=chats.CHATML, image="<img>" + "<imgpad>" * 256 + "</img>\n"),
    "qianfan_ocr": _INTERNVL.but(image="<image>"),
    "qwen2_5_omni_thinker": OMNI.but(
        text=mrope(2, 3, 3), vision=_WINDOWED_TOWER, processor_of="qwen2_5_omni"
    ),
    "video_llama_3": QWEN.but(
        image="<|image_pad|>\n", video="<|video_pad|>\n", pixels={"size": area(16, 32)}
    ),
    "video_llava": LLAVA.but(video="<video>\n", named={"video_token": "<video>"}),
    "vipllava": LLAVA.but(config={"vision_feature_layer": [-2, 1]}),
}
