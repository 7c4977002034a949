"""Generates answers with a KV cache, using the same model chunks and schedule as training."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from nemo_vlm.config.run import GenerationConfig
from nemo_vlm.data.batching.pack import Ints, Pack
from nemo_vlm.generation.sampling import SamplingOptions, choose_tokens, token_probabilities
from nemo_vlm.generation.slots import UNREADABLE, Continuation, Pause, Slots, cache_size_for
from nemo_vlm.models.interface import ModelOutput, VisionLanguageModel
from nemo_vlm.nn.kv_cache import TABLE, Prefill
from nemo_vlm.parallel.mappings import to_device

# One batch of prompts: its packs without pixels, and the same packs with them.
Prompts = tuple[Sequence[Pack], Iterator[Pack]]


class Responder(Protocol):
    """Replies to answers, which then go on from the KV cache. A replica's ranks must all agree."""

    def pauses(self, pause: Pause) -> bool:
        """Returns whether an answer that has stopped waits for a reply, and may start on that."""

    def replies(self, pauses: Sequence[Pause]) -> Prompts:
        """Returns the replies to paused answers. An answer that gets none ends.

        A reply has its answer's `index` and `copy`, begins with its stop token at its `position`,
        and has at most `room` tokens in all. The packs share no prefixes.
        """


def generate(
    model: VisionLanguageModel,
    packs: Sequence[Pack],
    loaded: Iterator[Pack],
    stop_ids: Sequence[int],
    settings: GenerationConfig,
    options: SamplingOptions = SamplingOptions(),  # noqa: B008
) -> list[Continuation]:
    """Returns a continuation of each prompt of one batch, in the prompts' order.

    The arguments are those of `generate_all`, with `(packs, loaded)` as the only batch.
    """
    order = [sample.index for pack in packs for sample in pack.samples]
    continuations = generate_all(
        model, [(packs, loaded)], stop_ids, settings, max(len(order), 1), options
    )
    return sorted(continuations, key=lambda continuation: order.index(continuation.index))


def generate_all(
    model: VisionLanguageModel,
    batches: Iterable[Prompts],
    stop_ids: Sequence[int],
    settings: GenerationConfig,
    batch_size: int,
    options: SamplingOptions = SamplingOptions(),  # noqa: B008
    responder: Responder | None = None,
) -> Iterator[Continuation]:
    """Generates with continuous batching, and yields each continuation when it ends.

    Every rank of a model replica must call this with the same prompts. A prompt whose media could
    not be read is left out.

    Args:
        model: The model.
        batches: The prompts. Each batch is prefilled together, as its prompts may share a prefix.
            The KV cache has room for two batches, so that one can start while the other finishes,
            unless this is a list of one.
        stop_ids: The tokens that end a continuation.
        settings: The sampling settings. `max_new_tokens` must be set.
        batch_size: The maximum number of continuations to decode at once. The others wait.
        options: Further sampling options, such as the number of continuations of each prompt.
        responder: Gives answers further turns. `max_new_tokens` then limits all the turns and
            replies together, and a continuation holds only the last turn.
    """
    assert settings.max_new_tokens is not None
    limit, cache = settings.max_new_tokens, model.kv_cache
    batches_in_cache = 1 if isinstance(batches, list) and len(batches) == 1 else 2
    if by_pack := model.generates_by_pack:
        batches = (([pack], islice(loaded, 1)) for packs, loaded in batches for pack in packs)
    batches, batch = (prompts for prompts in batches if prompts[0]), None
    slots, sampler = Slots(0, 0, limit), _Sampler(model, settings, options, responder)
    model.start_generation()
    try:
        while True:
            if responder and slots.paused and not len(slots.queue):
                packs, loaded = responder.replies([pause for _, pause in slots.paused.values()])
                resumed = sampler.resume(slots, packs, loaded) if packs else None
                yield from slots.end_paused()
                if resumed:
                    yield from sampler.record(slots, *resumed, stop_ids)
                continue
            wants_more = len(slots.queue) < (1 if by_pack else batch_size)
            if batch := batch or (next(batches, None) if wants_more else None):
                rows_and_slots = cache_size_for(batch[0], options.copies, limit)
            if batch and (slots.fits(*rows_and_slots) or not len(slots.queue)):
                model.answering = batch[0]
                # Only an empty cache is enlarged, so its contents never need copying.
                if not slots.fits(*rows_and_slots):
                    rows, answers = (
                        size * (1 if by_pack else batches_in_cache) for size in rows_and_slots
                    )
                    slots = Slots(rows, answers, limit)
                    cache.reset(rows + 1, answers + 1)
                (running, tokens), batch = sampler.prefill(slots, *batch), None
            elif len(running := slots.queue[:batch_size]):
                tokens = sampler.decode(slots, running)
            else:
                break
            yield from sampler.record(slots, running, tokens, stop_ids)
    finally:
        cache.reset()
    model.answering = ()
    model.finish_generation()


