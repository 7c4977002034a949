from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from nemo_vlm.generation.sampling import SamplingOptions, choose_tokens
from nemo_vlm.generation.session import Session
from nemo_vlm.generation.slots import Slots
from nemo_vlm.models.native.vision import batches
from tests.support.answers import GREEDY, SAMPLED, answers, transformers_answers
from tests.support.layouts import tiny_config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_vl", "data.global_batch_size=9"),
        ("qwen2_5_vl", "data.global_batch_size=1"),
        pytest.param("qwen2_5_vl", "dp=2 pp=2 vpp=2", marks=pytest.mark.exhaustive),
        ("qwen3_vl", "tp=2 sp pp=2 cp=2"),
        pytest.param("smolvlm", "cp=3", marks=pytest.mark.exhaustive),
        ("qwen3_vl_moe", "dp=2 ep=2 data.global_batch_size=3"),
        ("qwen3_5", "data.global_batch_size=2"),
        pytest.param("qwen3_5_moe", "tp=2 cp=2 ep=2", marks=pytest.mark.exhaustive),
        ("gemma4_moe", "dp=1"),
        ("gemma4_small", "pp=2"),
        pytest.param("gemma4", "tp=2 sp cp=2", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_5_moe", "dp=2 pp=2 vpp=2 ep=2", marks=pytest.mark.exhaustive),
        *(
            pytest.param(family, settings, marks=pytest.mark.exhaustive)
            for family in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm")
            for settings in ("data.global_batch_size=1 dp=1", "tp=4", "pp=3 dp=2")
        ),
    ],
)
def test_greedy_answers_match_transformers(tmp_path, family, settings):
    config = tiny_config(tmp_path, family, settings)
    assert answers(config) == transformers_answers(family, config.model.pretrained)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "patches"),
    [
        ("qwen3_vl", 60),
        *(
            pytest.param(family, 1, marks=pytest.mark.exhaustive)
            for family in ("qwen2_5_vl", "smolvlm", "gemma4_small")
        ),
    ],
)
def test_images_encoded_in_several_batches_give_the_same_answers(
    tmp_path, monkeypatch, family, patches
):
    def recording(grids):
        found = list(split(grids))
        with (tmp_path / "batches").open("a") as file:
            print(len(found), file=file)
        return found

    split = batches._batches
    monkeypatch.setattr(batches, "_batches", recording)
    monkeypatch.setattr(batches, "_BATCH_PATCHES", patches)
    config = tiny_config(tmp_path, family, "data.global_batch_size=9 feature_cache.enabled=false")
    assert answers(config) == transformers_answers(family, config.model.pretrained)
    assert max(map(int, (tmp_path / "batches").read_text().split())) > 1


@pytest.mark.slow
def test_sampled_answers_depend_on_the_seed_and_not_on_batch_or_layout(tmp_path):
    alone = answers(tiny_config(tmp_path, "perceiver", "data.global_batch_size=1"), SAMPLED)
    assert answers(tiny_config(tmp_path, "perceiver", "tp=2 pp=2"), SAMPLED) == alone
    assert answers(tiny_config(tmp_path, "perceiver", "seed=1"), SAMPLED) != alone


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (3, 1.0), (0, 0.7), (4, 0.85)])
def test_sampling_matches_the_distribution_of_transformers(top_k, top_p):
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
    uniforms = np.concatenate(
        [SamplingOptions().uniforms(0, sample, 0, 40) for sample in range(100)]
    )
    drawn = choose_tokens(logits.expand(4000, -1), settings, torch.from_numpy(uniforms))
    shares = np.bincount(drawn, minlength=6) / 4000
    assert shares == pytest.approx(expected, abs=0.025)
    assert ((shares == 0) == (expected == 0)).all()


@pytest.mark.slow
def test_a_finished_answer_frees_its_slot_for_the_next_prompt(tmp_path, monkeypatch):
    def recording(slots, running):
        with (tmp_path / "running").open("a") as file:
            print(len(running), file=file)
        return step_inputs(slots, running)

    step_inputs = Slots.step_inputs
    monkeypatch.setattr(Slots, "step_inputs", recording)
    config = tiny_config(tmp_path, "qwen2_vl", "data.global_batch_size=3")
    generated = answers(config)
    assert generated == transformers_answers("qwen2_vl", config.model.pretrained)
    assert len({len(answer.split()) for answer, _ in generated[:6]}) > 1
    sizes = list(map(int, (tmp_path / "running").read_text().split()))
    assert sizes[0] == 3 and sizes == sorted(sizes, reverse=True)  # full, until the prompts run out


@pytest.mark.slow
def test_generation_works_under_inference_mode(tmp_path, monkeypatch):
    monkeypatch.setattr(Session, "answer", torch.inference_mode()(Session.answer))
    config = tiny_config(tmp_path, "qwen2_vl")
    assert answers(config) == transformers_answers("qwen2_vl", config.model.pretrained)
