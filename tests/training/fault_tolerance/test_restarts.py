"""Starting `nemo-vlm-train` in a run folder that is not empty."""

import importlib.metadata
import json
import shutil
import signal

import pytest

from tests.support.published import tiny_checkpoint
from tests.support.runs import (
    STEPS,
    Run,
    contents,
    exhaustive_case,
    flip_byte,
    inject_fault,
    wait_for_command,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("devices", [1, exhaustive_case(2)])
def test_a_second_run_in_a_locked_folder_fails_without_disturbing_the_first(
    tmp_path, uninterrupted, devices
):
    run = Run(tmp_path, devices=devices)
    first = run.start(inject_fault("Pause", step=3, flag=tmp_path / "paused"))
    first.wait_until((tmp_path / "paused").exists)
    second = run.attempt()
    (tmp_path / "paused").unlink()
    assert wait_for_command(first).code == 0
    assert second.code == 1 and f"Another run is using {run.path}" in second.err
    assert run.outcome() == uninterrupted(devices).outcome()


@pytest.mark.parametrize("devices", [2, exhaustive_case(1)])
def test_resume_rejects_a_different_run_and_lists_the_differences(copy_of, devices):
    run = copy_of(devices, step=6)
    flip_byte(run.checkpoint(6) / "common.pt")  # even a damaged checkpoint is left in place
    records = run.data / "train.jsonl"
    records.write_text(records.read_text().replace("no. 3", "no. 8"))
    before = contents(run.path)
    result = run.attempt("seed=1", "data.global_batch_size=2", "model.decoder.num_layers=2")
    assert result.code == 1
    listed = [line.strip() for line in result.err.splitlines() if line.startswith("  ")]
    assert listed[0].startswith("training data: was ")
    assert listed[0].endswith(f"train.jsonl (10 records), now {records} (10 records)")
    assert listed[1:] == [
        "model.decoder.num_layers: was 1, now 2",
        "data.global_batch_size: was 4, now 2",
        "seed: was 0, now 1",
    ]
    assert f"model=auto model.pretrained={run.checkpoint(4)}" in result.err
    assert contents(run.path) == before


def test_a_moved_run_resumes_in_another_layout_and_can_be_extended(copy_of, uninterrupted):
    run = copy_of(1, step=2, dropout=False)
    run.finish(
        *("trainer.devices=2", "strategy.tensor_model_parallel_size=2", "logger=csv"),
        *("model.decoder.recompute_granularity=full", "data.packing=false"),
    )
    expected = uninterrupted(1, dropout=False).column("train/loss")
    assert run.column("train/loss") == pytest.approx(expected, rel=1e-4)
    result = run.finish(f"trainer.max_steps={STEPS + 1}", "optim.lr=1e-3")
    assert run.column("step") == list(range(1, STEPS + 2))
    assert "optim.lr: was 0.003, now 0.001" in result.err
    assert f"schedule: was {STEPS} steps, now {STEPS + 1}" in result.err


@pytest.mark.parametrize("devices", [1, exhaustive_case(2)])
def test_a_finished_run_reports_that_and_changes_nothing(copy_of, devices):
    run = copy_of(devices)
    before = contents(run.path)
    assert f"already finished, at step {STEPS}" in run.finish("checkpoint.keep_last=9").err
    retuned = run.attempt("optim.lr=1e-3")
    assert retuned.code == 1 and "finished run with other settings:\n  optim.lr" in retuned.err
    assert contents(run.path) == before and not (run.path / "hf").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, 2])
def test_an_interrupted_export_is_completed_on_restart(tmp_path, devices):
    base = tiny_checkpoint("smolvlm", tmp_path / "base")
    run = Run(tmp_path, devices=devices, dropout=False)
    run.overrides = [word for word in run.overrides if not word.startswith("model")]
    run.overrides += ["model=auto", f"model.pretrained={base}", "trainer.max_steps=1", "peft=lora"]
    assert run.attempt(inject_fault("KillInExport", step=1, rank=0)).code == -signal.SIGKILL
    assert run.checkpoint(1).exists() and not (run.path / "hf").exists()

    assert "already finished" in run.finish().err
    first = contents(run.path / "hf")["model.safetensors"]
    assert not list(run.path.glob(".*.partial"))

    moved = f"model.pretrained={base.rename(tmp_path / 'moved')}"
    (run.path / "hf/README.md").touch()
    result = run.attempt(moved, "trainer.max_steps=3")
    assert result.code == 1 and run.column("step") == [1] and "README.md. Move" in result.err
    (run.path / "hf/README.md").unlink()
    run.finish(moved, "trainer.max_steps=3")
    assert contents(run.path / "hf")["model.safetensors"] != first

    flip_byte(tmp_path / "moved/model.safetensors", -4)
    result = run.attempt(moved, "trainer.max_steps=4")
    assert result.code == 1 and "base weights: was" in result.err


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["run", "published"])
def test_a_full_fine_tune_resumes_without_its_base(tmp_path, uninterrupted, kind):
    base = tmp_path / "base"
    if kind == "run":
        shutil.copytree(uninterrupted(1).checkpoint(2), base)
    else:
        tiny_checkpoint("smolvlm", base)
    run = Run(tmp_path)
    run.overrides = [word for word in run.overrides if not word.startswith("model")]
    run.overrides += ["model=auto", f"model.pretrained={base}", "trainer.max_steps=4"]
    run.finish()
    expected = run.outcome()
    shutil.rmtree(run.checkpoint(4))
    remedy = [f"model.pretrained={run.path}", f"model.tokenizer={run.path}"]
    if kind == "run":
        changed = run.attempt(f"model.pretrained={uninterrupted(1).path}")
        assert changed.code == 1 and changed.err.split()[-2:] == remedy
    shutil.rmtree(base)
    gone = run.attempt()
    assert gone.code == 1 and gone.err.split()[-2:] == remedy
    run.finish(*remedy)
    assert run.outcome() == expected
    assert "already finished" in run.finish(*remedy).err


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, 2])
def test_callbacks_keep_their_state_and_an_early_stop_is_final(tmp_path, devices):
    # Nothing improves by 100, so the third validation ends the run, provided that the callback's
    # state from the first two is restored.
    early = "{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val/loss,patience:2,min_delta:100}"  # noqa: E501
    settings = ("trainer.val_check_interval=1", "checkpoint.every_n_steps=null")
    tally = inject_fault("Tally", out=tmp_path / "seen")
    run = Run(tmp_path, f"trainer.callbacks.early={early}", tally, *settings, devices=devices)
    assert run.attempt(inject_fault("Signal", step=2, name="SIGTERM", to="rank")).code == 143
    run.finish()
    assert run.column("step") == [1, 2, 3] and run.checkpoint(3).exists()
    assert (tmp_path / "seen").read_text() == "[1, 2, 3]"
    assert "already finished, at step 3" in run.finish().err


