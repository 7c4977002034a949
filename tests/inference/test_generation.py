from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from nemo_vlm.config.run import GenerationConfig
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.inference.generation import choose
from nemo_vlm.inference.session import Session
from tests.support.layouts import examples_of, tiny_config
from tests.support.ranks import run_ranks
from tests.support.reference import Inputs, load_model

GREEDY = GenerationConfig(max_new_tokens=8, temperature=0.0, top_p=1.0, top_k=0)
SAMPLED = replace(GREEDY, temperature=0.8, top_k=40, top_p=0.9)
MORE_STOPS = tuple(range(100, 120))  # so that a random model's answers end at different times


def as_ids(ids):
    """A random model writes broken UTF-8, which would hide a wrong token."""
    return " ".join(map(str, ids))


def answers(config, settings=GREEDY):
    def generate(config):
        session = Session(config)
        dataset, _ = open_datasets(config, session.encoder)
        tokenizer = session.encoder.tokenizer
        tokenizer.stop_ids, tokenizer.decode = tokenizer.stop_ids + MORE_STOPS, as_ids
        return [(a.prediction, a.cut_off) for a in session.answer(dataset, settings)[0]]

    first, *others = run_ranks(config, generate)
    assert all(other == first for other in others)
    return first


@cache
def transformers_answers(family, folder):
    model, inputs, expected = load_model(folder), Inputs(folder), []
    stop_ids = [inputs.tokenizer.eos_token_id, *MORE_STOPS]
    for example in examples_of(family):
        prompt = inputs.prompt(example)
        made = model.generate(**prompt, max_new_tokens=8, do_sample=False, eos_token_id=stop_ids)
        ids = made[0, prompt["input_ids"].shape[1] :].tolist()
        cut_off = ids[-1] not in stop_ids
        expected.append((as_ids(ids if cut_off else ids[:-1]), cut_off))
    return expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_vl", "data.global_batch_size=9"),
        ("qwen2_5_vl", "data.global_batch_size=1"),
        ("qwen2_5_vl", "dp=2 pp=2 vpp=2"),
        ("qwen3_vl", "tp=2 sp pp=2 cp=2"),
        ("smolvlm", "cp=3"),
        *(
            pytest.param(family, settings, marks=pytest.mark.exhaustive)
            for family in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm")
            for settings in ("data.global_batch_size=1 dp=1", "tp=4", "pp=3 dp=2")
        ),
    ],
)
def test_greedy_answers_equal_transformers(tmp_path, family, settings):
    config = tiny_config(tmp_path, family, settings)
    assert answers(config) == transformers_answers(family, config.model.pretrained)


@pytest.mark.slow
def test_sampled_answers_depend_on_the_seed_and_not_on_batch_or_layout(tmp_path):
    alone = answers(tiny_config(tmp_path, "perceiver", "data.global_batch_size=1"), SAMPLED)
    assert answers(tiny_config(tmp_path, "perceiver", "tp=2 pp=2"), SAMPLED) == alone
    assert answers(tiny_config(tmp_path, "perceiver", "seed=1"), SAMPLED) != alone


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (3, 1.0), (0, 0.7), (4, 0.85)])
def test_tokens_are_drawn_from_the_distribution_that_transformers_would_use(top_k, top_p):
    logits = torch.tensor([[0.5, 2.0, -1.0, 1.0, 1.5, 0.0]])
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(1.5),
            transformers.TopKLogitsWarper(top_k or 6),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    expected = warpers(None, logits).softmax(-1)[0].numpy()
    settings = replace(GREEDY, temperature=1.5, top_k=top_k, top_p=top_p)
    drawn = choose(logits.expand(4000, -1), settings, list(range(4000)))
    shares = np.bincount(drawn, minlength=6) / 4000
    assert shares == pytest.approx(expected, abs=0.025)
    assert ((shares == 0) == (expected == 0)).all()
