"""Runs `--multirun` sweeps: Hydra's sweeper proposes the jobs, and Hydra's launcher runs them.

`_CheckingLauncher` sits between the two, and validates all the configs of a batch before its first
job starts. So a mistake in the last job wastes no compute, and a requeued job comes back with the
same config and folder.
"""

import logging
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf
from submitit.core.utils import FailedSubmissionError, UncompletedJobError

from nemo_vlm.cli.launcher.console import configure_console
from nemo_vlm.cli.status import exit_status
from nemo_vlm.config.compose import Composer
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.overrides import parse, quote
from nemo_vlm.config.run import RunConfig
from nemo_vlm.run_folder.jsonl import JsonLines

logger = logging.getLogger(__name__)

_MAX_REQUEUES = 20  # Hydra's default is none, which ends a job at its first time limit
_CPUS_PER_TASK = 8  # SLURM's default is one CPU, for a rank and all of its data workers
_NO_HYDRA_OUTPUT = [
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.output_subdir=null",
    "hydra.job.chdir=false",
]
_SWEEP_ERRORS = (HydraException, FailedSubmissionError, UncompletedJobError, OSError, ValueError)


@dataclass(frozen=True)
class _Job:
    """One job of a sweep, with the arguments for the command's function."""

    label: str  # the overrides in which this job differs from the others
    config: RunConfig
    extras: list[Any]


@dataclass
class _Task:
    """The function that Hydra's launcher calls for each job. It may be pickled to run elsewhere."""

    run: Callable[..., int | None]
    jobs: dict[int, _Job]
    stopped: int = 0  # the exit status of a job that a signal stopped

    def __call__(self, _: DictConfig) -> int:
        if self.stopped:
            return self.stopped
        configure_console()
        number = HydraConfig.get().job.num
        job = self.jobs[number]
        logger.info("Job %d: %s", number, job.label)
        status = exit_status(lambda: self.run(job.config, *job.extras))
        if status > 128:  # stopped by a signal, which was meant for the whole sweep
            self.stopped = status
        return status


