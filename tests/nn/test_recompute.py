"""Tests that recompute and offloading leave gradients unchanged, with dropout on."""

from functools import cache

import pytest
import torch

from nemo_vlm import VisionConfig, VisionEncoder
from nemo_vlm.nn.recompute import _from_host, _to_host, offloading
from tests.support.layouts import assert_agree, tiny_config, traced

STACKS = ("vision", "connector", "decoder")
MODES = {
    "uniform": "recompute_granularity=full recompute_num_layers=3",
    "block": "recompute_granularity=full recompute_method=block recompute_num_layers=2",
    "custom": "recompute_granularity=full recompute_method=custom custom_recompute_split=[1,3,4]",
    "selective": "recompute_granularity=selective",
    "offloaded": "cpu_offloading",
    "distributed": "recompute_granularity=full distribute_saved_activations cpu_offloading",
}
DROPOUT = "hidden_dropout=0.2 attention_dropout=0.2 ffn_dropout=0.2"
LORA = "peft=lora peft.dropout=0.2 peft.parts=[vision,decoder]"


def for_stacks(model, settings):
    parts = STACKS if model == "perceiver" else ("vision", "decoder")
    return " ".join(f"model.{part}.{word}" for part in parts for word in settings.split())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @cache
    def run(model, layout, stacks):
        folder = tmp_path_factory.mktemp("recompute")
        config = tiny_config(folder, model, f"{layout} {for_stacks(model, stacks)}")
        return traced(config, folder / "run")

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout", "mode"),
    [
        *(("perceiver", "", mode) for mode in MODES if mode != "distributed"),
        pytest.param("qwen2_5_vl", "tp=2", "distributed", marks=pytest.mark.exhaustive),
        pytest.param("qwen2_5_vl", "tp=2", "selective", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_vl", f"tp=2 sp {LORA}", "uniform", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_vl", f"tp=2 sp {LORA}", "selective", marks=pytest.mark.exhaustive),
        *(
            pytest.param("qwen3_vl", "pp=2 cp=2", mode, marks=pytest.mark.exhaustive)
            for mode in MODES
            if mode != "distributed"
        ),
    ],
)
def test_gradients_match_a_run_without_recompute(run, model, layout, mode):
    assert_agree(run(model, layout, f"{DROPOUT} {MODES[mode]}"), run(model, layout, DROPOUT))


@pytest.mark.slow
def test_dropout_changes_the_gradients_of_the_test_runs(run):
    with pytest.raises(AssertionError, match="step-1"):
        assert_agree(run("perceiver", "", DROPOUT), run("perceiver", "", ""))


def linear_calls(**settings):
    """Counts the linear calls in a forward and backward pass through four layers."""
    encoder, calls = VisionEncoder(VisionConfig(num_layers=4, **settings)), []
    for layer in encoder.layers:
        layer.mlp.up.register_forward_hook(lambda *_: calls.append(1))
    encoder(torch.randn(1, 3, 32, 32)).features.sum().backward()
    return len(calls)


def test_only_full_recompute_runs_whole_layers_again():
    assert linear_calls() == linear_calls(recompute_granularity="selective") == 4
    assert linear_calls(recompute_granularity="full", recompute_num_layers=3) == 8
    assert linear_calls(recompute_granularity="full", recompute_method="block") == 5


def test_offloading_skips_a_broadcast_mask():
    """Nothing can be copied from the meta device, which stands in for a GPU."""
    mask = torch.empty(5, 16, device="meta")[:, :9].expand(2, 4, 5, 9)
    scores = torch.empty(2, 4, 5, 9, device="meta", requires_grad=True)
    with offloading(VisionConfig(cpu_offloading=True)):
        saved = (scores * mask).grad_fn._saved_other
    assert saved.stride() == mask.stride()


def test_an_offloaded_slice_comes_back_with_its_strides():
    columns = torch.empty(5, 16)[:, :9]
    _, _, strides = _to_host(columns)
    assert _from_host((columns.contiguous(), torch.device("meta"), strides)).stride() == (16, 1)
