import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_vlm.data.batching.pack import DUMMY_PACK, Boundaries
from nemo_vlm.planning.shapes import weight_shapes
from nemo_vlm.training import speed
from tests.support.config import make_config


@pytest.fixture
def meter(tmp_path, monkeypatch):
    """A `Speedometer` for one rank, with no process group."""
    one_rank = SimpleNamespace(all_reduce_sum=list, all_gather_object=lambda value: [value])
    monkeypatch.setattr(speed, "collectives", one_rank)
    config = make_config(tmp_path, "data.num_workers=2")
    model = SimpleNamespace(run=config, dtype=torch.float32, feature_cache=None)
    return speed.Speedometer(model, SimpleNamespace(waited_s=0.0))


def test_only_labelled_tokens_count_for_the_last_mlp_and_the_head(meter):
    def flops(labels):
        sizes = {"tokens": np.zeros(9), "targets": np.zeros(labels)}
        pack = replace(DUMMY_PACK, boundaries=Boundaries.of([9]), **sizes)
        metrics = meter.read(SimpleNamespace(packs=[pack]), 9)
        return metrics["perf/peak_flops_share"] * metrics["perf/step_s"] * meter.peak_flops

    model = meter.model.run.model
    last_mlp = f"decoder.layers.{model.decoder.depth - 1}.mlp"
    weights = model.decoder.hidden_size * model.decoder.vocab_size + sum(
        np.prod(shape)
        for name, shape in weight_shapes(model).items()
        if name.startswith(last_mlp) and len(shape) == 2
    )
    assert flops(3) - flops(2) == pytest.approx(6 * weights)


@pytest.mark.parametrize(("wait", "warnings"), [(0.3, 1), (0.15, 0)])
def test_long_waits_for_data_warn_once(meter, monkeypatch, caplog, wait, warnings):
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    for step in range(300):
        meter.restart()
        meter.data.waited_s += wait if step else 60  # the first step's wait must be ignored
        meter.read(SimpleNamespace(packs=[]), 0)
    assert ["data.num_workers" in message for message in caplog.messages] == [True] * warnings
