"""PDFs and multi-page TIFFs give their pages as images."""

import base64
import io
import json
import multiprocessing
import os
import random
import signal
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import PIL.Image
import PIL.ImageOps
import psutil
import pytest
import tifffile

from nemo_vlm.config.run import DataLimits
from nemo_vlm.data.conversation import Box, SampleError
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.data.formats.reader import RecordReader
from nemo_vlm.data.formats.writer import as_record
from nemo_vlm.data.media import pdfs
from nemo_vlm.data.media.decode import read_image
from nemo_vlm.data.media.files import MediaFiles
from nemo_vlm.data.media.headers import read_pages
from nemo_vlm.data.media.pages import PageSelection
from nemo_vlm.generation.api import build_question
from tests.support import records as r
from tests.support.layouts import tiny_config
from tests.support.pdfs import endless, grey_pages, pdf, scan

LIMITS = DataLimits(image_megapixels=250, record_mb=256, nesting=64, pages=8)
BUDGET = 40_000
SMALL = (12, 8)  # in points, so that the tiny model has room for several pages


def grey_tiff(count):
    first, *rest = (PIL.Image.new("L", (20 + n, 20), 10 * n) for n in range(1, count + 1))
    return r.image_bytes(first, "TIFF", save_all=True, append_images=rest)


def shown(images):
    """Returns which page of `grey_pages` or `grey_tiff` each image's pixels are."""
    return [round(np.median(read_image(image)) / 10) for image in images]


def only_page(file, max_pixels=BUDGET):
    (page,) = read_pages(file, LIMITS, None, max_pixels)
    return np.asarray(read_image(page)).astype(int)


@pytest.fixture
def read(tmp_path):
    """Returns a function that reads a record, beside a PDF and a TIFF of five pages."""
    (tmp_path / "a.pdf").write_bytes(grey_pages(5, SMALL))
    (tmp_path / "a.tif").write_bytes(grey_tiff(5))
    PIL.Image.new("L", (9, 9), 200).save(tmp_path / "a.png")

    def read(record, **settings):
        data = r.config_for(tmp_path, limits={"pages": 8}, **settings).data
        texts = {} if "messages" in record else {"question": "q", "answer": "a"}
        return RecordReader(data, MediaFiles(data), str(tmp_path)).read(texts | record)

    return read


@pytest.mark.parametrize("name", ["a.pdf", "a.tif"])
@pytest.mark.parametrize(
    ("fragment", "keys", "expected"),
    [
        ("", {}, [1, 2, 3, 4, 5]),
        ("", {"pages": ""}, [1, 2, 3, 4, 5]),
        ("", {"page": 5}, [5]),
        ("", {"page": "2.0"}, [2]),
        ("", {"pages": 2}, [2]),
        ("", {"pages": [5]}, [5]),
        ("", {"Pages": "4, 1–2"}, [4, 1, 2]),
        ("", {"pages": ["2-3", 5]}, [2, 3, 5]),
        ("#page=2-3,1", {}, [2, 3, 1]),
    ],
)
def test_a_document_gives_all_its_pages_or_those_named(read, name, fragment, keys, expected):
    part = {"type": "image", "image": name + fragment}
    for record in (
        {"image": name + fragment, **keys},
        {"file_name": name + fragment, **keys},
        r.messages([part | keys, "q"], "a"),
        r.messages([part, "q"], "a", **keys),
    ):
        conversation = read(record)
        assert shown(conversation.media) == expected
        assert not conversation.unread


@pytest.mark.parametrize("name", ["a.pdf", "a.tif"])
@pytest.mark.parametrize(
    ("pages", "cause"),
    [
        ("0-1", "count from 1"),
        ("3-2", "count from 1"),
        ("first", "count from 1"),
        ("2-Jan", "count from 1"),  # what a spreadsheet makes of 1-2
        (6, "no page 6 in a file of 5"),
        ("1-999999999", "more than 8 pages"),
        (5, "may be the number of pages"),
    ],
)
def test_wrong_page_numbers_make_a_bad_sample(read, name, pages, cause):
    with pytest.raises(SampleError, match=cause):
        read({"image": name, "pages": pages})


