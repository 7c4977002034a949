"""Images and videos are decoded as a viewer shows them, or rejected with the cause."""

import io
import random
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import PIL.Image
import PIL.ImageOps
import PIL.PngImagePlugin
import pytest

from nemo_vlm.config.run import DataLimits
from nemo_vlm.data.conversation import SampleError
from nemo_vlm.data.media import bit_depth, decode
from nemo_vlm.data.media.headers import read_image_header, read_video_header
from tests.support.records import image_bytes, load, noise, write_tar

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin", "ignore:::PIL.Image")

LIMITS = DataLimits(image_megapixels=1, record_mb=256, nesting=64)
RGB = np.asarray(noise(32, 16))
GREY = RGB[..., 0]
RGB_16, GREY_16 = RGB.astype("u2") * 257, GREY.astype("u2") * 257
QUARTERS = np.kron([[0, 1], [2, 3]], np.ones((32, 48), int))
COLOURS = np.array([(220, 30, 30), (30, 200, 30), (30, 30, 220), (128, 128, 128)], np.uint8)


def decoded(file):
    image = read_image_header(file, LIMITS)
    picture = decode.read_image(image)
    assert (picture.mode, picture.size) == ("RGB", (image.width, image.height))
    return np.asarray(picture).astype(int)


def tiff(values, **options):
    import tifffile

    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def png(values):
    import imagecodecs

    return bytes(imagecodecs.png_encode(values))


def as_rgb(values, mode=None):
    picture = PIL.Image.frombytes(mode, (32, 16), values) if mode else PIL.Image.fromarray(values)
    white = PIL.Image.new("RGBA", picture.size, "white")
    return np.asarray(PIL.Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB"))


RGBA = np.dstack([RGB, GREY[::-1]])
DEEP = {
    "planar": (np.moveaxis(RGB_16, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
    "big-endian tiles": (RGB_16, {"byteorder": ">", "tile": (16, 16), "bigtiff": True}, RGB),
    "lzw": (GREY_16, {"compression": "lzw", "predictor": True}, GREY),
    "min-is-white": (65535 - GREY_16, {"photometric": "miniswhite"}, GREY),
    "half floats": ((GREY / 255).astype("f2"), {}, GREY),
    "doubles": (GREY / 255, {"compression": "zlib", "predictor": True}, GREY),
    "float colours": ((RGB / 255).astype("f4"), {"photometric": "rgb"}, RGB),
    "alpha": (RGBA.astype("u2") * 257, {"extrasamples": ["unassalpha"]}, RGBA),
    "opaque alpha": (np.dstack([RGB_16, GREY_16 | 65535]), {"extrasamples": ["assocalpha"]}, RGB),
    "infrared": (RGBA.astype("u2") * 257, {"extrasamples": ["unspecified"]}, RGB),
    "cmyk": (RGBA.astype("u2") * 257, {"photometric": "separated"}, as_rgb(RGBA.data, "CMYK")),
    "turned": (GREY_16, {"extratags": [(274, "H", 1, 6)]}, np.rot90(GREY, -1)),
}


@pytest.mark.parametrize("name", DEEP)
def test_a_high_bit_depth_tiff_decodes_like_the_eight_bit_image(monkeypatch, name):
    monkeypatch.setattr(bit_depth, "_STRIP_PIXELS", 100)
    values, options, twin = DEEP[name]
    np.testing.assert_array_equal(decoded(tiff(values, **options)), as_rgb(twin))


@pytest.mark.parametrize(
    ("write", "values"),
    [
        (png, np.array([100, 1200, 2500, 4000], "u2")),
        (tiff, np.array([29_000, 29_200, 29_500, 29_900], "u2")),
        (tiff, np.array([-1000, -100, 300, 900], "i2")),
        (tiff, np.array([-100, -30, 30, 100], "i1")),
        (tiff, np.array([-32768, 100, 200, 300], "i2")),
        (tiff, np.array([-9999, 0.3, 0.5, 0.9], "f4")),
        (tiff, np.array([np.finfo("f4").min, 210, 220, 230], "f4")),
        (tiff, np.array([np.nan, 0.3, 0.6, np.inf], "f4")),
        (tiff, np.array([0.1, 0.5, 0.8, 9.97e36], "f4")),
        (tiff, np.array([1e-6, 2e-6, 3e-6, 4e-6])),
    ],
)
def test_a_narrow_range_of_values_is_stretched(caplog, write, values):
    greys = decoded(write(values[QUARTERS]))[::32, ::48, 0].ravel()
    assert np.diff(greys).min() >= 16
    assert np.ptp(greys) >= 160
    assert not caplog.text


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (np.zeros((8, 8, 13), "u2"), {"planarconfig": "contig"}, "13 bands"),
        (np.zeros((8, 8), "c8"), {}, "complex64 values"),
        (np.zeros((8, 8, 3), "u2"), {"photometric": "cielab"}, "CIELAB values"),
        (np.zeros((2, 16, 16)), {"volumetric": True, "tile": (16, 16)}, "a volume of 2 slices"),
        (np.zeros((8, 8)), {"tile": (1024, 1024), "compression": "zlib"}, "megapixels"),
    ],
)
def test_an_unsupported_tiff_is_rejected_with_its_cause(values, options, cause):
    with pytest.raises(SampleError, match=cause):
        read_image_header(tiff(values, **options), LIMITS)


def test_a_png_with_megabytes_of_metadata_is_read():
    text = PIL.PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "<rdf:li/>" * 500_000, zip=True)
    file = image_bytes(noise(32, 16), pnginfo=text)
    np.testing.assert_array_equal(decoded(file), RGB)


