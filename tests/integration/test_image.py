"""Builds the Dockerfile on a Debian base, and uses the image as the docs do."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.integration.containers import Buildah
from tests.support.commands import read_metrics

USER = 4242  # the image has no account for it
STEPS = 60
TRAINING = (
    *(f"trainer.max_steps={STEPS}", "trainer.val_check_interval=20"),
    *("trainer.val_generate_samples=4", "trainer.deterministic=true"),
    "generation.max_new_tokens=8",
)
# It does what NVIDIA's does: prints a banner, sets up the environment, and becomes its arguments.
NVIDIA_ENTRY_POINT = """#!/bin/bash
echo "== PyTorch =="
export _CUDA_COMPAT_STATUS="CUDA Driver OK"
exec "$@"
"""


@pytest.fixture(scope="module")
def buildah(require, tmp_path_factory):
    require("buildah", "mmdebstrap", "git")
    buildah = Buildah(tmp_path_factory.mktemp("buildah"))
    yield buildah
    buildah.remove_everything()


@pytest.fixture(scope="module")
def build(buildah):
    """`build(checkout)` returns an image. Like `make`, it takes torch from TORCH_INDEX if set."""
    index = os.environ.get("TORCH_INDEX", "")
    # Without an index, pip may find a torch and a torchvision that do not go together.
    arguments = {"TORCH_INDEX": index} | ({} if index else {"EXTRAS": "optuna,quantize"})
    base = buildah.make_base()
    return lambda checkout: buildah.build(checkout, BASE=base, **arguments)


@pytest.fixture(scope="module")
def image(build, copy_checkout):
    return build(copy_checkout())


@pytest.fixture(scope="module")
def nvidia_image(buildah, image, tmp_path_factory):
    """The image, with a stand-in for NVIDIA's entry point."""
    script = tmp_path_factory.mktemp("nvidia") / "entrypoint.sh"
    script.write_text(NVIDIA_ENTRY_POINT)
    script.chmod(0o755)
    return buildah.extend(image, {"/opt/nvidia/nvidia_entrypoint.sh": script})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The user's folder of runs, on the host."""
    folder = tmp_path_factory.mktemp("runs")
    os.chown(folder, USER, USER)
    return folder


@pytest.fixture(scope="module")
def as_user(runs):
    return [f"--user={USER}:{USER}", f"--volume={runs}:/workspace/runs"]


@pytest.fixture(scope="module")
def uninterrupted(buildah, image, runs, as_user):
    buildah.run(image, *TRAINING, "run_dir=runs/whole", options=as_user)
    return runs / "whole"


def losses(run_dir):
    return [(row["step"], row["train/loss"]) for row in read_metrics(run_dir)]


def first_process(buildah_process):
    """Returns the process that is number 1 in the container."""
    for process in psutil.Process(buildah_process.pid).children(recursive=True):
        if f"NSpid:\t{process.pid}\t1\n" in Path(f"/proc/{process.pid}/status").read_text():
            return process
    raise LookupError("the container has no process 1")


def test_another_user_trains_into_a_mounted_folder(uninterrupted):
    steps, values = zip(*losses(uninterrupted), strict=True)
    assert steps == tuple(range(1, STEPS + 1))
    assert values[-1] < values[0] / 2
    assert (uninterrupted / f"checkpoints/step-{STEPS}").is_dir()
    assert {path.lstat().st_uid for path in uninterrupted.rglob("*")} == {USER}


