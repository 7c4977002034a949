"""GRPO with tools gives TRL's losses and gradient norms, for every family and in every layout."""

import json
import os
from collections import Counter

import datasets
import numpy as np
import pytest
import trl

from nemo_vlm.objectives.runtime.rollouts import RolloutSampler
from nemo_vlm.tools.toolbox import Toolbox
from tests.objectives.test_trl import RECIPE, history
from tests.support.commands import read_metrics
from tests.support.layouts import layout, model_and_data
from tests.support.objectives import by_tokens
from tests.support.processors import qwen_processor
from tests.support.reference import load_model, train
from tests.support.runs import digests, exhaustive_case
from tests.support.tools import (
    Tally,
    call,
    divide,
    look,
    read_jsonl,
    script_turns,
    tool_checkpoint,
    write_prompts,
)

pytestmark = pytest.mark.slow

STEPS, PROMPTS, GROUP, LIMIT = 2, 2, 4, 330
HERE = "tests.support.tools"
TOOLS = f"objective.tools=[{HERE}.look,{HERE}.divide]"


def turns(index, copy):
    """Covers an image result, no call, two rounds, two calls at once and an error."""
    return [
        [[call("look", side=64 + 32 * index)], "red"],
        ["no"],
        [[call("divide", a=index, b=2)], [call("look", side=96)], "two"],
        [[call("look", side=128), call("divide", a=1, b=0)], "It is a square."],
    ][(index + copy) % GROUP]


def counting(index, copy):
    return [*[[call("add", amount=index + copy + 1)]] * (copy % 3), "yes"]


def grpo(folder, source, *overrides, name="run"):
    """Trains with GRPO on scripted turns, and returns each step's loss and gradient norm."""
    model = [f"model.pretrained={source}", "model=auto"] if source else []
    settings = {
        "objective": "grpo",
        "data.train": write_prompts(folder, STEPS * PROMPTS),
        "data.global_batch_size": PROMPTS,
        "trainer.max_steps": STEPS,
        "checkpoint.export": "false",
        "objective.num_generations": GROUP,
        "objective.max_completion_length": LIMIT,
        "objective.rewards": "tests.support.objectives.by_tokens",
    } | dict(override.split("=", 1) for override in overrides)
    return train(folder / name, *model, *(f"{key}={value}" for key, value in settings.items()))


@pytest.fixture
def sampled(tmp_path, monkeypatch):
    """Records the tokens of each round of turns, which is what TRL asks its sampler for."""
    file, sample = tmp_path / "rounds.jsonl", RolloutSampler.sample

    def noting(*arguments):
        groups = sample(*arguments)
        episodes = [each.episode.turns for group in groups.values() for each in group]
        with file.open("a") as out:
            for number in range(max(map(len, episodes))):
                ids = [turns[number].tokens.tolist() for turns in episodes if len(turns) > number]
                print(json.dumps(ids), file=out)
        return groups

    monkeypatch.setattr(RolloutSampler, "sample", noting)
    return file


def trl_history(tmp_path, source, rounds, rewards, settings, **tools):
    """Trains with TRL, which runs its own tool loop on our sampled turns."""
    rounds = iter(read_jsonl(rounds))

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return next(rounds), None, None

        def _tokenize_prompts(self, prompts):
            """Leaves out the pixels that only its sampler reads. TRL fails to split them."""
            return *super()._tokenize_prompts(prompts)[:2], {}

    dataset = datasets.Dataset.from_list(read_jsonl(tmp_path / "prompts.jsonl"))
    recipe = RECIPE | {"max_steps": STEPS, "shuffle_dataset": False} | settings
    recipe |= {"num_generations": GROUP, "max_completion_length": LIMIT}
    with qwen_processor(source, "qwen3_vl") as processor:
        trainer = Replaying(
            load_model(source),
            rewards,
            args=trl.GRPOConfig(
                str(tmp_path), per_device_train_batch_size=PROMPTS * GROUP, **recipe
            ),
            train_dataset=dataset.cast_column("images", datasets.List(datasets.Image())),
            processing_class=processor,
            **tools,
        )
        steps = history(trainer)
    assert next(rounds, None) is None
    return steps, trainer.state.log_history[:STEPS]


def assert_close(actual, expected, tolerance=1e-4):
    for (loss, norm), (their_loss, their_norm) in zip(actual, expected, strict=True):
        assert loss == pytest.approx(their_loss, rel=tolerance, abs=1e-6)
        assert norm == pytest.approx(their_norm, rel=tolerance)


