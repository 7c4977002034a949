"""Finds the ids of `model.add_tokens` and the vocabulary size that holds them, without torch."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import tokenizers

from nemo_vlm.checkpoint.pretrained.adapters import AdapterFolder
from nemo_vlm.checkpoint.pretrained.sources import locate, read_json
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.files import read_config
from nemo_vlm.config.parts import DecoderConfig
from nemo_vlm.config.schema import Settings
from nemo_vlm.config.spellings import section
from nemo_vlm.data.encoding.vocabulary import append_tokens, byte_backend
from nemo_vlm.models.registry import RULES


def resolve_new_tokens(
    model: Settings, published: Settings, trains: bool, resumed: Path | None
) -> None:
    """Fills in `add_token_ids`, and grows `decoder.vocab_size` to hold them, in place.

    Args:
        model: The run's `model` settings.
        published: The `model` settings of its pretrained weights, whose size grows alike.
        trains: False for a command that uses a model as it is, and so ignores a recipe's tokens.
        resumed: The checkpoint that the run resumes from, if any.
    """
    tokens, decoder = model.get("add_tokens") or [], model["decoder"]
    model["add_tokens"], model["add_token_ids"] = tokens if trains else [], []
    if not tokens:
        return
    rows = section(published, "decoder").get("vocab_size")
    configured = decoder.get("vocab_size") or DecoderConfig.vocab_size
    size = rows or configured
    if trains:
        _check_tokens(tokens)
        ids = append_tokens(read_backend(model.get("tokenizer"), model["family"]), tokens)
        size = max(size, max(ids) + 1)
        # Any other row that the weights lack, such as a placeholder's, has to be trained too.
        ids += [*range(rows or size, size), *_stored_ids(resumed, tokens)]
        model["add_token_ids"] = sorted(set(ids))
    decoder["vocab_size"] = max(size, configured)  # a preset has the size from before it grew
    if rows:
        published["decoder"]["vocab_size"] = size


def continued_tokens(name: str) -> list[str]:
    """Returns the tokens whose rows a LoRA run or an adapter trained, for `peft=continue`."""
    source = locate(name, weights=False)
    if source.is_checkpoint:
        return list(read_config(source.folder / "config.yaml").model.add_tokens)
    ids = AdapterFolder(source, "auto").token_ids
    added = _read_tokenizer_file(source.assets).get_added_tokens_decoder() if ids else {}
    return [added[id_].content for id_ in ids if id_ in added]


def read_backend(name: str | None, family: str) -> tokenizers.Tokenizer:
    """Returns the tokenizer `name` with the ids that it has in a run, before any new tokens.

    Like transformers, it adds the tokens that only tokenizer_config.json lists.
    """
    rules = RULES.get(family)
    if rules and name in (None, "bytes"):
        return byte_backend(rules)
    folder = locate(str(name), weights=False).assets
    backend, settings = _read_tokenizer_file(folder), read_json(folder / "tokenizer_config.json")
    listed = sorted(
        section(settings, "added_tokens_decoder").items(), key=lambda item: int(item[0])
    )
    media = (rules.image_token, *rules.required_tokens) if rules else ()
    backend.add_special_tokens([*(token["content"] for _, token in listed), *media])
    return backend


def _read_tokenizer_file(folder: Path) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises plain Exceptions
        raise UserError(
            f"model.add_tokens needs {folder / 'tokenizer.json'}, which does not load ({error}). "
            "Write it with AutoTokenizer's save_pretrained."
        ) from None
    backend.no_padding()
    backend.no_truncation()
    return backend


def _check_tokens(tokens: Sequence[str]) -> None:
    for token, count in Counter(tokens).items():
        require(count == 1, f"model.add_tokens lists {token!r} twice. Remove one.")
        require(
            token and token == token.strip() and token.isprintable(),
            f"model.add_tokens: {token!r} is empty, has a space at one end, or is not printable. "
            "Remove it, or correct it.",
        )


def _stored_ids(checkpoint: Path | None, tokens: Sequence[str]) -> tuple[int, ...]:
    """Returns a resumed run's ids. Its base may now be its own checkpoint, which lacks no row."""
    with suppress(UserError):  # the checks before resuming report the problem
        model = checkpoint and read_config(checkpoint / "config.yaml").model
        if model and list(model.add_tokens) == list(tokens):
            return model.add_token_ids
    return ()
