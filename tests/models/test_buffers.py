"""Checks that the buffers of a user-defined module are saved and loaded with its weights."""

from dataclasses import dataclass

import pytest
import torch

from nemo_vlm.checkpoint.tensors import Reader
from nemo_vlm.config.layers import FeedForwardSpec, MemoryUsage, Weight
from tests.support.commands import read_metrics, run_command
from tests.support.runs import Run

pytestmark = pytest.mark.slow


class Normed(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(width)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, rows, *_):
        self.calls = self.calls + self.training  # a new tensor each time
        return self.norm(rows) * (1 + self.calls / 10)


@dataclass(frozen=True, eq=False)
class NormedSpec(FeedForwardSpec):
    def weights(self):
        return {f"norm.{name}": Weight((self.stack.hidden_size,)) for name in ("weight", "bias")}

    def activations(self, sizes, pack):
        return MemoryUsage(0, peak=0)

    def build(self, setup):
        return Normed(self.stack.hidden_size)


OWN = f"model.vision.feed_forward._target_={__name__}.NormedSpec"


@pytest.mark.exhaustive
def test_resume_and_evaluation_restore_the_buffers(tmp_path):
    whole, broken = (Run(tmp_path / name, OWN, "optim.schedule=constant") for name in "ab")
    whole.finish("trainer.max_steps=4")
    for steps in 2, 4:
        broken.finish(f"trainer.max_steps={steps}")
    loss = whole.column("val/loss")[-1]
    assert broken.column("val/loss")[-1] == loss
    saved = Reader(broken.checkpoint(4))
    assert saved.read("vision.layers.0.mlp.norm.running_mean").any()
    assert saved.read("vision.layers.0.mlp.calls").item() >= 4

    data = f"data.val={whole.data}/val.jsonl", "generation.max_new_tokens=1"
    result = run_command(
        "evaluate", f"model.pretrained={whole.path}", OWN, *data, f"run_dir={tmp_path}/scores"
    )
    assert result.code == 0, result.err
    assert read_metrics(tmp_path / "scores")[0]["val/loss"] == pytest.approx(loss, rel=1e-5)
