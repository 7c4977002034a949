"""Records and folders that other tools write are read in full, or rejected."""

import ctypes
import json
import multiprocessing
import os
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_vlm.config.errors import UserError
from nemo_vlm.data.dataset import open_datasets
from tests.support import records as r
from tests.support.records import llava, load, messages, transcripts, write_lines

A, B = "[image 40x30]", "[image 48x30]"
PLAIN = [f"user: {A}q", "assistant*: a"]
OCR = [{"text": "STOP", "bbox": [1, 2, 3, 4]}]


@pytest.fixture
def folder(tmp_path):
    r.write_examples(tmp_path)
    return tmp_path


def turns(*listed, **fields):
    """Builds a record from (role, content) or (role, content, other keys) tuples."""
    built = [{"role": role, "content": content, **dict(*more)} for role, content, *more in listed]
    return {"messages": built, **fields}


def choice(question="q", answer="B", **fields):
    return {"image": "a.png", "question": question, "answer": answer, **fields}


CHOICE = [f"user: {A}q\nA. green\nB. red", "assistant*: B"]
MEANINGS = {
    "an alpaca input that looks like a file": (
        {"instruction": "Rename it.", "input": "1.jpg", "output": "a"},
        ["user: Rename it.\n1.jpg", "assistant*: a"],
    ),
    **{
        f"{key} of zero": (
            turns(
                ("user", "q", {key: 0}),
                ("assistant", "no", {key: 0.0}),
                ("user", "q"),
                ("assistant", "a", {key: 1.0}),
            ),
            ["user: q", "assistant: no", "user: q", "assistant*: a"],
        )
        for key in ("loss_scale", "loss_weight")
    },
    "an answer that KTO wants": (messages("q", "a", label=True), ["user: q", "assistant*: a"]),
    "LLaMA-Factory's parts": (
        messages(
            [{"type": "image_url", "value": "a.png"}, {"type": "text", "value": "q"}],
            [{"type": "text", "value": "a"}],
        ),
        PLAIN,
    ),
    "the first Qwen-VL's images": (
        {"history": [["<img>a.png</img>q", "a"]], "query": "q<img>b.png</img>", "response": "a"},
        [*PLAIN, f"user: q{B}", "assistant*: a"],
    ),
    "an OCR answer that describes a picture": (
        llava("q", "<img>A logo</img>", image="a.png"),
        [PLAIN[0], "assistant*: <img>A logo</img>"],
    ),
    "a tag beside a typed part": (
        turns(
            ("user", "<image>q"),
            ("assistant", "a"),
            ("tool", [{"image": "b.png"}]),
            ("assistant", "a"),
            images=["a.png"],
        ),
        [*PLAIN, f"tool: {B}", "assistant*: a"],
    ),
    "a list that repeats the parts' files": (
        messages([{"image": "a.png"}, {"text": "q"}], "a", images=["a.png"]),
        PLAIN,
    ),
    "a turn's own images at its tags": (
        turns(("user", "1<image>2<image>", {"images": ["b.png", "a.png"]}), ("assistant", "a")),
        [f"user: 1{B}2{A}", "assistant*: a"],
    ),
    "an answer in two turns": (
        turns(("user", "q"), ("assistant", "<think>x</think>\n"), ("assistant", "a")),
        ["user: q", "assistant*: <think>x</think>\na"],
    ),
    "options": (choice(options=["green", "red"]), CHOICE),
    "options as MMMU writes them": (choice(options="['green', 'red']"), CHOICE),
    "choices with their letters": (choice(choices=["(A) green", "B. red"]), CHOICE),
    "a list with spaces around it": (choice(answer="a", image=' ["a.png"] '), PLAIN),
    "options by letter": (choice(options={"A": "green", "B": "red"}), CHOICE),
    "options in columns": (choice(A="green", B="red", C=""), CHOICE),
    "options that the question has": (
        choice("q\nA. green\nB. red", options=["green", "red"]),
        CHOICE,
    ),
    "numbered tags": (
        choice("<image 2> or <image1>, not <image 2>", image=["a.png", "b.png", "c.png"]),
        [f"user: [image 56x30]{B} or {A}, not <image 2>", "assistant*: B"],
    ),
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
def test_a_record_gives_the_expected_turns(folder, case):
    record, expected = MEANINGS[case]
    assert transcripts(load(write_lines(folder / "a.jsonl", [record]))) == [expected]


def test_a_file_that_is_no_image_is_not_read(folder):
    path = write_lines(folder / "a.jsonl", [llava("q", "a", file="notes.txt", id="7.jpg")])
    with pytest.raises(UserError, match=r"data.ignore=\[file\]"):
        load(path)


def test_a_column_named_input_may_hold_the_image(folder):
    path = write_lines(folder / "a.jsonl", [{"instruction": "q", "input": "a.png", "output": "a"}])
    assert transcripts(load(path, columns={"image": ("input",)})) == [PLAIN]


def test_class_0_is_never_skipped_as_an_undesirable_answer(folder):
    records = [llava("q", "a", image="a.png", label=n) for n in range(3)]
    path, old = (write_lines(folder / name, records) for name in ("a.jsonl", "b.jsonl"))
    with pytest.raises(UserError, match="If it is a class, add label"):
        load(path, max_bad_fraction=1)
    assert len(load(path, ignore=("label",))) == len(load(old, rules_version=1)) == 3


def test_content_that_would_be_dropped_makes_a_bad_sample(folder):
    bad = {
        "audio is not supported": messages("<audio>q", "a", audios=["a.wav"]),
        "label: false": messages("q", "a", label=False),
        "label: 0": messages("q", "a", label=0),
        "kto_tag: no": messages("q", "a", kto_tag="No"),
        "kto_tag: false": choice(kto_tag="False"),
        "loss_scale should be 0 or 1": turns(("user", "q"), ("assistant", "a", {"loss_scale": 2})),
        "only one has a loss": turns(
            ("user", "q"), ("assistant", "x", {"loss": False}), ("assistant", "a")
        ),
        "an assistant turn cannot show": llava("q", "<img>a.png</img>"),
        "to fill for 1 image": messages([{"image": "a.png"}], "a", images=["b.png"]),
        "from 0 or from 1": choice(answer=1, choices=["green", "red"]),
        "<image2> in a record of 1": choice("<image2>"),
        "names no image (not read: image_1)": choice("<image 1>", image=None, image_1="a.png"),
        "no frame lies from video_start": choice(video=["a.png", "b.png"], video_start=9),
        "nframes should be above 0": messages([{"video": ["a.png"], "nframes": 0}], "a"),
        "video_end should be a number, not '0,5'": choice(video=["a.png"] * 2, video_end="0,5"),
        "differ in length": {"conversations": {"from": ["human", "gpt"], "value": [*"qab"]}},
        "no objects (not read: object)": choice(answer="<bbox>", object={"bbox": [[1, 2]]}),
        "far outside its 40x30": choice(answer="<bbox>", objects={"bbox": [[1, 2, 30, 40]]}),
        "fractions from 0 to 1": choice(
            answer="<bbox>", objects={"bbox": [[1, 2]], "bbox_type": "norm1"}
        ),
        "a question should be text": {"question": {"0": "q"}, "answer": {"0": "a"}},
        "a turn has no role": {"image": "a.png", "texts": [{"ask": "q", "assistant": "a"}]},
    }
    path = write_lines(folder / "a.jsonl", [llava("q", "a"), *bad.values()])
    for problem, words in zip(load(path, max_bad_fraction=1).bad_samples, bad, strict=True):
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


def test_an_img2dataset_folder_is_read_without_its_metadata(folder):
    image = (folder / "a.png").read_bytes()
    r.write_tar(folder / "00000.tar", {"0.jpg": image, "0.txt": b"a", "0.json": b"{}"})
    pq.write_table(pa.table({"caption": ["a"], "key": ["0"]}), folder / "00000.parquet")
    (folder / "00000_stats.json").write_text('{"count": 1}')
    config = r.config_for(folder / ".cache", folder, prompt="q")
    assert transcripts(open_datasets(config, r.encoder())[0]) == [PLAIN]


def test_a_save_to_disk_folder_is_read_without_its_cache_files(tmp_path, caplog):
    for name in ("train/data-00000", "train/cache-0123456789abcdef", "test/data-00000"):
        path = tmp_path / "saved" / f"{name}.arrow"
        path.parent.mkdir(parents=True, exist_ok=True)
        r.CONTAINERS["stream.arrow"](path, [llava("q", "a")])
    assert len(load(tmp_path / "saved" / "train")) == 1
    assert not caplog.text
    assert list(load(tmp_path / "saved").files) == [f"{tmp_path}/saved/train/data-00000.arrow"]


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


def test_a_nanosecond_timestamp_column_is_accepted(folder):
    saved = pa.array([1_700_000_000_123_456_789], pa.timestamp("ns", "UTC"))
    table = pa.table({"image": ["a.png"], "question": ["q"], "answer": ["a"], "saved": saved})
    pq.write_table(table, folder / "a.parquet")
    assert transcripts(load(folder / "a.parquet")) == [PLAIN]


@pytest.mark.parametrize("stored", ['"a"', "007", "1.50"])
def test_content_stored_in_an_arrow_json_column_is_parsed(folder, stored):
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
def test_data_in_a_read_only_folder_is_read(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    r.write_examples(data)
    for number, container in enumerate(r.CONTAINERS):
        r.write_form(data, "flat", container).rename(data / f"{number}-{container}")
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
