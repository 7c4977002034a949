"""Runs what docs/tutorial.md tells its reader to type, with a tiny model and a few receipts."""

import csv
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from PIL import Image

import nemo_vlm.cli.evaluate_job  # once, for all the forks
import nemo_vlm.training.run  # noqa: F401
from tests.support.commands import RunningCommand, read_metrics, run_command
from tests.support.published import edit_json, tiny_checkpoint
from tests.support.serving import printed_commands, serving

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/tutorial.md").read_text().partition("\n## Results\n")[0]


def code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def typed_commands(model):
    """Returns the page's commands as bash splits them into words, with `model` as the base."""
    script, swapped = re.subn(
        "(?m)^BASE=.*", f"BASE={shlex.quote(str(model))}", "".join(code_blocks("bash"))
    )
    assert swapped == 1
    echo = """command_not_found_handle() { printf '%s\\0' "$@"; echo; }; PATH=/nowhere\n"""
    lines = subprocess.check_output(["bash", "-euc", echo + script], text=True).splitlines()
    return [line.split("\0")[:-1] for line in lines]


def draw_receipts(folder, script, *arguments):
    command = [sys.executable, ROOT / script, "--train=20", "--held-out=3", *arguments]
    subprocess.run(command, cwd=folder, check=True)


@pytest.mark.slow
def test_the_tutorial_runs_from_drawing_receipts_to_serving(tmp_path):
    environment = {"XDG_CACHE_HOME": tmp_path / "cache"}
    base = tiny_checkpoint("smolvlm", tmp_path / "base")
    edit_json(base / "config.json", text_config={"max_position_embeddings": 8192})
    commands = typed_commands(base)
    (serve,) = (command for command in commands if command[0] == "transformers")
    commands.remove(serve)
    printed = {}
    for program, *arguments in commands:
        if program == "python":
            draw_receipts(tmp_path, *arguments)
            continue
        name = program.removeprefix("nemo-vlm-")
        result = run_command(name, *arguments, cwd=tmp_path, env=environment)
        assert result.code == 0, result.err
        printed.setdefault(name, result.out)
    assert set(printed) == {"check-data", "evaluate", "train", "generate", "export"}
    assert (tmp_path / "receipts/train.csv").read_text().startswith(code_blocks("text")[0])
    rows = [*map(json.loads, (tmp_path / "inbox/answers.jsonl").read_text().splitlines())]
    schema = json.loads((tmp_path / "receipts/schema.json").read_text())
    shown = json.loads(code_blocks("json")[0])
    assert len(rows) == 5 and rows[0]["messages"][0] == shown["messages"][0]
    for row in (*rows, shown):
        jsonschema.validate(json.loads(row["messages"][-1]["content"]), schema)
        assert list(row["field_confidence"]) == schema["required"]

    (scores,) = read_metrics(tmp_path / "scores/receipts")
    assert scores["val/loss"] < scores["baseline/loss"]
    assert {"val/field_f1/vendor", "val/field_f1/date", "val/field_f1/total"} <= set(scores)

    # The README's picture is drawn from such an evaluation.
    picture = [sys.executable, ROOT / "benchmarks/picture.py", "scores/receipts", "picture.png"]
    subprocess.run(picture, cwd=tmp_path, check=True)
    with Image.open(tmp_path / "picture.png") as new, Image.open(ROOT / "docs/receipts.png") as old:
        assert new.size == old.size

    assert printed["generate"].strip()
    assert serve == printed_commands(printed["export"])["transformers"]
    with serving(serve, tmp_path) as address:
        for code in code_blocks("python"):  # our API, transformers, and an OpenAI client
            code = re.sub(r"http://localhost:\d+/v1", address, code)
            result = RunningCommand(lambda c=code: exec(c, {}), [], tmp_path, environment).wait()
            assert result.code == 0, result.err
            assert result.out.strip() == printed["generate"].strip()


@pytest.mark.slow
def test_receipts_are_seeded_and_the_held_out_shops_are_new(tmp_path):
    for name in ("a", "b"):
        draw_receipts(tmp_path, "examples/draw_receipts.py", name, "--pdf")
    for file in (tmp_path / "a").rglob("*.*"):
        assert file.read_bytes() == (tmp_path / "b" / file.relative_to(tmp_path / "a")).read_bytes()
    train, held_out = (
        {row["vendor"] for row in csv.DictReader((tmp_path / "a" / name).read_text().splitlines())}
        for name in ("train.csv", "held_out.csv")
    )
    assert len(held_out) == 3
    assert not train & held_out
