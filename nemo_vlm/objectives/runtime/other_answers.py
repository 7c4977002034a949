"""Scores answers other than a record's own after its prompt, for `Batch.log_probs`."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_vlm.config.errors import require
from nemo_vlm.data.batching.loader import StepBatch
from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.data.encoding.branches import Branch, with_branches
from nemo_vlm.data.encoding.sample import Sample
from nemo_vlm.models.interface import VisionLanguageModel
from nemo_vlm.objectives.base import LogProbs
from nemo_vlm.objectives.runtime.reference import WeightsReference, answer_log_probs


def score_answers(
    model: VisionLanguageModel,
    reference: WeightsReference | None,
    temperature: float,
    step: StepBatch,
    answers: dict[int, Ints],
) -> dict[int, LogProbs]:
    """Returns the log-probabilities of one answer to each prompt, on every rank of the replica.

    Args:
        model: The model that is being trained.
        reference: The reference model, if the run keeps its weights.
        temperature: Divides the logits.
        step: This replica's share of the step.
        answers: Each answer's token ids, by the index of the sample whose prompt it follows.
    """
    require(
        model.run.data.holds != "conversations",
        "batch.log_probs() needs records with one prompt, which conversations are not. Change "
        "records in the objective's requirements().",
    )
    limit = model.run.data.seq_length
    samples = {index: _with_answer(step.samples[index], answers[index], limit) for index in answers}
    assert step.repack
    step = step.repack(samples)
    if step.decode and reference:  # two passes read the same images
        step = replace(step, decode=cache(step.decode))
    policy = _on_every_stage(model, samples, answer_log_probs(model, step, temperature))
    initial = _on_every_stage(model, samples, reference.log_probs(step)) if reference else {}
    return {index: LogProbs(policy[index], initial.get(index)) for index in samples}


def _with_answer(sample: Sample, answer: Ints, seq_length: int) -> Sample:
    """Returns the sample up to its first label, followed by as much of `answer` as fits."""
    length = min(int(sample.label_rows[0]) + 1, sample.prompt_length)
    prompt = replace(sample, tokens=sample.tokens[:length], positions=sample.positions[:, :length])
    answer = np.asarray(answer)[: max(seq_length - length, 1)]
    return replace(with_branches(prompt, [Branch(answer, len(answer))]), branches=())


def _on_every_stage(
    model: VisionLanguageModel, samples: dict[int, Sample], log_probs: dict[int, list[Tensor]]
) -> dict[int, NDArray]:
    """Copies the last pipeline stage's `log_probs` to the host of every stage."""
    if not samples:
        return {}
    lengths = [len(sample.targets) for sample in samples.values()]
    values = torch.zeros(sum(lengths), dtype=torch.float32, device=model.device)
    if model.is_last_stage:
        values.copy_(torch.cat([log_probs[index][0] for index in samples]))
    answers = model.from_last_stage(values).cpu().split(lengths)
    return {index: answer.numpy() for index, answer in zip(samples, answers, strict=True)}
