"""`version-1.tar.xz` was written by release 0.1.0, and must never be made again.

It holds a run that was stopped after step 4 of 7, its data, and the metrics of the unbroken run.
"""

import json
import tarfile
from pathlib import Path

import pytest

from nemo_vlm.config.files import read_config
from tests.support.commands import read_metrics, start_command
from tests.support.runs import end_of


@pytest.fixture
def old(tmp_path):
    with tarfile.open(Path(__file__).with_name("version-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.slow
def test_it_resumes_with_the_recorded_losses(old):
    before = read_metrics(old / "run")
    places = ("data.train=data/train.jsonl", "data.val=data/val.jsonl", "cache_dir=cache")
    command = start_command("train", "experiment=run/config.yaml", "run_dir=run", *places, cwd=old)
    result = end_of(command)
    assert result.code == 0, result.err
    rows, expected = read_metrics(old / "run"), json.loads((old / "unbroken.json").read_text())
    assert len(before) == 4 and rows[:4] == before
    for metric in ("train/loss", "train/grad_norm"):
        assert [row[metric] for row in rows] == pytest.approx(expected[metric], rel=1e-4)


def test_its_config_is_read_though_it_lacks_a_later_key(old):
    file = old / "run/checkpoints/step-4/config.yaml"
    whole = read_config(file)
    text = file.read_text()
    assert "  max_gb: 20.0\n" in text
    file.write_text(text.replace("  max_gb: 20.0\n", ""))
    assert read_config(file).feature_cache.max_gb == whole.feature_cache.max_gb
