"""The framework's features, on a model that transformers runs."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import nemo_vlm
from nemo_vlm.checkpoint.hf.export import export
from nemo_vlm.generation import loop
from nemo_vlm.nn.quantized import bitsandbytes
from tests.support import plain_loop
from tests.support.commands import in_a_fork, read_metrics, run_command
from tests.support.plain_loop import PlainLoop, examples
from tests.support.runs import digests

pytestmark = pytest.mark.slow
torchvision, exhaustive = pytest.mark.torchvision, pytest.mark.exhaustive


def fault(kind, step, **details):
    settings = {"_target_": f"tests.support.faults.{kind}", "step": step, **details}
    return [f"+trainer.callbacks.fault.{key}={value}" for key, value in settings.items()]


def with_first_adapter(model_type, checkpoint, folder, *settings):
    """Returns peft's model with the adapter that a run of these settings starts from."""
    plain_loop.train(model_type, checkpoint, folder, *settings, "optim.lr=0", steps=1)
    export(folder / "run/checkpoints/step-1", folder / "adapter", merge=False)
    reference = PlainLoop(model_type, checkpoint)
    reference.model = peft.PeftModel.from_pretrained(
        reference.model, folder / "adapter", is_trainable=True, strict_adapter_check="error"
    )
    return reference


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma3", "peft.parts=[vision,decoder] peft.train_in_full=[connector]"),
        # Aria has experts.
        pytest.param("aria", "model.decoder.recompute_granularity=full", marks=exhaustive),
        pytest.param("mllama", "peft.modules=[q,v]", marks=exhaustive),
        pytest.param("florence2", "", marks=exhaustive),
        pytest.param("llava", "peft.parts=[vision] peft.train_in_full=[decoder]", marks=exhaustive),
        pytest.param("llama4", "", marks=[exhaustive, torchvision]),
        pytest.param("qwen4_moe", "", marks=[exhaustive, torchvision]),
    ],
)
def test_lora_matches_peft(model_type, settings, tiny, tmp_path):
    checkpoint, settings = tiny(model_type), ["peft=lora", "peft.rank=4", *settings.split()]
    reference = with_first_adapter(model_type, checkpoint, tmp_path / "first", *settings)
    _, ours = plain_loop.train(model_type, checkpoint, tmp_path, *settings)
    np.testing.assert_allclose(ours, reference.train(model_type), rtol=1e-4)
    merged, samples = PlainLoop(model_type, tmp_path / "run/hf"), examples(model_type, 0)
    merged.processor = reference.processor
    torch.testing.assert_close(merged.loss(samples), reference.loss(samples), rtol=1e-4, atol=0)


@pytest.mark.exhaustive
def test_qlora_matches_peft_on_the_dequantized_weights(tiny, tmp_path):
    name, library = "aria", bitsandbytes()
    settings = ["peft=lora", "model.quantize=nf4", "model.quantize_parts=[decoder]"]
    reference = with_first_adapter(name, tiny(name), tmp_path / "first", *settings)
    adapted = json.loads((tmp_path / "first/adapter/adapter_config.json").read_text())
    assert adapted["target_parameters"], "the experts have adapters"
    targets = {*adapted["target_parameters"], *(f"{m}.weight" for m in adapted["target_modules"])}
    for key, weight in reference.model.base_model.model.named_parameters():
        if key.replace(".base_layer", "") in targets:
            rounded = library.quantize_4bit(weight.data, blocksize=64, quant_type="nf4")
            weight.data = library.dequantize_4bit(*rounded).view(weight.shape)
    _, ours = plain_loop.train(name, tiny(name), tmp_path, *settings)
    np.testing.assert_allclose(ours, reference.train(name), rtol=1e-4)


