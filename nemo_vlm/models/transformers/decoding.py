"""Decodes with transformers' own caches, one token at a time, for our generation loop.

Each prompt is prefilled alone. The running answers' caches are then padded on the left and joined
into one batch, if the self-check found that this gives the same logits.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import cache_utils

from nemo_vlm.config.errors import require
from nemo_vlm.data.batching.pack import Boundaries, Ints, Pack
from nemo_vlm.models.transformers.forward import Forward, Reached, next_position
from nemo_vlm.models.transformers.inputs import NO_LATER_IMAGES, media_in
from nemo_vlm.parallel.mappings import to_device

_JOINABLE = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


@dataclass
class State:
    """What `generate` would keep between two steps of a batch of answers.

    Attributes:
        model: The model that generates, which in a few architectures is only the text model.
        ids: `[answers, tokens]`, padded on the left.
        arguments: The cache, and the inputs that grow with it. They have room for the next token.
        lengths: `[answers]`: the number of tokens without padding.
    """

    model: Any
    ids: Tensor
    arguments: dict[str, Any]
    lengths: Ints

    @classmethod
    def prefill(cls, forward: Forward, pack: Pack, rows: Ints) -> tuple[Self, Tensor]:
        """Runs one prompt, and returns its state and the `[1, vocabulary]` logits after it."""

        def take_over(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **arguments: Any,
        ) -> None:
            outputs = model._prefill(input_ids, generation_config, arguments)
            state = cls(model, input_ids, arguments, np.array(input_ids.shape[1:]))
            raise Reached(state, state._finish_step(outputs))

        with forward.inputs(pack, rows) as inputs:
            names = inspect.signature(forward.hf.forward).parameters
            inputs = {k: v for k, v in inputs.items() if k in names or "type_ids" not in k}
            try:
                forward.hf.generate(**inputs, custom_generate=take_over, max_new_tokens=1)
                raise ValueError("The model's generate does not take custom_generate.")
            except Reached as reached:
                return reached.args

    def step(self, tokens: Tensor) -> Tensor:
        """Feeds `[answers]` tokens, and returns `[answers, vocabulary]` logits."""
        self.ids, self.lengths = torch.cat([self.ids, tokens[:, None]], dim=1), self.lengths + 1
        inputs = self.model.prepare_inputs_for_generation(
            self.ids, next_sequence_length=1, **self.arguments
        )
        return self._finish_step(self.model(**inputs, return_dict=True))

    def extend(self, forward: Forward, pack: Pack, rows: Ints) -> Tensor:
        """Feeds a lone answer more tokens, such as a tool's result. Returns the next logits."""
        tokens = to_device(pack.tokens[rows], self.ids.device)
        if not forward.shortcuts.splitting:
            # One token at a time works for any model, but only for text.
            require(media_in(pack, rows) is None, NO_LATER_IMAGES)
            return [self.step(token[None]) for token in tokens][-1]
        positions, length = self.arguments["position_ids"], self.ids.shape[1] + len(rows)
        start = positions.flatten()[-1]
        segment, boundaries = forward.embed(pack, rows, start), Boundaries.of([len(rows)], [length])
        logits = forward.decode(
            [segment], boundaries, np.array([-1]), cache=self.arguments["cache"]
        )
        # Of each input's earlier values, a step reads only the attention mask's.
        for name, values in self._per_token().items():
            last = values[..., -1:].expand(*values.shape[:-1], len(rows))
            advance = next_position(segment) - start if name == "position_ids" else 0
            self.arguments[name] = torch.cat([values, last + advance], dim=-1)
        self.ids, self.lengths = torch.cat([self.ids, tokens[None]], dim=1), np.array([length])
        return logits

    def _finish_step(self, outputs: Any) -> Tensor:
        self.arguments = self.model._update_model_kwargs_for_generation(
            outputs, self.arguments, self.model.config.is_encoder_decoder
        )
        return outputs.logits[:, -1]

    def _per_token(self) -> dict[str, Tensor]:
        """Returns the arguments of shape `[..., answers, tokens + 1]`."""
        shape = len(self.ids), self.ids.shape[1] + 1
        return {
            name: values
            for name, values in self.arguments.items()
            if isinstance(values, Tensor) and values.shape[-2:] == shape
            if name.endswith(("_ids", "attention_mask"))
        }

    def copy(self) -> "State":
        return replace(self, arguments=copy.deepcopy(self.arguments))

    @staticmethod
    def join(parts: Sequence[tuple["State", Sequence[int]]]) -> "State":
        """Returns a new batch of the given answers of each state, with no more padding than needed.

        Raises:
            TypeError: If the cache is of a kind that cannot be padded.
        """
        states = [state for state, _ in parts]
        first, lengths = states[0], np.concatenate([s.lengths[list(rows)] for s, rows in parts])
        indexes = [to_device(np.array(rows), first.ids.device) for _, rows in parts]
        length = int(lengths.max())

        def joined(
            tensors: list[Tensor], answers: int, tokens: int | None, size: int = 0
        ) -> Tensor:
            """Joins tensors along the axis `answers`, after fitting the axis `tokens` to `size`."""
            chosen = [t.index_select(answers, i) for t, i in zip(tensors, indexes, strict=True)]
            if tokens is not None:  # negative padding crops
                after = (0, 0) * (-tokens - 1)
                chosen = [F.pad(t, (*after, size - t.shape[tokens], 0)) for t in chosen]
            return torch.cat(chosen, dim=answers)

        cache = copy.copy(first.arguments["cache"])
        cache.layers = [
            _join_layers(layers, joined, length)
            for layers in zip(*(state.arguments["cache"].layers for state in states), strict=True)
        ]
        per_token = [state._per_token() for state in states]
        arguments: dict[str, Any] = {k: v for k, v in first.arguments.items() if isinstance(v, int)}
        for name in set.intersection(*map(set, per_token)):
            tensors = [values[name] for values in per_token]
            axes = max(
                tensor.shape[:-2] for tensor in tensors
            )  # text may have one row of positions
            arguments[name] = joined([t.expand(*axes, -1, -1) for t in tensors], -2, -1, length + 1)
        ids = joined([state.ids for state in states], 0, -1, length)
        is_real = np.arange(length + 1) >= length - lengths[:, None]
        arguments |= {"cache": cache, "attention_mask": to_device(is_real.astype(int), ids.device)}
        return State(first.model, ids, arguments, lengths)


