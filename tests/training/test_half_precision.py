"""Every objective and every command works in bf16 and in fp16."""

import json
import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from nemo_vlm.cli.verification.comparison import compare
from nemo_vlm.parallel.device.backend import weights_dtype
from tests.objectives.test_layouts import settings_of
from tests.support.answers import script
from tests.support.commands import read_metrics, run_command
from tests.support.layouts import (
    compiled_cache,
    layout,
    model_and_data,
    tiny_config,
    traced,
    traced_in_one_process,
)
from tests.support.reference import read_tensors
from tests.support.runs import Run, exhaustive_case, inject_fault

pytestmark = pytest.mark.slow

MODEL = "smolvlm"
TRAINING_BATCHES = "data.global_batch_size=4", "data.pack_length=100", "data.num_workers=0"
TOLERANCES = {"bf16-mixed": 0.1, "16-mixed": 0.02}


@pytest.fixture(scope="module", params=TOLERANCES)
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("objectives")


def half(precision):
    return f"trainer.precision={precision} optim.initial_loss_scale=256"


def train(run_dir, settings, *overrides):
    common = layout(f"logger=none trainer.val_generate_samples=0 {settings}")
    result = run_command("train", *model_and_data(MODEL), *common, *overrides, f"run_dir={run_dir}")
    assert result.code == 0, result.err
    return read_metrics(run_dir)


@pytest.mark.parametrize("objective", ["sft", "own", "dpo", "kto", "orpo", "distill"])
def test_the_first_gradients_are_within_rounding_of_fp32(tmp_path, folder, precision, objective):
    known = {"sft": "", "own": "objective._target_=examples.focal_loss.FocalLoss"}
    settings = known[objective] if objective in known else settings_of(folder, objective, MODEL)
    reference = traced_in_one_process(tiny_config(tmp_path, MODEL, settings))
    ours = traced(tiny_config(tmp_path, MODEL, f"{settings} {half(precision)}"), tmp_path / "half")
    first, *_ = compare(ours, reference)
    assert 1e-4 < first.worst < TOLERANCES[precision], list(first.errors.items())[:5]


@pytest.mark.parametrize(
    ("objective", "settings"),
    [("dpo", ""), ("dpo lora", "objective.sft_weight=0"), exhaustive_case("dpo", "model.compile")],
)
def test_dpo_starts_at_ln_2(tmp_path, folder, precision, objective, settings):
    settings = f"{settings_of(folder, objective, MODEL)} {settings} {half(precision)}"
    first, second, _ = train(tmp_path, settings, f"cache_dir={compiled_cache()}")
    assert first["train/loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert first["train/reward_chosen"] == 0 != second["train/reward_chosen"]


@pytest.mark.parametrize("settings", ["", exhaustive_case("model.compile")])
def test_grpo_starts_at_a_kl_of_0(tmp_path, folder, precision, settings):
    settings = f"{settings_of(folder, 'grpo once', MODEL)} {settings} {half(precision)}"
    first, second, _ = train(tmp_path, settings, f"cache_dir={compiled_cache()}")
    assert first["train/kl"] == 0 < second["train/kl"] and first["train/grad_norm"] > 0


@pytest.mark.exhaustive
def test_grpo_clips_in_later_iterations(tmp_path, folder, precision):
    settings = "objective.beta=0.04 objective.num_iterations=3 trainer.max_steps=1"
    (row,) = train(tmp_path, f"{settings_of(folder, 'grpo', MODEL)} {settings} {half(precision)}")
    assert row["train/clipped_share"] > 0


@pytest.mark.exhaustive
def test_kto_starts_at_a_kl_and_rewards_of_0(tmp_path, folder, precision):
    first, second, _ = train(tmp_path, f"{settings_of(folder, 'kto', MODEL)} {half(precision)}")
    assert (first["train/loss"], first["train/kl"]) == (0.5, 0)
    assert first["train/reward_chosen"] == 0 != second["train/reward_chosen"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "variant",
    [
        "objective.importance_sampling_level=sequence objective.loss_type=grpo objective.epsilon=9",
        "objective.loss_type=cispo objective.epsilon_high=1.05",
    ],
    ids=["gspo", "cispo"],
)
def test_a_later_update_is_within_rounding_of_fp32(tmp_path, folder, monkeypatch, variant):
    script(monkeypatch, lambda index, copy: ["red", "It is two.", "yes"][(index + copy) % 3])
    settings = f"{settings_of(folder, 'grpo', MODEL)} {variant} objective.num_iterations=2"
    settings += " trainer.max_steps=1 optim.lr=1e-3"
    (exact,) = train(tmp_path / "fp32", settings)
    (row,) = train(tmp_path / "half", f"{settings} {half('bf16-mixed')}")
    for name in "train/loss", "train/grad_norm":
        assert exact[name] != row[name] == pytest.approx(exact[name], rel=TOLERANCES["bf16-mixed"])


@pytest.mark.exhaustive
def test_rounding_alone_never_reaches_gspos_narrow_clipping_range(tmp_path, folder, precision):
    settings = "objective.importance_sampling_level=sequence objective.epsilon=3e-4"
    settings += " objective.num_iterations=2 optim.lr=1e-20 trainer.max_steps=1"
    (row,) = train(tmp_path, f"{settings_of(folder, 'grpo', MODEL)} {settings} {half(precision)}")
    assert row["train/clipped_share"] == 0 < row["train/grad_norm"]


@pytest.mark.exhaustive
def test_on_policy_self_distillation_has_zero_loss(tmp_path, precision):
    teacher = model_and_data(MODEL)[1].replace("model.pretrained", "objective.teacher")
    settings = "objective=distill objective.on_policy objective.max_completion_length=5"
    (row,) = train(tmp_path, f"{settings} {teacher} trainer.max_steps=1 {half(precision)}")
    assert row["train/tokens"] > 0 and row["train/loss"] == pytest.approx(0, abs=1e-6)


def test_a_killed_run_resumes_bit_for_bit(tmp_path, precision):
    settings = *half(precision).split(), "checkpoint.background=false"
    whole, broken = (Run(tmp_path / name, *settings) for name in ("whole", "broken"))
    assert broken.attempt(inject_fault("Signal", step=4, name="SIGKILL", to="rank")).code
    assert "step-2" in broken.checkpoints
    broken.finish(), whole.finish()
    assert broken.outcome() == whole.outcome()


class KeepAnswers(Callback):
    def on_validation_end(self, _, module):
        answers = [answer.prediction for answer in module.report.answers]
        Path(module.config.run_dir, "answers.json").write_text(json.dumps(answers))


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, precision):
    """A LoRA run whose update is about as small as the rounding of the weights beneath it."""
    run = tmp_path_factory.mktemp("adapted")
    settings = f"peft=lora optim.lr=3e-4 trainer.val_generate_samples=9 {half(precision)}"
    settings += f" trainer.callbacks.keep._target_={__name__}.KeepAnswers"
    if precision == "16-mixed":  # a scale would round B's subnormal values in another way
        settings += " peft.rank=8 peft.alpha=8"
    return run, train(run, settings, validation(), "generation.max_new_tokens=6")[-1]["val/loss"]