@pytest.mark.parametrize("name", ["image", "nvidia_image"])
def test_a_stopped_container_saves_and_the_next_resumes(
    name, request, buildah, runs, as_user, uninterrupted, tmp_path
):
    image, run_dir, log = request.getfixturevalue(name), runs / name, tmp_path / "log"
    arguments = (*TRAINING, f"run_dir=runs/{name}")
    # As in Docker, the entry point is process 1, which gets only the signals that it handles.
    as_process_1 = ["unshare", "--pid", "--fork", f"--setuid={USER}", f"--setgid={USER}"]
    with (
        log.open("w") as file,
        buildah.start(
            image,
            *arguments,
            options=[*as_user, "--user=0", "--cap-add=CAP_SYS_ADMIN"],
            entrypoint=[*as_process_1, *buildah.inspect(image)["config"]["Entrypoint"]],
            stdout=file,
            stderr=subprocess.STDOUT,
        ) as container,
    ):
        metrics, deadline = run_dir / "metrics.jsonl", time.monotonic() + 600
        while not (metrics.exists() and metrics.read_text().count("\n") > 3):
            assert container.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.01)
        first_process(container).terminate()
        assert container.wait(600) == 128 + signal.SIGTERM, log.read_text()
    last_step, _ = losses(run_dir)[-1]
    assert last_step < STEPS
    assert (run_dir / f"checkpoints/step-{last_step}").is_dir()

    out, _ = buildah.run(image, *arguments, options=as_user)
    assert f"Resuming after step {last_step}." in out
    assert losses(run_dir) == losses(uninterrupted)


@pytest.mark.parametrize("way", ["argument", "entrypoint"])
def test_another_command_reads_the_run(way, buildah, image, runs, as_user, uninterrupted):
    command, arguments = ["nemo-vlm-evaluate"], ["model.pretrained=runs/whole"]
    arguments += [f"run_dir=runs/by-{way}"]
    if way == "argument":
        buildah.run(image, *command, *arguments, options=as_user)
    else:
        buildah.run(image, *arguments, entrypoint=command, options=as_user)
    (scores,) = read_metrics(runs / f"by-{way}", first_validation=True)
    assert scores["val/loss"] == pytest.approx(read_metrics(uninterrupted)[-1]["val/loss"], 1e-5)


def test_nvidias_entry_point_runs_first_and_leaves_stdout_to_the_command(buildah, nvidia_image):
    script = 'printf "%s\\n" "$_CUDA_COMPAT_STATUS" "$@"'
    out, err = buildah.run(nvidia_image, "bash", "-c", script, "bash", "prompt=two  words", "")
    assert out.splitlines() == ["CUDA Driver OK", "prompt=two  words", ""]
    assert "== PyTorch ==" in err


def test_the_default_user_is_not_root_and_can_sweep_with_optuna(buildah, image, tmp_path):
    assert buildah.run(image, "id", "-u")[0] == "10001\n"
    os.chown(tmp_path, 10001, 10001)
    sweep = ["--multirun", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "run_dir=runs/sweep"]
    arguments = [
        *sweep,
        "experiment=debug",
        "generation.max_new_tokens=8",
        "optim.lr=interval(1e-4,1e-3)",
    ]
    buildah.run(image, *arguments, options=[f"--volume={tmp_path}:/workspace/runs"])
    assert len({losses(tmp_path / "sweep" / trial)[-1] for trial in "01"}) == 2


def test_qlora_trains_in_the_image(buildah, image, runs, as_user):
    buildah.run(image, "experiment=debug", "run_dir=runs/base", options=as_user)
    qlora = ["model=auto", "model.pretrained=runs/base", "peft=lora", "model.quantize=nf4"]
    buildah.run(image, "experiment=debug", *qlora, "run_dir=runs/qlora", options=as_user)
    before, *_, after = read_metrics(runs / "qlora", first_validation=True)
    assert after["val/loss"] < before["val/loss"] - 0.01


def test_a_change_to_the_source_reuses_the_dependencies(buildah, build, image, copy_checkout):
    checkout = copy_checkout()
    (checkout / "nemo_vlm/added.py").write_text("print('added')")
    (checkout / "conf/experiment/added.yaml").write_text("# @package _global_\nseed: 4711")
    changed = build(checkout)

    def layers(image):
        description = buildah.inspect(image)
        steps = [s["created_by"] for s in description["history"] if not s.get("empty_layer")]
        return list(zip(steps, description["rootfs"]["diff_ids"], strict=True))

    new_steps = [step for step, layer in layers(changed) if (step, layer) not in layers(image)]
    assert any("install.sh" in step for step, _ in layers(image))
    assert new_steps and not any("install.sh" in step for step in new_steps)
    assert buildah.run(changed, "python3", "-m", "nemo_vlm.added")[0] == "added\n"
    assert "seed: 4711" in buildah.run(changed, "experiment=added", "--cfg", "job")[0]