def test_a_page_key_beside_a_plain_image_stays_unread(read):
    assert read({"image": "a.png", "page": "iv"}).unread == {"page": "iv"}
    assert shown(read({"image": "a.png#page=1"}).media) == [20]
    with pytest.raises(SampleError, match="no page 2"):
        read({"image": "a.png#page=2"})


@pytest.mark.parametrize(
    "question",
    [
        "x<image>y<image>",
        "x<image1>y<image2>",
        ["x", {"type": "image"}, "y", {"type": "image"}],
    ],
)
def test_one_tag_takes_all_the_pages_of_a_file(read, question):
    conversation = read(r.messages(question, "a", images=["a.pdf#page=2-3", "a.png"]))
    assert r.transcript(conversation)[0] == "user: x[image 50x33][image 50x33]y[image 9x9]"
    assert shown(conversation.media) == [2, 3, 20]


def test_a_parts_pixel_limit_applies_to_every_page(read):
    pages = read(r.messages([{"type": "image", "image": "a.pdf", "max_pixels": 99}], "a")).media
    assert [page.settings.max_pixels for page in pages] == [99] * 5


def test_a_document_is_not_a_videos_frame(read):
    with pytest.raises(SampleError, match="not a document"):
        read({"videos": [["a.png", "a.tif"]]})


def test_ask_takes_documents(read, tmp_path):
    data = r.config_for(tmp_path, media_root=str(tmp_path)).data
    files = ["a.pdf#page=4", grey_tiff(2), grey_pages(1)]
    assert shown(build_question("q", files, None, data).media) == [4, 1, 2, 1]


def test_embedded_and_archived_pdfs_are_read(tmp_path):
    file, texts = grey_pages(2, SMALL), {"question": "q", "answer": "a"}
    text = base64.b64encode(file).decode()
    sources = [text, f"data:application/pdf;base64,{text}#page=2"]
    lines = r.load(r.write_lines(tmp_path / "a.jsonl", [texts | {"pdf": s} for s in sources]))
    assert [shown(lines[n].media) for n in range(2)] == [[1, 2], [2]]

    record, png = json.dumps(texts).encode(), r.image_bytes(PIL.Image.new("L", (9, 9), 200))
    members = {"0.json": record, "0.pdf": file, "1.json": record, "1.pdf": file, "1.png": png}
    shard = r.load(r.write_tar(tmp_path / "a.tar", members))
    assert [shown(shard[n].media) for n in range(2)] == [[1, 2], [20]]


def test_a_documents_pages_fall_on_one_side_of_the_validation_split(read):
    assert len({read({"image": f"a.pdf{page}"}).split_key for page in ("", "#page=2")}) == 1


@pytest.mark.parametrize("max_pixels", [BUDGET, 10 * BUDGET])
@pytest.mark.parametrize("form", ["objects", "typed"])
def test_a_box_in_points_covers_its_mark_at_any_resolution(read, tmp_path, max_pixels, form):
    (tmp_path / "b.pdf").write_bytes(pdf(["100 642 200 150 re f"]))  # PDF counts from the bottom
    record = {"image": "b.pdf", "question": "Where is it?", "answer": "[100, 50, 300, 200]"}
    if form == "objects":
        record |= {"answer": "<bbox>", "objects": {"bbox": [[100, 50, 300, 200]]}}
    conversation = read(record, max_pixels=max_pixels, box_units="pixels")
    (box,) = conversation.turns[-1].parts
    assert isinstance(box, Box)
    mark = PIL.ImageOps.invert(read_image(box.image)).getbbox()
    np.testing.assert_allclose(box.coordinates, mark, atol=1)
    assert as_record(conversation, tmp_path)["objects"]["bbox"] == [(100, 50, 300, 200)]


def test_a_typed_box_on_a_page_needs_units_where_the_model_counts_in_pixels(read, tmp_path):
    (tmp_path / "b.pdf").write_bytes(grey_pages(1))
    config = tiny_config(tmp_path, "qwen2_5_vl", f"data.max_pixels={BUDGET}")
    record = {"image": "b.pdf", "question": "Where is it?", "answer": "[10, 5, 30, 20]"}
    with pytest.raises(SampleError, match="box_units"):
        SampleEncoder(config).measure(read(record, max_pixels=BUDGET))


