"""Each recipe composes and passes every check, with no download."""

import pytest

from nemo_vlm.config.files import CONF
from tests.support.config import make_config

# name: (processes, data-parallel replicas, what is trained in full)
EVERYTHING = ("vision", "connector", "decoder")
RECIPES = {
    "smolvlm_lora": (1, 1, ()),
    "qwen2_5_vl_7b_lora": (1, 1, ()),
    "qwen3_vl_8b_full": (8, 4, EVERYTHING),
    "long_video": (8, 1, EVERYTHING),
    "qwen2_5_vl_72b": (64, 2, EVERYTHING),
}


def compose(tmp_path, name):
    (tmp_path / "train.jsonl").touch()
    data = f"data.train={tmp_path / 'train.jsonl'}"
    return make_config(tmp_path, f"experiment={name}", "model.pretrained=null", data)


def test_no_recipe_is_left_out():
    names = {path.stem for path in (CONF / "experiment").glob("*.yaml")}
    tested_elsewhere = {"debug", "digits", "composed_connector", "composed_full"}
    assert names - tested_elsewhere == set(RECIPES)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_a_sound_fine_tune(tmp_path, name):
    config = compose(tmp_path, name)
    layout = (config.trainer.world_size, config.data_parallel_size, config.trained_in_full)
    assert layout == RECIPES[name]
    assert config.data.global_batch_size % config.data_parallel_size == 0
    assert config.data.seq_length <= config.model.decoder.max_position_embeddings
    assert config.optim.lr <= (3e-4 if config.peft else 1e-5)
    assert (config.trainer.max_epochs, config.trainer.max_steps) == (1, None)


def test_the_laptop_recipe_has_the_settings_that_were_measured(tmp_path):
    config = compose(tmp_path, "smolvlm_lora")
    peft = config.peft
    assert (peft.rank, peft.alpha, peft.parts, peft.modules) == (16, 32, ("decoder",), None)
    assert (config.optim.lr, config.data.global_batch_size) == (3e-4, 8)
    assert config.data.max_pixels == config.model.vision.image_size**2
