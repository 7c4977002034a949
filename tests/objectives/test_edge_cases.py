"""Steps with little or nothing to learn from, and invalid objective settings."""

import math
from importlib import import_module

import pytest
import torch
from safetensors.torch import save_file

from nemo_vlm.config.errors import UserError
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.objectives import ORPO
from tests.support.commands import read_metrics, run_command
from tests.support.config import make_config
from tests.support.layouts import examples_of, layout, model_and_data, tiny_config
from tests.support.objectives import write_jsonl
from tests.support.published import tiny_checkpoint
from tests.support.reference import read_tensors

GRPO = "objective=grpo objective.num_generations=3 objective.max_completion_length=4"


def train(tmp_path, settings):
    common = layout(f"logger=none trainer.max_steps=1 checkpoint.export=false {settings}")
    return run_command("train", *model_and_data("smolvlm"), *common, f"run_dir={tmp_path}/run")


def only_row(tmp_path, settings):
    result = train(tmp_path, settings)
    assert result.code == 0, result.err
    (row,) = read_metrics(tmp_path / "run")
    return row


def model_that_samples(tmp_path, *tokens):
    """Writes a model that samples only these tokens, uniformly, and returns its override."""
    folder = tiny_checkpoint("smolvlm", tmp_path / "model")
    tensors, tokenizer = (
        read_tensors(folder),
        SampleEncoder(tiny_config(tmp_path, "smolvlm")).tokenizer,
    )
    for name, tensor in tensors.items():
        if name.endswith("embed_tokens.weight"):
            tensor[:, 0] = 100
        elif name == "lm_head.weight":
            tensor.zero_()[torch.tensor(list(map(tokenizer.token_id, tokens))), 0] = 5
    save_file(tensors, folder / "model.safetensors")
    return f"model.pretrained={folder}"


def length(completions):
    return [len(answer["content"]) for (answer,) in completions]


def fails(completions):
    raise KeyError("solution")


@pytest.mark.slow
def test_identical_chosen_and_rejected_give_no_gradient_and_a_warning(tmp_path):
    records = [example.record() for example in examples_of("smolvlm")]
    same = [record | {"rejected": record["messages"][-1]["content"]} for record in records]
    result = train(tmp_path, f"objective=dpo data.train={write_jsonl(same, tmp_path / 'a.jsonl')}")
    (row,) = read_metrics(tmp_path / "run")
    assert row["train/loss"] == pytest.approx(math.log(2)) and row["train/grad_norm"] < 1e-5
    assert "are the same" in result.err


def test_orpo_stays_finite_when_the_model_is_certain_of_an_answer():
    log_probs = torch.tensor([[0.0, 0.0], [0.0, 0.0], [-300.0, -300.0]], requires_grad=True)
    for pair in [0, 1], [0, 2], [2, 0]:
        (loss := ORPO().sums(None, log_probs[pair])["loss"]).backward()
        assert loss.isfinite() and log_probs.grad.isfinite().all()


@pytest.mark.slow
def test_empty_answers_with_equal_rewards_are_counted_but_skip_the_forward_pass(tmp_path):
    row = only_row(
        tmp_path, f"{GRPO} dp=2 pp=2 {model_that_samples(tmp_path, '<end_of_utterance>')}"
    )
    assert (row["train/answer_length"], row["train/no_signal_share"]) == (1, 1)
    assert row["train/loss"] == row["train/grad_norm"] == row["train/tokens"] == 0


@pytest.mark.slow
def test_an_image_token_is_never_sampled_and_a_cut_off_answer_trains(tmp_path):
    model = model_that_samples(tmp_path, "<image>", "a")
    row = only_row(tmp_path, f"{GRPO} {model} objective.rewards={__name__}.length objective.beta=1")
    assert (row["train/reward/length"], row["train/cut_off_share"]) == (4, 1)  # so only "aaaa"
    assert row["train/tokens"] > 0 and math.isfinite(row["train/grad_norm"])


