"""Training with `data.augment` is the same in every layout, after a resume and with caches."""

import json
import os

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import nemo_vlm.training.run  # noqa: F401 (imported once here, and not in every fork)
from tests.support.architectures import make_checkpoint
from tests.support.commands import read_metrics, run_command
from tests.support.layouts import assert_like_one_process, tiny_config
from tests.support.objectives import as_pairs, write_jsonl
from tests.support.runs import Run, exhaustive_case

pytestmark = pytest.mark.slow

AUGMENT = "data.augment=document"


def invert(image):
    return PIL.ImageOps.invert(image)


def records_pixels(images, completion_ids, id):
    """A reward that writes down the pixels that it is shown."""
    with open(os.environ["SEEN"], "a") as file:  # noqa: PTH123
        for name, (image,) in zip(id, images, strict=True):
            print(json.dumps([name, np.asarray(image).tolist()]), file=file)
    return [sum(ids) % 7 / 7 for ids in completion_ids]


@pytest.mark.parametrize(
    "settings",
    ["dp=2 data.num_workers=1", exhaustive_case("tp=2 sp"), exhaustive_case("pp=2 cp=2")],
)
def test_every_layout_has_the_gradients_of_one_process(tmp_path, settings):
    assert_like_one_process(
        tiny_config(tmp_path, "qwen2_vl", f"{settings} {AUGMENT} trainer.max_steps=4")
    )


def test_training_equals_training_on_changed_files_and_validation_is_unchanged(tmp_path):
    shared = "model.freeze=[vision]", f"cache_dir={tmp_path / 'cache'}", "trainer.max_steps=4"
    Run(tmp_path / "plain", *shared).finish()  # fills the feature cache with the plain images
    augmented = Run(tmp_path / "a", *shared, f"data.augment={__name__}.invert")
    augmented.finish()
    changed = Run(tmp_path / "b", *shared, f"cache_dir={tmp_path / 'other'}")
    for file in changed.data.glob("train-*.png"):
        invert(PIL.Image.open(file)).save(file)
    changed.finish()
    for name in "train/loss", "val/loss":
        assert augmented.column(name) == changed.column(name)
    assert augmented.column("train/loss") != Run(tmp_path / "plain").column("train/loss")


@pytest.mark.exhaustive
def test_the_transformers_backend_augments_a_pdfs_pages(tmp_path, tmp_path_factory):
    checkpoint = make_checkpoint("idefics3", tmp_path_factory.mktemp("model"))
    first, second = pages = [PIL.Image.new("L", (50, 25), grey) for grey in (0, 80)]
    first.save(tmp_path / "a.pdf", save_all=True, append_images=[second], dpi=(300, 300))
    for number, page in enumerate(pages):
        invert(page).save(tmp_path / f"{number}.png")

    def losses(name, image, *settings):
        record = {"image": image, "question": "Which?", "answer": "That."}
        result = run_command(
            "train",
            *("model=auto", f"model.pretrained={checkpoint}", "model.backend=transformers"),
            *(f"data.train={write_jsonl([record], tmp_path / f'{name}.jsonl')}", "logger=none"),
            *(f"run_dir={tmp_path / name}", f"cache_dir={tmp_path / 'cache'}", *settings),
        )
        assert result.code == 0, result.err
        return [
            (row["train/loss"], row["train/grad_norm"]) for row in read_metrics(tmp_path / name)
        ]

    expected = losses("images", ["0.png", "1.png"])
    assert losses("augmented", "a.pdf", f"data.augment={__name__}.invert") == expected
    assert losses("plain", "a.pdf") != expected


@pytest.mark.exhaustive
def test_a_resumed_run_is_identical_and_keeps_its_augmentation(tmp_path):
    whole, parts = (Run(tmp_path / name, AUGMENT, "optim.schedule=constant") for name in "ab")
    whole.finish()
    parts.finish("trainer.max_steps=4")
    assert 'data.augment: was "document"' in parts.attempt("data.augment=photo").err
    parts.finish()
    assert parts.outcome() == whole.outcome()


def test_dpos_reference_sees_the_same_images_as_the_model_in_every_epoch(tmp_path):
    run = Run(tmp_path, AUGMENT, "objective=dpo", "optim.lr=1e-12", dropout=False)
    for file in run.data.glob("*.jsonl"):
        write_jsonl(as_pairs(map(json.loads, file.read_text().splitlines())), file)
    run.finish("objective.beta=10")
    assert run.column("train/loss") == pytest.approx([np.log(2)] * 7, abs=1e-4)


def test_a_reward_gets_the_augmented_image_in_training_only(tmp_path):
    grpo = "objective=grpo objective.num_generations=2 objective.max_completion_length=2"
    run = Run(
        tmp_path, *grpo.split(), f"objective.rewards={__name__}.records_pixels", dropout=False
    )
    settings = f"data.augment={__name__}.invert", "trainer.max_steps=1"
    run.finish(*settings, env={"SEEN": tmp_path / "seen"})
    seen = dict(map(json.loads, (tmp_path / "seen").read_text().splitlines()))
    assert {name.partition("-")[0] for name in seen} == {"train", "val"}
    for name, pixels in seen.items():
        original = np.asarray(PIL.Image.open(run.data / name))
        np.testing.assert_array_equal(pixels, 255 - original if "train" in name else original)
