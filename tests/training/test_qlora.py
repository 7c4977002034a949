"""QLoRA matches transformers with bitsandbytes and peft, in every parallel layout."""

import json

import peft
import pytest
import torch
import transformers
import yaml

from nemo_vlm.building import load_model as load_our_model
from nemo_vlm.cli.evaluate import baseline_config
from nemo_vlm.config.errors import UserError
from nemo_vlm.models.native.model import NativeModel
from nemo_vlm.nn import quantized as module
from nemo_vlm.nn.quantized import bitsandbytes, quantized
from nemo_vlm.parallel.groups import ProcessGroups
from nemo_vlm.resolve import load_config
from tests.support.commands import read_metrics, run_command
from tests.support.config import make_config
from tests.support.layouts import assert_like_one_process, examples_of, model_and_data, tiny_config
from tests.support.objectives import as_pairs, numbered, write_jsonl
from tests.support.published import edit_json, tiny_checkpoint
from tests.support.ranks import run_ranks
from tests.support.reference import (
    Inputs,
    load_model,
    read_tensors,
    train,
    train_reference,
    write_examples,
)
from tests.support.runs import exhaustive_case, inject_fault

QLORA = "peft=lora peft.rank=3 model.quantize=nf4"
slow = pytest.mark.slow


def in_four_bits(source, **options):
    bitsandbytes()  # importing it this way avoids a request to the hub
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | options
    config = transformers.BitsAndBytesConfig(**options)
    return load_model(source, quantization_config=config, device_map="cpu")


def with_adapter(model, folder):
    """Adds and saves a LoRA adapter for both trainers to start from, as new ones would differ."""
    torch.manual_seed(0)
    layers = r".*(language|text)_model\..*_proj"
    config = peft.LoraConfig(r=3, lora_alpha=6, target_modules=layers, init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.save_pretrained(folder)
    return model.train()


def assert_trains_alike(tmp_path, family, model, *overrides):
    examples, data = write_examples(tmp_path / "data", family)
    model, inputs = with_adapter(model, tmp_path / "adapter"), Inputs(tmp_path / "source")
    expected = train_reference(model, [inputs.supervised(example) for example in examples])
    start = "model=auto", f"model.pretrained={tmp_path}/adapter", "peft=continue"
    ours = train(tmp_path / "run", *start, f"data.train={data}", *overrides)
    assert torch.tensor(ours).allclose(torch.tensor(expected), rtol=1e-4, atol=0), (ours, expected)


@slow
@pytest.mark.parametrize(
    "family", ["qwen2_5_vl", exhaustive_case("qwen3_vl"), exhaustive_case("smolvlm")]
)
def test_three_steps_match_transformers_with_bitsandbytes(tmp_path, family):
    source = tiny_checkpoint(family, tmp_path / "source")
    assert_trains_alike(
        tmp_path, family, in_four_bits(source), "model.quantize=nf4", "model.int8_parts=[]"
    )


MIXED = {"vision": "int8", "connector": "int8", "decoder": "nf4"}


def test_four_bits_apply_to_the_decoder_alone_unless_parts_are_named(tmp_path):
    def kinds(*overrides):
        config = tiny_config(tmp_path, "smolvlm", " ".join([QLORA, *overrides]))
        held = (p.parameter for p in NativeModel(config, ProcessGroups()).sharded_parameters)
        actual = {(p.part, p.quantized.kind) for p in held if hasattr(p, "quantized")}
        assert actual == set(config.quantized_parts.items())
        return config.quantized_parts

    assert kinds() == MIXED
    assert kinds("model.quantize_parts=[vision]") == {"vision": "nf4"}
    assert set(kinds("model.int8_parts=[]").values()) == {"nf4"}


@slow
def test_quantization_formats_survive_resume_and_evaluation(tmp_path):
    """Release 0.1.0 stored no `int8_parts`, and had every part in four bits."""
    settings, run = (*model_and_data("smolvlm"), *QLORA.split()), tmp_path / "run"
    train(run, *settings, "trainer.max_steps=1", "checkpoint.export=false")

    def kinds():
        resumed = make_config(tmp_path, *settings)
        scored = make_config(tmp_path / "new", f"model.pretrained={run}", command="evaluate")
        assert resumed.quantized_parts == scored.quantized_parts
        return resumed.quantized_parts

    assert kinds() == MIXED
    for file in run / "config.yaml", run / "checkpoints/step-1/config.yaml":
        stored = yaml.safe_load(file.read_text())
        del stored["model"]["int8_parts"]
        file.write_text(yaml.safe_dump(stored))
    assert kinds() == dict.fromkeys(MIXED, "nf4")


@pytest.mark.exhaustive
@slow
@pytest.mark.parametrize(
    "options",
    [
        {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "k_proj", "qkv"]},
        {"bnb_4bit_quant_type": "fp4"},
    ],
)
def test_a_checkpoint_published_in_four_bits_trains_and_exports(tmp_path, options):
    source = tiny_checkpoint("qwen2_5_vl", tmp_path / "source")
    model = in_four_bits(source, **options)
    model.save_pretrained(source)
    assert any("quant_state" in name for name in read_tensors(source))
    assert_trains_alike(tmp_path, "qwen2_5_vl", model)
    assert "quantize: " + options.get("bnb_4bit_quant_type", "nf4") in (
        (tmp_path / "run/config.yaml").read_text()
    )
    assert "quantization_config" not in json.loads((tmp_path / "run/hf/config.json").read_text())
    merged = load_model(tmp_path / "run/hf").model.visual.merger.mlp[0].weight
    stored = model.model.visual.merger.mlp[0].weight
    torch.testing.assert_close(merged, bitsandbytes().dequantize_4bit(stored, stored.quant_state))


@slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen2_5_vl", "tp=2 sp pp=2 peft.parts=[vision,decoder]"),
        ("qwen3_5_moe", "dp=2 tp=2 ep=2 model.decoder.recompute_granularity=full"),
        ("qwen3_vl", "tp=4 model.quantize=int8 peft.train_in_full=[connector]"),
        ("gemma4_small", "tp=2 cp=2"),
        ("perceiver", "tp=2 sp strategy.tp_comm_overlap=true"),
    ],
)
@pytest.mark.exhaustive
def test_a_layout_agrees_with_one_process(tmp_path, model, settings):
    assert_like_one_process(tiny_config(tmp_path, model, f"{QLORA} {settings}"))


@pytest.mark.exhaustive
@slow
@pytest.mark.parametrize("objective", ["dpo", "grpo", "distill"])
def test_each_objective_agrees_with_one_process(tmp_path, objective):
    records = [example.record() for example in examples_of("smolvlm")]
    # A teacher identical to the student would give gradients that are only rounding noise.
    teacher = tiny_checkpoint("smolvlm", tmp_path / "teacher", text_config={"num_hidden_layers": 2})
    change, settings = {
        "dpo": (as_pairs, ""),
        "grpo": (
            numbered,
            "objective.rewards=tests.support.objectives.some_groups objective.beta=0.1 "
            "objective.num_generations=3 objective.max_completion_length=4",
        ),
        "distill": (list, f"objective.teacher={teacher}"),
    }[objective]
    data = write_jsonl(change(records), tmp_path / "data.jsonl")
    common = f"{QLORA} objective={objective} {settings} data.train={data} tp=2"
    assert_like_one_process(tiny_config(tmp_path, "smolvlm", common))


@slow
@pytest.mark.parametrize(
    "settings",
    [
        f"{QLORA} peft.train_in_full=[connector]",
        exhaustive_case("model.freeze=[vision,decoder] model.quantize=int8"),
    ],
)
def test_a_quantized_run_resumes_evaluates_and_exports_onto_its_unquantized_base(
    tmp_path, settings
):
    source, run = tiny_checkpoint("smolvlm", tmp_path / "source"), tmp_path / "run"
    _, data = write_examples(tmp_path / "data", "smolvlm")
    common = [f"model.pretrained={source}", f"data.train={data}", f"data.val={data}", "model=auto"]
    common += ["logger=none", "trainer.max_steps=3", "optim.lr=0.01", "data.num_workers=0"]
    common += ["checkpoint.every_n_steps=1", "trainer.val_generate_samples=0", *settings.split()]
    stop = inject_fault("Signal", step=2, name="SIGTERM", to="rank")
    assert run_command("train", *common, f"run_dir={run}", stop).code == 143
    rejected = run_command("train", *common, f"run_dir={run}", "model.quantize=null")
    assert rejected.code and "model.quantize: was" in rejected.err
    resumed = run_command("train", *common, f"run_dir={run}")
    assert resumed.code == 0 and "merged into the unquantized base" in resumed.out, resumed.err
    assert ("merge=false" in resumed.out) == ("peft=lora" in settings)

    def loss(*overrides):
        scored = f"data.val={data}", f"run_dir={tmp_path}/scores", "generation.max_new_tokens=2"
        result = run_command("evaluate", f"model.pretrained={run}", *scored, *overrides)
        assert result.code == 0, result.err
        return read_metrics(tmp_path / "scores")[0]["val/loss"]

    trained = read_metrics(run)[-1]["val/loss"]
    assert loss() == pytest.approx(trained, rel=1e-5)
    scored = load_config([f"model.pretrained={run}"], "evaluate")
    assert baseline_config(scored, str(source)).model.quantize == scored.model.quantize is not None
    assert loss("model.quantize=null") != pytest.approx(trained, rel=1e-5)
    before, after = read_tensors(source), read_tensors(run / "hf")
    frozen = [name for name in before if "vision_model" in name]
    assert frozen and all(torch.equal(before[name], after[name]) for name in frozen)


