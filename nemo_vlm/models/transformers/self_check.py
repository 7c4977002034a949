"""Compares each shortcut with the model's plain forward pass, so that only exact ones are used."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicCompressedLayer

from nemo_vlm.config.errors import UserError, first_line, require
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.batching.pack import Ints, Pack
from nemo_vlm.data.batching.packing import pack
from nemo_vlm.data.conversation import Conversation, SampleError, Turn
from nemo_vlm.data.encoding.branches import Branch, with_branches
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.data.encoding.sample import Sample
from nemo_vlm.models.transformers.decoding import State
from nemo_vlm.models.transformers.forward import Forward, Shortcuts, replaced_forward
from nemo_vlm.models.transformers.head import FusedTable
from nemo_vlm.models.transformers.inputs import Segment, boundaries_of
from nemo_vlm.models.transformers.prompting import made_up_image
from nemo_vlm.models.transformers.spec import processor_settings

logger = logging.getLogger(__name__)

# The largest relative error that rounding explains. Leaks are also tested exactly, with NaNs.
_TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_ANSWER = "Yes, there are two of them."
_LARGE_LOGITS = 100  # any soft cap changes logits of this size


class SelfCheck:
    """Runs the checks on two prompts, with made-up answers.

    Args:
        forward: The model, with its weights loaded.
        config: The run's config.
        encoder: The run's encoder.
        conversations: Some of the user's samples. A made-up one with an image stands in for any
            that are missing, or that cannot be read.
    """

    def __init__(
        self,
        forward: Forward,
        config: RunConfig,
        encoder: SampleEncoder,
        conversations: Sequence[Conversation],
    ) -> None:
        self._forward, self._config, self._encoder = forward, config, encoder
        self._answer = encoder.tokenizer.encode(_ANSWER)[0][:4]
        self._prompts = self._readable_prompts(conversations)

    def _readable_prompts(self, conversations: Sequence[Conversation]) -> list[Sample]:
        """Returns two prompts, of which the first has an image or video."""
        prompts = []
        for conversation in conversations:
            with suppress(SampleError):
                self._load([prompt := self._encoder.prompt(conversation)])
                prompts.append(prompt)
        if not any(prompt.vision_inputs for prompt in prompts):
            try:
                prompts.append(self._encoder.prompt(_made_up_question()))
            except SampleError as error:
                raise UserError(f"This model cannot take a small image: {error}.") from None
        prompts.sort(key=lambda prompt: not prompt.vision_inputs)
        return (prompts * 2)[:2]

    def _load(self, samples: list[Sample]) -> Pack:
        """Returns one pack of the samples, in order, with its media."""
        data = replace(self._config.data, packing=True, pack_length=None, seq_length=2**31)
        (packed,) = pack(samples, data)
        return self._encoder.with_media(packed, samples)

    def _answered(self, copies: int = 1) -> Pack:
        """Returns the prompts with their answers. The first has `copies` equal ones."""
        branch = Branch(self._answer, len(self._answer))
        first, second = self._prompts
        return self._load(
            [with_branches(first, [branch] * copies), with_branches(second, [branch])]
        )

    @torch.no_grad()
    def shortcuts(self) -> Shortcuts:
        """Returns the shortcuts that give the results of the plain forward pass."""
        forward, plain, branched = self._forward, self._answered(), self._answered(copies=2)
        try:
            # This computes the features, and also keeps them for the checks.
            expected = _by_sample(plain, self._run(plain, Shortcuts(reused_features=True)))
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            raise UserError(
                f"transformers cannot run {self._config.model.pretrained} on its processor's "
                f"output ({first_line(error)}). "
                + (
                    "Check your changes to the processor's settings."
                    if processor_settings(self._config.model, self._config.data)
                    else "Try another model, or a newer transformers."
                )
            ) from None
        require(
            not self._config.model.quantize or all(each.isfinite().all() for each in expected),
            "model.quantize does not work with this model, which reads its weights outside their "
            "layers. Remove it, or name other parts in model.quantize_parts.",
        )

        def matches(shortcuts: Shortcuts) -> bool:
            packed = branched if shortcuts.splitting else plain
            cuts = [row for media in packed.media for row in (media.rows.start, media.rows.stop)]
            logits = self._run(packed, shortcuts, cuts)
            if shortcuts.fused_loss:
                logits = FusedTable.of(forward.hf).logits(logits)
            return all(
                self._is_close(actual, wanted.repeat(len(actual) // len(wanted), 1))
                for actual, wanted in zip(_by_sample(packed, logits), expected, strict=True)
            )

        def reuses_features() -> bool:
            forward.features.round_trip(forward.setup.device)
            return matches(Shortcuts(reused_features=True)) and self._encoders_ignore_text(plain)

        base = Shortcuts(reused_features=_passes(reuses_features))
        forward.shortcuts = base
        wanted = Shortcuts(
            packing=_passes(partial(self._keeps_samples_apart, plain)),
            splitting=_passes(partial(self._splits_positions_alike, plain)),
            fused_loss=_passes(partial(self._head_is_plain, plain)),
            reused_features=base.reused_features,
        )
        # Most models pass with all at once. Otherwise each is added to those that have passed.
        if not _passes(partial(matches, wanted)):
            for name in ("packing", "splitting", "fused_loss"):
                more = replace(base, **{name: True})
                base = more if getattr(wanted, name) and _passes(partial(matches, more)) else base
            wanted = base
        forward.features.forget()
        return wanted

    def _run(self, packed: Pack, shortcuts: Shortcuts, cuts: Sequence[int] = ()) -> Tensor:
        self._forward.shortcuts = shortcuts
        return self._forward(packed, cuts)

    def _encoders_ignore_text(self, packed: Pack) -> bool:
        """Returns whether the vision encoders run, on inputs that do not depend on the question."""

        def inputs_for(tokens: Ints) -> list[Any]:
            calls: list[Any] = []

            def record(encode: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
                calls.extend([*arguments, *keywords.values()])
                return encode(*arguments, **keywords)

            with ExitStack() as stack:
                for encoder in self._forward.features.encoders:
                    stack.enter_context(replaced_forward(encoder, partial(record, encoder.forward)))
                self._run(replace(packed, tokens=tokens), Shortcuts(reused_features=True))
            return [value for value in calls if isinstance(value, Tensor)]

        special = [*self._encoder.tokenizer.control_ids, *self._encoder.placeholder_ids]
        other = np.where(np.isin(packed.tokens, special), packed.tokens, self._answer[0])
        first, second = inputs_for(packed.tokens), inputs_for(other)
        return bool(first) and len(first) == len(second) and all(map(torch.equal, first, second))

    def _keeps_samples_apart(self, packed: Pack) -> bool:
        """Returns whether NaNs in one sample stay out of the next. This is exact in any dtype."""
        forward, rows = self._forward, packed.samples[0].rows
        text = rows[~np.isin(rows, [row for media in packed.media for row in media.rows])]
        segments = [Segment(text[-8:] if len(text) else rows)] * 2
        first, second = (forward.embed(packed, segment.rows, None) for segment in segments)
        first["inputs_embeds"] = first["inputs_embeds"] * torch.nan
        length = len(segments[0].rows)
        logits = forward.decode(
            [first, second], boundaries_of(segments), np.arange(-length, 0), is_packed=True
        )
        # Sparse attention chooses among the whole pack's keys, but only once there are many.
        layers = DynamicCache(config=forward.decoder.config).layers
        is_sparse = any(isinstance(layer, DynamicCompressedLayer) for layer in layers)
        return bool(logits.isfinite().all()) and not is_sparse

    def _splits_positions_alike(self, packed: Pack) -> bool:
        """Returns whether segments get their whole sequence's positions. This is exact too."""
        forward, start, parts = self._forward, None, []
        rows = next(sample.rows for sample in packed.samples if sample.index == 0)
        span = next(media.rows for media in packed.media if media.rows.start in rows)
        for segment in filter(len, np.split(rows, rows.searchsorted([span.start, span.stop]))):
            parts.append(forward.embed(packed, segment, start)["position_ids"])
            start = parts[-1].max() + 1
        whole = forward.embed(packed, rows, None)["position_ids"]
        joined = torch.cat([part.expand(*whole.shape[:-1], -1) for part in parts], dim=-1)
        return torch.equal(joined, whole)

    def _head_is_plain(self, packed: Pack) -> bool:
        """Returns whether the logits are the output layer's product, with at most a soft cap."""
        forward, hidden = self._forward, []
        table, head = FusedTable.of(forward.hf), forward.hf.get_output_embeddings()

        def enlarge(_: object, arguments: tuple[Tensor, ...]) -> Tensor:
            largest = (arguments[0] @ table.weight.T).abs().max()
            hidden.append(arguments[0] * (_LARGE_LOGITS / largest))
            return hidden[-1]

        branch = Branch(self._answer, len(self._answer))
        with head.register_forward_pre_hook(enlarge):
            shortest = self._load([with_branches(min(self._prompts, key=len), [branch])])
            logits = self._run(shortest, replace(forward.shortcuts, fused_loss=False))
        fused, is_linear = table.logits(hidden[0][0]), getattr(head, "bias", None) is None
        return is_linear and self._is_close(fused, logits, 4 * torch.finfo(fused.dtype).eps)

    @torch.no_grad()
    def joins_answers(self) -> bool:
        """Returns whether answers of different lengths get the same logits in one batch."""

        def check() -> bool:
            packed, device = self._load(self._prompts), self._forward.setup.device
            states = [State.prefill(self._forward, packed, s.rows)[0] for s in packed.samples]
            tokens = torch.tensor(self._answer, device=device)
            states.sort(key=lambda state: -state.lengths[0])  # so that the last one gets padding
            for token in tokens:
                states[0].step(token[None])
            batch = State.join([(state, [0]) for state in states])
            positions: list[Any] = []

            def record(_: object, __: object, keywords: dict[str, Any]) -> None:
                positions.append(keywords["position_ids"].flatten()[-1].item())

            with self._forward.decoder.register_forward_pre_hook(record, with_kwargs=True):
                together = batch.step(tokens[0].repeat(2))
                alone = torch.cat([state.step(tokens[:1]) for state in states])
            # Positions that count the padding would differ too little to see in half precision.
            return positions[0] == positions[-1] and self._is_close(together, alone)

        return _passes(check)

    def _is_close(self, actual: Tensor, expected: Tensor, tolerance: float | None = None) -> bool:
        if actual.shape != expected.shape:
            return False
        # A model may give the tokens that it never writes the lowest number there is.
        is_banned = expected <= torch.finfo(expected.dtype).min
        if not torch.equal(actual[is_banned].float(), expected[is_banned].float()):
            return False
        actual, expected = actual[~is_banned].float(), expected[~is_banned].float()
        tolerance = tolerance or _TOLERANCE[self._forward.setup.dtype]
        return bool((actual - expected).norm() <= tolerance * expected.norm())


def _passes(check: Callable[[], bool]) -> bool:
    """Runs a check. A model whose code cannot take a shortcut raises, which counts as failing."""
    try:
        return check()
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception:
        logger.debug("A self-check raised an error.", exc_info=True)
        return False


def _by_sample(packed: Pack, values: Tensor) -> list[Tensor]:
    """Splits the values of a pack's labels by sample, in the order of the samples' indexes."""
    parts = values.split(np.bincount(packed.label_samples).tolist())
    return [parts[i] for i in np.argsort([sample.index for sample in packed.samples])]


def _made_up_question() -> Conversation:
    return Conversation((Turn("user", (made_up_image(), "What is this?")),))
