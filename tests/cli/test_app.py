import os
import subprocess
import sys
import tomllib

import pytest

from nemo_vlm.config.files import CONF
from tests.support.commands import run_command

SCRIPTS = tomllib.loads((CONF.parent / "pyproject.toml").read_text())["project"]["scripts"]
ANSWER_WITHOUT_TORCH = """
import importlib, sys
for script in sys.argv[1:]:
    module, function = script.split(":")
    for arguments, expected in (["--help"], 0), (["optim.lrr=1"], 1):
        try:
            getattr(importlib.import_module(module), function)(arguments)
        except SystemExit as exit:
            assert exit.code == expected, (script, arguments, exit.code)
        slow = {"torch", "transformers", "lightning", "megatron"} & set(sys.modules)
        assert not slow, (script, arguments, slow)
"""


@pytest.mark.slow
def test_help_and_mistakes_answer_without_the_slow_imports(tmp_path):
    command = [sys.executable, "-c", ANSWER_WITHOUT_TORCH, *SCRIPTS.values()]
    result = subprocess.run(command, cwd=CONF.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for name in SCRIPTS:
        assert f"usage: {name} " in result.stdout
    assert (
        result.stderr.count("Did you mean optim.lr?") == len(SCRIPTS) - 1
    )  # report takes no settings


@pytest.mark.slow
def test_training_prints_a_message_before_its_slow_imports(tmp_path):
    script = "import sys; sys.modules['torch.nn'] = sys.modules['megatron'] = None\n"
    script += "from nemo_vlm.cli.train import main; main()"
    env = os.environ | {"PYTHONPATH": str(CONF.parent)}
    command_line = [sys.executable, "-c", script]
    result = subprocess.run(command_line, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.stderr.startswith("Loading PyTorch") and "ModuleNotFoundError" in result.stderr


def test_a_mistake_is_one_line_and_leaves_nothing_behind(tmp_path):
    result = run_command("train", "data.train=\x1b[31mabsent", cwd=tmp_path)
    assert (result.code, result.out) == (1, "")
    assert result.err.startswith("Error: data.train")
    assert result.err.count("\n") == 1
    assert "\x1b" not in result.err
    assert list(tmp_path.iterdir()) == []


def test_command_specific_keys_are_validated():
    assert "Did you mean prompt?" in run_command("generate", "promt=What is it, then?").err


@pytest.mark.parametrize(
    ("name", "command_line", "fix"),
    [
        ("train", "seed=1 --learning_rate 1e-4 logger=none", "Use optim.lr."),
        ("train", "--lr 3", "Did you mean optim.lr?"),
        ("train", "--config mine.yaml", "experiment=FILE"),
        ("generate", "prompt=What is this? image=a.png", "prompt='What is this?'"),
        ("export", "output_dir=here", "writes to out"),
    ],
)
def test_flags_from_other_tools_get_a_suggested_override(name, command_line, fix):
    result = run_command(name, *command_line.split())
    assert result.code == 1 and fix in result.err and result.err.count("\n") == 1


def test_a_launcher_needs_multirun():
    result = run_command("train", "hydra/launcher=submitit_slurm")
    assert result.code == 1
    assert "only with --multirun" in result.err


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "arguments", "code"),
    [
        ("check_data", ["data.train=a.csv", "page=page.html", "cache_dir=cache"], 0),
        ("train", ["--cfg", "job"], 0),
        ("train", ["optim.lrr=1"], 1),
    ],
)
@pytest.mark.parametrize("buffering", ["", "1"])
def test_a_closed_pipe_does_not_change_the_exit_status_or_the_files(
    tmp_path, name, arguments, code, buffering
):
    (tmp_path / "a.csv").write_text("question,answer\nWhy?,Because.\n")
    reader, writer = os.pipe()
    os.close(reader)
    command_line = [
        sys.executable,
        "-c",
        f"from nemo_vlm.cli.{name} import main; main()",
        *arguments,
    ]
    env = os.environ | {"PYTHONPATH": str(CONF.parent), "PYTHONUNBUFFERED": buffering}
    result = subprocess.run(command_line, cwd=tmp_path, env=env, stdout=writer, stderr=writer)
    os.close(writer)
    assert result.returncode == code
    assert (tmp_path / "page.html").exists() == (name == "check_data")


@pytest.mark.slow
def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path):
    command_line = [sys.executable, str(CONF.parent / "train.py"), "run_dir=café", "--cfg", "job"]
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run(command_line, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0 and r"caf\xe9" in result.stdout
