"""Common image and video files are decoded correctly."""

import multiprocessing
import random
from pathlib import Path

import av
import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import pytest

from nemo_vlm.config.run import DataLimits
from nemo_vlm.data.conversation import SampleError
from nemo_vlm.data.media import videos
from nemo_vlm.data.media.decode import read_frames, read_image
from nemo_vlm.data.media.headers import read_image_header, read_video_header
from tests.support.records import frame_grey, image_bytes, noise, write_video

LIMITS = DataLimits(image_megapixels=250, record_mb=256, nesting=64)
NEAREST = PIL.Image.Resampling.NEAREST


def decoded(file):
    image = read_image_header(file, LIMITS)
    picture = read_image(image)
    assert (picture.mode, picture.size) == ("RGB", (image.width, image.height))
    return np.asarray(picture).astype(int)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF"])
def test_the_image_format_is_detected_whatever_the_extension(tmp_path, kind):
    path = tmp_path / "picture.jpg"
    path.write_bytes(image_bytes(noise(2048, 9), kind))
    np.testing.assert_array_equal(decoded(path), PIL.Image.open(path).convert("RGB"))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_exif_rotation_is_applied_once(tmp_path, kind):
    for orientation in range(1, 9):
        picture, exif = noise(12, 8), PIL.Image.Exif()
        stored = PIL.Image.open(path := _saved(tmp_path / "plain", picture, kind)).convert("RGB")
        exif[0x0112] = stored.getexif()[0x0112] = orientation
        _saved(path, picture, kind, exif=exif)
        np.testing.assert_array_equal(decoded(path), PIL.ImageOps.exif_transpose(stored))


def _saved(path, picture, kind, **options):
    picture.save(path, kind, **options)
    return path


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "GIF", "BMP"])
def test_a_header_is_read_without_decoding(monkeypatch, kind):
    file = image_bytes(noise(12, 8), kind)
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    assert read_image_header(file, LIMITS).width == 12


def palette_with_a_hole():
    picture = PIL.Image.new("P", (4, 4), 1)
    picture.putpalette([9, 9, 9, 0, 0, 0])
    picture.info["transparency"] = 1
    return picture


def flat(value, dtype):
    return PIL.Image.fromarray(np.full((4, 4), value, dtype))


