"""Gives the tokens of `model.add_tokens` their first rows, and records a grown vocabulary."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from nemo_vlm.checkpoint.hf.finetuned import WeightReader
from nemo_vlm.checkpoint.hf.safetensors_io import Region, write_json
from nemo_vlm.checkpoint.hf.token_rows import TokenRows, grown, read_padded, replace_rows
from nemo_vlm.checkpoint.pretrained.lineage import pretrained_references
from nemo_vlm.checkpoint.pretrained.new_tokens import needed_rows, read_backend, set_vocab_size
from nemo_vlm.checkpoint.pretrained.settings import stored_vocab_size
from nemo_vlm.checkpoint.pretrained.sources import PretrainedModel, locate, read_json
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.data.encoding.vocabulary import append_tokens
from nemo_vlm.models.transformers.spec import processor_vocabulary, text_section
from nemo_vlm.planning.shapes import is_token_table, new_rows_name

_FALLBACK_ROWS = 1024


def initial_pieces(model: ModelConfig, num_rows: int) -> list[list[int]]:
    """Returns, for each of `model.add_token_ids`, the pretrained rows whose mean it starts as.

    Those are the pieces into which the pretrained model split the token's text, so a tag starts out
    meaning what it spells. A token that the pretrained model already had is its own only piece.

    Args:
        model: The model, whose decoder is pretrained.
        num_rows: The number of rows in the pretrained tables.
    """
    if model.uses_transformers:
        pretrained, current = (processor_vocabulary(model)[0] for _ in range(2))
    else:
        name = pretrained_references(model)["decoder"]
        has_tokenizer = (locate(name, weights=False).assets / "tokenizer.json").is_file()
        pretrained = read_backend(name if has_tokenizer else model.tokenizer, model.family)
        current = read_backend(model.tokenizer, model.family)
    append_tokens(current, model.add_tokens)
    pretrained.no_padding()
    pretrained.no_truncation()

    def pieces(id_: int) -> list[int]:
        text = current.id_to_token(id_) or ""
        known = pretrained.token_to_id(text) == id_
        ids = [id_] if known else pretrained.encode(text, add_special_tokens=False).ids
        with_rows = [piece for piece in ids if piece < num_rows]
        return with_rows or list(range(min(num_rows, _FALLBACK_ROWS)))

    return [pieces(id_) for id_ in model.add_token_ids]


class GrownTables:
    """Reads a pretrained decoder's tables of tokens as a model with new tokens starts with them.

    Attributes:
        shapes: The tables in the model's size, and the `new_rows` of each.
    """

    def __init__(self, model: ModelConfig, source: WeightReader) -> None:
        self._source, self._ids = source, model.add_token_ids
        stored = {name: shape for name, shape in source.shapes.items() if is_token_table(name)}
        self._pieces = initial_pieces(model, min(rows for rows, _ in stored.values()))
        self._tables = {new_rows_name(name): name for name in stored}
        self.shapes = grown(stored, model.decoder.vocab_size) | {
            name: (len(self._ids), stored[table][1]) for name, table in self._tables.items()
        }
        self._initial_rows = cache(self._compute_rows)

    def read(self, name: str, region: Region | None = None) -> Tensor:
        """Returns one of `shapes`, or only `region` of it."""
        if table := self._tables.get(name):
            return self._initial_rows(table).values[region or ...]
        source = self._source
        padded = read_padded(source.read, source.shapes, self.shapes, name, region)
        return replace_rows(padded, self._initial_rows(name), region)

    def _compute_rows(self, table: str) -> TokenRows:
        """Returns the new tokens' first rows in one table, in its dtype."""
        columns = slice(0, self.shapes[table][1])
        read_row = cache(lambda id_: self._source.read(table, (slice(id_, id_ + 1), columns)))
        rows = (torch.cat([read_row(id_) for id_ in pieces]) for pieces in self._pieces)
        means = [values.double().mean(dim=0).to(values.dtype) for values in rows]
        return TokenRows(self._ids, torch.stack(means))


def stored_rows(model: ModelConfig, folder: Path) -> int:
    """Returns the vocabulary size in the config.json of a folder that `model` can load."""
    if not model.uses_transformers:
        return stored_vocab_size(PretrainedModel(str(folder), folder))
    from transformers import AutoConfig  # the file may leave the size to its class's default

    config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    return config.get_text_config().vocab_size


def write_vocab_size(model: ModelConfig, folder: Path) -> None:
    """Sets the vocabulary size in a Hugging Face model's config.json, if it has grown."""
    if (size := needed_rows(model)) and size > stored_rows(model, folder):
        config = read_json(folder / "config.json")
        set_vocab_size(config, text := text_section(config), size)
        if model.decoder.extra_embedding:  # the file may have left this to its default
            text["vocab_size_per_layer_input"] = size
        write_json(folder / "config.json", config)