def test_pages_are_written_as_one_part_and_read_back(read, tmp_path):
    conversation = read({"images": ["a.pdf#page=5,2", "a.tif#page=5", "a.png", "a.pdf"]})
    record = json.loads(json.dumps(as_record(conversation, tmp_path)))
    assert record["messages"][0]["content"][0] == {
        "type": "image",
        "image": "a.pdf",
        "pages": [5, 2],
    }
    assert read(record) == conversation


@pytest.mark.parametrize(
    ("size", "max_pixels", "expected"),
    [
        ((595, 842), 1_003_520, (842, 1191)),
        ((72, 144), 1_003_520, (300, 600)),  # at most 300 dpi
        ((14_400, 14_400), 512**2, (512, 512)),
        ((10**8, 10**8), None, (2048, 2048)),
        ((10**9, 1), BUDGET, (BUDGET, 1)),
    ],
)
def test_a_page_of_any_size_is_rendered_within_the_pixel_budget(size, max_pixels, expected):
    assert only_page(pdf([""], size), max_pixels).shape == (*expected[::-1], 3)


def test_a_scan_has_the_pixels_that_pillow_reads_from_its_jpeg():
    picture = r.noise(8, 8).resize((96, 64), PIL.Image.Resampling.BICUBIC)
    jpeg = PIL.Image.open(io.BytesIO(r.image_bytes(picture, "JPEG", quality=90)))
    rendered = only_page(r.image_bytes(picture, "PDF", quality=90), 96 * 64)
    np.testing.assert_allclose(rendered, jpeg, atol=1)


def test_a_page_is_cropped_and_rotated_as_in_a_viewer():
    file = pdf(["1 0 0 rg 0 0 50 50 re f"], page="/CropBox[0 0 200 100]/Rotate 90")
    pixels = only_page(file, 100 * 200)
    assert pixels.shape == (200, 100, 3)
    assert (pixels[:50, :50] == (255, 0, 0)).all() and (pixels[50:] == 255).all()


def test_a_filled_form_field_is_shown():
    def form(value):
        field = f"<</Subtype/Widget/FT/Tx/T(a)/V({value})/Rect[10 10 190 90]/F 4/DA(/F 60 Tf 0 g)>>"
        font = "/DR<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
        catalog = f"/AcroForm<</Fields[3 0 R]/NeedAppearances true{font}>>"
        return only_page(
            pdf([""], (200, 100), page="/Annots[3 0 R]", objects=[field], catalog=catalog)
        )

    assert form("").min() == 255
    assert (form("42.00") < 128).mean() > 0.02


def test_junk_before_the_header_is_skipped_whatever_the_extension(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"\xef\xbb\xbf\r\n" + grey_pages(2))
    assert shown(read_pages(tmp_path / "a.jpg", LIMITS, None, BUDGET)) == [1, 2]


_KEYS = f"/O<{'ab' * 32}>/U<{'cd' * 32}>"
_BROKEN_JPEG = b"/Subtype/Image/Width 9/Height 9/ColorSpace/DeviceGray/BitsPerComponent 8"
BAD_PDFS = {
    "encrypted": pdf(
        [""],
        objects=[f"<</Filter/Standard/V 1/R 2/P -4{_KEYS}>>"],
        trailer="/Encrypt 3 0 R/ID[<00><00>]",
    ),
    "corrupt PDF: Failed to load": grey_pages(3)[:200],
    "corrupt PDF": pdf([]),
    "corrupt PDF: .*image": scan(
        b"<<%b/Filter/DCTDecode/Length 4>>stream\njunk\nendstream" % _BROKEN_JPEG
    ),
    "XFA form": pdf([""], catalog="/AcroForm<</Fields[]/XFA[]>>/NeedsRendering true"),
}


@pytest.mark.parametrize("cause", BAD_PDFS)
def test_an_unreadable_pdf_is_a_bad_sample(cause):
    with pytest.raises(SampleError, match=cause):
        only_page(BAD_PDFS[cause])
    assert only_page(grey_pages(1)).max() == 10


