"""Reading checkpoints' settings, and the presets."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers

from nemo_vlm.checkpoint.hf.assets import write_assets
from nemo_vlm.checkpoint.pretrained.settings import read_model_settings
from nemo_vlm.checkpoint.pretrained.sources import locate
from nemo_vlm.config.errors import UserError
from nemo_vlm.data.encoding.tokenizer import load_tokenizer
from nemo_vlm.models.native.model import NativeModel
from nemo_vlm.parallel.groups import ProcessGroups
from nemo_vlm.planning.shapes import weight_shapes
from tests.support.config import make_config
from tests.support.published import FAMILIES, edit_json, tiny_checkpoint

PARAMETERS = {
    "qwen2_vl_2b": 2_208_985_600,
    "qwen2_vl_7b": 8_291_375_616,
    "qwen2_5_vl_3b": 3_754_622_976,
    "qwen2_5_vl_7b": 8_292_166_656,
    "qwen2_5_vl_32b": 33_452_718_336,
    "qwen2_5_vl_72b": 73_410_777_344,
    "qwen3_vl_2b": 2_127_532_032,
    "qwen3_vl_4b": 4_437_815_808,
    "qwen3_vl_8b": 8_767_123_696,
    "smolvlm_256m": 256_484_928,
}


def auto(tmp_path, source, *overrides):
    return make_config(tmp_path, "model=auto", f"model.pretrained={source}", *overrides)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("preset", PARAMETERS)
def test_a_preset_has_the_published_size_here_and_in_transformers(tmp_path, preset):
    config = make_config(tmp_path, f"model={preset}", "model.pretrained=null")
    write_assets(config, load_tokenizer(config.model, config.data), tmp_path / "assets")
    with torch.device("meta"):
        hf_model = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path / "assets")
        )
        ours = NativeModel(config, ProcessGroups(), device=torch.device("meta"))

    assert sum(map(math.prod, weight_shapes(config.model).values())) == PARAMETERS[preset]
    assert hf_model.num_parameters() == PARAMETERS[preset]
    assert sum(parameter.numel() for parameter in ours.parameters()) == PARAMETERS[preset]
    assert {shard.name: shard.shape for shard in ours.shards()} == weight_shapes(config.model)
    # The preset does not contradict the config.json that describes it.
    make_config(tmp_path, f"model={preset}", f"model.pretrained={tmp_path / 'assets'}")


@pytest.mark.parametrize(
    "kind", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "idefics3", "siglip", "llama", "qwen2", "qwen3"]
)
def test_missing_keys_take_transformers_defaults(tmp_path, kind):
    sparse = {"model_type": kind} | ({"text_config": {}} if kind == "idefics3" else {})
    (tmp_path / "config.json").write_text(json.dumps(sparse))
    transformers.AutoConfig.from_pretrained(tmp_path).to_json_file(
        (whole := tmp_path / "whole").mkdir() or whole / "config.json", use_diff=False
    )

    assert read_model_settings(locate(str(tmp_path))) == read_model_settings(locate(str(whole)))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_the_flat_form_reads_as_the_nested_one(tmp_path, family):
    source = tiny_checkpoint(family, tmp_path / "source")
    nested = auto(tmp_path, source).model
    config = json.loads((source / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope["rope_theta"]}
    text |= {"rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}}
    (source / "config.json").write_text(json.dumps(text | config))

    assert auto(tmp_path, source).model == nested
    assert nested.decoder.rotary_base == 1000
    assert nested.decoder.mrope_section == (2, 3, 3)


def test_a_processor_nested_as_transformers_5_saves_it_is_read(tmp_path):
    source = tiny_checkpoint("smolvlm", tmp_path / "source")
    processor = transformers.AutoProcessor.from_pretrained(source)
    processor.image_processor.image_mean = [0.1, 0.2, 0.3]
    processor.save_pretrained(source)

    assert auto(tmp_path, source).model.vision.image_mean == (0.1, 0.2, 0.3)


@pytest.mark.parametrize(("family", "side"), [("qwen2_vl", 28), ("qwen3_vl", 32)])
def test_qwen_images_are_capped_by_default(tmp_path, family, side):
    source = tiny_checkpoint(family, tmp_path / "source")
    data = auto(tmp_path, source).data
    assert (data.max_pixels, data.seq_length, data.global_batch_size) == (1280 * side**2, 8192, 16)

    edit_json(source / "preprocessor_config.json", max_pixels=50_000)
    assert auto(tmp_path, source).data.max_pixels == 50_000


def test_yarn_fields_give_transformers_attention_factor(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 8.0, "mscale": 0.7, "mscale_all_dim": 0.2}
    source = tiny_checkpoint("qwen2", tmp_path / "source")
    edit_json(source / "config.json", rope_parameters=yarn)
    config = transformers.AutoConfig.from_pretrained(source)
    _, factor = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["yarn"](config)

    scaling = read_model_settings(locate(str(source)))["model"]["decoder"]["rope_scaling"]
    assert scaling["attention_factor"] == pytest.approx(factor)
    assert scaling["original_max_position_embeddings"] == config.max_position_embeddings


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"auto_map": {"AutoModel": "model.Mine"}}, "auto_map"),
        ({"text_config": {"hidden_act": "mish"}}, "text_config.hidden_act"),
        ({"text_config": {"rope_parameters": {"rope_type": "dynamic"}}}, 'rope_type="dynamic"'),
        ({"text_config": {"rope_parameters": {"mrope_interleaved": True}}}, "mrope_interleaved"),
        ({"text_config": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"text_config": {"layer_types": ["linear_attention"] * 4}}, "layer_types"),
        ({"text_config": {"is_causal": False}}, "is_causal"),
        ({"text_config": {"head_dim": 32}}, "head_dim"),
        ({"text_config": {"hidden_size": "64"}}, "text_config.hidden_size"),
        ({"vision_config": {"in_channels": 4}}, "vision_config.in_channels"),
        ({"vision_config": {"patch_size": [14, 16]}}, "vision_config.patch_size"),
        ({"vision_config": {"patch_size": 16}}, "preprocessor_config.json has patch_size"),
    ],
)
def test_unsupported_settings_are_named_in_the_error(tmp_path, changes, named):
    source = tiny_checkpoint("qwen2_5_vl", tmp_path / "source")
    edit_json(source / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        auto(tmp_path, source)


def test_the_native_backend_names_a_model_type_that_it_lacks(tmp_path):
    source = tiny_checkpoint("qwen2_5_vl", tmp_path / "source")
    edit_json(source / "config.json", model_type="llava")
    with pytest.raises(UserError, match="model_type=llava"):
        make_config(tmp_path, "model=auto", f"model.pretrained={source}", "model.backend=native")


def test_a_part_is_rejected_as_a_whole_model_or_as_the_other_part(tmp_path):
    llama = tiny_checkpoint("llama", tmp_path / "llama")
    with pytest.raises(UserError, match=r"only a text decoder.*model=composed"):
        auto(tmp_path, llama)
    with pytest.raises(UserError, match=r"cannot be model.vision.pretrained"):
        make_config(tmp_path, "model=composed", f"model.vision.pretrained={llama}")


@pytest.mark.parametrize("family", FAMILIES)
def test_any_familys_vision_encoder_can_be_composed(tmp_path, family):
    source = tiny_checkpoint(family, tmp_path / "source")
    parts = (
        f"model.vision.pretrained={source}",
        f"model.decoder.pretrained={tiny_checkpoint('qwen3', tmp_path / 'qwen3')}",
    )
    composed = make_config(tmp_path, "model=composed", *parts).model

    assert replace(composed.vision, pretrained=None) == auto(tmp_path, source).model.vision
    assert composed.tokenizer == str(tmp_path / "qwen3")


def test_a_run_folder_resolves_to_its_newest_checkpoint(tmp_path):
    (tmp_path / "config.yaml").touch()
    with pytest.raises(UserError, match="no checkpoint yet"):
        locate(str(tmp_path))
    for name in ("step-9", "step-10", "step-11.partial"):
        (tmp_path / "checkpoints" / name).mkdir(parents=True)

    assert locate(str(tmp_path)).assets == tmp_path / "checkpoints/step-10/assets"
    with pytest.raises(UserError, match="There is no folder"):
        locate(str(tmp_path / "absent"))


def test_reading_a_checkpoints_settings_imports_neither_torch_nor_transformers(tmp_path):
    source = tiny_checkpoint("qwen3_vl", tmp_path / "source")
    script = (
        "import sys; from nemo_vlm.checkpoint.pretrained.settings import source_settings;"
        "source_settings({'pretrained': sys.argv[1]});"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, source], check=True)
