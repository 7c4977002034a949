"""Presents a survey as text and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, astuple
from typing import Any

from nemo_vlm.config.run import DataConfig
from nemo_vlm.data import faults
from nemo_vlm.data.check.survey import UNCONFIRMED, Survey
from nemo_vlm.data.media.files import MISSING


def as_json(survey: Survey) -> dict[str, Any]:
    return {
        "records": survey.records,
        "usable": len(survey.good),
        "problems": [asdict(problem) for problem in survey.problems],
        **asdict(survey.notices),
        "overlong": survey.overlong,
        "distributions": {name: asdict(spread) for name, spread in survey.distributions.items()},
        "packing": asdict(survey.packing) if survey.packing else None,
    }


def distribution_table(survey: Survey) -> list[list[str]]:
    """Returns the distributions as rows of text, under a row of headings."""
    rows = [
        [name.replace("_", " "), *(f"{n:,.1f}".removesuffix(".0") for n in astuple(spread))]
        for name, spread in survey.distributions.items()
    ]
    return [["", "min", "median", "mean", "90%", "99%", "max"], *rows] if rows else []


def verdict(survey: Survey, data: DataConfig) -> str:
    bad = len(survey.problems)
    counts = f"Records: {survey.records:,}, of which {len(survey.good):,} usable and {bad:,} bad."
    is_refused = any(i.fault or faults.unconfirmed_text(i, data) for i in survey.files)
    if is_refused or not len(survey.good):
        return f"{counts} Training cannot start on this data."
    if bad / survey.records > data.max_bad_fraction:
        return f"{counts} A run stops above data.max_bad_fraction={data.max_bad_fraction:g}."
    return counts


def remarks(survey: Survey, data: DataConfig) -> Iterator[str]:
    for index in survey.files:
        yield from (f"{index.path} {note}." for note in index.notes)
    refusals = [faults.unconfirmed_text(index, data) for index in survey.files]
    yield from filter(None, refusals)
    others = [index for index, refusal in zip(survey.files, refusals, strict=True) if not refusal]
    for message in faults.notices_of(others).messages():
        yield f"Warning: {message}"
    yield f"Samples with no image or video: {survey.notices.without_media:,}."
    yield f"Samples longer than data.seq_length={data.seq_length}: {survey.overlong:,}."
    if packing := survey.packing:
        yield f"Steps in an epoch: {packing.steps_per_epoch:,}."
        yield (
            f"Packs in a step: {packing.packs_per_step:g}, on average {packing.fullness:.0%} full "
            f"of {packing.pack_length:,} tokens. Shared prefixes save {packing.shared:.0%}."
        )


def as_text(survey: Survey, data: DataConfig) -> Iterator[str]:
    """Yields a line for each problem. One that affects a whole file is reported once."""
    roots = {str(index.path): faults.wrong_root(index, data) for index in survey.files}
    for problem in survey.problems:
        is_under_root = roots[problem.file] and problem.cause.startswith(MISSING)
        if not is_under_root and problem.cause != UNCONFIRMED:
            yield f"{problem.file}:{problem.line}: {' '.join(problem.cause.splitlines())}"
    yield from filter(None, roots.values())
    if survey.problems:
        yield ""
    if table := distribution_table(survey):
        for name, *figures in table:
            yield f"{name:<18}" + "".join(f"{figure:>10}" for figure in figures)
        yield ""
    yield from remarks(survey, data)
    yield verdict(survey, data)
