"""`data.augment` changes training images repeatably, and their boxes follow."""

import base64
import random
from dataclasses import replace

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch

from nemo_vlm.config.errors import UserError
from nemo_vlm.data.augment.augmenter import Augmenter
from nemo_vlm.data.augment.presets import PRESETS
from nemo_vlm.data.batching.loader import StepLoader
from nemo_vlm.data.conversation import Box, Conversation, Image, SampleError, Turn
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.boxes import with_units
from nemo_vlm.data.media.decode import read_image
from tests.support import records as r
from tests.support.config import make_config

CORNERS = (20, 10, 70, 40)


def marked(size=(160, 120), mark=CORNERS):
    """Returns a white image with one red rectangle."""
    picture = PIL.Image.new("RGB", size, "white")
    picture.paste("red", mark)
    return Image(r.image_bytes(picture), *size)


def find_mark(image):
    """Returns the corners of the red area, however dark or pale it has become."""
    red, green, _ = np.moveaxis(np.asarray(read_image(image)).astype(int), -1, 0)
    redness = (red - green) / np.maximum(red, 1)
    return PIL.Image.fromarray(redness > redness.max() / 2).getbbox()


def question(image, *answer):
    return Conversation((Turn("user", (image, "Where?")), Turn("assistant", answer, True)))


def augmenter(name, seed=0, **data):
    name = name if name in PRESETS else f"{__name__}.{name}"
    return Augmenter(r.config_for("unused", augment=name, **data).data, seed)


def pixels(conversation):
    return [read_image(image).tobytes() for image in conversation.media]


def invert(image):
    return PIL.ImageOps.invert(image)


def mirror(image, boxes):
    boxes[:, ::2] = image.width - boxes[:, ::2]
    return PIL.ImageOps.mirror(image), boxes


