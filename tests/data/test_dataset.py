"""Tests finding files, mixing weights, the validation split, the index cache and the digits."""

import errno
import gzip
import json
import multiprocessing
import os
import shutil
from collections import Counter

import numpy as np
import pytest

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.run import DataSource
from nemo_vlm.data import index_cache, parallel_map, readers
from nemo_vlm.data.conversation import SampleError
from nemo_vlm.data.dataset import open_datasets, open_validation
from nemo_vlm.data.media import files
from nemo_vlm.data.media.decode import read_image
from nemo_vlm.data.readers import digits
from tests.support import records as r
from tests.support.records import config_for, llava, load, write_lines


def answers(dataset):
    return [conversation.turns[-1].parts[0] for conversation in dataset]


def write_numbered(path, prefix, count):
    """Writes a file of `count` records, whose answers are `prefix` and a number."""
    path.parent.mkdir(exist_ok=True)
    return write_lines(path, [llava("q", f"{prefix}{n}") for n in range(count)])


def open_data(tmp_path, *train, **data):
    return open_datasets(config_for(tmp_path / ".cache", *train, **data), r.encoder())


@pytest.fixture
def indexed(monkeypatch):
    """Returns a list that collects the name of each file that is indexed, not loaded from cache."""
    names, locate = [], readers.locate
    monkeypatch.setattr(parallel_map, "_SERIAL_SECONDS", 1000)
    monkeypatch.setattr(readers, "locate", lambda p, *a: names.append(p.name) or locate(p, *a))
    return names


@pytest.fixture
def examples(tmp_path):
    (tmp_path / "data").mkdir()
    r.write_examples(tmp_path / "data")
    return r.write_form(tmp_path / "data", "llava", "lines.jsonl")


def test_a_source_may_be_a_file_a_folder_a_glob_or_a_list(tmp_path):
    a, b = (
        write_numbered(tmp_path / "d" / "a[1].jsonl", "a", 1),
        write_numbered(tmp_path / "d/b.json", "b", 1),
    )
    for litter in ("dataset_info.json", "._a.jsonl", "README.md"):
        (tmp_path / "d" / litter).write_text("{}")
    for source in (tmp_path / "d", tmp_path / "d" / "*", tmp_path / "**" / "*.json*", tmp_path):
        assert answers(open_data(tmp_path, source)[0]) == ["a0", "b0"]
    assert answers(open_data(tmp_path, b, a)[0]) == ["b0", "a0"]
    train, val = open_data(tmp_path, tmp_path / "d", val=(DataSource(path=str(b)),))
    assert (answers(train), answers(val)) == (["a0"], ["b0"])


def test_a_test_split_is_trained_on_only_when_named_explicitly(tmp_path):
    paths = [write_numbered(tmp_path / f"{name}.jsonl", name, 1) for name in ("latest", "test-00")]
    assert len(open_data(tmp_path, *paths)[0]) == 2
    assert list(open_data(tmp_path, tmp_path)[0].files) == [str(paths[0])]


def test_progress_is_plain_lines_without_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(parallel_map, "_SERIAL_SECONDS", 0)
    monkeypatch.setattr("nemo_vlm.config.progress._FIRST_LINE_S", 0)
    monkeypatch.setattr("nemo_vlm.config.progress._BETWEEN_LINES_S", 0)
    results = parallel_map.parallel_map(abs, [-5, -6], [1, 3], "Reading")
    assert list(results) == [5, 6]
    assert capsys.readouterr().err.endswith(" left\nReading  4/4 records  0:00:00 left\n")


def test_a_dataset_reads_more_files_than_stay_open(tmp_path):
    paths = [write_numbered(tmp_path / f"{n:03}.jsonl", f"{n}-", 1) for n in range(100)]
    dataset, _ = open_data(tmp_path, *paths)
    assert answers(dataset) == [f"{n}-0" for n in range(100)]
    assert dataset.bad_sample(70, "why").file == str(paths[70])


