"""Full disks, damaged files, NaNs and out-of-memory errors."""

import ctypes
import json
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from nemo_vlm.checkpoint.manifest import check_files, read_manifest
from nemo_vlm.cli.train import main
from nemo_vlm.config.errors import UserError
from nemo_vlm.run_folder.folder import RunFolder
from nemo_vlm.training.resuming import find_checkpoint
from tests.support.commands import RunningCommand
from tests.support.runs import (
    STEPS,
    Run,
    contents,
    digests,
    exhaustive_case,
    flip_byte,
    inject_fault,
    wait_for_command,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("devices", "background"),
    [(2, True), (1, False), exhaustive_case(1, True), exhaustive_case(2, False)],
)
def test_a_failed_write_prints_one_error_and_keeps_the_last_checkpoint(
    copy_of, uninterrupted, devices, background
):
    run = copy_of(devices, step=2)
    limit = inject_fault("LimitFiles", step=3, rank=0, size=50_000)
    result = run.attempt(limit, f"checkpoint.background={background}")
    assert result.code == 1 and "Traceback" not in result.err
    assert result.err.count("the disk is full") == 1 and "step-4" in result.err
    assert [name for name in run.checkpoints if "step" in name] == ["step-2"]
    check_files(run.checkpoint(2), read_manifest(run.checkpoint(2)))


