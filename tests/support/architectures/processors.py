"""Builds an architecture's own processor around a tiny byte-level BPE tokenizer."""

import json
import re

import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from tests.support.architectures.spec import PATCH

_CORPUS = (
    "system\nuser\nassistant\nmodel\nUser\nAssistant\nUSER ASSISTANT\nFrame seconds\n"
    "What color is the image? Describe this video. It is a red, green and blue square."
)
_TOKEN = re.compile(r"<[^<>\s]+>|\[/?g?[A-Z_]+\]")


def class_names(model_type, architecture):
    """Returns the class names of the processor and its parts, without importing them."""
    source = architecture.processor_of or model_type
    image_processors = IMAGE_PROCESSOR_MAPPING_NAMES.get(source, {})
    return {
        "processor": PROCESSOR_MAPPING_NAMES.get(source),
        "image_processor": image_processors.get("torchvision", image_processors.get("pil")),
        "video_processor": VIDEO_PROCESSOR_MAPPING_NAMES.get(source, {}).get("torchvision"),
    } | architecture.classes


def pil_class_name(image_processor):
    """Returns the version of this image processor that needs no torchvision, or None."""
    with_pil = {backends.get("pil") for backends in IMAGE_PROCESSOR_MAPPING_NAMES.values()}
    return next((n for n in (f"{image_processor}Pil", image_processor) if n in with_pil), None)


def make_processor(model_type, architecture):
    """Returns the processor of `model_type`, set for small images."""
    names = class_names(model_type, architecture)
    processor_class = getattr(transformers, names["processor"])
    parts = {}
    for attribute in processor_class.get_attributes():
        if "tokenizer" in attribute:
            parts[attribute] = _make_tokenizer(architecture)
        elif attribute == "feature_extractor":
            parts[attribute] = getattr(transformers, names[attribute])()
        else:
            parts[attribute] = _make_pixel_processor(attribute, names[attribute], architecture)
    if template := architecture.chat.template(architecture.image, architecture.video):
        parts["chat_template"] = template
    return processor_class(**parts, **architecture.processor)


def _make_pixel_processor(attribute, name, architecture):
    if not transformers.utils.is_torchvision_available():
        name = pil_class_name(name)
    part_class = getattr(transformers, name)
    arguments = {"patch_size": PATCH} if hasattr(part_class, "patch_size") else {}
    arguments |= architecture.pixels
    if attribute == "video_processor":
        arguments |= architecture.frames
    return part_class(**arguments)


def _make_tokenizer(architecture):
    chat = architecture.chat
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=list(dict.fromkeys(filter(None, (chat.pad, chat.bos, chat.eos)))),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([_CORPUS], trainer)
    if architecture.words:
        _add_words(bpe, architecture.words)
    bpe.add_special_tokens(_special_tokens(architecture))
    before, after = [chat.bos] * chat.adds_bos, [chat.eos] * chat.adds_eos
    bpe.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", "$B:1", *after],
        special_tokens=[(token, bpe.token_to_id(token)) for token in before + after],
    )
    return transformers.TokenizersBackend(
        tokenizer_object=bpe,
        bos_token=chat.bos,
        eos_token=chat.eos,
        pad_token=chat.pad,
        extra_special_tokens=dict(architecture.named),
        **architecture.tokenizer,
    )


def _add_words(bpe, words):
    model = json.loads(bpe.to_str())["model"]
    vocabulary = {token: n for n, token in enumerate([*model["vocab"], *words])}
    bpe.model = models.BPE(vocabulary, list(map(tuple, model["merges"])), ignore_merges=True)
    bpe.normalizer = normalizers.Prepend(" ")
    splits = [pre_tokenizers.Split(word, "isolated") for word in words]
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([*splits, bytes_])


def _special_tokens(architecture):
    """Returns every token that the architecture's entry mentions, with `input_only` last."""
    chat = architecture.chat
    turns = [
        chat.turns.get(role, chat.turn or "").format(role=role, content=" ")
        for role in ("system", "user", "assistant")
    ]
    written = " ".join([chat.start, *turns, architecture.image, architecture.video or ""])
    tokens = [*_TOKEN.findall(written), *chat.stops]
    special = architecture.special
    tokens += special.split() if isinstance(special, str) else special
    for value in (architecture.named | architecture.ids).values():
        tokens += [value] if isinstance(value, str) else value
    last = architecture.input_only.split()
    return [token for token in dict.fromkeys(tokens) if token not in last] + last
