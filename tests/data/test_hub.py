"""Hub datasets read the same as local files, and as the datasets library reads them."""

import json
import multiprocessing

import datasets
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants
from PIL import Image

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import read_config
from nemo_vlm.data.dataset import open_datasets
from tests.support.commands import read_metrics, run_command
from tests.support.config import make_config
from tests.support.hub import local_hub
from tests.support.records import encoder
from tests.support.runs import SETTINGS

pytestmark = pytest.mark.slow

CARD = """---
configs:
- config_name: shapes
  default: true
  data_files:
  - {split: train, path: [shapes/b-*, shapes/a-*]}
  - {split: extra, path: "**/more.parquet"}
- config_name: texts
  data_files: "*.parquet"
- config_name: nested
  data_dir: deep
---
# A data set
"""
SHARDS = [f"data/train-0000{n}-of-00003.parquet" for n in range(3)]
LAYOUTS = {
    "sharded": [*SHARDS, "data/validation-00000-of-00001.parquet"],
    "folders": ["train/a.parquet", "train/b.parquet", "my_dev/c.parquet", "test/train.parquet"],
    "names": ["x-train.parquet", "val2.parquet", "contest.parquet"],
    "plain": ["b.parquet", "deep/a.parquet"],
    "card": [
        *("shapes/a-1.parquet", "shapes/b-1.parquet", "shapes/x/more.parquet", "top.parquet"),
        *("deep/train.parquet", "deep/test.parquet"),
    ],
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # it only reads our folders
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    with local_hub(monkeypatch, tmp_path / "hub-cache") as hub:
        yield hub


def write_set(folder, layout, answer="no."):
    """Writes five records to each file, as datasets does, with their images embedded."""
    for place, name in enumerate(LAYOUTS[layout]):
        numbers = range(5 * place, 5 * place + 5)
        columns = {
            "id": list(numbers),
            "image": [Image.new("RGB", (8, 8), (9 * n, 255 - 8 * n, 7)) for n in numbers],
            "question": ["Which?"] * 5,
            "answer": [f"{answer} {n}" for n in numbers],
        }
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(datasets.Dataset.from_dict(columns).data.table, folder / name)
    if layout == "card":
        (folder / "README.md").write_text(CARD)
    return folder


def opened(tmp_path, *overrides):
    return open_datasets(make_config(tmp_path, *overrides), encoder())


def ids(dataset):
    return [dataset[sample].id for sample in range(len(dataset))]


@pytest.mark.parametrize(
    ("layout", "subset", "splits"),
    [
        ("sharded", "", ["train", "validation", "train[:7]", "train[4:11]", "train[-6:]"]),
        ("sharded", "", ["train[:30%]", "train[30%:]", "train[10%:-20%]", "train[5:99]"]),
        ("folders", "", ["train", "validation", "test"]),
        ("names", "", ["train", "validation"]),
        ("plain", "", ["train"]),
        ("card", "", ["train", "extra"]),
        ("card", "texts", ["train"]),
        ("card", "nested", ["train", "test"]),
    ],
)
def test_subsets_splits_and_slices_match_the_datasets_library(
    hub, tmp_path, layout, subset, splits
):
    folder = write_set(tmp_path / "set", layout)
    hub.add("org/name", folder)
    theirs = datasets.load_dataset(str(folder), subset or None, split=splits, cache_dir=tmp_path)
    for split, expected in zip(splits, theirs, strict=True):
        address = f"hf://org/name{'/' * bool(subset)}{subset}:{split}"
        assert ids(opened(tmp_path, f"data.train={address}")[0]) == list(expected["id"]), split


def test_a_split_that_is_stored_in_two_formats_is_read_once(hub, tmp_path):
    folder = write_set(tmp_path / "set", "plain")
    for name in "b.jsonl", "deep/a.jsonl":
        (folder / name).write_text(json.dumps({"id": 99, "question": "Q", "answer": "A"}) + "\n")
    (folder / "config.json").write_text(json.dumps({"question": "Q", "answer": "A"}))
    hub.add("org/name", folder)
    theirs = datasets.load_dataset(str(folder), split="train", cache_dir=tmp_path)
    assert (
        ids(opened(tmp_path, "data.train=hf://org/name")[0]) == list(theirs["id"]) == [*range(10)]
    )


def test_only_the_needed_files_are_downloaded(hub, tmp_path):
    hub.add("org/name", write_set(tmp_path / "set", "sharded"))
    train, _ = opened(tmp_path, "data.train=hf://org/name", "data.max_samples=3")
    assert (ids(train), hub.downloads) == ([0, 1, 2], SHARDS[:1])
    mixed = "data.train=[hf://datasets/org/name[1:3],{path:'hf://org/name[6:7]',weight:2}]"
    train, val = opened(tmp_path, mixed, "data.val=hf://org/name[:1]")
    assert (ids(train), ids(val)) == ([1, 2, 6, 6], [15])
    assert sorted(hub.downloads) == [*SHARDS[:2], LAYOUTS["sharded"][-1]]


def test_images_beside_a_metadata_file_are_downloaded(hub, tmp_path):
    for split in ("train", "test"):
        (folder := tmp_path / "set" / split).mkdir(parents=True)
        Image.new("RGB", (8, 9), "red").save(folder / "a [1].png")
        (folder / "metadata.csv").write_text("file_name,caption\na [1].png,Red.\n")
    hub.add("org/name", tmp_path / "set")
    train, _ = opened(tmp_path, "data.train=hf://org/name")
    assert train[0].media[0].height == 9
    assert sorted(hub.downloads) == ["train/a [1].png", "train/metadata.csv"]


def test_check_data_counts_both_slices_of_one_file(hub, tmp_path):
    hub.add("org/name", write_set(tmp_path / "set", "sharded"))
    slices = "data.train=hf://org/name[:7]", "data.val=hf://org/name:train[7:]"
    result = run_command("check-data", *slices, f"report={tmp_path / 'report.json'}")
    assert result.code == 0, result.err
    assert json.loads((tmp_path / "report.json").read_text())["records"] == 15


def test_one_of_a_nodes_ranks_downloads(hub, tmp_path):
    hub.add("org/name", write_set(tmp_path / "set", "sharded"))
    arguments = make_config(tmp_path, "data.train=hf://org/name"), encoder()
    hub.download_seconds = 0.5  # so that the others arrive meanwhile
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=open_datasets, args=arguments) for _ in range(3)]
    for act in ("start", "join"):
        for rank in ranks:
            getattr(rank, act)()
    assert [rank.exitcode for rank in ranks] == [0] * 3
    assert sum("/resolve/" in path for path in hub.requests) == 2 * len(SHARDS)  # HEAD and GET


