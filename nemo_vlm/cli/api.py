"""`nemo_vlm.load_config`, `train` and `evaluate`: the commands as Python functions."""

import json
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from nemo_vlm import resolve
from nemo_vlm.cli import evaluate as evaluate_command
from nemo_vlm.cli.launcher.console import configure_console
from nemo_vlm.cli.launcher.launch import handling_signals, launch
from nemo_vlm.cli.launcher.rank import Job
from nemo_vlm.cli.launcher.training import launch_training
from nemo_vlm.cli.status import INTERRUPTED
from nemo_vlm.config.compose import Composer
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.paths import absolute, default_cache_dir
from nemo_vlm.config.run import DataSource, RunConfig
from nemo_vlm.parallel.importing import importing_megatron
from nemo_vlm.parallel.spawning import make_picklable, spawn
from nemo_vlm.run_folder.jsonl import JsonLines
from nemo_vlm.training.interruptions import STOP_SIGNALS


@dataclass(frozen=True)
class TrainResult:
    """The result of a finished run. It can be used as a path, as in `nemo_vlm.load(result)`."""

    run_dir: Path
    metrics: dict[str, float]  # the last row of metrics.jsonl

    def __fspath__(self) -> str:
        return str(self.run_dir)


@dataclass(frozen=True)
class EvaluationResult:
    """The result of an evaluation, which is also in the files of its folder."""

    run_dir: Path
    metrics: dict[str, float]  # the row of metrics.jsonl
    predictions: list[dict[str, Any]] = field(repr=False)  # the rows of predictions.jsonl


def load_config(*overrides: str) -> RunConfig:
    """Returns the validated config that `nemo-vlm-train` would use with these overrides.

    Args:
        *overrides: Settings as they are typed on the command line, such as `"optim.lr=1e-4"`.
    """
    _check_strings(overrides)
    return resolve.load_config(overrides)


def train(*overrides: str | RunConfig, train: Any = None, val: Any = None) -> TrainResult:
    """Trains a model, as `nemo-vlm-train` does.

    Training runs in child processes, so the calling process keeps neither the model nor its memory.

    Args:
        *overrides: Settings such as `"optim.lr=1e-4"`, or a single config from `load_config`.
        train: A list of records or a `datasets.Dataset`, in place of `data.train`.
        val: The same, in place of `data.val`.

    Returns:
        The run's folder and its last logged metrics.

    Raises:
        UserError: The settings or the data have a mistake.
        KeyboardInterrupt: The run was stopped with Ctrl-C.
        SystemExit: The run was stopped by another signal.
        RuntimeError: The run failed for any other reason.
    """
    match overrides:
        case [RunConfig() as config]:
            files = _write_records(config.cache_dir, train=train, val=val)
            sources: Any = {split: (DataSource(path=path),) for split, path in files.items()}
            config = replace(config, data=replace(config.data, **sources))
        case _:
            config = load_config(*_with_records(Composer("train"), overrides, train=train, val=val))
    with tempfile.TemporaryDirectory(prefix="nemo-vlm-") as scratch:
        result_file = Path(scratch, "result")
        _run("Training", launch_training, config, partial(_train, result_file))
        run_dir, metrics = json.loads(result_file.read_text())
    return TrainResult(Path(run_dir), metrics)


def evaluate(*overrides: str | os.PathLike[str], val: Any = None) -> EvaluationResult:
    """Scores a model or a server in child processes, as `nemo-vlm-evaluate` does.

    It raises the same errors as `train`.

    Args:
        *overrides: Settings such as `"data.val=val.jsonl"`. The first may instead be the model, as
            `nemo_vlm.load` takes it.
        val: A list of records or a `datasets.Dataset`, in place of `data.val`.

    Returns:
        The evaluation's folder, its metrics and every prediction.
    """
    match overrides:
        case [model, *rest] if isinstance(model, os.PathLike) or _names_a_model(model):
            overrides = (f"model.pretrained={os.fspath(model)}", *rest)
    composer = Composer("evaluate", evaluate_command.EvaluateOptions)
    translated = composer.translate(_with_records(composer, overrides, val=val))
    arguments = evaluate_command.main.build_arguments(composer, translated)
    config, job = evaluate_command.prepare(*arguments)
    _run("The evaluation", launch, config, job)
    folder = Path(config.run_dir)
    (metrics,), predictions = (
        [dict(row) for row in JsonLines(folder / f"{name}.jsonl").read()]
        for name in ("metrics", "predictions")
    )
    return EvaluationResult(folder, metrics, predictions)


