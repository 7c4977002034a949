"""`model.add_tokens` in the transformers backend, compared with peft and with the native model."""

import json
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

from nemo_vlm.config.errors import UserError
from nemo_vlm.resolve import load_config
from tests.models.test_new_tokens import FROZEN, LORA, MANY, Tagged, adding, load_as_advised, tables
from tests.support import plain_loop
from tests.support.architectures import make_checkpoint, needs_torchvision
from tests.support.commands import run_command
from tests.support.objectives import as_pairs, write_jsonl
from tests.support.plain_loop import PlainLoop
from tests.support.reference import assert_same_history, assert_same_weights, load_model
from tests.support.runs import exhaustive_case, inject_fault

pytestmark = pytest.mark.slow
TAGS = ["<cell>", "</cell>"]
BACKEND = "model.backend=transformers"
SUPPORTED = ("llava", "gemma3", "gemma4", "paligemma", "glm4v", "internvl", "mistral3", "qwen3_vl")
UNSUPPORTED = ("mllama", "idefics", "blip", "florence2")


@pytest.fixture
def tagged(monkeypatch):
    """Puts tags in the questions and answers of the plain loop's samples."""
    untagged = plain_loop.examples

    def examples(model_type, step):
        return [
            replace(each, question=f"{each.question}<cell>", answer=f"It <cell>{step}</cell>.")
            for each in untagged(model_type, step)[1:]
        ]

    monkeypatch.setattr(plain_loop, "examples", examples)


def case(name):
    marks = [pytest.mark.torchvision] * needs_torchvision(name)
    return pytest.param(name, marks=marks + [pytest.mark.exhaustive] * (name != "llava"))


def resized(model_type, checkpoint):
    """Returns the plain loop with the tags, each as the mean of its pieces, and their ids."""
    plain = PlainLoop(model_type, checkpoint)
    tokenizer, rows = plain.processor.tokenizer, len(plain.model.get_input_embeddings().weight)
    pieces = [tokenizer.encode(tag, add_special_tokens=False) for tag in TAGS]
    tokenizer.add_tokens(TAGS)
    ids = tokenizer.convert_tokens_to_ids(TAGS)
    plain.model.resize_token_embeddings(max(rows, len(tokenizer)), mean_resizing=False)
    for table in tables(plain.model).values():
        table.data[ids] = torch.stack([table.data[each].mean(dim=0) for each in pieces])
    return plain, ids


