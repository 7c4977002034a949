"""An answer that goes on from the KV cache equals one whose whole history is prefilled."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_vlm.data.batching.packing import pack
from nemo_vlm.data.batching.pixels import with_pixels
from nemo_vlm.data.encoding.branches import as_branches, extended, text_sample
from nemo_vlm.generation.loop import generate_all
from nemo_vlm.generation.sampling import SamplingOptions
from nemo_vlm.generation.session import Session
from tests.support.answers import GREEDY
from tests.support.layouts import tiny_config
from tests.support.ranks import run_ranks
from tests.support.runs import exhaustive_case
from tests.support.samples import chat, noise

STOP, TURNS, SETTINGS = 100, 3, replace(GREEDY, max_new_tokens=400)


class ShortTurns:
    """A guide that stops each turn after three tokens."""

    def __init__(self):
        self.lengths = np.zeros(8, dtype=int)

    def start(self, slots):
        self.lengths[slots] = 0

    def mask(self, logits, slots):
        logits[:, STOP] = torch.tensor(np.where(self.lengths[slots] == 3, 1e4, -1e4))

    def advance(self, slots, tokens):
        self.lengths[slots] += 1
        return np.zeros(len(slots), dtype=bool)


def _packs(session, samples):
    packs, shard = pack(samples, session.config.data), session.model.groups.pixel_shard
    vision = session.config.model.vision
    return packs, (with_pixels(each, samples, vision, shard) if shard else each for each in packs)


class Replier:
    """Replies with images and texts of several lengths, and keeps each whole sequence."""

    def __init__(self, session, prompts):
        self.session, self.sequences = session, dict(enumerate(prompts))
        self.turns = dict.fromkeys(self.sequences, 1)

    def pauses(self, pause):
        return self.turns[pause.answer.index] < TURNS

    def replies(self, pauses):
        replies = {}
        for answer, position, _ in pauses:
            index, turn = answer.index, self.turns[answer.index]
            parts = ("more" * index, noise(40 + 30 * index, 64, turn))[: 1 + (index + turn) % 2]
            result = self.session.encoder.prompt(chat(parts))
            sampled = text_sample(np.array([*answer.tokens, answer.stop]))
            self.sequences[index] = extended(extended(self.sequences[index], sampled), result)
            reply = extended(text_sample(np.array([answer.stop])), result)
            replies[index] = ending(replace(reply, positions=reply.positions + position))
            self.turns[index] += 1
        return _packs(self.session, replies)


def ending(sample):
    return replace(sample, label_rows=np.array([len(sample) - 1]), targets=np.array([0]))


def _both_ways(config):
    session = Session(config)
    questions = [(noise(64, 64), "What?"), "No picture", ("Where?", noise(96, 40))]
    prompts = [session.encoder.prompt(chat(question)) for question in questions]

    def last_turns(samples, responder=None):
        batches = [_packs(session, samples)]
        options = SamplingOptions(guide=ShortTurns(), probabilities=True)
        answers = generate_all(session.model, batches, [STOP], SETTINGS, 2, options, responder)
        return {answer.index: (answer.tokens, answer.probabilities) for answer in answers}

    replier = Replier(session, prompts)
    continued = last_turns(prompts, replier)
    assert set(replier.turns.values()) == {TURNS}
    return continued, last_turns({i: ending(each) for i, each in replier.sequences.items()})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", ""),
        ("gemma4_small", ""),
        exhaustive_case("qwen3_vl", "tp=2 sp pp=2"),
        exhaustive_case("qwen3_5_moe", "cp=2"),
        *(exhaustive_case(name, "") for name in ("gemma4", "qwen2_5_vl", "smolvlm", "perceiver")),
    ],
)
def test_a_continued_answer_equals_a_new_prefill(tmp_path, family, settings):
    continued, prefilled = run_ranks(tiny_config(tmp_path, family, settings), _both_ways)[0]
    assert continued.keys() == prefilled.keys() == {0, 1, 2}
    for index, (tokens, probabilities) in prefilled.items():
        assert continued[index][0] == tokens
        assert continued[index][1] == pytest.approx(probabilities, rel=1e-4)


def test_branches_share_their_prefix_and_keep_their_unlabelled_rows():
    def sequence(*turns):
        sample = text_sample(np.array(turns[0]))
        for number, turn in enumerate(turns[1:]):
            sample = extended(sample, text_sample(np.array(turn)), supervised=number % 2 == 0)
        return sample

    merged = as_branches([sequence([1, 2, 3], [4, 5], [6], [7, 8]), sequence([1, 2, 9], [4])])
    assert merged.tokens.tolist() == [1, 2, 3, 4, 5, 6, 7, 9]
    assert merged.positions[0].tolist() == [0, 1, 2, 3, 4, 5, 6, 2]
    assert merged.label_rows.tolist() == [2, 3, 5, 6, 7]
    assert [answer.tolist() for answer in merged.answers] == [[4, 5, 7, 8], [4]]
    assert merged.prompt_length == 2
