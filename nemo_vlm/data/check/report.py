"""A survey in words and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, astuple
from typing import Any

from nemo_vlm.config.run import DataConfig
from nemo_vlm.data import faults
from nemo_vlm.data.check.survey import Survey
from nemo_vlm.data.media.files import MISSING


def as_json(survey: Survey) -> dict[str, Any]:
    return {
        "records": survey.records,
        "usable": len(survey.good),
        "problems": [asdict(problem) for problem in survey.problems],
        "overlong": survey.overlong,
        "distributions": {name: asdict(spread) for name, spread in survey.distributions.items()},
        "packing": asdict(survey.packing) if survey.packing else None,
    }


def distribution_table(survey: Survey) -> list[list[str]]:
    """With a heading row."""
    rows = [
        [name.replace("_", " "), *(f"{n:,.1f}".removesuffix(".0") for n in astuple(spread))]
        for name, spread in survey.distributions.items()
    ]
    return [["", "min", "median", "mean", "90%", "99%", "max"], *rows] if rows else []


def summary(survey: Survey, data: DataConfig) -> Iterator[str]:
    """Sentences, the verdict last."""
    for index in survey.files:
        yield from (f"{index.path} {note}." for note in index.notes)
    fate = "truncated or left out" if data.truncate else "left out"
    overlong = f"{survey.overlong:,} sample(s) exceed data.seq_length={data.seq_length}"
    yield f"{overlong}, and are {fate}." if survey.overlong else f"{overlong}."
    if packing := survey.packing:
        yield (
            f"An epoch has {packing.steps_per_epoch:,} step(s). In the first "
            f"{packing.steps_simulated}, a step has {packing.packs_per_step:g} pack(s), "
            f"{packing.fullness:.0%} full of {packing.pack_length:,} tokens, and shared prefixes "
            f"save {packing.shared:.0%} of the tokens."
        )
    bad = len(survey.problems)
    yield f"{survey.records:,} record(s): {len(survey.good):,} usable, {bad:,} bad."
    if not len(survey.good) or any(index.fault for index in survey.files):
        yield "Training cannot start on this data."
    elif bad / survey.records > data.max_bad_fraction:
        yield f"That is more than data.max_bad_fraction={data.max_bad_fraction:g} allows in a run."


def as_text(survey: Survey, data: DataConfig) -> Iterator[str]:
    """Every problem on a line of its own, but for a wrong media root, which is one message."""
    roots = {str(index.path): faults.wrong_root(index, data) for index in survey.files}
    for problem in survey.problems:
        if not (roots[problem.file] and problem.cause.startswith(MISSING)):
            yield f"{problem.file}:{problem.line}: {' '.join(problem.cause.splitlines())}"
    yield from filter(None, roots.values())
    if survey.problems:
        yield ""
    if table := distribution_table(survey):
        for name, *figures in table:
            yield f"{name:<18}" + "".join(f"{figure:>10}" for figure in figures)
        yield ""
    yield from summary(survey, data)