@dataclass
class _CheckingLauncher:
    """Validates and launches each batch of jobs, and returns their `metrics` to the sweeper."""

    composer: Composer
    hydra_overrides: list[str]
    resolve: Callable[[Composer, Sequence[str]], tuple[Any, ...]]
    run: Callable[..., int | None]
    fixed_keys: set[str]  # the overridden keys that are not swept
    metrics: list[str]  # empty for the basic sweeper, which only runs its grid
    folder: Path = Path()  # the first job's run_dir
    status: int = 0  # the exit status of the first job that failed

    def launch(self, batch: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """Runs a batch of jobs, each given as a list of overrides. Hydra's sweeper calls this."""
        resolved = [self.resolve(self.composer, [*job, *self.hydra_overrides]) for job in batch]
        if initial_job_idx == 0:
            self.folder = Path(resolved[0][0].run_dir)
        start = initial_job_idx
        if self.metrics:  # a search that is run again draws new values, which need new folders
            used_numbers = (
                int(path.name) for path in self.folder.glob("*") if path.name.isdecimal()
            )
            start = max(used_numbers, default=-1) + 1
        jobs = {}
        for number, (config, *extras) in enumerate(resolved, start):
            swept = [
                item for item in batch[number - start] if _override_key(item) not in self.fixed_keys
            ]
            label = " ".join(item.lstrip("+") for item in swept)
            jobs[number] = _Job(label, _job_config(config, self.folder, number, label), extras)

        settings, context = _compose(self.composer, [*batch[0], *self.hydra_overrides], self.folder)
        if "tasks_per_node" in settings.hydra.launcher:
            _configure_submitit(settings.hydra.launcher, [*jobs.values()], self.hydra_overrides)
            output = self.folder / ".submitit"
            logger.info("Submitting %d job(s). Their output is in %s", len(jobs), output)
        HydraConfig.instance().set_config(settings)
        launcher = Plugins.instance().instantiate_launcher(context, _Task(self.run, jobs), settings)
        try:
            statuses = [result.return_value for result in launcher.launch(batch, start)]
        except KeyboardInterrupt:
            if _is_slurm(settings.hydra.launcher):
                logger.warning("The jobs continue. squeue lists them, and scancel stops them.")
            raise
        for job, status in zip(jobs.values(), statuses, strict=True):
            outcome = "done" if not status else "stopped" if status > 128 else f"FAILED ({status})"
            logger.info("%s: %s, %s", job.config.run_dir, job.label, outcome)
            self.status = self.status or status
        if max(statuses) > 128:
            raise SystemExit(self.status)
        return list(map(self._job_return, jobs.values(), statuses))

    def _job_return(self, job: _Job, status: int) -> JobReturn:
        """Returns a job's last logged values of `metrics`, in the form that the sweeper expects."""
        rows = JsonLines(Path(job.config.run_dir, "metrics.jsonl")).read()
        last_values = {name: value for row in rows for name, value in row.items()}
        for name in self.metrics:
            require(
                status or name in last_values,
                f"{job.config.run_dir} logged no {name}. Set optimized_metric to one of "
                f"{', '.join(last_values) or 'the metrics of a command that logs some'}.",
            )
        values = [None if status else last_values[name] for name in self.metrics]
        result = JobReturn(overrides=[job.label], status=JobStatus.COMPLETED)
        result.return_value = values[0] if len(values) == 1 else values
        if None in values:  # a NaN is logged as None too
            result.status = JobStatus.FAILED
            result.return_value = UserError(
                f"{job.config.run_dir} failed or has no finite {' and '.join(self.metrics)}. To "
                "let a search continue after that, raise hydra.sweeper.max_failure_rate."
            )
        return result


def run_sweep(
    composer: Composer,
    overrides: list[str],
    resolve: Callable[[Composer, Sequence[str]], tuple[Any, ...]],
    run: Callable[..., int | None],
) -> int:
    """Runs every job of a sweep.

    Args:
        composer: Composes the command's config.
        overrides: The command line's overrides, including the swept ones and Hydra's.
        resolve: Turns one job's overrides into the arguments for `run`.
        run: The command's function.

    Returns:
        For a grid, the exit status of the first job that failed, or 0. For a search, 0.
    """
    hydra_overrides = [item for item in overrides if parse(item).is_hydra_override()]
    # Use a temporary folder, because the basic sweeper saves the command line, including any
    # secrets, before any job has been validated.
    with tempfile.TemporaryDirectory(prefix="nemo-vlm-") as scratch:
        settings, context = _compose(composer, overrides, Path(scratch))
        yaml_overrides = []
        if params := settings.hydra.sweeper.get("params"):
            yaml_overrides = composer.translate(
                [f"{key}={params[key]}" for key in params], sweeping=True
            )
            settings.hydra.sweeper.params = {}
        arguments = [item for item in (*yaml_overrides, *overrides) if item not in hydra_overrides]
        last_by_key = {_override_key(item): parse(item) for item in arguments}
        fixed_keys = {key for key in last_by_key if not last_by_key[key].is_sweep_override()}
        launcher = _CheckingLauncher(
            composer, hydra_overrides, resolve, run, fixed_keys, _optimized_metrics(settings)
        )
        try:
            sweeper: Any = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=run, config=settings
            )
            sweeper = getattr(sweeper, "sweeper", sweeper)  # a plug-in wraps its implementation
            sweeper.launcher = launcher
            # Our launcher validates, with clearer messages.
            sweeper.validate_batch_is_legal = lambda _: None
            # A grid's last trial raises in Study.stop if it failed.
            if optuna := sys.modules.get("optuna"):
                optuna.Study.stop = lambda _: None
            sweeper.sweep(arguments)
        except _SWEEP_ERRORS as error:
            raise UserError(f"The sweep did not finish: {error}") from None
        for file in Path(scratch).iterdir() if launcher.metrics else ():
            logger.info("%s:\n%s", shutil.copy(file, launcher.folder), file.read_text().rstrip())
    return 0 if launcher.metrics else launcher.status


def _compose(
    composer: Composer, overrides: list[str], folder: Path
) -> tuple[DictConfig, HydraContext]:
    """Returns the composed settings, including `hydra.*`, and the context for Hydra's plug-ins."""
    with composer.hydra():
        loader = GlobalHydra.instance().config_loader()
        first_values = map(_first_value, OverridesParser.create(loader).parse_overrides(overrides))
        overrides = [*first_values, *_NO_HYDRA_OUTPUT, f"hydra.sweep.dir={quote(str(folder))}"]
        settings = hydra.compose(composer.config_name, overrides, return_hydra_config=True)
        return settings, HydraContext(loader, Callbacks(settings))


