"""Optimizer offloading is bit-exact, and bf16 moments stay close to fp32 ones."""

import pytest
import torch

from nemo_vlm.checkpoint.tensors import Reader
from nemo_vlm.training import low_memory_adam
from tests.support.config import make_config
from tests.support.layouts import assert_like_one_process, layout, tiny_config
from tests.support.runs import STEPS, Run, inject_fault

STOP = inject_fault("Signal", step=3, name="SIGTERM", to="rank")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        "trainer.precision=bf16-mixed dp=2 zero strategy.overlap_param_gather=false",
        "trainer.precision=32",
        "trainer.precision=16-mixed dp=2 zero",
        "trainer.precision=bf16-mixed pp=2",
    ],
)
def test_toggling_offload_between_resumes_is_bit_exact(tmp_path, settings):
    plain, mixed = (Run(tmp_path / name, *layout(settings)) for name in ("plain", "mixed"))
    plain.finish()
    assert mixed.attempt("optim.offload=true", STOP).code == 143
    assert mixed.attempt(inject_fault("Signal", step=5, name="SIGTERM", to="rank")).code == 143
    assert "Warning" not in mixed.finish("optim.offload=true").err
    assert mixed.outcome() == plain.outcome()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_checkpoint_resumes_with_another_moments_dtype(tmp_path):
    plain, mixed = Run(tmp_path / "plain"), Run(tmp_path / "mixed")

    def moments(step):
        dtypes = Reader(mixed.checkpoint(step)).dtypes
        return {dtypes[name] for name in dtypes if "exp_avg" in name}

    plain.finish()
    assert mixed.attempt("optim.moments=bf16", STOP).code == 143
    assert moments(3) == {torch.bfloat16}
    assert "optim.moments: was" in mixed.finish().err
    assert moments(STEPS) == {torch.float32}
    assert mixed.column("train/loss") == pytest.approx(plain.column("train/loss"), rel=1e-3)
    assert mixed.column("train/loss") != plain.column("train/loss")


@pytest.mark.exhaustive
def test_experts_are_updated_when_offloaded(tmp_path):
    settings = "dp=4 ep=2 zero optim.offload=true"
    assert_like_one_process(tiny_config(tmp_path, "qwen3_vl_moe", settings))


def test_a_bf16_second_moment_decays_like_torch_adamw(tmp_path, monkeypatch):
    monkeypatch.setattr(low_memory_adam, "_CHUNK_SIZE", 48)
    optim = make_config(tmp_path, "optim.moments=bf16").optim
    torch.manual_seed(0)
    ours, reference = torch.zeros(100), torch.zeros(100)
    state, adam = low_memory_adam.new_state(ours, ours, optim), torch.optim.AdamW([reference])
    for step in range(1500):  # large gradients, and then small ones
        ours.grad = reference.grad = torch.randn(100) * (10 if step < 10 else 0.1)
        low_memory_adam.update(ours, ours, state, adam.param_groups[0], step, {})
        adam.step()
    assert state["exp_avg_sq"].dtype == torch.bfloat16
    expected = adam.state[reference]["exp_avg_sq"]
    torch.testing.assert_close(state["exp_avg_sq"].float(), expected, rtol=0.05, atol=0)
    assert (ours - reference).norm() < 0.02 * reference.norm()
