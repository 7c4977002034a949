"""DAPO's overlong penalty and dynamic sampling, masked completions, and the logged entropy."""

import math
from types import SimpleNamespace

import pytest
from trl.rewards import get_soft_overlong_punishment

from nemo_vlm.config.errors import UserError
from nemo_vlm.objectives import GRPO
from tests.objectives.test_edge_cases import GRPO as SMALL
from tests.objectives.test_edge_cases import model_that_samples, only_row
from tests.support.answers import script
from tests.support.layouts import examples_of
from tests.support.objectives import write_jsonl

SCORED = "objective.rewards=tests.support.objectives.by_tokens"


@pytest.mark.parametrize(("given", "cache"), [(None, 4), (7, 7), (20, 20)])
def test_the_overlong_penalty_matches_trl(given, cache):
    grpo = GRPO(rewards="soft_overlong", max_completion_length=20, soft_punish_cache=given)
    ids = [[1] * length for length in range(1, 23)]
    rewards, _ = grpo.reward_functions([SimpleNamespace(token_ids=ids)])
    assert rewards.ravel() == pytest.approx(get_soft_overlong_punishment(20, cache)(ids))
    assert not grpo.requirements().ground_truth


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"soft_punish_cache": 5}, "does nothing without soft_overlong"),
        ({"rewards": "soft_overlong", "soft_punish_cache": 513}, "must be at most"),
        ({"rewards": "soft_overlong", "soft_punish_cache": 0}, "must be above 0"),
        ({"loss_type": "cispo", "epsilon_high": 0.28}, "the largest ratio itself"),
        ({"loss_type": "cispo", "epsilon": 0.1}, "takes no objective.epsilon"),
        ({"max_resample_times": -1}, "at least 0"),
        ({"importance_sampling_level": "answer"}, "cannot be 'answer'"),
    ],
)
def test_a_variant_that_cannot_work_is_an_error(settings, cause):
    with pytest.raises(UserError, match=cause):
        GRPO(**settings)


def length_if_useful(completion_ids, useful):
    return [len(ids) * is_useful for ids, is_useful in zip(completion_ids, useful, strict=True)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("more", ["", "objective.loss_type=grpo objective.beta=0.1"])
def test_dynamic_sampling_trains_as_if_the_step_had_only_the_prompts_with_signal(
    tmp_path, monkeypatch, more
):
    script(monkeypatch, lambda _, copy: "a" * (copy + 1))
    useful = 1, 4, 6, 8  # the first step has only one of these
    records = [e.record() | {"useful": n in useful} for n, e in enumerate(examples_of("smolvlm"))]
    common = f"{SMALL} objective.rewards={__name__}.length_if_useful {more}"
    common += " objective.scale_rewards=batch"
    mixed = write_jsonl(records, tmp_path / "mixed.jsonl")
    chosen = write_jsonl([records[n] for n in useful], tmp_path / "chosen.jsonl")
    row = only_row(tmp_path / "a", f"{common} data.train={mixed} objective.max_resample_times=9")
    expected = only_row(tmp_path / "b", f"{common} data.train={chosen}")
    for name in "train/loss", "train/grad_norm", "train/tokens", "train/entropy":
        assert row[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-6)
    assert row["train/grad_norm"] > 0 and 3 <= row["train/resampled_prompts"] <= 5
    assert row["train/no_signal_share"] == pytest.approx(
        1 - 4 / (4 + row["train/resampled_prompts"])
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(("times", "drawn"), [(1, 4), (9, 5)])
def test_dynamic_sampling_ends_at_its_limit_or_when_the_data_runs_out(tmp_path, times, drawn):
    row = only_row(tmp_path, f"{SMALL} objective.max_resample_times={times}")
    assert (row["train/resampled_prompts"], row["train/no_signal_share"]) == (drawn, 1)
    assert row["train/loss"] == row["train/grad_norm"] == 0


@pytest.mark.slow
def test_a_step_whose_completions_are_all_masked_has_no_signal(tmp_path):
    model = model_that_samples(tmp_path, "a", "b")
    masked = "objective.mask_truncated_completions=true objective.beta=0.1"
    row = only_row(tmp_path, f"{SMALL} {SCORED} {model} {masked}")
    assert row["train/reward_std"] > 0 and row["train/no_signal_share"] == 1
    assert row["train/loss"] == row["train/grad_norm"] == row["train/tokens"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", pytest.param("tp=2 cp=2", marks=pytest.mark.exhaustive)])
def test_the_entropy_of_a_choice_among_three_tokens_is_log_three(tmp_path, layout):
    model = model_that_samples(tmp_path, "a", "b", "c")
    row = only_row(tmp_path, f"{SMALL} {SCORED} {model} {layout}")
    assert row["train/entropy"] == pytest.approx(math.log(3), abs=1e-3)