def by_messages(completions, **_):
    """Depends on the roles, calls, texts and images of the messages that a reward gets."""

    def size(content):
        if isinstance(content, str):
            return len(content)
        return sum(
            part["image"].width if "image" in part else len(part["text"]) for part in content
        )

    return [
        sum(size(m["content"]) + len(m["role"] + str(m.get("tool_calls"))) for m in messages) % 11
        for messages in completions
    ]


def totals(environments, prompts, **_):
    lengths = (sum(len(part.get("text") or "") for part in p[-1]["content"]) for p in prompts)
    return [each.total / length for each, length in zip(environments, lengths, strict=True)]


def test_image_results_match_trl_in_fp32_and_bf16(tmp_path, monkeypatch, sampled):
    source = tool_checkpoint("qwen3_vl", tmp_path / "source")
    script_turns(monkeypatch, turns)
    rewards = f"objective.rewards=[tests.support.objectives.by_tokens,{__name__}.by_messages]"
    actual = grpo(tmp_path, source, TOOLS, rewards)
    expected, logs = trl_history(
        tmp_path, source, sampled, [by_tokens, by_messages], {}, tools=[look, divide]
    )
    assert_close(actual, expected)
    for row, log in zip(read_metrics(tmp_path / "run"), logs, strict=True):
        for name in ("reward", "tools/call_frequency", "tools/failure_frequency"):
            assert row[f"train/{name}"] == pytest.approx(log[name]) and log[name]
        assert row["train/answer_length"] == log["completions/mean_length"]
    half = grpo(tmp_path, source, TOOLS, rewards, "trainer.precision=bf16-mixed", name="bf16")
    assert_close(half, expected, tolerance=3e-2)
    assert half != actual

    page = (tmp_path / "run/sampled.html").read_text()
    assert page.count("<img") == PROMPTS * (GROUP + 3) and "division by zero" in page
    assert "&lt;tool_call&gt;" in page and "by_messages" in page
    first = read_jsonl(tmp_path / "run/sampled.jsonl")[0]
    assert [turn["role"] for turn in first["turns"]] == ["assistant", "tool", "assistant"]
    assert first["answer"] == "red"


@pytest.mark.exhaustive
def test_kl_and_the_limit_on_iterations_match_trl(tmp_path, monkeypatch, sampled):
    """The last turns are sampled freely, up to the length limit."""
    source = tool_checkpoint("qwen3_vl", tmp_path / "source")
    script_turns(monkeypatch, lambda index, copy: turns(index, copy)[:-1])
    settings = {"beta": 0.3, "max_tool_calling_iterations": 1, "loss_type": "grpo"}
    actual = grpo(tmp_path, source, TOOLS, *(f"objective.{k}={v}" for k, v in settings.items()))
    expected, _ = trl_history(tmp_path, source, sampled, by_tokens, settings, tools=[look, divide])
    assert_close(actual, expected)


def test_an_environment_matches_trl(tmp_path, monkeypatch, sampled):
    source = tool_checkpoint("qwen3_vl", tmp_path / "source")
    script_turns(monkeypatch, counting)
    overrides = f"objective.environment={HERE}.Tally", f"objective.rewards={__name__}.totals"
    actual = grpo(tmp_path, source, *overrides, "objective.reward_weights=[0.5]")
    settings = {"reward_weights": [0.5]}
    expected, logs = trl_history(
        tmp_path, source, sampled, totals, settings, environment_factory=Tally
    )
    assert_close(actual, expected)
    for row, log in zip(read_metrics(tmp_path / "run"), logs, strict=True):
        assert row["train/reward/Tally"] == pytest.approx(log["rewards/Tally/mean"])


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("gemma4_small", ""),
        exhaustive_case("qwen3_5", ""),
        exhaustive_case("smolvlm", "data.chat_template=with_tools peft=lora"),
        exhaustive_case("qwen2_vl", "data.chat_template=with_tools"),
        exhaustive_case("qwen2_5_vl", "data.chat_template=with_tools"),
        exhaustive_case("qwen3_vl_moe", ""),
        exhaustive_case("qwen3_5_moe", "data.chat_template_kwargs.enable_thinking=false"),
        exhaustive_case("gemma4", "data.chat_template_kwargs.enable_thinking=true"),
        exhaustive_case("gemma4_moe", ""),
        exhaustive_case("perceiver", "data.chat_template=with_tools"),
    ],
)
def test_tokens_are_trained_with_the_probabilities_they_were_sampled_with(
    tmp_path, monkeypatch, family, extra
):
    """`train/entropy` is the mean negative log-probability of the tokens in the training pass."""
    model, source = model_and_data(family)[:3] if family == "perceiver" else (), None
    source = None if model else tool_checkpoint(family, tmp_path / "source")
    script_turns(monkeypatch, turns, log=tmp_path / "chosen.jsonl")
    settings = "trainer.max_steps=1", "objective.max_completion_length=900", *extra.split()
    grpo(tmp_path, source, *model, TOOLS, *settings, "data.global_batch_size=1")
    (row,), chosen = read_metrics(tmp_path / "run"), read_jsonl(tmp_path / "chosen.jsonl")
    assert row["train/entropy"] == pytest.approx(-np.concatenate(chosen).mean(), rel=1e-5)
    assert (row["train/tools/call_frequency"], row["train/cut_off_share"]) == (5 / 4, 0)
    assert row["train/tools/failure_frequency"] == 1 / 5


