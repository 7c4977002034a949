"""The reporting callbacks, called directly so that a run can be interrupted anywhere."""

import csv
import io
import json
import os
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from PIL import Image as Pillow

from nemo_vlm.config.errors import UserError
from nemo_vlm.data.conversation import BadSample, Conversation, Image, Turn
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.reporting import terminal
from nemo_vlm.reporting.loggers import make_loggers
from nemo_vlm.reporting.reports import StepReport
from nemo_vlm.training.callbacks import reporting_callbacks
from tests.support.commands import read_metrics
from tests.support.config import make_config
from tests.support.logged import offline_runs, tensorboard_scalars

pytestmark = pytest.mark.slow

QUESTION = "[bold]What[/] is \x1b[31mthis?"


class Samples(list):
    bad_samples = ()

    def bad_sample(self, sample, cause):
        return BadSample("val.jsonl", sample + 1, cause)


def samples():
    png = io.BytesIO()
    Pillow.new("RGB", (1024, 256), "red").save(png, "PNG")
    question = Turn("user", (Image(png.getvalue(), 1024, 256), QUESTION))
    return Samples([Conversation((question, Turn("assistant", ("red",), supervised=True)))] * 2)


class FakeRun:
    """Drives the callbacks through one start of a run, from the checkpoint of step `resumed`."""

    def __init__(self, tmp_path, *overrides, resumed=0, bad_samples=(), rank=0):
        self.config = make_config(tmp_path, *overrides)
        self.loggers = make_loggers(self.config)
        self.trainer = SimpleNamespace(
            is_global_zero=rank == 0,
            global_step=resumed,
            should_stop=False,
            sanity_checking=False,
            loggers=self.loggers,
        )
        data = SimpleNamespace(
            train_set=samples(), val_set=samples(), steps_per_epoch=50, total_steps=100
        )
        data.train_set.bad_samples, data.val_set.bad_samples = bad_samples[:1], bad_samples[1:]
        summary = SimpleNamespace(
            parameters={"vision": (1200, 0), "connector": (30, 30), "decoder": (5000, 64)},
            precision="32",
            device="cpu",
            norm_classes=["LayerNorm"],
            notes=["mind the gap"],
        )
        memory = SimpleNamespace(notes=[])
        parts = {"data": data, "summary": summary, "memory": memory}
        self.module = SimpleNamespace(config=self.config, global_step=resumed, **parts)
        self.callbacks = reporting_callbacks(self.config, self.module)
        self.call("setup", self.module, "fit")
        self.call("on_train_start", self.module)

    def call(self, hook, *arguments):
        for callback in self.callbacks:
            getattr(callback, hook)(self.trainer, *arguments)

    def steps(self, *steps, loss=1.0, bad_samples=(), answers=()):
        metrics = {"train/loss": loss, "perf/step_s": 2.0, "perf/tokens_per_s": 1500.0}
        metrics["train/lr"] = 2.5e-4
        if answers:
            metrics |= {"val/loss": 0.25, "val/exact_match": 0.5}
        for step in steps:
            self.call("on_step_end", StepReport(step, 100, metrics, True, bad_samples, answers))
        return self

    def end(self):
        self.call("on_train_end", self.module)
        for logger in self.loggers:
            logger.finalize("success")


ANSWERS = [Answer(0, "Red.", "red", False), Answer(1, "[/x]\x07blue", "red", False)]


def append_bytes(path, text):
    with path.open("ab") as file:
        file.write(text)


@pytest.mark.parametrize("resumed", [0, 2, 4])
def test_each_step_is_written_once(tmp_path, resumed):
    FakeRun(tmp_path).steps(1, 2, 3, 4)
    append_bytes(tmp_path / "run/metrics.jsonl", b'{"step": 5, "train/lo\0\0\xc3')
    FakeRun(tmp_path, resumed=resumed).steps(*range(resumed + 1, 7), loss=2.0)
    rows = [(row["step"], row["train/loss"]) for row in read_metrics(tmp_path / "run")]
    assert rows == [(step, 1 if step <= resumed else 2) for step in range(1, 7)]


def test_non_finite_metrics_are_written_as_null(tmp_path):
    FakeRun(tmp_path).steps(1, loss=float("nan")).steps(2, loss=float("inf"))
    assert [row["train/loss"] for row in read_metrics(tmp_path / "run")] == [None, None]


def test_the_rows_are_on_disk_before_a_checkpoint(tmp_path, monkeypatch):
    fake_run = FakeRun(tmp_path).steps(1)
    synced = []
    monkeypatch.setattr("os.fsync", lambda file: synced.append(os.fstat(file).st_ino))
    fake_run.call("on_save_checkpoint", fake_run.module, {})
    assert synced == [(tmp_path / "run/metrics.jsonl").stat().st_ino]