def test_an_unrestorable_callback_state_fails_before_the_first_step(tmp_path):
    run = Run(tmp_path)
    result = run.attempt(inject_fault("Tally", odd_state=True))
    assert result.code == 1 and "callback Tally" in result.err and run.column("step") == []


def test_the_best_validation_is_saved_and_kept(tmp_path):
    settings = ("checkpoint.every_n_steps=null", "checkpoint.keep_last=1", "optim.lr=1.0")
    run = Run(tmp_path, "trainer.val_check_interval=1", "optim.warmup_steps=7", *settings)
    run.attempt(inject_fault("Signal", step=5, name="SIGTERM", to="rank"))
    run.finish()
    losses = run.column("val/loss")
    best = 1 + losses.index(min(losses))
    assert best < 5, "the learning rate should make this run get worse"
    assert run.checkpoints == ["best", f"step-{best}", f"step-{STEPS}"]
    assert (run.path / "checkpoints/best").resolve() == run.checkpoint(best)


def test_every_minutes_triggers_saves(tmp_path):
    settings = ("checkpoint.every_n_steps=null", "checkpoint.keep_best=null", "trainer.max_steps=3")
    run = Run(tmp_path, "checkpoint.every_minutes=1e-9", "checkpoint.keep_last=9", devices=2)
    run.finish(*settings)
    assert run.checkpoints == ["step-1", "step-2", "step-3"]


@pytest.mark.parametrize("name", ["config.yaml", "run.json", "checkpoints/step-1/notes.txt"])
def test_files_of_other_programs_are_not_overwritten(tmp_path, name):
    run = Run(tmp_path)
    (run.path / name).parent.mkdir(parents=True)
    (run.path / name).write_text("{}")
    result = run.attempt()
    assert result.code == 1 and "not a training run's folder" in result.err
    assert contents(run.path) == {name: b"{}"}


def test_a_checkpoint_alone_is_enough_to_resume(tmp_path, uninterrupted):
    run = Run(tmp_path)
    shutil.copytree(uninterrupted(1).checkpoint(6), run.checkpoint(6))
    run.finish()
    rows, weights = uninterrupted(1).outcome()
    assert run.outcome() == (rows[6:], weights)


def test_the_run_is_recorded_without_secrets(tmp_path):
    secrets = {"WANDB_API_KEY": "0123456789abcdef" * 2 + "01234567", "HF_TOKEN": "hf_notARealOne"}
    secrets |= {"typed": "hunter2-and-more", "short": "q7z!", "address": "letmein42"}
    callback = inject_fault(
        "Tally",
        api_key=secrets["typed"],
        password=secrets["short"],
        note=f"from {secrets['HF_TOKEN']}",
        url=f"https://me:{secrets['address']}@example.invalid/",
    )
    run = Run(tmp_path, callback, "trainer.max_steps=1", "logger=wandb")
    result = run.finish(env={name: secrets[name] for name in ("WANDB_API_KEY", "HF_TOKEN")})
    written = contents(run.path) | {"output": (result.out + result.err).encode()}
    leaks = [(s, name) for s in secrets.values() for name in written if s.encode() in written[name]]
    assert leaks == []

    record = json.loads(written["run.json"])
    (start,) = record["starts"]
    assert start["versions"]["torch"] == importlib.metadata.version("torch")
    assert "trainer.max_steps=1" in start["command"] and record["fingerprints"]["training data"]
    assert written["checkpoints/step-1/config.yaml"] == written["config.yaml"]
    assert contents(run.checkpoint(1) / "assets")


def test_a_run_with_invalid_data_leaves_no_folder(tmp_path):
    run = Run(tmp_path)
    (run.data / "train.jsonl").write_text("not a record\n")
    assert run.attempt().code == 1 and not run.path.exists()
