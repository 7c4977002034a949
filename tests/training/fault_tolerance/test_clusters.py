"""Runs under external launchers on one machine. tests/integration has real nodes and SLURM."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from nemo_vlm.cli.train import main
from nemo_vlm.config.errors import UserError
from nemo_vlm.run_folder.folder import RunFolder
from nemo_vlm.training.run import _require_shared_folder
from tests.support.commands import RunningCommand, read_metrics
from tests.support.config import make_config
from tests.support.runs import (
    STEPS,
    Run,
    exhaustive_case,
    free_port,
    inject_fault,
    wait_for_command,
)

pytestmark = pytest.mark.slow
REPOSITORY = Path(__file__).parents[3]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def torchrun(run, *options, overrides=()):
    line = [sys.executable, "-m", "torch.distributed.run", *options, "train.py"]
    line += run.arguments(*overrides)
    return RunningCommand(lambda: os.execv(sys.executable, line), [], REPOSITORY, LOOPBACK)


def assert_matches_one_process(run, uninterrupted):
    for metric in ("train/loss", "train/grad_norm", "val/loss"):
        expected = uninterrupted(1, dropout=False).column(metric)
        values = list(filter(None, run.column(metric)))
        assert values and values == pytest.approx(list(filter(None, expected)), rel=1e-4)


@pytest.mark.exhaustive
def test_torchrun_prints_only_the_first_error(tmp_path):
    rendezvous = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    result = wait_for_command(
        torchrun(Run(tmp_path, inject_fault("Fail", step=2), devices=2), *rendezvous)
    )
    assert result.code == 1 and result.err.count("ValueError: planted failure") == 1
    assert "by peer" not in result.err and "lost another rank" not in result.err


def test_two_nodes_started_by_hand_match_one_process(tmp_path, uninterrupted):
    run = Run(tmp_path, "trainer.num_nodes=2", dropout=False)
    rendezvous = {
        "GLOO_SOCKET_IFNAME": None,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    nodes = [run.start(env=rendezvous | {"NODE_RANK": node}) for node in (0, 1)]
    assert [wait_for_command(node).code for node in nodes] == [0, 0]
    assert_matches_one_process(run, uninterrupted)


def test_a_node_that_does_not_see_the_run_folder_is_named(tmp_path, monkeypatch):
    config = make_config(tmp_path, "trainer.num_nodes=2", "strategy.timeout_minutes=0.001")
    (tmp_path / "mine").mkdir()
    with monkeypatch.context() as patch, pytest.raises(UserError, match=socket.gethostname()):
        patch.setattr(Path, "exists", lambda _: False)
        _require_shared_folder(config, RunFolder(tmp_path / "mine"))
    assert not list((tmp_path / "mine").iterdir())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (inject_fault("Fail", step=1), "ValueError: planted failure"),
        exhaustive_case(inject_fault("Tally", odd_state=True), "Error: The state of the callback"),
    ],
)
def test_slurm_tasks_of_one_node_print_the_error_once(tmp_path, fault, cause):
    run = Run(tmp_path, fault, devices=2)
    step = {"SLURM_JOB_ID": 77, "SLURM_STEP_ID": 0, "SLURM_NNODES": 1, "SLURM_NTASKS": 2}
    step |= {"MASTER_PORT": free_port(), "TMPDIR": tmp_path}
    started = [run.start(env=step | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in (0, 1)]
    tasks = [wait_for_command(task) for task in started]
    quiet, loud = sorted((task.err for task in tasks), key=len)
    assert [task.code for task in tasks] == [1, 1] and cause in loud and quiet == ""


@pytest.mark.parametrize(("variables", "code"), [({"TORCHELASTIC_RUN_ID": "none"}, "1"), ({}, "0")])
def test_a_rank_dies_with_torchrun_but_outlives_a_shell(tmp_path, variables, code):
    run = Run(
        tmp_path, inject_fault("Pause", step=1, flag=tmp_path / "paused"), "trainer.max_steps=1"
    )

    def parent():
        if os.fork():
            time.sleep(600)
        try:
            main()
        except SystemExit as ending:
            (tmp_path / "status").write_text(str(ending.code))
        finally:
            os._exit(0)

    ranks = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}
    command = RunningCommand(parent, run.arguments(), env=ranks | variables)
    command.wait_until((tmp_path / "paused").exists)
    os.kill(command.pid, signal.SIGKILL)
    if not variables:
        time.sleep(0.5)
        (tmp_path / "paused").unlink()
    wait_for_command(command)
    assert (tmp_path / "status").read_text() == code


@pytest.mark.exhaustive
def test_a_sweep_gives_each_job_its_own_ranks_and_folder(tmp_path, uninterrupted):
    run = Run(tmp_path, devices=2)
    run.finish("--multirun", "optim.lr=3e-3,1e-3")
    first, second = ([row["train/loss"] for row in read_metrics(run.path / job)] for job in "01")
    assert (
        first == uninterrupted(2).column("train/loss") and len(second) == STEPS and second != first
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, 2])
def test_submitit_requeues_after_the_save(tmp_path, uninterrupted, devices):
    run = Run(
        tmp_path, inject_fault("Signal", step=3, name="SIGUSR2", to="launcher"), devices=devices
    )
    launcher = ("hydra/launcher=submitit_local", "hydra.launcher.timeout_min=60")
    run.finish("--multirun", *launcher, env={"PYTHONPATH": REPOSITORY})
    (log,) = run.path.glob(".submitit/*/*_0_log.err")
    assert log.read_text().count("Stopped by SIGUSR2 after step 3") == 1
    run.path /= "0"
    assert run.outcome() == uninterrupted(devices).outcome()


@pytest.mark.exhaustive
def test_torchrun_ranks_restart_when_one_runs_out_of_memory(tmp_path, uninterrupted):
    rendezvous = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    run = Run(tmp_path, inject_fault("ExhaustInPacks", step=4), devices=2, dropout=False)
    result = wait_for_command(torchrun(run, *rendezvous))
    assert result.code == 0 and result.err.count("A rank ran out of memory") == 1, result.err
    assert_matches_one_process(run, uninterrupted)