@pytest.mark.exhaustive
def test_cached_features_hold_while_the_connector_trains(tiny, tmp_path):
    reference = PlainLoop("llava", tiny("llava"))
    reference.model.model.vision_tower.requires_grad_(False)
    expected, cache = reference.train("llava"), tmp_path / "cache"
    settings = "model.freeze=[vision]", f"cache_dir={cache}", "trainer.max_steps=4"
    for run in ("cold", "warm"):
        _, ours = plain_loop.train("llava", tiny("llava"), tmp_path / run, *settings)
        np.testing.assert_allclose(ours[:3], expected, rtol=1e-4)
    # An entry that is read decides the result, so the warm run did read them.
    entries = sorted(cache.glob("features/*"), key=lambda file: file.stat().st_size)
    shutil.copyfile(entries[0], tmp_path / "entry")
    for entry in (each for each in entries if each.stat().st_size == entries[0].stat().st_size):
        shutil.copyfile(tmp_path / "entry", entry)
    _, spoiled = plain_loop.train("llava", tiny("llava"), tmp_path / "spoiled", *settings)
    assert not np.allclose(spoiled[:3], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16-mixed", torch.bfloat16), pytest.param("16-mixed", torch.float16, marks=exhaustive)],
)
def test_half_precision_is_as_close_to_fp32_as_transformers_own(precision, dtype, tiny, tmp_path):
    settings = f"trainer.precision={precision}", "optim.initial_loss_scale=64"
    output, ours = plain_loop.train("gemma3", tiny("gemma3"), tmp_path, *settings, steps=1)
    assert "Off, as" not in output
    exact, half = (
        PlainLoop("gemma3", tiny("gemma3"), dtype=kind).train("gemma3", steps=1)
        for kind in (torch.float32, dtype)
    )
    rounding = max(abs(half / exact - 1).max(), torch.finfo(dtype).eps)
    np.testing.assert_allclose(ours, exact, rtol=2 * rounding)


@pytest.mark.exhaustive
def test_data_parallel_ranks_with_text_only_packs_match_transformers(tiny, tmp_path):
    settings = "trainer.devices=3", "strategy.use_distributed_optimizer=true", "data.pack_length=30"
    recompute = [f"model.{part}.recompute_granularity=full" for part in ("vision", "decoder")]
    _, ours = plain_loop.train("gemma3", tiny("gemma3"), tmp_path, *settings, *recompute)
    np.testing.assert_allclose(ours, PlainLoop("gemma3", tiny("gemma3")).train("gemma3"), rtol=1e-4)


def test_a_killed_run_resumes_exactly_without_its_base_models_files(tiny, tmp_path):
    checkpoint = shutil.copytree(tiny("llava"), tmp_path / "base")
    weights = load_file(checkpoint / "model.safetensors") | {"mtp.fc.weight": torch.rand(3, 5)}
    save_file(weights, checkpoint / "model.safetensors")
    settings = "checkpoint.every_n_steps=1", "trainer.precision=bf16-mixed", "data.num_workers=1"
    plain_loop.train("llava", checkpoint, tmp_path / "whole", *settings)
    arguments = plain_loop.arguments("llava", checkpoint, tmp_path, *settings)
    assert run_command("train", *arguments, *fault("Signal", 3, name="SIGKILL", to="all")).code
    shutil.rmtree(checkpoint)
    plain_loop.train("llava", tmp_path / "run", tmp_path, *settings)
    whole, resumed = (tmp_path / run for run in ("whole/run", "run"))
    assert digests(resumed / "checkpoints/step-3") == digests(whole / "checkpoints/step-3")
    exported = load_file(resumed / "hf/model.safetensors")
    assert torch.equal(exported["mtp.fc.weight"], weights["mtp.fc.weight"])


def test_running_out_of_memory_changes_no_gradient(tiny, tmp_path):
    output, ours = plain_loop.train("llava", tiny("llava"), tmp_path, *fault("ExhaustOnce", 2))
    assert "Step 2 ran out of memory" in output
    np.testing.assert_allclose(ours, PlainLoop("llava", tiny("llava")).train("llava"), rtol=1e-4)


@exhaustive
@pytest.mark.parametrize("peft_mode", ["lora", "continue"])
@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
@pytest.mark.parametrize("source", ["run", "adapter"])
def test_a_second_stage_starts_where_the_first_ended(source, precision, peft_mode, tiny, tmp_path):
    name, data = "aria", tmp_path / "data/train.jsonl"
    settings = (
        f"trainer.precision={precision}",
        f"data.val={data}",
        "trainer.val_generate_samples=0",
    )
    plain_loop.train(name, tiny(name), tmp_path, "peft=lora", "optim.lr=1e-2", *settings, steps=1)
    export(tmp_path / "run/checkpoints/step-1", tmp_path / "adapter", merge=False)
    plain_loop.train(
        name, tmp_path / source, tmp_path / "second", f"peft={peft_mode}", *settings, steps=1
    )
    first, second = (
        [row["val/loss"] for row in read_metrics(tmp_path / run, True) if "val/loss" in row]
        for run in ("run", "second/run")
    )
    assert second[0] == pytest.approx(first[-1], rel=1e-5 if precision == "32" else 1e-3)
    assert first[-1] != pytest.approx(first[0], rel=1e-2)