def test_quantized_weights_keep_no_full_precision_copy(tmp_path):
    config = tiny_config(tmp_path, "qwen3_vl_moe", f"{QLORA} model.quantize_parts=[decoder]")

    def held(config):
        weights = load_our_model(config).sharded_parameters
        return {
            p.name: p.parameter.untyped_storage().nbytes()
            for p in weights
            if quantized(p.parameter)
        }

    (actual,) = run_ranks(config, held)
    assert set(actual.values()) == {4} and any("experts_up" in name for name in actual)
    assert all(name.startswith("decoder.layers.") for name in actual)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("", "the decoder, which is trained in full: rounding"),
        ("peft=lora peft.parts=[vision] peft.train_in_full=[decoder]", "Take it out of peft"),
        ("model.freeze=[decoder] model.quantize_parts=[vision]", "the vision, which is trained"),
        ("peft=lora model.decoder.fp8=true", "round the same weights twice"),
        ("model.quantize=null model.quantize_parts=[vision]", "needs model.quantize"),
        ("load_in_4bit=true", "Use peft=lora model.quantize=nf4"),
    ],
)
def test_invalid_quantization_settings_are_rejected(overrides, cause):
    with pytest.raises(UserError) as error:
        load_config(["model.quantize=nf4", *overrides.split()])
    assert cause in str(error.value)


def test_missing_bitsandbytes_error_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(module, "find_spec", lambda _: None)
    with pytest.raises(UserError, match="pip install bitsandbytes"):
        bitsandbytes.__wrapped__()


@pytest.fixture(scope="module")
def qlora_run(tmp_path_factory):
    """A QLoRA run's folder, and the settings that name its data."""
    folder, (*model, data) = tmp_path_factory.mktemp("adapted"), model_and_data("smolvlm")[:3]
    common = data, "logger=none", "data.num_workers=0", "trainer.max_steps=1", "optim.lr=0.01"
    result = run_command("train", *model, *common, *QLORA.split(), f"run_dir={folder}")
    assert result.code == 0, result.err
    return folder, common


@pytest.mark.exhaustive
@slow
def test_a_quantised_teacher_keeps_its_adapter_unmerged(tmp_path, qlora_run):
    run, common = qlora_run
    twins = "model=auto", f"model.pretrained={run}", "peft=continue", f"objective.teacher={run}"
    result = run_command("train", *twins, *common, "objective=distill", f"run_dir={tmp_path}")
    assert result.code == 0, result.err
    assert read_metrics(tmp_path)[0]["train/loss"] == pytest.approx(0, abs=1e-6)


@pytest.mark.exhaustive
@slow
def test_a_new_adapter_starts_from_the_earlier_one_unrounded(tmp_path, qlora_run):
    run, common = qlora_run

    def first_loss(name, *overrides):
        source = "model=auto", f"model.pretrained={run}"
        result = run_command("train", *source, *common, *overrides, f"run_dir={tmp_path / name}")
        assert result.code == 0, result.err
        return read_metrics(tmp_path / name)[0]["train/loss"]

    trained = pytest.approx(first_loss("continued", "peft=continue"), rel=1e-5)
    assert first_loss("apart", "peft=lora") == trained
    assert first_loss("merged", "peft=lora", "model.merge_adapters=true") != trained


def test_a_composed_models_four_bit_part_stays_quantized(tmp_path):
    edit_json(
        tiny_checkpoint("qwen3", tmp_path) / "config.json",
        quantization_config={"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    )
    common = ["model=composed", f"model.decoder.pretrained={tmp_path}"]
    assert load_config([*common, "peft=lora"]).quantized_parts == {"decoder": "nf4"}
    assert not load_config(common).quantized_parts
