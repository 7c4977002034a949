"""`--multirun`: a job for each combination of values, run here or through a Hydra launcher.

Every job's config is resolved before the first one starts. So a mistake in the last job costs
nothing, and a requeued job comes back with the very same config and folder.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig
from submitit.core.utils import FailedSubmissionError, UncompletedJobError

from nemo_vlm.commands.console import calm
from nemo_vlm.commands.status import exit_status
from nemo_vlm.config.compose import Composer
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.overrides import quote
from nemo_vlm.config.run import RunConfig

logger = logging.getLogger(__name__)

_REQUEUES = 20  # Hydra's default is none, which ends a job at its first time limit
_CPUS_PER_TASK = 8  # SLURM's default is one, for a rank and all of its data workers
_NO_HYDRA_OUTPUT = [
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.output_subdir=null",
    "hydra.job.chdir=false",
]


@dataclass(frozen=True)
class _Job:
    label: str  # the settings in which it differs from the others
    config: RunConfig
    extras: list[Any]


@dataclass
class _Task:
    """What the launcher calls for each job, in this process or, pickled, in another."""

    run: Callable[..., int | None]
    jobs: list[_Job]
    stopped: int = 0

    def __call__(self, _: DictConfig) -> int:
        if self.stopped:
            return self.stopped
        calm()
        number = HydraConfig.get().job.num
        job = self.jobs[number]
        logger.info("Job %d: %s", number, job.label)
        status = exit_status(lambda: self.run(job.config, *job.extras))
        if status > 128:  # a signal: it was meant for the whole sweep
            self.stopped = status
        return status


def run_sweep(
    composer: Composer,
    overrides: list[str],
    resolve: Callable[[Composer, Sequence[str]], tuple[Any, ...]],
    run: Callable[..., int | None],
) -> int:
    """Runs every job, even after one fails, and returns the first failure's exit status."""
    combinations = _combinations(composer, overrides)
    resolved = [resolve(composer, combination) for combination in combinations]
    folder = Path(resolved[0][0].run_dir)
    jobs = []
    for number, (config, *extras) in enumerate(resolved):
        label = _label(combinations[number], combinations)
        jobs.append(_Job(label, _in_sweep(config, folder, number, label), extras))

    own = [*_NO_HYDRA_OUTPUT, f"hydra.sweep.dir={quote(str(folder))}"]
    settings, loader = _with_hydra(composer, [*combinations[0], *own])
    if "tasks_per_node" in settings.hydra.launcher:
        _configure_submitit(settings.hydra.launcher, jobs, overrides)
        logger.info("Submitting %d job(s). Their output is in %s", len(jobs), folder / ".submitit")
    HydraConfig.instance().set_config(settings)
    launcher = Plugins.instance().instantiate_launcher(
        hydra_context=HydraContext(config_loader=loader, callbacks=Callbacks(settings)),
        task_function=_Task(run, jobs),
        config=settings,
    )
    try:
        statuses = [result.return_value for result in launcher.launch(combinations, 0)]
    except (FailedSubmissionError, UncompletedJobError, OSError) as error:
        raise UserError(f"The sweep in {folder} did not finish: {error}") from None
    for job, status in zip(jobs, statuses, strict=True):
        ending = "done" if not status else "stopped" if status > 128 else f"FAILED ({status})"
        logger.info("%s: %s, %s", job.config.run_dir, job.label, ending)
    return next((status for status in statuses if status), 0)


def _combinations(composer: Composer, overrides: list[str]) -> list[list[str]]:
    """Each job's overrides. An experiment may add sweeps of its own under hydra.sweeper.params."""

    def split(overrides: list[str]) -> list[list[str]]:
        with composer.hydra():
            parser = OverridesParser.create(GlobalHydra.instance().config_loader())
            return BasicSweeper.split_arguments(parser.parse_overrides(overrides), None)[0]

    sweeper = _with_hydra(composer, split(overrides)[0])[0].hydra.sweeper
    require(
        sweeper._target_.endswith(".BasicSweeper"),
        "Only Hydra's basic sweeper is supported. Remove hydra/sweeper=, and list values as a,b.",
    )
    listed = [f"{key}={values}" for key, values in (sweeper.params or {}).items()]
    return split([*composer.translate(listed, sweeping=True), *overrides])


def _with_hydra(composer: Composer, overrides: list[str]) -> tuple[DictConfig, ConfigLoader]:
    with composer.hydra():
        settings = hydra.compose(composer.config_name, overrides, return_hydra_config=True)
        return settings, GlobalHydra.instance().config_loader()


def _label(combination: list[str], combinations: list[list[str]]) -> str:
    own = [item for item in combination if not all(item in other for other in combinations)]
    return " ".join(item.lstrip("+") for item in own)


def _in_sweep(config: RunConfig, folder: Path, number: int, label: str) -> RunConfig:
    settings = config.logger
    if settings.type == "wandb":
        name = settings.name or label or None
        settings = replace(settings, group=settings.group or folder.name, name=name)
    return replace(config, run_dir=str(folder / str(number)), logger=settings)


def _configure_submitit(launcher: DictConfig, jobs: list[_Job], overrides: list[str]) -> None:
    """One task for each rank, cores for its data workers, and a requeue at the time limit."""

    def is_unset(key: str, default: int) -> bool:
        typed = any(item.lstrip("+").startswith(f"hydra.launcher.{key}=") for item in overrides)
        return launcher.get(key) == default and not typed

    for ours, theirs in (("devices", "tasks_per_node"), ("num_nodes", "nodes")):
        count, *others = {getattr(job.config.trainer, ours) for job in jobs}
        require(
            not others,
            f"The jobs of one submission share one size, so trainer.{ours} cannot be swept here. "
            "Submit a sweep for each value.",
        )
        require(
            is_unset(theirs, 1) or launcher[theirs] == count,
            f"hydra.launcher.{theirs}={launcher[theirs]} contradicts trainer.{ours}={count}: each "
            f"rank is one task. Set only trainer.{ours}.",
        )
        launcher[theirs] = count
    if "max_num_timeout" not in launcher:
        require(
            launcher.nodes == 1,
            "hydra/launcher=submitit_local has one node. Set trainer.num_nodes=1, or use "
            "hydra/launcher=submitit_slurm.",
        )
        return
    if is_unset("max_num_timeout", 0):
        launcher.max_num_timeout = _REQUEUES
    _ask_for_cpus(launcher)
    if not (launcher.gpus_per_node or launcher.gpus_per_task or launcher.gres):
        logger.warning("No GPU is asked of SLURM. To get some, set hydra.launcher.gpus_per_node.")


def _ask_for_cpus(launcher: DictConfig) -> None:
    extra = {str(name).replace("-", "_") for name in launcher.additional_parameters}
    if launcher.cpus_per_gpu or extra & {"cpus_per_task", "cpus_per_gpu"}:
        return
    if launcher.cpus_per_task is None:
        launcher.cpus_per_task = _CPUS_PER_TASK
        logger.info("Each task asks for %d CPUs (hydra.launcher.cpus_per_task).", _CPUS_PER_TASK)
    # In some releases of SLURM, srun does not inherit this from sbatch.
    inherit = f"export SRUN_CPUS_PER_TASK={launcher.cpus_per_task}"
    launcher.setup = [inherit, *(launcher.setup or ())]
