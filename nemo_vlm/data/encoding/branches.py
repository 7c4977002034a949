"""Builds samples with several answers to one prompt, in which the prompt is stored only once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.data.conversation import SampleError
from nemo_vlm.data.encoding.sample import Sample


class Branch(NamedTuple):
    """One answer to a shared prompt."""

    tokens: Ints  # the ids that follow the prompt
    num_labels: int  # how many of them, counted from the end, are supervised


def with_branches(prompt: Sample, branches: Sequence[Branch]) -> Sample:
    """Returns a sample with the prompt followed by each branch.

    Each branch attends to the prompt and to itself, and its positions continue from the prompt's. A
    branch's last token is only a target, so it is not in `tokens`.
    """
    label_rows, start, first_position = [], len(prompt), prompt.positions.max() + 1
    for tokens, num_labels in branches:
        rows = np.r_[len(prompt) - 1, start : (start := start + len(tokens) - 1)]
        label_rows.append(rows[-num_labels:])
    offsets = np.concatenate([np.arange(len(tokens) - 1) for tokens, _ in branches])
    return replace(
        prompt,
        tokens=np.concatenate([prompt.tokens, *(tokens[:-1] for tokens, _ in branches)]),
        positions=np.hstack([prompt.positions, np.tile(first_position + offsets, (3, 1))]),
        label_rows=np.concatenate(label_rows),
        targets=np.concatenate([tokens[-num_labels:] for tokens, num_labels in branches]),
        branches=tuple((len(tokens) - 1, num_labels) for tokens, num_labels in branches),
    )


def merge_pair(chosen: Sample, rejected: Sample) -> Sample:
    """Merges a preference pair into one sample: the common prefix, then a branch for each side."""
    sides = chosen, rejected
    length = min(int(side.label_rows[0]) + 1 for side in sides)
    differences = np.flatnonzero(chosen.tokens[:length] != rejected.tokens[:length])
    length = int(differences[0]) if len(differences) else length
    has_media_after_prefix = any(rows[-1] >= length for side in sides for rows in side.vision_rows)
    if not length or has_media_after_prefix or chosen.vision_inputs != rejected.vision_inputs:
        raise SampleError(
            "the chosen and the rejected side must be the same up to their last image"
        )
    prompt = replace(chosen, tokens=chosen.tokens[:length], positions=chosen.positions[:, :length])
    answers = (side.tokens[length : side.label_rows[-1] + 2] for side in sides)
    return with_branches(
        prompt,
        [Branch(answer, len(side.targets)) for answer, side in zip(answers, sides, strict=True)],
    )


def common_length(one: Sample, other: Sample) -> int:
    """Returns the length of two samples' common prefix, which never ends inside an image."""
    length = min(one.prompt_length, other.prompt_length)
    differences = np.flatnonzero(one.tokens[:length] != other.tokens[:length])
    length = int(differences[0]) if len(differences) else length
    for sample, counterpart in (one, other), (other, one):
        media_index, start = None, 0
        for number, (vision_input, rows) in enumerate(
            zip(sample.vision_inputs, sample.vision_rows, strict=True)
        ):
            if vision_input.place != media_index:
                media_index, start = vision_input.place, int(rows[0])
            if rows[-1] >= length or counterpart.vision_inputs[number : number + 1] != (
                vision_input,
            ):
                length = min(length, start)
                break
    return length


def text_sample(tokens: Ints) -> Sample:
    """Returns a sample of these text tokens, with no labels."""
    positions, no_labels = np.tile(np.arange(len(tokens)), (3, 1)), tokens[:0]
    return Sample(tokens, positions, (), (), no_labels, no_labels)


def extended(sample: Sample, more: Sample, supervised: bool = False) -> Sample:
    """Returns `sample` followed by the tokens and media of `more`, whose positions start at 0.

    If `supervised`, every token of `more` becomes a target.
    """
    length, labels = len(sample), len(more) * supervised
    return replace(
        _joined(sample, more, 0, more.positions + sample.positions.max() + 1),
        label_rows=np.r_[sample.label_rows, length - 1 : length - 1 + labels],
        targets=np.r_[sample.targets, more.tokens[:labels]],
    )


def as_branches(sequences: Sequence[Sample]) -> Sample:
    """Merges whole sequences into one sample: their common prefix, then a branch for each.

    The prefix ends before the first target of any. Each sequence's last token must be a target.
    """
    first = sequences[0]
    prefix = min(min(common_length(first, each), each.label_rows[0] + 1) for each in sequences)
    merged, label_rows = _first_rows(first, prefix), []
    for each in sequences:
        rows, inputs = each.label_rows, _first_rows(each, len(each) - 1)
        label_rows.append(np.where(rows < prefix, rows, rows - prefix + len(merged)))
        merged = _joined(merged, inputs, prefix, inputs.positions)
    return replace(
        merged,
        label_rows=np.concatenate(label_rows),
        targets=np.concatenate([each.targets for each in sequences]),
        branches=tuple((int(len(each) - 1 - prefix), len(each.targets)) for each in sequences),
    )


def _first_rows(sample: Sample, length: int) -> Sample:
    """Returns a sample's first tokens, with the vision inputs in them. Labels are not changed."""
    inputs = sum(rows[0] < length for rows in sample.vision_rows)
    return replace(
        sample,
        tokens=sample.tokens[:length],
        positions=sample.positions[:, :length],
        vision_inputs=sample.vision_inputs[:inputs],
        vision_rows=sample.vision_rows[:inputs],
    )


def _joined(sample: Sample, more: Sample, start: int, positions: Ints) -> Sample:
    """Appends the rows of `more` from `start` on, with those of `positions`, but not its labels."""
    skipped = sum(rows[0] < start for rows in more.vision_rows)
    inputs, vision_rows = more.vision_inputs[skipped:], more.vision_rows[skipped:]
    next_place = sample.vision_inputs[-1].place + 1 if sample.vision_inputs else 0
    renumbered = (replace(item, place=item.place - inputs[0].place + next_place) for item in inputs)
    return replace(
        sample,
        tokens=np.r_[sample.tokens, more.tokens[start:]],
        positions=np.hstack([sample.positions, positions[:, start:]]),
        vision_inputs=(*sample.vision_inputs, *renumbered),
        vision_rows=(*sample.vision_rows, *(rows - start + len(sample) for rows in vision_rows)),
    )
