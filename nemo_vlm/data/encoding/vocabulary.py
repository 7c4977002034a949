"""Builds and extends a `tokenizers.Tokenizer`, without the slow import of transformers."""

from collections.abc import Iterable

import tokenizers

from nemo_vlm.config.errors import require
from nemo_vlm.models.media.rules import MediaRules

# Users type these on purpose, so each is encoded as its token even if the template also writes it.
MARKUP = (
    *("<|box_start|>", "<|box_end|>", "<|quad_start|>", "<|quad_end|>"),
    *("<|object_ref_start|>", "<|object_ref_end|>", "<think>", "</think>"),
    *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
)


def byte_backend(rules: type[MediaRules]) -> tokenizers.Tokenizer:
    """Returns a tokenizer with one token for each byte, and those that chats and media need."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {byte: id_ for id_, byte in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    chat = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    backend.add_special_tokens([*chat, *media_tokens(rules)])
    append_tokens(backend, MARKUP)
    return backend


def media_tokens(rules: type[MediaRules]) -> list[str]:
    """Returns the model's image token, and its other required and optional media tokens."""
    return [rules.image_token, *rules.required_tokens, *rules.optional_tokens]


def append_tokens(backend: tokenizers.Tokenizer, tokens: Iterable[str]) -> list[int]:
    """Makes each text a single token wherever it appears, and returns their ids.

    A token that the tokenizer already has keeps its id. A new one is not special, so that answers
    keep it, also where a server decodes with `skip_special_tokens`.
    """
    tokens = list(tokens)
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    new = [token for token in tokens if token not in added]
    backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in new])
    ids = {token.content: id_ for id_, token in backend.get_added_tokens_decoder().items()}
    for token in new:
        decoded = backend.decode([ids[token]])
        require(
            decoded == token,
            f"model.add_tokens: this tokenizer would decode {token!r} as {decoded!r}. "
            "Spell the token in ASCII.",
        )
    return [ids[token] for token in tokens]
