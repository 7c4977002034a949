"""nemo-vlm-generate on a whole file or folder, compared with asking one question at a time."""

import json
import re
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

import nemo_vlm
import nemo_vlm.cli.bulk_generation  # imported once, before the commands are forked
import nemo_vlm.training.run
from nemo_vlm.config import progress
from nemo_vlm.run_folder.answer_file import AnswerFile
from tests.support.commands import RunningCommand, run_command, start_command
from tests.support.pdfs import grey_pages
from tests.support.published import tiny_checkpoint
from tests.support.records import write_lines

pytestmark = pytest.mark.slow

COUNT, SHORT = 11, "generation.max_new_tokens=6"
QUESTIONS = [f"What is no. {n}{', exactly' * (n % 3)}?" for n in range(COUNT)]
# Every fourth record has no id, and is named by its line number.
IDS = [f"q{n}" if n % 4 else n + 1 for n in range(COUNT)]


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def answers(path):
    return [(row["id"], row["messages"][-1]["content"]) for row in rows(path)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Creates a model, five images, questions about them, and the answers that `ask` returns."""
    folder = tmp_path_factory.mktemp("bulk") / "é, [a=b] c"
    (folder / "photos/more").mkdir(parents=True)
    tiny_checkpoint("smolvlm", folder / "model")
    names = ["a.png", "b.png", "c.PNG", "more/a.png", "more/b.png"]
    random = np.random.default_rng(0)
    for name in names:
        pixels = random.integers(0, 256, (2, 2, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((24, 24)).save(folder / "photos" / name)
    records = [
        {"image": f"photos/{names[n % 5]}", "question": question}
        | ({"id": IDS[n]} if n % 4 else {})
        for n, question in enumerate(QUESTIONS)
    ]
    (folder / "questions.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))

    def ask():
        model = nemo_vlm.load(folder / "model", SHORT)
        to_records = [model.ask(r["question"], image=folder / r["image"]) for r in records]
        to_photos = [model.ask("Who?", image=folder / "photos" / name) for name in names]
        # So that a wrong order would be noticed.
        assert len(set(to_records)) > 5 and len(set(to_photos)) > 2
        pairs = list(zip(IDS, to_records, strict=True)), list(zip(names, to_photos, strict=True))
        (folder / "asked.json").write_text(json.dumps(pairs))

    result = RunningCommand(ask, []).wait()
    assert result.code == 0, result.err
    return folder


def expected_answers(folder, about_photos=False):
    return list(map(tuple, json.loads((folder / "asked.json").read_text())[about_photos]))


def settings(folder, out, val="questions.jsonl"):
    model = f"model.pretrained={folder / 'model'}"
    return model, f"data.val={folder / val}", f"out={out}", SHORT, "data.global_batch_size=3"


@pytest.mark.parametrize(
    "layout",
    [
        [],
        ["trainer.devices=2"],
        *(
            pytest.param(["trainer.devices=2", f"strategy.{kind}=2"], marks=pytest.mark.exhaustive)
            for kind in ("pipeline_model_parallel_size", "tensor_model_parallel_size")
        ),
    ],
)
def test_bulk_answers_equal_single_answers(folder, tmp_path, monkeypatch, layout):
    for name in ("_FIRST_LINE_S", "_BETWEEN_LINES_S"):
        monkeypatch.setattr(progress, name, 0)
    result = run_command("generate", *settings(folder, tmp_path / "a.jsonl"), *layout)
    assert result.code == 0, result.err
    assert answers(tmp_path / "a.jsonl") == expected_answers(folder)
    assert "Answering  11/11 answers" in result.err
    assert "has 11 answers, of 11 records" in result.out


def test_a_folder_of_pdfs_gets_an_answer_for_each_file(folder, tmp_path):
    (tmp_path / "inbox").mkdir()
    for name, contents in ("a.pdf", grey_pages(2)), ("b.pdf", b"%PDF-"), ("c.PDF", grey_pages(1)):
        (tmp_path / "inbox" / name).write_bytes(contents)
    out, one = tmp_path / "a.jsonl", f"image={tmp_path}/inbox/a.pdf#page=1"
    arguments = settings(folder, out, tmp_path / "inbox")
    result = run_command("generate", *arguments, "prompt=Who?", "data.max_bad_fraction=0.5")
    assert result.code == 0, result.err
    assert [row["messages"][0]["content"][0] for row in rows(out)] == [
        {"type": "image", "image": "inbox/a.pdf", "pages": [1, 2]},
        {"type": "image", "image": "inbox/c.PDF", "pages": [1]},
    ]
    assert "corrupt PDF" in rows(tmp_path / "a.jsonl.skipped")[0]["cause"]
    single = run_command("generate", arguments[0], SHORT, "prompt=Who?", one)
    assert single.code == 0, single.err
    assert single.out.strip() == answers(out)[1][1].strip()


def test_generation_resumes_after_a_kill_and_keeps_manual_corrections(
    folder, tmp_path, monkeypatch
):
    out, add = tmp_path / "a.jsonl", AnswerFile.add

    def add_and_hang(self, *arguments):
        add(self, *arguments)
        signal.pause()

    with monkeypatch.context() as patch:
        patch.setattr(AnswerFile, "add", add_and_hang)
        first = start_command("generate", *settings(folder, out))
    first.wait_until(lambda: out.exists() and out.read_text().count("\n") == 3)
    second = run_command("generate", *settings(folder, out))
    first.kill()
    assert first.wait().code == -signal.SIGKILL
    assert second.code == 1 and "Another command is writing" in second.err

    # Meanwhile the user deletes the first answer and corrects the second. The third is truncated.
    last_line = out.read_text().splitlines(keepends=True)[-1]
    with out.with_name(".a.jsonl.settings").open("a") as file:
        file.write(last_line)  # the file's state while that line is being written
    _, corrected, _ = rows(out)
    corrected["messages"][-1]["content"] = "Mine"
    out.write_text(f"{json.dumps(corrected)}\n{last_line[:-9]}")
    result = run_command("generate", *settings(folder, out), "trainer.devices=2")
    assert result.code == 0, result.err
    assert answers(out) == [(IDS[1], "Mine"), *expected_answers(folder)[2:]]

    complete = out.read_bytes()
    assert run_command("generate", *settings(folder, out)).code == 0
    other = run_command("generate", *settings(folder, out), "system=Be brief.")
    assert other.code == 1 and 'data.system: was null, now "Be brief."' in other.err
    assert out.read_bytes() == complete


@pytest.fixture
def half_done(folder, tmp_path):
    """Returns a job and its file, which has three answers of six. All the records share one id."""
    records = [{"id": "x", "question": f"Q{n}", "other": f"O{n}"} for n in range(6)]
    val, out = write_lines(tmp_path / "q.jsonl", records), tmp_path / "a.jsonl"

    def job(*overrides):
        return run_command("generate", *settings(folder, out, val), "data.ignore=[*]", *overrides)

    assert job().code == 0
    out.write_text("".join(out.read_text().splitlines(keepends=True)[:3]))
    return job, out


def questions(out):
    return re.findall(r'"Q(\d)"', out.read_text())


def test_duplicate_ids_get_one_line_each_after_a_deletion(half_done):
    job, out = half_done
    out.write_text(out.read_text().partition("\n")[2])
    assert job().code == 0 and questions(out) == list("12345")


def test_a_file_saved_as_utf_16_can_be_resumed(half_done):
    job, out = half_done
    out.write_text(out.read_text().rstrip().replace("\n", "\r\n"), encoding="utf-16")
    out.chmod(0o600)
    assert job().code == 0 and questions(out) == list("012345") and len(rows(out)) == 6
    assert out.stat().st_mode & 0o777 == 0o600


@pytest.mark.exhaustive
@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_correction_with_invalid_json_is_reported_and_kept(half_done, ending):
    job, out = half_done
    out.write_text(edited := out.read_text().rstrip().removesuffix("}") + ending)
    result = job()
    assert result.code == 1 and "a.jsonl:3 is not a JSON object" in result.err
    assert out.read_text() == edited


@pytest.mark.exhaustive
def test_one_file_never_mixes_two_jobs(half_done, tmp_path):
    job, out = half_done
    before = out.read_bytes()
    for key, value in ("data.columns.question", "other"), ("data.media_root", tmp_path):
        result = job(f"{key}={value}")
        assert result.code == 1 and f"{key}: was null" in result.err
    assert out.read_bytes() == before
    out.unlink()
    assert job("model.quantize=int8").code == 0
    result = job("model.quantize=int8", "model.quantize_parts=[decoder]")
    assert result.code == 1 and "model.quantize_parts: was" in result.err


def test_a_folder_of_images_becomes_training_data(folder, tmp_path):
    photos = shutil.copytree(folder / "photos", tmp_path / "photos")
    # Truncated below, so only its header is valid.
    Image.effect_noise((64, 64), 50).save(photos / "b2.png")
    (photos / "b2.png").write_bytes((photos / "b2.png").read_bytes()[:500])
    shutil.copy(photos / "a.png", photos / "._a.png")
    (photos / "notes.docx").write_bytes(b"PK")
    out = photos / "answers.jsonl"
    for _ in range(2):  # the second time, the folder holds a data file
        result = run_command("generate", *settings(folder, out, photos), "prompt=Who?")
        assert result.code == 0, result.err
        assert answers(out) == expected_answers(folder, about_photos=True)
    assert "has 5 answers, of 6 records" in result.out
    assert re.search(r"1 file.* get no answer: notes.docx$", result.err, re.MULTILINE)
    assert ["b2.png" in row["cause"] for row in rows(photos / "answers.jsonl.skipped")] == [True]
    other = tmp_path / "other.jsonl"
    result = run_command("generate", *settings(folder, other, photos), "prompt=Why?")
    assert [row["messages"][0]["content"][-1]["text"] for row in rows(other)] == ["Why?"] * 5

    moved = photos.rename(tmp_path / "moved")
    model = "model=auto", f"model.pretrained={folder / 'model'}"
    rejected = run_command("check-data", *model, f"data.train={moved}")
    assert rejected.code == 1 and "the answer was cut off" in rejected.out
    data = f"data.train={moved}", "data.ignore=[cut_off]"
    checked = run_command("check-data", *model, *data, f"report={tmp_path / 'r'}")
    assert checked.code == 0, checked.out
    assert json.loads((tmp_path / "r").read_text())["records"] == 5


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (["out={0}/questions.jsonl", "data.val={0}/questions.jsonl"], "did not write it"),
        (["out={0}", "data.val={0}/photos"], "is a folder"),
        (["out=a.csv", "data.val={0}/photos"], "End its name with .jsonl"),
        (["out=a.jsonl"], "Add data.val="),
        (["data.val={0}/photos"], "without data.val and out"),
        (["out=a.jsonl", "data.val={0}/photos"], "Add prompt="),
        (["out=a.jsonl", "data.val={0}/photos", "image=a.png"], "Name the files in data.val"),
        (["out=a.jsonl", "data.val={0}/photos", "data.val_fraction=0.1"], "does nothing"),
    ],
)
def test_a_mistake_gets_one_line(folder, typed, cause):
    model = f"model.pretrained={folder / 'model'}"
    result = run_command("generate", model, *(override.format(folder) for override in typed))
    assert (result.code, result.out) == (1, "")
    assert cause in result.err and len(result.err.splitlines()) == 1
