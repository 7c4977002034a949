"""`data.format` selects a built-in format, or a user's function that converts each record."""

import json
import sys

import pytest

from nemo_vlm.config.errors import UserError
from nemo_vlm.data import parallel_map, readers
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.encoder import SampleEncoder
from tests.support import records as r
from tests.support.commands import read_metrics, run_command
from tests.support.config import make_config
from tests.support.published import tiny_checkpoint
from tests.support.records import load, transcripts, write_lines

MODULE = """
from pathlib import Path

import numpy as np
import PIL.Image

from ticket_labels import PREFIX


def ticket(record):
    return {
        "images": [record["Scan"]],
        "messages": [
            {"role": "user", "content": record["Ask"]},
            {"role": "assistant", "content": PREFIX + record["Reply"]},
        ],
    }


class Ticket:
    def __call__(self, record):
        return ticket(record)


class NeedsArguments(Ticket):
    def __init__(self, size):
        pass


def pair(record):
    return {"question": record["Ask"], "chosen": record["Reply"], "rejected": "no"}


def python_values(record):
    images = (Path(record["Scan"]), PIL.Image.new("RGB", (8, 6)))
    return {"images": images, "question": "q", "answer": {1: np.arange(2), "n": np.int64(3)}}


def faulty(record):
    results = {"none": None, "set": {"question": "q", "answer": {"a"}}}
    return results[record["Reply"]] if record["Reply"] in results else ticket(record)
"""
TICKETS = [{"Scan": name, "Ask": ask, "Reply": reply} for name, ask, reply in r.EXAMPLES]
EXPECTED = [
    [f"user: [image {40 + 8 * n}x30]{question}", f"assistant*: {answer}"]
    for n, (_, question, answer) in enumerate(r.EXAMPLES)
]


def forget_user_modules():
    for name in ("tickets", "ticket_labels"):
        sys.modules.pop(name, None)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Has the images, `tickets.jsonl`, and the user's modules on the import path."""
    r.write_examples(tmp_path)
    write_lines(tmp_path / "tickets.jsonl", TICKETS)
    (tmp_path / "tickets.py").write_text(MODULE)
    (tmp_path / "ticket_labels.py").write_text('PREFIX = ""')
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # it could hide an edit within a second
    yield tmp_path
    forget_user_modules()


@pytest.mark.parametrize("container", r.CONTAINERS)
def test_a_function_reads_a_custom_layout_from_every_file_type(folder, container):
    r.CONTAINERS[container](folder / container, TICKETS)
    dataset = load(folder / container, format="tickets.ticket")
    assert transcripts(dataset) == EXPECTED
    assert not any(conversation.unread for conversation in dataset)


def test_a_class_is_instantiated_and_called(folder):
    assert transcripts(load(folder / "tickets.jsonl", format="tickets:Ticket")) == EXPECTED


def test_a_table_may_have_a_title_and_a_repeated_header(folder):
    tables = (r.table_text([row, row.values()], delimiter=";") for row in TICKETS)
    (folder / "a.csv").write_text("\nSupport tickets\n" + "".join(tables), encoding="utf-8")
    assert transcripts(load(folder / "a.csv", format="tickets.ticket")) == EXPECTED


def test_a_function_may_return_a_preference_pair(folder):
    settings = f"data.train={folder / 'tickets.jsonl'}", "data.format=tickets.pair", "objective=dpo"
    config = make_config(folder, *settings)
    chosen = open_datasets(config, SampleEncoder(config))[0][2]
    assert (chosen.turns[-1].parts, chosen.rejected.turns[-1].parts) == (("left",), ("no",))


def test_a_function_may_return_paths_tuples_images_and_numpy_values(folder):
    assert transcripts(load(folder / "tickets.jsonl", format="tickets.python_values"))[0] == [
        "user: [image 40x30][image 8x6]q",
        'assistant*: {"1": [0, 1], "n": 3}',
    ]


def test_a_failure_in_the_function_is_a_bad_sample_with_its_line(folder, monkeypatch):
    monkeypatch.setattr(parallel_map, "_SERIAL_SECONDS", 0)  # index in worker processes
    bad = [{"Reply": "a"}, *(TICKETS[0] | {"Reply": reply} for reply in ("none", "set"))]
    path = write_lines(folder / "a.jsonl", TICKETS * 10 + bad)
    dataset = load(path, format="tickets.faulty", max_bad_fraction=1)
    assert transcripts(dataset) == EXPECTED * 10
    assert [(p.file, p.line) for p in dataset.bad_samples] == [(str(path), n) for n in (31, 32, 33)]
    raised, returned_none, returned_set = (problem.cause for problem in dataset.bad_samples)
    assert raised == (
        "data.format=tickets.faulty raised KeyError: 'Scan' (at tickets.py:12); "
        "the record has the keys ['Reply']"
    )
    assert "returned None; it must return a dict" in returned_none
    assert "it holds a set" in returned_set


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sharegpt", "not a known format.*messages or flat"),
        ("tickets.absent", "cannot be imported"),
        ("tickets.PREFIX", "cannot be called"),
        ("tickets.NeedsArguments", "cannot be built"),
    ],
)
def test_a_wrong_format_name_is_a_user_error(folder, name, message):
    with pytest.raises(UserError, match=f"data.format={name} .*{message}"):
        load(folder / "tickets.jsonl", format=name)


