"""`zoom` shows the picture that the model was shown, with all the detail that its file has."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest

from nemo_vlm.config.run import DataLimits
from nemo_vlm.data.conversation import Augmentation, Image
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.data.media.decode import read_image
from nemo_vlm.data.media.pdfs import read_pdf_pages
from nemo_vlm.tools.results import as_parts
from nemo_vlm.tools.zoom import zoom
from tests.support.config import make_config
from tests.support.pdfs import pdf
from tests.support.samples import noise

LIMITS = DataLimits(image_megapixels=20, record_mb=1, nesting=1)
WHOLE = [0, 0, 1000, 1000]


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    return SampleEncoder(make_config(tmp_path_factory.mktemp("zoom"))).rules


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_a_photo_is_turned_upright_only_once(tmp_path, rules, suffix):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    read_image(noise(40, 24)).save(file := tmp_path / f"photo.{suffix}", exif=exif)
    photo = Image(file, 24, 40)
    for returned in zoom([photo], rules, box=WHOLE), [{"type": "image", "image": file}]:
        (shown,) = as_parts(returned, 10, LIMITS)
        assert np.array_equal(read_image(shown), read_image(photo))


def test_a_file_that_was_overwritten_is_read_again(tmp_path, rules):
    for picture in read_image(noise(8, 8)), PIL.Image.new("RGB", (8, 8), "red"):
        picture.save(file := tmp_path / "screen.png")
        assert np.array_equal(zoom([Image(file, 8, 8)], rules, box=WHOLE), picture)


def test_a_pdfs_page_is_rendered_at_300_dpi(rules):
    black_corner = pdf(["0 0 36 36 re f"], size=(144, 72))
    (page,) = read_pdf_pages(black_corner, None, 1, max_pixels=800)
    crop = np.asarray(zoom([page], rules, box=[0, 500, 500, 1000]))
    assert crop.shape == (150, 300, 3)
    assert crop[:, :150].max() == 0 and crop[:, 150:].min() == 255


def test_an_augmented_image_keeps_its_detail_and_its_geometry(rules):
    image = replace(noise(200, 200), augmentation=Augmentation("photo", (2,), max_pixels=400))
    shown, crop = read_image(image), zoom([image], rules, box=WHOLE)
    assert np.diff(np.asarray(crop, float), axis=1).std() > 10
    assert np.abs(np.subtract(*(p.resize((4, 4)) for p in (shown, crop)), dtype=int)).max() < 10


def slow_tint(image):
    time.sleep(0.02)
    return PIL.Image.new("RGB", image.size, (random.randrange(256),) * 3)


def test_concurrent_calls_see_the_augmentation_that_the_model_saw(rules):
    images = [
        replace(noise(8, 8), augmentation=Augmentation(f"{__name__}.slow_tint", (seed,), 64))
        for seed in range(3)
    ]
    with ThreadPoolExecutor() as pool:
        crops = list(pool.map(lambda image: zoom([image], rules, box=WHOLE), images))
    assert crops == list(map(read_image, images))