def _join_layers(layers: Sequence[Any], joined: Callable[..., Tensor], length: int) -> Any:
    """Joins one layer's caches into one of `length` tokens, using `State.join`'s `joined`."""
    if type(layers[0]) not in (*_JOINABLE, cache_utils.DummyLayer):
        raise TypeError(f"A {type(layers[0]).__name__} cannot be padded.")
    result = copy.copy(layers[0])
    for name, value in vars(layers[0]).items():
        values = [vars(layer)[name] for layer in layers]
        if name in ("keys", "values") and value is not None:
            value = joined(values, 0, -2, min(length, max(each.shape[-2] for each in values)))
        elif name in ("conv_states", "recurrent_states"):
            value = {
                key: None if state is None else joined([each[key] for each in values], 0, None)
                for key, state in value.items()
            }
        else:
            value = length if name == "cumulative_length" else copy.deepcopy(value)
        vars(result)[name] = value
    return result


class Answers:
    """Holds the state of each slot of the generation loop.

    Args:
        can_join: Returns whether states may be joined into a batch. It is asked only when needed.
        length_limit: From this length on, padding would change an answer, so none is joined.
    """

    def __init__(self, can_join: Callable[[], bool], length_limit: float) -> None:
        self._can_join, self._length_limit = can_join, length_limit
        self._alone: dict[int, State] = {}  # the slots that are not in the batch
        self._batch: State | None = None
        self._rows: dict[int, int] = {}  # the others' rows in the batch

    def put(self, slots: Sequence[int], state: State) -> None:
        """Starts the answers in these slots from a state of one answer."""
        for number, slot in enumerate(slots):
            self._rows.pop(slot, None)
            self._alone[slot] = state.copy() if number else state

    def take(self, slot: int) -> State:
        """Removes a slot's state, and returns it."""
        if slot not in self._rows:
            return self._alone.pop(slot)
        assert self._batch
        return State.join([(self._batch, [self._rows.pop(slot)])])

    def step(self, slots: list[int], tokens: Tensor) -> Tensor:
        """Feeds one token to each slot's answer, and returns `[answers, vocabulary]` logits."""
        states = [self._alone[slot] for slot in slots if slot in self._alone]
        states += [self._batch] if self._batch and self._rows else []
        if is_long := max(state.ids.shape[1] for state in states) + 1 >= self._length_limit:
            self._alone |= {slot: self.take(slot) for slot in list(self._rows)}
        if not self._rows and (is_long or len(slots) == 1 or not self._can_join()):
            pairs = zip(slots, tokens.split(1), strict=True)
            return torch.cat([self._alone[slot].step(token) for slot, token in pairs])
        if not self._batch or list(self._rows) != slots or len(slots) != len(self._batch.ids):
            self._regroup(slots)
        assert self._batch
        return self._batch.step(tokens)

    def _regroup(self, slots: list[int]) -> None:
        """Makes a batch of exactly these slots, in order. The others may be waiting for a tool."""
        self._alone |= {slot: self.take(slot) for slot in self._rows.keys() - slots}
        parts: list[tuple[Any, list[int]]] = []
        for slot in slots:
            if slot not in self._rows:
                parts.append((self._alone.pop(slot), [0]))
            elif parts and parts[-1][0] is self._batch:
                parts[-1][1].append(self._rows[slot])
            else:
                parts.append((self._batch, [self._rows[slot]]))
        self._batch, self._rows = State.join(parts), {slot: i for i, slot in enumerate(slots)}
