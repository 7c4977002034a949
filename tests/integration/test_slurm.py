"""Training under a real SLURM with two nodes: sbatch, salloc, requeueing and submitit."""

import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from tests.integration.faults import inject
from tests.integration.hosts import REPOSITORY
from tests.integration.slurm import PROGRAMS, two_node_cluster
from tests.support.runs import STEPS, Run

# Stands in for `apptainer exec --nv --bind A --pwd B IMAGE`. As in a container, SLURM's commands
# are out of reach.
APPTAINER = f'#!/bin/sh\nshift 7\nPATH={Path(sys.executable).parent} exec "$@"\n'


@pytest.fixture
def slurm(require, tmp_path_factory):
    require(*PROGRAMS)
    with two_node_cluster(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    """The outcome of two ranks on one machine, which two nodes must match bit for bit."""
    run = Run(tmp_path_factory.mktemp("two"), devices=2)
    run.finish()
    return run.outcome()


@pytest.fixture
def run(tmp_path):
    """A run whose first start waits for a stop signal in step 3."""
    return Run(tmp_path, inject("AwaitSignal", step=3, flag=tmp_path / "waiting"))


def arguments_without(run, *keys):
    return [word for word in run.arguments() if word.partition("=")[0] not in keys]


def sbatch(slurm, run, *words):
    """Submits a job with one task on each node, and returns its id."""
    folder = run.data.parent
    (folder / "apptainer").write_text(APPTAINER)
    (folder / "apptainer").chmod(0o755)
    variables = {"IMAGE": "a.sif", "PATH": f"{folder}{os.pathsep}{slurm.path}"}
    line = ["sbatch", "--parsable", "--nodes=2", "--ntasks-per-node=1", "--output=output", *words]
    return slurm.run(*line, cwd=folder, env=variables).strip()


def submit_train_script(slurm, run):
    arguments = arguments_without(run, "run_dir", "trainer.devices")
    job = sbatch(slurm, run, REPOSITORY / "scripts/train.sbatch", *arguments)
    run.path = run.data.parent / f"runs/nemo-vlm-{job}"
    return job


def output(run):
    return (run.data.parent / "output").read_text()


def waiting_job(slurm, run):
    """Returns the id of the job that has reached step 3, once there is one."""
    flag = run.data.parent / "waiting"
    slurm.wait_until(flag.is_symlink)
    return str(flag.readlink())


def reach_time_limit(slurm, job, minutes_of_warning):
    """Moves a job's time limit so that its warning is due, and back once it has been requeued."""
    limit = slurm.show(job)["TimeLimit"]
    slurm.run("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes_of_warning}")
    slurm.wait_until(lambda: slurm.show(job)["JobState"] != "RUNNING")
    assert slurm.show(job)["Restarts"] == "1"
    slurm.run("scontrol", "update", f"JobId={job}", f"TimeLimit={limit}")


def test_the_batch_script_requeues_at_the_time_limit_and_resumes(slurm, run, uninterrupted):
    job = submit_train_script(slurm, run)
    reach_time_limit(slurm, waiting_job(slurm, run), minutes_of_warning=5)
    assert slurm.wait_for(job) == ("COMPLETED", 1), output(run)
    assert output(run).count("Stopped by SIGUSR1 after step 3, which is saved") == 1
    assert "not requeued" not in output(run) and not list(run.data.parent.glob(".requeue*"))
    assert run.outcome() == uninterrupted


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, run):
    job = submit_train_script(slurm, run)
    slurm.run("scancel", waiting_job(slurm, run))
    assert slurm.wait_for(job) == ("CANCELLED", 0)
    assert "Stopped by SIGTERM after step 3, which is saved" in output(run)
    assert run.checkpoint(3).exists()


@pytest.mark.parametrize("has_container", [True, False])
def test_a_preempted_job_saves_and_is_requeued(slurm, run, has_container):
    """Left to itself, this cluster cancels a preempted job."""
    if has_container:
        job = submit_train_script(slurm, run)
    else:
        command = shlex.join(["srun", "nemo-vlm-train", *run.arguments("trainer.num_nodes=2")])
        job = sbatch(slurm, run, f"--wrap={command}")
    waiting_job(slurm, run)
    slurm.run("salloc", "--partition=urgent", "--nodes=2", "--exclusive", "--no-shell")
    assert (slurm.show(job)["JobState"], slurm.show(job)["Restarts"]) == ("PENDING", "1")
    assert "Stopped by SIGTERM after step 3, which is saved" in output(run)
    assert run.checkpoint(3).exists()


def in_salloc(slurm, run, *srun_options):
    arguments = arguments_without(run, "run_dir")
    command = shlex.join(["srun", *srun_options, "nemo-vlm-train", *arguments])
    line = ["salloc", "--nodes=2", "--ntasks-per-node=4", "bash", "-c", command]
    return slurm.start(*line, cwd=run.data.parent).wait()


def test_srun_inside_salloc_starts_one_training(slurm, tmp_path, uninterrupted):
    run = Run(tmp_path, "trainer.num_nodes=2")
    result = in_salloc(slurm, run, "--ntasks=2", "--ntasks-per-node=1")
    assert result.code == 0, result.err
    (run.path,) = (tmp_path / "runs").iterdir()
    assert run.outcome() == uninterrupted


@pytest.mark.parametrize("options", [(), ("--ntasks=4", "--distribution=plane=3")])
def test_tasks_that_do_not_fit_the_layout_are_an_error(slurm, tmp_path, options):
    result = in_salloc(slurm, Run(tmp_path, "trainer.num_nodes=2", devices=2), *options)
    assert result.code == 1 and "Use --nodes=2 --ntasks-per-node=2" in result.err
    assert "Traceback" not in result.err and not (tmp_path / "runs").exists()


def test_a_submitit_sweep_requeues_a_job_at_its_time_limit(slurm, run, uninterrupted):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.partition=gpu"]
    launcher += ["hydra.launcher.gpus_per_node=1", "hydra.launcher.timeout_min=10"]
    arguments = run.arguments(*launcher, "trainer.num_nodes=2", "optim.lr=3e-3,1e-3")
    sweep = slurm.start("nemo-vlm-train", "--multirun", *arguments)
    reach_time_limit(slurm, waiting_job(slurm, run), minutes_of_warning=2)
    result = sweep.wait(200)
    assert result.code == 0 and result.err.count(", done") == 2, result.err
    assert "Bypassing" not in result.out + result.err
    folder = run.path
    logs = "".join(file.read_text() for file in folder.glob(".submitit/*/*.err"))
    assert logs.count("Stopped by SIGUSR2 after step 3, which is saved") == 1
    run.path = folder / "0"
    assert run.outcome() == uninterrupted
    run.path = folder / "1"
    assert run.column("step") == list(range(1, STEPS + 1)) and run.outcome() != uninterrupted


def test_ctrl_c_says_that_a_sweeps_jobs_continue(slurm):
    launcher = ("hydra/launcher=submitit_slurm", "+hydra.launcher.additional_parameters.hold=true")
    sweep = slurm.start("nemo-vlm-train", "--multirun", *launcher, "seed=0,1")
    sweep.wait_until(lambda: slurm.run("squeue", "--noheader"))
    os.killpg(sweep.pid, signal.SIGINT)
    slurm.wait_until(lambda: "scancel stops them" in sweep.err)
    assert len(slurm.run("squeue", "--noheader", "--array").splitlines()) == 2
