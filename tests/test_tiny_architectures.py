"""The tiny checkpoints work in plain transformers, so that other tests can rely on them."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.utils import is_torchvision_available

from tests.support.architectures import (
    ARCHITECTURES,
    MODEL_TYPES,
    UNSUPPORTED,
    has_video,
    make_checkpoint,
    needs_torchvision,
)
from tests.support.architectures.samples import (
    prompt_inputs,
    random_image,
    random_video,
    training_inputs,
)

IN_CI = {"llava", "mllama", "florence2"}


def check_checkpoint(model_type, folder):
    """Trains on each kind of sample that the architecture takes, and generates."""
    architecture = ARCHITECTURES[model_type]
    processor = AutoProcessor.from_pretrained(folder)
    model, loading = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    assert model.num_parameters() < 2_000_000
    model.train()

    def loss(backward=True, **media):
        with torch.set_grad_enabled(backward):
            value = model(**training_inputs(model_type, processor, model.config, **media)).loss
        if backward:
            value.backward()
        assert value.isfinite()
        return value.item()

    first = loss(images=[random_image(0)])
    assert loss(False, images=[random_image(0)]) == pytest.approx(first, abs=1e-5), "dropout is on"
    assert abs(loss(False, images=[random_image(1)]) - first) > 1e-3, "the image is ignored"
    wide = random_image(2, 40, 88)
    loss(images=[wide])
    if architecture.max_images != 1:
        loss(images=[random_image(0), wide])
    if architecture.text_only:
        loss()
    if has_video(model_type):
        change = loss(video=random_video(0)) - loss(False, video=random_video(1))
        assert abs(change) > 1e-3, "the video is ignored"
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)

    prompt = prompt_inputs(model_type, processor, [random_image(0)])
    output = model.eval().generate(
        **prompt,
        min_new_tokens=3,
        max_new_tokens=3,
        output_scores=True,
        return_dict_in_generate=True,
    )
    assert len(output.scores) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    [t if t in IN_CI else pytest.param(t, marks=pytest.mark.exhaustive) for t in MODEL_TYPES],
)
def test_checkpoint_loads_trains_and_generates(model_type, tmp_path):
    if needs_torchvision(model_type) and not is_torchvision_available():
        pytest.skip("its processor needs torchvision")
    check_checkpoint(model_type, make_checkpoint(model_type, tmp_path))


def test_every_architecture_has_a_checkpoint_or_a_reason():
    listed = sorted([*ARCHITECTURES, *UNSUPPORTED])
    assert listed == sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


@pytest.mark.slow
def test_checkpoint_is_the_same_every_time(tmp_path):
    first, second = (make_checkpoint("llava", tmp_path / name) for name in ("first", "second"))
    for file in first.iterdir():
        assert file.read_bytes() == (second / file.name).read_bytes(), file.name
