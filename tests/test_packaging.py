"""The package as it is installed: its wheel, its pins, and the script that installs it."""

import ast
import importlib.metadata
import os
import re
import shlex
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINS = [
    Requirement(line) for line in re.findall(r"(?m)^\w.*", (ROOT / "requirements.txt").read_text())
]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_dependency_is_pinned_within_its_range():
    extras = PROJECT["optional-dependencies"]
    needed = map(Requirement, PROJECT["dependencies"] + extras["dev"] + extras["integration"])
    ranges = {requirement.name: requirement.specifier for requirement in needed}
    pins = [(pin.name, str(pin.specifier).removeprefix("==")) for pin in PINS]
    assert [name for name, version in pins if version not in ranges[name]] == []
    assert not {"apex", "torchvision"} & set(ranges)
    for python in ("3.11", "3.12"):
        here = [
            p.name for p in PINS if not p.marker or p.marker.evaluate({"python_version": python})
        ]
        assert sorted(here) == sorted(ranges)


def test_every_import_is_a_dependency():
    imported = set()
    for file in (ROOT / "nemo_vlm").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    imported -= {*sys.stdlib_module_names, "nemo_vlm", "apex", "cudnn", "triton"}  # if there
    imported -= {"lmms_eval"}  # it imports us
    lines = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["quantize"]
    declared = {Requirement(line).name for line in lines}
    providers = importlib.metadata.packages_distributions()
    assert {
        name for name in imported if not declared & set(map(canonicalize_name, providers[name]))
    } == set()


def install(folder, *arguments, own=(), index=""):
    """Runs install.sh on a bare Python that sees only `folder`, where pip prints its arguments."""
    (folder / "pip.py").write_text("import sys; print(*sys.argv[2:])")
    for name in own:
        (metadata := folder / f"{name}-0.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 2.0a0+nv\n")
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys._base_executable)} -S "$@"\n')
    python.chmod(0o755)
    env = os.environ | {"PYTHONPATH": str(folder), "TORCH_INDEX": index}
    command = [ROOT / "scripts/install.sh", python, *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


PINNED = "--constraint requirements.txt"


@pytest.mark.parametrize(
    ("package", "own", "index", "expected"),
    [
        (".", ["torch"], "cpu", ["torch==2.0a0+nv ."]),
        (".", ["torch", "torchvision"], "cpu", ["torch==2.0a0+nv torchvision==2.0a0+nv ."]),
        (".", [], "", [f"{PINNED} ."]),
        (".", [], "cpu", [f"{PINNED} --index-url cpu torch", f"{PINNED} ."]),
        (
            ".[torchvision]",
            [],
            "cpu",
            [f"{PINNED} --index-url cpu torch torchvision", f"{PINNED} .[torchvision]"],
        ),
    ],
)
def test_torch_and_torchvision_come_from_one_place(tmp_path, package, own, index, expected):
    (tmp_path / "torchvision.py").touch()
    result = install(tmp_path, package, own=own, index=index)
    assert (result.returncode, result.stdout.splitlines()) == (0, expected)


def test_a_torchvision_that_does_not_import_fails_the_installation(tmp_path):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('torchvision::nms is missing')")
    result = install(tmp_path, ".[torchvision]")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: torchvision does not import")


def test_an_unknown_extra_is_an_error_that_names_the_others():
    command = [sys.executable, ROOT / "scripts/list_dependencies.py", "quantize,quantise"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"Error: .* named quantise\. Choose from: .*quantize.*\n", result.stderr)


@pytest.mark.slow
def test_the_wheel_has_every_file_of_the_package_and_its_configs(tmp_path):
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    expected = {
        f"{target}/{file.relative_to(ROOT / source)}"
        for source, target in (("nemo_vlm", "nemo_vlm"), ("conf", "nemo_vlm/conf"))
        for file in (ROOT / source).rglob("*")
        if file.is_file() and file.suffix != ".pyc"
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
