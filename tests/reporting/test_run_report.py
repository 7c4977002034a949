"""`report.html`, as a run writes it and as `nemo-vlm-report` overlays several."""

import json
import math
import re
import tarfile
from html import unescape
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_vlm.config.files import write_config
from nemo_vlm.reporting.run_report.charts import MAX_POINTS, make_chart
from nemo_vlm.run_folder.folder import RunFolder
from nemo_vlm.run_folder.jsonl import JsonLines
from tests.reporting.test_reporting import ANSWERS, FakeRun
from tests.support.commands import read_metrics, run_command
from tests.support.config import make_config
from tests.support.runs import Run, contents, inject_fault

slow = pytest.mark.slow
MARKUP = "<script>alert(1)</script>{{ 7 * 7 }}"


def text_of(page):
    """Returns a page's words, without its tags and its style sheets."""
    html = re.sub(r"<style>.*?</style>", "", page.read_text(), flags=re.S)
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", html)).split())


def plotted(page, metric):
    """Returns the labels of a chart's points."""
    figure = re.search(rf"<strong>{metric}</strong>.*?</figure>", page.read_text(), re.S)
    return re.findall(r"<title>(.*?)</title>", figure[0])


def logged_run(folder, scores, *overrides, answer="red"):
    """Writes the folder of a run whose validation at step n scored `scores[n]`."""
    RunFolder(str(folder)).path.mkdir(parents=True)
    RunFolder(str(folder)).update_record()
    write_config(make_config(folder, *overrides), folder / "config.yaml")
    JsonLines(folder / "metrics.jsonl").write(
        {"step": step, "train/loss": 1.0, "val/loss": score, "val/anls": score}
        for step, score in enumerate(scores)
    )
    sample = {"index": 0, "record": "a.jsonl", "question": MARKUP, "references": ["red"]}
    JsonLines(folder / "val_answers.jsonl").write(
        sample | {"step": step, "answer": f"{answer} {step}", "right": False, "cut_off": False}
        for step in range(len(scores))
    )
    return folder


def report(*words, cwd):
    result = run_command("report", *words, cwd=cwd)
    assert result.code == 0, result.err
    return result


@slow
def test_the_report_follows_a_run_through_a_crash_and_a_resume(tmp_path):
    run = Run(tmp_path, "trainer.val_check_interval=3", "checkpoint.background=false")
    page = run.path / "report.html"
    assert run.attempt(inject_fault("Signal", step=6, name="SIGKILL", to="rank")).code == 1
    assert "Rank 0 was killed (SIGKILL)" in text_of(page) and " 5 of 7 " in text_of(page)
    assert len(plotted(page, "train/loss")) == 5

    before = page.read_bytes()
    assert "a different run" in run.attempt("seed=5").err
    assert page.read_bytes() == before

    assert str(page) in run.finish().out
    text, best = text_of(page), (run.path / "checkpoints/best").resolve().name[len("step-") :]
    assert plotted(page, "train/loss") == [
        f"run, step {row['step']}: {row['train/loss']:.4g}" for row in read_metrics(run.path)
    ]
    assert "7 of 7 resumed after 4" in text and "killed" not in text and "Reload" not in text
    assert f"Step {best} (best)" in text.partition("Sample answers")[2]
    assert "Which? Reference no. 0 Before training" in text
    assert page.read_text().count('<img src="data:image/') == 1


@slow
def test_the_page_is_rewritten_at_each_validation_and_otherwise_only_when_due(
    tmp_path, monkeypatch
):
    page, fake_run = tmp_path / "run/report.html", FakeRun(tmp_path)
    fake_run.steps(1)
    assert "No step has been logged yet" in text_of(page)
    fake_run.steps(2, answers=ANSWERS).steps(3)
    assert " 2 of 100 " in text_of(page) and "Reload it" in text_of(page)
    monkeypatch.setattr("time.monotonic", lambda: 1e12)
    fake_run.steps(4)
    assert " 4 of 100 " in text_of(page)


@slow
def test_resuming_drops_later_answers_and_stores_each_picture_once(tmp_path):
    FakeRun(tmp_path).steps(1, 2, 3, answers=ANSWERS[:1])
    FakeRun(tmp_path, resumed=1).steps(2, answers=ANSWERS[:1])
    rows = JsonLines(tmp_path / "run/val_answers.jsonl").read()
    assert [(row["step"], len(row["pictures"])) for row in rows] == [(1, 1), (2, 0)]


@slow
@pytest.mark.parametrize("name", ["report.html", "val_answers.jsonl"])
def test_a_report_that_cannot_be_written_is_one_warning(tmp_path, caplog, name):
    (tmp_path / "run" / name).mkdir(parents=True)
    FakeRun(tmp_path).steps(1, 2, answers=ANSWERS).end()
    assert len(read_metrics(tmp_path / "run")) == 2
    assert ["report.html may be out of date" in text for text in caplog.messages] == [True]


