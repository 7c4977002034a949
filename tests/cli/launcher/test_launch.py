"""The launcher, with jobs that train nothing."""

import json
import os
import pty
import signal
import time

import pytest
import torch
import torch.distributed as dist

import nemo_vlm.training.run  # noqa: F401 - imported once, before the ranks are forked
from nemo_vlm.cli.launcher import cluster
from nemo_vlm.cli.launcher.launch import launch
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.paths import default_run_dir
from nemo_vlm.parallel import environment as variables
from nemo_vlm.parallel.network import set_gloo_interface
from tests.support.commands import RunningCommand
from tests.support.config import make_config

pytestmark = pytest.mark.slow

TORCHRUN = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}
SLURM = {"SLURM_JOB_ID": 123456, "SLURM_NTASKS": 4, "SLURM_NNODES": 2, "SLURM_PROCID": 3}
SLURM |= {"SLURM_LOCALID": 1, "SLURM_JOB_NODELIST": "gpu[07-08]"}
NODES = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500, "NODE_RANK": 1}


@pytest.fixture
def local_ranks_in(tmp_path, monkeypatch):
    def local_ranks_in(environment, devices=2, nodes=2):
        config = make_config(tmp_path, f"trainer.devices={devices}", f"trainer.num_nodes={nodes}")
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        return cluster.local_ranks(config.trainer)

    return local_ranks_in


def start(tmp_path, devices, job, env=None):
    config = make_config(tmp_path, f"trainer.devices={devices}")
    return RunningCommand(lambda: launch(config, job), [], env=env)


def join_process_group():
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(os.environ["NEMO_VLM_STORE"], ranks)
    set_gloo_interface(store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    dist.barrier()
    return rank


@pytest.mark.parametrize(
    ("environment", "ranks", "master"),
    [
        (NODES, {2: 0, 3: 1}, ("127.0.0.1", "29500")),
        (SLURM, {3: 1}, ("gpu07", "18456")),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "2(x2)"}, {3: 1}, ("gpu07", "18456")),
        *(
            (SLURM | {"SLURM_JOB_NAME": name, "SLURM_STEP_ID": 0}, {3: 1}, ("gpu07", "18456"))
            for name in ("bash", "interactive")  # srun inside salloc
        ),
        (  # a later step, on a part of the allocation
            SLURM | {"SLURM_STEP_ID": 1, "SLURM_NTASKS": 16, "SLURM_STEP_NUM_TASKS": 4},
            {3: 1},
            ("gpu07", "19465"),
        ),
        (SLURM | NODES | TORCHRUN | {"LOCAL_WORLD_SIZE": 2}, {0: 0}, ("127.0.0.1", "29500")),
    ],
)
def test_local_ranks_come_from_the_environment(local_ranks_in, environment, ranks, master):
    local = local_ranks_in(environment)
    assert (local.ranks, local.master) == (ranks, master)


@pytest.mark.parametrize(
    "outside",
    [
        {"ENVIRONMENT": "BATCH"},
        {"SLURM_JOB_NAME": "bash"},
        {"SLURM_JOB_NAME": "mine", "SLURM_STEP_ID": 0xFFFFFFFA},  # salloc's shell
        {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1},  # a step's only task
    ],
)
def test_a_batch_script_or_shell_starts_all_its_ranks(local_ranks_in, outside):
    assert local_ranks_in(SLURM | outside, devices=3, nodes=1).ranks == {0: 0, 1: 1, 2: 2}


@pytest.mark.parametrize(("has_terminal", "starter"), [(True, "user"), (False, "slurm")])
def test_an_srun_pty_shell_is_not_a_task_but_its_steps_are(local_ranks_in, has_terminal, starter):
    def ask():
        if has_terminal:  # the first terminal that a session opens becomes its controlling terminal
            os.open(os.ttyname(pty.openpty()[1]), os.O_RDWR)
        tasks = {"SLURM_NNODES": 1, "SLURM_STEP_ID": 0, "SLURM_PTY_PORT": 40000}
        print(local_ranks_in(SLURM | tasks, devices=4, nodes=1).starter)

    assert RunningCommand(ask, []).wait() == (0, f"{starter}\n", "")


@pytest.mark.parametrize(
    ("job", "same"),
    [
        ({"SLURM_JOB_NAME": "interactive"}, False),
        ({"SLURM_JOB_NAME": "zsh", "SLURM_PTY_PORT": "40000"}, False),
        ({"SLURM_JOB_NAME": "tune", "SLURM_PTY_PORT": "40000", "ENVIRONMENT": "BATCH"}, True),
    ],
)
def test_each_run_from_a_shell_gets_its_own_folder(monkeypatch, job, same):
    for name, value in (job | {"SLURM_JOB_ID": "7"}).items():
        monkeypatch.setenv(name, value)
    assert (len({default_run_dir("train") for _ in range(3)}) == 1) == same


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({}, "needs MASTER_ADDR, MASTER_PORT, NODE_RANK"),
        (NODES | {"NODE_RANK": 2}, "from 0 to 1"),
        (TORCHRUN, "4 task.* on 1 node.*--nnodes=2 --nproc-per-node=2"),
        (SLURM | {"SLURM_NTASKS": 2}, "2 task.*4 rank.*--ntasks-per-node=2"),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "3,1"}, "unevenly.*--ntasks-per-node=2"),
        ({"SUBMITIT_LOCAL_NTASKS": 3}, "hydra.launcher.tasks_per_node=2"),
    ],
)
def test_an_environment_that_contradicts_the_config_is_rejected(
    local_ranks_in, environment, message
):
    with pytest.raises(UserError, match=message):
        local_ranks_in(environment)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a", "a"), ("a,b", "a"), ("n[007,009-012],m1", "n007"), ("r[2-3]-n[05-06]", "r2-n05")],
)
def test_first_host_parses_a_slurm_node_list(hosts, first):
    assert cluster.first_host(hosts) == first


