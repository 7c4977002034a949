"""The hooks and state that Lightning callbacks see during a run."""

import json
import random
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from tests.support.runs import Run, inject_fault

pytestmark = pytest.mark.slow


class EventRecorder(Callback):
    def __init__(self, file):
        self.file = Path(file)

    def record(self, trainer, *details):
        if trainer.is_global_zero:
            with self.file.open("a") as stream:
                print(
                    json.dumps([trainer.global_step, trainer.current_epoch, *details]), file=stream
                )

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_index):
        assert outputs["loss"] == trainer.callback_metrics["train/loss"]
        module.log("mine", float(batch_index))
        self.record(trainer, "batch", batch_index, random.random())

    def on_validation_end(self, trainer, module):
        self.record(
            trainer, "validation", sorted(k for k in trainer.callback_metrics if "val/" in k)
        )

    def on_train_epoch_start(self, trainer, module):
        self.record(trainer, "start", random.random())

    def on_train_epoch_end(self, trainer, module):
        self.record(trainer, "epoch")


class StopsOneRank(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_rank == 1 and trainer.global_step == 2


class StopsOneRankAfterAnEpoch(Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.global_rank == 0


def recorded_events(folder, *stops):
    file = folder / "diary"
    run = Run(
        folder, f"trainer.callbacks.diary={{_target_:{__name__}.EventRecorder,file:'{file}'}}"
    )
    for stop in stops:
        run.finish(f"trainer.max_steps={stop}")
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.exhaustive
def test_a_callback_sees_epochs_batches_and_validations_also_after_a_resume(tmp_path):
    uninterrupted, resumed = (
        recorded_events(tmp_path / "unbroken", 7),
        recorded_events(tmp_path / "resumed", 4, 7),
    )
    batches = [entry for entry in uninterrupted if entry[2] == "batch"]
    assert [entry[:4] for entry in batches] == [[n + 1, n // 3, "batch", n % 3] for n in range(7)]
    names = "anls", "cut_off", "exact_match", "loss", "token_f1"
    assert [entry for entry in uninterrupted if entry[2] == "validation"] == [
        [step, epoch, "validation", [f"val/{name}" for name in names]]
        for step, epoch in ((0, 0), (4, 1), (7, 2))
    ]
    assert [entry[0] for entry in uninterrupted if entry[2] == "epoch"] == [3, 6, 7]
    assert [entry for entry in resumed if entry[:3] != [4, 1, "epoch"]] == uninterrupted


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, 2])
def test_callbacks_see_the_same_events_after_stops_within_and_between_epochs(tmp_path, devices):
    # The run stops after the second epoch, provided that the callback's state after the first is
    # restored, which needs step 2's score.
    early = (
        "trainer.callbacks.early={_target_:lightning.pytorch.callbacks.EarlyStopping,"
        "monitor:val/loss,patience:1,min_delta:100,check_on_train_epoch_end:true}"
    )
    settings = (early, "trainer.max_steps=12", "trainer.val_check_interval=2")

    def events(folder, *stops):
        file = folder / "diary"
        recorder = f"trainer.callbacks.diary={{_target_:{__name__}.EventRecorder,file:'{file}'}}"
        run = Run(folder, recorder, *settings, devices=devices)
        for stop in stops:
            assert (
                run.attempt(inject_fault("Signal", step=stop, name="SIGTERM", to="rank")).code
                == 143
            )
        run.finish()
        assert run.column("step") == [1, 2, 3, 4, 5, 6]
        return file.read_text()

    assert events(tmp_path / "resumed", 1, 2, 3) == events(tmp_path / "unbroken")


def test_a_stop_requested_on_one_rank_validates_and_saves_on_all(tmp_path):
    run = Run(tmp_path, f"trainer.callbacks.stop._target_={__name__}.StopsOneRank", devices=2)
    run.finish()
    assert [loss is not None for loss in run.column("val/loss")] == [False, True]
    assert run.checkpoint(2).is_dir()


def test_a_stop_requested_on_one_rank_at_epoch_end_saves_on_all(tmp_path):
    stop = f"trainer.callbacks.stop._target_={__name__}.StopsOneRankAfterAnEpoch"
    run = Run(tmp_path, stop, "strategy.timeout_minutes=1", devices=2)
    run.finish()
    assert run.column("step") == [1, 2, 3] and run.checkpoint(3).is_dir()


def test_a_run_reports_its_speed_and_writes_a_profiler_trace(tmp_path):
    run = Run(tmp_path, "trainer.profile=true")
    run.finish()
    assert all(0 < share < 1 for share in run.column("perf/peak_flops_share"))
    waits = zip(run.column("perf/data_wait_s"), run.column("perf/step_s"), strict=True)
    assert all(0 < wait < step for wait, step in waits)
    events = json.loads((run.path / "profile/rank-0.json").read_text())["traceEvents"]
    assert any("scaled_dot_product" in event["name"] for event in events)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("no.such.Callback", "cannot be imported: No module named 'no'"),
        ("pathlib.Path", "must name a Lightning Callback"),
        ("lightning.pytorch.callbacks.ModelCheckpoint", "checkpoint.* settings"),
    ],
)
def test_an_invalid_callback_is_rejected(tmp_path, target, message):
    result = Run(tmp_path, f"trainer.callbacks.mine._target_={target}").attempt()
    assert result.code == 1 and message in result.err and "Traceback" not in result.err
