"""Blank images give a sample's tokens without the cost of processing pixels."""

import io

import numpy as np
import pytest

from nemo_vlm.data.conversation import Conversation, Image, Turn
from nemo_vlm.data.encoding.encoder import open_encoder
from nemo_vlm.resolve import load_config
from tests.support.architectures.samples import random_image
from tests.support.plain_loop import Example, PlainLoop


@pytest.mark.slow
@pytest.mark.torchvision
def test_encoding_a_sample_resizes_no_real_pixels(tiny, monkeypatch):
    from torchvision.transforms.v2 import functional

    def resize(pixels, *args, original=functional.resize, **kwargs):
        devices.add(pixels.device.type)
        return original(pixels, *args, **kwargs)

    folder, picture, devices = tiny("internvl"), random_image(0, 40, 90), set()
    expected = PlainLoop("internvl", folder).prompt(Example("What?", "", (picture,)))["input_ids"]
    picture.save(file := io.BytesIO(), "PNG")
    question = Conversation((Turn("user", (Image(file.getvalue(), *picture.size), "What?")),))
    monkeypatch.setattr(functional, "resize", resize)
    encoder = open_encoder(load_config(["model=auto", f"model.pretrained={folder}"]))
    np.testing.assert_array_equal(encoder.prompt(question).tokens, expected[0])
    assert devices == {"meta"}
