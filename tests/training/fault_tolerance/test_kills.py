"""Killed processes and stop signals."""

import os
import pty
import random
import shutil
import signal
import sys
import time

import psutil
import pytest

from nemo_vlm.cli.train import main
from tests.support.commands import RunningCommand
from tests.support.runs import (
    STEPS,
    Run,
    exhaustive_case,
    inject_fault,
    survivors,
    wait_for_command,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("devices", "moment", "left"),
    [
        (2, "writing", [2]),
        (1, "before the rename", [2]),
        exhaustive_case(1, "deleting", [4]),
        exhaustive_case(1, "writing", [2]),
        exhaustive_case(1, "before pruning", [2, 4]),
        exhaustive_case(2, "before the rename", [2]),
        exhaustive_case(2, "before pruning", [2, 4]),
        exhaustive_case(2, "deleting", [4]),
    ],
)
def test_a_run_killed_during_a_save_resumes_bit_for_bit(
    tmp_path, uninterrupted, devices, moment, left
):
    run = Run(tmp_path, "checkpoint.keep_last=1", devices=devices)
    killed = run.attempt(inject_fault("KillInSave", step=4, rank=0, moment=moment))
    assert killed.code == -signal.SIGKILL
    assert [name for name in run.checkpoints if "step" in name[:4]] == [f"step-{n}" for n in left]
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "train/lo')
    run.finish()
    assert run.outcome() == uninterrupted(devices).outcome()
    assert not [name for name in run.checkpoints if name.startswith(".")]


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.exhaustive
def test_a_run_killed_at_random_moments_resumes_bit_for_bit(tmp_path, uninterrupted, devices):
    run = Run(tmp_path, "checkpoint.every_n_steps=1", "data.num_workers=1", devices=devices)
    rng = random.Random(devices)
    for step in (1, 3, 5):
        command = run.start()
        command.wait_until(lambda step=step: has_reached(run, step))
        time.sleep(rng.uniform(0, 0.2))
        command.kill()
        wait_for_command(command)
    run.finish()
    assert run.outcome() == uninterrupted(devices).outcome()


def has_reached(run, step):
    return any((run.path / "checkpoints").glob(f"*step-{step}*")) or run.checkpoint(STEPS).exists()


@pytest.mark.parametrize(
    ("devices", "name", "to"),
    [
        (1, "SIGINT", "all"),
        (2, "SIGTERM", "launcher"),
        exhaustive_case(2, "SIGUSR2", "rank"),
        exhaustive_case(1, "SIGTERM", "all"),
        exhaustive_case(1, "SIGUSR1", "launcher"),
        exhaustive_case(2, "SIGINT", "all"),
        exhaustive_case(2, "SIGUSR1", "all"),
    ],
)
def test_a_signal_saves_the_step_and_says_how_to_resume(tmp_path, uninterrupted, devices, name, to):
    run = Run(tmp_path / "my runs", "data.num_workers=1", devices=devices)
    stopped = run.attempt(inject_fault("Signal", step=3, name=name, to=to))
    assert stopped.code == 128 + signal.Signals[name]
    assert stopped.err.splitlines()[-1] == (
        f"Stopped by {name} after step 3, which is saved. "
        f"To resume, run the same command with run_dir='{run.path}'"
    )
    assert run.checkpoints == ["step-2", "step-3"] and run.column("step") == [1, 2, 3]
    timings = run.column("perf/step_s")
    run.finish()
    assert run.outcome() == uninterrupted(devices).outcome()
    assert run.column("perf/step_s")[:3] == timings  # those steps were not taken again


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        ("trainer.precision=16-mixed", "strategy.use_distributed_optimizer=true"),
        ("trainer.precision=bf16-mixed", "strategy.pipeline_model_parallel_size=2"),
        ("strategy.tensor_model_parallel_size=2", "strategy.sequence_parallel=true"),
        ("strategy.context_parallel_size=2", "model.freeze=[vision]"),
    ],
)
def test_other_precisions_and_layouts_resume_bit_for_bit(tmp_path, settings):
    # In fp16 this loss scale overflows at first. A resumed run must restore the lowered scale.
    run = Run(tmp_path, *settings, "optim.initial_loss_scale=32768", devices=2)
    run.finish("checkpoint.keep_last=9")
    expected = run.outcome()
    for step in (6, 7):
        shutil.rmtree(run.checkpoint(step))
    run.finish()
    assert run.outcome() == expected
    if "trainer.precision=16-mixed" in settings:
        assert run.column("train/loss_scale")[4] < 32768 and run.column("train/grad_norm")[3]


