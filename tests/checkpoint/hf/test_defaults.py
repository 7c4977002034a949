"""Tests that an export answers like its run by default, and that the printed commands are valid."""

import json
import shlex
from itertools import pairwise

import pytest
import torch
import transformers
from safetensors.torch import save_file

import nemo_vlm.training.run  # noqa: F401 - once, for all the forks
from nemo_vlm.checkpoint.hf.export import export
from nemo_vlm.checkpoint.hf.serving import server_commands
from nemo_vlm.data.encoding.tokenizer import load_tokenizer
from tests.checkpoint.hf.test_serving import dtypes, exported_assets, train_bf16_source
from tests.support.answers import as_ids
from tests.support.chat_templates import QWEN
from tests.support.commands import run_command
from tests.support.config import make_config
from tests.support.published import FAMILIES, NEWER, edit_json, tiny_checkpoint
from tests.support.reference import (
    Inputs,
    assert_identical,
    load_model,
    read_tensors,
    train,
    write_examples,
    write_records,
)
from tests.support.runs import exhaustive_case

pytestmark = pytest.mark.slow

SYSTEM = 'Say "it\'s" {{ 7 * 7 }} %} \\n 😀\n{% endif %} briefly.'
IN_CI = ("qwen2_5_vl", "smolvlm")


def train_one_step(tmp_path, family, *overrides):
    source = tiny_checkpoint(family, tmp_path / "source")
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20, "repetition_penalty": 5.0}
    edit_json(source / "generation_config.json", **sampling)
    examples, _ = write_examples(tmp_path / "data", family)
    examples = [
        example for example in examples if not example.clips and example.turns[0][0] == "user"
    ][:3]
    data = write_records(examples, tmp_path / "data/some.jsonl")
    model = "model=auto", f"model.pretrained={source}", f"data.train={data}", f"data.val={data}"
    brief = "trainer.max_steps=1", "generation.max_new_tokens=12", "trainer.val_generate_samples=0"
    train(tmp_path / "run", *model, *brief, *overrides)
    return examples, data


@pytest.mark.parametrize(
    "family", [f if f in IN_CI else exhaustive_case(f) for f in (*FAMILIES, *NEWER)]
)
def test_transformers_generates_the_same_answers_with_the_export_defaults(
    tmp_path, monkeypatch, family
):
    examples, data = train_one_step(tmp_path, family, f"data.system={SYSTEM}")
    monkeypatch.setattr(
        "nemo_vlm.data.encoding.tokenizer.Tokenizer.decode_answer", lambda _, i: as_ids(i)
    )
    settings = f"data.val={data}", "generation.max_new_tokens=12", f"run_dir={tmp_path}/scores"
    assert run_command("evaluate", f"model.pretrained={tmp_path}/run", *settings).code == 0
    rows = map(json.loads, (tmp_path / "scores/predictions.jsonl").read_text().splitlines())

    model, inputs = load_model(tmp_path / "run/hf"), Inputs(tmp_path / "run/hf")
    assert model.generation_config.top_k == 1  # the only setting that makes vLLM greedy
    for example, row in zip(examples, rows, strict=True):
        prompt = inputs.prompt(example)
        assert SYSTEM in inputs.tokenizer.decode(prompt["input_ids"][0])
        ids = model.generate(**prompt, max_new_tokens=12)[
            0, prompt["input_ids"].shape[1] :
        ].tolist()
        assert as_ids(ids if row["cut_off"] else ids[:-1]) == row["prediction"]


def test_the_exported_template_defaults_to_the_run_variables_unless_overridden(tmp_path):
    (tmp_path / "own.jinja").write_text(QWEN)
    source, data = tiny_checkpoint("qwen3_vl", tmp_path / "source"), tmp_path / "a.jsonl"
    data.write_text(json.dumps({"question": "Q", "answer": "A"}))
    template_settings = (
        f"data.chat_template={tmp_path}/own.jinja",
        "data.chat_template_kwargs.enable_thinking=false",
    )
    model = "model=auto", f"model.pretrained={source}", f"data.train={data}", "data.system=Mine"
    train(tmp_path / "run", *model, *template_settings, "trainer.max_steps=1")
    out = tmp_path / "run/hf"

    def prompt(*messages, **variables):
        tokenizer = transformers.AutoTokenizer.from_pretrained(out)
        options = {"tokenize": False, "add_generation_prompt": True}
        return tokenizer.apply_chat_template([*messages], **options, **variables)

    asked = {"role": "user", "content": "Q"}
    assert "Mine" in prompt(asked) and "</think>" in prompt(asked)
    other = prompt({"role": "system", "content": "Yours"}, asked, enable_thinking=True)
    assert "Mine" not in other and "</think>" not in other

    # Only the template has changed, so a reader of the source's tokenizer reads this one.
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    exported, original = (
        json.loads((f / "tokenizer_config.json").read_text()) for f in (out, source)
    )
    assert exported | {"chat_template": None} == original | {"chat_template": None}
    later = make_config(tmp_path / "later", "model=auto", f"model.pretrained={out}")
    assert (load_tokenizer(later.model, later.data).template.source, later.data.system) == (
        QWEN,
        "Mine",
    )


