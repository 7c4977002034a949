"""Tests the upgrades of stored files that the runs in tests/stored_runs/ do not reach."""

import json
from functools import partial

import pytest

from nemo_vlm.checkpoint.folders import read_record
from nemo_vlm.checkpoint.pretrained.lineage import read_origin
from nemo_vlm.checkpoint.pretrained.sources import read_export_record
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import read_config
from nemo_vlm.config.migrations import (
    FORMAT_VERSION,
    upgrade_generate_settings,
    upgrade_training_state,
    with_version,
)
from nemo_vlm.run_folder.folder import RunFolder
from tests.support.config import make_config

OLD_MOE = "nemo_vlm.config.experts.MoESpec"
SIZES = "num_experts: 4, moe_router_topk: 2, moe_ffn_hidden_size: 8"


def test_an_old_layer_kind_path_works_on_the_command_line_and_in_an_experiment(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"model: {{decoder: {{feed_forward: {{_target_: {OLD_MOE}, {SIZES}}}}}}}")
    base = ("model.decoder.activation=swiglu", "model.decoder.bias=false")
    config = partial(make_config, tmp_path, *base)
    expected = config(f"model.decoder.feed_forward={{_target_: moe, {SIZES}}}")
    assert expected.model.decoder.num_experts == 4
    assert config(f"model.decoder.feed_forward={{_target_: {OLD_MOE}, {SIZES}}}") == expected
    assert config(f"experiment={recipe}") == expected


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("config.yaml", lambda folder: read_config(folder / "config.yaml")),
        ("config.yaml", lambda folder: make_config(folder, f"experiment={folder}/config.yaml")),
        ("record.json", read_record),
        ("assets/origin.json", read_origin),
        ("nemo_vlm.json", read_export_record),
        ("run.json", lambda folder: RunFolder(folder).record()),
    ],
)
@pytest.mark.parametrize(
    ("version", "message"), [(FORMAT_VERSION + 1, "Upgrade nemo-vlm"), ("3", "invalid")]
)
def test_a_file_with_a_newer_or_invalid_version_is_rejected(tmp_path, name, read, version, message):
    (tmp_path / "assets").mkdir()
    (tmp_path / name).write_text(json.dumps({"format_version": version, "tool": "nemo-vlm"}))
    with pytest.raises(UserError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(("family", "sampling"), [("qwen3_vl", "fill"), ("smolvlm", None)])
def test_only_an_old_export_gets_the_old_data_defaults(tmp_path, family, sampling):
    record, file = {"data": {"fps": 1}}, tmp_path / "nemo_vlm.json"
    file.write_text(json.dumps(with_version(record)))
    assert read_export_record(tmp_path, family) == record
    file.write_text(json.dumps(record))
    data = read_export_record(tmp_path, family)["data"]
    assert (data["box_format"], data["rules_version"]) == ("markup", 1)
    assert data.get("video_sampling") == sampling


def test_old_training_state_gains_the_later_keys_and_keeps_its_values():
    state = {"guards": {"skipped_in_a_row": 2}, "reference": {"train": {"steps": 3}}}
    assert upgrade_training_state(state, "common.pt") == {
        "guards": {"skipped_in_a_row": 2, "steps_without_signal": 0},
        "reference": {"train": {"steps": 3, "pairs": None}},
        "metrics": {},
    }


def test_old_answers_count_as_made_with_every_part_in_four_bits():
    upgraded = upgrade_generate_settings({"model.quantize": "nf4"}, ".a.jsonl.settings")
    implied = {"data.format": None, "generation.json_schema": None, "generation.stop": []}
    assert upgraded == {"model.quantize": "nf4", "model.int8_parts": [], **implied}
