"""Finds the ids of `model.add_tokens` and the vocabulary size that holds them.

For a native model this imports neither torch nor transformers.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import tokenizers

from nemo_vlm.checkpoint.pretrained.adapters import AdapterFolder
from nemo_vlm.checkpoint.pretrained.sources import locate, read_json
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.files import read_config
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import DecoderConfig
from nemo_vlm.config.schema import Settings, build
from nemo_vlm.config.spellings import section
from nemo_vlm.data.encoding.vocabulary import append_tokens, byte_backend
from nemo_vlm.models.registry import RULES
from nemo_vlm.models.transformers.spec import processor_vocabulary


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
        if model["family"] == "transformers":  # its settings only estimate its sizes
            backend, size = processor_vocabulary(build(ModelConfig, model, "model"))
            rows, configured = size, size if configured == rows else configured
        else:
            backend = read_backend(model.get("tokenizer"), model["family"])
        ids = append_tokens(backend, tokens)
        size = max(size, max(ids) + 1)
        # Any other row that the weights lack, such as a placeholder's, has to be trained too.
        ids += [*range(rows or size, size), *_stored_ids(resumed, tokens)]
        model["add_token_ids"] = sorted(set(ids))
    decoder["vocab_size"] = max(size, configured)  # a preset has the size from before it grew
    if rows:
        published["decoder"]["vocab_size"] = size


def needed_rows(model: ModelConfig) -> int:
    """Returns the fewest rows that hold the new tokens and those of a pretrained adapter, or 0."""
    source = locate(model.pretrained, weights=False) if model.pretrained else None
    backend = "transformers" if model.uses_transformers else "native"
    of_adapter = AdapterFolder(source, backend).vocab_size if source and source.base else 0
    return max(of_adapter, max(model.add_token_ids, default=-1) + 1)


def set_vocab_size(config: Settings, text: Settings, size: int) -> None:
    """Sets the vocabulary size in a transformers config, and in its section on the decoder."""
    text["vocab_size"] = size
    for settings, key in (config, "vocab_size"), (text, "vocab_size_per_layer_input"):
        if settings.get(key):
            settings[key] = size


def continued_tokens(name: str, backend: str) -> list[str]:
    """Returns the tokens whose rows a LoRA run or an adapter trained, for `peft=continue`."""
    source = locate(name, weights=False)
    if source.is_checkpoint:
        return list(read_config(source.folder / "config.yaml").model.add_tokens)
    ids = AdapterFolder(source, backend).token_ids
    added = _read_tokenizer_file(source.assets).get_added_tokens_decoder() if ids else {}
    return [added[id_].content for id_ in ids if id_ in added]


def tokens_added_since(folder: Path, base: tokenizers.Tokenizer) -> list[tokenizers.AddedToken]:
    """Returns the added tokens that the tokenizer in `folder` has and `base` lacks, by id."""
    if not (folder / "tokenizer.json").is_file():
        return []
    known = {token.content for token in base.get_added_tokens_decoder().values()}
    added = _read_tokenizer_file(folder).get_added_tokens_decoder()
    return [added[id_] for id_ in sorted(added) if added[id_].content not in known]


def read_backend(name: str | None, family: str) -> tokenizers.Tokenizer:
    """Returns the tokenizer `name` with the ids that it has in a run, before any new tokens.

    Like transformers, it adds the tokens that only tokenizer_config.json lists.
    """
    rules = RULES[family]
    if name in (None, "bytes"):
        return byte_backend(rules)
    folder = locate(str(name), weights=False).assets
    backend, settings = _read_tokenizer_file(folder), read_json(folder / "tokenizer_config.json")
    listed = sorted(
        section(settings, "added_tokens_decoder").items(), key=lambda item: int(item[0])
    )
    media = rules.image_token, *rules.required_tokens
    backend.add_special_tokens([*(token["content"] for _, token in listed), *media])
    return backend


def _read_tokenizer_file(folder: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises plain Exceptions
        raise UserError(
            f"model.add_tokens needs {folder / 'tokenizer.json'}, which does not load ({error}). "
            "Write it with AutoTokenizer's save_pretrained."
        ) from None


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
