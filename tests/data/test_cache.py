"""Runs that share a cache leave each other's working copies alone."""

import errno
import gzip
import multiprocessing
import time

import pytest

from nemo_vlm.data import cache, parallel_map
from nemo_vlm.data.dataset import open_datasets
from tests.support import records as r

FORK = multiprocessing.get_context("fork")
SHARDS = 70  # more than stay open


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel_map, "_ALONE_SECONDS", 1000)
    (tmp_path / "shards").mkdir()
    paths = [tmp_path / "shards" / f"{n:02}.jsonl.gz" for n in range(SHARDS)]
    for number, path in enumerate(paths):
        path.write_bytes(gzip.compress(r.json_lines([r.llava("q", f"a{number}")]).encode()))
    r.encoder()
    return paths


def start(tmp_path):
    return open_datasets(r.config_for(tmp_path / "cache", tmp_path / "shards"), r.encoder())[0]


def chmod_and_check(tmp_path, shards):
    """From another process, as nemo-vlm-check-data would. Gives the number of copies left."""
    time.sleep(0.02)  # a tick of the file system's clock
    for path in shards:
        path.chmod(0o664)
    check = FORK.Process(target=start, args=(tmp_path,))
    check.start()
    check.join()
    assert check.exitcode == 0
    return len(list((tmp_path / "cache" / "data").glob("*.unpacked")))


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_live_run_keeps_its_copies(tmp_path, shards, monkeypatch, has_locks):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if not has_locks:
        monkeypatch.setattr(cache.fcntl, "flock", no_locks)
    live = start(tmp_path)
    assert chmod_and_check(tmp_path, shards) == 2 * SHARDS
    assert [sample.turns[-1].parts[0] for sample in live] == [f"a{n}" for n in range(SHARDS)]


def test_the_copies_of_a_killed_run_are_removed(tmp_path, shards):
    started = FORK.Event()
    run = FORK.Process(target=lambda: (start(tmp_path), started.set(), time.sleep(600)))
    run.start()
    try:
        assert started.wait(60)
    finally:
        run.kill()
        run.join()
    assert chmod_and_check(tmp_path, shards) == SHARDS
    assert not list((tmp_path / "cache" / "readers").iterdir())
