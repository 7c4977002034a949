"""Checks that the training command matches a plain transformers training loop."""

import pytest

from tests.support.published import FAMILIES, NEWER, tiny_checkpoint
from tests.support.reference import (
    Inputs,
    assert_identical,
    assert_same_history,
    assert_same_weights,
    load_model,
    read_tensors,
    train,
    train_reference,
    write_examples,
    write_records,
)

pytestmark = pytest.mark.slow

WINDOWS = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2}
LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}
YARN = {
    "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
}
LLAMA3 = {
    "rope_parameters": YARN["rope_parameters"]
    | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
}


def case(family, decoder, packing, name, *marks):
    return pytest.param(family, decoder, packing, id=f"{family}-{name}", marks=marks)


@pytest.mark.parametrize(
    ("family", "decoder", "packing"),
    [
        *(case(family, {}, True, "packed") for family in FAMILIES + NEWER),
        case("qwen2_vl", WINDOWS | LINEAR, True, "sliding-linear", pytest.mark.exhaustive),
        case("qwen2_5_vl", WINDOWS | YARN, False, "sliding-yarn-unpacked"),
        case("qwen3_vl", YARN, False, "yarn-unpacked", pytest.mark.exhaustive),
        case("smolvlm", LLAMA3, False, "llama3-unpacked"),
        case("qwen2_vl", {}, False, "unpacked", pytest.mark.exhaustive),
        case("qwen2_5_vl", WINDOWS, True, "sliding", pytest.mark.exhaustive),
        case(
            "smolvlm",
            {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
            True,
            "biases-geglu",
            pytest.mark.exhaustive,
        ),
    ],
)
def test_three_steps_equal_transformers(tmp_path, family, decoder, packing):
    changes = {"text_config": decoder} if decoder else {}
    source = tiny_checkpoint(family, tmp_path / "source", **changes)
    examples, data = write_examples(tmp_path / "data", family)
    model, inputs = load_model(source), Inputs(source)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "audio" not in name  # or weight decay would shrink it
    expected = train_reference(model, [inputs.supervised(example) for example in examples])

    model_options = ("model=auto", f"model.pretrained={source}")
    ours = train(tmp_path / "run", *model_options, f"data.train={data}", f"data.packing={packing}")

    assert_same_history(ours, expected)
    assert_same_weights(load_model(tmp_path / "run/hf"), model)


def test_only_the_connector_trains_even_through_a_text_only_step(tmp_path):
    source = tiny_checkpoint("qwen3_vl", tmp_path / "source")
    examples, data = write_examples(tmp_path / "data", "qwen3_vl")
    examples[3:6] = [examples[1], examples[8], examples[1]]
    write_records(examples, data)
    model, inputs = load_model(source), Inputs(source)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "merger" in name
    expected = train_reference(model, [inputs.supervised(example) for example in examples])

    model_options = ("model=auto", f"model.pretrained={source}", "model.freeze=[vision,decoder]")
    ours = train(tmp_path / "run", *model_options, f"data.train={data}")

    assert_same_history(ours, expected)
    assert ours[1][1] == 0
    assert_same_weights(load_model(tmp_path / "run/hf"), model)
    assert_identical(*(_frozen(folder, "merger") for folder in (tmp_path / "run/hf", source)))


def test_a_half_precision_run_exports_master_weights_and_unrounded_frozen_weights(tmp_path):
    source = tiny_checkpoint("qwen2_5_vl", tmp_path / "source")
    _, data = write_examples(tmp_path / "data", "qwen2_5_vl")
    train(
        tmp_path / "run",
        *("model=auto", f"model.pretrained={source}", f"data.train={data}"),
        *("model.freeze=[vision,decoder]", "trainer.precision=bf16-mixed", "trainer.max_steps=1"),
    )

    assert_identical(*(_frozen(folder, "merger") for folder in (tmp_path / "run/hf", source)))
    trained = read_tensors(tmp_path / "run/hf")["visual.merger.mlp.0.weight"]
    assert (trained != trained.bfloat16().float()).float().mean() > 0.9


def _frozen(folder, trained):
    return {name: tensor for name, tensor in read_tensors(folder).items() if trained not in name}
