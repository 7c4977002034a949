"""Puts a preempted job back in SLURM's queue."""

import logging
import os
import re
import signal
import subprocess
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


def requeue_if_preempted(signals: set[int], submitit_handler: Any) -> None:
    """Requeues the SLURM job if it was preempted, or warned of its time limit by a signal.

    Args:
        signals: The stop signals that the job received.
        submitit_handler: The SIGUSR2 handler that was installed before ours. Under submitit, it
            requeues the job and exits.
    """
    if signal.SIGINT in signals:
        return
    job = _job_id()
    warned = bool(signals & {signal.SIGUSR1, signal.SIGUSR2})
    if not warned and not (job and _was_preempted(job)):
        return
    try:
        if "SUBMITIT_EXECUTOR" in os.environ and callable(submitit_handler):
            submitit_handler(signal.SIGUSR2, None)
        elif request := os.environ.get("NEMO_VLM_REQUEUE_FILE"):  # from scripts/train.sbatch
            Path(request).touch()
        elif job:
            _scontrol("requeue", job)
            logger.warning("SLURM job %s is back in the queue.", job)
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        reason = getattr(error, "stderr", None) or str(error)
        logger.warning("The job was not requeued: %s", reason.strip())


def _job_id() -> str | None:
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def _was_preempted(job: str) -> bool:
    """Asks SLURM whether the job was preempted.

    SIGTERM alone does not show this: `scancel` sends it too, and that job must stay cancelled.
    """
    try:
        return bool(re.search(r"\bPreemptTime=\d", _scontrol("show", "job", job)))
    except (OSError, subprocess.SubprocessError):
        return False


def _scontrol(*arguments: str) -> str:
    """Runs SLURM's scontrol, and returns its output."""
    command = ["scontrol", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