def test_a_full_disk_raises_a_user_error(tmp_path):
    fake_run = FakeRun(tmp_path)
    (tmp_path / "run/metrics.jsonl").unlink()
    (tmp_path / "run/metrics.jsonl").symlink_to("/dev/full")
    with pytest.raises(UserError, match=r"metrics\.jsonl: No space left"):
        fake_run.steps(1)


def test_other_ranks_write_and_print_nothing(tmp_path, capsys):
    bad_samples = [BadSample("a.jsonl", 1, "broken")]
    FakeRun(tmp_path, rank=1, bad_samples=bad_samples).steps(
        1, bad_samples=bad_samples, answers=ANSWERS
    ).end()
    assert not (tmp_path / "run").exists()
    assert capsys.readouterr() == ("", "")


def test_each_bad_sample_is_listed_once(tmp_path, caplog):
    early = [BadSample("train.jsonl", 3, "no answer"), BadSample("val.jsonl", 3, "no answer")]
    late = [BadSample("tr\udcffin.jsonl", line, "corrupt") for line in range(10, 30)]
    FakeRun(tmp_path, bad_samples=early).steps(1, 2, bad_samples=late[:-1])
    assert len(caplog.messages) == 6
    assert caplog.messages[0] == r"Skipped tr\udcffin.jsonl, line 10: corrupt"
    assert "skipped.jsonl" in caplog.messages[-1]
    append_bytes(tmp_path / "run/skipped.jsonl", b'{"file": "tr')
    FakeRun(tmp_path, bad_samples=early, resumed=1).steps(2, bad_samples=late)
    lines = (tmp_path / "run/skipped.jsonl").read_text().splitlines()
    assert [BadSample(**json.loads(line)) for line in lines] == early + late


def test_clean_data_writes_no_skipped_file(tmp_path):
    FakeRun(tmp_path).steps(1)
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"metrics.jsonl", "report.html"}


def test_csv_survives_a_restart(tmp_path):
    FakeRun(tmp_path, "logger=csv").steps(1).steps(2, answers=ANSWERS).steps(3)
    append_bytes(tmp_path / "run/metrics.csv", b"1")  # the start of a step number such as 10
    fake_run = FakeRun(tmp_path, "logger=csv", resumed=2).steps(3, loss=2.0)
    fake_run.loggers[0].log_metrics({"mine": torch.tensor(0.5)}, step=3)
    with (tmp_path / "run/metrics.csv").open() as file:
        rows = [
            (r["step"], r["train/loss"], r["val/loss"], r["mine"]) for r in csv.DictReader(file)
        ]
    assert rows == [
        ("1", "1.0", "", ""),
        ("2", "1.0", "0.25", ""),
        ("3", "2.0", "", ""),
        ("3", "", "", "0.5"),
    ]


@pytest.mark.parametrize(
    ("save", "set_aside"),
    [
        (lambda text: text.encode("utf-8-sig"), False),
        (lambda text: text.strip().encode(), False),
        (lambda text: text.replace("\n", "\r").encode(), False),
        (lambda text: f"{text},,,\n\n".replace("\n1,", "\n1.0,").encode(), False),
        (lambda text: text.replace(",", ", ").encode(), False),
        (lambda text: b"", False),
        (lambda text: text.encode("utf-16"), True),
        (lambda text: text.replace(",", ";").replace(".", ",").encode(), True),
        (lambda text: f"My run\n{text}".encode(), True),
        (lambda text: f"{text}Mean,1\n".encode(), True),
    ],
)
def test_csv_survives_being_saved_by_a_spreadsheet(tmp_path, caplog, save, set_aside):
    FakeRun(tmp_path, "logger=csv").steps(1, 2, loss=0.5)
    path = tmp_path / "run/metrics.csv"
    path.write_bytes(saved := save(path.read_text()))
    FakeRun(tmp_path, "logger=csv", resumed=2).steps(3, loss=2.0)
    with path.open() as file:
        rows = [(float(row["step"]), row["train/loss"]) for row in csv.DictReader(file)]
    assert rows == [(1, "0.5"), (2, "0.5"), (3, "2.0")]
    kept = [file.read_bytes() for file in path.parent.glob("metrics-edited-1.csv")]
    assert kept == [saved] * set_aside and len(caplog.messages) == set_aside


