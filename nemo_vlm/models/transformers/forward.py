"""Runs a pack through a transformers model, up to the hidden states at its labels.

To pack, the model's forward pass is cut at its text decoder. The part before, which encodes images
and computes positions, runs on one segment at a time. The decoder then runs once, on all of them.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nemo_vlm.data.batching.pack import Boundaries, Ints, Pack
from nemo_vlm.models.transformers.activations import lean_activations
from nemo_vlm.models.transformers.attention import MaskRule, PackMask, packed_attention
from nemo_vlm.models.transformers.features import Features
from nemo_vlm.models.transformers.inputs import (
    Segment,
    boundaries_of,
    last_segments,
    media_in,
    model_inputs,
    segments_of,
)
from nemo_vlm.models.transformers.structure import find_decoder
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel.mappings import to_device

DecoderInputs = dict[str, Any]  # the arguments with which the model calls its text decoder


@dataclass(frozen=True)
class Shortcuts:
    """Says which faster ways to compute a pack are in use. The self-check chooses them.

    Attributes:
        packing: The decoder runs on several sequences at once.
        splitting: A sequence is embedded in segments, so that one which several sequences share is
            embedded once. With `packing`, the decoder computes it once too.
        fused_loss: The output layer is fused with the loss.
        reused_features: A vision encoder's output is reused for the same pixels.
    """

    packing: bool = False
    splitting: bool = False
    fused_loss: bool = False
    reused_features: bool = False


class Reached(Exception):
    """Ends a forward pass early, and carries what it had computed."""


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Makes calls of the module run `forward` instead."""
    before = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({"forward": before} if before else {})


