"""Renders the report of one run, or of several overlaid, and writes it to a file."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

from nemo_vlm.atomic import atomic_write
from nemo_vlm.data.html import render_page
from nemo_vlm.reporting.run_report.charts import Chart, format_number, make_chart
from nemo_vlm.reporting.run_report.history import RunHistory, SampleAnswer, read_history
from nemo_vlm.run_folder.jsonl import reporting_write_errors

REPORT_FILE = "report.html"
_MAIN_METRICS = ("train/loss", "val/loss", "train/reward", "train/lr")
_MAIN_SECTIONS = ("Loss and learning rate", "Validation")  # these come before the sample answers
_OTHER_PAGES = ("answers.html", "sampled.html", "first_stage/report.html")
_MAX_CHARTS = 48  # in one section: JSON answers may have thousands of fields
_MAX_SAMPLES = 16
_ALWAYS_DIFFERENT = ("run_dir", "logger.name")


@dataclass
class _Sample:
    """A validation sample, with the answers that are shown for it under their titles."""

    first: SampleAnswer  # has the question, the references and the pictures
    answers: list[tuple[str, SampleAnswer]] = field(default_factory=list)


def write_report(runs: Sequence[RunHistory], out: Path, note: str = "") -> None:
    """Writes the page atomically, even if another process is writing it too.

    Args:
        runs: One run, or several to overlay.
        out: The HTML file.
        note: Text for the top of the page, such as why the run stopped.
    """
    html = _render(runs, out.parent, note)
    with reporting_write_errors(out), atomic_write(out, cache=True) as partial:
        partial.write_text(html, encoding="utf-8")


def refresh_report(folder: Path, note: str = "", total_steps: int | None = None) -> None:
    """Rewrites a run folder's own report from its files. See `write_report` and `read_history`."""
    write_report([read_history(folder, total_steps)], folder / REPORT_FILE, note)


def _render(runs: Sequence[RunHistory], page_folder: Path, note: str) -> str:
    names, sections = _names([run.folder for run in runs]), list(_chart_sections(runs))
    return render_page(
        f"Run {names[0]}" if len(runs) == 1 else f"{len(runs)} runs compared",
        files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8"),
        note=note,
        runs=runs,
        names=names,
        best_steps=[run.best_step for run in runs],
        links=[list(_links(run.folder, page_folder, len(runs) > 1)) for run in runs],
        scores=_score_table(runs, names),
        main_charts=[section for section in sections if section[0] in _MAIN_SECTIONS],
        other_charts=[section for section in sections if section[0] not in _MAIN_SECTIONS],
        samples=_samples(runs, names),
        settings=_settings_table(runs),
        number=format_number,
    )


def _names(folders: Sequence[Path]) -> list[str]:
    """Returns each run's name: its path below the folder that all of the runs share."""
    paths = [Path(os.path.normpath(folder.absolute())) for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _links(folder: Path, page_folder: Path, with_report: bool) -> Iterator[tuple[str, str]]:
    """Yields the name and the relative URL of each of the run's other pages that exists."""
    for name in (REPORT_FILE,) * with_report + _OTHER_PAGES:
        if (folder / name).is_file():
            relative = os.path.relpath((folder / name).resolve(), page_folder.resolve())
            yield name, quote(os.fsencode(relative))


def _metric_names(runs: Sequence[RunHistory]) -> list[str]:
    """Returns the metrics of any run, with those that choose a best checkpoint first."""
    names = dict.fromkeys(name for run in runs for name in run.metrics)
    monitored = [run.config.checkpoint.keep_best for run in runs if run.config]
    return sorted(names, key=lambda name: name not in monitored)


def _is_score(name: str) -> bool:
    """Returns whether a metric is a validation score of whole answers, and not of one field."""
    return name.startswith("val/") and name.count("/") == 1


def _milestones(run: RunHistory) -> dict[int, str]:
    """Returns the titles of the validations worth showing, by step: the first, best and last."""
    steps = sorted(
        {step for name, series in run.metrics.items() if _is_score(name) for step in series}
    )
    titles = {step: f"Step {step:,}" for step in steps[-1:]}
    if best := run.best_step:
        titles[best] = f"Step {best:,} (best)"
    if 0 in steps:
        titles[0] = "Before training"
    return dict(sorted(titles.items()))


def _columns(runs: Sequence[RunHistory], names: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yields the title, the run's index and the step of each validation that is shown.

    One run shows its milestones. Several show the best validation of each, or else its last.
    """
    for index, (run, name) in enumerate(zip(runs, names, strict=True)):
        milestones = _milestones(run)
        if len(runs) == 1:
            yield from ((title, index, step) for step, title in milestones.items())
        elif milestones:
            step = run.best_step or max(milestones)
            yield f"{name}, step {step:,}", index, step


def _score_table(runs: Sequence[RunHistory], names: Sequence[str]) -> list[list[str]]:
    """Returns the rows of the table of validation scores, beginning with its header."""
    columns = list(_columns(runs, names))
    rows = [["", *(title for title, _, _ in columns)]]
    for metric in filter(_is_score, _metric_names(runs)):
        values = [runs[index].metrics.get(metric, {}).get(step) for _, index, step in columns]
        rows.append([metric, *("" if value is None else format_number(value) for value in values)])
    return rows if columns else []


def _chart_sections(runs: Sequence[RunHistory]) -> Iterator[tuple[str, list[Chart], int]]:
    """Yields each section's heading, its charts, and how many more charts were left out."""
    names = _metric_names(runs)
    others = [name for name in names if name not in _MAIN_METRICS]
    sections = {
        "Loss and learning rate": [name for name in _MAIN_METRICS if name in names],
        "Validation": [name for name in others if _is_score(name)],
        "Fields": [name for name in others if name.startswith("val/") and not _is_score(name)],
        "Training": [name for name in others if not name.startswith(("val/", "perf/"))],
        "Speed and memory": [name for name in others if name.startswith("perf/")],
    }
    best_steps, last_step = [run.best_step for run in runs], max(run.last_step for run in runs)

    def chart(name: str) -> Chart:
        highlighted = best_steps if name.startswith("val/") else [None] * len(runs)
        return make_chart(name, [run.metrics.get(name, {}) for run in runs], highlighted, last_step)

    for heading, metrics in sections.items():
        if metrics:
            yield heading, list(map(chart, metrics[:_MAX_CHARTS])), len(metrics[_MAX_CHARTS:])


def _samples(runs: Sequence[RunHistory], names: Sequence[str]) -> list[_Sample]:
    """Returns the sample answers. Runs share a sample if it has the same texts and pictures."""
    samples: dict[object, _Sample] = {}
    for title, index, step in _columns(runs, names):
        first_rows: dict[int, SampleAnswer] = {}
        for row in runs[index].answers:
            first = first_rows.setdefault(row.index, row)
            if row.step == step:
                key = row.index, first.question, first.references, first.pictures
                samples.setdefault(key, _Sample(first)).answers.append((title, row))
    return sorted(samples.values(), key=lambda sample: -len(sample.answers))[:_MAX_SAMPLES]


def _settings_table(runs: Sequence[RunHistory]) -> dict[str, list[str]]:
    """Returns each run's value by key: all settings of one run, or those that differ in several."""
    settings = [run.settings for run in runs]
    keys = dict.fromkeys(key for values in settings for key in values)
    return {
        key: [values.get(key, "") for values in settings]
        for key in keys
        if len(runs) == 1
        or (key not in _ALWAYS_DIFFERENT and len({v.get(key) for v in settings if v}) > 1)
    }