def test_tensorboard_forgets_the_steps_after_the_checkpoint(tmp_path):
    FakeRun(tmp_path, "logger=tensorboard").steps(1, 2, 3, 4).end()
    FakeRun(tmp_path, "logger=tensorboard", resumed=2).steps(3, loss=2.0).end()
    assert tensorboard_scalars(tmp_path / "run", "train/loss") == [(1, 1), (2, 1), (3, 2)]


@pytest.mark.parametrize("names", ["[wandb,tensorboard,csv]", "[csv,tensorboard,wandb]"])
def test_several_loggers_each_get_the_metrics(tmp_path, names):
    FakeRun(tmp_path, f"logger={names}", "logger.project=birds").steps(1).end()
    (run,) = offline_runs(tmp_path / "run")
    assert (run.run.project, run.history[0]["train/loss"]) == ("birds", 1)
    assert tensorboard_scalars(tmp_path / "run", "train/loss") == [(1, 1)]
    assert "train/loss" in (tmp_path / "run/metrics.csv").read_text()


def test_wandb_gets_the_config_and_a_table_of_answers(tmp_path, capsys):
    callback = "trainer.callbacks.notify={_target_: builtins.dict, api_key: hunter2hunter2}"
    fake_run = FakeRun(
        tmp_path, "logger=wandb", "logger.log_samples=true", "seed=7", callback
    ).steps(1, answers=ANSWERS)
    fake_run.end()
    (run,) = offline_runs(tmp_path / "run")
    assert run.config["seed"] == 7
    assert "hunter2" not in json.dumps(run.config)
    assert run.history[0]["val/exact_match"] == 0.5
    (file,) = run.folder.glob("files/media/table/val/*.json")
    table = json.loads(file.read_text())
    assert [row[1:] for row in table["data"]] == [
        [QUESTION, "red", "Red.", True],
        [QUESTION, "red", "[/x]\x07blue", False],
    ]
    pictures = [
        Pillow.open(path)
        for path in (tmp_path / "run/wandb/data").rglob("tmp*")
        if path.read_bytes().startswith(b"\x89PNG")
    ]
    assert {(p.size, p.getpixel((0, 0))) for p in pictures} == {((512, 128), (255, 0, 0))}
    terminal.print_final_summary(fake_run.config, None, 1, None, False)
    assert capsys.readouterr().out.endswith(f"wandb sync {run.folder}\n")


def test_a_log_file_gets_a_few_plain_lines(tmp_path, capsys):
    FakeRun(tmp_path).steps(*range(1, 100)).steps(100, answers=ANSWERS).end()
    out = capsys.readouterr().out
    for expected in (
        "1,200 parameters, frozen",
        "30 parameters, all trained",
        "5,000 parameters, 64 trained",
        "AdamW",
        "mind the gap",
        "step 1/100  loss 1.0000  lr 2.50e-04  1,500 tokens/s  0:03:18 left",
        "Validation at step 100: loss 0.2500, exact match 50.0%",
        r"Q: [bold]What[/] is \x1b[31mthis?",
        r"A: [/x]\x07blue  (expected: red)",
    ):
        assert expected in out
    assert re.findall(r"^step (\d+)/", out, re.MULTILINE) == ["1", "100"]
    assert not re.search(r"[\x00-\x09\x0b-\x1f]", out)


def test_a_long_validation_shows_its_progress(tmp_path, monkeypatch, capsys):
    fake_run, now = FakeRun(tmp_path), [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    fake_run.trainer.num_val_batches = [10]
    fake_run.call("on_validation_start", fake_run.module)
    for batch in range(10):
        now[0] += 2
        fake_run.call("on_validation_batch_end", fake_run.module, None, None, batch)
    fake_run.call("on_validation_epoch_end", fake_run.module)
    assert capsys.readouterr().err.splitlines() == [
        "Validating  3/10 batches  0:00:14 left",
        "Validating  8/10 batches  0:00:04 left",
    ]


def test_a_terminal_gets_one_bar_that_users_text_cannot_disturb(tmp_path, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr("sys.stdout", screen)
    monkeypatch.setenv("TERM", "xterm")
    fake_run = FakeRun(tmp_path, resumed=40).steps(41)
    terminal.print_rank_zero("[/nothing] \x1b[2J")
    fake_run.steps(100, answers=ANSWERS).end()
    out = screen.getvalue()
    assert "Resuming after step 40." in out
    assert "step 40/100" in out
    assert re.search("step 100/100 .*━.* 0:00:00 left", out)
    assert r"[/nothing] \x1b[2J" in out
    assert "\x1b[2J" not in out
    assert sys.stdout is screen
