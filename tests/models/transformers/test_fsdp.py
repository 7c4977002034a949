"""`strategy.fsdp=true` gives the gradients of one process, and shards the training state."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch.distributed.tensor import DTensor

from nemo_vlm.resolve import load_config
from tests.models.transformers.test_training import fault
from tests.support import plain_loop
from tests.support.commands import read_metrics, run_command
from tests.support.layouts import assert_like_one_process
from tests.support.plain_loop import PlainLoop

pytestmark = pytest.mark.slow
torchvision, exhaustive = pytest.mark.torchvision, pytest.mark.exhaustive
# Short packs give the ranks different numbers of them, and one rank has only text.
FSDP = (
    "strategy.fsdp=true",
    "trainer.devices=3",
    "data.pack_length=30",
    "strategy.timeout_minutes=1",
)
RECOMPUTE = "model.decoder.recompute_granularity=full model.vision.recompute_granularity=full"


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llava", ""),
        pytest.param(
            "mllama", f"peft=lora peft.train_in_full=[connector] {RECOMPUTE}", marks=exhaustive
        ),
        pytest.param("gemma3", f"{RECOMPUTE} data.global_batch_size=2", marks=exhaustive),
        pytest.param("llava", "model.freeze=[vision,decoder] optim.offload=true", marks=exhaustive),
        pytest.param("deepseek_ocr2", "peft=lora", marks=exhaustive),
        pytest.param("florence2", "", marks=exhaustive),
        pytest.param("qwen4_moe", "", marks=[exhaustive, torchvision]),
        pytest.param("ernie4_5_vl_moe", "", marks=[exhaustive, torchvision]),
    ],
)
def test_every_gradient_equals_that_of_one_process(model_type, settings, tiny, tmp_path):
    arguments = plain_loop.arguments(
        model_type, tiny(model_type), tmp_path, *FSDP, *settings.split()
    )
    assert_like_one_process(load_config([*arguments, "trainer.max_steps=3"]))


class CountState(Callback):
    """Records how many values of each kind of state this rank holds."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def on_train_batch_end(self, trainer, module, *_):
        def held(tensors):
            local = (t.to_local() if isinstance(t, DTensor) else t for t in tensors)
            storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in local}
            return sum(storages.values()) / 4

        weights = [*module.model.forward_pass.hf.parameters(), *module.model.parameters()]
        moments = [state["exp_avg"] for state in module.optimizer.state.values()]
        gradients = [weight.main_grad for weight in module.model.parameters()]
        counts = [held(weights), held(gradients), held(moments)]
        (self.folder / f"state-{trainer.global_rank}.json").write_text(json.dumps(counts))


def test_each_rank_holds_a_third_and_a_killed_run_resumes_on_two(tiny, tmp_path):
    settings = (
        *FSDP,
        *("checkpoint.every_n_steps=1", f"data.val={tmp_path / 'data/train.jsonl'}"),
        *("trainer.val_generate_samples=2", "generation.max_new_tokens=3"),
    )
    counter = f"+trainer.callbacks.count={{_target_:{__name__}.CountState,folder:{tmp_path}}}"
    arguments = plain_loop.arguments("llava", tiny("llava"), tmp_path, *settings)
    killed = run_command(
        "train", *arguments, counter, *fault("Signal", 3, name="SIGKILL", to="all")
    )
    assert killed.code == -9, killed.err
    reference = PlainLoop("llava", tiny("llava"))
    for rank in range(3):
        shares = np.array(json.loads((tmp_path / f"state-{rank}.json").read_text()))
        np.testing.assert_allclose(shares / reference.model.num_parameters(), 1 / 3, atol=0.02)

    _, ours = plain_loop.train("llava", tiny("llava"), tmp_path, *settings, "trainer.devices=2")
    np.testing.assert_allclose(ours, reference.train("llava"), rtol=1e-4)
    samples = [sample for step in range(3) for sample in plain_loop.examples("llava", step)]
    with torch.no_grad():
        expected = reference.loss(samples).item()
        assert PlainLoop("llava", tmp_path / "run/hf").loss(samples).item() == pytest.approx(
            expected, rel=1e-4
        )
    assert read_metrics(tmp_path / "run")[-1]["val/loss"] == pytest.approx(expected, rel=1e-4)


@exhaustive
def test_a_bf16_checkpoint_moves_between_fsdp_and_one_process(tiny, tmp_path):
    half = "trainer.precision=bf16-mixed"
    _, expected = plain_loop.train("llava", tiny("llava"), tmp_path / "alone", half)
    for steps, layout in enumerate([FSDP, (), FSDP], start=1):
        _, ours = plain_loop.train(
            "llava", tiny("llava"), tmp_path, half, *layout, f"trainer.max_steps={steps}"
        )
    np.testing.assert_allclose(ours, expected, rtol=torch.finfo(torch.bfloat16).eps)


def test_the_plan_counts_the_weights_with_and_without_fsdp(tiny, tmp_path):
    def plan(*settings):
        source = "model=auto", f"model.pretrained={tiny('llava')}", "data.seq_length=16"
        result = run_command(
            "plan", *source, "plan.gpus=8", f"report={tmp_path / 'plan.json'}", *settings
        )
        assert result.code == 0, result.err
        return {
            each["fsdp"]: each
            for each in json.loads((tmp_path / "plan.json").read_text())["layouts"]
        }

    layouts, weights = plan(), PlainLoop("llava", tiny("llava")).model.num_parameters()
    assert layouts[False]["stages"][0]["weights_gb"] == pytest.approx(2 * weights / 1e9)
    assert layouts[True]["stages"][0]["weights_gb"] == pytest.approx(2 * weights / 8e9, rel=0.05)
    assert "strategy.fsdp=true" in layouts[True]["overrides"]