@pytest.mark.exhaustive
def test_a_hub_run_matches_local_losses_and_resumes_at_its_commit(hub, tmp_path, monkeypatch):
    folder = write_set(tmp_path / "set", "sharded")
    first = hub.add("org/name", folder)
    on_hub = "data.train=hf://org/name", "data.val=hf://org/name"

    def losses(name, steps, *data):
        settings = (*SETTINGS, "optim.schedule=constant", f"trainer.max_steps={steps}")
        result = run_command("train", *settings, *data, f"run_dir={tmp_path / name}")
        assert result.code == 0, result.err
        rows = read_metrics(tmp_path / name)
        return [row["train/loss"] for row in rows], rows[-1]["val/loss"]

    files = f"data.train={folder}/data/train-*", f"data.val={folder}/data/validation-*"
    expected = losses("disk", 4, *files)
    losses("hub", 2, *on_hub)
    assert sorted(hub.downloads) == LAYOUTS["sharded"]
    assert read_config(tmp_path / "hub/config.yaml").data.train[0].commit == first

    second = hub.add("org/name", write_set(tmp_path / "new", "sharded", answer="number"))
    hub.requests.clear()
    assert losses("hub", 4, *on_hub) == expected
    assert hub.requests == []

    def answer(address):
        return opened(tmp_path, f"data.train={address}")[0][0].turns[-1].parts[0]

    assert (answer("hf://org/name"), answer(f"hf://org/name@{first}")) == ("number 0", "no. 0")
    hub.downloads.clear()
    assert (answer("hf://org/name"), hub.downloads) == ("number 0", [])
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert make_config(tmp_path, on_hub[0]).data.train[0].commit == second
    assert (answer("hf://org/name"), hub.requests) == ("number 0", [])
    for address in ("hf://org/other", "hf://org/name:validation"):
        with pytest.raises(UserError, match="cannot be reached, and the cache lacks it"):
            answer(address)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://org/gated", "It is gated. Ask for access at http://127.0.0.1"),
        ("hf://org/absent", "The Hub has no such name. Check it or"),
        ("hf://org/name@v9", "no such revision"),
        ("hf://org/name/colours", "no subset colours. Name one of shapes, texts, nested"),
        ("hf://org/name:test", "Name one of train, extra, as in hf://org/name:train"),
        ("hf://org/name[40:]", "holds no record"),
        ("hf://org/name[:0]", "holds no record"),
        ("hf://org/script", "Scripts are not run"),
        ("hf://name", "Write hf://org/name"),
    ],
)
def test_a_wrong_hub_address_gets_a_one_line_error(hub, tmp_path, address, cause):
    folder = write_set(tmp_path / "set", "card")
    hub.add("org/name", folder)
    hub.add("org/gated", folder, gated=True)
    (tmp_path / "script").mkdir()
    (tmp_path / "script/script.py").touch()
    hub.add("org/script", tmp_path / "script")
    result = run_command("train", f"data.train={address}", "logger=none")
    assert result.code == 1
    assert cause in result.err and len(result.err.splitlines()) == 1
