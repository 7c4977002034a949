"""Tracks the answers being generated, and their rows in the KV cache, in arrays on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_vlm.data.batching.pack import Ints, Pack
from nemo_vlm.tools.episode import Episode

UNREADABLE = -1  # replaces the first token of a prompt whose media failed to decode
# The number of tokens between checks for repetition, which is also the shortest run that counts.
_REPETITION_WINDOW = 64
_MIN_REPEATS = 4  # how often a pattern must repeat to count


@dataclass
class Continuation:
    """The tokens generated for one prompt."""

    index: int  # the sample's index in its dataset
    copy: int  # its number among the answers to one prompt
    tokens: list[int]  # without the stop token
    stop: int | None  # the stop token that ended it, if one did
    completed: bool = False  # whether the `Guide` ended it
    # Of each token and then of the stop token, if `SamplingOptions.probabilities` asked for them.
    probabilities: list[float] = field(default_factory=list)
    episode: Episode | None = None  # with tools, all its turns; the fields above hold the last

    @property
    def ended(self) -> bool:
        """Whether it came to an end, and so was not cut off."""
        return self.stop is not None or self.completed


class Pause(NamedTuple):
    """An answer that has reached a stop token, and that may go on after a reply."""

    answer: Continuation  # only the newest turn
    position: int  # of the stop token, which is not in the cache yet
    room: int  # how many more tokens the replies and the later turns may have together


def cache_size_for(packs: Sequence[Pack], copies: int, limit: int) -> tuple[int, int]:
    """Returns the numbers of KV cache rows and of slots needed to answer the packs' prompts.

    Args:
        packs: The prompts.
        copies: The number of answers to each prompt.
        limit: The maximum number of tokens in an answer.
    """
    answers = copies * sum(len(pack.samples) for pack in packs)
    return sum(len(pack.tokens) for pack in packs) + answers * (limit - 1), answers


class Slots:
    """Allocates the KV cache among the answers being generated.

    From its prefill until it ends, an answer has a slot, and a cache row for each token that it may
    have. Answers with a common prompt or prefix share its rows. Row 0 and slot 0 are the cache's
    spares, and are never allocated. A paused answer keeps its slot and rows.

    Args:
        rows: The number of cache rows to allocate from.
        slots: The number of slots to allocate from.
        limit: The maximum number of tokens in an answer. The last token needs no row.
    """

    def __init__(self, rows: int, slots: int, limit: int) -> None:
        self.limit = limit
        self.queue: Ints = np.arange(0)  # the slots that are decoding, oldest first
        self.paused: dict[tuple[int, int], tuple[int, Pause]] = {}  # by (index, copy), with slots
        self.table: Ints = np.zeros((slots + 1, 1), dtype=np.int64)  # each slot's rows, in order
        self._ref_counts = np.zeros(rows + 1, dtype=np.int64)
        self._samples, self._copies, self._prompt_lengths, self._positions, self._counts = np.zeros(
            (5, slots + 1), dtype=np.int64
        )
        self._limits = np.zeros(slots + 1, dtype=np.int64)  # of each slot's present turn
        self._tokens = np.zeros((slots + 1, limit), dtype=np.int64)
        self._uniforms = np.zeros((slots + 1, limit), dtype=np.float32)
        self._probabilities = np.ones((slots + 1, limit), dtype=np.float32)

    def fits(self, rows: int, slots: int) -> bool:
        """Returns whether this many rows and slots are free."""
        return rows <= len(self._free_rows()) and slots <= len(self._free_slots())

    def admit(
        self, pack: Pack, copies: int, uniforms: Callable[[int, int, int], NDArray[np.float32]]
    ) -> tuple[Ints, Ints]:
        """Allocates slots and rows for `copies` answers to each prompt of a pack.

        Args:
            pack: The prompts.
            copies: The number of answers to each prompt.
            uniforms: Maps a sample's index, a copy's number and a length to that answer's random
                numbers.

        Returns:
            The cache row of each of the pack's tokens, and the slot of each answer.
        """
        needed, answers = cache_size_for([pack], copies, self.limit)
        rows, reserved = np.split(self._free_rows()[:needed], [len(pack.tokens)])
        slots, reserved = self._free_slots()[:answers], reserved.reshape(answers, self.limit - 1)
        width = max(len(sample.rows) for sample in pack.samples) + self.limit - 1
        self.table = np.pad(self.table, ((0, 0), (0, max(width - self.table.shape[1], 0))))
        for number, slot in enumerate(slots):
            sample = pack.samples[number // copies]
            copy = sample.copy + number % copies
            answer_rows = np.concatenate([rows[sample.rows], reserved[number]])
            self.table[slot, : len(answer_rows)] = answer_rows
            self._ref_counts[answer_rows] += 1
            self._samples[slot], self._copies[slot], self._counts[slot] = sample.index, copy, 0
            self._prompt_lengths[slot], self._limits[slot] = len(sample.rows), self.limit
            self._positions[slot] = pack.positions[:, sample.rows].max()
            self._uniforms[slot] = uniforms(sample.index, copy, self.limit)
        self.queue = np.concatenate([self.queue, slots])
        return rows, slots

    def resume(self, pack: Pack) -> tuple[Ints, Ints, list[Ints]]:
        """Starts a new turn of each paused answer that a pack replies to.

        Each sample begins with its answer's stop token. The turn so far and the reply then count
        as part of the prompt.

        Returns:
            The cache row of each of the pack's tokens, the slot of each sample, and the cache rows
            that precede each sample.
        """
        rows, slots, past = np.empty_like(pack.tokens), [], []
        for sample in pack.samples:
            slot, _ = self.paused.pop((sample.index, sample.copy))
            start = self._prompt_lengths[slot] + self._counts[slot] - 1
            used = self._counts[slot] - 1 + len(sample.rows)
            rows[sample.rows] = self.table[slot, start : start + len(sample.rows)]
            slots.append(slot)
            past.append(self.table[slot, :start].copy())
            self._prompt_lengths[slot] += used
            self._limits[slot] -= used
            self._counts[slot], self._positions[slot] = 0, pack.positions[:, sample.rows].max()
            self._uniforms[slot] = np.roll(self._uniforms[slot], -used)
        self.queue = np.concatenate([self.queue, slots])
        return rows, np.array(slots), past

    def end_paused(self) -> list[Continuation]:
        """Frees the slots of the answers that are still paused, and returns those answers."""
        paused, self.paused = list(self.paused.values()), {}
        for slot, _ in paused:
            self._free_rows_of(slot)
        return [pause.answer for _, pause in paused]

    def step_inputs(self, slots: Ints) -> Ints:
        """Returns the `[5, answers]` input of `VisionLanguageModel.decode_step` for these slots.

        It holds each answer's newest token, that token's position, the slot, the token's cache row,
        and the sequence's length.
        """
        counts = self._counts[slots]
        lengths, positions = self._prompt_lengths[slots] + counts, self._positions[slots] + counts
        tokens, rows = self._tokens[slots, counts - 1], self.table[slots, lengths - 1]
        return np.stack([tokens, positions, slots, rows, lengths])

    def next_uniforms(self, slots: Ints) -> NDArray[np.float32]:
        """Returns the random number for sampling each slot's next token."""
        return self._uniforms[slots, self._counts[slots]]

    def record(
        self,
        slots: Ints,
        tokens: Ints,
        stop_ids: Sequence[int],
        cut_repetition_after: int | None = None,
        completed: NDArray[np.bool_] | None = None,
        probabilities: NDArray[np.float32] | None = None,
        pauses: Callable[[Pause], bool] | None = None,
    ) -> list[Continuation]:
        """Appends one token to the answer in each slot, and returns the answers that now end.

        An answer ends at a stop token, where `completed` says so, at the length limit, or when it
        keeps repeating itself beyond `cut_repetition_after` tokens. Its slot and rows are then
        freed, unless it ends at a stop token and `pauses` returns True for it. `probabilities` are
        those of `tokens`.
        """
        if probabilities is not None:
            self._probabilities[slots, self._counts[slots]] = probabilities
        if completed is None:
            completed = np.zeros(len(slots), dtype=np.bool_)
        self._tokens[slots, self._counts[slots]] = tokens
        self._counts[slots] += 1
        stops = (tokens[:, None] == np.array(stop_ids)).any(axis=1)
        is_full = self._counts[slots] == self._limits[slots]
        ends = stops | completed | (tokens == UNREADABLE) | is_full
        if cut_repetition_after is not None:
            counts = self._counts[slots]
            is_due = (counts > cut_repetition_after) & (counts % _REPETITION_WINDOW == 0)
            for i in np.flatnonzero(is_due):
                ends[i] |= _ends_in_repetition(self._tokens[slots[i], : counts[i]])
        finished = []
        for i in np.flatnonzero(ends):
            slot, count = slots[i], self._counts[slots[i]]
            answer = self._answer(slot, stops[i], bool(completed[i]), probabilities is not None)
            pause = Pause(
                answer, int(self._positions[slot] + count), int(self._limits[slot] - count)
            )
            if pauses and stops[i] and pauses(pause):
                self.paused[answer.index, answer.copy] = slot, pause
            else:
                self._free_rows_of(slot)
                finished.append(answer)
        if ends.any():
            self.queue = self.queue[~np.isin(self.queue, slots[ends])]
        return [answer for answer in finished if answer.tokens != [UNREADABLE]]

    def _free_rows_of(self, slot: int) -> None:
        length = self._prompt_lengths[slot] + self._limits[slot] - 1
        self._ref_counts[self.table[slot, :length]] -= 1

    def _answer(self, slot: int, stopped: bool, completed: bool, scored: bool) -> Continuation:
        """Returns a slot's present turn."""
        tokens = self._tokens[slot, : self._counts[slot]].tolist()
        stop = tokens.pop() if stopped else None
        probabilities = self._probabilities[slot, : self._counts[slot]].tolist() if scored else []
        index, copy = int(self._samples[slot]), int(self._copies[slot])
        return Continuation(index, copy, tokens, stop, completed, probabilities)

    def _free_rows(self) -> Ints:
        """Returns the indexes of the KV cache rows that no answer uses."""
        return np.flatnonzero(self._ref_counts[1:] == 0) + 1

    def _free_slots(self) -> Ints:
        """Returns the indexes of the slots that no answer uses."""
        paused = [slot for slot, _ in self.paused.values()]
        return np.setdiff1d(np.arange(1, len(self.table)), [*self.queue, *paused])


def _ends_in_repetition(tokens: Ints) -> bool:
    """Returns whether the tokens end in a long run of one repeated pattern."""
    earlier = tokens[-2 : -2 - len(tokens) // _MIN_REPEATS : -1]
    for period in (np.flatnonzero(earlier == tokens[-1]) + 1).tolist():
        stretch = tokens[-max(_REPETITION_WINDOW, _MIN_REPEATS * period) :]
        if np.array_equal(stretch[period:], stretch[:-period]):
            return True
    return False
