"""The Python API: batches, histories, records in memory, and asking a module that has trained."""

import json
from typing import Literal

import lightning as L
import pydantic
import pytest
from lightning.pytorch.callbacks import LambdaCallback
from PIL import Image

import nemo_vlm
import nemo_vlm.cli.evaluate_job  # imported once, before the tests are forked
import nemo_vlm.training.run
from nemo_vlm import UserError
from tests.support.commands import in_a_fork
from tests.support.config import make_config
from tests.support.layouts import layout
from tests.support.published import tiny_checkpoint
from tests.support.ranks import run_ranks
from tests.support.reference import Inputs, load_model

pytestmark = pytest.mark.slow

COLOURS = ("red", "blue", "yellow")
RECORDS = [{"image": Image.new("RGB", (32, 32), c), "question": "?", "answer": c} for c in COLOURS]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class Colour(pydantic.BaseModel, extra="forbid"):
    name: Literal["red", "blue"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint("smolvlm", tmp_path_factory.mktemp("api") / "model")


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_batch_gets_the_answers_of_its_questions_one_by_one(checkpoint, backend):
    def ask():
        model = nemo_vlm.load(checkpoint, "generation.max_new_tokens=6", f"model.backend={backend}")
        images = [record["image"] for record in RECORDS]
        prompts, files = ["a?", "Why b?", "c?"], [images[0], None, images[1:]]
        alone = [model.ask(p, image=file) for p, file in zip(prompts, files, strict=True)]
        assert len(set(alone)) == 3
        assert model.ask(prompts * 6, image=files * 6) == alone * 6  # more than one batch
        assert model.ask(["a?", {"prompt": "c?", "image": files[2]}], image=files[0]) == alone[::2]
        assert model.ask([]) == []
        assert len(set(model.ask(["a?"] * 20, temperature=1.0))) == 20

        reply = model.ask("a?", json_schema=Colour, max_new_tokens=200, details=True)
        assert Colour.model_validate_json(reply.text) and not reply.cut_off
        assert 0 < reply.confidence <= reply.field_confidence["name"] < 1

        for arguments, message in [
            ({"prompt": prompts, "image": images[:2]}, "3 questions, and image has 2"),
            ({"prompt": prompts, "image": [None, "missing.png", None]}, "Question 2 of 3: "),
            ({"prompt": [{"role": "user", "content": "a?"}]}, "as history="),
            ({"prompt": "a?", "history": [("q", "a")]}, "list of messages"),
            ({"prompt": "a?", "history": [{"role": "cat", "content": "q"}]}, "cat"),
            ({"prompt": "a?", "json_schema": 3}, "must be text"),
        ]:
            with pytest.raises(UserError, match=message):
                model.ask(**arguments)

    in_a_fork(ask)


def test_an_answer_after_a_history_matches_transformers(checkpoint):
    def turn(role, text, *images):
        parts = [{"type": "image", "image": image} for image in images]
        return {"role": role, "content": [*parts, {"type": "text", "text": text}]}

    def ask():
        first, second = (record["image"] for record in RECORDS[:2])
        history = [turn("user", "What is it?", first), turn("assistant", "A cat.")]
        processor = Inputs(checkpoint).processor
        inputs = processor.apply_chat_template(
            [turn("system", "Be brief."), *history, turn("user", "And this?", second)],
            **{"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"},
            tokenize=True,
        )
        output = load_model(checkpoint).generate(**inputs, max_new_tokens=8, do_sample=False)
        expected = processor.decode(output[0, inputs["input_ids"].shape[1] :], True).strip()
        model = nemo_vlm.load(checkpoint, "generation.max_new_tokens=8", "data.system=Be brief.")
        assert model.ask("And this?", image=second, history=history) == expected
        assert model.ask("And this?", image=second, history=[]) != expected

    in_a_fork(ask)


def _fit(config, asks_between_steps):
    module = nemo_vlm.VLMModule(config)
    questions = [{"prompt": "?", "image": record["image"]} for record in RECORDS * 2]
    with pytest.raises(UserError, match="no weights until"):
        module.ask("?")
    asking = LambdaCallback(on_train_batch_end=lambda *_: module.ask(questions, max_new_tokens=2))
    trainer = L.Trainer(
        strategy=nemo_vlm.MegatronStrategy(),
        devices=config.trainer.devices,
        callbacks=[asking] * asks_between_steps,
        **QUIET,
    )
    trainer.fit(module, nemo_vlm.VLMDataModule(config, train=RECORDS))
    trainer.save_checkpoint(config.run_dir)
    return module.ask(questions, max_new_tokens=5, details=True)


@pytest.mark.parametrize(
    "parallelism",
    [
        "dp=1",
        pytest.param("pp=2", marks=pytest.mark.exhaustive),
        pytest.param("dp=2 model.backend=transformers strategy.fsdp", marks=pytest.mark.exhaustive),
    ],
)
def test_a_module_answers_as_its_checkpoint_does_and_trains_on_unchanged(
    checkpoint, tmp_path, parallelism
):
    settings = "model=auto", f"model.pretrained={checkpoint}", "peft=lora", "peft.dropout=0.3"
    settings += "trainer.max_steps=3", "optim.lr=2e-2", "data.num_workers=0", "optim.warmup_steps=0"
    settings += tuple(layout(parallelism))
    asked, *others = run_ranks(make_config(tmp_path / "a", *settings), lambda c: _fit(c, True))
    plain, *_ = run_ranks(make_config(tmp_path / "b", *settings), lambda c: _fit(c, False))
    assert all(other == asked for other in (*others, plain))

    def ask_the_checkpoint():
        for source, is_same in (tmp_path / "a/run", True), (checkpoint, False):
            model, images = nemo_vlm.load(source), [record["image"] for record in RECORDS]
            replies = model.ask(["?"] * 3, image=images, max_new_tokens=5)
            assert (replies == [reply.text for reply in asked[:3]]) == is_same

    in_a_fork(ask_the_checkpoint)


@pytest.mark.exhaustive
def test_records_in_memory_are_trained_on_validated_and_evaluated(tmp_path):
    schema = f"generation.json_schema={json.dumps(Colour.model_json_schema())}"
    records = [record | {"answer": json.dumps({"name": record["answer"]})} for record in RECORDS]
    shared = schema, f"cache_dir={tmp_path / 'cache'}", "data.num_workers=0"

    def use():
        with pytest.raises(UserError, match="both give the data"):
            nemo_vlm.train("data.train=a.jsonl", train=records)
        with pytest.raises(UserError, match="Records go in train= or val="):
            nemo_vlm.evaluate(tmp_path, records)
        settings = "trainer.max_steps=1", "logger=none", f"run_dir={tmp_path / 'run'}"
        run = nemo_vlm.train(*shared, *settings, train=records, val=records[:2])
        assert run.metrics["val/json_parse_rate"] == 1  # after one step, so by the schema
        scored = nemo_vlm.evaluate(run, *shared, f"run_dir={tmp_path / 'scores'}", val=records[:2])
        for name in ("val/loss", "val/field_f1"):
            assert scored.metrics[name] == pytest.approx(run.metrics[name])
        assert "confidence/fields/accuracy_at_50" in scored.metrics
        assert [row["id"] for row in scored.predictions] == [1, 2]
        assert all(row["field_right"] == {"name": row["right"]} for row in scored.predictions)
        assert all(0 < row["field_confidence"]["name"] < 1 for row in scored.predictions)

    in_a_fork(use)
