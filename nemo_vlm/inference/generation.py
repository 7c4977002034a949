"""Generates answers with a KV cache, using the same model chunks and schedule as training."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_vlm.config.run import GenerationConfig
from nemo_vlm.data.pack import Boundaries, Ints, Pack, PackedSample
from nemo_vlm.inference.captured import CapturedSteps, can_capture
from nemo_vlm.models.chunk import ModelOutput
from nemo_vlm.models.fillers import FILLER
from nemo_vlm.models.model import Model
from nemo_vlm.nn.kv_cache import KVCache
from nemo_vlm.nn.weights import derived_seed
from nemo_vlm.parallel.mappings import to_device

_UNREADABLE = -1  # in place of the first token, for a prompt whose media did not decode


@dataclass
class Continuation:
    index: int  # of the sample in its dataset
    rows: list[int]  # its rows in the KV cache
    position: int  # of its next token
    tokens: list[int] = field(default_factory=list)  # without the stop token
    ended: bool = False
    stop: int | None = None  # the token that ended it
    copy: int = 0  # its number among the answers to one prompt


class Draws(NamedTuple):
    """Says how training samples. One prefill serves all the copies of a prompt."""

    copies: int = 1
    step: int | None = None  # with the seed, the sample and the copy, it decides each draw
    banned: tuple[int, ...] = ()  # tokens that are never chosen


Prompts = tuple[Sequence[Pack], Iterator[Pack]]  # packs, and the same packs with pixels


def generate(
    model: Model,
    packs: Sequence[Pack],
    loaded: Iterator[Pack],
    stop_ids: Sequence[int],
    settings: GenerationConfig,
) -> list[Continuation]:
    """Continues the prompts in `packs`, which every rank of a replica passes together.

    A prompt whose media could not be read is left out.
    """
    order = [sample.index for pack in packs for sample in pack.samples]
    made = generate_all(model, [(packs, loaded)], stop_ids, settings, batch_size=max(len(order), 1))
    return sorted(made, key=lambda continuation: order.index(continuation.index))


def generate_all(
    model: Model,
    batches: Iterable[Prompts],
    stop_ids: Sequence[int],
    settings: GenerationConfig,
    batch_size: int,
    draws: Draws = Draws(),  # noqa: B008
) -> Iterator[Continuation]:
    """Yields each continuation as it ends, with at most `batch_size` of them decoding at once.

    A batch is prefilled together, as its prompts may share a prefix. The surplus then waits.
    """
    assert settings.max_new_tokens is not None
    limit, batches = settings.max_new_tokens, iter(batches)
    if by_pack := model.generates_by_pack:
        batches = (([pack], islice(loaded, 1)) for packs, loaded in batches for pack in packs)
    cache, used = KVCache(0), 0
    captured = CapturedSteps(model, cache) if can_capture(model) else None
    pick = partial(_pick, model.run.seed, settings, draws)
    queue: list[Continuation] = []  # the first `batch_size` of them are running
    while True:
        if len(queue) < (1 if by_pack else batch_size) and (batch := next(batches, None)):
            (packs, loaded), kept = batch, _renumber(queue)
            model.answering = packs
            starts = np.cumsum([len(kept), *(len(pack.tokens) for pack in packs)]).tolist()
            begun = (_begin(*pair, draws.copies) for pair in zip(packs, starts, strict=False))
            running = [continuation for own in begun for continuation in own]
            queue, used = queue + running, starts[-1]
            cache.keep(to_device(kept, model.setup.device), used + len(queue) * limit + 1)
            packs, loaded = list(map(_cached_at, packs, starts)), map(_cached_at, loaded, starts)
            tokens = _next_tokens(model, packs, loaded, cache, running, pick) if packs else []
        elif running := queue[:batch_size]:
            pack, used = _feed_back(running, used), used + len(running)
            if captured:
                tokens = pick(captured.logits(pack), running).tolist()
            else:
                tokens = _next_tokens(model, [pack], iter([pack]), cache, running, pick)
        else:
            model.answering = ()
            model.serve_experts()
            return
        for continuation, token in zip(running, tokens, strict=True):
            continuation.ended = token in stop_ids or token == _UNREADABLE
            if continuation.ended:
                continuation.stop = token
            else:
                continuation.tokens.append(token)
            if token in stop_ids or len(continuation.tokens) == limit:
                yield continuation
        queue = [c for c in queue if not c.ended and len(c.tokens) < limit]


def _begin(pack: Pack, start: int, copies: int) -> Iterator[Continuation]:
    for sample in pack.samples:
        position = pack.positions[:, sample.rows].max() + 1
        for copy in range(copies):
            yield Continuation(sample.index, (sample.rows + start).tolist(), position, copy=copy)


def _renumber(queue: list[Continuation]) -> Ints:
    """Returns the cache rows still needed, and renumbers each continuation's rows to index them."""
    kept = np.unique(np.array([row for c in queue for row in c.rows], dtype=np.int64))
    for continuation in queue:
        continuation.rows = kept.searchsorted(continuation.rows).tolist()
    return kept


