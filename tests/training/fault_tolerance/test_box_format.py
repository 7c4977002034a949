"""Release 0.1.0 had no `data.box_format`: it wrote boxes as markup, and ignored unread keys."""

import json
import re

import pytest

from nemo_vlm.checkpoint.manifest import read_manifest, sync_and_hash, write_manifest
from tests.support.published import tiny_checkpoint
from tests.support.records import llava, noise, write_lines
from tests.support.reference import assert_same_history, train


def remove_box_format(run):
    """Removes `data.box_format` from a run folder, as if release 0.1.0 had written it."""
    for file in run.glob("**/config.yaml"):
        file.write_text(re.sub(r"(  box_format|format_version): .*\n", "", file.read_text()))
    for checkpoint in run.glob("checkpoints/step-*"):
        record = json.loads((checkpoint / "record.json").read_text())
        del record["identity"]["data.box_format"]
        (checkpoint / "record.json").write_text(json.dumps(record))
        files = [checkpoint / name for name in read_manifest(checkpoint)]
        write_manifest(checkpoint, sync_and_hash(checkpoint, files))


@pytest.mark.slow
def test_an_old_run_resumes_with_markup_boxes(tmp_path):
    noise(64, 64).save(tmp_path / "a.png")
    record = llava("Where?", "<bbox>", image="a.png", objects={"bbox": [[8, 8, 40, 48]]})
    source = tiny_checkpoint("qwen3_vl", tmp_path / "source")
    data = write_lines(tmp_path / "boxes.jsonl", [record])
    command = ("model=auto", f"model.pretrained={source}", f"data.train={data}")

    markup = train(tmp_path / "whole", *command, "data.box_format=markup", "trainer.max_steps=2")
    train(tmp_path / "old", *command, "data.box_format=markup", "trainer.max_steps=1")
    remove_box_format(tmp_path / "old")
    assert_same_history(train(tmp_path / "old", *command, "trainer.max_steps=2"), markup)
    [(as_json, _)] = train(tmp_path / "new", *command, "trainer.max_steps=1")
    assert as_json != pytest.approx(markup[0][0], rel=1e-4)


@pytest.mark.exhaustive
def test_an_old_run_with_an_unread_key_resumes_without_data_ignore(tmp_path):
    data = write_lines(tmp_path / "text.jsonl", [llava("Hello?", "Yes.", source="mail")])
    command, confirmed = (f"data.train={data}",), "data.ignore=[source]"
    uninterrupted = train(tmp_path / "whole", *command, confirmed, "trainer.max_steps=3")
    train(tmp_path / "old", *command, confirmed, "trainer.max_steps=1")
    remove_box_format(tmp_path / "old")
    train(tmp_path / "old", *command, "trainer.max_steps=2")
    assert_same_history(train(tmp_path / "old", *command, "trainer.max_steps=3"), uninterrupted)
