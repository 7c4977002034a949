"""Resumes and loads runs that earlier versions stored. Never regenerate the archives here.

A run's archive holds `run/`, which was stopped halfway, its data, any base model, and
`unbroken.json`, the metrics of the same run without the stop. `next-stage.json` has the metrics of
the first step of a new run that the same version started from those weights.

| Archive | What it holds |
|---|---|
| `version-1` | A composed model on two ranks, from before most of version 1's keys existed |
| `version-1-experts` | Qwen3-VL with experts |
| `version-1-qwen3_5` | Qwen3.5, with a gated delta net |
| `version-1-gemma4` | Gemma 4, with shared keys and values, per-layer inputs and clipping bounds |
| `version-1-dpo` | DPO on all weights, with its stored reference log-probabilities |
| `version-1-qlora` | QLoRA, with every part in four bits |
| `version-1-export` | No run, but an export whose config.json names layer kinds by import path |
| `version-1-second-stage` | QLoRA on an earlier LoRA run, whose adapter it merged and rounded |
| `version-2` | All weights trained in bf16, beneath an earlier run's frozen adapter |
| `version-3` | DPO on all weights of Qwen3-VL with experts |
| `version-3-transformers` | Gemma 3 on the transformers backend, with LoRA |
"""

import json
import shutil
import tarfile
from dataclasses import asdict
from pathlib import Path

import pytest

from nemo_vlm.checkpoint.manifest import hash_file
from nemo_vlm.checkpoint.unpickling import loads
from nemo_vlm.config.files import load_yaml, read_config
from nemo_vlm.config.migrations import FORMAT_VERSION
from tests.support.commands import read_metrics, start_command
from tests.support.runs import exhaustive_case, wait_for_command

slow = pytest.mark.slow

DPO, QLORA = "version-1-dpo", "version-1-qlora"
RUNS = ["version-1-experts", "version-1-qwen3_5", "version-1-gemma4", DPO, QLORA]
SMALL = (
    *("data.train=data/train.jsonl", "data.global_batch_size=4", "data.num_workers=0"),
    *("trainer.val_generate_samples=0", "logger=none", "cache_dir=cache"),
)


def unpack(name, folder):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def relink_base(checkpoint, base):
    """Points a LoRA checkpoint at the unpacked `base`, as it records an absolute path."""
    file, manifest_file = checkpoint / "assets/origin.json", checkpoint / "manifest.json"
    origin, manifest = json.loads(file.read_text()), json.loads(manifest_file.read_text())
    for location in origin["sources"].values():
        location["folder"] = location["address"] = str(base)
    file.write_text(json.dumps(origin))
    manifest["files"]["assets/origin.json"] = asdict(hash_file(file))
    manifest_file.write_text(json.dumps(manifest))


def train(folder, *overrides):
    result = wait_for_command(start_command("train", *overrides, cwd=folder))
    assert result.code == 0, result.err
    return result


def assert_metrics(run, recorded, tolerance=1e-4):
    rows, expected = read_metrics(run), json.loads(recorded.read_text())
    for metric in ("train/loss", "train/grad_norm"):
        assert [row[metric] for row in rows] == pytest.approx(expected[metric], rel=tolerance)


def assert_resumes(folder, *overrides, tolerance=1e-4):
    """Checks that the run keeps its finished steps, and goes on as the unbroken run did."""
    before = read_metrics(folder / "run")
    assert "Resum" in train(folder, *overrides).out
    assert before and read_metrics(folder / "run")[: len(before)] == before
    assert_metrics(folder / "run", folder / "unbroken.json", tolerance)


def first_command(folder):
    return json.loads((folder / "run/run.json").read_text())["starts"][0]["command"][1:]


def from_config(folder):
    """Returns the overrides that resume a run from its config.yaml, whose paths have moved."""
    config = read_config(folder / "run/config.yaml")
    overrides = ["experiment=run/config.yaml", "run_dir=run", "cache_dir=cache"]
    for split, [source] in ("train", config.data.train), ("val", config.data.val):
        overrides.append(f"data.{split}=data/{Path(source.path).name}")
    if config.model.pretrained:
        overrides += ["model.pretrained=base", "model.tokenizer=base"]
    return overrides


@slow
@pytest.mark.parametrize("name", [*RUNS, "version-3", "version-3-transformers"])
def test_a_stored_run_resumes_with_its_first_command(tmp_path, name):
    assert_resumes(unpack(name, tmp_path), *first_command(tmp_path))
    assert (tmp_path / "run/hf/config.json").is_file()

    checkpoint = tmp_path / "run/checkpoints/step-4"
    names = (
        "../../run.json",
        "../../hf/nemo_vlm.json",
        "manifest.json",
        "record.json",
        "assets/origin.json",
    )
    written = [json.loads((checkpoint / name).read_text()) for name in names]
    written += [
        load_yaml(checkpoint / "config.yaml"),
        loads((checkpoint / "common.pt").read_bytes()),
    ]
    assert {content["format_version"] for content in written} == {FORMAT_VERSION}


@slow
@pytest.mark.parametrize("name", ["version-1", *map(exhaustive_case, [*RUNS, "version-3"])])
def test_a_stored_run_resumes_from_its_config(tmp_path, name):
    assert_resumes(unpack(name, tmp_path), *from_config(tmp_path), "checkpoint.export=false")


@slow
@pytest.mark.parametrize(
    ("name", "source"),
    [
        *((name, "run") for name in RUNS),
        ("version-1-export", "export"),
        exhaustive_case("version-3", "run"),
    ],
)
def test_a_new_run_starts_from_stored_weights(tmp_path, name, source):
    overrides = ("model=auto", f"model.pretrained={source}", *SMALL, "trainer.max_steps=1")
    unpack(name, tmp_path)
    if name == QLORA:
        relink_base(tmp_path / "run/checkpoints/step-2", tmp_path / "base")
    train(tmp_path, *overrides, "checkpoint.export=false", "run_dir=next")
    assert_metrics(tmp_path / "next", tmp_path / "next-stage.json")


@slow
def test_dpo_resumes_from_its_stored_reference_when_the_base_model_is_gone(tmp_path):
    shutil.rmtree(unpack(DPO, tmp_path) / "base")
    command = [word.replace("=base", "=run") for word in first_command(tmp_path)]
    assert_resumes(tmp_path, *command, "checkpoint.export=false")


@slow
@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    [
        ("version-1-second-stage", "peft=lora peft.rank=2 model.quantize=nf4", 1e-4),
        ("version-2", "trainer.precision=bf16-mixed", 5e-3),  # processors round bf16 differently
    ],
)
def test_a_second_stage_resumes_with_its_earlier_adapters(tmp_path, name, settings, tolerance):
    overrides = ["model=auto", "model.pretrained=first", *SMALL, "data.val=data/val.jsonl"]
    overrides += ["trainer.max_steps=4", "optim.lr=3e-3", "run_dir=run", *settings.split()]
    assert_resumes(unpack(name, tmp_path), *overrides, tolerance=tolerance)
    assert (tmp_path / "run/hf/config.json").is_file()


def test_a_key_that_a_stored_config_lacks_takes_its_default(tmp_path):
    file = unpack("version-1", tmp_path) / "run/checkpoints/step-4/config.yaml"
    complete, text = read_config(file), file.read_text()
    assert "  max_gb: 20.0\n" in text
    file.write_text(text.replace("  max_gb: 20.0\n", ""))
    assert read_config(file).feature_cache.max_gb == complete.feature_cache.max_gb
