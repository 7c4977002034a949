import base64
import io
import json
from html.parser import HTMLParser

import numpy as np
import PIL.Image
import pytest
import torch

from tests.support import records as r
from tests.support.commands import run_command
from tests.support.records import llava, messages, write_lines


def check(folder, *overrides):
    places = [f"{key}={folder / key}" for key in ("cache_dir", "run_dir", "report")]
    result = run_command("check-data", "data.seq_length=200", *places, *overrides)
    assert "Traceback" not in result.err
    return result, json.loads((folder / "report").read_text())


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.images, self.text, self.marked = set(), [], "", []
        self._in_mark = False
        self.feed((folder / "run_dir" / "check-data.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._in_mark = tag == "mark"
        self.images += [value for name, value in attributes if name in ("src", "href")]

    def handle_endtag(self, tag):
        self._in_mark = False

    def handle_data(self, text):
        self.text += text
        self.marked += [text] * self._in_mark


def test_exactly_the_bad_lines_are_reported(tmp_path):
    r.write_examples(tmp_path)
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.png").write_text("not found")
    (tmp_path / "cut.jpg").write_bytes(r.image_bytes(r.noise(64, 64), "JPEG")[:1500])
    (tmp_path / "cut.mp4").write_bytes(
        r.write_video(tmp_path / "a.mp4", [0, 40]).read_bytes()[:900]
    )
    good = llava("<image>q", "a", image="a.png")
    bad = {
        "broken JSON": '{"conversations": [',
        "no assistant turn": {"messages": [{"role": "user", "content": "q"}]},
        "an answer is empty": llava("q", " "),
        "unknown role 'robot'": {"messages": [{"role": "robot", "content": "q"}]},
        "2 <image> tag(s) for 1 image(s)": llava("<image><image>", "a", image="a.png"),
        "1 <image> tag(s) for 2 image(s)": llava("<image>", "a", image=["a.png", "b.png"]),
        "names no image": llava("<image>", "a"),
        "1 image part(s) to fill for 0": messages([{"type": "image"}], "a"),
        "missing file": llava("q", "a", image="absent.png"),
        "empty image file": llava("q", "a", image="empty.png"),
        "not an image": llava("q", "a", image="text.png"),
        "truncated": llava("q", "a", image="cut.jpg"),  # only decoding finds this one
        "corrupt video": llava("q", "a", video="cut.mp4"),
        "download the files first": llava("q", "a", image="https://example.invalid/a.png"),
        "data.seq_length=200": llava("q" * 300, "a"),
    }
    lines = [x if isinstance(x, str) else json.dumps(x) for v in bad.values() for x in (good, v)]
    path = tmp_path / "a.jsonl"
    path.write_text("\n" + "\n".join(lines))

    result, report = check(tmp_path, f"data.train={path}")
    assert result.code == 1
    assert (report["records"], report["usable"], report["overlong"]) == (30, 15, 1)
    assert [(p["file"], p["line"]) for p in report["problems"]] == [
        (str(path), line) for line in range(3, 32, 2)
    ]
    for problem, words in zip(report["problems"], bad, strict=True):
        assert words in problem["cause"]
        assert f"{path}:{problem['line']}: {problem['cause']}" in result.out


def test_good_data_passes_and_reports_statistics(tmp_path):
    r.write_examples(tmp_path)
    train = r.write_form(tmp_path, "flat", "table.csv")
    val = r.write_form(tmp_path, "finevision", "rows.parquet")
    result, report = check(tmp_path, f"data.train={train}", f"data.val={val}", "data.packing=false")
    assert (result.code, report["records"], report["usable"], report["problems"]) == (0, 6, 6, [])
    lengths = [len(r.encoder().encode(conversation)) for conversation in r.load(train)]
    tokens, widths = (report["distributions"][name] for name in ("tokens", "image_width"))
    assert (tokens["min"], tokens["max"]) == (min(lengths), max(lengths))
    assert (widths["min"], widths["median"], widths["max"]) == (40, 48, 56)
    assert report["packing"]["packs_per_step"] == 3
    assert report["packing"]["fullness"] == pytest.approx(np.mean(lengths) / 200, abs=1e-4)


def test_truncated_samples_count_as_overlong_but_not_as_bad(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [llava("q", "a"), llava("q", "a" * 300)])
    result, report = check(tmp_path, f"data.train={path}", "data.truncate=true")
    assert (result.code, report["usable"], report["overlong"]) == (0, 2, 1)


def test_answers_that_training_would_reject_as_one_item_lists_fail_the_check(tmp_path):
    r.noise(8, 8).save(tmp_path / "a.png")
    write_lines(tmp_path / "a.jsonl", [{"image": "a.png", "question": "q", "label": ["14"]}])
    result, _ = check(tmp_path, f"data.train={tmp_path}/a.jsonl", "data.columns.answer=label")
    assert result.code == 1 and "Training cannot start" in result.out
    assert "data.columns.answers=label" in result.out


def test_whole_files_that_fail_are_reported_together(tmp_path):
    records = [llava("q", "a", image=f"{n}.png") for n in range(50)]
    write_lines(tmp_path / "a.jsonl", records)
    (tmp_path / "b.parquet").write_bytes(b"PAR1 and no more")
    result, report = check(tmp_path, f"data.train={tmp_path}")
    assert (result.code, report["usable"], len(report["problems"])) == (1, 0, 51)
    assert "b.parquet:1: it is damaged" in result.out
    assert result.out.count("data.media_root") == 1
    assert len(result.out.splitlines()) < 15


def test_users_text_stays_text_and_the_answer_is_highlighted(tmp_path):
    typed = '</div><script>alert(1)</script><img src="x"> &amp; {{ 7*7 }}'
    records = [llava(typed, f"<b>{typed}"), llava("q", "a", image="<iframe>\x1b[2J.png")]
    write_lines(tmp_path / "<i>.jsonl", records)
    result, _ = check(tmp_path, f"data.train={tmp_path}")
    page = Page(tmp_path)
    assert page.tags.isdisjoint({"script", "img", "b", "i", "iframe"})
    assert f"user\n{typed}<|im_end|>" in page.text
    assert "<i>.jsonl" in page.text and "<iframe>" in page.text
    assert page.marked == ["highlighted", f"<b>{typed}<|im_end|>"]
    assert "\x1b" not in result.out


def test_the_page_shows_the_resized_image_with_its_box(tmp_path):
    PIL.Image.new("RGB", (320, 160), "black").save(tmp_path / "a.png")
    record = messages("<image>q", "<bbox>", images=["a.png"], objects={"bbox": [[80, 20, 240, 80]]})
    check(tmp_path, f"data.train={write_lines(tmp_path / 'a.jsonl', [record])}")
    (uri,) = Page(tmp_path).images
    picture = PIL.Image.open(
        io.BytesIO(base64.b64decode(uri.removeprefix("data:image/png;base64,")))
    )
    assert picture.size == (32, 32)
    assert picture.getbbox() == (8, 4, 25, 17)


def shift_right(image, boxes):
    return image, boxes + np.array([40, 0, 40, 0])


def test_the_page_shows_augmented_training_images_with_their_moved_boxes(tmp_path):
    PIL.Image.new("RGB", (320, 160), "black").save(tmp_path / "a.png")
    record = messages("<image>q", "<bbox>", images=["a.png"], objects={"bbox": [[80, 20, 240, 80]]})
    files = [f"data.{s}={write_lines(tmp_path / f'{s}.jsonl', [record])}" for s in ("train", "val")]
    check(tmp_path, *files, f"data.augment={__name__}.shift_right")
    files = (io.BytesIO(base64.b64decode(uri.partition(",")[2])) for uri in Page(tmp_path).images)
    assert [PIL.Image.open(file).getbbox()[0] for file in files] == [8, 12, 12, 12, 8]

    train, val = (f"data.{split}={tmp_path / split}.jsonl" for split in ("train", "val"))
    result, _ = check(tmp_path, train, val, "data.augment=PIL.ImageOps.invert")
    assert result.code == 1 and result.out.count("cannot move this sample's boxes") == 1


class ThreeTokens(torch.nn.Module):
    def forward(self, features, grids):
        return features.new_zeros(3 * len(grids), r.config_for("unused").model.decoder.hidden_size)


@pytest.mark.slow
def test_a_custom_connector_counts_its_own_tokens(tmp_path):
    r.write_examples(tmp_path)
    connector = ["model/connector=custom", f"model.connector._target_={__name__}.ThreeTokens"]
    result, report = check(
        tmp_path, f"data.train={r.write_form(tmp_path, 'flat', 'table.csv')}", *connector
    )
    assert (result.code, report["usable"]) == (0, 3)
    visual = report["distributions"]["visual_tokens"]
    assert (visual["min"], visual["max"]) == (3, 3)
