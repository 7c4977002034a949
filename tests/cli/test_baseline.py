"""`baseline=` with models that have no native family."""

import pytest

from nemo_vlm.cli.evaluate import baseline_config
from tests.support.architectures import make_checkpoint
from tests.support.config import make_config


@pytest.mark.slow
def test_a_model_of_the_transformers_backend_can_be_the_baseline(tmp_path):
    model, baseline = (make_checkpoint("llava", tmp_path / name) for name in "ab")
    config = make_config(tmp_path, f"model.pretrained={model}", command="evaluate")
    assert baseline_config(config, str(baseline)).model.family == "transformers"
