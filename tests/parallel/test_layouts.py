"""Tests that every parallel layout matches one process that runs one sample at a time.

Losses, gradients and weights are compared. The data is built to hit the hard cases: the last step
has one sample, which is fewer than there are ranks or stages; images cross every shard boundary;
and answers are too short for every shard to hold a label.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from nemo_vlm.cli.verification.comparison import compare
from nemo_vlm.data.batching.packing import pack, shares_prefixes
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.encoder import SampleEncoder
from tests.support.layouts import (
    MODELS,
    assert_agree,
    assert_like_one_process,
    model_and_data,
    tiny_config,
    traced,
    traced_in_one_process,
)
from tests.support.published import NEWER, tiny_checkpoint
from tests.support.reference import read_tensors

pytestmark = pytest.mark.slow

RECOMPUTE = " ".join(
    f"model.{part}.recompute_granularity=full" for part in ("vision", "connector", "decoder")
)
LORA = "peft=lora peft.rank=3 peft.parts=[vision,connector,decoder]"
SELECTIVE = " ".join(f"model.{p}.recompute_granularity=selective" for p in ("vision", "decoder"))


def short_id(settings):
    for long, name in (RECOMPUTE, "recompute"), (SELECTIVE, "selective"), (LORA, "lora"):
        settings = settings.replace(long, name)
    return settings[:70]


# Each layout, and the model that CI tries it on, if any. `make test-all` tries it on every model.
LAYOUTS = {
    "dp=1": "perceiver",
    "dp=2": "qwen2_5_vl",
    "dp=3": None,
    "dp=3 zero": "qwen3_vl",
    "dp=2 data.packing=false strategy.overlap_grad_reduce=false": "smolvlm",
    "tp=2": "perceiver",
    "tp=2 sp": None,
    "tp=2 sp strategy.tp_comm_overlap": "qwen2_vl",
    "tp=4": None,
    "tp=4 sp": None,
    "pp=2": "smolvlm",
    "pp=2 vpp=2": None,
    "pp=4 vision=[1,3,0,0] decoder=[0,0,1,3]": "qwen3_vl",
    "pp=3 vision=[0,4,0] decoder=[0,4,0]": None,
    "pp=2 vpp=2 vision=[[2,2],[0,0]] decoder=[[0,1],[2,1]]": "qwen2_5_vl",
    "cp=2": None,
    "cp=3": "qwen3_vl",
    "dp=2 tp=2 sp zero": "qwen3_vl",
    "dp=2 pp=2 zero strategy.overlap_param_gather=false": None,
    "dp=2 pp=2 vpp=2": None,
    "pp=3 vpp=2": None,
    "dp=2 cp=2": None,
    "tp=2 pp=2": None,
    "tp=2 cp=2": None,
    "pp=2 cp=2 zero": None,
    f"tp=2 sp pp=2 vpp=2 cp=2 zero {RECOMPUTE}": "qwen3_vl",
    f"tp=2 {RECOMPUTE} model.vision.distribute_saved_activations "
    "model.decoder.distribute_saved_activations": "qwen3_vl",
    "pp=3 zero vision=[2,2,0] decoder=[0,1,3] model.freeze=[vision]": "qwen3_vl",
    "dp=2 pp=2 model.freeze=[vision,decoder]": "perceiver",
    f"tp=2 {RECOMPUTE} model.connector.distribute_saved_activations": None,
    f"tp=2 sp strategy.tp_comm_overlap {LORA}": None,
    f"tp=2 sp cp=2 {LORA} {RECOMPUTE}": None,
    f"tp=4 {LORA}": None,
    f"dp=2 pp=2 zero {LORA} {RECOMPUTE}": "qwen3_vl",
}


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        pytest.param(
            settings,
            model,
            marks=() if model == ci_model else pytest.mark.exhaustive,
            id=f"{short_id(settings)} {model}",
        )
        for settings, ci_model in LAYOUTS.items()
        for model in MODELS
        if model == "perceiver" or "connector.distribute" not in settings  # it needs layers
    ],
)
def test_a_layout_agrees_with_one_process(tmp_path, settings, model):
    assert_like_one_process(tiny_config(tmp_path, model, settings))


AUX = "model.decoder.moe_aux_loss_coeff=0.5"
WITH_EXPERTS = ("qwen3_vl_moe", "qwen3_5_moe", "gemma4_moe")
# As above. Those with `ep` are for the models with experts, whose auxiliary loss is always on.
NEWER_LAYOUTS = {
    "dp=2 ep=2": None,
    "dp=4 ep=2 zero": None,
    "tp=2 ep=2": None,
    f"tp=2 sp cp=2 ep=4 {RECOMPUTE}": "qwen3_5_moe",
    "dp=2 pp=2 vpp=2 ep=2 zero": "qwen3_vl_moe",
    f"cp=2 ep=2 {LORA}": "gemma4_moe",
    "dp=2 ep=2 zero peft=lora peft.modules=[experts_down]": None,
    "dp=2 tp=2 pp=2 ep=2 zero strategy.overlap_param_gather=false": None,
    "tp=2 zero": "qwen3_5_moe",
    f"tp=2 sp pp=2 cp=2 {RECOMPUTE}": None,
    f"tp=2 pp=2 vpp=2 {SELECTIVE}": None,
    f"tp=2 {SELECTIVE}": "gemma4_small",
    f"cp=3 {SELECTIVE}": "qwen3_5",
    "pp=2 cp=2": None,
    "dp=2 pp=3 model.freeze=[vision]": None,
    f"tp=2 sp {LORA}": None,
}


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        pytest.param(
            f"{settings} {AUX}" if model in WITH_EXPERTS else settings,
            model,
            marks=() if model == ci_model else pytest.mark.exhaustive,
            id=f"{short_id(settings)} {model}",
        )
        for settings, ci_model in NEWER_LAYOUTS.items()
        for model in (WITH_EXPERTS if "ep=" in settings else NEWER)
    ],
)
def test_experts_and_the_other_kinds_of_layers_agree(tmp_path, settings, model):
    assert_like_one_process(tiny_config(tmp_path, model, settings))


def test_a_rank_whose_experts_get_no_token_agrees(tmp_path):
    """One hidden value is made large for every token, and the routers read it."""
    folder = tiny_checkpoint("qwen3_vl_moe", tmp_path / "model")
    tensors = read_tensors(folder)
    for name, tensor in tensors.items():
        if name.endswith(("embed_tokens.weight", "merger.linear_fc2.bias")):
            tensor[..., 0] = 30
        elif name.endswith("mlp.gate.weight"):
            tensor[:, 0] = torch.tensor([1, 1, -1, -1])
    save_file(tensors, folder / "model.safetensors")
    config = tiny_config(tmp_path, "qwen3_vl_moe", f"dp=2 ep=2 {AUX} model.pretrained={folder}")
    assert_like_one_process(config)
    first = next(compare(Path(config.run_dir), traced_in_one_process(config)))
    assert first.numbers["expert_imbalance"] == (2, 2)  # two experts of four take every token


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "connector",
    [
        "mlp",
        "custom model.connector._target_=tests.support.layouts.Pooling",
        "merger",
        "pixel_shuffle",
    ],
)
def test_the_other_connectors_agree(tmp_path, connector):
    name, _, settings = connector.partition(" ")
    assert_like_one_process(tiny_config(tmp_path, name, f"tp=2 sp cp=2 {settings}"))


def with_records(tmp_path, model, change):
    """Returns an override that trains on the model's records after `change` has edited them."""
    original = next(o for o in model_and_data(model) if o.startswith("data.train="))
    lines = Path(original.partition("=")[2]).read_text().splitlines()
    records = change([json.loads(line) for line in lines])
    file = tmp_path / f"{change.__name__}.jsonl"
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"data.train={file}"