def _pick(
    seed: int, settings: GenerationConfig, draws: Draws, logits: Tensor, running: list[Continuation]
) -> Tensor:
    """Picks the next tokens, seeded by sample and position, so that batching changes none."""
    seeds = [
        derived_seed(
            seed, c.index, len(c.tokens), *(() if draws.step is None else (draws.step, c.copy))
        )
        for c in running
    ]
    for token in draws.banned:
        logits[:, token] = -torch.inf
    return choose(logits, settings, seeds)


def _cached_at(pack: Pack, start: int) -> Pack:
    """Points a pack at its keys in the cache, where its rows come after `start` others."""
    rows = pack.boundaries.key_rows
    rows = np.arange(len(pack.tokens)) if rows is None else rows
    return replace(pack, boundaries=replace(pack.boundaries, key_rows=rows + start))


def _feed_back(running: list[Continuation], start: int) -> Pack:
    """Builds a pack of each continuation's newest token, with cache rows from `start` on."""
    each: Ints = np.arange(len(running))
    positions = [continuation.position for continuation in running]
    for row, continuation in enumerate(running, start):
        continuation.rows.append(row)
        continuation.position += 1
    rows = [continuation.rows for continuation in running]
    return replace(
        FILLER,
        samples=tuple(PackedSample(c.index, each[i : i + 1]) for i, c in enumerate(running)),
        tokens=np.array([continuation.tokens[-1] for continuation in running]),
        positions=np.tile(positions, (3, 1)),
        boundaries=Boundaries.of(np.ones_like(each), list(map(len, rows)), np.concatenate(rows)),
        visual_sources=np.full_like(each, -1),
        label_rows=each,
        targets=np.zeros_like(each),
        label_samples=each,
    )


def _next_tokens(
    model: Model,
    packs: Sequence[Pack],
    loaded: Iterator[Pack],
    cache: KVCache,
    running: list[Continuation],
    pick: Callable[[Tensor, list[Continuation]], Tensor],
) -> list[int]:
    chosen = torch.zeros(len(running), dtype=torch.int64, device=model.setup.device)
    done, copies = 0, len(running) // sum(len(pack.samples) for pack in packs)

    def finish(pack: Pack, output: ModelOutput) -> Tensor:
        nonlocal done
        own = slice(done, done := done + copies * len(pack.samples))
        if pack.samples:
            logits = output.values[np.argsort(pack.label_samples).repeat(copies)]
            is_usable = output.usable.repeat_interleave(copies) > 0
            chosen[own] = pick(logits, running[own]).where(is_usable, _UNREADABLE)
        return output.values

    model.run_packs(packs, loaded, finish, cache=cache)
    return model.from_last_stage(chosen).tolist()


def choose(logits: Tensor, settings: GenerationConfig, seeds: list[int]) -> Tensor:
    """Picks a token for each row of `[rows, vocabulary]` logits, greedily or by sampling."""
    if not settings.temperature:
        return logits.argmax(dim=-1)
    scores, tokens = logits.float() / settings.temperature, None
    if settings.top_k or settings.top_p < 1:  # sorting a vocabulary outlasts a small model's step
        scores, tokens = scores.sort(descending=True, stable=True)
    probs = scores[:, : settings.top_k or None].softmax(dim=-1)
    if settings.top_p < 1:
        probs = probs * (probs.cumsum(dim=-1) - probs < settings.top_p)
    cdf = probs.cumsum(dim=-1)
    # Above 0, or a first token with a probability of 0 could be drawn.
    draws = torch.tensor([[1 - np.random.default_rng(seed).random()] for seed in seeds]).to(cdf)
    indices = torch.searchsorted(cdf, draws * cdf[:, -1:])
    return (indices if tokens is None else tokens.gather(1, indices))[:, 0]
