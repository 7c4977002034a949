"""The built-in rewards, and user-defined ones in TRL's, ms-swift's and verl's forms."""

import asyncio
import math

import numpy as np
import pytest

from nemo_vlm.config.errors import UserError
from nemo_vlm.data.formats.reader import RecordReader
from nemo_vlm.data.media.files import MediaFiles
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.evaluation.examples import ScoredExample
from nemo_vlm.evaluation.metrics import aggregate_scores
from nemo_vlm.objectives import GRPO
from nemo_vlm.objectives.grpo.advantages import advantages
from nemo_vlm.objectives.grpo.reward_spec import BUILT_IN_REWARDS
from nemo_vlm.objectives.rollout import Rollout
from tests.support import records as r
from tests.support.commands import RunningCommand
from tests.support.config import make_config

TURNS = [{"role": "user", "content": "Q"}]


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    """Returns a rollout of these completions for one record, read as a run would read it."""
    folder = tmp_path_factory.mktemp("rewards")
    r.noise(24, 16).save(folder / "a.png")
    data = make_config(folder, "objective=grpo").data
    reader, plain_text = RecordReader(data, MediaFiles(data), folder), r.encoder().plain_text

    def make(texts, line=1, **record):
        read = reader.read({"prompt": "Q", "line": line} | record)
        truth, ids = plain_text(read.true_answer) or None, [[len(text)] for text in texts]
        return Rollout(
            read, truth, f"train.jsonl:{line}", texts, texts, ids, [False] * len(ids), plain_text
        )

    return make


def values(entry, *groups, **settings):
    return GRPO(rewards=(entry,), **settings).reward_functions(groups).rewards.ravel().tolist()


def user_reward(name, **arguments):
    return {"_target_": f"{__name__}.{name}", **arguments}


@pytest.mark.parametrize(
    ("name", "settings", "truth", "expected"),
    [
        ("exact_match", {}, "Left", {"left.": 1, "<think>right</think> left": 1, "": 0, "no": 0}),
        ("exact_match", {}, "<answer>B</answer>", {"So <answer> b </answer>": 1, "So B": 0}),
        ("exact_match", {}, "48", {r"So $\boxed{48}$.": 1, r"\boxed{4}8": 0}),
        ("number", {}, "1,200", {"It is 1200.0.": 1, "3, then 1.2e3": 1, "-1200": 0, "many": 0}),
        ("number", {}, r"\frac{1}{2}", {r"\frac{7}{2}": 0, "0.5": 1, "<think>It is 0.5": 0}),
        ("number", {"tolerance": 0.05}, ".5", {"0.52": 1, "0.53": 0}),
        ("number", {}, "none", {"3": math.nan}),
        ("format", {"pattern": "<a>.*</a>"}, None, {"<a>1\n2</a>": 1, "<a>1</a>!": 0}),
        (
            "json_fields",
            {},
            '{"a": 1, "b": 2}',
            {'{"b": 2.0, "a": 1}': 1, '{"a": 1}': 2 / 3, "a": 0},
        ),
        ("box_overlap", {}, "[0, 0, 10, 10]", {"(0,0),(10,5)": 0.5, "[0,0,10,10] [1,1,2,2]": 0.5}),
    ],
)
def test_built_in_rewards_give_the_expected_values(group, name, settings, truth, expected):
    actual = values(name, group(list(expected), solution=truth), **settings)
    assert actual == pytest.approx(list(expected.values()), nan_ok=True)


def test_any_accepted_answer_is_rewarded(group):
    answers = ["Norvale Ltd", "Norvale Ltd", "Norvale"]
    assert values("exact_match", group(["Norvale", "Nor"], answers=answers)) == [1, 0]


def test_a_reward_equals_the_metric_of_the_same_name(group):
    cases = [
        group(["<answer>3</answer>", "3.1", "three"], answers=["3"] * 8 + ["three"] * 2),
        group([r"\boxed{B}", "red"], prompt="Which?\nA. red\nB. blue", answer="B"),
        group(['{"a": 1}', "no"], answer='{"a": 1, "b": 2}'),
        group(["[0, 0, 9, 8]", "[0, 0, 2, 2]"], prompt="Where?", answer="[0, 0, 9, 9]"),
    ]
    compared = set()
    for case in cases:
        for place, text in enumerate(case.answers):
            answer = Answer(0, text, case.ground_truth, False)
            scores = aggregate_scores(
                [ScoredExample.from_conversation(lambda case=case: case.conversation, answer).terms]
            )
            for name in scores.keys() & set(BUILT_IN_REWARDS):
                assert values(name, case)[place] == scores[name]
                compared.add(name)
    assert compared == set(BUILT_IN_REWARDS) - {"format", "json_fields", "soft_overlong"}


def as_in_trl(prompts, completions, completion_ids, level, task):
    assert prompts[0] == TURNS and task == ["a"] * 4
    assert completions[1] == [{"role": "assistant", "content": "xx"}]
    return [n and np.float32(n * ids[0]) for n, ids in zip(level, completion_ids, strict=True)]


