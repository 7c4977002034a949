"""Each recipe composes and passes every check, with no download."""

import pytest

from nemo_vlm.config.files import CONF
from tests.support.config import make_config

TESTED_ELSEWHERE = {"debug", "digits", "composed_connector", "composed_full"}
TESTED_ELSEWHERE |= {"two_stage", "composed_two_stage", "digits_dpo", "digits_grpo"}
TESTED_ELSEWHERE |= {"zoom_sft", "zoom_grpo"}
RECIPES = sorted({path.stem for path in (CONF / "experiment").glob("*.yaml")} - TESTED_ELSEWHERE)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_passes_the_checks_and_has_fine_tuning_defaults(tmp_path, name):
    (tmp_path / "train.jsonl").touch()
    data = f"data.train={tmp_path / 'train.jsonl'}"
    config = make_config(tmp_path, f"experiment={name}", "model.pretrained=null", data)
    assert config.data.global_batch_size % config.data_parallel_size == 0
    assert config.data.seq_length <= config.model.decoder.max_position_embeddings
    # The defaults of the digits recipe do not apply.
    assert config.optim.lr <= (3e-4 if config.peft else 1e-5)
    assert config.trainer.max_steps is None
