"""Which stopped jobs are requeued. tests/integration does the same with a real SLURM."""

import signal

import pytest

from nemo_vlm.cli.launcher.launch import launch
from nemo_vlm.training.interruptions import Stopped
from tests.support.commands import RunningCommand
from tests.support.config import make_config

pytestmark = pytest.mark.slow

ARRAY = {"SLURM_ARRAY_JOB_ID": 70, "SLURM_ARRAY_TASK_ID": 2}


def stop(folder, number, **variables):
    """Launches a job that is stopped by a signal, and returns the ids that scontrol requeued."""

    def job(config):
        raise Stopped(number, "Stopped.")

    script = '#!/bin/sh\n[ "$1" = requeue ] && echo "$2" >> requeued\necho PreemptTime=$PREEMPTED\n'
    (folder / "scontrol").write_text(script)
    (folder / "scontrol").chmod(0o755)
    (folder / "requeued").touch()
    config, variables = make_config(folder), {"SLURM_JOB_ID": 77, "PATH": folder} | variables
    result = RunningCommand(lambda: launch(config, job), [], folder, variables).wait()
    assert result.code == 128 + number and result.err.endswith("Stopped.\n")
    return (folder / "requeued").read_text().split()


@pytest.mark.parametrize(
    ("number", "variables", "requeued"),
    [
        (signal.SIGUSR1, {}, ["77"]),
        (signal.SIGUSR2, ARRAY, ["70_2"]),
        (signal.SIGTERM, {"PREEMPTED": "2026-01-01T00:00:00"}, ["77"]),
        (signal.SIGTERM, {"PREEMPTED": "None"}, []),
        (signal.SIGINT, {"PREEMPTED": "2026-01-01T00:00:00"}, []),
    ],
)
def test_only_a_warned_or_preempted_job_is_requeued(tmp_path, number, variables, requeued):
    assert stop(tmp_path, number, **variables) == requeued


def test_a_batch_script_can_take_over_the_requeueing(tmp_path):
    assert stop(tmp_path, signal.SIGUSR1, NEMO_VLM_REQUEUE_FILE=tmp_path / "request") == []
    assert (tmp_path / "request").exists()