@slow
def test_runs_are_overlaid_with_their_best_steps_and_differing_settings(tmp_path):
    logged_run(tmp_path / "runs/low", [0.1, 0.5, 0.3, 0.3, math.nan], "optim.lr=1e-5")
    by_anls = "checkpoint.keep_best=val/anls", f"data.prompt={MARKUP}"
    logged_run(tmp_path / "runs/sweep/0", [0.9, 0.2, 0.7, 0.4], *by_anls, answer="blue")
    (tmp_path / "scores").mkdir()
    before = contents(tmp_path / "runs")
    assert "scores" in report("runs", "runs/low", "scores", cwd=tmp_path).err
    assert contents(tmp_path / "runs") == before
    text = text_of(page := tmp_path / "comparison.html")
    assert "2 runs compared" in text and "1 not finite" in text
    assert "low, step 2 sweep/0, step 2 val/loss 0.3 0.7" in text
    assert "low, step 2 wrong red 2 sweep/0, step 2 wrong blue 2" in text
    differing = text.partition("Settings that differ")[2]
    assert "optim.lr 1e-05" in differing and "seed" not in differing
    assert text.count(MARKUP) == 2 and "<script" not in page.read_text()


@slow
def test_runs_of_earlier_releases_and_damaged_ones_are_shown(tmp_path):
    for name in ("version-1", "version-2"):
        with tarfile.open(Path(__file__).parents[1] / f"stored_runs/{name}.tar.xz") as archive:
            archive.extractall(tmp_path / name, filter="data")
    damaged = logged_run(tmp_path / "damaged", [0.5, 0.4])
    (damaged / "config.yaml").write_text("[")
    for name in ("metrics.jsonl", "val_answers.jsonl"):
        with (damaged / name).open("a") as file:
            file.write('{"step": "x"}\n[]\n{"step": 2, "val/loss": "high"}\n{"step": 3, "tr')
    report("version-1/run", "version-2/run", "damaged", "out=new/all.html", cwd=tmp_path)
    page = tmp_path / "new/all.html"
    assert "version-1/run, step 4: 5.456" in plotted(page, "val/loss")
    runs = {label.partition(",")[0] for label in plotted(page, "train/loss")}
    assert runs == {"version-1/run", "version-2/run", "damaged"}
    assert text_of(page).count("Cannot read config.yaml") == 1


@slow
def test_secrets_in_the_settings_are_hidden(tmp_path):
    logged_run(tmp_path / "run", [1.0], "data.prompt=See https://me:letmein42@example.invalid/")
    report("run", cwd=tmp_path)
    assert "See https://<hidden>@example.invalid/" in text_of(tmp_path / "run/report.html")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "There is no folder absent."),
        (["run/config.yaml"], "Found no training run."),
        (["run", "out=run/metrics.jsonl"], "must name an HTML file"),
        (["run", "out=run/config.yaml/a.html"], "Could not write"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(tmp_path, words, message):
    logged_run(tmp_path / "run", [1.0])
    before, result = contents(tmp_path), run_command("report", *words, cwd=tmp_path)
    assert result.code == 1 and message in result.err and result.err.count("\n") == 1
    assert contents(tmp_path) == before


def points(path):
    return [json.loads(f"[{pair}]") for pair in re.findall(r"-?[\d.]+,-?[\d.]+", path)]


def test_points_lie_at_their_ticks_and_a_gap_breaks_the_line():
    chart = make_chart("val/anls", [{0: 0, 1: 1, 2: math.nan, 4: 0.4}], [1], last_step=4)
    assert chart.y.labels[2] == (40, "0.4") and chart.x.labels[1] == (25, "1")
    assert chart.curves[0].line == "M0.0,100.0 25.0,0.0h0M100.0,60.0h0"
    assert [dot.is_best for dot in chart.curves[0].dots] == [False, True, False]


def test_a_long_curve_is_bounded_and_keeps_its_spike():
    values = {step: 10.0 if step == 7_777 else 1.0 for step in range(1, 20_001)}
    (curve,) = make_chart("train/loss", [values], [None], 20_000).curves
    assert len(points(curve.line)) == MAX_POINTS
    x, y = min(points(curve.band), key=lambda point: point[1])
    assert y == 0 and x == pytest.approx(100 * 7_777 / 20_000, abs=0.4)


@settings(deadline=None)
@given(st.lists(st.floats(width=32), min_size=1, max_size=5), st.sampled_from(["loss", "reward"]))
def test_any_values_are_drawn_inside_distinctly_labelled_axes(values, name):
    chart = make_chart(name, [dict(enumerate(values))], [None], len(values))
    assert all(0 <= dot.y <= 100 for dot in chart.curves[0].dots)
    assert len(chart.curves[0].dots) + chart.not_finite == len(values)
    assert 2 <= len({text for _, text in chart.y.labels}) == len(chart.y.ticks) <= 8