def left_half(image, boxes):
    return image.crop((0, 0, image.width // 2, image.height)), boxes


def by_global_generators(image):
    colour = random.randrange(256), np.random.randint(256), int(torch.randint(256, ()))
    return PIL.Image.new("RGB", image.size, colour)


def by_own_generator(image, generator=random.Random(0)):  # noqa: B008
    return image.rotate(generator.uniform(0, 90))


def fails(image):
    return image.no_such_method()


def returns_an_array(image):
    return np.asarray(image)


def loses_a_box(image, boxes):
    return image, boxes[1:]


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("max_pixels", [None, 6000])  # the second is augmented at a smaller size
def test_a_preset_moves_a_box_with_its_object(name, max_pixels):
    image, shifts = marked(), []
    sample = question(image, Box(image, CORNERS), Box(image, (45, 25)))
    for epoch in range(12):
        augmented = augmenter(name, max_pixels=max_pixels)(sample, epoch, 0)
        (shown,), (box, point) = augmented.media, augmented.turns[1].parts
        assert box.image == point.image == shown
        np.testing.assert_allclose(box.coordinates, find_mark(shown), atol=2)
        centre = np.reshape(box.coordinates, (2, 2)).mean(axis=0)
        np.testing.assert_allclose(point.coordinates, centre, atol=1)
        shifts.append(np.abs(np.subtract(box.coordinates, CORNERS)).max())
    assert max(shifts) > 6


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("size", [(64, 48), (20, 400), (1, 1)])
def test_a_preset_never_mirrors_or_crops(name, size):
    width, height = size
    corners = np.array([[0, 0], [width, 0], [0, height], [width, height]], float)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        picture, moved = PRESETS[name](PIL.Image.new("RGB", size), np.tile(corners, 2), rng)
        assert picture.size == size
        assert (moved[:, :2] > -1e-6).all() and (moved[:, :2] < np.add(size, 1e-6)).all()
        assert moved[0, 0] < moved[1, 0] and moved[0, 1] < moved[2, 1]


def test_the_result_follows_the_seed_the_epoch_and_the_sample():
    sample, first = question(marked(), "a"), [0, 0, 0]
    draws = [first, first, [1, 0, 0], [0, 1, 0], [0, 0, 1]]
    results = [pixels(augmenter("document", seed)(sample, *rest))[0] for seed, *rest in draws]
    assert results[0] == results[1] and len(set(results)) == 4


def test_global_generators_are_seeded_and_then_restored():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, sample = states(), question(marked(), "a")
    images = [augmenter("by_global_generators")(sample, n, 0).media[0] for n in (0, 0, 1)]
    first, again, other = (read_image(image).getpixel((0, 0)) for image in images)
    assert first == again and all(np.not_equal(first, other))
    assert states() == before


@pytest.mark.parametrize(
    ("name", "expected"), [("mirror", (90, 10, 140, 40)), ("left_half", (40, 10, 140, 40))]
)
def test_a_users_function_moves_boxes_on_both_sides_of_a_pair_and_in_the_solution(name, expected):
    image = marked()
    sample = question(image, "There.")
    answer = Turn("assistant", (Box(image, CORNERS),))
    sample = replace(sample, solution=answer, rejected=question(image, *answer.parts))
    augmented = augmenter(name)(sample, 0, 0)
    assert augmented.media == augmented.rejected.media
    assert read_image(augmented.media[0]).size == (160, 120)
    assert find_mark(augmented.media[0]) == expected
    for turn in augmented.solution, augmented.rejected.turns[1]:
        assert turn.parts[0].coordinates == expected


def test_an_image_stays_as_it_is_if_a_box_would_be_lost():
    image = marked()
    sample = question(image, Box(image, (100, 10, 150, 40)))
    assert augmenter("left_half")(sample, 0, 0) == sample


@pytest.mark.parametrize(
    "text",
    [
        '{"bbox_2d": [20, 10, 70, 40]}',
        "(125,83),(437,333)",
        "[0.12, .08]",
        "It is at 20, 10, 70, 40.",
        "click(x=45, y=25)",
        '{"x": 45, "y": 25}',
        "<loc0085><loc0128>",
        "<point>45 25</point>",
        "total 20 10 70 40",
        "20,10,70,40",
        '{"bbox": "125,183,437,333"}',
        '{"center_x": 45, "center_y": 25}',
    ],
)
def test_nothing_moves_if_the_text_has_coordinates_of_unknown_units(text):
    sample = question(marked(), text)
    draws = [augmenter("document")(sample, epoch, 0) for epoch in range(6)]
    for augmented in draws:
        np.testing.assert_allclose(find_mark(augmented.media[0]), CORNERS, atol=1.5)
    assert len({pixels(augmented)[0] for augmented in draws}) > 3
    assert augmenter("mirror")(sample, 0, 0) == sample


def test_nothing_moves_if_a_typed_box_may_be_on_any_of_several_pages():
    first, second = marked(mark=(90, 70, 140, 100)), marked()
    answer = with_units(Turn("assistant", (f"Page 2: {list(CORNERS)}",)), [first, second], "pixels")
    sample = Conversation((Turn("user", (first, second, "Where?")), answer))
    for epoch in range(6):
        augmented = augmenter("document")(sample, epoch, 0)
        box = augmented.turns[1].parts[1]
        np.testing.assert_allclose(box.coordinates, find_mark(augmented.media[1]), atol=2)


def test_amounts_and_dates_are_not_taken_for_coordinates():
    answer = '{"date": "Apr 6, 2023", "total": "1,234,567,890.00", "qty": 2}'
    sample = question(marked(), answer)
    assert find_mark(augmenter("mirror")(sample, 0, 0).media[0]) == (90, 10, 140, 40)


def test_nothing_moves_if_a_reward_may_read_coordinates_from_a_column(tmp_path):
    data = make_config(tmp_path, "objective=grpo", f"data.augment={__name__}.mirror").data
    sample = replace(question(marked(), ""), fields={"target": list(CORNERS)})
    assert Augmenter(data, 0)(sample, 0, 0) == sample
    assert augmenter("mirror")(sample, 0, 0) != sample


@pytest.mark.parametrize(
    ("name", "answer", "cause"),
    [
        ("fails", "a", r"raised AttributeError.*test_augment.py:\d+"),
        ("returns_an_array", "a", "must return a PIL image"),
        ("invert", "box", "an argument called boxes"),
        ("loses_a_box", "box", "a row for each of 1 box"),
    ],
)
def test_a_failing_function_makes_a_bad_sample(name, answer, cause):
    image = marked()
    sample = question(image, Box(image, CORNERS) if answer == "box" else answer)
    with pytest.raises(SampleError, match=cause):
        pixels(augmenter(name)(sample, 0, 0))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("documents", "Use document or photo"),
        ("nowhere.flip", "cannot be imported"),
        (f"{__name__}.CORNERS", "cannot be called"),
        (f"{__name__}.by_own_generator", "different images for one seed"),
    ],
)
def test_an_unusable_setting_is_an_error_before_training(tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        open_datasets(r.config_for(tmp_path, augment=name), r.encoder())


def test_evaluation_rejects_the_setting(tmp_path):
    with pytest.raises(UserError, match="does nothing"):
        make_config(tmp_path, "model.pretrained=run", "data.augment=photo", command="evaluate")


@pytest.mark.parametrize("is_embedded", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_augments_each_training_sample_and_epoch_anew(tmp_path, is_embedded, workers):
    file = r.image_bytes(r.noise(96, 96))  # too large to travel with a planned step
    (tmp_path / "a.png").write_bytes(file)
    source = base64.b64encode(file).decode() if is_embedded else "a.png"
    path = r.write_lines(tmp_path / "a.jsonl", [r.llava("q", "a", image=source)] * 2)

    def load(training=True, **data):
        """Returns the pixels of each image that the model would get, in two epochs."""
        config = r.config_for(tmp_path, path, shuffle=False, num_workers=workers, **data)
        config = replace(config, data=replace(config.data, val=config.data.train))
        dataset = open_datasets(config, r.encoder())[not training]
        placement = {"rank": 0, "ranks": 1, "pixel_shard": (0, 1)}
        loader = StepLoader(dataset, r.encoder(), config, **placement, training=training)
        packs = [pack for s in loader.steps(0, 2 * loader.per_epoch) for pack in s.decoded()]
        loader.close()
        return [picture.values.tobytes() for pack in packs for picture in pack.pictures]

    plain, augmented = load(), load(augment="document")
    assert len(plain) == 2  # the two samples share their image
    assert len(set(plain + augmented)) == 5
    assert load(augment="document", global_batch_size=1) == augmented
    assert load(augment="document", training=False) == plain