def validation():
    return model_and_data(MODEL)[2].replace("data.train", "data.val")


def evaluate(run, out, precision, *overrides):
    settings = f"trainer.precision={precision}", "generation.max_new_tokens=6", f"run_dir={out}"
    result = run_command(
        "evaluate",
        f"model.pretrained={run}",
        validation(),
        *settings,
        *TRAINING_BATCHES,
        *overrides,
    )
    assert result.code == 0, result.err
    return read_metrics(out)[0]["val/loss"]


@pytest.mark.exhaustive
def test_evaluate_reproduces_the_validation_loss(tmp_path, lora_run, precision):
    run, loss = lora_run
    assert evaluate(run, tmp_path / "apart", precision) == pytest.approx(loss, rel=1e-6)
    merged = evaluate(run, tmp_path / "merged", precision, "model.merge_adapters=true")
    assert merged != pytest.approx(loss, rel=1e-6)


def test_generate_reproduces_the_validation_answers(tmp_path, lora_run, precision):
    run, _ = lora_run
    out = tmp_path / "answers.jsonl"
    settings = f"trainer.precision={precision}", "generation.max_new_tokens=6", f"out={out}"
    result = run_command(
        "generate", f"model.pretrained={run}", validation(), *settings, *TRAINING_BATCHES
    )
    assert result.code == 0, result.err
    answers = [json.loads(line)["messages"][-1]["content"] for line in out.read_text().splitlines()]
    assert answers == json.loads((run / "answers.json").read_text()) and len(set(answers)) > 1


@pytest.mark.parametrize(
    "settings",
    ["peft=lora peft.rank=3", "peft=none", "peft=none tp=2 pp=2"],
)
@pytest.mark.exhaustive
def test_a_second_stage_preserves_the_first_stages_update(tmp_path, lora_run, precision, settings):
    """At a learning rate near 0, the second stage must equal the first, in memory and saved."""
    (first, loss), second = lora_run, tmp_path / "second"
    overrides = f"{settings} {half(precision)} optim.lr=1e-30 trainer.max_steps=1"
    (row,) = train(second, overrides, f"model.pretrained={first}", validation())
    assert row["val/loss"] == pytest.approx(loss, rel=2e-3 if "tp" in settings else 1e-6)
    assert evaluate(second, tmp_path / "scores", precision) == pytest.approx(loss, rel=1e-6)
    for run in first, second:
        out = tmp_path / f"{run.name}-hf"
        result = run_command("export", f"model.pretrained={run}", f"out={out}", "dtype=float32")
        assert result.code == 0, result.err
    second_weights, first_weights = (
        read_tensors(tmp_path / f"{run.name}-hf") for run in (second, first)
    )
    base = read_tensors(Path(model_and_data(MODEL)[1].partition("=")[2]))
    # Trained in full, the base's fp32 weights are rounded. The adapter's update must not be.
    dtype = weights_dtype(precision) if "none" in settings else torch.float32
    updates = {name: first_weights[name] - base[name] for name in base}
    kept = {name: second_weights[name] - base[name].to(dtype) for name in base}
    largest = max(float(update.abs().max()) for update in updates.values())
    torch.testing.assert_close(kept, updates, rtol=0, atol=0.02 * largest)
    assert largest > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("order", [("32", "bf16-mixed"), ("bf16-mixed", "32")])
def test_a_reference_keeps_its_adapter_when_a_run_resumes_in_another_precision(
    tmp_path, folder, order
):
    """fp32 merges the first stage's adapter, and bf16 does not."""
    train(tmp_path / "first", "peft=lora optim.lr=0.05")
    settings = settings_of(folder, "grpo once", MODEL)
    settings += f" optim.lr=1e-30 model.pretrained={tmp_path}/first"
    for steps, precision in enumerate(order, start=1):
        rows = train(tmp_path / "run", f"{settings} trainer.max_steps={steps} {half(precision)}")
    assert rows[1]["train/kl"] < 2e-3
