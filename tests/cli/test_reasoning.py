"""Scores, rewards and bulk generation when the prompt ends with an opening `<think>`."""

import json

import pytest

from tests.support import records as r
from tests.support.answers import script
from tests.support.chat_templates import QWEN
from tests.support.commands import read_metrics, run_command
from tests.support.published import tiny_checkpoint

pytestmark = pytest.mark.slow

THOUGHT = "I see 5 on the left, and more on the right. " * 3
COMPLETION = f"{THOUGHT}\n</think>\n\n<answer>5</answer>"


@pytest.fixture
def run(tmp_path, monkeypatch):
    script(monkeypatch, lambda *_: COMPLETION)
    source = tiny_checkpoint("qwen3_vl", tmp_path / "source")
    (tmp_path / "template.jinja").write_text(QWEN)
    r.write_lines(tmp_path / "a.jsonl", [{"question": "How many pegs?", "answer": "5"}])
    model = f"model.pretrained={source}", "data.chat_template=template.jinja", "data.num_workers=0"

    def command(name, *overrides):
        result = run_command(name, *model, f"cache_dir={tmp_path}/cache", *overrides, cwd=tmp_path)
        assert result.code == 0, result.err

    return command


@pytest.mark.parametrize(("limit", "score"), [("null", 1), (30, 0)])
def test_evaluate_allows_tokens_for_reasoning_and_scores_only_the_answer(
    run, tmp_path, limit, score
):
    run("evaluate", "data.val=a.jsonl", "run_dir=out", f"generation.max_new_tokens={limit}")
    (metrics,) = read_metrics(tmp_path / "out")
    assert (metrics["val/exact_match"], metrics["val/number"]) == (score, score)
    assert metrics["val/cut_off"] == 1 - score


@pytest.mark.exhaustive
@pytest.mark.parametrize(("limit", "reward"), [(200, 1), (30, 0)])
def test_rewards_include_the_prompts_think_tag_and_reject_unfinished_reasoning(
    run, tmp_path, limit, reward
):
    settings = ["objective.rewards=[format,number]", f"objective.max_completion_length={limit}"]
    settings += [r"objective.pattern=<think>.*</think>\s*<answer>.*</answer>", "logger=none"]
    run("train", "model=auto", "objective=grpo", "data.train=a.jsonl", "run_dir=out", *settings)
    (metrics,) = read_metrics(tmp_path / "out")
    assert (metrics["train/reward/format"], metrics["train/reward/number"]) == (reward, reward)


def test_unfinished_reasoning_is_stored_as_reasoning_and_not_trained_on(run, tmp_path):
    run("generate", "data.val=a.jsonl", "out=answers.jsonl", "generation.max_new_tokens=30")
    (record,) = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    answer = record["messages"][-1]
    assert not answer["content"] and THOUGHT.startswith(answer["reasoning_content"] or "none")
    data = "data.train=answers.jsonl", "data.ignore=[cut_off]"
    with pytest.raises(AssertionError, match="an answer has only reasoning"):
        run("train", "model=auto", *data, "run_dir=taught", "logger=none")