def both(index, copy):
    return [[call("add", amount=copy), call("zoom", box=[0, 0, 500, 300 + 200 * copy])], "yes"][
        copy == 0 :
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        "tp=2 pp=2",
        "dp=2 peft=lora",
        "dp=3 zero",
        "tp=2 sp cp=2",
        "pp=2 vpp=2",
        "dp=2 ep=2",
    ],
)
def test_a_layout_matches_one_process_and_runs_each_call_once(tmp_path, monkeypatch, settings):
    def noting(self, actor, tools, call, max_tokens):
        with (tmp_path / "calls").open("a") as file:
            print(os.getpid(), file=file)
        return result(self, actor, tools, call, max_tokens)

    family = "qwen3_vl_moe" if "ep" in settings else "qwen3_vl"
    source, result = tool_checkpoint(family, tmp_path / "source"), Toolbox._result
    script_turns(monkeypatch, both)
    common = [f"objective.environment={HERE}.Tally", "objective.tools=zoom"]
    common += ["peft=lora"] * ("lora" in settings)
    expected = grpo(tmp_path, source, *common, name="alone")
    monkeypatch.setattr(Toolbox, "_result", noting)
    assert_close(grpo(tmp_path, source, *common, *layout(settings)), expected)
    by_process = Counter((tmp_path / "calls").read_text().split())
    assert by_process.total() == STEPS * PROMPTS * (GROUP - 1) * 2
    assert len(by_process) == 1 or "dp" in settings
    assert read_metrics(tmp_path / "run")[0]["train/tools/call_frequency"] == 1.5


@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", ["dp=2 pp=2", "tp=2"])
def test_cispo_with_masking_and_lora_matches_one_process(tmp_path, monkeypatch, settings):
    source = tool_checkpoint("qwen3_vl", tmp_path / "source")
    script_turns(monkeypatch, lambda index, copy: [["red", "no", "yes " * 99][(index + copy) % 3]])
    common = (
        *("objective.tools=zoom", "objective.max_completion_length=12", "peft=lora"),
        *("objective.loss_type=cispo", "objective.mask_truncated_completions=true"),
        *("objective.num_iterations=2", "objective.max_resample_times=1"),
    )
    expected = grpo(tmp_path, source, *common, name="alone")
    assert_close(grpo(tmp_path, source, *common, *layout(settings)), expected)
    row = read_metrics(tmp_path / "run")[0]
    assert 0 < row["train/cut_off_share"] < 1 and row["train/grad_norm"] > 0


@pytest.mark.exhaustive
def test_a_run_with_random_observations_resumes_exactly(tmp_path, monkeypatch):
    source = tool_checkpoint("qwen3_vl", tmp_path / "source")
    script_turns(monkeypatch, both, log=tmp_path / "chosen.jsonl")
    common = f"objective.environment={HERE}.RandomTally", "objective.tools=zoom"
    first = grpo(tmp_path, source, *common, "trainer.max_steps=1")
    chosen = np.concatenate(read_jsonl(tmp_path / "chosen.jsonl"))
    assert read_metrics(tmp_path / "run")[0]["train/entropy"] == pytest.approx(-chosen.mean())
    observations = {row["turns"][0]["text"] for row in read_jsonl(tmp_path / "run/sampled.jsonl")}
    assert len(observations) > PROMPTS

    resumed = grpo(tmp_path, source, *common, "objective.tool_timeout=99")
    assert resumed == grpo(tmp_path, source, *common, name="whole") and resumed[:1] == first
    last = f"checkpoints/step-{STEPS}"
    assert digests(tmp_path / "run" / last) == digests(tmp_path / "whole" / last)