def on_a_small_disk(run, size):
    """Trains with a real file system of `size` bytes as run_dir, and copies out what is left."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("mounting a small disk needs unprivileged user namespaces")

    def train():
        user, group, libc = os.getuid(), os.getgid(), ctypes.CDLL(None)
        new_user_and_mounts = 0x10000000 | 0x20000
        assert libc.unshare(new_user_and_mounts) == 0
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        assert libc.mount(b"small", bytes(run.path), b"tmpfs", 0, f"size={size}".encode()) == 0
        try:
            main()
        finally:
            shutil.copytree(run.path, run.path.with_name("left"), symlinks=True)

    run.path.mkdir()
    result = wait_for_command(RunningCommand(train, run.arguments()))
    run.path = run.path.with_name("left")
    return result


@pytest.mark.parametrize("devices", [1, exhaustive_case(2)])
def test_a_run_resumes_after_its_disk_was_full(tmp_path, uninterrupted, devices):
    run = Run(tmp_path, devices=devices)
    checkpoint_bytes = sum(map(len, contents(uninterrupted(devices).checkpoint(2)).values()))
    result = on_a_small_disk(run, int(1.6 * checkpoint_bytes))
    assert result.code == 1 and "Traceback" not in result.err
    assert result.err.count("No space left on device") == 1
    assert [name for name in run.checkpoints if "step" in name] == ["step-2"]
    run.finish()
    assert run.outcome() == uninterrupted(devices).outcome()


@pytest.mark.parametrize("devices", [2, exhaustive_case(1)])
def test_too_little_space_is_reported_before_the_first_step(tmp_path, uninterrupted, devices):
    run = Run(tmp_path, devices=devices)
    checkpoint_bytes = sum(map(len, contents(uninterrupted(devices).checkpoint(2)).values()))
    result = on_a_small_disk(run, int(0.8 * checkpoint_bytes))
    assert result.code == 1 and result.err.count("A checkpoint of this model takes") == 1
    assert run.column("step") == []


def test_the_death_of_the_checkpoint_writer_is_reported(copy_of):
    run = copy_of(2, step=2)
    result = run.attempt(inject_fault("KillWriter", step=3))
    assert result.code == 1 and result.err.count("process that was writing it died") == 1
    assert [name for name in run.checkpoints if "step" in name] == ["step-2"]


@pytest.mark.parametrize("devices", [2, exhaustive_case(1)])
def test_damaged_checkpoints_are_set_aside(copy_of, uninterrupted, devices):
    run = copy_of(devices)
    (run.checkpoint(7) / "common.pt").unlink()
    flip_byte(run.checkpoint(6) / "__0_0.distcp")
    os.truncate(run.checkpoint(4) / "__0_0.distcp", 1000)
    damaged = contents(run.checkpoint(6))
    warnings = [line for line in run.finish().err.splitlines() if "damaged" in line]
    faults = ["step-7 is damaged: common.pt is missing", "its checksum", "has 1000 bytes"]
    for fault, warning in zip(faults, warnings, strict=True):
        assert fault in warning and "resumes from step-2" in warning
    assert contents(run.path / "checkpoints/damaged-step-6") == damaged
    assert run.outcome() == uninterrupted(devices).outcome()


@pytest.mark.parametrize("devices", [1, exhaustive_case(2)])
def test_a_run_with_no_intact_checkpoint_stops_and_changes_nothing(copy_of, devices):
    run = copy_of(devices, step=4)
    flip_byte(run.checkpoint(4) / ".metadata")
    (run.checkpoint(2) / "manifest.json").unlink()
    before = contents(run.path)
    result = run.attempt()
    assert result.code == 1 and "No checkpoint" in result.err
    assert "step-4: .metadata" in result.err and "step-2: manifest.json" in result.err
    assert contents(run.path) == before

    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(UserError, match=f"has saved step {STEPS}, but .* holds no checkpoint"):
        find_checkpoint(RunFolder(run.path))


def test_a_newer_format_is_neither_resumed_nor_set_aside(copy_of):
    run = copy_of(1)
    (run.checkpoint(STEPS) / "manifest.json").write_text(json.dumps({"format_version": 99}))
    before = contents(run.path)
    result = run.attempt()
    assert result.code == 1 and "format version 99" in result.err
    assert contents(run.path) == before


@pytest.mark.parametrize("devices", [2, exhaustive_case(1)])
def test_a_nan_on_one_rank_skips_the_update_on_all(copy_of, devices):
    run = copy_of(devices, step=2)
    every_step = ("checkpoint.every_n_steps=1", "checkpoint.keep_last=9")
    result = run.finish(inject_fault("SpoilGradients", step=3, count=1), *every_step)
    assert digests(run.checkpoint(3)) == digests(run.checkpoint(2)) != digests(run.checkpoint(4))
    assert all(map(math.isfinite, run.column("train/loss")))
    assert result.err.count("train.jsonl") >= 1 and "step 3" in result.err.lower()


@pytest.mark.parametrize("devices", [1, exhaustive_case(2)])
def test_consecutive_nan_steps_stop_the_run(copy_of, devices):
    run = copy_of(devices, step=2)
    result = run.attempt(
        inject_fault("SpoilGradients", step=3, count=9), "trainer.max_nonfinite_steps=2"
    )
    assert result.code == 1 and result.err.count("Error: ") == 1 and "in a row" in result.err
    assert max(run.column("step")) <= 4


@pytest.mark.parametrize("devices", [1, exhaustive_case(2)])
def test_too_many_bad_samples_save_the_previous_step_and_stop(tmp_path, uninterrupted, devices):
    run, flag = Run(tmp_path, "checkpoint.every_n_steps=null", devices=devices), tmp_path / "paused"
    command = run.start(inject_fault("Pause", step=4, flag=flag))
    command.wait_until(flag.exists)
    images = {file: file.read_bytes() for file in run.data.glob("train-*.png")}
    for file in images:
        file.unlink()
    flag.unlink()
    result = wait_for_command(command)
    assert result.code == 1 and result.err.count("data.max_bad_fraction=0.01") == 1
    assert "Step 3 is saved. To resume" in result.err and run.checkpoint(3).exists()
    for file, content in images.items():
        file.write_bytes(content)
    run.finish()
    assert run.outcome() == uninterrupted(devices).outcome()


def test_fp16_overflows_count_only_at_the_lowest_scale(tmp_path):
    scales = ("optim.initial_loss_scale=8", "optim.min_loss_scale=1", "checkpoint.every_n_steps=9")
    scales += ("trainer.val_check_interval=9",)
    spoil_loss = inject_fault("SpoilWeights", step=2)  # from step 3 the loss is NaN too
    run = Run(tmp_path, "trainer.precision=16-mixed", "trainer.max_nonfinite_steps=2", *scales)
    result = run.attempt(inject_fault("SpoilGradients", step=1, count=9), spoil_loss)
    assert result.code == 1 and "in a row" in result.err
    assert max(run.column("step")) == 4  # three halvings, then two that count
    assert re.findall(r"Step (\d) is skipped.*train.jsonl", result.err) == ["3", "4", "5"]


@pytest.mark.parametrize("devices", [1, exhaustive_case(2)])
def test_nonfinite_weights_are_never_saved(copy_of, devices):
    run = copy_of(devices, step=2)
    result = run.attempt(inject_fault("SpoilWeights", step=4, rank=0))
    assert result.code == 1 and "holds NaN or infinite values" in result.err
    assert [name for name in run.checkpoints if "step" in name] == ["step-2"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [2, 1])
def test_the_error_names_a_sample_that_never_fits_in_memory(tmp_path, devices):
    run = Run(tmp_path, devices=devices)
    result = run.attempt(inject_fault("Exhaust", step=2))
    assert result.code == 1 and result.err.count("Out of memory") == 1
    assert f"The micro-batch: only the sample at {run.data}/train.jsonl:" in result.err
    assert "recompute_granularity" not in result.err and "Traceback" not in result.err
    assert not (run.path / "memory.json").exists()
    assert devices > 1 or run.checkpoint(1).is_dir()


@pytest.mark.parametrize("devices", [1, exhaustive_case(2)])
def test_training_continues_when_wandb_fails(copy_of, uninterrupted, devices):
    run = copy_of(devices, step=2)
    result = run.finish("logger=wandb", inject_fault("BreakWandb", step=4, rank=0))
    assert result.err.count("Warning: ") == 1 and "Traceback" not in result.err
    assert run.outcome() == uninterrupted(devices).outcome()
