import pytest

from nemo_vlm.models import parallelize
from tests.support.commands import run_command
from tests.support.layouts import layout, model_and_data

pytestmark = pytest.mark.slow


def verify(settings):
    return run_command("verify", *model_and_data("qwen3_vl"), *layout(settings))


def test_a_sound_layout_passes_in_spite_of_dropout_and_half_precision():
    result = verify("tp=2 sp model.decoder.hidden_dropout=0.5 trainer.precision=bf16-mixed")
    assert result.code == 0, result.out + result.err
    assert "Step 3" in result.out and "OK" in result.out and "scaled-down" not in result.out


def test_a_gradient_bug_that_leaves_the_loss_right_is_named(monkeypatch):
    mark = parallelize._mark_parameters

    def forget_to_sum_one_norm(chunk, config):
        for sharded in mark(chunk, config):
            if sharded.name == "decoder.layers.2.mlp_norm.weight":
                sharded.parameter.sequence_parallel = False
            yield sharded

    monkeypatch.setattr(parallelize, "_mark_parameters", forget_to_sum_one_norm)
    result = verify("tp=2 sp")
    assert result.code == 1
    wrong = [line.split()[1] for line in result.out.splitlines() if "MISMATCH" in line]
    assert wrong[0] == "decoder.layers.2.mlp_norm.weight"
    assert set(wrong[1:]) <= {"grad_norm"}


@pytest.mark.exhaustive
def test_a_cluster_job_is_checked_scaled_down_on_one_machine():
    data = next(o for o in model_and_data("qwen2_5_vl") if o.startswith("data.train="))
    result = run_command(
        "verify",
        *("model=qwen2_5_vl_3b", "model.pretrained=null", data, "data.global_batch_size=3"),
        *("trainer.devices=8", "trainer.num_nodes=4", "strategy.pipeline_model_parallel_size=2"),
        *("verify.steps=1", "data.num_workers=0"),
    )
    assert result.code == 0, result.out + result.err
    assert "scaled-down" in result.out and "2 data-parallel replicas in place of 16" in result.out