def heic(picture, orientation=1):
    import pillow_heif

    file, exif = io.BytesIO(), PIL.Image.Exif()
    exif[274] = orientation
    pillow_heif.from_pillow(picture).save(file, quality=-1, chroma=444, exif=exif.tobytes())
    return file.getvalue()


@pytest.mark.parametrize("orientation", [1, 2, 6])
def test_heic_is_read_and_rotated_once(tmp_path, orientation):
    picture = PIL.Image.fromarray(COLOURS[QUARTERS])
    members = {"0.HEIC": heic(picture, orientation), "0.txt": b"a"}
    (image,) = load(write_tar(tmp_path / "a.tar", members))[0].media
    picture.getexif()[274] = orientation
    np.testing.assert_allclose(decoded(image.file), PIL.ImageOps.exif_transpose(picture), atol=3)


@pytest.mark.parametrize("write", [lambda: tiff(RGB_16), lambda: heic(noise(64, 64))])
def test_a_damaged_tiff_or_heic_decodes_or_is_a_bad_sample(write):
    clean, generator, refused = write(), random.Random(0), 0
    for _ in range(100):
        file = bytearray(clean)
        for _ in range(3):
            file[generator.randrange(400)] = generator.randrange(256)
        try:
            decoded(bytes(file))
        except SampleError:
            refused += 1
    assert 0 < refused < 100


def logo(colour):
    picture = PIL.Image.new("RGBA", (200, 200))
    picture.paste(colour, (101, 101, 104, 104))
    return image_bytes(picture)


@pytest.mark.parametrize(
    ("write", "warning"),
    [
        (lambda: logo("white"), "on white"),
        (lambda: logo("black"), None),
        (lambda: png(RGB.astype("u2") * 16), "in 8 bits"),
        (lambda: tiff(np.full((8, 8), np.nan)), "in 8 bits"),
        (lambda: image_bytes(PIL.Image.new("RGBA", (8, 8), "red")), None),
    ],
)
def test_an_image_that_ends_up_blank_gets_one_warning(
    tmp_path, caplog, monkeypatch, write, warning
):
    monkeypatch.setattr(decode, "_warned_blank_images", set())
    (path := tmp_path / "picture").write_bytes(write())
    decoded(path), decoded(path)
    assert len(caplog.messages) == bool(warning)
    assert all(f"({path}) is blank or nearly so {warning}" in text for text in caplog.messages)


@pytest.mark.parametrize("block_pixels", [1, 2**29])
def test_transparency_goes_on_white_in_strips(monkeypatch, block_pixels):
    monkeypatch.setattr(decode, "_BLOCK_PIXELS", block_pixels)
    monkeypatch.setattr(bit_depth, "_STRIP_PIXELS", 100)
    values = RGBA.copy()
    values[:7, :, 3] = 255
    np.testing.assert_array_equal(decoded(image_bytes(PIL.Image.fromarray(values))), as_rgb(values))


def test_a_transparent_image_is_not_copied():
    file = image_bytes(PIL.Image.new("RGBA", (3000, 3000), (9, 9, 9, 200)))
    picture = decode.read_image(read_image_header(file, replace(LIMITS, image_megapixels=9)))
    assert picture.readonly  # Pillow marks an image that shares its memory as read-only


def test_a_16_bit_pngs_transparent_value_becomes_white():
    file = image_bytes(PIL.Image.fromarray(GREY_16), transparency=int(GREY_16[0, 0]))
    np.testing.assert_array_equal(decoded(file)[..., 0], np.where(GREY[0, 0] == GREY, 255, GREY))


def test_ordinary_images_load_no_other_library(tmp_path):
    script = """
import sys, PIL.Image
from pathlib import Path
from nemo_vlm.config.run import DataLimits
from nemo_vlm.data import readers
from nemo_vlm.data.media import decode, headers
limits = DataLimits(image_megapixels=1, record_mb=1, nesting=1)
for name in "a.jpg", "a.png", "a.tif":
    PIL.Image.new("RGB", (8, 8)).save(path := Path(sys.argv[1], name))
    decode.read_image(headers.read_image_header(path, limits))
assert not {"chardetng_py", "imagecodecs", "pillow_heif", "tifffile"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def clip(path, aspect=1, **display):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=25)
        stream.width, stream.height = 96, 64
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        if display:
            stream.set_display_rotation(**display)
        file.mux(stream.encode(av.VideoFrame.from_ndarray(COLOURS[QUARTERS], format="rgb24")))
        file.mux(stream.encode())
    video = read_video_header(path, LIMITS, 2)
    (frame,) = decode.read_frames(video, [0], (video.width, video.height), 0)
    return np.asarray(frame).astype(int)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_video_is_rotated_and_mirrored_by_its_display_matrix(tmp_path, degrees, mirrored):
    """PyAV writes a counter-clockwise turn, and then the mirror."""
    expected = np.rot90(COLOURS[QUARTERS], degrees // 90)[:, :: -1 if mirrored else 1]
    frame = clip(tmp_path / "a.mp4", degrees=degrees, hflip=mirrored)
    np.testing.assert_allclose(frame[8::16, 8::16], expected[8::16, 8::16], atol=12)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_videos_pixels_are_made_square(tmp_path, name):
    assert clip(tmp_path / name, Fraction(4, 3)).shape == (64, 128, 3)
    assert clip(tmp_path / name, Fraction(1, 2), degrees=90).shape == (48, 64, 3)