def _first_value(override: Any) -> str:
    """Returns an override as text, with a swept value replaced by the sweep's first value."""
    if override.is_hydra_override() or not override.is_sweep_override():
        return override.input_line
    if override.is_interval_sweep():
        return f"{override.get_key_element()}={override.value().start}"
    return f"{override.get_key_element()}={next(override.sweep_string_iterator())}"


def _optimized_metrics(settings: DictConfig) -> list[str]:
    """Returns the names of the metrics that a search optimizes. The basic sweeper has none."""
    names = settings.get("optimized_metric")
    if settings.hydra.sweeper._target_.endswith(".BasicSweeper"):
        require(not names, "optimized_metric needs a sweeper that searches: hydra/sweeper=optuna.")
        return []
    return list(names) if OmegaConf.is_list(names) else [names or "val/loss"]


def _override_key(override: str) -> str:
    return override.partition("=")[0]


def _job_config(config: RunConfig, folder: Path, number: int, label: str) -> RunConfig:
    """Gives a job a numbered folder inside the sweep's, and a default W&B name and group."""
    logger_config = config.logger
    if logger_config.type == "wandb":
        name = logger_config.name or label or None
        logger_config = replace(logger_config, group=logger_config.group or folder.name, name=name)
    return replace(config, run_dir=str(folder / str(number)), logger=logger_config)


def _configure_submitit(launcher: DictConfig, jobs: list[_Job], overrides: list[str]) -> None:
    """Requests one task per rank, CPUs for the data workers, and requeueing at the time limit."""

    def is_unset(key: str, default: int) -> bool:
        on_command_line = any(
            item.lstrip("+").startswith(f"hydra.launcher.{key}=") for item in overrides
        )
        return launcher.get(key) == default and not on_command_line

    for trainer_key, launcher_key in (("devices", "tasks_per_node"), ("num_nodes", "nodes")):
        count, *other_counts = {getattr(job.config.trainer, trainer_key) for job in jobs}
        require(
            not other_counts,
            f"The jobs of one submission all have the same size, so trainer.{trainer_key} cannot "
            "be swept here. Submit a sweep for each value.",
        )
        require(
            is_unset(launcher_key, 1) or launcher[launcher_key] == count,
            f"hydra.launcher.{launcher_key}={launcher[launcher_key]} contradicts "
            f"trainer.{trainer_key}={count}: each rank is one task. "
            f"Set only trainer.{trainer_key}.",
        )
        launcher[launcher_key] = count
    if not _is_slurm(launcher):
        require(
            launcher.nodes == 1,
            "hydra/launcher=submitit_local has one node. Set trainer.num_nodes=1, or use "
            "hydra/launcher=submitit_slurm.",
        )
        return
    if is_unset("max_num_timeout", 0):
        launcher.max_num_timeout = _MAX_REQUEUES
    _request_cpus(launcher)
    if not (launcher.gpus_per_node or launcher.gpus_per_task or launcher.gres):
        logger.warning(
            "The jobs request no GPUs from SLURM. To get some, set hydra.launcher.gpus_per_node."
        )


def _is_slurm(launcher: DictConfig) -> bool:
    return "max_num_timeout" in launcher  # only the SLURM launcher has this key


def _request_cpus(launcher: DictConfig) -> None:
    """Sets a default number of CPUs per task, unless the user requested CPUs in another way."""
    sbatch_options = {str(name).replace("-", "_") for name in launcher.additional_parameters}
    if launcher.cpus_per_gpu or sbatch_options & {"cpus_per_task", "cpus_per_gpu"}:
        return
    if launcher.cpus_per_task is None:
        launcher.cpus_per_task = _CPUS_PER_TASK
        logger.info("Each task asks for %d CPUs (hydra.launcher.cpus_per_task).", _CPUS_PER_TASK)
    # In some releases of SLURM, srun does not inherit this from sbatch.
    export_command = f"export SRUN_CPUS_PER_TASK={launcher.cpus_per_task}"
    launcher.setup = [export_command, *(launcher.setup or ())]