@pytest.mark.parametrize("model_type", [case(name) for name in SUPPORTED + UNSUPPORTED])
def test_only_the_new_rows_train_as_in_a_plain_loop(model_type, tiny, tmp_path, tagged):
    checkpoint, settings = tiny(model_type), (adding(TAGS), *FROZEN)
    if model_type in UNSUPPORTED:
        with pytest.raises(UserError, match="add_tokens does not support"):
            load_config(plain_loop.arguments(model_type, checkpoint, tmp_path, *settings))
        return
    _, ours = plain_loop.train(model_type, checkpoint, tmp_path, *settings, steps=2)
    plain, ids = resized(model_type, checkpoint)
    plain.model.requires_grad_(False)
    for table in tables(plain.model).values():
        if table.ndim == 2 and len(table) > max(ids):
            is_new = torch.isin(torch.arange(len(table)), torch.tensor(ids))[:, None]
            table.requires_grad_(True).register_hook(is_new.mul)
    np.testing.assert_allclose(ours, plain.train(model_type, steps=2), rtol=1e-4)
    exported = PlainLoop(model_type, tmp_path / "run/hf")
    assert not exported.loading["missing_keys"]
    assert exported.processor.tokenizer.convert_tokens_to_ids(TAGS) == ids
    torch.testing.assert_close(tables(exported.model), tables(plain.model), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        exhaustive_case((*LORA, "strategy.fsdp=true", "trainer.devices=2")),
        exhaustive_case((*FROZEN, "trainer.devices=2", "strategy.use_distributed_optimizer=true")),
        exhaustive_case(("strategy.fsdp=true", "trainer.devices=2")),
        exhaustive_case((*LORA, "objective=dpo", "strategy.fsdp=true", "trainer.devices=2")),
    ],
)
def test_several_ranks_resume_and_export_like_one(tmp_path, settings):
    case = Tagged(tmp_path, "smolvlm")
    common = [adding(MANY), BACKEND]
    if "objective=dpo" in settings:
        pairs = as_pairs([example.record() for example in case.examples])
        common.append(f"data.train={write_jsonl(pairs, tmp_path / 'pairs.jsonl')}")
    alone = [word for word in settings if not word.startswith(("strategy", "trainer"))]
    expected = case.train("one", *common, *alone)
    with pytest.raises(AssertionError, match="SIGTERM after step 1"):
        case.train(
            "run", *common, *settings, inject_fault("Signal", step=1, name="SIGTERM", to="rank")
        )
    assert_same_history(case.train("run", *common, *settings), expected)
    assert_same_weights(load_model(tmp_path / "run/hf"), load_model(tmp_path / "one/hf"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [FROZEN, ("seed=0",), (*FROZEN, "trainer.precision=bf16")],
)
def test_both_backends_train_alike(tmp_path, settings):
    case = Tagged(tmp_path, "smolvlm")
    native = case.train("native", adding(MANY), *settings)
    wrapped = case.train("wrapped", adding(MANY), *settings, BACKEND)
    np.testing.assert_allclose(wrapped, native, rtol=0.03 if "bf16" in settings[-1] else 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("extra", [(), ("model.quantize=nf4", "trainer.precision=bf16")])
def test_an_adapter_loads_in_peft_answers_and_is_continued(tiny, tmp_path, tagged, extra):
    checkpoint = tiny("llava")
    settings = adding(TAGS), "peft=lora", "optim.lr=1e-2", "trainer.max_steps=50", *extra
    plain_loop.train("llava", checkpoint, tmp_path, *settings, steps=1)
    adapted = load_as_advised(tmp_path / "run", adapter := tmp_path / "adapter")
    assert isinstance(adapted, peft.PeftModel)
    merged = load_model(tmp_path / "run/hf")
    assert_same_weights(adapted.merge_and_unload(), merged)

    for source in (tmp_path / "run", adapter)[: 1 if extra else 2]:
        question = "prompt=What is 0 and two?<cell>"
        asked = run_command("generate", f"model.pretrained={source}", question)
        assert asked.out.strip() == "It <cell>0</cell>.", asked.err

    plain_loop.train("llava", adapter, tmp_path / "next", "peft=continue", steps=1)
    for name, table in tables(load_model(tmp_path / "next/run/hf")).items():
        changed = (table != tables(merged)[name]).any(dim=1)
        assert changed.nonzero().flatten().tolist() == [len(table) - 2, len(table) - 1]


@pytest.mark.exhaustive
def test_a_config_may_leave_its_vocabulary_size_to_the_default(tmp_path, tagged):
    plain = PlainLoop("paligemma", make_checkpoint("paligemma", source := tmp_path / "source"))
    default = type(plain.model.config.text_config)().vocab_size
    plain.model.resize_token_embeddings(default, mean_resizing=False)
    plain.model.save_pretrained(source)
    config = json.loads((source / "config.json").read_text())
    del config["text_config"]["vocab_size"]
    (source / "config.json").write_text(json.dumps(config))
    plain_loop.train("paligemma", source, tmp_path, adding(TAGS), "peft=lora", steps=1)
    adapted = load_as_advised(tmp_path / "run", tmp_path / "adapter").merge_and_unload()
    result = run_command("export", f"model.pretrained={tmp_path}/adapter", f"out={tmp_path}/out")
    assert result.code == 0, result.err
    assert_same_weights(load_model(tmp_path / "out"), adapted)
    assert len(adapted.get_input_embeddings().weight) == default
