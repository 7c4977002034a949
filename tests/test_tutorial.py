"""Runs what docs/tutorial.md tells its reader to type, with a tiny model and a few receipts."""

import csv
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import nemo_vlm.commands.evaluation  # once, for all the forks
import nemo_vlm.training.run  # noqa: F401
from tests.support.commands import RunningCommand, read_metrics, run_command
from tests.support.published import tiny_checkpoint

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/tutorial.md").read_text().partition("\n## Results\n")[0]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def typed_commands(model):
    """The page's commands, as bash splits them into words."""
    script, swapped = re.subn(
        "(?m)^BASE=.*", f"BASE={shlex.quote(str(model))}", "".join(blocks("bash"))
    )
    assert swapped == 1
    echo = """command_not_found_handle() { printf '%s\\0' "$@"; echo; }; PATH=/nowhere\n"""
    lines = subprocess.check_output(["bash", "-euc", echo + script], text=True).splitlines()
    return [line.split("\0")[:-1] for line in lines]


def draw(folder, script, *arguments):
    command = [sys.executable, ROOT / script, *arguments, "--train=20", "--held-out=3"]
    subprocess.run(command, cwd=folder, check=True)


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    environment = {"XDG_CACHE_HOME": tmp_path / "cache"}
    printed = {}
    for program, *arguments in typed_commands(tiny_checkpoint("smolvlm", tmp_path / "base")):
        if program == "python":
            draw(tmp_path, *arguments)
            continue
        name = program.removeprefix("nemo-vlm-")
        result = run_command(name, *arguments, cwd=tmp_path, env=environment)
        assert result.code == 0, result.err
        printed[name] = result.out
    assert set(printed) == {"check-data", "evaluate", "train", "generate", "export"}
    assert (tmp_path / "receipts/train.csv").read_text().startswith(blocks("text")[0])

    (before,), (after,) = (read_metrics(tmp_path / "scores" / name) for name in ("before", "after"))
    assert after["val/loss"] < before["val/loss"]
    assert {"val/field_f1/vendor", "val/field_f1/date", "val/field_f1/total"} <= set(after)

    assert printed["generate"].strip()
    for code in blocks("python"):  # our API, then transformers
        result = RunningCommand(lambda c=code: exec(c, {}), [], tmp_path, environment).wait()
        assert result.code == 0, result.err
        assert result.out.strip() == printed["generate"].strip()


@pytest.mark.slow
def test_receipts_are_seeded_and_the_held_out_shops_are_new(tmp_path):
    for name in ("a", "b"):
        draw(tmp_path, "examples/draw_receipts.py", name)
    for file in (tmp_path / "a").rglob("*.*"):
        assert file.read_bytes() == (tmp_path / "b" / file.relative_to(tmp_path / "a")).read_bytes()
    train, held_out = (
        {row["vendor"] for row in csv.DictReader((tmp_path / "a" / name).read_text().splitlines())}
        for name in ("train.csv", "held_out.csv")
    )
    assert len(held_out) == 3
    assert not train & held_out
