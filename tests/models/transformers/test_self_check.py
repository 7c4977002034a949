"""The self-check keeps a shortcut off for a model on which it would change the results."""

import json
import shutil

import numpy as np
import pytest

from nemo_vlm.models.transformers.forward import Shortcuts
from nemo_vlm.models.transformers.self_check import SelfCheck
from tests.support import plain_loop
from tests.support.commands import run_command
from tests.support.plain_loop import PlainLoop

pytestmark = pytest.mark.slow

# A LLaVA whose first decoder layer adds a little of each token to the next one. It can also
# make its vision encoder's input depend on the text.
LEAKY = """
import os
from pathlib import Path

import torch.nn.functional as F
from transformers import LlavaConfig, LlavaForConditionalGeneration

Path(os.environ["LEAKY_WAS_IMPORTED"]).touch()


class LeakyConfig(LlavaConfig):
    model_type = "leaky"


class Leaky(LlavaForConditionalGeneration):
    config_class = LeakyConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.language_model.layers[0].mlp.register_forward_hook(
            lambda _, __, rows: rows + config.leak * F.pad(rows, (0, 0, 1, -1))
        )
        if config.reads_question:
            self.model.register_forward_pre_hook(self.tint_by_question, with_kwargs=True)

    def tint_by_question(self, _, arguments, inputs):
        if inputs.get("pixel_values") is not None:
            tint = inputs["input_ids"].float().mean() / 100
            return arguments, inputs | {"pixel_values": inputs["pixel_values"] + tint}
"""


@pytest.fixture
def leaky(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("LEAKY_WAS_IMPORTED", str(tmp_path / "imported"))
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    folder = shutil.copytree(tiny("llava"), tmp_path / "leaky")
    PlainLoop("llava", folder).model.save_pretrained(folder, save_original_format=False)
    (folder / "leaky.py").write_text(LEAKY)

    def with_leak(leak, reads_question=False):
        classes = {"AutoConfig": "leaky.LeakyConfig", "AutoModelForImageTextToText": "leaky.Leaky"}
        config = json.loads((folder / "config.json").read_text())
        config |= {"model_type": "leaky", "auto_map": classes, "leak": leak}
        config["reads_question"] = reads_question
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return with_leak


def test_a_model_that_leaks_trains_unpacked_with_the_right_gradients(leaky, tmp_path, monkeypatch):
    checkpoint, trust = leaky(2.0), "model.trust_remote_code=true"
    output, ours = plain_loop.train("llava", checkpoint, tmp_path, trust)
    assert "plain forward pass: sequence packing, shared prefixes." in output
    expected = PlainLoop("llava", checkpoint, trust_remote_code=True).train("llava")
    np.testing.assert_allclose(ours, expected, rtol=1e-4)
    assert (tmp_path / "run/hf/leaky.py").read_text() == LEAKY

    # Without the check, the same run is wrong.
    monkeypatch.setattr(SelfCheck, "shortcuts", lambda _: Shortcuts(packing=True, splitting=True))
    _, forced = plain_loop.train("llava", checkpoint, tmp_path / "forced", trust)
    assert not np.allclose(forced, expected, rtol=1e-4)

    # A run's own config does not allow the code.
    result = run_command(
        "export", f"model.pretrained={tmp_path / 'run'}", f"out={tmp_path / 'out'}"
    )
    assert result.code == 1 and "model.trust_remote_code=true" in result.err


def test_a_leak_that_rounding_would_hide_is_caught_in_bf16(leaky, tmp_path):
    settings = "model.trust_remote_code=true", "trainer.precision=bf16-mixed"
    output, _ = plain_loop.train("llava", leaky(1e-3), tmp_path, *settings, steps=1)
    assert "plain forward pass: sequence packing, shared prefixes." in output


def test_features_that_depend_on_the_question_are_not_reused(leaky, tmp_path):
    checkpoint = leaky(0.0, reads_question=True)
    trust = "model.trust_remote_code=true"
    output, ours = plain_loop.train("llava", checkpoint, tmp_path, trust, steps=1)
    assert "reused image features" in output.partition("plain forward pass:")[2]
    expected = PlainLoop("llava", checkpoint, trust_remote_code=True).train("llava", steps=1)
    np.testing.assert_allclose(ours, expected, rtol=1e-4)


def test_a_checkpoints_code_does_not_run_by_default(leaky, tmp_path):
    result = run_command("train", *plain_loop.arguments("llava", leaky(1.0), tmp_path))
    assert result.code == 1 and "model.trust_remote_code=true" in result.err
    assert "Traceback" not in result.err and not (tmp_path / "imported").exists()


def test_a_scale_after_the_output_layer_turns_off_the_fused_loss(tiny, tmp_path):
    output, ours = plain_loop.train("aya_vision", tiny("aya_vision"), tmp_path)
    assert "plain forward pass: the fused loss." in output
    expected = PlainLoop("aya_vision", tiny("aya_vision")).train("aya_vision")
    np.testing.assert_allclose(ours, expected, rtol=1e-4)