@pytest.mark.exhaustive
def test_ctrl_c_saves_even_if_the_output_pipe_is_closed(tmp_path):
    def train_into_a_closed_pipe():
        reader, writer = os.pipe()
        os.close(reader)
        for descriptor in (1, 2):
            os.dup2(writer, descriptor)
        sys.stdout = os.fdopen(1, "w", closefd=False)
        main()

    run = Run(tmp_path)
    spoil = inject_fault("SpoilGradients", step=1, count=1)  # for a warning on stderr
    arguments = run.arguments(spoil, inject_fault("Signal", step=3, name="SIGINT", to="all"))
    assert wait_for_command(RunningCommand(train_into_a_closed_pipe, arguments)).code == 130
    assert run.checkpoints == ["step-2", "step-3"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("devices", "nohup"), [(1, False), (1, True), (2, False)])
def test_a_closed_terminal_saves_the_step_unless_under_nohup(
    copy_of, uninterrupted, devices, nohup
):
    run = copy_of(devices, step=2)
    flag = run.path.with_name("paused")
    window, terminal = pty.openpty()

    def train_at_a_terminal():
        os.close(window)
        # the first terminal that a session opens becomes its controlling terminal
        tty = os.open(os.ttyname(terminal), os.O_RDWR)
        for descriptor in (1, 2):
            os.dup2(tty, descriptor)
        # Set either way, as pytest may itself be under nohup.
        signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
        main()

    arguments = run.arguments(inject_fault("Pause", step=3, flag=flag), "data.num_workers=1")
    command = RunningCommand(train_at_a_terminal, arguments, env={"TERM": "xterm"})
    command.wait_until(flag.exists)
    os.close(terminal)
    os.close(window)
    os.killpg(command.pid, signal.SIGHUP)  # as a shell passes it on to its jobs
    flag.unlink()
    assert wait_for_command(command).code == (0 if nohup else 128 + signal.SIGHUP)
    assert run.checkpoint(STEPS if nohup else 3).exists()
    run.finish()
    assert run.outcome() == uninterrupted(devices).outcome()


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    run = Run(tmp_path, devices=2)
    command = run.start(inject_fault("Pause", step=1, flag=tmp_path / "paused"))
    command.wait_until((tmp_path / "paused").exists)
    os.killpg(command.pid, signal.SIGINT)
    time.sleep(0.5)
    assert command.running and "Ctrl-C again" in command.err
    os.killpg(command.pid, signal.SIGINT)
    result = wait_for_command(command)
    assert result.code == 130 and result.err.splitlines()[-1] == (
        f"Stopped at once. To resume, run the same command with run_dir={run.path}"
    )


@pytest.mark.parametrize(
    ("devices", "victim", "message"),
    [
        (2, "rank", "Rank 1 was killed"),
        (2, "worker", "data worker"),
        exhaustive_case(1, "rank", "Rank 0 was killed"),
        exhaustive_case(1, "worker", "data worker"),
        exhaustive_case(1, "idle worker", "data worker"),
    ],
)
def test_a_killed_process_stops_the_others_with_an_explanation(tmp_path, devices, victim, message):
    run = Run(tmp_path, "data.num_workers=1", "trainer.max_steps=500", devices=devices)
    kill = inject_fault("Signal", step=2, name="SIGKILL", to=victim)
    result = run.attempt(kill, "trainer.val_check_interval=50")
    assert len(run.column("step")) < 49  # it did not take a validation to notice
    assert result.code == 1 and result.err.count(message) == 1
    assert "of memory" in result.err and "Traceback" not in result.err


@pytest.mark.parametrize("devices", [2, exhaustive_case(1)])
def test_ranks_and_workers_die_with_the_launcher(tmp_path, devices):
    run = Run(tmp_path, "data.num_workers=1", "logger=wandb", devices=devices)
    command = run.start(inject_fault("Pause", step=3, flag=tmp_path / "paused"))
    command.wait_until((tmp_path / "paused").exists)
    children = psutil.Process(command.pid).children(recursive=True)
    (service,) = [child.pid for child in children if "wandb-core" in child.name()]
    wandb_session = os.getsid(service)
    os.kill(command.pid, signal.SIGKILL)
    assert (
        wait_for_command(command).code == -signal.SIGKILL
    )  # `wait_for_command` also checks for leftover processes
    assert not survivors(wandb_session)


def test_only_the_first_failing_rank_prints_a_traceback(tmp_path):
    result = Run(tmp_path, devices=3).attempt(inject_fault("Fail", step=2, rank=1))
    assert result.code == 1 and result.err.count("Traceback") == 1
    assert "Rank 1 failed" in result.err and result.err.endswith("ValueError: planted failure\n")
