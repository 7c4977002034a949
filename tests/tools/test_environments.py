"""Each rollout's environment is its own, whatever the others do and wherever it runs."""

import random
import threading

import pytest

from tests.support.objectives import write_jsonl
from tests.support.runs import Run
from tests.support.tools import Tally, call, read_jsonl, script_turns, write_prompts

pytestmark = pytest.mark.slow


def train(folder, environment, prompts, *overrides, devices=1):
    """Runs one step, and returns the command's result and the rollouts that it wrote."""
    settings = "objective=grpo", f"objective.environment={__name__}.{environment}"
    run = Run(folder, *settings, devices=devices, dropout=False)
    result = run.finish(
        *(f"data.train={prompts}", "data.val=[]", "trainer.max_steps=1", "checkpoint.export=false"),
        *("objective.num_generations=2", *overrides),
    )
    return result, read_jsonl(run.path / "sampled.jsonl")


class Painter(Tally):
    """Changes the columns that it gets, and describes them as they were."""

    def reset(self, images, moves, solution):
        self.total, seen = 0, f"{images[0].getextrema()} {moves} {solution}"
        images[0].paste("red", (0, 0, *images[0].size))
        moves.pop()
        return seen


def test_an_environment_gets_its_own_copy_of_the_record(tmp_path, monkeypatch):
    script_turns(monkeypatch, lambda *_: ["a"])
    (record,) = read_jsonl(write_prompts(tmp_path, 1))
    record |= {"moves": [1, 2], "solution": "[0, 0, 35, 32]"}
    prompts = write_jsonl([record], tmp_path / "moves.jsonl")
    _, rows = train(tmp_path, "Painter", prompts, "data.box_units=pixels")
    first, second = (row["turns"][0]["text"] for row in rows)
    assert first == second and first.endswith("[1, 2] [0, 0, 500, 500]")


class Lottery(Tally):
    def reset(self):
        self.total = random.randrange(10**6)
        return str(self.total)


def test_random_tasks_are_distinct_and_the_same_under_data_parallelism(tmp_path, monkeypatch):
    script_turns(monkeypatch, lambda *_: ["a"])
    prompts = write_prompts(tmp_path, 2)
    alone, parallel = (
        [
            row["turns"][0]["text"]
            for row in train(tmp_path / str(n), "Lottery", prompts, devices=n)[1]
        ]
        for n in (1, 2)
    )
    assert len(set(parallel)) == 4 and parallel == alone


class Stuck(Tally):
    """After a call that hangs, its database belongs to a thread that has been left behind."""

    def wait(self) -> str:
        """Waits."""
        threading.Event().wait()


@pytest.mark.exhaustive
def test_a_call_that_hangs_does_not_stop_the_run_through_get_reward(tmp_path, monkeypatch):
    script_turns(
        monkeypatch, lambda _, copy: [[call("add", amount=copy) if copy else call("wait")], "a"]
    )
    settings = "objective.tool_timeout=0.5", "objective.num_generations=3"
    result, rows = train(tmp_path, "Stuck", write_prompts(tmp_path, 1), *settings)
    assert [row.get("reward") for row in rows] == [None, 1, 2]
    assert "Stuck.get_reward failed" in result.out + result.err
