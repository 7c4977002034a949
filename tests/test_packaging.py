"""The package as it is installed: its wheel, its pins, and the image's recipe."""

import ast
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from dockerfile_parse import DockerfileParser
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.commands import read_metrics

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DOCKERFILE = DockerfileParser(fileobj=(ROOT / "Dockerfile").open("rb")).structure
PINS = [
    Requirement(line) for line in re.findall(r"(?m)^\w.*", (ROOT / "requirements.txt").read_text())
]


def instructions(name):
    return [line["value"] for line in DOCKERFILE if line["instruction"] == name]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """What the Dockerfile copies, and nothing else of the checkout."""
    folder = tmp_path / "source"
    for *names, target in map(shlex.split, instructions("COPY")):
        target = folder / Path(target).relative_to("/opt/nemo-vlm")
        for name in names:
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, target, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                target.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, target)
    return folder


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


def test_the_dockerfile_fits_the_package_and_does_not_run_as_root():
    assert int(instructions("USER")[-1]) > 0
    (entry_point,) = json.loads(instructions("ENTRYPOINT")[0])  # a list, so that signals reach it
    assert PROJECT["scripts"][entry_point] == "nemo_vlm.cli.train:main"
    for script in instructions("RUN"):
        run("sh", "-n", "-c", script)
    copied = {name for line in instructions("COPY") for name in line.split()[:-1]}
    assert copied == set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))


@pytest.mark.parametrize(
    ("own_torch", "index", "expected"),
    [
        ("2.12.0a0+nv", "index", ["torch==2.12.0a0+nv ."]),
        ("", "", ["--constraint requirements.txt ."]),
        (
            "",
            "index",
            [
                "--constraint requirements.txt --index-url index torch",
                "--constraint requirements.txt .",
            ],
        ),
    ],
)
def test_the_install_step_keeps_an_images_own_torch(tmp_path, own_torch, index, expected):
    """A bare Python that sees only `tmp_path`, where a stand-in for pip prints its arguments."""
    (tmp_path / "pip.py").write_text("import sys; print(*sys.argv[2:])")
    if own_torch:
        (tmp_path / "torch-0.dist-info").mkdir()
        (tmp_path / "torch-0.dist-info/METADATA").write_text(f"Name: torch\nVersion: {own_torch}\n")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys._base_executable)} -S "$@"\n')
    python.chmod(0o755)
    env = os.environ | {"PYTHONPATH": str(tmp_path), "TORCH_INDEX": index}
    assert run(ROOT / "scripts/install.sh", python, ".", env=env).splitlines() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("origin", "trains"),
    [
        ("wheel", True),
        pytest.param("git", False, marks=pytest.mark.exhaustive),
        pytest.param("git", True, marks=pytest.mark.exhaustive),
    ],
)
def test_installed_outside_the_checkout(tmp_path, source, origin, trains):
    pip = [sys.executable, "-m", "pip"]
    alone = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    if origin == "wheel":
        run(*pip, "wheel", *alone, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *step)
        package = f"git+{source.as_uri()}"

    # A new environment that borrows our dependencies, but not the paths that lead to the checkout.
    env = tmp_path / "env"
    venv.create(env, symlinks=True)
    (site,) = env.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(env / "bin/python", *pip[1:], "install", "--ignore-installed", *alone, package)
    shutil.rmtree(source)

    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    options = {"cwd": elsewhere, "env": os.environ | {"PYTHONPATH": ""}}
    assert str(site / "nemo_vlm/conf") in run(env / "bin/nemo-vlm-train", "--help", **options)
    assert "type: perceiver" in run(env / "bin/nemo-vlm-train", "--cfg", "job", **options)
    if not trains:
        return
    run(env / "bin/nemo-vlm-train", "experiment=debug", **options)
    (run_dir,) = (elsewhere / "runs").iterdir()
    assert read_metrics(run_dir)[-1]["step"] == 3
    assert (run_dir / "checkpoints/step-3").is_dir()