class _Sampler:
    """Runs the model's prefill and decode passes, and chooses each next token."""

    def __init__(
        self,
        model: VisionLanguageModel,
        settings: GenerationConfig,
        options: SamplingOptions,
        responder: Responder | None,
    ) -> None:
        self.model, self.settings, self.options = model, settings, options
        self._pauses = responder.pauses if responder else None
        self.to_device = partial(to_device, device=model.device)
        self._probabilities: list[Tensor] = []  # of the tokens chosen since the last `record`

    # The KV cache and the compiled graphs outlive a caller's inference mode.
    @torch.inference_mode(False)
    def prefill(
        self, slots: Slots, packs: Sequence[Pack], loaded: Iterator[Pack]
    ) -> tuple[Ints, Tensor]:
        """Runs the prompts, filling the KV cache. Returns their answers' slots and first tokens."""
        model, copies, cache = self.model, self.options.copies, self.model.kv_cache
        uniforms, prefills, running = partial(self.options.uniforms, model.run.seed), [], []
        for pack in packs:
            rows, pack_slots = slots.admit(pack, copies, uniforms)
            ends = np.repeat([sample.rows[-1] for sample in pack.samples], copies)
            prefills.append(Prefill(cache, self.to_device(rows), self.to_device(pack_slots), ends))
            running.append(pack_slots)
        cache.put(TABLE, self.to_device(slots.table))
        return self._first_tokens(slots, packs, loaded, prefills, running, copies)

    @torch.inference_mode(False)
    def resume(
        self, slots: Slots, packs: Sequence[Pack], loaded: Iterator[Pack]
    ) -> tuple[Ints, Tensor]:
        """Runs the replies to paused answers. Returns those answers' slots and next tokens."""
        cache, prefills, running = self.model.kv_cache, [], []
        for pack in packs:
            rows, pack_slots, past = slots.resume(pack)
            ends = np.array([sample.rows[-1] for sample in pack.samples])
            prefills.append(
                Prefill(cache, self.to_device(rows), self.to_device(pack_slots), ends, past)
            )
            running.append(pack_slots)
        return self._first_tokens(slots, packs, loaded, prefills, running, copies=1)

    def _first_tokens(
        self,
        slots: Slots,
        packs: Sequence[Pack],
        loaded: Iterator[Pack],
        prefills: list[Prefill],
        running: list[Ints],
        copies: int,
    ) -> tuple[Ints, Tensor]:
        """Runs the packs, and samples a token for each slot. `running` lists those by pack."""
        model = self.model
        if self.options.guide:
            self.options.guide.start(np.concatenate(running))
        chosen = [self._zero_tokens(pack_slots) for pack_slots in running]
        pending = zip(running, chosen, strict=True)

        def sample_first_tokens(pack: Pack, output: ModelOutput) -> Tensor:
            """Samples the first token of each of the pack's answers, and writes it to `chosen`."""
            if pack.samples:
                pack_slots, tokens = next(pending)
                logits = output.values[
                    self.to_device(np.argsort(pack.label_samples).repeat(copies))
                ]
                is_usable = output.sample_mask.repeat_interleave(copies) > 0
                tokens.copy_(self._pick(logits, slots, pack_slots).where(is_usable, UNREADABLE))
            return output.values

        model.run_packs(packs, loaded, sample_first_tokens, caches=prefills)
        return np.concatenate(running), model.from_last_stage(torch.cat(chosen))

    @torch.inference_mode(False)
    def decode(self, slots: Slots, running: Ints) -> Tensor:
        """Returns the next token of the answer in each of the `running` slots."""
        pick = partial(self._pick, slots=slots, running=running)
        return self.model.decode_step(slots.step_inputs(running), pick)

    def record(
        self, slots: Slots, running: Ints, chosen: Tensor, stop_ids: Sequence[int]
    ) -> list[Continuation]:
        """Appends the chosen tokens to the `running` answers, and returns those that now end."""
        options, tokens, probabilities = self.options, chosen.cpu().numpy(), None
        if options.probabilities:
            # Only the last pipeline stage has any. The others receive them.
            parts = self._probabilities or [torch.empty(len(running), device=self.model.device)]
            probabilities = self.model.from_last_stage(torch.cat(parts).float()).cpu().numpy()
            self._probabilities = []
        completed = options.guide.advance(running, tokens) if options.guide else None
        cut_after = options.cut_repetition_after
        return slots.record(
            running, tokens, stop_ids, cut_after, completed, probabilities, self._pauses
        )

    def _pick(self, logits: Tensor, slots: Slots, running: Ints) -> Tensor:
        """Chooses a token from each row of `[answers, vocabulary]` logits, of those allowed."""
        options = self.options
        for token in options.banned:
            logits[:, token].fill_(-torch.inf)
        if options.guide:
            options.guide.mask(logits, running)
        tokens = choose_tokens(logits, self.settings, self.to_device(slots.next_uniforms(running)))
        if options.guide and self.settings.temperature and logits.is_cuda:
            # Rounding in a GPU's parallel cumulative sum can select a token of probability 0.
            is_allowed = logits.gather(1, tokens[:, None])[:, 0] > -torch.inf
            tokens = tokens.where(is_allowed, logits.argmax(dim=-1))
        if options.probabilities:
            self._probabilities.append(token_probabilities(logits, tokens))
        return tokens

    def _zero_tokens(self, running: Ints) -> Tensor:
        return torch.zeros(len(running), dtype=torch.int64, device=self.model.device)