class Forward:
    """Computes a model's outputs at a pack's labels.

    Attributes:
        hf: transformers' model.
        decoder: The module that runs the text decoder's layers.
        shortcuts: The faster ways that are in use.
        length_limit: The length from which packing or padding would change the results.
    """

    def __init__(self, hf: Any, setup: ModelSetup, features: Features) -> None:
        self.hf, self.setup, self.features = hf, setup, features
        self.decoder = find_decoder(hf)[0]
        self.shortcuts = Shortcuts()
        self.length_limit = _longest_safe_pack(hf.config.get_text_config())

    @lean_activations()
    def __call__(self, pack: Pack, cuts: Sequence[int] = ()) -> Tensor:
        """Returns `[labels, width]` for a fused loss, and otherwise `[labels, vocabulary]` logits.

        Args:
            pack: The pack, with its `media`.
            cuts: Further rows at which to split sequences, for the self-check.
        """
        segments = segments_of(pack, cuts)
        sequences = [segment.chain for segment in last_segments(segments)]
        if not self.shortcuts.splitting:
            segments = [sequence[-1].whole for sequence in sequences]
            sequences = [[segment] for segment in segments]
        packs = self.shortcuts.packing and sum(len(s.rows) for s in segments) < self.length_limit
        embedded: dict[Segment, DecoderInputs] = {}
        outputs, done = [], np.zeros(0, dtype=np.int64)
        for call in [segments] if packs else sequences:
            rows = np.concatenate([segment.rows for segment in call])
            wanted = np.setdiff1d(np.intersect1d(pack.label_rows, rows), done)
            from_end = _index_in(rows, wanted) - len(rows)  # a model may put tokens in front
            if len(call) == 1:
                outputs.append(self._plain(pack, rows, from_end))
            else:
                for segment in (each for each in call if each not in embedded):
                    start = next_position(embedded[segment.parent]) if segment.parent else None
                    embedded[segment] = self.embed(pack, segment.rows, start)
                inputs = [embedded[segment] for segment in call]
                outputs.append(self.decode(inputs, boundaries_of(call), from_end, is_packed=packs))
            done = np.r_[done, wanted]
        order = to_device(_index_in(done, pack.label_rows), self.setup.device)
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, order)

    @contextmanager
    def inputs(self, pack: Pack, rows: Ints) -> Iterator[dict[str, Any]]:
        """Yields the model's arguments for these rows. A call with them may reuse features."""
        number = media_in(pack, rows) if self.shortcuts.reused_features else None
        with self.features.of(pack, number):
            yield model_inputs(pack, rows, self.setup.device, self.setup.dtype)

    def _plain(self, pack: Pack, rows: Ints, wanted: Ints) -> Tensor:
        """Runs the model's own forward pass on one sequence, with logits only at `wanted`."""
        with self.inputs(pack, rows) as inputs:
            if self.hf.config.is_encoder_decoder:
                prompt = int(np.isin(rows, pack.label_rows).argmax()) + 1
                inputs = self._split_at_answer(inputs, prompt)
            return self._outputs(inputs, to_device(wanted, self.setup.device))

    def _split_at_answer(self, inputs: dict[str, Any], prompt: int) -> dict[str, Any]:
        """Gives the first `prompt` tokens to the text encoder, and the rest to the decoder."""
        ids, config = inputs["input_ids"], self.hf.generation_config
        start = config.decoder_start_token_id
        start = ids.new_full((1, 1), config.bos_token_id if start is None else start)
        per_token = [name for name, v in inputs.items() if getattr(v, "shape", ()) == ids.shape]
        answer = {"decoder_input_ids": torch.cat([start, ids[:, prompt:]], dim=1)}
        return inputs | {name: inputs[name][:, :prompt] for name in per_token} | answer

    def _outputs(self, inputs: dict[str, Any], wanted: Tensor) -> Tensor:
        """Calls the model, and returns its output layer's inputs or its logits at `wanted`."""
        head = self.hf.get_output_embeddings()
        if head is None:
            return self.hf(**inputs, use_cache=False).logits[0, wanted]

        def select(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            if self.shortcuts.fused_loss:
                raise Reached(arguments[0][0, wanted])
            return arguments[0][:, wanted]

        with head.register_forward_pre_hook(select, prepend=True):
            try:
                return self.hf(**inputs, use_cache=False).logits[0]
            except Reached as reached:
                return reached.args[0]

    def embed(self, pack: Pack, rows: Ints, start: Tensor | None) -> DecoderInputs:
        """Runs the model on one segment, and stops where it calls its decoder.

        Args:
            pack: The pack.
            rows: The segment's rows.
            start: The position of its first token. None begins a sequence.
        """
        names = list(inspect.signature(type(self.decoder).forward).parameters)[1:]

        def stop(*arguments: Any, **keywords: Any) -> None:
            raise Reached(dict(zip(names, arguments, strict=False)) | keywords)

        with (
            self.inputs(pack, rows) as inputs,
            self._packed(),
            replaced_forward(self.decoder, stop),
        ):
            try:
                self.hf(**inputs, use_cache=False)
                raise ValueError("The model never calls its decoder.")
            except Reached as reached:
                captured = reached.args[0]
        if (positions := captured.get("position_ids")) is None:
            positions = torch.arange(len(rows), device=self.setup.device)[None]
        shift = 0 if start is None else start - positions.min()
        return captured | {"position_ids": positions + shift}

    def decode(
        self,
        segments: Sequence[DecoderInputs],
        boundaries: Boundaries,
        wanted: Ints,
        is_packed: bool = False,
        cache: Any = None,
    ) -> Tensor:
        """Runs the decoder on embedded segments, and returns the outputs at the rows `wanted`.

        Unless `is_packed`, the segments form one sequence. With a transformers `cache`, one segment
        continues the sequence in it, and the outputs are always logits.
        """
        lengths, device = boundaries.query_lengths.tolist(), self.setup.device
        mask = PackMask(boundaries, self.setup.attention_backend)
        names = {name for segment in segments for name in segment} - {"attention_mask"}
        inputs = {name: _join([s.get(name) for s in segments], lengths) for name in names}
        length = sum(lengths) if cache is None else int(boundaries.key_lengths[0])
        masks = [segment.get("attention_mask") for segment in segments]
        joined = _join_masks(masks, mask, self.decoder.config)
        inputs["attention_mask"] = joined or mask.as_padding_mask(length, device)
        if cache is not None:
            inputs |= {"cache": cache, "use_cache": True}
        with self._packed() if is_packed or joined else nullcontext():
            output = self.decoder(**inputs)
        hidden = output[0][:, to_device(wanted, device)]
        if self.shortcuts.fused_loss and cache is None:
            return hidden[0]
        # The model's forward pass turns them into logits, in whatever way it does.
        output["last_hidden_state"] = hidden
        with replaced_forward(self.decoder, lambda *_, **__: output):
            any_token = torch.zeros(1, 1, dtype=torch.int64, device=device)
            return self.hf(input_ids=any_token, use_cache=False).logits[0]

    def _packed(self) -> Any:
        config = self.hf.config
        return packed_attention(config, config.get_text_config(), self.decoder.config)


def next_position(segment: DecoderInputs) -> Tensor:
    """Returns the position of the token after an embedded segment."""
    return segment["position_ids"].max() + 1


def _index_in(rows: Ints, wanted: Ints) -> Ints:
    """Returns an index into `rows` for each of the `wanted` values, which must be there."""
    order = rows.argsort()
    return order[rows.searchsorted(wanted, sorter=order)]


def _join(values: list[Any], lengths: list[int]) -> Any:
    """Joins the segments' values of one decoder argument. A text segment may have None."""
    present = [(v, length) for v, length in zip(values, lengths, strict=True) if v is not None]
    first = present[0][0] if present else None
    if isinstance(first, dict):
        return {key: _join([v and v[key] for v in values], lengths) for key in first}
    if isinstance(first, list | tuple):
        return [_join([v and v[i] for v in values], lengths) for i in range(len(first))]
    if not isinstance(first, Tensor):
        return first
    if all(v.shape[:2] == (1, length) for v, length in present):  # [1, tokens, ...]
        zeros = (first.new_zeros(1, length, *first.shape[2:]) for length in lengths)
        return torch.cat([z if v is None else v for v, z in zip(values, zeros, strict=True)], dim=1)
    if not first.is_floating_point() and all(v.shape[-2:] == (1, n) for v, n in present):
        axes = max(v.shape[:-1] for v, _ in present)  # positions, of which text has only one row
        return torch.cat([v.expand(*axes, -1) for v in values], dim=-1)
    return torch.cat([v for v, _ in present])  # one row for each visual token


def _join_masks(masks: list[Any], empty: PackMask, config: Any, kind: str = "") -> Any:
    """Joins the masks that the model made for each segment. None means that its decoder does."""
    if isinstance(masks[0], dict):
        return {key: _join_masks([m[key] for m in masks], empty, config, key) for key in masks[0]}
    if not isinstance(masks[0], MaskRule):
        return None
    if "sliding" in kind:  # a model may hide the window inside its mask function
        masks = [replace(rule, window=rule.window or config.sliding_window) for rule in masks]
    return replace(empty, rules=masks)


def _longest_safe_pack(config: Any) -> float:
    """Returns the length from which a decoder's result depends on the length of its input.

    Some scale their rotary frequencies or their queries by it. A short self-check cannot see that.
    """
    limits = [config.floor_scale] if getattr(config, "attn_temperature_tuning", False) else []
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(each for each in rope.values() if isinstance(each, dict))]:
        if settings.get("rope_type") in ("dynamic", "longrope"):
            longest = config.max_position_embeddings
            limits.append(settings.get("original_max_position_embeddings") or longest)
    return min(limits, default=math.inf)