def _names_a_model(argument: object) -> bool:
    """Returns whether an argument is a folder or a hub id, and not a `key=value` setting."""
    return isinstance(argument, str) and (
        "=" not in argument or os.path.isdir(absolute(argument))  # noqa: PTH112
    )


def _check_strings(overrides: Sequence[object]) -> None:
    for override in overrides:
        require(
            isinstance(override, str),
            f'Pass each setting as a separate string, such as "optim.lr=1e-4", not as a '
            f"{type(override).__name__}. Records go in train= or val=.",
        )


def _with_records(composer: Composer, overrides: Sequence[Any], **splits: Any) -> list[str]:
    """Returns the overrides, and a `data.<split>` for each split that has records in memory."""
    _check_strings(overrides)
    if not (given := [split for split, records in splits.items() if records is not None]):
        return list(overrides)
    for split in given:
        require(
            not any(override.lstrip("+").startswith(f"data.{split}=") for override in overrides),
            f"{split}= and data.{split} both give the data. Leave one out.",
        )
    cache_dir = composer.settings(composer.translate(overrides)).get("cache_dir")
    files = _write_records(str(absolute(cache_dir or default_cache_dir())), **splits)
    return [*overrides, *(f"data.{split}={path}" for split, path in files.items())]


def _write_records(cache_dir: str, **splits: Any) -> dict[str, str]:
    """Writes each split's records to the cache, unless they are None, and returns the files."""
    from nemo_vlm.data.dataset import open_cache
    from nemo_vlm.data.readers.in_memory import check_records, write_records

    files = {}
    for split, records in splits.items():
        if records is not None:
            check_records(records, split)
            files[split] = str(write_records(records, split, open_cache(cache_dir)))
    return files


def _run(name: str, launch_ranks: Callable[..., int], config: RunConfig, job: Job) -> None:
    """Launches `job` from a child process, and raises if it fails. `name` starts a message."""
    with tempfile.TemporaryDirectory(prefix="nemo-vlm-") as scratch:
        failure_file = Path(scratch, "failure")
        start = partial(_launch, launch_ranks, config, make_picklable(job, config), failure_file)
        launcher = spawn(make_picklable(start, config), {})
        if threading.current_thread() is threading.main_thread():
            with handling_signals(launcher.send_signal):
                launcher.wait()
        if not (status := launcher.wait()):
            return
        message = (
            failure_file.read_text()
            if failure_file.exists()
            else f"{name} exited with status {status}."
        )
    if status in (INTERRUPTED, -signal.SIGINT):
        raise KeyboardInterrupt(message)
    if status - 128 in STOP_SIGNALS:
        raise SystemExit(message)
    if message.startswith("Error: "):
        raise UserError(message.removeprefix("Error: "))
    raise RuntimeError(message)


def _launch(
    launch_ranks: Callable[..., int], config: RunConfig, job: Job, failure_file: Path
) -> None:
    """Runs the launcher in a child process, and writes any error message to `failure_file`."""
    configure_console()
    try:
        status = launch_ranks(config, job, report=failure_file.write_text)
    except UserError as error:
        failure_file.write_text(f"Error: {error}")
        status = 1
    raise SystemExit(status)


def _train(result_file: Path, config: RunConfig) -> None:
    """Trains on one rank, and writes the run folder and the last metrics to `result_file`."""
    with importing_megatron():
        from nemo_vlm.cli.stages import train_stages
        from nemo_vlm.parallel.collectives import on_rank_zero

    def summarize() -> str:
        """Returns the run's folder and its last row of metrics, as JSON."""
        rows = list(JsonLines(Path(config.run_dir, "metrics.jsonl")).read())
        return json.dumps([config.run_dir, rows[-1] if rows else {}])

    train_stages(config)
    result_file.write_text(on_rank_zero(summarize))