@pytest.mark.slow
@pytest.mark.parametrize("clean", [grey_pages(3), grey_tiff(3)], ids=["PDF", "TIFF"])
def test_a_damaged_document_decodes_or_is_a_bad_sample(clean):
    generator, refused = random.Random(0), 0
    for _ in range(25):
        file = bytearray(clean)
        for _ in range(6):
            file[generator.randrange(len(file))] = generator.randrange(256)
        try:
            for page in read_pages(bytes(file), replace(LIMITS, image_megapixels=1), None, BUDGET):
                assert read_image(page).size == (page.width, page.height)
        except SampleError:
            refused += 1
    assert 0 < refused < 25


@pytest.mark.parametrize("write", [grey_pages, grey_tiff])
def test_a_long_document_is_rejected_unless_the_record_names_few_pages(write):
    file = write(12)
    with pytest.raises(SampleError, match=r"more than 8 pages.*data.limits.pages"):
        read_pages(file, LIMITS)
    assert shown(read_pages(file, LIMITS, PageSelection("11-12"), BUDGET)) == [11, 12]


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "value"), [("MAX_SECONDS", 0.1), ("MAX_BYTES", 10**8)])
def test_an_endless_page_is_stopped_at_either_limit(monkeypatch, limit, value):
    monkeypatch.setattr(pdfs, "_idle", defaultdict(list))
    monkeypatch.setattr(pdfs, limit, value)
    with pytest.raises(SampleError, match=r"takes more than .*\b0\.1 "):
        only_page(endless())
    assert only_page(grey_pages(1)).max() == 10


def test_a_pdf_that_was_replaced_is_not_rendered_at_the_wrong_size(tmp_path):
    (tmp_path / "a.pdf").write_bytes(grey_pages(1))
    (page,) = read_pages(tmp_path / "a.pdf", LIMITS)
    page.file.write_bytes(grey_pages(1, SMALL))
    with pytest.raises(SampleError, match="changed"):
        read_image(page)


def test_a_signal_to_the_pdf_process_loses_no_page(monkeypatch):
    monkeypatch.setattr(pdfs, "_idle", defaultdict(list))
    others = psutil.Process().children()
    pages = read_pages(grey_pages(2), LIMITS, None, BUDGET)
    (child,) = (child for child in psutil.Process().children() if child not in others)
    child.send_signal(signal.SIGTERM)
    assert shown(pages) == [1, 2] and child.is_running()
    child.kill()
    assert shown(pages) == [1, 2]


@pytest.mark.slow
def test_threads_and_forked_workers_each_get_their_own_pages():
    pages = read_pages(grey_pages(4), LIMITS, None, BUDGET)

    def stays_right(page):
        return shown([page] * 30) == [page.page] * 30

    worker = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(not stays_right(pages[0]))
    )
    worker.start()
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(stays_right, pages[1:]))
    worker.join(60)
    assert worker.exitcode == 0


def test_a_tiffs_pages_may_differ_in_depth_and_orientation_and_have_thumbnails():
    file, colour = io.BytesIO(), np.asarray(r.noise(12, 8))
    with tifffile.TiffWriter(file) as tiff:
        tiff.write(colour, metadata=None)
        tiff.write(colour[:2, :3], subfiletype=1, metadata=None)
        tiff.write(colour.astype("u2") * 257, metadata=None)
        tiff.write(colour, extratags=[(274, "H", 1, 6)], metadata=None)
        tiff.write(colour[..., 0] > 127, photometric="minisblack", metadata=None)
    bilevel = (colour[..., [0, 0, 0]] > 127) * 255
    pages = read_pages(file.getvalue(), LIMITS)
    for page, expected in zip(pages, [colour, colour, np.rot90(colour, -1), bilevel], strict=True):
        assert (page.height, page.width) == expected.shape[:2]
        np.testing.assert_array_equal(read_image(page), expected)


def test_a_tiffs_later_page_is_held_to_the_pixel_limit():
    huge = PIL.Image.new("1", (2000, 2000))
    file = r.image_bytes(r.noise(8, 8), "TIFF", save_all=True, append_images=[huge])
    with pytest.raises(SampleError, match="megapixels"):
        read_pages(file, replace(LIMITS, image_megapixels=1))