def test_the_other_commands_take_the_run(tiny, tmp_path):
    arguments = plain_loop.arguments("llava", tiny("llava"), tmp_path, steps=1)
    data, run = tmp_path / "data/train.jsonl", f"model.pretrained={tmp_path / 'run'}"
    source = f"model.pretrained={tiny('llava')}"
    arguments.remove("model.backend=transformers")  # it has no native family
    assert run_command("train", *arguments).code == 0
    short, samples = "generation.max_new_tokens=4", examples("llava", 0)
    reference = PlainLoop("llava", tmp_path / "run/hf")
    decode = reference.processor.tokenizer.decode
    expected = [
        decode(reference.answer(s, 4)[0], skip_special_tokens=True).strip() for s in samples
    ]

    out = tmp_path / "answers.jsonl"
    result = run_command("generate", run, f"data.val={data}", f"out={out}", short)
    assert result.code == 0, result.err
    assert [
        json.loads(line)["messages"][-1]["content"] for line in out.read_text().splitlines()
    ] == expected
    result = run_command(
        "evaluate", run, f"data.val={data}", f"run_dir={tmp_path / 'scores'}", short
    )
    assert result.code == 0 and f"{reference.loss(samples):.3f}"[:4] in result.out, result.err
    result = run_command(
        "check-data", "model=auto", source, f"data.train={data}", f"page={tmp_path / 'page.html'}"
    )
    assert result.code == 0, result.err
    assert (tmp_path / "page.html").read_text().count("<img") == 5

    def ask():
        model = nemo_vlm.load(tmp_path / "run", short)
        assert model.ask(samples[0].question, image=samples[0].images[0]) == expected[0]

    in_a_fork(ask)


@pytest.mark.parametrize(
    "model_type",
    ["mllama", *(pytest.param(t, marks=exhaustive) for t in ("florence2", "paligemma", "blip-2"))],
)
def test_grpo_without_shared_prefixes_trains_on_the_probabilities_that_it_sampled_from(
    model_type, tiny, tmp_path, monkeypatch
):
    pick, log = loop._Sampler._pick, tmp_path / "log_probs"

    def picking(self, logits, slots, running):
        log_probs = logits.float().log_softmax(dim=1)
        tokens = pick(self, logits, slots, running)
        with log.open("a") as file:
            np.savetxt(file, log_probs.gather(1, tokens[:, None]))
        return tokens

    monkeypatch.setattr(loop._Sampler, "_pick", picking)
    settings = (
        *("objective=grpo", "objective.num_generations=3", "objective.max_completion_length=4"),
        "objective.rewards={own:{_target_:tests.support.objectives.by_tokens}}",
    )
    plain_loop.train(model_type, tiny(model_type), tmp_path, *settings, steps=1)
    (row,) = read_metrics(tmp_path / "run")
    assert row["train/grad_norm"] > 0
    assert row["train/entropy"] == pytest.approx(-np.loadtxt(log).mean(), rel=1e-4)


def test_an_output_layer_that_the_config_wrongly_ties_stays_separate(tiny, tmp_path):
    """InternVL's and Mistral 3's config classes tie it, unless config.json says otherwise."""
    checkpoint = shutil.copytree(tiny("llava"), tmp_path / "tied")
    config = json.loads((checkpoint / "config.json").read_text())
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = True
    (checkpoint / "config.json").write_text(json.dumps(config))
    _, ours = plain_loop.train("llava", checkpoint, tmp_path, steps=2)
    reference = PlainLoop("llava", checkpoint)
    np.testing.assert_allclose(ours, reference.train("llava", steps=2), rtol=1e-4)

    export(tmp_path / "run/checkpoints/step-2", tmp_path / "again")  # from the checkpoint alone
    for folder in tmp_path / "run/hf", tmp_path / "again":
        model = PlainLoop("llava", folder).model
        assert not model.config.tie_word_embeddings
        torch.testing.assert_close(model.lm_head.weight, reference.model.lm_head.weight)


@exhaustive
def test_verify_compares_fsdp_with_one_process(tiny, tmp_path):
    result = run_command(
        *("verify", "model=auto", f"model.pretrained={tiny('llava')}", f"cache_dir={tmp_path}"),
        *("trainer.devices=2", "strategy.fsdp=true"),
    )
    assert result.code == 0, result.out + result.err
    assert "OK: this layout agrees" in result.out
