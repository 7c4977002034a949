"""Tests with the train command that file formats and bad samples do not change the losses."""

import json

import PIL.Image
import pytest

import nemo_vlm.training.run  # noqa: F401 (imported once here, and not in every fork)
from tests.support import records as r
from tests.support.commands import read_metrics, run_command

pytestmark = pytest.mark.slow


def train(folder, data, *overrides):
    """Trains two full-batch steps. Returns their losses and gradient norms, and the run folder."""
    run_dir = folder / f"run-{data.name}"
    result = run_command(
        "train",
        *(f"data.train={data}", f"run_dir={run_dir}", f"cache_dir={folder / 'cache'}"),
        *("logger=none", "trainer.max_steps=2", "optim.warmup_steps=0", "data.num_workers=0"),
        *overrides,
    )
    assert result.code == 0, result.err
    rows = read_metrics(run_dir)
    return [row[key] for row in rows for key in ("train/loss", "train/grad_norm")], run_dir


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    r.write_examples(folder)
    metrics, _ = train(folder, r.write_form(folder, "llava", "lines.jsonl"))
    assert len(set(metrics)) == 4
    return folder, metrics


@pytest.mark.parametrize(
    ("form", "container"),
    [
        ("finevision", "rows.parquet"),
        ("flat", "table.csv"),
        pytest.param("openai-data", "array.json.gz", marks=pytest.mark.exhaustive),
        pytest.param("swift", "shard.tar", marks=pytest.mark.exhaustive),
        pytest.param("trl-embedded", "stream.arrow", marks=pytest.mark.exhaustive),
    ],
)
def test_every_format_trains_with_the_same_losses(clean, form, container):
    folder, expected = clean
    assert train(folder, r.write_form(folder, form, container))[0] == expected


@pytest.mark.parametrize("name", ["a.pdf", pytest.param("a.tif", marks=pytest.mark.exhaustive)])
def test_a_document_trains_like_the_images_of_its_pages(tmp_path, name):
    first, *rest = pages = [PIL.Image.new("L", (50, 25), grey) for grey in (0, 120, 240)]
    first.save(tmp_path / name, save_all=True, append_images=rest, dpi=(300, 300))
    for number, page in enumerate(pages, start=1):
        page.save(tmp_path / f"{number}.png")
    by_pages = [r.llava("<image>q", "a", image=name, pages=pages) for pages in ([3], "1-2")]
    by_images = [r.llava("q", "a", image=files) for files in (["3.png"], ["1.png", "2.png"])]
    expected, _ = train(tmp_path, r.write_lines(tmp_path / "images.jsonl", by_images))
    data = r.write_lines(tmp_path / "pages.jsonl", by_pages)
    assert train(tmp_path, data, "data.num_workers=1")[0] == expected


@pytest.mark.parametrize(
    "layout",
    [
        [],
        pytest.param(
            ["trainer.devices=2", "strategy.pipeline_model_parallel_size=2"],
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["one process", "pipeline"],
)
def test_bad_samples_do_not_change_the_loss_of_a_step(clean, layout):
    folder, expected = clean
    (folder / "cut.jpg").write_bytes(r.image_bytes(r.noise(64, 64), "JPEG")[:1500])
    first, *others = (r.llava(q, a, image=name) for name, q, a in r.EXAMPLES)
    bad = [r.llava("q", "a long answer", image=name) for name in ("cut.jpg", "absent.jpg")]
    data = r.write_lines(folder / f"bad{len(layout)}.jsonl", [first, *bad, *others])
    metrics, run_dir = train(folder, data, "data.max_bad_fraction=0.9", *layout)
    assert metrics == pytest.approx(expected, rel=1e-4)
    skipped = map(json.loads, (run_dir / "skipped.jsonl").read_text().splitlines())
    assert sorted((row["file"], row["line"]) for row in skipped) == [(str(data), 2), (str(data), 3)]
