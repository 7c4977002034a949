"""Validation reports the metrics of `nemo-vlm-evaluate`, and decides which step is best."""

from pathlib import Path

import pytest

from tests.support.answers import script
from tests.support.commands import read_metrics, run_command
from tests.support.layouts import model_and_data
from tests.support.objectives import write_jsonl
from tests.support.runs import Run

pytestmark = pytest.mark.slow


class ScriptedMetric:
    """A metric that returns the next of `values` on each call, counting calls in a file."""

    def __init__(self, values, file):
        self.values, self.file = values, file

    def __call__(self, prediction, references):
        with Path(self.file).open("a") as calls:
            calls.write(".")
            return self.values[calls.tell() - 1]


def scripted_metric(folder, *values):
    metric = {
        "_target_": f"{__name__}.ScriptedMetric",
        "values": list(values),
        "file": folder / "calls",
    }
    return [f"metrics.mine.{key}={value}" for key, value in metric.items()]


def length(prediction, references):
    return len(prediction)


def test_validation_matches_evaluate_and_runs_before_the_first_step(tmp_path, monkeypatch):
    script(monkeypatch, lambda *_: '{"shop": "Oak", "total": 2}')
    metric = f"metrics.long._target_={__name__}.length"
    run = Run(tmp_path, metric, "generation.max_new_tokens=null", "trainer.val_generate_samples=2")
    records = [{"question": "Read it.", "answer": {"shop": "Oak", "total": n}} for n in (1, 2)]
    write_jsonl(records, run.data / "val.jsonl")
    out = run.finish("checkpoint.keep_best=val/field_f1", "trainer.max_steps=2").out
    first, _, last = read_metrics(run.path, first_validation=True)
    assert (first["step"], first["val/field_f1"], first["val/long"]) == (0, 0.75, 27)
    assert first["val/loss"] != last["val/loss"]
    assert "Validation at step 0: " in out and "field F1 0.750" in out and "exact match" not in out

    data = f"data.val={run.data}/val.jsonl", f"run_dir={tmp_path}/scores"
    assert run_command("evaluate", f"model.pretrained={run.path}", metric, *data).code == 0
    (scores,) = read_metrics(tmp_path / "scores")
    scores = {name: scores[name] for name in scores if name.startswith("val/")}
    del scores["val/samples"], scores["val/skipped"]
    assert {name: last[name] for name in last if name.startswith("val/")} == pytest.approx(scores)

    run.finish("checkpoint.keep_best=val/field_f1", "trainer.max_steps=3")
    assert [row["step"] for row in read_metrics(run.path, first_validation=True)] == [0, 1, 2, 3]


def test_the_first_validation_does_not_change_the_training(tmp_path):
    validated, plain = Run(tmp_path / "a"), Run(tmp_path / "b", "data.val=null")
    for run in validated, plain:
        run.finish("trainer.max_steps=2", "trainer.val_check_interval=null")
    assert validated.column("train/loss") == plain.column("train/loss")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("mode", "best"), [("auto", 2), ("min", 1)])
def test_the_final_summary_names_the_best_step(tmp_path, mode, best):
    settings = "checkpoint.keep_best=val/mine", f"checkpoint.keep_best_mode={mode}"
    run = Run(
        tmp_path, *scripted_metric(tmp_path, 9, 1, 3, 2), *settings, "trainer.val_check_interval=1"
    )
    out = run.finish("trainer.max_steps=3").out
    assert f"The best step was {best}, with val/mine" in out and "Stopped early" not in out
    assert (run.path / "checkpoints/best").resolve() == run.checkpoint(best)


def test_an_unknown_keep_best_metric_fails_before_the_first_step(tmp_path):
    run = Run(tmp_path, "checkpoint.keep_best=val/exact_mach")
    result = run.attempt()
    assert result.code == 1 and "Did you mean val/exact_match?" in result.err
    assert "Traceback" not in result.err and not (run.path / "checkpoints/step-2").exists()
    run.finish("checkpoint.keep_best=val/exact_match", "trainer.max_steps=1")


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, 2])
def test_early_stopping_is_reported_and_exports_the_best_step(tmp_path, devices):
    model = *model_and_data("smolvlm"), f"data.val={model_and_data('smolvlm')[2].split('=')[1]}"
    settings = [
        *model,
        *scripted_metric(tmp_path, 0, 1, 3, 2, 3, 1, 4, 0),
        f"run_dir={tmp_path}/run",
    ]
    settings += ["checkpoint.keep_best=val/mine", "trainer.val_check_interval=1", "logger=none"]
    settings += ["trainer.val_generate_samples=1", "generation.max_new_tokens=1"]
    settings += ["trainer.max_steps=7", f"trainer.devices={devices}", "data.num_workers=0"]

    def train(patience):
        result = run_command("train", *settings, f"trainer.early_stopping_patience={patience}")
        assert result.code == 0, result.err
        return result.out, read_metrics(tmp_path / "run")[-1]["step"]

    def exported_is(step):
        out, source = tmp_path / f"export-{step}", tmp_path / f"run/checkpoints/step-{step}"
        assert run_command("export", f"model.pretrained={source}", f"out={out}").code == 0
        files = (folder / "model.safetensors" for folder in (out, tmp_path / "run/hf"))
        return len({file.read_bytes() for file in files}) == 1

    for _ in range(2):  # the same command again trains no further
        out, step = train(patience=2)
        assert step == 4 and "Stopped early at step 4" in out and "The best step was 2" in out
    assert exported_is(2) and not exported_is(4)
    out, step = train(patience=4)
    assert step == 7 and "Stopped early" not in out and "The best step was 6" in out
    assert exported_is(7)


@pytest.mark.exhaustive
def test_constant_rewards_save_and_stop_the_run(tmp_path):
    grpo = "objective=grpo", "objective.num_generations=2", "objective.max_completion_length=2"
    run = Run(tmp_path, *grpo, "trainer.max_steps_without_signal=3", dropout=False)
    result = run.attempt()
    assert result.code == 1 and "Traceback" not in result.err
    assert "in 3 steps in a row" in result.err and "exact_match gave 0" in result.err
    assert "Step 3 is saved" in result.err and run.checkpoint(3).is_dir()
    run.finish("trainer.max_steps_without_signal=100")
    assert run.column("step") == [1, 2, 3, 4, 5, 6, 7]