def test_a_users_reward_gets_trls_arguments_and_none_for_a_missing_column(group):
    groups = [group(["x", "xx"], prompt=TURNS, task="a", level=3)]
    groups.append(group(["", "y"], prompt=TURNS, task="a"))
    actual = values(user_reward("as_in_trl"), *groups)
    assert actual == pytest.approx([3, 6, math.nan, math.nan], nan_ok=True)


def length(completions, **_):
    return [len(completion) for completion in completions]


def reads_content(completions, **_):
    return [len(completion[0]["content"]) for completion in completions]


def as_in_swift(completions, solution, **_):
    return [truth in text for text, truth in zip(completions, solution, strict=True)]


def as_in_verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": (solution_str == ground_truth) * extra_info["weight"]}


def width(image, **_):
    return [item.width for item in image]


def capitals(GT_Count, **_):
    return GT_Count


async def awaited(completions, **_):
    await asyncio.sleep(0)
    return [7] * len(completions)


def scaled(completions, by, **_):
    return [by] * len(completions)


class Scaled:
    def __init__(self, by):
        self.by = by

    async def __call__(self, completions, **_):
        return scaled(completions, self.by)


VERL = {"data_source": "mine", "reward_model": {"ground_truth": "3"}, "extra_info": {"weight": 2}}


@pytest.mark.parametrize(
    ("entry", "record", "expected"),
    [
        (user_reward("length"), {}, [1, 4]),
        (user_reward("reads_content"), {}, [1, 4]),
        (user_reward("reads_content"), {"prompt": TURNS}, [1, 4]),
        (user_reward("as_in_swift"), {"prompt": TURNS, "solution": "3"}, [1, 0]),
        (user_reward("as_in_swift"), {"answer": "four"}, [0, 1]),
        (user_reward("as_in_verl"), {"prompt": TURNS, **VERL}, [2, 0]),
        (user_reward("width"), {"image": "a.png"}, [24, 24]),
        (user_reward("width"), {"images": ["a.png"]}, [24, 24]),
        (user_reward("capitals"), {"GT_Count": 3}, [3, 3]),
        (user_reward("awaited"), {}, [7, 7]),
        (user_reward("scaled", by=5), {}, [5, 5]),
        (user_reward("Scaled", by=6), {}, [6, 6]),
    ],
)
def test_user_rewards_work_in_each_form(group, entry, record, expected):
    assert values(entry, group(["3", "four"], **record)) == expected


class Meets:
    """An async reward that finishes only once a second one has started."""

    waiting = 0

    async def __call__(self, completions):
        Meets.waiting += 1
        for _ in range(30_000):
            if Meets.waiting < 2:
                await asyncio.sleep(0.001)
        return [Meets.waiting] * len(completions)


def test_async_rewards_run_concurrently(group):
    rewards = GRPO(
        rewards=(user_reward("Meets", _name_="a"), user_reward("Meets", _name_="b"))
    ).reward_functions
    assert rewards([group(["x"])]).rewards.tolist() == [[[2, 2]]]


def test_async_rewards_work_in_a_fork_of_a_process_that_has_used_them(group):
    def score():
        assert values(user_reward("awaited"), group(["x"])) == [7]

    score()
    assert RunningCommand(score, []).wait(timeout=60).code == 0


def misspelt(completions, soluton, **_):
    return soluton


def as_in_easyr1(reward_inputs, format_weight=0.1):
    return reward_inputs


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (user_reward("misspelt"), "takes soluton, which no record has. Did you mean solution"),
        (user_reward("scaled"), "takes by, which no record has"),
        (user_reward("width"), "takes image, which no record has"),
        (user_reward("Scaled", buy=1), "cannot be built"),
        (user_reward("gives_one", by=1), "cannot be built"),
        (user_reward("as_in_easyr1"), "EasyR1's form"),
        (user_reward("absent"), "absent cannot be imported"),
    ],
)
def test_a_reward_with_unknown_arguments_is_rejected_before_training(entry, cause):
    with pytest.raises(UserError, match=cause):
        GRPO(rewards=(entry,)).check_columns(["prompt", "solution"])


def raises(line):
    return [1 / (number - 2) for number in line]


def gives_nan(line):
    return [math.nan if number == 2 else 0 for number in line]


def gives_text(line):
    return ["1" if number == 2 else 0 for number in line]


def gives_one(line):
    return [0]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("raises", "raises raised ZeroDivisionError.* on train.jsonl:2. "),
        ("gives_nan", "gives_nan returned nan on train.jsonl:2"),
        ("gives_text", "gives_text returned '1' on train.jsonl:2"),
        ("gives_one", "gives_one returned 1 values for 6 completions"),
    ],
)
def test_the_error_of_a_faulty_reward_names_the_sample(group, name, cause):
    with pytest.raises(UserError, match=cause):
        values(f"{__name__}.{name}", *(group(["a", "b"], line) for line in (1, 2, 3)))


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_or_none_rewards_give_zero_advantage(scale):
    rewards = np.array([[0.1] * 3, [np.nan] * 3, [np.nan, 2, np.nan], [1, np.nan, 3]])
    deviation = {"group": 2**0.5, "batch": np.nanstd(rewards, ddof=1), "none": 1 - 1e-4}[scale]
    actual = advantages(rewards, scale)
    assert not actual[:3].any()
    assert actual[3] == pytest.approx(np.array([-1, 0, 1]) / (deviation + 1e-4))
