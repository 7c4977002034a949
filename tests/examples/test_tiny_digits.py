"""The zoom example's demonstrations match real rollouts, and its recipes run."""

import numpy as np
import pytest

from examples import tiny_digits
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.data.media.decode import read_image
from nemo_vlm.tools.zoom import zoom
from tests.support.commands import read_metrics, run_command
from tests.support.config import make_config
from tests.support.objectives import write_jsonl

pytestmark = pytest.mark.slow


def written(folder, make):
    random = np.random.default_rng(0)
    records = [make(random, np.arange(100)) for _ in range(4)]
    return f"data.train={write_jsonl(records, folder / f'{make.__name__}.jsonl')}"


def test_a_demonstration_has_the_tokens_and_pixels_of_a_rollout(tmp_path):
    data = written(tmp_path, tiny_digits.demonstration)
    config = make_config(tmp_path, "experiment=zoom_sft", data, "generation.tools=zoom")
    encoder = SampleEncoder(config)
    record = open_datasets(config, encoder)[0][0]
    (picture, shown), tokens = record.media, encoder.encode(record).tokens.tolist()
    arguments = record.turns[1].tool_calls[0]["function"]["arguments"]
    assert np.array_equal(zoom([picture], encoder.rules, **arguments), read_image(shown))
    prompt = encoder.prompt(record.until(2)).tokens.tolist()
    reply = encoder.tool_results([("zoom", (shown,))]).tokens.tolist()
    assert tokens[: len(prompt)] == prompt
    end = -len("It is 0") - 2  # the answer is followed by its end token and a line break
    assert tokens[end - len(reply) : end] == reply


@pytest.mark.exhaustive
def test_the_recipes_run_one_after_the_other(tmp_path):
    first = written(tmp_path, tiny_digits.lesson), f"run_dir={tmp_path / 'sft'}"
    second = written(tmp_path, tiny_digits.question), f"run_dir={tmp_path / 'grpo'}"
    common = "trainer.max_steps=1", "logger=none", f"cache_dir={tmp_path / 'cache'}"
    for arguments in (
        ("experiment=zoom_sft", *first, "optim.warmup_steps=0"),
        ("experiment=zoom_grpo", *second, f"model.pretrained={tmp_path / 'sft'}"),
    ):
        result = run_command("train", *arguments, *common)
        assert result.code == 0, result.err
    assert "train/tools/call_frequency" in read_metrics(tmp_path / "grpo")[-1]
