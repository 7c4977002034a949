"""Generates answers with a KV cache, using the same model chunks and schedule as training."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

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
    made = generate_all(model, [(packs, loaded)], stop_ids, settings, places=max(len(order), 1))
    return sorted(made, key=lambda continuation: order.index(continuation.index))


def generate_all(
    model: Model,
    batches: Iterable[Prompts],
    stop_ids: Sequence[int],
    settings: GenerationConfig,
    places: int,
) -> Iterator[Continuation]:
    """Yields each continuation as it ends, with at most `places` of them decoding at once.

    A batch is prefilled together, as its prompts may share a prefix. The surplus then waits.
    """
    assert settings.max_new_tokens is not None
    limit, batches = settings.max_new_tokens, iter(batches)
    cache, used = KVCache(0), 0
    captured = CapturedSteps(model, cache) if can_capture(model) else None
    queue: list[Continuation] = []  # the first `places` of them are running
    while True:
        if len(queue) < places and (batch := next(batches, None)):
            (packs, loaded), kept = batch, _renumber(queue)
            starts = np.cumsum([len(kept), *(len(pack.tokens) for pack in packs)]).tolist()
            running = [c for pair in zip(packs, starts, strict=False) for c in _begin(*pair)]
            queue, used = queue + running, starts[-1]
            cache.keep(to_device(kept, model.setup.device), used + len(queue) * limit + 1)
            packs, loaded = list(map(_cached_at, packs, starts)), map(_cached_at, loaded, starts)
            tokens = _next_tokens(model, packs, loaded, cache, running, settings) if packs else []
        elif running := queue[:places]:
            pack, used = _feed_back(running, used), used + len(running)
            if captured:
                tokens = choose(captured.logits(pack), settings, _seeds(model, running)).tolist()
            else:
                tokens = _next_tokens(model, [pack], iter([pack]), cache, running, settings)
        else:
            model.serve_experts()
            return
        for continuation, token in zip(running, tokens, strict=True):
            continuation.ended = token in stop_ids or token == _UNREADABLE
            if not continuation.ended:
                continuation.tokens.append(token)
            if token in stop_ids or len(continuation.tokens) == limit:
                yield continuation
        queue = [c for c in queue if not c.ended and len(c.tokens) < limit]


def _begin(pack: Pack, start: int) -> Iterator[Continuation]:
    for sample in pack.samples:
        position = pack.positions[:, sample.rows].max() + 1
        yield Continuation(sample.index, (sample.rows + start).tolist(), position)


def _renumber(queue: list[Continuation]) -> Ints:
    """Returns the cache rows still needed, and renumbers each continuation's rows to index them."""
    kept = np.unique(np.array([row for c in queue for row in c.rows], dtype=np.int64))
    for continuation in queue:
        continuation.rows = kept.searchsorted(continuation.rows).tolist()
    return kept


def _seeds(model: Model, running: list[Continuation]) -> list[int]:
    """Returns seeds that depend on the sample and position, and not on batching or the layout."""
    return [derived_seed(model.run.seed, c.index, len(c.tokens)) for c in running]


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
    settings: GenerationConfig,
) -> list[int]:
    chosen = torch.zeros(len(running), dtype=torch.int64, device=model.setup.device)
    done = 0

    def finish(pack: Pack, output: ModelOutput) -> Tensor:
        nonlocal done
        own = slice(done, done := done + len(pack.samples))
        if pack.samples:
            logits = output.values[np.argsort(pack.label_samples)]
            seeds = _seeds(model, running[own])
            chosen[own] = choose(logits, settings, seeds).where(output.usable > 0, _UNREADABLE)
        return output.values

    model.run_packs(packs, loaded, finish, cache=cache)
    return model.from_last_stage(chosen).tolist()


def choose(logits: Tensor, settings: GenerationConfig, seeds: list[int]) -> Tensor:
    """Picks a token for each row of `[rows, vocabulary]` logits, greedily or by sampling."""
    if not settings.temperature:
        return logits.argmax(dim=-1)
    scores, tokens = (logits.float() / settings.temperature).sort(descending=True, stable=True)
    shares = scores[:, : settings.top_k or None].softmax(dim=-1)
    shares = shares * (shares.cumsum(dim=-1) - shares < settings.top_p)
    reached = shares.cumsum(dim=-1)
    draws = torch.tensor([[np.random.default_rng(seed).random()] for seed in seeds]).to(reached)
    return tokens.gather(1, torch.searchsorted(reached, draws * reached[:, -1:]))[:, 0]