def test_weights_set_how_often_each_sample_is_in_an_epoch(tmp_path):
    sources = [
        DataSource(path=str(write_numbered(tmp_path / f"{name}.jsonl", name, 10)), weight=weight)
        for name, weight in (("a", 2), ("b", 0.3), ("c", 1.5))
    ]
    dataset, _ = open_data(tmp_path, *sources)
    counts = Counter(answers(dataset))
    kinds = Counter((answer[0], count) for answer, count in counts.items())
    assert kinds == {("a", 2): 10, ("b", 1): 3, ("c", 1): 5, ("c", 2): 5}
    assert len(dataset.tokens) == len(set(dataset.media_groups)) == 38


def test_no_media_file_is_in_both_train_and_validation(tmp_path, caplog):
    for number in range(40):
        r.noise(4, 4, number).save(tmp_path / f"{number}.png")
    pairs = [[f"{n}.png", f"../{tmp_path.name}/{n + 1}.png"] for n in range(0, 30, 2)]
    one = write_lines(
        tmp_path / "one.jsonl", [llava("q", "a", image=f"{n}.png") for n in range(40)]
    )
    two = write_lines(tmp_path / "two.jsonl", [llava("q", "a", image=pair) for pair in pairs])
    files = one, two, write_numbered(tmp_path / "t.jsonl", "t", 5)
    for rules in 2, 1:
        sides = open_data(tmp_path, *files, val_fraction=0.3, rules_version=rules)
        train, val = ({m.file.name for sample in side for m in sample.media} for side in sides)
        assert val and train.isdisjoint(val)
        if rules == 2:
            assert f"{60 - sum(map(len, sides))} held-out sample(s) share an image" in caplog.text
    assert sum(map(len, sides)) == 60
    assert abs(len(sides[1]) - 18) <= 1


def test_a_weight_does_not_copy_a_sample_into_both_splits(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [llava(f"q{n}", f"a{n}") for n in range(10)])
    train, val = open_data(tmp_path, DataSource(path=str(path), weight=3), val_fraction=0.4)
    assert len(train) == 3 * (10 - len(val)) < 30
    assert set(answers(train)).isdisjoint(answers(val))


def test_samples_with_the_same_first_image_form_a_group(tmp_path):
    r.write_examples(tmp_path)
    images = [["a.png"], ["b.png", "a.png"], [], ["./a.png", "c.png"], [], ["b.png"]]
    dataset = load(write_lines(tmp_path / "a.jsonl", [llava("q", "a", image=i) for i in images]))
    a, b, text, a_again, other_text, b_again = dataset.media_groups
    assert (a, b) == (a_again, b_again)
    assert len({a, b, text, other_text}) == 4


def test_the_index_is_cached_outside_the_data_folder(tmp_path, examples, indexed):
    before = sorted(examples.parent.iterdir())
    first, second = (open_data(tmp_path, examples)[0] for _ in range(2))
    assert indexed == [examples.name]
    assert list(first) == list(second)
    np.testing.assert_array_equal(first.costs, second.costs)
    assert sorted(examples.parent.iterdir()) == before


def test_an_edit_invalidates_the_index_even_at_the_same_size_and_mtime(tmp_path, examples):
    old, _ = open_data(tmp_path, examples)
    status = examples.stat()
    examples.write_bytes(examples.read_bytes().replace(b'"left"', b'"LEFT"'))
    os.utime(examples, ns=(status.st_atime_ns, status.st_mtime_ns))
    new, _ = open_data(tmp_path, examples)
    assert answers(new)[2] == "LEFT"
    assert new.fingerprint != old.fingerprint
    assert len(list((tmp_path / ".cache" / "data").iterdir())) == 1
    with pytest.raises(SampleError, match="changed since the run started"):
        old[2]


def test_a_changed_setting_invalidates_the_index(tmp_path, examples):
    plain, with_system = (open_data(tmp_path, examples, system=s)[0] for s in (None, "x" * 50))
    assert (with_system.tokens > plain.tokens + 50).all()


def test_added_changed_or_deleted_media_invalidate_the_index(tmp_path, examples):
    def causes():
        return [p.cause for p in open_data(tmp_path, examples, max_bad_fraction=1)[0].bad_samples]

    image = examples.parent / "b.png"
    assert causes() == []
    image.write_bytes(b"")
    assert causes() == [f"empty image file ({image})"]
    image.unlink()
    assert causes() == [f"missing file: {image}"]
    r.noise(5, 5).save(image)
    assert causes() == []


