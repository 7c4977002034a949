"""Installs the package with pip into a new environment, and trains far from any checkout."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

from tests.support import plain_loop
from tests.support.architectures import make_checkpoint
from tests.support.commands import read_metrics

PINS = ["--constraint", Path(__file__).parents[2] / "requirements.txt"]


def run(*command, cwd=None):
    """Runs a command without the variables that could lead Python to the checkout."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_wheel(checkout, folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, checkout)
    (wheel,) = folder.glob("*.whl")
    return wheel


def commit(checkout, folder):
    git = ["git", "-C", checkout, "-c", "user.name=Test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        run(*git, *step)
    return f"git+{checkout.as_uri()}"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A new virtual environment. The packages take turns in it, to install torch only once."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True, symlinks=True)
    if index := os.environ.get("TORCH_INDEX"):
        run(folder / "bin/pip", "install", "--no-compile", *PINS, "--index-url", index, "torch")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module", params=[build_wheel, commit], ids=["wheel", "git"])
def programs(request, environment, copy_checkout, tmp_path_factory):
    """The folder of the installed commands. What they were installed from is gone."""
    checkout, pip = copy_checkout(), environment / "bin/pip"
    package = request.param(checkout, tmp_path_factory.mktemp("package"))
    run(pip, "install", "--no-compile", *PINS, package)
    shutil.rmtree(checkout)
    yield environment / "bin"
    run(pip, "uninstall", "--yes", "nemo-vlm")


def test_it_sees_only_its_own_environment(programs, tmp_path):
    script = "import nemo_vlm, importlib.util as u; print(nemo_vlm.__file__, u.find_spec('pytest'))"
    file, pytest_spec = run(programs / "python", "-c", script, cwd=tmp_path).rsplit(maxsplit=1)
    assert Path(file).is_relative_to(programs.parent)
    assert pytest_spec == "None"


def test_it_trains_the_default_model(programs, tmp_path):
    run(programs / "nemo-vlm-train", cwd=tmp_path)
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert read_metrics(run_dir)[-1]["val/exact_match"] > 0.8
    assert (run_dir / "report.html").is_file()


def test_it_trains_through_the_transformers_backend_as_transformers_does(programs, tmp_path):
    checkpoint = make_checkpoint("llava", tmp_path / "llava")
    arguments = plain_loop.arguments("llava", checkpoint, tmp_path)
    run(programs / "nemo-vlm-train", *arguments, cwd=tmp_path)
    expected = plain_loop.PlainLoop("llava", checkpoint).train("llava")
    np.testing.assert_allclose(plain_loop.curve(tmp_path / "run"), expected, rtol=1e-4)
    assert (tmp_path / "run/hf/model.safetensors").is_file()