@pytest.mark.parametrize(
    ("picture", "kind", "colour"),
    [
        (PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (PIL.Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "PNG", (255, 127, 127)),
        (PIL.Image.new("LA", (4, 4), (0, 0)), "PNG", (255, 255, 255)),
        (palette_with_a_hole(), "PNG", (255, 255, 255)),
        (palette_with_a_hole(), "GIF", (255, 255, 255)),
        (PIL.Image.new("1", (4, 4), 1), "TIFF", (255, 255, 255)),
        (PIL.Image.new("L", (4, 4), 77), "JPEG", (77, 77, 77)),
        (PIL.Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (flat(100 * 257, "<u2"), "PNG", (100, 100, 100)),
        (flat(100 * 257, ">u2"), "TIFF", (100, 100, 100)),
        (flat(0.2, "f4"), "TIFF", (51, 51, 51)),
    ],
)
def test_every_mode_becomes_rgb(picture, kind, colour):
    assert (decoded(image_bytes(picture, kind)) == colour).all()


def test_an_animation_gives_its_first_frame():
    red, blue = (PIL.Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    assert (
        decoded(image_bytes(red, "GIF", save_all=True, append_images=[blue])) == (255, 0, 0)
    ).all()


def test_a_tiffs_thumbnail_is_not_a_page():
    picture, thumbnail = noise(12, 8), noise(3, 2)
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    file = image_bytes(picture, "TIFF", save_all=True, append_images=[thumbnail])
    np.testing.assert_array_equal(decoded(file), picture)


def test_an_image_that_was_replaced_is_not_decoded_at_the_wrong_size(tmp_path):
    image = read_image_header(_saved(tmp_path / "a.png", noise(8, 8), "PNG"), LIMITS)
    noise(9, 8).save(image.file)
    with pytest.raises(SampleError, match="changed"):
        read_image(image)


def greys(video, indexes):
    frames = read_frames(video, indexes, (video.width, video.height), NEAREST)
    return [frame.getpixel((video.width // 2, video.height // 2))[0] for frame in frames]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((f"clip.{kind}", "libx264") for kind in ("mp4", "mkv", "ts", "h264", "avi")),
        ("clip.avi", "mpeg4"),
        ("clip.webm", "libvpx"),
    ],
)
def test_the_requested_video_frames_are_decoded(tmp_path, name, codec):
    path = write_video(tmp_path / name, range(0, 2400, 40), codec=codec)
    indexes = [0, 0, 3, 9, 10, 31, 32, 58, 59, 59]
    for file in (path, path.read_bytes()):
        video = read_video_header(file, LIMITS, 2)
        assert video.times == pytest.approx([n * 0.04 for n in range(60)])
        assert video.duration == pytest.approx(2.4, abs=0.04)
        assert greys(video, indexes) == pytest.approx([frame_grey(n) for n in indexes], abs=8)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
def test_times_are_real_at_a_variable_rate_and_start_at_zero(tmp_path, name):
    times = [0, 40, 80, 1000, 1010, 1020, 3000, 3500]
    video = read_video_header(write_video(tmp_path / name, [500 + t for t in times]), LIMITS, 2)
    assert video.times == pytest.approx([time / 1000 for time in times])
    assert greys(video, [2, 3, 7]) == pytest.approx([frame_grey(n) for n in (2, 3, 7)], abs=8)


@pytest.mark.parametrize(
    ("rotation", "size", "corner"),
    [(90, (48, 64), (4, 60)), (-90, (48, 64), (44, 4)), (180, (64, 48), (60, 44))],
)
def test_rotation_is_honoured(tmp_path, rotation, size, corner):
    """The display matrix turns counter-clockwise, and the white block starts at the top left."""
    video = read_video_header(
        write_video(tmp_path / "a.mp4", [0, 40], rotation=rotation), LIMITS, 2
    )
    assert (video.width, video.height) == size
    (frame,) = read_frames(video, [1], size, NEAREST)
    assert min(frame.getpixel(corner)) > 240


def test_a_long_video_is_decoded_by_seeking(tmp_path, monkeypatch):
    video = read_video_header(write_video(tmp_path / "a.mp4", range(0, 40_000, 40)), LIMITS, 2)
    frames, real_open = [], av.open

    class Counting:
        def __init__(self, *arguments, **options):
            self.clip = real_open(*arguments, **options)

        def __getattr__(self, name):
            return getattr(self.clip, name)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.clip.close()

        def decode(self, stream):
            return (frames.append(f.pts) or f for f in self.clip.decode(stream))

    monkeypatch.setattr(videos.av, "open", Counting)
    indexes = np.linspace(0, 999, 16).astype(int).tolist()
    assert greys(video, indexes) == pytest.approx([frame_grey(n) for n in indexes], abs=8)
    assert 16 <= len(frames) <= 16 * 10


def damaged(contents, generator):
    contents = bytearray(contents)
    for _ in range(generator.choice([1, 3, 20])):
        contents[generator.randrange(len(contents))] = generator.randrange(256)
    return bytes(contents[: generator.choice([None, generator.randrange(len(contents))])])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "mp4", "mkv"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_media_decode_or_are_a_bad_sample(tmp_path, kind):
    limits = DataLimits(image_megapixels=1, record_mb=1, nesting=1)
    if kind.islower():
        clean = Path(write_video(tmp_path / f"a.{kind}", range(0, 800, 40))).read_bytes()
    else:
        clean = image_bytes(noise(12, 8), kind)
    generator, refused = random.Random(kind), 0
    for _ in range(60):
        file = damaged(clean, generator)
        try:
            if kind.islower():
                video = read_video_header(file, limits, 2)
                assert len(greys(video, [0, len(video.times) - 1])) == 2
            else:
                image = read_image_header(file, limits)
                assert read_image(image).size == (image.width, image.height)
        except SampleError:
            refused += 1
    assert refused


def test_a_worker_decodes_video_after_its_parent_has(tmp_path):
    """Threads do not survive a fork, so a converter that has some would hang."""
    video = read_video_header(write_video(tmp_path / "a.mp4", [0, 40], size=(320, 240)), LIMITS, 2)
    av.VideoFrame(320, 240, "yuv420p").to_image(threads=2)
    greys(video, [0])
    worker = multiprocessing.get_context("fork").Process(target=greys, args=(video, [0, 1]))
    worker.start()
    worker.join(60)
    worker.kill()
    assert worker.exitcode == 0
