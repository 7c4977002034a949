"""The built-in objectives use only the interface that users' objectives have."""

import ast
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import nemo_vlm.objectives
from nemo_vlm.config.errors import UserError
from nemo_vlm.objectives import DPO, GRPO, SFT, Distillation, Requirements, RolloutSettings
from nemo_vlm.run_folder.identity import identity
from tests.support.commands import read_metrics
from tests.support.config import make_config
from tests.support.objectives import WRONG, write_jsonl
from tests.support.published import tiny_checkpoint
from tests.support.runs import Run, inject_fault, write_data

OBJECTIVES = Path(nemo_vlm.objectives.__file__).parent
SHORT = ("trainer.max_steps=3", "checkpoint.export=false", "optim.lr=null")
SAMPLED = ("objective.num_generations=3", "objective.max_completion_length=12")
REINFORCE = ("objective=custom", "objective._target_=examples.reinforce.Reinforce", *SAMPLED)


class UnchangedDPO(DPO):
    pass


class OwnConstructor(GRPO):
    def __init__(self):
        super().__init__(num_generations=2)


class UnchangedDistillation(Distillation):
    pass


class Prepares(SFT):
    def prepare(self, batch):
        pass


def make_dpo():
    return DPO(beta=0.3)


def custom(name):
    return f"objective._target_={__name__}.{name}"


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """Copies the files of DPO and GRPO outside the package, as `my_dpo` and `my_grpo`."""
    shutil.copy(OBJECTIVES / "dpo.py", tmp_path / "my_dpo.py")
    shutil.copytree(OBJECTIVES / "grpo", tmp_path / "my_grpo")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith(("my_dpo", "my_grpo"))]:
        del sys.modules[name]


def metrics_of(folder, *overrides, pairs=False):
    write_data(folder / "data")
    for file in (folder / "data").glob("*.jsonl") if pairs else ():
        records = map(json.loads, file.read_text().splitlines())
        write_jsonl([record | {"rejected_response": WRONG[0]} for record in records], file)
    run = Run(folder, *SHORT, *overrides, dropout=False)
    run.finish()
    return run.outcome()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "target", "settings"),
    [
        ("dpo", "my_dpo.DPO", ["objective.beta=0.5", "objective.sft_weight=0.1"]),
        (
            "grpo",
            "my_grpo.objective.GRPO",
            [
                *SAMPLED,
                *("objective.beta=0.1", "objective.num_iterations=2"),
                "objective.rewards=[token_f1,tests.support.objectives.by_tokens]",
            ],
        ),
    ],
)
def test_a_copy_outside_the_package_trains_identically(tmp_path, copies, name, target, settings):
    pairs, copied = name == "dpo", ("objective=custom", f"objective._target_={target}")
    built_in = metrics_of(tmp_path / "a", f"objective={name}", *settings, pairs=pairs)
    assert metrics_of(tmp_path / "b", *copied, *settings, pairs=pairs) == built_in
    assert all(row["train/grad_norm"] > 0 for row in built_in[0])


def test_an_unchanged_subclass_of_dpo_gets_pairs_and_dpos_defaults(tmp_path):
    built_in = make_config(tmp_path, "objective=dpo")
    subclass = make_config(tmp_path, f"objective._target_={__name__}.UnchangedDPO")
    assert (subclass.data, subclass.optim) == (built_in.data, built_in.optim)
    assert (subclass.data.holds, subclass.reference) == ("pairs", "log_probs")


def test_the_built_in_objectives_do_not_import_the_runtime():
    files = [
        *(OBJECTIVES / f"{name}.py" for name in ("dpo", "kto", "orpo", "distillation")),
        *OBJECTIVES.glob("grpo/*.py"),
    ]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert "nemo_vlm.objectives.base" in imported
    private = ("nemo_vlm.objectives.runtime", "nemo_vlm.training", "nemo_vlm.models")
    assert not [name for name in imported if name.startswith(private)]


