"""Cross-attention, encoder-decoders and other designs, and the types that have no checkpoint."""

from dataclasses import replace

from tests.support.architectures import chats
from tests.support.architectures.families import (
    CENTER_CROP,
    GEMMA3,
    GEMMA3_TEXT,
    SAM,
    VQ,
)
from tests.support.architectures.spec import (
    SIDE,
    TEXT_WIDTH,
    VISION_WIDTH,
    Architecture,
    square,
    token_id,
)

_ONE_IMAGE = Architecture(
    chats.NO_TEMPLATE, image="", pixels={"size": square()}, max_images=1, text_only=False
)
_BLIP2 = _ONE_IMAGE.but(
    ids={"image_token_index": "<image>"},
    config={"num_query_tokens": 4, "qformer_config": {"vocab_size": len}},
    text={"max_position_embeddings": 1024},
    processor={"num_query_tokens": 4},
)
_CODES = range(32)  # of the models that quantize an image into tokens

OTHERS = {
    "mllama": Architecture(
        chats.LLAMA3,
        image="<|image|>",
        ids={"image_token_index": "<|image|>"},
        special="<|python_tag|>",
        input_only="<|image|>",
        text={"num_hidden_layers": 3, "cross_attention_layers": [1]},
        vision={
            "num_global_layers": 1,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 2 * VISION_WIDTH,
        },
        pixels={"size": square()},
    ),
    "florence2": Architecture(
        chats.Chat(adds_bos=True, adds_eos=True),
        image="",
        named={"image_token": "<image>"},
        ids={"decoder_start_token_id": "</s>", "forced_eos_token_id": "</s>"},
        text={"max_position_embeddings": 1024},
        vision={
            "depths": [1, 1],
            "patch_size": [7, 3],
            "patch_stride": [4, 2],
            "patch_padding": [3, 1],
            "patch_prenorm": [False, True],
            "embed_dim": [16, VISION_WIDTH],
            "num_heads": [2, 2],
            "num_groups": [2, 2],
            "window_size": 4,
        },
        pixels={"size": square(), "do_center_crop": False, "image_seq_length": 17},
        max_images=1,
    ),
    "idefics": Architecture(
        chats.Chat(),
        image="",
        special="<image> <fake_token_around_image>",
        config={
            "use_resampler": True,
            "freeze_text_layers": False,
            "freeze_vision_layers": False,
            "perceiver_config": {
                "resampler_n_latents": 4,
                "resampler_depth": 1,
                "resampler_n_heads": 2,
                "resampler_head_dim": 16,
            },
        },
        pixels={"image_size": SIDE},
        max_images=1,  # given several, the processor puts them after the text
    ),
    "t5gemma2": GEMMA3.but(
        chat=chats.Chat(bos="<bos>", eos="<eos>", adds_bos=True),
        config={
            "encoder": {
                "mm_tokens_per_image": 4,
                "boi_token_index": token_id("<start_of_image>"),
                "eoi_token_index": token_id("<end_of_image>"),
                "text_config": GEMMA3_TEXT,
                "vision_config": {"vision_use_head": False},
            },
            "decoder": GEMMA3_TEXT,
        },
    ),
    "blip": _ONE_IMAGE.but(
        chat=chats.NO_TEMPLATE_BERT,
        ids={"sep_token_id": "[SEP]"},
        text={"max_position_embeddings": 512},
    ),
    "blip-2": _BLIP2,
    "instructblip": _BLIP2,
    "git": replace(_ONE_IMAGE, chat=chats.NO_TEMPLATE_BERT, pixels=CENTER_CROP).but(
        config={"max_position_embeddings": 1024}
    ),
    "fuyu": _ONE_IMAGE.but(
        special="<0x04>",
        words=("|SPEAKER|", "|NEWLINE|"),
        config={"patch_size": 16, "image_token_id": token_id("|SPEAKER|")},
        pixels={"size": square(64), "patch_size": square(16)},
        text_only=True,
    ),
    "kosmos-2": replace(_ONE_IMAGE, pixels=CENTER_CROP).but(
        text={"max_position_embeddings": 1024, "scale_embedding": False},
        tokenizer={"unk_token": "</s>"},  # an image takes the ids that follow this one
        processor={"num_patch_index_tokens": 16},
        classes={"processor": "Kosmos2Processor"},
        noise=2.0,
    ),
    "kosmos-2.5": replace(_ONE_IMAGE, pixels={"patch_size": square(16)}).but(
        named={"image_token": "<s>", "boi_token": "<image>", "eoi_token": "</image>"},
        chat=chats.Chat(),
        config={"latent_query_num": 4},
        tokenizer={"max_patches": 16},
        processor={"num_image_tokens": 4},
        classes={"processor": "Kosmos2_5Processor"},
    ),
    "pix2struct": replace(_ONE_IMAGE, pixels={"patch_size": square(16)}).but(
        chat=chats.Chat(bos=None, adds_eos=True),
        vision={"hidden_size": TEXT_WIDTH, "seq_len": 64},
        tokenizer={"max_patches": 16},
        takes_prompt=False,
    ),
    "pp_formulanet": _ONE_IMAGE.but(
        ids={"decoder_start_token_id": "</s>", "forced_eos_token_id": "</s>"},
        text={"max_position_embeddings": 512},
        vision=SAM
        | {
            "image_size": 64,
            "post_conv_in_channels": 8,
            "post_conv_mid_channels": 16,
            "post_conv_out_channels": 32,
            "decoder_hidden_size": TEXT_WIDTH,
        },
        pixels={"size": square(64)},
        takes_prompt=False,
    ),
    "vision-encoder-decoder": _ONE_IMAGE.but(
        config={
            "decoder_start_token_id": token_id("<s>"),
            "pad_token_id": token_id("<pad>"),
            "encoder": {"pooler_output_size": VISION_WIDTH},
            "decoder": {"max_position_embeddings": 512},
        },
        classes={"processor": "TrOCRProcessor", "image_processor": "ViTImageProcessor"},
        takes_prompt=False,
    ),
    "chameleon": Architecture(
        chats.NO_TEMPLATE,
        named={"image_token": "<image>", "boi_token": "<racm3:break>", "eoi_token": "<eoss>"},
        special=[f"IMGIMG{''.join('ABCDEFGHIJ'[int(d)] for d in str(code))}Z" for code in _CODES],
        config={"vq_config": VQ | {"num_embeddings": len(_CODES), "resolution": 8}},
        tokenizer={"sep_token": "<reserved08706>"},
        pixels={"size": {"shortest_edge": 8}, "crop_size": square(8)},
        processor={"image_seq_length": 16},
    ),
    "emu3": Architecture(
        replace(chats.VICUNA, adds_bos=False),
        named={
            "image_token": "<image>",
            "boi_token": "<|image start|>",
            "eoi_token": "<|image end|>",
            "image_wrapper_token": "<|image token|>",
            "eof_token": "<|extra_201|>",
        },
        special=["<|extra_200|>", *(f"<|visual token {code:06}|>" for code in _CODES)],
        config={
            "vq_config": VQ
            | {
                "codebook_size": len(_CODES),
                "channel_multiplier": [1] * 4,
                "embed_dim": 4,
                "latent_channels": 4,
            }
        },
        pixels={"min_pixels": 16**2, "max_pixels": SIDE**2},
    ),
    "apertus1p5": Architecture(
        chats.CHATML,
        image="<|image|>",
        named={
            "image_token": "<|image|>",
            "boi_token": "<|img_start|>",
            "eoi_token": "<|img_end|>",
            "image_wrapper_token": "<|img_token_start|>",
            "eol_token": "<|img_end_of_row|>",
            "audio_token": "<|audio|>",
            "boa_token": "<|audio_start|>",
            "eoa_token": "<|audio_end|>",
        },
        ids={"image_token_offset": "<|visual_0|>", "audio_token_offset": "<|audio_0|>"},
        input_only=" ".join(
            f"<|{kind}_{code}|>" for kind in ("visual", "audio") for code in _CODES
        ),
        config={
            "audio_config": {
                "codebook_size": len(_CODES),
                "codebook_dim": VISION_WIDTH,
                "num_filters": 2,
            }
        },
        text={
            "vocab_size": len,
            "output_vocab_size": token_id("<|visual_0|>"),
            "max_position_embeddings": 16384,
        },
        vision=VQ | {"codebook_size": len(_CODES), "channel_multiplier": [1] * 4},
        pixels={"size": {"min_pixels": 16**2, "max_pixels": SIDE**2}, "spatial_factor": 8},
        classes={"feature_extractor": "WavTokenizerFeatureExtractor"},
    ),
}

# The types that AutoModelForImageTextToText maps and that have no checkpoint here, and why.
UNSUPPORTED = {
    "diffusion_gemma": "denoises blocks of text, and has no next-token loss",
    "evolla": "reads proteins, not images",
    "instructblipvideo": "takes videos only",
    "mistral4": "is a text model",
    "pi0": "predicts a robot's actions, not text",
    "pi05": "predicts a robot's actions, not text",
    "shieldgemma2": "is a classifier, whose processor writes its own prompts",
    "udop": "needs each word's box on the page, from an OCR engine",
}
