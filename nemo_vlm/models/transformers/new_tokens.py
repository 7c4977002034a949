"""Gives a transformers model the tokens of `model.add_tokens`, and trainable rows for them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tokenizers
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.models.transformers.processor import load_processor
from nemo_vlm.models.transformers.structure import Slot, describe, is_plain_linear, parameter_slots
from nemo_vlm.nn.new_rows import NewRows
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.planning.shapes import is_token_table, new_rows_name


def read_vocabulary(model: ModelConfig) -> tuple[tokenizers.Tokenizer, int]:
    """Returns the processor's tokenizer and the number of embedding rows, before any new tokens.

    Raises:
        UserError: The model has more than plain tables that depend on its vocabulary.
    """
    before = describe(replace(model, add_token_ids=()))
    rows = before.module.config.get_text_config().vocab_size
    after = describe(replace(model, add_token_ids=(rows,)))
    tables = {name: s for name, s in parameter_slots(after.module).items() if is_token_table(name)}
    changed = {name for name, weight in after.weights.items() if weight != before.weights[name]}
    ends = after.module.get_input_embeddings(), after.module.get_output_embeddings()
    weights = [slot.tensor for slot in tables.values()]
    if not (
        changed == tables.keys()
        and _buffer_shapes(after.module) == _buffer_shapes(before.module)
        and all(len(weight) == rows + 1 for weight in weights)
        and all(any(getattr(end, "weight", None) is w for w in weights) for end in ends)
        and all(_is_plain_table(user) for w in weights for user in _users(after.module, w))
    ):
        raise UserError(
            f"model.add_tokens does not support {type(after.module).__name__}, whose embedding or "
            "output layer is not a plain table of its vocabulary. Leave it out: without it, tags "
            "are trained as ordinary text."
        )
    return load_processor(model)[1].tokenizer.backend_tokenizer, rows


def add_new_rows(
    model: nn.Module, slots: dict[str, Slot], ids: Sequence[int], setup: ModelSetup
) -> dict[str, Slot]:
    """Makes each table use trainable rows for some tokens, and returns those rows by name.

    Args:
        model: transformers' model, after `take_over_layers`.
        slots: Its parameters by name.
        ids: The tokens, in ascending order. With none, nothing changes.
        setup: The dtype and the device.
    """
    added = {}
    for name in filter(is_token_table, slots if ids else ()):
        size, width = slots[name].tensor.shape
        rows = NewRows(ids, range(size), width, setup)
        added[new_rows_name(name)] = Slot(rows, "weight")
        for module in _users(model, slots[name].tensor):
            module.new_rows = rows
            if isinstance(module, nn.Embedding):
                # It comes last among the bases, so a subclass that scales its rows scales these.
                module.__class__ = type(type(module).__name__, (type(module), _WithNewRows), {})
            else:
                module.register_forward_hook(_replace_logits)
    return added


def _users(model: nn.Module, weight: Tensor) -> list[nn.Module]:
    """Returns the modules that hold a table: several, if it is tied."""
    return [m for m in model.modules() if any(w is weight for w in m.parameters(recurse=False))]


def _buffer_shapes(model: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(buffer.shape) for buffer in model.buffers()]


def _is_plain_table(module: nn.Module) -> bool:
    """Returns whether the module reads its table only where `add_new_rows` can replace rows."""
    if not isinstance(module, nn.Embedding):
        return is_plain_linear(module)
    forward = type(module).forward
    looks_up = forward is nn.Embedding.forward or {"super", "forward"} <= set(
        forward.__code__.co_names
    )
    return looks_up and not module.max_norm


class _WithNewRows(nn.Embedding):
    """Looks up the new tokens in `new_rows`, and the others in the frozen table."""

    new_rows: NewRows

    def forward(self, ids: Tensor) -> Tensor:
        rows, (slots, is_new) = super().forward(ids), self.new_rows.find(ids.long())
        # In fp32, so that the gradients of a frequent token are summed exactly.
        new = F.embedding(slots, self.new_rows.weight.float()).to(rows.dtype)
        return new.where(is_new[..., None], rows)


def _replace_logits(head: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    ids, weight = head.new_rows.local
    return logits.index_copy(-1, ids, F.linear(inputs[0], weight.to(logits.dtype)))
