"""`nemo_vlm.load_config` and `nemo_vlm.train`: the training command as Python functions."""

import json
import signal
import tempfile
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nemo_vlm import resolve
from nemo_vlm.cli.launcher.console import configure_console
from nemo_vlm.cli.launcher.launch import handling_signals
from nemo_vlm.cli.launcher.rank import Job
from nemo_vlm.cli.launcher.training import launch_training
from nemo_vlm.cli.status import INTERRUPTED
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.run import RunConfig
from nemo_vlm.parallel.spawning import make_picklable, spawn
from nemo_vlm.training.interruptions import STOP_SIGNALS


@dataclass(frozen=True)
class TrainResult:
    """The result of a finished run. It can be used as a path, as in `nemo_vlm.load(result)`."""

    run_dir: Path
    metrics: dict[str, float]  # the last row of metrics.jsonl

    def __fspath__(self) -> str:
        return str(self.run_dir)


def load_config(*overrides: str) -> RunConfig:
    """Returns the validated config that `nemo-vlm-train` would use with these overrides.

    Args:
        *overrides: Settings as they are typed on the command line, such as `"optim.lr=1e-4"`.
    """
    for override in overrides:
        require(
            isinstance(override, str),
            f'Pass each setting as a separate string, such as "optim.lr=1e-4", not as a '
            f"{type(override).__name__}.",
        )
    return resolve.load_config(overrides)


def train(*overrides: str | RunConfig) -> TrainResult:
    """Trains a model, as `nemo-vlm-train` does.

    Training runs in child processes, so the calling process keeps neither the model nor its memory.

    Args:
        *overrides: Settings such as `"optim.lr=1e-4"`, or a single config from `load_config`.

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
            pass
        case _:
            config = load_config(*overrides)  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory(prefix="nemo-vlm-") as scratch:
        result_file, failure_file = Path(scratch, "result"), Path(scratch, "failure")
        job = make_picklable(partial(_train, result_file), config)
        launcher = spawn(make_picklable(partial(_launch, config, job, failure_file), config), {})
        if threading.current_thread() is threading.main_thread():
            with handling_signals(launcher.send_signal):
                launcher.wait()
        if not (status := launcher.wait()):
            run_dir, metrics = json.loads(result_file.read_text())
            return TrainResult(Path(run_dir), metrics)
        message = (
            failure_file.read_text()
            if failure_file.exists()
            else f"Training exited with status {status}."
        )
    if status in (INTERRUPTED, -signal.SIGINT):
        raise KeyboardInterrupt(message)
    if status - 128 in STOP_SIGNALS:
        raise SystemExit(message)
    if message.startswith("Error: "):
        raise UserError(message.removeprefix("Error: "))
    raise RuntimeError(message)


def _launch(config: RunConfig, job: Job, failure_file: Path) -> None:
    """Runs the launcher in a child process, and writes any error message to `failure_file`."""
    configure_console()
    try:
        status = launch_training(config, job, report=failure_file.write_text)
    except UserError as error:
        failure_file.write_text(f"Error: {error}")
        status = 1
    raise SystemExit(status)


def _train(result_file: Path, config: RunConfig) -> None:
    """Trains on one rank, and writes the run folder and the last metrics to `result_file`."""
    from nemo_vlm.cli.stages import train_stages
    from nemo_vlm.parallel.collectives import on_rank_zero
    from nemo_vlm.run_folder.jsonl import JsonLines

    def summarize() -> str:
        """Returns the run's folder and its last row of metrics, as JSON."""
        rows = list(JsonLines(Path(config.run_dir, "metrics.jsonl")).read())
        return json.dumps([config.run_dir, rows[-1] if rows else {}])

    train_stages(config)
    result_file.write_text(on_rank_zero(summarize))