def test_a_different_subset_of_many_media_files_is_checked_each_day(tmp_path, monkeypatch):
    paths = [write_numbered(tmp_path / str(n), "a", 1) for n in range(10)]
    stamps = index_cache.MediaStamps.of({str(path): files.stamp(path) for path in paths})
    paths[6].write_text("other")
    monkeypatch.setattr(index_cache, "_MEDIA_CHECKED", 4)
    noticed = []
    for day in range(3):
        monkeypatch.setattr(index_cache.time, "time", lambda day=day: day * 86400)
        noticed.append(stamps.changed())
    assert sorted(noticed) == [False, False, True]


def test_a_damaged_cache_is_rebuilt(tmp_path, examples, indexed):
    expected = list(open_data(tmp_path, examples)[0])
    (saved,) = (tmp_path / ".cache" / "data").iterdir()
    for size in (saved.stat().st_size // 2, 0):
        os.truncate(saved, size)
        assert list(open_data(tmp_path, examples)[0]) == expected
    assert len(indexed) == 3


def test_moved_data_keeps_its_fingerprint_and_its_split(tmp_path, examples):
    here = open_data(tmp_path, examples, val_fraction=0.35)
    shutil.copytree(examples.parent, tmp_path / "moved", copy_function=shutil.copyfile)
    there = open_data(tmp_path, tmp_path / "moved" / examples.name, val_fraction=0.35)
    assert [side.fingerprint for side in here] == [side.fingerprint for side in there]
    assert here[0].fingerprint != here[1].fingerprint


def test_image_headers_are_kept_in_a_bounded_cache(tmp_path, monkeypatch, indexed):
    r.write_examples(tmp_path)
    reads, read_pages = [], files.read_pages
    monkeypatch.setattr(
        files, "read_pages", lambda f, *rest: reads.append(f.name) or read_pages(f, *rest)
    )
    records = [llava("q", "a", image=name) for name in ("a.png", "b.png", "c.png")]
    load(write_lines(tmp_path / "a.jsonl", records * 50))
    assert len(reads) == 3
    monkeypatch.setattr(files, "_CACHED_IMAGES", 2)
    load(write_lines(tmp_path / "b.jsonl", records * 2))
    assert len(reads) == 3 + 6


def test_workers_build_the_same_index(tmp_path, monkeypatch):
    r.write_examples(tmp_path)
    records = [llava("q" * (n % 9 + 1), f"a{n}", image=f"{'abcd'[n % 4]}.png") for n in range(200)]
    paths = (
        write_lines(tmp_path / "a.jsonl", records),
        r.write_form(tmp_path, "trl", "rows.parquet"),
    )
    found = []
    for seconds in (1000, 0):
        monkeypatch.setattr(parallel_map, "_SERIAL_SECONDS", seconds)
        dataset, _ = open_data(tmp_path / str(seconds), *paths, max_bad_fraction=1)
        found.append(
            (list(dataset), dataset.bad_samples, dataset.fingerprint, dataset.costs.tolist())
        )
    assert found[0] == found[1]
    assert [problem.line for problem in found[1][1]] == list(range(4, 201, 4))


def test_runs_that_start_together_share_a_cache(tmp_path):
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress(write_numbered(tmp_path / "a", "a", 500).read_bytes()))
    expected = [f"a{n}" for n in range(500)]
    r.encoder()

    def run():
        assert answers(open_data(tmp_path, path)[0]) == expected

    runs = [multiprocessing.get_context("fork").Process(target=run) for _ in range(3)]
    for process in runs:
        process.start()
    for process in runs:
        process.join()
    assert [process.exitcode for process in runs] == [0, 0, 0]
    assert sorted(p.suffix for p in (tmp_path / ".cache" / "data").iterdir()) == [
        ".npz",
        ".unpacked",
    ]


