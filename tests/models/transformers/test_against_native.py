"""A model that has a native family trains alike through both backends."""

import json
from functools import partial

import numpy as np
import pytest
from transformers import AutoImageProcessor

from tests.support import plain_loop
from tests.support.architectures.samples import random_image
from tests.support.commands import run_command
from tests.support.objectives import as_feedback, as_pairs, write_jsonl
from tests.support.plain_loop import Example, examples, write_examples
from tests.support.tools import call, read_jsonl, script_turns, write_prompts

pytestmark = pytest.mark.slow
torchvision, exhaustive = pytest.mark.torchvision, pytest.mark.exhaustive
GRPO = (
    "objective=grpo objective.num_generations=3 objective.max_completion_length=6 "
    "objective.beta=0.1 objective.rewards={own:{_target_:tests.support.objectives.by_tokens}}"
)
FSDP = "strategy.fsdp=true trainer.devices=3 strategy.timeout_minutes=1"


@pytest.fixture(autouse=True)
def _resize_with_pillow(monkeypatch):
    """Gives both backends the same pixels. torchvision's resizing rounds a few differently."""
    load = partial(AutoImageProcessor.from_pretrained, backend="pil")
    monkeypatch.setattr(AutoImageProcessor, "from_pretrained", load)


def curve(checkpoint, data, folder, backend, *settings):
    words = [
        *(*plain_loop.SETTINGS, f"model.pretrained={checkpoint}", f"model.backend={backend}"),
        *(
            f"data.train={data}",
            f"run_dir={folder / backend}",
            "checkpoint.export=false",
            *settings,
        ),
    ]
    result = run_command("train", *{word.partition("=")[0]: word for word in words}.values())
    assert result.code == 0, result.err
    assert ("transformers runs this" in result.out + result.err) == (backend == "transformers")
    return plain_loop.curve(folder / backend)


@torchvision
@pytest.mark.parametrize(
    ("model_type", "settings", "layout"),
    [
        ("qwen3_vl", "objective=dpo", ""),
        ("qwen3_vl", GRPO, ""),
        pytest.param("qwen3_vl", "objective=kto", "", marks=exhaustive),
        pytest.param("qwen3_vl", "objective=orpo", "", marks=exhaustive),
        pytest.param(
            "qwen3_vl", "objective=distill objective.teacher=TEACHER", "", marks=exhaustive
        ),
        pytest.param(
            "qwen3_vl", "objective=distill objective.teacher=TEACHER", FSDP, marks=exhaustive
        ),
        pytest.param("qwen3_vl", GRPO, FSDP, marks=exhaustive),
        pytest.param("qwen3_5", "objective=dpo", FSDP, marks=exhaustive),
        pytest.param("qwen3_5", GRPO, "", marks=exhaustive),
        pytest.param("gemma4", "objective=dpo", "", marks=exhaustive),
    ],
)
def test_objectives_match_the_native_model(model_type, settings, layout, tiny, tmp_path):
    samples = [s for step in range(3) for s in examples(model_type, step) if s.video is None]
    file = write_examples(tmp_path / "data", samples)
    records = [json.loads(line) for line in file.read_text().splitlines()]
    convert = {
        "objective=kto": as_feedback,
        "objective=dpo": as_pairs,
        "objective=orpo": as_pairs,
    }.get(settings, list)
    write_jsonl(convert(records), file)
    if "TEACHER" in settings:
        plain_loop.train(
            model_type, tiny(model_type), tmp_path / "teacher", "optim.lr=1e-2", steps=1
        )
        settings = settings.replace("TEACHER", str(tmp_path / "teacher/run/hf"))
    common = [*settings.split(), "data.global_batch_size=5", "optim.lr=1e-4"]
    native = curve(tiny(model_type), file, tmp_path, "native", *common)
    ours = curve(tiny(model_type), file, tmp_path, "transformers", *common, *layout.split())
    assert len(native) == 3 and native[:, 1].all()
    np.testing.assert_allclose(ours, native, rtol=1e-4, atol=1e-6)


def turns(index, copy):
    """Covers an image result, no call, and two rounds with a text and an image."""
    return [
        [[call("look", side=64 + 32 * index)], "red"],
        ["no"],
        [[call("divide", a=index, b=2)], [call("look", side=96)], [call("look", side=64)], "two"],
    ][(index + copy) % 3]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model_type", "layout"),
    [
        ("idefics3", ""),
        ("idefics3", FSDP),
        pytest.param("qwen3_vl", "", marks=torchvision),
        pytest.param("qwen3_5", "", marks=torchvision),
        pytest.param("gemma4", "", marks=torchvision),
    ],
)
def test_rollouts_with_tools_match_the_native_model(
    model_type, layout, tiny, tmp_path, monkeypatch
):
    data, results = write_prompts(tmp_path, 4), {}
    settings = (
        *(*GRPO.split(), "objective.max_completion_length=900", "data.global_batch_size=2"),
        "objective.tools=[tests.support.tools.look,tests.support.tools.divide]",
        *("data.chat_template=with_tools", "optim.lr=1e-4"),
    )
    for backend, more in ("native", ""), ("transformers", layout):
        with monkeypatch.context() as patch:
            script_turns(patch, turns, log := tmp_path / f"{backend}.jsonl")
            steps = curve(tiny(model_type), data, tmp_path, backend, *settings, *more.split())
        results[backend] = steps, sorted(value for row in read_jsonl(log) for value in row)
    np.testing.assert_allclose(
        results["transformers"][0], results["native"][0], rtol=1e-4, atol=1e-6
    )
    # The log-probabilities of the sampled tokens show that each turn went on from the right cache.
    np.testing.assert_allclose(results["transformers"][1], results["native"][1], rtol=1e-4)


@exhaustive
@pytest.mark.network
def test_the_real_smolvlm_has_the_same_losses(hub, tmp_path):
    samples = [
        Example(
            f"What is in picture {n}?", f"It has {n} blocks.", (random_image(n // 2, 300, 400),)
        )
        for n in range(6)
    ]
    data, model = (
        write_examples(tmp_path / "data", samples),
        hub("HuggingFaceTB/SmolVLM-256M-Instruct"),
    )
    common = "data.global_batch_size=2", "model.freeze=[vision]", "optim.lr=1e-5"
    native = curve(model, data, tmp_path, "native", *common, "model.do_image_splitting=false")
    whole = "+model.image_processor.do_image_splitting=false"
    np.testing.assert_allclose(
        curve(model, data, tmp_path, "transformers", *common, whole), native, rtol=1e-4
    )
