"""Reads what a report shows from a run folder, which may be in use, damaged or from any release."""

import contextlib
import json
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from nemo_vlm.checkpoint import folders
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import as_dict, read_config
from nemo_vlm.config.run import RunConfig
from nemo_vlm.run_folder.folder import RunFolder
from nemo_vlm.run_folder.jsonl import JsonLines
from nemo_vlm.run_folder.secrets import without_secrets

ANSWERS_FILE = "val_answers.jsonl"

Series = dict[int, float]  # a metric's value by step, with NaN where it was not finite


@dataclass(frozen=True)
class SampleAnswer:
    """A row of `val_answers.jsonl`: the answer to one validation sample at one step."""

    step: int
    index: int  # the sample's index in the validation data
    record: str  # its file and line
    question: str
    references: tuple[str, ...]
    answer: str
    right: bool
    cut_off: bool
    pictures: tuple[str, ...] = ()  # data URIs, in the sample's first row only


@dataclass(frozen=True)
class RunHistory:
    """What a run has logged so far.

    Attributes:
        folder: The run folder.
        config: The settings of the latest start without secrets, or None if they cannot be read.
        metrics: Each metric's series.
        answers: The sample answers of every validation, oldest first.
        total_steps: The run's planned length, if it is known.
        resumed_after: The step that each restart resumed from.
        updated: When a step was last logged.
    """

    folder: Path
    config: RunConfig | None
    metrics: dict[str, Series]
    answers: list[SampleAnswer]
    total_steps: int | None
    resumed_after: list[int]
    updated: datetime | None

    @property
    def last_step(self) -> int:
        """The last step that was logged, or 0."""
        return max((max(series) for series in self.metrics.values()), default=0)

    @property
    def best_step(self) -> int | None:
        """The step with the best `checkpoint.keep_best` score, chosen as for `checkpoints/best`."""
        if not (self.config and (name := self.config.checkpoint.keep_best)):
            return None
        scores = {
            step: folders.signed_score({name: value}, self.config.checkpoint)
            for step, value in self.metrics.get(name, {}).items()
            if step and math.isfinite(value)  # the model before training is never saved
        }
        return max(scores, key=scores.__getitem__, default=None)

    @property
    def settings(self) -> dict[str, str]:
        """Every setting's value as text, by dotted key."""
        return _as_text(as_dict(self.config)) if self.config else {}


def read_history(folder: Path, total_steps: int | None = None) -> RunHistory:
    """Reads a run folder, without changing it or running any code that it names.

    Args:
        folder: The run folder.
        total_steps: The run's length. By default, it is taken from the newest checkpoint.
    """
    config = None
    with contextlib.suppress(UserError):  # the curves are still worth showing
        config = without_secrets(read_config(folder / "config.yaml"))
    with contextlib.suppress(OSError, ValueError, LookupError):  # none yet, or a damaged one
        newest = folders.newest_first(folder / "checkpoints")[0]
        total_steps = total_steps or folders.read_record(newest)["total_steps"]
    file, starts = folder / "metrics.jsonl", RunFolder(str(folder)).record().get("starts", [])
    return RunHistory(
        folder,
        config,
        _read_metrics(file),
        read_answers(folder / ANSWERS_FILE),
        total_steps,
        resumed_after=[start["after_step"] for start in starts[1:]],
        updated=datetime.fromtimestamp(file.stat().st_mtime, UTC) if file.exists() else None,
    )


def read_answers(file: Path) -> list[SampleAnswer]:
    """Returns the valid rows of a `val_answers.jsonl`, which may not exist."""
    answers, adapter = [], TypeAdapter(SampleAnswer)
    for row in JsonLines(file).read():
        with contextlib.suppress(ValidationError):
            answers.append(adapter.validate_python(row))
    return answers


def _read_metrics(file: Path) -> dict[str, Series]:
    """Returns each metric's series, in order of step."""
    metrics: dict[str, Series] = {}
    for row in JsonLines(file).read():
        if not isinstance(step := row.get("step"), int):
            continue
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float | None):
                metrics.setdefault(name, {})[step] = math.nan if value is None else value
    return {name: dict(sorted(series.items())) for name, series in metrics.items()}


def _as_text(settings: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Returns nested settings as text by dotted key."""
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _as_text(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            flat[f"{prefix}{key}"] = text
    return flat