@pytest.mark.parametrize(("visible", "count"), [(None, 2), ("1", 1)])
def test_more_devices_than_gpus_are_rejected(tmp_path, monkeypatch, visible, count):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A'; echo 'GPU 1: B'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    config = make_config(tmp_path, "trainer.devices=4")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.13.0")
    with pytest.raises(UserError, match=f"sees {count} GPU.*trainer.devices={count}"):
        launch(config, print)


@pytest.mark.parametrize(("given", "threads"), [(None, 4), ("3", 3)])
def test_ranks_share_the_cores(tmp_path, monkeypatch, given, threads):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))

    def job(config):
        os.write(1, f"{json.dumps([os.environ['RANK'], torch.get_num_threads()])}\n".encode())

    result = start(tmp_path, 2, job, env={"OMP_NUM_THREADS": given}).wait()
    assert sorted(map(json.loads, result.out.splitlines())) == [["0", threads], ["1", threads]]


def test_a_jobs_return_value_becomes_the_exit_status(tmp_path):
    assert start(tmp_path, 2, lambda _: 3 if join_process_group() else None).wait() == (3, "", "")


def test_a_mistake_that_all_ranks_find_is_shown_once(tmp_path):
    def job(config):
        join_process_group()
        raise UserError("Wrong. Fix it.")

    assert start(tmp_path, 3, job).wait() == (1, "", "Error: Wrong. Fix it.\n")


def test_the_cause_is_shown_even_if_its_effect_is_reported_first(tmp_path):
    def job(config):
        if join_process_group() == 0:
            dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.5)
        raise ValueError("the cause")

    result = start(tmp_path, 2, job).wait()
    assert result.code == 1 and result.err.startswith("Rank 1 failed:\nTraceback")
    assert result.err.count("Traceback") == 1 and result.err.endswith("ValueError: the cause\n")


def test_a_signal_before_training_ends_the_ranks_at_once(tmp_path):
    def job(config):
        join_process_group()
        print("ready")
        time.sleep(600)

    command = start(tmp_path, 2, job)
    command.wait_until(lambda: "ready" in command.out)
    os.kill(command.pid, signal.SIGINT)
    result = command.wait(timeout=30)
    assert result.code == 130 and result.err.startswith("Stopped by SIGINT")


def test_a_bus_error_is_blamed_on_shared_memory(tmp_path):
    def job(config):
        signal.signal(signal.SIGBUS, signal.SIG_DFL)
        signal.raise_signal(signal.SIGBUS)

    result = start(tmp_path, 1, job).wait()
    assert result.code == 1 and "--shm-size" in result.err and "tokens" in result.err


def test_an_abort_among_several_ranks_is_explained(tmp_path):
    def job(config):
        signal.signal(signal.SIGABRT, signal.SIG_DFL)
        if join_process_group():
            signal.raise_signal(signal.SIGABRT)

    result = start(tmp_path, 2, job).wait()
    assert result.code == 1 and result.err.startswith("Error: Rank 1 was aborted")
    assert "NCCL" in result.err and "strategy.timeout_minutes (now 30)" in result.err


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("[gloo/transport/tcp/pair.cc] Read error: Connection timed out", "lost its connection"),
        ("The server socket has failed to listen. name: EADDRINUSE", "Set MASTER_PORT"),
    ],
)
def test_a_network_error_is_explained(tmp_path, error, message):
    def job(config):
        raise RuntimeError(error)

    result = start(tmp_path, 1, job).wait()
    assert result.code == 1 and message in result.err and "Traceback" not in result.err


def test_an_interface_that_does_not_exist_is_explained(tmp_path):
    result = start(
        tmp_path, 2, lambda _: join_process_group(), env={"GLOO_SOCKET_IFNAME": "absent0"}
    ).wait()
    assert result.code == 1 and "Traceback" not in result.err
    assert "interface absent0" in result.err and "set GLOO_SOCKET_IFNAME" in result.err


@pytest.mark.parametrize(
    ("layout", "given", "expected"),
    [("tensor", None, "1"), ("tensor", "8", "8"), ("pipeline", None, "None")],
)
def test_cuda_device_max_connections_is_set_before_the_job_starts(
    tmp_path, layout, given, expected
):
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    config = make_config(tmp_path, "trainer.devices=2", f"strategy.{layout}_model_parallel_size=2")

    def job(config):
        os.write(1, f"{os.environ.get(name)}\n".encode())

    result = RunningCommand(lambda: launch(config, job), [], env={name: given}).wait()
    assert result == (0, f"{expected}\n" * 2, "")


def test_setting_cuda_device_max_connections_too_late_warns_once(tmp_path, monkeypatch, caplog):
    config = make_config(tmp_path, "trainer.devices=2", "strategy.context_parallel_size=2")
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    for _ in range(2):
        variables.set_cuda_queues(config.strategy)
    assert len(caplog.messages) == 1 and "before you start Python" in caplog.text
