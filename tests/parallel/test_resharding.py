"""A run saved in one layout continues in another as if it had never stopped."""

import pytest

from nemo_vlm.checkpoint.tensors import Reader
from nemo_vlm.planning.shapes import weight_shapes
from tests.support.commands import read_metrics, run_command
from tests.support.layouts import layout, model_and_data, tiny_config
from tests.support.reference import read_tensors

pytestmark = pytest.mark.slow

# Each model part has a different learning rate, which resuming must preserve.
RECIPE = "optim.schedule=constant optim.lr_scale.vision=0.3 data.shuffle=true logger=none"
LORA = "peft=lora peft.parts=[vision,decoder] peft.train_in_full=[connector]"
AUX = "model.decoder.moe_aux_loss_coeff=0.5"


def train(folder, model, settings, steps):
    overrides = *model_and_data(model), *layout(f"{RECIPE} {settings} trainer.max_steps={steps}")
    result = run_command("train", *overrides, f"run_dir={folder}")
    assert result.code == 0, result.err
    return [(row["train/loss"], row["train/grad_norm"]) for row in read_metrics(folder)]


@pytest.mark.parametrize(
    ("model", "common", "layouts"),
    [
        pytest.param(
            "qwen2_5_vl",
            "",
            ["tp=4 sp", "pp=2 vpp=2", "dp=3 zero", "dp=2 cp=2 zero", "dp=1"],
            marks=pytest.mark.exhaustive,
        ),
        pytest.param("qwen3_vl", LORA, ["dp=2 tp=2 zero", "pp=2"], marks=pytest.mark.exhaustive),
        ("qwen3_5_moe", AUX, ["dp=2 ep=2 zero", "dp=1", "tp=2 ep=2"]),
        pytest.param(
            "gemma4_moe",
            LORA,
            ["dp=4 ep=2 zero", "pp=2", "cp=4 ep=4"],
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            "perceiver", "", ["tp=4", "dp=2 pp=2 zero", "tp=2"], marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_run_continues_in_any_layout(tmp_path, model, common, layouts):
    steps = len(layouts) + 1
    unbroken = train(tmp_path / "unbroken", model, common, steps)
    for stop, settings in enumerate(layouts, start=2):
        broken = train(tmp_path / "broken", model, f"{common} {settings}", stop)

    assert broken == [pytest.approx(row, rel=1e-4) for row in unbroken]
    actual, expected = (read_tensors(tmp_path / name / "hf") for name in ("broken", "unbroken"))
    for name, tensor in expected.items():
        if "projector" in name and name.endswith(".k.bias"):
            # Softmax ignores this bias, so only rounding moves it. A real update is 3e-3.
            assert max(actual[name].norm(), tensor.norm()) < 1e-6, name
            continue
        assert (actual[name] - tensor).norm() <= 1e-4 * tensor.norm(), name


@pytest.mark.exhaustive
def test_a_checkpoint_holds_each_weight_once_and_no_padding(tmp_path):
    train(tmp_path, "qwen2_5_vl", "tp=4 trainer.precision=bf16-mixed model.freeze=[vision]", 1)
    shapes = weight_shapes(tiny_config(tmp_path, "qwen2_5_vl").model)
    state = {
        f"optimizer.{kind}.{name}": shape
        for kind in ("master", "exp_avg", "exp_avg_sq")
        for name, shape in shapes.items()
        if not name.startswith("vision.")
    }
    assert Reader(tmp_path / "checkpoints/step-1").shapes == shapes | state
