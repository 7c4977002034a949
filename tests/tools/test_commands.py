"""Validation, evaluation and generation call tools too."""

import re
from pathlib import Path

import pytest

from tests.support.commands import read_metrics, run_command
from tests.support.objectives import write_jsonl
from tests.support.runs import Run
from tests.support.tools import Tally, call, read_jsonl, script_turns, write_prompts

pytestmark = pytest.mark.slow


def zooming(index, copy):
    return [*[[call("zoom", box=[0, 0, 500, 500])]] * ((index + copy + 1) % 3), "a"]


@pytest.mark.exhaustive
def test_a_run_validates_evaluates_and_generates_with_zoom(tmp_path, monkeypatch):
    prompts = write_prompts(tmp_path, 7)
    with monkeypatch.context() as patch:
        script_turns(patch, zooming)
        run = Run(tmp_path, "objective=grpo", "objective.tools=[zoom]", dropout=False)
        run.finish(
            *(f"data.train={prompts}", f"data.val={prompts}", "trainer.max_steps=1"),
            *("objective.num_generations=2", "generation.max_new_tokens=null"),
        )
        row = read_metrics(run.path)[-1]
        assert (row["val/tools/call_frequency"], row["val/reward"]) == (1, 1)
        assert "[image of" in (run.path / "answers.html").read_text()

        common = f"model.pretrained={run.path}", f"cache_dir={tmp_path / 'cache'}"
        data = f"data.val={prompts}", "data.global_batch_size=2", "data.num_workers=0"
        scored = tmp_path / "scored"
        result = run_command(
            "evaluate", *common, *data, f"run_dir={scored}", "objective.tools=zoom"
        )
        assert result.code == 0, result.err
        rows = read_jsonl(scored / "predictions.jsonl")
        assert [len(row["turns"]) for row in rows] == [3, 5, 1, 3, 5, 1, 3]
        assert all(row["right"] for row in rows)
        assert (scored / "answers.html").read_text().count("<img") == 7 + 7

        out, tools = tmp_path / "out.jsonl", "generation.tools=[zoom]"
        result = run_command("generate", *common, *data, tools, f"out={out}")
        assert result.code == 0, result.err
        assert [row["messages"][-1]["content"] for row in read_jsonl(out)] == ["a"] * 7

        question = f"image={tmp_path / '0.png'}", "prompt=What?"
        assert run_command("generate", *common, *question, "objective.tools=[zoom]").out == "a\n"
    result = run_command("generate", *common, *question, "generation.max_new_tokens=2")
    assert "trained with tools" in result.err and "generation.tools=[zoom]" in result.err


class Screen(Tally):
    """Starts with a picture, and fails to start for one record."""

    def reset(self, number, images):
        assert images[0].size == (70 + number, 64)
        self.total = 1 // (number - 1)
        return [{"type": "image", "image": images[0].rotate(90)}]


def test_an_environment_that_does_not_start_makes_a_bad_sample(tmp_path, monkeypatch):
    script_turns(monkeypatch, lambda _, copy: [[call("add", amount=copy)], "a"])
    records = read_jsonl(write_prompts(tmp_path, 3))
    prompts = write_jsonl([record | {"solution": None} for record in records], tmp_path / "p.jsonl")
    run = Run(tmp_path, "objective=grpo", f"objective.environment={__name__}.Screen", dropout=False)
    run.finish(
        *(f"data.train={prompts}", "data.val=[]", "trainer.max_steps=1"),
        *("objective.num_generations=2", "data.max_bad_fraction=0.5"),
    )
    (skipped,) = read_jsonl(run.path / "skipped.jsonl")
    assert skipped["line"] == 2 and "did not start: ZeroDivisionError" in skipped["cause"]
    assert [row["reward"] for row in read_jsonl(run.path / "sampled.jsonl")] == [-1, 0, 1, 2]
    assert run.column("train/grad_norm")[0] > 0


def test_the_environment_in_the_docs_runs_on_records_with_no_prompt(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/tools.md").read_text()
    source = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    (tmp_path / "docs_tools.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    script_turns(monkeypatch, lambda _, copy: [[call("add", amount=copy)], "a"])
    targets = write_jsonl([{"target": 1}, {"target": 2}], tmp_path / "targets.jsonl")
    run = Run(tmp_path, "objective=grpo", "objective.environment=docs_tools.Counter", dropout=False)
    run.finish(
        *(f"data.train={targets}", "data.val=[]", "trainer.max_steps=1", "data.prompt=Go."),
        *("objective.num_generations=3", "objective.tools=docs_tools.read_text"),
    )
    assert [row["reward"] for row in read_jsonl(run.path / "sampled.jsonl")] == [0, 1, 0, 0, 0, 1]