def test_float16_is_tried_before_float32(tmp_path):
    train_bf16_source(tmp_path, "model.freeze=[vision,decoder]", "optim.lr=1.5e-3")
    assert dtypes(tmp_path / "run/hf") == {torch.float16}
    advice = export(tmp_path / "run/checkpoints/step-1", tmp_path / "out", dtype="bfloat16")
    assert "may answer worse" in advice


def vllm_command(advice):
    lines = [line for line in advice.splitlines() if "--enable-lora" in line]
    return shlex.split(lines[0]) if lines else None


def test_a_float32_lora_export_includes_the_adapter_and_a_vllm_command(tmp_path):
    settings = "peft=lora", "optim.lr=1e-4", "data.prompt=Which?", "data.seq_length=900"
    train_bf16_source(tmp_path, *settings, "data.max_pixels=1024")
    checkpoint, adapter = tmp_path / "run/checkpoints/step-1", tmp_path / "out/adapter"
    advice = export(checkpoint, tmp_path / "out")
    export(checkpoint, tmp_path / "alone", merge=False)
    assert dtypes(tmp_path / "out") == {torch.float32}
    assert_identical(read_tensors(adapter), read_tensors(tmp_path / "alone"))

    command = vllm_command(advice)
    flags = dict(pairwise(command))
    assert flags["--lora-modules"] == f"tuned={adapter}" and flags["--max-model-len"] == "900"
    assert json.loads(flags["--mm-processor-kwargs"])["size"] == {"longest_edge": 32}
    assert 'Requests need its prompt: "Which?"' in advice
    export(checkpoint, tmp_path / "out")  # it still counts as a replaceable export


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("smolvlm", "peft.train_in_full=[connector]", "trained in full"),
        ("gemma4_moe", "peft.rank=2", "Gemma 4's experts"),
        ("qwen3_vl_moe", "peft.modules=[q,experts_down]", "both of the experts' projections"),
        ("qwen3_vl", "peft.parts=[vision,decoder]", "outside the decoder"),
    ],
)
def test_no_vllm_command_is_printed_for_an_unsupported_adapter(tmp_path, family, settings, reason):
    train_one_step(tmp_path, family, "peft=lora", settings, "checkpoint.export=false")
    where = f"model.pretrained={tmp_path}/run", f"out={tmp_path}/out"
    result = run_command("export", *where, "merge=false")
    assert result.code == 0 and reason in result.out, result.out + result.err
    assert not vllm_command(result.out)


@pytest.mark.parametrize(("family", "dtype"), [("qwen3_5", "float16"), ("qwen3_vl", "float32")])
def test_no_server_is_given_float32_for_gated_delta_net(tmp_path, family, dtype):
    config, _, assets = exported_assets(tmp_path, tiny_checkpoint(family, tmp_path / "source"))
    edit_json(assets / "config.json", dtype="float32")
    commands = map(
        shlex.split, server_commands("m", assets, config.model, config.data).splitlines()[1:4]
    )
    assert [words[words.index("--dtype") + 1] for words in commands] == ["float32", dtype, dtype]


@pytest.mark.exhaustive
def test_an_export_in_our_own_format_is_not_announced_as_a_transformers_model(tmp_path):
    vision = f"model.vision.pretrained={tiny_checkpoint('siglip', tmp_path / 'vision')}"
    brief = "trainer.max_steps=1", "trainer.val_generate_samples=0", "data.max_samples=2"
    brief += ("model.connector.attention_output_gate=true",)  # which the shipped code lacks
    result = run_command("train", "model=composed", vision, *brief, "logger=none", "run_dir=run")
    assert "in nemo-vlm's own form" in result.out and "Hugging Face" not in result.out, result.err


def test_qwen3_5_loads_with_the_repeated_prefix_of_transformers_5_4(tmp_path):
    source = tiny_checkpoint("qwen3_5", tmp_path / "source")
    tensors = read_tensors(source)

    def as_saved(name):
        name = name.replace("model.language_model.", "model." + "language_model." * 3)
        return name.replace("model.visual.", "model.language_model.visual.")

    save_file({as_saved(n): t.clone() for n, t in tensors.items()}, source / "model.safetensors")
    result = run_command("export", f"model.pretrained={source}", f"out={tmp_path}/out")
    assert result.code == 0, result.err
    assert_identical(read_tensors(tmp_path / "out"), tensors)