@pytest.mark.slow
def test_a_reward_that_raises_stops_every_rank_with_one_message(tmp_path):
    result = train(tmp_path, f"{GRPO} dp=2 objective.rewards={__name__}.fails")
    assert result.code and "Traceback" not in result.err
    assert result.err.count("fails raised KeyError: 'solution' on ") == 1
    assert "train.jsonl:" in result.err


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (
            "objective=dpo objective.label_smoothing=0.1",
            "nothing without objective.loss_type=robust",
        ),
        ("objective=dpo objective.beta=0", "must be above 0"),
        ("objective=dpo objective.num_generations=4", "no setting objective.num_generations"),
        ("objective=dpo peft=lora peft.dropout=0.1", "dropout"),
        ("objective=grpo objective.rewards=exact_mach", "Did you mean exact_match?"),
        ("objective=grpo objective.rewards=format", "objective.pattern"),
        ("objective=grpo objective.rewards=format objective.pattern=(", "not a regular expression"),
        ("objective=grpo objective.reward_weights=[1,-2]", "a number for each of the 1 rewards"),
        ("objective=grpo objective.num_generations=1", "2 or more"),
        ("objective=grpo checkpoint.keep_best=val/loss", "val/reward"),
        ("objective=kto data.global_batch_size=1", "2 or more"),
        ("objective=kto objective.undesirable_weight=0", "must be above 0"),
        ("objective=orpo objective.beta=0", "must be above 0"),
        ("objective=distill", "objective.teacher is not set"),
        ("objective=distill objective.teacher=./absent", "objective.teacher: There is no folder"),
    ],
)
def test_invalid_objective_settings_are_rejected(tmp_path, overrides, cause):
    with pytest.raises(UserError) as error:
        make_config(tmp_path, *overrides.split())
    assert cause in str(error.value)


def test_a_teacher_with_different_image_tokens_is_rejected(tmp_path):
    teacher = tiny_checkpoint("qwen2_vl", tmp_path / "teacher")
    with pytest.raises(UserError, match="cuts images into other tokens"):
        tiny_config(tmp_path, "qwen3_vl", f"objective=distill objective.teacher={teacher}")


@pytest.mark.parametrize("objective", ["dpo", "kto", "orpo", "grpo"])
def test_defaults_come_from_the_objective_and_not_the_digits_recipe(tmp_path, objective):
    full, lora = (
        make_config(tmp_path, f"objective={objective}", p) for p in ("peft=none", "peft=lora")
    )
    assert (full.optim.lr, lora.optim.lr, full.trainer.max_steps) == (1e-6, 1e-5, None)


def test_on_policy_distillation_has_trls_defaults(tmp_path):
    teacher = model_and_data("smolvlm")[1].replace("model.pretrained", "objective.teacher")
    ours = tiny_config(tmp_path, "smolvlm", f"objective=distill objective.on_policy=true {teacher}")
    trl_config = import_module("trl").DistillationConfig
    for name in "beta", "temperature", "max_completion_length":
        assert ours.objective.arguments[name] == getattr(trl_config, name)
    model = model_and_data("smolvlm")[:3]
    plain = make_config(tmp_path, *model, "objective=distill", "objective.on_policy=true", teacher)
    assert plain.optim.lr == trl_config.learning_rate


@pytest.mark.slow
def test_a_student_never_samples_padding_that_its_teacher_lacks(tmp_path):
    student = tiny_checkpoint("smolvlm", tmp_path / "student", text_config={"vocab_size": 1024})
    teacher = model_and_data("smolvlm")[1].replace("model.pretrained", "objective.teacher")
    common = "objective=distill objective.on_policy=true objective.max_completion_length=6"
    assert (
        only_row(tmp_path, f"{common} {teacher} model.pretrained={student}")["train/grad_norm"] > 0
    )


@pytest.mark.exhaustive
def test_resume_reports_a_changed_reward_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for steps, value in enumerate((1, 1, 22), start=1):
        (tmp_path / "mine.py").write_text(
            f"def f(completions): return [{value}] * len(completions)"
        )
        result = train(tmp_path, f"{GRPO} objective.rewards=mine.f trainer.max_steps={steps}")
        assert result.code == 0 and ("the file of mine.f" in result.err) == (value == 22)


@pytest.mark.exhaustive
def test_passes_that_read_cached_features_never_make_the_flops_negative(tmp_path):
    common = f"{GRPO} peft=lora objective.rewards={__name__}.length objective.num_iterations=6"
    for name in "cold", "warm":
        result = train(tmp_path / name, f"{common} cache_dir={tmp_path}/cache trainer.max_steps=4")
        assert result.code == 0, result.err
        assert (
            min(row["perf/peak_flops_share"] for row in read_metrics(tmp_path / name / "run")) >= 0
        )


@pytest.mark.parametrize(
    ("typed", "advice"),
    [("objective=ppo", "Choose from"), ("num_generations=4", "mean objective.num_generations?")],
)
def test_suggestions_for_unknown_settings_are_relevant(tmp_path, typed, advice):
    with pytest.raises(UserError) as error:
        make_config(tmp_path, typed)
    assert advice in str(error.value)
