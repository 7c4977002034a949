"""Records and folders as other tools write them. None may be half read."""

import ctypes
import json
import multiprocessing
import os
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_vlm.data.dataset import open_datasets
from tests.support import records as r
from tests.support.records import llava, load, messages, transcripts, write_lines

A = "[image 40x30]"
PLAIN = [f"user: {A}q", "assistant*: a"]
OCR = [{"text": "STOP", "bbox": [1, 2, 3, 4]}]


@pytest.fixture
def folder(tmp_path):
    r.write_examples(tmp_path)
    return tmp_path


MEANINGS = {
    "ms-swift's history": (
        {"query": "q2", "response": "a2", "history": [["<image>q", "a"]], "images": ["a.png"]},
        [*PLAIN, "user: q2", "assistant*: a2"],
    ),
    "a patient's history": (
        {"image": "a.png", "question": "q", "answer": "a", "history": "none"},
        PLAIN,
    ),
    "alpaca": (
        {"instruction": "<image>q", "input": "more", "output": "a", "images": ["a.png"]},
        [f"user: {A}q\nmore", "assistant*: a"],
    ),
    "alpaca without input": (
        {"instruction": "q", "input": "", "output": "a", "images": ["a.png"]},
        PLAIN,
    ),
    "ms-swift's pairs": (
        {"conversation": [{"system": "s", "human": "q", "assistant": "a"}], "images": ["a.png"]},
        ["system: s", *PLAIN],
    ),
    "a prompt of turns with a plain answer": (
        {"prompt": [{"role": "user", "content": "q"}], "answer": "a", "images": ["a.png"]},
        PLAIN,
    ),
    "an image folder's metadata": (llava("q", "a", file_name="a.png"), PLAIN),
    "a file that is no image": (
        llava("q", "a", file="notes.txt", id="7.jpg"),
        ["user: q", "assistant*: a"],
    ),
    "a turn's own images": (
        {
            "messages": [
                {"role": "user", "content": "q", "images": ["a.png"]},
                {"role": "assistant", "content": "a"},
            ]
        },
        PLAIN,
    ),
    "an answer in JSON with a key named text": (
        llava("q", OCR),
        ["user: q", f"assistant*: {json.dumps(OCR)}"],
    ),
    "one part that is not in a list": (
        messages("q", {"type": "text", "text": "a"}, images=["a.png"]),
        PLAIN,
    ),
}


@pytest.mark.parametrize("case", MEANINGS)
def test_a_record_means(folder, case):
    record, expected = MEANINGS[case]
    assert transcripts(load(write_lines(folder / "a.jsonl", [record]))) == [expected]


def test_a_column_named_input_may_hold_the_image(folder):
    path = write_lines(folder / "a.jsonl", [{"instruction": "q", "input": "a.png", "output": "a"}])
    assert transcripts(load(path, columns={"image": ("input",)})) == [PLAIN]


def test_what_would_be_dropped_makes_a_bad_sample(folder):
    bad = {
        "'img_path' holds media": llava("q", "a", img_path="a.png"),
        "'photos' holds media": {"question": "q", "answer": "a", "photos": ["a.png"]},
        "audio is not supported": messages("<audio>q", "a", audios=["a.wav"]),
        "<img>path</img>": llava("Picture 1: <img>a.png</img>\nq", "a"),
        "cut the clip": messages([{"type": "video", "video": "a.mp4", "video_end": 2}], "a"),
        "a question should be text": {"question": {"0": "q"}, "answer": {"0": "a"}},
        "a turn has no role": {"image": "a.png", "texts": [{"ask": "q", "assistant": "a"}]},
    }
    path = write_lines(folder / "a.jsonl", [llava("q", "a"), *bad.values()])
    for problem, words in zip(load(path, max_bad_fraction=1).problems, bad, strict=True):
        assert words in problem.cause


def test_an_answers_tool_calls_are_one_turn(folder):
    record = messages("q", "Wait.")
    record["messages"] += [{"role": "tool_call", "content": json.dumps({"name": n})} for n in "fg"]
    _, answer = load(write_lines(folder / "a.jsonl", [record]))[0].turns
    assert answer.parts == ("Wait.",)
    assert [call["function"]["name"] for call in answer.tool_calls] == ["f", "g"]


def test_a_tars_images_are_in_the_order_of_their_numbers(tmp_path):
    members = {f"k.{n}.png": r.image_bytes(r.noise(n + 1, 4)) for n in range(12)}
    members["k.json"] = json.dumps(llava("q", "a")).encode()
    media = load(r.write_tar(tmp_path / "a.tar", members))[0].media
    assert [image.width for image in media] == list(range(1, 13))


