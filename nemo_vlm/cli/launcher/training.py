"""Launches a training job, and brings its report up to date however the job ends."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from nemo_vlm.cli.launcher.launch import launch, print_to_stderr
from nemo_vlm.cli.launcher.rank import Job
from nemo_vlm.config.run import RunConfig
from nemo_vlm.resolve import FIRST_STAGE
from nemo_vlm.run_folder.folder import RunFolder, check_folder_is_free


def launch_training(
    config: RunConfig, job: Job, report: Callable[[str], object] = print_to_stderr
) -> int:
    """Calls `launch`, and then rewrites `report.html` with the reason why the job ended early.

    A rank that is killed cannot do that itself. A job that fails before it starts to train, as when
    its settings do not match the folder's, leaves the page as it was.
    """
    folders = [Path(config.run_dir), Path(config.run_dir, FIRST_STAGE)]
    starts_before = {folder: _count_starts(folder) for folder in folders}

    def report_failure(message: str) -> None:
        report(message)
        if started := [f for f in folders if _count_starts(f) > starts_before[f]]:
            _refresh(started[0], message)

    status = launch(config, job, check_folder_is_free, report_failure)
    if status == 0 and 0 < starts_before[folders[0]] == _count_starts(folders[0]):
        _refresh(folders[0], "")  # it had finished, and an error of its export is now resolved
    return status


def _count_starts(folder: Path) -> int:
    return len(RunFolder(str(folder)).record().get("starts", []))


def _refresh(folder: Path, note: str) -> None:
    from nemo_vlm.reporting.run_report.page import refresh_report  # not needed for --help

    with contextlib.suppress(Exception):  # the job's own result is what the user must see
        refresh_report(folder, note)