@pytest.mark.parametrize(("rank", "warnings"), [("0", 1), ("1", 0)])
def test_an_unwritable_cache_warns_once_on_rank_zero(tmp_path, caplog, monkeypatch, rank, warnings):
    monkeypatch.setenv("RANK", rank)
    r.write_examples(tmp_path)
    (tmp_path / ".cache").write_text("a file, where a folder should be")
    paths = [r.write_form(tmp_path, "llava", name) for name in ("lines.jsonl.gz", "lines.jsonl")]
    train, val = open_data(tmp_path, *paths, val=(DataSource(path=str(paths[0])),))
    assert answers(train) == 2 * answers(val) == 2 * [answer for *_, answer in r.EXAMPLES]
    assert len(caplog.records) == caplog.text.count("full or unwritable") == warnings


def test_a_full_cache_is_left_without_a_partial_file(tmp_path, examples, caplog, monkeypatch):
    def fill(out, **_):
        out.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", fill)
    assert len(open_data(tmp_path, examples)[0]) == 3
    assert "full or unwritable" in caplog.text
    assert not list((tmp_path / ".cache" / "data").iterdir())


def test_bad_samples_are_left_out_up_to_max_bad_fraction(tmp_path, caplog):
    path = write_lines(tmp_path / "a.jsonl", [llava("q", "a")] * 99 + [llava("q", "")])
    dataset = load(path)
    assert (len(dataset), dataset.records, dataset.bad_samples[0].line) == (99, 100, 100)
    assert f"{path}:100: no assistant text" in caplog.text
    write_lines(path, [llava("q", "a")] * 92 + [llava("q", "")] * 8)
    with pytest.raises(UserError, match=r"(?s)8 of the 100 .*max_bad_fraction.*:93: .*and 3 more"):
        load(path)


def test_a_wrong_media_root_is_one_message_with_the_paths_tried(tmp_path, examples):
    with pytest.raises(UserError) as error:
        open_data(tmp_path, examples, media_root=str(tmp_path / "wrong"))
    assert str(tmp_path / "wrong" / "a.png") in str(error.value)
    assert f"data.media_root={examples.parent}" in str(error.value)
    moved = examples.rename(tmp_path / "moved.jsonl")
    assert len(open_data(tmp_path, moved, media_root=str(examples.parent))[0]) == 3


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "no such file"),
        (b"", "has no records"),
        (b"[ ]\n", "has no records"),
        (b'{"text": "x"}\n', "(?s)no usable sample.*found: text"),
        (b"PK\3\4", "Excel"),
    ],
)
def test_data_with_nothing_to_train_on_is_an_error(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "a.json").write_bytes(contents)
    with pytest.raises(UserError, match=message):
        load(tmp_path / "a.json", max_bad_fraction=1)


def test_validation_alone_does_not_read_the_training_data(tmp_path, examples):
    config = config_for(tmp_path, tmp_path / "absent", val=(DataSource(path=str(examples)),))
    assert len(open_validation(config, r.encoder())) == 3


@pytest.mark.slow
def test_the_digits_match_scikit_learn_with_a_fifth_held_out(tmp_path):
    from sklearn.datasets import load_digits

    source, (train, val) = load_digits(), open_data(tmp_path)
    assert (len(train), len(val)) == (1438, 359)
    assert sorted(sample.id for side in (train, val) for sample in side) == list(range(1797))
    for sample in val:
        assert sample.turns[1].parts == (digits.WORDS[source.target[sample.id]],)
        grey = np.asarray(read_image(sample.media[0]))[..., 0]
        np.testing.assert_allclose(grey / 255 * 16, source.images[sample.id], atol=0.04)


def test_shuffled_digits_keep_their_images_and_answers_but_not_the_pairs(tmp_path):
    true, shuffled = (
        [json.loads(line) for line in digits.write_digits(tmp_path, s)[1].read_text().splitlines()]
        for s in (False, True)
    )
    word_of = {record["image"]: record["answer"] for record in true}
    assert [record["answer"] for record in shuffled] == [record["answer"] for record in true]
    assert np.mean([word_of[record["image"]] == record["answer"] for record in shuffled]) < 0.2