@pytest.mark.parametrize("form", r.FORMS)
def test_a_tar_needs_none_of_the_files_that_were_packed(folder, form):
    path = r.write_form(folder, form, "shard.tar")
    expected = transcripts(load(r.write_form(folder, form, "lines.jsonl")))
    for image in folder.glob("*.png"):
        image.unlink()
    assert transcripts(load(path)) == expected


def test_a_folder_of_img2dataset(folder):
    image = (folder / "a.png").read_bytes()
    r.write_tar(folder / "00000.tar", {"0.jpg": image, "0.txt": b"a", "0.json": b"{}"})
    pq.write_table(pa.table({"caption": ["a"], "key": ["0"]}), folder / "00000.parquet")
    (folder / "00000_stats.json").write_text('{"count": 1}')
    config = r.config_for(folder / ".cache", folder, prompt="q")
    assert transcripts(open_datasets(config, r.encoder())[0]) == [PLAIN]


def test_a_folder_that_datasets_saved(tmp_path, caplog):
    for name in ("train/data-00000", "train/cache-0123456789abcdef", "test/data-00000"):
        path = tmp_path / "saved" / f"{name}.arrow"
        path.parent.mkdir(parents=True, exist_ok=True)
        r.CONTAINERS["stream.arrow"](path, [llava("q", "a")])
    assert len(load(tmp_path / "saved" / "train")) == 1
    assert not caplog.text
    assert len(load(tmp_path / "saved")) == 2
    assert "test/data-00000.arrow. If that is not for training" in caplog.text


def test_a_class_label_is_its_name_and_a_short_float_stays_short(tmp_path):
    features = {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    table = pa.table(
        {"label": [1, -1], "size": pa.array([0.1, 2], pa.float32())},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    pq.write_table(table, tmp_path / "a.parquet")
    dataset = load(tmp_path / "a.parquet", prompt="q", columns={"answer": ("label", "size")})
    assert [json.loads(conversation.turns[1].parts[0]) for conversation in dataset] == [
        {"label": "dog", "size": 0.1},
        {"label": None, "size": 2},
    ]


def test_a_column_of_nanoseconds_does_no_harm(folder):
    saved = pa.array([1_700_000_000_123_456_789], pa.timestamp("ns", "UTC"))
    table = pa.table({"image": ["a.png"], "question": ["q"], "answer": ["a"], "saved": saved})
    pq.write_table(table, folder / "a.parquet")
    assert transcripts(load(folder / "a.parquet")) == [PLAIN]


@pytest.mark.parametrize("stored", ['"a"', "007", "1.50"])
def test_content_of_mixed_types_that_is_stored_as_json(folder, stored):
    parts = [{"type": "image", "image": "a.png"}, {"type": "text", "text": "q"}]
    contents = pa.array([json.dumps(parts), stored], pa.json_())
    turns = pa.StructArray.from_arrays([["user", "assistant"], contents], ["role", "content"])
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 2], turns)})
    pq.write_table(table, folder / "a.parquet")
    answer = stored.strip('"')
    assert transcripts(load(folder / "a.parquet")) == [[PLAIN[0], f"assistant*: {answer}"]]


def test_embedded_frames_without_names_are_one_video(folder):
    frames = [{"bytes": (folder / "a.png").read_bytes(), "path": None}] * 3
    r.CONTAINERS["rows.parquet"](folder / "a.parquet", [llava("q", "a", video=frames)])
    (video,) = load(folder / "a.parquet")[0].media
    assert len(video.times) == 3


def obey_permissions():
    """Root writes anywhere, until it gives up its capabilities."""
    if os.geteuid() == 0:
        version_3_of_this_process = (ctypes.c_uint32 * 2)(0x20080522, 0)
        assert ctypes.CDLL(None).capset(version_3_of_this_process, (ctypes.c_uint32 * 6)()) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="capabilities are Linux's")
def test_a_read_only_folder(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    r.write_examples(data)
    for container in r.CONTAINERS:
        r.write_form(data, "flat", container)
    for path in (*data.iterdir(), data):
        path.chmod(0o555)

    def read():
        obey_permissions()
        with pytest.raises(PermissionError):
            (data / "new").touch()
        for _ in ("indexed", "cached"):
            assert len(transcripts(load(data))) == len(r.CONTAINERS) * len(r.EXAMPLES)

    r.encoder()
    reader = multiprocessing.get_context("fork").Process(target=read)
    reader.start()
    reader.join()
    data.chmod(0o755)
    assert reader.exitcode == 0
