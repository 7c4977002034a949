import pytest
import torch
from safetensors.torch import save_file

from nemo_vlm.cli.verify import VerifyConfig, _shrink_to_this_machine
from nemo_vlm.config.layout_checks import check_layout
from nemo_vlm.models.native import parallelize
from tests.support.commands import run_command
from tests.support.layouts import layout, model_and_data, tiny_config
from tests.support.published import tiny_checkpoint
from tests.support.reference import read_tensors

pytestmark = pytest.mark.slow


def verify(settings):
    return run_command("verify", *model_and_data("qwen3_vl"), *layout(settings))


def test_a_correct_layout_passes_despite_dropout_and_half_precision():
    result = verify("tp=2 sp model.decoder.hidden_dropout=0.5 trainer.precision=bf16-mixed")
    assert result.code == 0, result.out + result.err
    assert "Step 3" in result.out and "OK" in result.out and "scaled-down" not in result.out


def test_a_wrong_gradient_is_reported_even_if_the_loss_is_correct(monkeypatch):
    mark = parallelize._mark_chunk

    def forget_to_sum_one_norm(*arguments):
        for sharded in mark(*arguments):
            if sharded.name == "decoder.layers.2.mlp_norm.weight":
                sharded.parameter.sequence_parallel = False
            yield sharded

    monkeypatch.setattr(parallelize, "_mark_chunk", forget_to_sum_one_norm)
    result = verify("tp=2 sp")
    assert result.code == 1
    wrong = [line.split()[1] for line in result.out.splitlines() if "MISMATCH" in line]
    assert wrong[0] == "decoder.layers.2.mlp_norm.weight"
    assert set(wrong[1:]) <= {"grad_norm"}


@pytest.mark.exhaustive
def test_a_cluster_job_is_checked_scaled_down_on_one_machine():
    data = next(
        override for override in model_and_data("qwen2_5_vl") if override.startswith("data.train=")
    )
    result = run_command(
        "verify",
        *("model=qwen2_5_vl_3b", "model.pretrained=null", data, "data.global_batch_size=3"),
        *("trainer.devices=8", "trainer.num_nodes=4", "strategy.pipeline_model_parallel_size=2"),
        *("verify.steps=1", "data.num_workers=0"),
    )
    assert result.code == 0, result.out + result.err
    assert "scaled-down" in result.out and "2 data-parallel replicas in place of 16" in result.out


@pytest.mark.exhaustive
@pytest.mark.parametrize("preset", ["qwen3_5_0_8b", "gemma4_e2b"])
def test_a_deep_random_model_raises_no_false_alarm(preset):
    data = next(
        override for override in model_and_data("gemma4") if override.startswith("data.train=")
    )
    result = run_command(
        "verify",
        *(f"model={preset}", "model.pretrained=null", "model.decoder.vocab_size=512", data),
        *("model.vision.num_layers=2", "data.global_batch_size=3", "data.num_workers=0"),
    )
    assert result.code == 0 and "scaled-down" in result.out, result.out + result.err


@pytest.mark.exhaustive
def test_near_ties_in_a_router_raise_no_false_alarm(tmp_path):
    folder = tiny_checkpoint("qwen3_vl_moe", tmp_path / "model")
    tensors, random = read_tensors(folder), torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if name.endswith("mlp.gate.weight"):
            tensor[1:] = tensor[0] + 1e-7 * torch.randn(tensor[1:].shape, generator=random)
    save_file(tensors, folder / "model.safetensors")
    settings = f"tp=2 sp ep=2 model.pretrained={folder} model.decoder.moe_aux_loss_coeff=0.5"
    result = run_command(
        "verify", *model_and_data("qwen3_vl_moe"), *layout(settings), "verify.steps=1"
    )
    assert result.code == 0, result.out + result.err


@pytest.mark.parametrize(
    ("settings", "ranks", "expert_ranks"),
    [("dp=16", 2, 1), ("dp=16 ep=4", 4, 2), ("dp=4 pp=4 ep=4", 8, 2), ("dp=8 tp=2 ep=2", 4, 2)],
)
def test_a_shrunk_layout_still_shards_and_replicates_experts(
    tmp_path, settings, ranks, expert_ranks
):
    config = tiny_config(tmp_path, "qwen3_vl_moe", f"{settings} data.global_batch_size=16")
    small = _shrink_to_this_machine(config, VerifyConfig(1, 1e-4, 1e8))
    check_layout(small, training=True)
    sizes = small.trainer.world_size, small.strategy.expert_model_parallel_size
    assert sizes == (ranks, expert_ranks)
