import itertools
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_vlm import VisionConfig, VisionEncoder
from nemo_vlm.data.batching.pack import DUMMY_PACK, PackedSample, Picture
from nemo_vlm.models.native.vision.cache import FeatureCache
from nemo_vlm.parallel.device import onednn
from tests.support.runs import Run

VISION = VisionConfig(hidden_size=8, patch_size=2, deepstack_layers=(0,))
ENTRY_BYTES = 2 * 4 * 8 * 4 + 32


class Cache(FeatureCache):
    """Counts the times that its encoder runs."""

    def __init__(self, folder, max_bytes=1e6, vision=VISION, flops=None):
        torch.manual_seed(0)
        super().__init__(VisionEncoder(vision).requires_grad_(False), folder, max_bytes, flops)
        self.runs = []
        self.encoder.register_forward_hook(lambda *_: self.runs.append(1))

    def check(self, pack):
        """Returns whether the cache hit, and asserts that its output equals the encoder's."""
        self.runs.clear()
        features, hit = self.features(pack), not self.runs
        self.flush()
        expected = self.encoder(torch.from_numpy(pack.pixels), pack.grids)
        torch.testing.assert_close(features, [expected.features, *expected.taps])
        return hit


def images(*seeds):
    pixels = [np.random.default_rng(seed).integers(0, 255, (4, 12), np.uint8) for seed in seeds]
    return replace(
        DUMMY_PACK,
        samples=tuple(PackedSample(seed, np.zeros(0)) for seed in seeds),
        grids=np.array([[1, 2, 2]] * len(seeds)),
        grid_samples=np.arange(len(seeds)),
        pixels=np.concatenate(pixels),
    )


def test_each_image_is_encoded_once_even_by_another_run(tmp_path):
    assert not Cache(tmp_path).check(images(0, 1))
    assert Cache(tmp_path).check(images(1, 0, 1))


def test_a_changed_pixel_size_weight_or_normalisation_misses(tmp_path):
    Cache(tmp_path).check(images(0))
    touched, retrained = images(0), Cache(tmp_path)
    touched.pixels[3, 11] += 1
    list(retrained.encoder.parameters())[-1][0] += 1e-3
    assert not Cache(tmp_path).check(touched)
    assert not Cache(tmp_path).check(replace(images(0), grids=np.array([[1, 1, 4]])))
    assert not retrained.check(images(0))
    assert not Cache(tmp_path, vision=replace(VISION, image_mean=(0.4,) * 3)).check(images(0))
    assert Cache(tmp_path, vision=replace(VISION, cpu_offloading=True)).check(images(0))


def test_features_from_another_matmul_library_miss(tmp_path, monkeypatch):
    for is_enabled in False, True:
        monkeypatch.setattr(onednn, "is_enabled", lambda answer=is_enabled: answer)
        assert not Cache(tmp_path).check(images(0))


def test_a_miss_does_not_wait_for_its_copy_and_serves_before_it_is_written(tmp_path, monkeypatch):
    arrived, cache = threading.Event(), Cache(tmp_path)
    monkeypatch.setattr(torch.cpu.Event, "synchronize", lambda _: arrived.wait(60))
    first, second = cache.features(images(0)), cache.features(images(0))
    torch.testing.assert_close(second, first)
    assert len(cache.runs) == 1 and not list(tmp_path.iterdir())
    arrived.set()
    cache.flush()
    assert Cache(tmp_path).check(images(0))


def test_batched_misses_are_encoded_in_one_call(tmp_path):
    cache = Cache(tmp_path)
    cache.together = True
    cache.check(images(1))
    assert not cache.check(images(0, 1, 2, 0, 3))
    assert len(cache.runs) == 1 + 1  # one more for `check`'s reference
    assert cache.check(images(3, 2, 0))
    assert not Cache(tmp_path).check(images(3))  # a deterministic run has separate entries


@pytest.mark.parametrize(("flops", "stays_on"), [(1, False), (10**18, True)])
def test_the_cache_turns_off_when_reading_is_slower(tmp_path, monkeypatch, flops, stays_on):
    cache = Cache(tmp_path, flops=lambda _: flops)
    slow_disk = SimpleNamespace(perf_counter=itertools.count(0, 1.5).__next__)
    monkeypatch.setattr("nemo_vlm.models.native.vision.cache.time", slow_disk)
    assert [cache.check(images(0)) for _ in range(4)] == [False, True, True, stays_on]


def test_images_are_keyed_by_the_digests_from_the_data_workers(tmp_path):
    def encodings(digest, value):
        picture = Picture(0, np.full((1, 4, 4, 1), value, np.uint8), digest)
        cache.features(replace(images(0), pixels=None, pictures=(picture,)))
        return len(cache.runs)

    cache = Cache(tmp_path)
    assert [encodings(b"a", 1), encodings(b"a", 2), encodings(b"b", 1)] == [1, 1, 2]


@pytest.mark.parametrize(
    "spoil",
    [lambda b: b"", lambda b: b[:100], lambda b: bytes(8) + b[8:], lambda b: bytes(len(b))],
)
def test_a_damaged_entry_is_recomputed(tmp_path, spoil):
    cache = Cache(tmp_path)
    cache.check(images(0))
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(spoil(entry.read_bytes()))
    assert [cache.check(images(0)), cache.check(images(0))] == [False, True]


def test_two_runs_keep_the_cache_within_its_size_and_evict_the_oldest(tmp_path):
    caches = Cache(tmp_path, 3.5 * ENTRY_BYTES), Cache(tmp_path, 3.5 * ENTRY_BYTES)
    for seed in range(8):
        caches[seed % 2].check(images(seed))
        assert sum(entry.stat().st_size for entry in tmp_path.iterdir()) <= 3.5 * ENTRY_BYTES
    assert caches[0].check(images(7)) and not caches[0].check(images(0))


def test_only_media_that_recur_are_kept(tmp_path):
    cache = Cache(tmp_path)
    cache.recurring = np.array([False, True])
    assert cache.serves(images(0, 1)) and not cache.serves(images(0))
    cache.check(images(0, 1))
    assert [cache.check(images(0)), cache.check(images(1))] == [False, True]


def test_an_unwritable_folder_logs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert not Cache(tmp_path / "file/features").check(images(0, 1))
    assert len(caplog.records) == 1


@pytest.mark.slow
def test_the_cache_does_not_change_the_loss(tmp_path):
    def train(name, *overrides):
        run = Run(tmp_path / name, "model.freeze=[vision]", f"cache_dir={tmp_path}", *overrides)
        run.finish()
        return run

    off = train("off", "feature_cache.enabled=false")
    assert not (tmp_path / "features").exists()
    cold, warm = train("cold"), train("warm")
    assert len(list((tmp_path / "features").iterdir())) == 12
    assert warm.outcome() == cold.outcome()
    assert cold.column("train/loss") == pytest.approx(off.column("train/loss"), rel=1e-5)
