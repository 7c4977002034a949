"""The launcher, with jobs that train nothing."""

import json
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from nemo_vlm.commands import cluster
from nemo_vlm.commands.launch import launch
from nemo_vlm.config.errors import UserError
from tests.support.commands import RunningCommand
from tests.support.config import make_config

TORCHRUN = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}
SLURM = {"SLURM_JOB_ID": 123456, "SLURM_NTASKS": 4, "SLURM_NNODES": 2, "SLURM_PROCID": 3}
SLURM |= {"SLURM_LOCALID": 1, "SLURM_JOB_NODELIST": "gpu[07-08]"}
NODES = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500, "NODE_RANK": 1}


@pytest.fixture
def place(tmp_path, monkeypatch):
    def place(environment, devices=2, nodes=2):
        config = make_config(tmp_path, f"trainer.devices={devices}", f"trainer.num_nodes={nodes}")
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        return cluster.place(config.trainer)

    return place


def start(tmp_path, devices, job, env=None):
    config = make_config(tmp_path, f"trainer.devices={devices}")
    return RunningCommand(lambda: launch(config, job), [], env=env)


def meet():
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(os.environ["NEMO_VLM_STORE"], ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    dist.barrier()
    return rank


@pytest.mark.parametrize(
    ("environment", "ranks", "master"),
    [
        (NODES, {2: 0, 3: 1}, ("127.0.0.1", "29500")),
        (SLURM, {3: 1}, ("gpu07", "18456")),
        (SLURM | NODES | TORCHRUN | {"LOCAL_WORLD_SIZE": 2}, {0: 0}, ("127.0.0.1", "29500")),
    ],
)
def test_ranks_are_placed_by_whatever_started_them(place, environment, ranks, master):
    placement = place(environment)
    assert (placement.ranks, placement.master) == (ranks, master)


@pytest.mark.parametrize("outside", [{"ENVIRONMENT": "BATCH"}, {"SLURM_JOB_NAME": "bash"}])
def test_a_batch_script_or_shell_starts_all_its_ranks(place, outside):
    assert place(SLURM | outside, devices=3, nodes=1).ranks == {0: 0, 1: 1, 2: 2}


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({}, "needs MASTER_ADDR, MASTER_PORT, NODE_RANK"),
        (NODES | {"NODE_RANK": 2}, "from 0 to 1"),
        (TORCHRUN, "4 task.* on 1 node.*--nnodes=2 --nproc-per-node=2"),
        (SLURM | {"SLURM_NTASKS": 2}, "2 task.*4 rank.*--ntasks-per-node=2"),
        ({"SUBMITIT_LOCAL_NTASKS": 3}, "hydra.launcher.tasks_per_node=2"),
    ],
)
def test_a_start_that_contradicts_the_config_is_refused(place, environment, message):
    with pytest.raises(UserError, match=message):
        place(environment)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a", "a"), ("a,b", "a"), ("n[007,009-012],m1", "n007"), ("r[2-3]-n[05-06]", "r2-n05")],
)
def test_the_first_host_of_a_slurm_list(hosts, first):
    assert cluster.first_host(hosts) == first


@pytest.mark.parametrize(("visible", "count"), [(None, 2), ("1", 1)])
def test_more_devices_than_gpus_are_refused(tmp_path, monkeypatch, visible, count):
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


def test_the_status_that_a_job_returns_is_the_commands(tmp_path):
    assert start(tmp_path, 2, lambda _: 3 if meet() else None).wait() == (3, "", "")


def test_a_mistake_that_all_ranks_find_is_shown_once(tmp_path):
    def job(config):
        meet()
        raise UserError("Wrong. Mend it.")

    assert start(tmp_path, 3, job).wait() == (1, "", "Error: Wrong. Mend it.\n")


def test_the_cause_is_shown_even_if_its_effect_is_reported_first(tmp_path):
    def job(config):
        if meet() == 0:
            dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.5)
        raise ValueError("the cause")

    result = start(tmp_path, 2, job).wait()
    assert result.code == 1 and result.err.startswith("Rank 1 failed:\nTraceback")
    assert result.err.count("Traceback") == 1 and result.err.endswith("ValueError: the cause\n")


def test_a_signal_before_training_ends_the_ranks_at_once(tmp_path):
    def job(config):
        meet()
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
