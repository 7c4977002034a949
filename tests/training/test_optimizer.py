import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

from nemo_vlm.checkpoint.tensors import Reader
from nemo_vlm.parallel.device.kernels import Kernels, kernels
from nemo_vlm.training.optimizer import learning_rate
from tests.support.config import make_config
from tests.support.runs import Run


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant"])
def test_the_schedule_matches_transformers_after_the_warm_up(tmp_path, schedule):
    config = make_config(
        tmp_path, f"optim.schedule={schedule}", "optim.lr=2", "optim.warmup_steps=4"
    )
    name = "constant_with_warmup" if schedule == "constant" else schedule
    scheduler = transformers.get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), 4, 20)
    lr_factor = scheduler.lr_lambdas[0]
    rates = [learning_rate(config.optim, step, 20) for step in range(1, 21)]
    assert rates[:4] == [0.5, 1.0, 1.5, 2.0]  # transformers' warm-up starts at 0 instead
    assert rates[4:] == pytest.approx([2 * lr_factor(done) for done in range(4, 20)])
    floor = learning_rate(replace(config.optim, min_lr=0.5), 10**6, 10**6)
    assert floor == pytest.approx(2 if schedule == "constant" else 0.5, abs=1e-4)


@pytest.mark.slow
def test_lr_scale_applies_to_each_part_after_a_resume(tmp_path):
    """With no momentum, Adam moves every weight that has a gradient by the learning rate."""
    rates = {"vision": 0.1, "connector": 3.0, "decoder": 1.0}
    run = Run(
        tmp_path,
        *(f"optim.lr_scale.{part}={scale}" for part, scale in rates.items()),
        *("optim.betas=[0,0]", "optim.weight_decay=0", "optim.schedule=constant"),
        *("optim.lr=1e-3", "optim.warmup_steps=0"),
    )
    run.finish("trainer.max_steps=1")
    run.finish("trainer.max_steps=2")
    before, after = Reader(run.checkpoint(1)), Reader(run.checkpoint(2))
    for part, scale in rates.items():
        name = next(n for n in before.shapes if n.startswith(part) and n.endswith("up.weight"))
        moved = (after.read(name) - before.read(name)).abs().median()
        assert moved == pytest.approx(scale * 1e-3, rel=0.01)


class FusedLayerNorm(torch.nn.LayerNorm):
    pass


class FusedRMSNorm(torch.nn.RMSNorm):
    pass


@pytest.fixture
def install_apex(monkeypatch):
    def install(layer_norm):
        norms = SimpleNamespace(FusedLayerNorm=layer_norm, FusedRMSNorm=FusedRMSNorm)
        monkeypatch.setitem(sys.modules, "apex", SimpleNamespace())
        monkeypatch.setitem(sys.modules, "apex.normalization", norms)
        kernels.cache_clear()

    monkeypatch.setitem(sys.modules, "apex", None)
    kernels.cache_clear()
    yield install
    kernels.cache_clear()


@pytest.mark.exhaustive
def test_apex_norms_are_used_if_installed_and_train_like_torch_norms(tmp_path, install_apex):
    settings = (
        "optim.schedule=constant",
        "optim.eps=1e-4",
        "strategy.use_distributed_optimizer=true",
    )
    plain, fused = (Run(tmp_path / name, *settings) for name in ("torch", "apex"))
    summary = plain.finish().out
    assert "torch RMSNorm" in summary

    install_apex(FusedLayerNorm)
    summary = fused.finish("trainer.max_steps=3").out
    assert "FusedRMSNorm" in summary and "torch RMSNorm" not in summary
    fused.finish()
    assert fused.column("train/loss") == pytest.approx(plain.column("train/loss"), rel=1e-4)


def test_a_broken_apex_falls_back_to_torch_with_a_note(install_apex):
    def without_extensions(_):
        raise RuntimeError("FusedLayerNorm requires cuda extensions")

    install_apex(without_extensions)
    assert replace(kernels(), note=None) == Kernels()
    assert "requires cuda extensions" in kernels().note