def test_a_text_only_rank_beside_a_video_rank_agrees(tmp_path):
    def video_and_text(records):
        video, text = records[:2]
        assert video["videos"] and not text["videos"] + text["images"]
        return [video, text, text, text, text, video]

    data = with_records(tmp_path, "qwen2_5_vl", video_and_text)
    settings = f"dp=2 zero data.global_batch_size=2 {data}"
    assert_like_one_process(tiny_config(tmp_path, "qwen2_5_vl", settings))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen2_5_vl", "dp=1"),
        ("qwen3_vl", "pp=2 cp=2"),
        pytest.param("smolvlm", "tp=2 sp", marks=pytest.mark.exhaustive),
        ("qwen3_5_moe", f"cp=2 ep=2 {AUX}"),
        ("gemma4_moe", f"dp=1 {AUX}"),
        pytest.param("gemma4_small", "tp=2 sp pp=2", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_vl", "tp=2 sp pp=2 cp=2", marks=pytest.mark.exhaustive),
        pytest.param("smolvlm", "dp=2", marks=pytest.mark.exhaustive),
    ],
)
def test_shared_prefixes_give_the_gradients_of_each_sample_alone(tmp_path, model, settings):
    def several_questions(records):
        return [
            record
            | {"messages": [*record["messages"][:-1], {"role": "assistant", "content": text}]}
            for record in (records[0], records[4], records[5])
            for text in ("yes", "yes", "It is a red square.", "no")
        ]

    data = with_records(tmp_path, model, several_questions)
    config = tiny_config(tmp_path, model, f"{settings} {data}")
    assert_like_one_process(config)
    assert shares_rows(config)


def shares_rows(config):
    encoder = SampleEncoder(config)
    dataset, _ = open_datasets(config, encoder)
    samples = [encoder.encode(dataset[index]) for index in range(4)]
    packs = pack(samples, config.data, shares_prefixes(config, training=True))
    return sum(len(p.tokens) for p in packs) < sum(map(len, samples)) / 2


@pytest.mark.parametrize(
    ("model", "common", "settings"),
    [
        ("qwen3_vl", "", "dp=2"),
        pytest.param("qwen3_vl", "", "pp=2 vpp=2 cp=2", marks=pytest.mark.exhaustive),
        ("qwen3_vl_moe", AUX, "dp=2 ep=2"),
        pytest.param("qwen3_vl", "", "tp=2 sp pp=2 cp=2", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_vl_moe", AUX, "pp=2 cp=2 ep=2", marks=pytest.mark.exhaustive),
    ],
)
def test_a_sample_that_fails_to_decode_is_masked_out(tmp_path, model, common, settings):
    def good_ones(records):
        return [records[2], records[4], records[5]]

    def with_a_bad_one(records):
        whole = Path(records[8]["images"][0]).read_bytes()
        (tmp_path / "cut.png").write_bytes(whole[: len(whole) // 2])  # its header still reads
        return [*good_ones(records), records[8] | {"images": [str(tmp_path / "cut.png")]}]

    bad, good = (with_records(tmp_path, model, edit) for edit in (with_a_bad_one, good_ones))
    layout = tiny_config(tmp_path, model, f"{common} {settings} {bad} data.max_bad_fraction=0.5")
    reference = traced_in_one_process(tiny_config(tmp_path, model, f"{common} {good}"))
    assert_agree(traced(layout, tmp_path / "ours"), reference)