def test_no_code_outside_objectives_names_an_objective():
    names = re.compile(r"dpo|kto|orpo|grpo|distill|DPO|KTO|ORPO|GRPO|Distillation")
    mentions = []
    for file in OBJECTIVES.parent.rglob("*.py"):
        if OBJECTIVES in file.parents or file.name in ("migrations.py", "other_tools.py"):
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            text = getattr(node, "id", None) or getattr(node, "value", None)
            if isinstance(text, str) and names.fullmatch(text):
                mentions.append(f"{file.name}:{node.lineno}")
    assert not mentions


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_objectives_state_survives_a_resume_and_a_repeated_step(tmp_path):
    settings = (*REINFORCE, "trainer.max_steps=4", "checkpoint.export=false")
    uninterrupted, broken = (Run(tmp_path / name, *settings, dropout=False) for name in "ab")
    uninterrupted.finish()
    assert broken.attempt(inject_fault("Fail", step=3)).code != 0
    assert "ran out of memory" in "".join(broken.finish(inject_fault("ExhaustOnce", step=3))[1:])
    baselines = uninterrupted.column("train/baseline")
    assert 0 < baselines[0] < baselines[1]
    assert broken.column("train/baseline") == pytest.approx(baselines, rel=1e-6)
    assert broken.column("train/loss") == pytest.approx(
        uninterrupted.column("train/loss"), rel=1e-4
    )
    assert "val/reward" in read_metrics(uninterrupted.path)[-1]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_objective_with_state_is_the_same_under_data_parallelism(tmp_path):
    settings = (*REINFORCE, "trainer.max_steps=3", "checkpoint.export=false")
    one, two = (Run(tmp_path / str(n), *settings, devices=n, dropout=False) for n in (1, 2))
    for run in one, two:
        run.finish()
    for name in ("train/baseline", "train/loss", "train/grad_norm"):
        assert two.column(name) == pytest.approx(one.column(name), rel=1e-4)


def test_the_constructors_take_the_config_keys_and_check_them():
    assert GRPO(rewards="anls", beta=0.1).requirements().reference == "token"
    assert DPO(loss_type="simpo").requirements() == Requirements(records="pairs")
    assert Distillation(teacher="a/b", on_policy=True).beta == 1
    with pytest.raises(UserError, match=r"objective\.beta must be above 0"):
        DPO(beta=0)


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ({"records": "prompts"}, "needs rollouts"),
        ({"rollouts": RolloutSettings()}, 'rollouts need records="prompts"'),
        ({"records": "pair"}, "conversations, pairs, feedback or prompts"),
        ({"reference": True}, "token, sequence or None"),
    ],
)
def test_contradictory_requirements_are_an_error(needs, message):
    with pytest.raises(UserError, match=message):
        Requirements(**needs)


@pytest.mark.parametrize(
    ("command", "overrides", "message"),
    [
        ("train", [custom("UnchangedDPO"), "objective.loss_type=hindge"], "cannot be 'hindge'"),
        (
            "train",
            ["objective.beta=0.1"],
            "belongs to objective=dpo or kto or orpo or grpo or distill",
        ),
        ("evaluate", [custom("UnchangedDPO")], "Set objective=sft"),
        ("evaluate", [custom("Prepares")], "Set objective=sft"),
    ],
)
def test_a_setting_that_the_objective_cannot_follow_is_an_error(
    tmp_path, command, overrides, message
):
    with pytest.raises(UserError, match=message):
        make_config(tmp_path, "model=perceiver_tiny", *overrides, command=command)


def test_a_teacher_that_is_not_text_is_an_error(tmp_path):
    (file := tmp_path / "a.yaml").write_text("objective: {type: distill, teacher: [a]}")
    with pytest.raises(UserError, match=r"objective\.teacher must be text"):
        make_config(tmp_path, f"experiment={file}")


def test_an_objective_from_a_factory_keeps_its_requirements(tmp_path):
    assert make_config(tmp_path, custom("make_dpo")).data.holds == "pairs"


def test_a_subclass_with_its_own_constructor_can_be_verified(tmp_path):
    objective = make_config(tmp_path, custom("OwnConstructor")).objective.for_verification()
    assert objective.requirements.rollouts.num_generations == 2


def test_a_custom_objectives_teacher_may_move_between_restarts(tmp_path):
    student = ("model=auto", f"model.pretrained={tiny_checkpoint('smolvlm', tmp_path / 'a')}")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, moved = (
        make_config(
            tmp_path,
            *student,
            custom("UnchangedDistillation"),
            f"objective.teacher={tmp_path / name}",
        )
        for name in "ab"
    )
    assert identity(first, {}) == identity(moved, {})


@pytest.mark.slow
def test_the_summary_says_that_gradient_checkpointing_is_on(tmp_path):
    run = Run(tmp_path, "trainer.max_steps=1", "model.decoder.recompute_granularity=full")
    assert "gradient checkpointing, full in the decoder" in run.finish().out