def test_the_index_is_cached_while_the_function_is_unchanged(folder, monkeypatch):
    load(folder / "tickets.jsonl", format="tickets.ticket")
    monkeypatch.setattr(readers, "locate", lambda *_: pytest.fail("indexed again"))
    assert transcripts(load(folder / "tickets.jsonl", format="tickets.ticket")) == EXPECTED


def test_fixing_the_function_brings_back_the_samples_that_it_failed_on(folder):
    path = write_lines(folder / "a.jsonl", [*TICKETS, {"Scan": "a.png", "Reply": "a"}])
    assert len(load(path, format="tickets.ticket", max_bad_fraction=1)) == 3
    (folder / "tickets.py").write_text(MODULE.replace('record["Ask"]', 'record.get("Ask", "q")'))
    forget_user_modules()
    assert len(load(path, format="tickets.ticket", max_bad_fraction=1)) == 4


def test_editing_an_imported_module_rebuilds_the_index_and_changes_the_fingerprint(folder):
    before = load(folder / "tickets.jsonl", format="tickets.ticket")
    (folder / "ticket_labels.py").write_text('PREFIX = "A: "')
    forget_user_modules()
    after = load(folder / "tickets.jsonl", format="tickets.ticket")
    assert (after.tokens - before.tokens).tolist() == [3, 3, 3]
    assert after.fingerprint != before.fingerprint


def test_a_built_in_name_overrides_detection(folder):
    record = r.messages("turn", "reply", image="a.png") | {"question": "column", "answer": "cell"}
    path = write_lines(folder / "a.jsonl", [record])

    def texts(**data):
        return [turn.parts[-1] for turn in load(path, **data)[0].turns]

    assert texts() == texts(format="messages") == ["turn", "reply"]
    assert texts(format="flat") == ["column", "cell"]


@pytest.mark.parametrize(
    ("name", "record", "message"),
    [
        ("messages", {"question": "q", "answer": "a"}, "data.format=messages needs a list"),
        ("flat", r.messages("q", "a"), "set data.columns.answer"),
    ],
)
def test_a_record_in_another_format_than_the_named_one_is_bad(folder, name, record, message):
    with pytest.raises(UserError, match=f"a.jsonl:1: .*{message}"):
        load(write_lines(folder / "a.jsonl", [record]), format=name)


@pytest.mark.exhaustive
def test_every_command_uses_the_function_and_no_stored_run_imports_it(folder):
    def run(command, *settings):
        result = run_command(command, *settings, f"cache_dir={folder / 'cache'}")
        assert result.code == 0, result.out + result.err

    tickets, custom = folder / "tickets.jsonl", "data.format=tickets.ticket"
    run("check-data", f"data.train={tickets}", custom, f"report={folder / 'report.json'}")
    assert json.loads((folder / "report.json").read_text())["usable"] == 3

    training = f"data.train={tickets}", custom, "trainer.max_steps=1", "data.num_workers=1"
    base = "model=auto", f"model.pretrained={tiny_checkpoint('smolvlm', folder / 'base')}"
    run("train", *base, *training, "logger=none", f"run_dir={folder / 'run'}")
    assert read_metrics(folder / "run")[-1]["train/loss"] > 0

    model, short = f"model.pretrained={folder / 'run'}", "generation.max_new_tokens=2"
    run("evaluate", model, short, f"data.val={tickets}", custom, f"run_dir={folder / 'scores'}")
    run("generate", model, short, f"data.val={tickets}", custom, f"out={folder / 'out.jsonl'}")
    answered = [turns[0] for turns in transcripts(load(folder / "out.jsonl", ignore=("cut_off",)))]
    assert answered == [question for question, _ in EXPECTED]

    (folder / "tickets.py").write_text("raise SystemExit('the stored format was imported')")
    plain = f"data.val={r.write_form(folder, 'flat', 'lines.jsonl')}"
    run("evaluate", model, short, plain, f"run_dir={folder / 'plain'}")
    export = f"model.pretrained={folder / 'run/hf'}"
    run("generate", export, short, plain, f"out={folder / 'plain.jsonl'}")
