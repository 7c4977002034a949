"""scripts/train.sbatch, run by bash with fake SLURM commands."""

import os
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "scripts/train.sbatch"


def submit(folder, image, status, **variables):
    srun = f'[ -z "$ASKS" ] || touch "$NEMO_VLM_REQUEUE_FILE"; exit {status}'
    for name, ending in (("srun", srun), ("scontrol", "echo PreemptTime=$PREEMPTED")):
        script = f'#!/bin/sh\nenv > {name}.env\nprintf "%s\\n" {name} "$@"\n{ending}\n'
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_NTASKS_PER_NODE": "4"}
    job |= {"SLURM_CPUS_PER_TASK": "8", "IMAGE": image, "PATH": f"{folder}:{os.environ['PATH']}"}
    job |= {"HOME": folder / "home", **variables}
    line = ["bash", SCRIPT, "data.prompt=What is $this?"]
    result = subprocess.run(line, env=job, cwd=folder, capture_output=True, text=True)
    assert result.returncode == status
    return result.stdout.splitlines()


@pytest.mark.parametrize(
    ("image", "word"), [("a.sif", "apptainer"), ("a.sqsh", "--container-image=a.sqsh")]
)
def test_the_job_gets_the_allocations_size_and_the_users_arguments(tmp_path, image, word):
    words = submit(tmp_path, image, 0)
    sizes = ["trainer.num_nodes=2", "trainer.devices=4"]
    assert word in words and words[-4:] == ["nemo-vlm-train", *sizes, "data.prompt=What is $this?"]


@pytest.mark.parametrize(
    ("status", "variables", "requeued"),
    [
        (128 + signal.SIGUSR1, {}, "7"),
        (128 + signal.SIGUSR1, {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}, "7_3"),
        (128 + signal.SIGTERM, {"PREEMPTED": "2026-01-01T00:00:00"}, "7"),
        (128 + signal.SIGTERM, {"PREEMPTED": "None"}, None),
        (0, {"PREEMPTED": "2026-01-01T00:00:00"}, None),
        (1, {}, None),
    ],
)
def test_only_a_warned_or_preempted_job_is_requeued(tmp_path, status, variables, requeued):
    words = submit(tmp_path, "a.sif", status, **variables)
    assert dict(pairwise(words)).get("requeue") == requeued


def test_a_run_that_asks_is_requeued_even_if_srun_killed_a_task(tmp_path):
    assert "requeue" in submit(tmp_path, "a.sif", 128 + signal.SIGKILL, ASKS="yes")
    request = tmp_path / ".requeue-7"
    assert not request.exists()
    assert f"NEMO_VLM_REQUEUE_FILE={request}\n" in (tmp_path / "srun.env").read_text()


def test_an_earlier_attempts_request_does_not_requeue_a_finished_job(tmp_path):
    (tmp_path / ".requeue-7").touch()
    assert "requeue" not in submit(tmp_path, "a.sif", 0)


@pytest.mark.parametrize(
    ("variables", "home", "downloads"),
    [
        ({}, "home/.cache/huggingface", ".cache/huggingface/hub"),
        ({"HF_HOME": "mine"}, "mine", "mine/hub"),
        ({"XDG_CACHE_HOME": "xdg"}, "xdg/huggingface", "xdg/huggingface/hub"),
    ],
)
def test_the_container_finds_the_users_token(tmp_path, variables, home, downloads):
    (tmp_path / home).mkdir(parents=True)
    words = submit(tmp_path, "a.sif", 0, **{name: tmp_path / v for name, v in variables.items()})
    assert f"{tmp_path / home}:{tmp_path / home}" in words[words.index("--bind") + 1].split(",")
    environment = dict(
        line.split("=", 1) for line in (tmp_path / "srun.env").read_text().splitlines()
    )
    code_to_run = (
        "import huggingface_hub.constants as hub; print(hub.HF_TOKEN_PATH, hub.HF_HUB_CACHE)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code_to_run], env=environment, text=True
    )
    assert output == f"{tmp_path / home / 'token'} {tmp_path / downloads}\n"
