import math
from types import SimpleNamespace

import numpy as np
import pytest

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.objective import GRPOConfig
from nemo_vlm.objectives.rewards import Group, Rewards
from nemo_vlm.objectives.rollout import advantages


def group(texts, truth=None, line=1, **columns):
    fields = {"prompt": [{"role": "user", "content": "Q"}], "columns": columns}
    prompt = SimpleNamespace(reference=truth, fields=fields)
    return Group(f"train.jsonl:{line}", prompt, texts, [[len(text)] for text in texts])


@pytest.mark.parametrize(
    ("name", "settings", "truth", "expected"),
    [
        ("exact_match", {}, "Left", {"left.": 1, "<think>right</think> left": 1, "": 0, "no": 0}),
        ("exact_match", {}, "<answer>B</answer>", {"So <answer> b </answer>": 1, "So B": 0}),
        ("number", {}, "1,200", {"It is 1200.0.": 1, "3, then 1.2e3": 1, "-1200": 0, "many": 0}),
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
def test_a_built_in_reward(name, settings, truth, expected):
    found = Rewards(GRPOConfig(rewards=(name,), **settings))([group(list(expected), truth)])
    assert found[0, :, 0].tolist() == pytest.approx(list(expected.values()), nan_ok=True)


def as_in_trl(prompts, completions, completion_ids, level, **columns):
    assert prompts[0] == [{"role": "user", "content": "Q"}] and columns == {"task": ["a"] * 4}
    assert completions[1] == [{"role": "assistant", "content": "xx"}]
    return [n and np.float32(n * ids[0]) for n, ids in zip(level, completion_ids, strict=True)]


def raises(line):
    return [1 / (number - 2) for number in line]


def gives_nan(line):
    return [math.nan if number == 2 else 0 for number in line]


def gives_text(line):
    return ["1" if number == 2 else 0 for number in line]


def gives_one(line):
    return [0]


def own(name):
    return Rewards(GRPOConfig(rewards=(f"{__name__}.{name}",)))


def test_a_users_reward_gets_trls_arguments_and_none_for_a_missing_column():
    found = own("as_in_trl")([group(["x", "xx"], task="a", level=3), group(["", "y"], task="a")])
    assert found.ravel().tolist() == pytest.approx([3, 6, math.nan, math.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("raises", "raises raised ZeroDivisionError.* on train.jsonl:2. "),
        ("gives_nan", "gives_nan returned nan on train.jsonl:2"),
        ("gives_text", "gives_text returned '1' on train.jsonl:2"),
        ("gives_one", "gives_one returned 1 values for 6 completions"),
        ("absent", "absent cannot be imported"),
    ],
)
def test_a_faulty_reward_is_named_with_its_sample(name, cause):
    groups = [group(["a", "b"], None, n) for n in (1, 2, 3)]
    for number, each in enumerate(groups, start=1):
        each.prompt.fields["columns"]["line"] = number
    with pytest.raises(UserError, match=cause):
        own(name)(groups)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_rewards_and_those_that_do_not_apply_have_no_advantage(scale):
    rewards = np.array([[0.1] * 3, [np.nan] * 3, [np.nan, 2, np.nan], [1, np.nan, 3]])
    deviation = {"group": 2**0.5, "batch": np.nanstd(rewards, ddof=1), "none": 1 - 1e-4}[scale]
    found = advantages(rewards, scale)
    assert not found[:3].any()
    assert found[3] == pytest.approx(np.array([-1, 0, 1]) / (deviation + 1e-4))
