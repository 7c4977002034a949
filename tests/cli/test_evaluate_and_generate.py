"""evaluate, generate and the Python API, on a tiny model that has learnt to name colours."""

import json
import re
import shlex

import av
import numpy as np
import pytest
from PIL import Image
from scipy import stats

import nemo_vlm
import nemo_vlm.cli.evaluate_job  # imported once, before the commands are forked
import nemo_vlm.training.run
from nemo_vlm.cli.evaluate import baseline_config
from nemo_vlm.config import progress
from nemo_vlm.config.errors import UserError
from nemo_vlm.generation.api import build_question
from tests.support.commands import RunningCommand, read_metrics, run_command
from tests.support.config import make_config
from tests.support.logged import offline_runs
from tests.support.published import tiny_checkpoint

pytestmark = pytest.mark.slow

COLOURS = ("red", "blue", "yellow")
PROMPT = "What's this, exactly? (50% sure) ${x}"


def write_records(path, records):
    lines = [
        json.dumps({"conversations": [{"from": "gpt", "value": answer}], "image": image, **rest})
        for image, answer, rest in records
    ]
    path.write_text("\n".join(lines) + "\n")
    return path


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours") / "é, [a=b] c"
    folder.mkdir()
    for colour in COLOURS:
        Image.new("RGB", (32, 32), colour).save(folder / f"{colour}.png")
    # Truncated below, so only its header is valid.
    Image.effect_noise((64, 64), 50).save(folder / "torn.png")
    (folder / "torn.png").write_bytes((folder / "torn.png").read_bytes()[:500])
    train = write_records(folder / "train.jsonl", [(f"{c}.png", c, {}) for c in COLOURS])
    # The third reference is wrong, and the last one differs only in case and a full stop.
    val = [("blue.png", "blue", {"id": "b"}), ("red.png", "red", {"id": 0})]
    val += [("yellow.png", "dark yellow", {}), ("red.png", "Red.", {})]
    write_records(folder / "val.jsonl", val)
    result = run_command(
        "train",
        *(f"data.train={train}", f"data.val={folder / 'val.jsonl'}", f"run_dir={folder / 'run'}"),
        *(f"data.prompt={PROMPT}", "data.system=Be brief.", "data.num_workers=0"),
        *("trainer.max_steps=60", "trainer.val_check_interval=60", "optim.lr=3e-3"),
        f"cache_dir={folder / 'cache'}",
    )
    assert result.code == 0, result.err
    (folder / "train.out").write_text(result.out + result.err)
    return folder


def command(name, folder, *overrides):
    model = f"model.pretrained={folder / 'run'}"
    return run_command(name, model, f"cache_dir={folder / 'cache'}", *overrides)


def evaluate(folder, out, *overrides, val="val.jsonl"):
    return command("evaluate", folder, f"data.val={folder / val}", f"run_dir={out}", *overrides)


def test_training_reports_to_the_terminal_and_to_wandb(folder):
    output = (folder / "train.out").read_text()
    assert "Warning" not in output
    assert len(output.splitlines()) < 45
    for expected in ("step 60/60", "exact match 75.0%", "(expected: dark yellow)", "wandb sync"):
        assert expected in output
    (run,) = offline_runs(folder / "run")
    logged = [row for row in run.history if "train/loss" in row]
    written = read_metrics(folder / "run")
    assert [{key: a[key] for key in b} for a, b in zip(logged, written, strict=True)] == written


@pytest.mark.parametrize(
    "layout",
    [
        [],
        ["trainer.devices=3"],
        pytest.param(
            ["trainer.devices=2", "strategy.pipeline_model_parallel_size=2"],
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["one process", "data parallel", "pipeline"],
)
def test_evaluate_writes_predictions_scores_and_a_page(folder, tmp_path, layout):
    result = evaluate(folder, tmp_path, *layout)
    assert result.code == 0, result.err
    predictions = rows(tmp_path / "predictions.jsonl")
    assert [(p["id"], p["prediction"], p["reference"], p["right"]) for p in predictions] == [
        ("b", "blue", "blue", True),
        (0, "red", "red", True),
        (3, "yellow", "dark yellow", False),
        (4, "red", "Red.", True),
    ]
    (scores,) = read_metrics(tmp_path)
    assert scores["confidence/answers/accuracy_at_100"] == 0.75
    assert scores["confidence/answers/threshold_at_25"] == max(p["confidence"] for p in predictions)
    assert "most confident answers" in result.out
    assert [{key: scores[key] for key in scores if key.startswith("val/")}] == [
        pytest.approx(
            {
                "val/loss": read_metrics(folder / "run")[-1]["val/loss"],
                "val/exact_match": 3 / 4,
                "val/token_f1": (3 + 2 / 3) / 4,
                "val/anls": (2 + 6 / 11 + 3 / 4) / 4,
                "val/samples": 4,
                "val/cut_off": 0,
                "val/skipped": 0,
            },
            rel=1e-4,
        )
    ]
    files = [str(folder / f"{colour}.png") for colour in ("blue", "red", "yellow", "red")]
    assert [(p["images"], p["videos"]) for p in predictions] == [([file], []) for file in files]
    page = (tmp_path / "answers.html").read_text()
    assert page.count("<img") == 4 and [page.count(file) for file in files] == [1, 2, 1, 2]
    assert result.out.count("exact_match") == 1


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_each_phase_of_an_evaluation_reports_completion_once(
    folder, tmp_path, monkeypatch, devices
):
    for name in ("_FIRST_LINE_S", "_BETWEEN_LINES_S"):
        monkeypatch.setattr(progress, name, 0)
    result = evaluate(folder, tmp_path, "data.global_batch_size=2", f"trainer.devices={devices}")
    for end in (
        "Computing the loss  2/2 batches",
        "Answering  4/4 answers",
        "Reading the questions  4/4 records",
        "Scoring  4/4 answers",
        "Drawing the page  4/4 answers",
    ):
        assert result.err.count(f"{end}  0:00:00 left") == 1, result.err


@pytest.mark.exhaustive
def test_evaluate_counts_what_was_cut_off_or_skipped(folder, tmp_path):
    records = [(f"{name}.png", name, {}) for name in ("torn", "yellow", "absent", "red")]
    write_records(folder / "bad.jsonl", records)

    rejected = evaluate(folder, tmp_path, "data.max_bad_fraction=0.3", val="bad.jsonl")
    assert rejected.code == 1
    assert "2 of the 4 records" in rejected.err

    settings = ["data.max_bad_fraction=0.5", "generation.max_new_tokens=5", "logger=csv"]
    result = evaluate(folder, tmp_path, *settings, val="bad.jsonl")
    assert result.code == 0, result.err
    predictions = rows(tmp_path / "predictions.jsonl")
    assert [(p["prediction"], p["cut_off"]) for p in predictions] == [
        ("yello", True),
        ("red", False),
    ]
    assert sorted(row["line"] for row in rows(tmp_path / "skipped.jsonl")) == [1, 3]
    (scores,) = read_metrics(tmp_path)
    assert (scores["val/cut_off"], scores["val/skipped"]) == (1, 2)
    assert "cut off" in result.err
    assert "val/anls" in (tmp_path / "metrics.csv").read_text()

    assert evaluate(folder, tmp_path).code == 0
    assert len(rows(tmp_path / "predictions.jsonl")) == 4
    assert not (tmp_path / "skipped.jsonl").exists()


@pytest.mark.exhaustive
def test_evaluate_without_data_suggests_the_runs_validation_data(folder, tmp_path):
    def advice(run):
        result = run_command("evaluate", f"model.pretrained={run}", cwd=tmp_path)
        assert (result.code, result.out) == (1, "")
        return shlex.split(result.err.partition("validation data: ")[2])

    assert advice(folder / "run") == [f"data.val={folder / 'val.jsonl'}"]

    run, out, cache = tmp_path / "run", tmp_path / "scores", f"cache_dir={folder / 'cache'}"
    split = [f"data.train={folder / 'train.jsonl'}", "data.val_fraction=0.3"]
    settings = ["data.prompt=Colour?", "data.num_workers=0", "trainer.max_steps=1", "logger=none"]
    assert run_command("train", *split, *settings, f"run_dir={run}", cache).code == 0
    assert advice(run) == split
    result = run_command("evaluate", f"model.pretrained={run}", *split, f"run_dir={out}", cache)
    assert result.code == 0, result.err
    (scores,) = read_metrics(out)
    assert scores["val/samples"] == 1
    assert scores["val/loss"] == pytest.approx(read_metrics(run)[-1]["val/loss"], rel=1e-4)


def test_out_of_memory_advice_for_generate_names_no_training_settings(folder, monkeypatch):
    def run_out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr("nemo_vlm.generation.session.Session.__init__", run_out_of_memory)
    result = command("generate", folder, f"image={folder / 'red.png'}")
    assert result.code == 1 and "generation.max_new_tokens" in result.err
    assert not re.search("recompute|optim|peft|resumes", result.err)


def length(prediction, references, scale):
    return len(prediction) * scale


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_evaluate_compares_with_a_baseline(folder, tmp_path, devices):
    """The baseline is of another family, never ends an answer, and cannot fit one record."""
    base = tiny_checkpoint("smolvlm", tmp_path / "base")
    (base / "nemo_vlm.json").write_text(json.dumps({"data": {"seq_length": 150}}))
    records = [("blue.png", "blue", {}), ("red.png", "red", {"system": "Be brief. " * 12})]
    records += [("red.png", "red", {}), ("yellow.png", "gold", {"answers": ["yellow"]})]
    write_records(folder / "compared.jsonl", [*records, ("blue.png", "sky", {})])
    settings = [f"trainer.devices={devices}", "data.max_bad_fraction=0.5"]
    settings += [f"metrics.long._target_={__name__}.length", "metrics.long.scale=2"]
    settings += [f"data.val={folder / 'compared.jsonl'}", f"cache_dir={folder / 'cache'}"]

    def scores(name, model, *overrides):
        out = f"run_dir={tmp_path / name}"
        result = run_command("evaluate", f"model.pretrained={model}", out, *settings, *overrides)
        assert result.code == 0, result.err
        return *read_metrics(tmp_path / name), rows(tmp_path / name / "predictions.jsonl"), result

    both, predictions, result = scores("both", folder / "run", f"baseline={base}")
    alone, baseline_predictions, _ = scores(
        "alone", base, f"data.prompt={PROMPT}", "data.system=Be brief."
    )
    assert [p["line"] for p in predictions] == [1, 3, 4, 5]
    assert [p["baseline_prediction"] for p in predictions] == [
        p["prediction"] for p in baseline_predictions
    ]
    alone = {key: value for key, value in alone.items() if key.startswith("val/")}
    assert {key: both[key.replace("val/", "baseline/")] for key in alone} == pytest.approx(alone)
    assert (both["val/exact_match"], both["val/skipped"], both["val/long"]) == (3 / 4, 1, 17 / 2)
    assert both["difference/exact_match"] == 3 / 4
    # Three images: blue gains one of two, red one and yellow one.
    margin = stats.t.ppf(0.975, 2) * (1.5 * ((1 - 1.5) ** 2 + 2 * 0.25**2) / 16) ** 0.5
    assert both["difference_low/exact_match"] == pytest.approx(3 / 4 - margin)
    assert f"{3 / 4 - margin:+.4f} to {3 / 4 + margin:+.4f}" in result.out
    page = (tmp_path / "both/answers.html").read_text()
    assert re.findall("<h2.*>(.*)</h2>", page) == ["Better (3)", "Wrong in both (1)"]

    scores("swapped", base, f"baseline={folder / 'run'}", f"data.prompt={PROMPT}")
    assert "Worse (3)" in (tmp_path / "swapped/answers.html").read_text()
    rejected = evaluate(folder, tmp_path / "none", "baseline=absent")
    assert rejected.code == 1 and rejected.err.startswith("Error: baseline: There is no folder")


def test_a_published_baseline_inherits_the_models_data_settings(tmp_path):
    base, tuned = (tiny_checkpoint("qwen2_vl", tmp_path / name) for name in ("base", "tuned"))
    trained = {"max_pixels": 9000, "prompt": "Why?", "columns": {"answer": ["label"]}}
    (tuned / "nemo_vlm.json").write_text(json.dumps({"data": trained}))

    def baseline(model, other, *overrides):
        config = make_config(tmp_path, f"model.pretrained={model}", *overrides, command="evaluate")
        data = baseline_config(config, str(other)).data
        return data.max_pixels, data.prompt, data.columns.answer

    assert baseline(tuned, base) == (9000, "Why?", ("label",))
    assert baseline(base, tuned, "data.max_pixels=20000") == (9000, None, None)


def test_evaluate_does_not_overwrite_other_metrics_files(folder, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine\n")
    for out, cause in ((folder / "run", "holds a training run"), (tmp_path, "not from an eval")):
        before = (out / "metrics.jsonl").read_bytes()
        result = evaluate(folder, out)
        assert (result.code, result.out) == (1, "")
        assert cause in result.err
        assert (out / "metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("colour", "settings"),
    [
        ("blue", []),
        (
            "yellow",
            [f"prompt={PROMPT}", "trainer.devices=2", "strategy.tensor_model_parallel_size=2"],
        ),
    ],
)
def test_generate_prints_only_the_answer(folder, colour, settings):
    result = command("generate", folder, f"image={folder / colour}.png", *settings)
    assert result == (0, f"{colour}\n", "")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["image=absent.png"], "absent.png"),
        (["image=[{0}/red.png,{0}/blue.png]", "prompt=<image> alone"], "2 image"),
        (["image={0}/"], "is a folder. Name a file"),
        (["video={0}"], "is a folder. Name a file"),
        (["image={0}/red.png", "system=" + "long " * 500], "data.seq_length"),
        (["image={0}/torn.png"], "torn.png"),
        (["video={0}/val.jsonl"], "val.jsonl"),
        (["data.prompt=null"], "Add prompt="),
        (["image={0}/red.png", "data.seq_length=40"], "data.seq_length"),
    ],
)
def test_generate_explains_a_mistake(folder, tmp_path, settings, cause):
    (tmp_path / "plain").symlink_to(folder)
    result = command("generate", folder, *(s.format(tmp_path / "plain") for s in settings))
    assert (result.code, result.out) == (1, "")
    assert cause in result.err
    assert len(result.err.splitlines()) == 1


def test_lists_of_media_keep_their_order(folder, tmp_path):
    clip = tmp_path / "clip.mp4"
    with av.open(clip, "w") as file:
        stream = file.add_stream("mpeg4", rate=2, width=32, height=32)
        for _ in range(4):
            file.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 32), "blue"))))
        file.mux(stream.encode())
    images = [folder / "red.png", folder / "blue.png"]
    data = make_config(tmp_path).data
    question = build_question("<image> <video> <image>", images, [clip], data)
    assert [media.file for media in question.media] == [images[0], clip, images[1]]
    assert [media.file for media in build_question("Why?", images, clip, data).media] == [
        *images,
        clip,
    ]

    lists = [f"image=[{images[1]},{images[1]}]", f"video=[{clip}]", "generation.max_new_tokens=2"]
    result = command("generate", folder, *lists)
    assert (result.code, len(result.out.strip())) == (0, 2)
    assert result.err.startswith("Warning: The answer was cut off")


def test_the_python_api_answers_and_validates_its_arguments(folder):
    def use():
        model = nemo_vlm.load(folder / "run", f"cache_dir={folder / 'cache'}")
        assert (model.config.data.prompt, model.config.data.system) == (PROMPT, "Be brief.")
        assert model.ask(PROMPT, image=folder / "red.png") == "red"
        assert model.ask(image=(folder / "blue.png").read_bytes(), max_new_tokens=2) == "bl"
        assert model.ask(image=[Image.new("RGB", (50, 20), "yellow")]) == "yellow"
        with pytest.raises(UserError, match="temperature"):
            model.ask("Why?", temprature=1.0)
        with pytest.raises(UserError, match=r"data\.seq_length"):
            model.ask("Why?", system="long " * 500)
        assert model.ask(image=folder / "red.png", system="Be brief.") == "red"
        for wrong, cause in (
            ({"prompt": {"role": "user"}}, "prompt must be a string, not dict"),
            ({"prompt": Image.new("RGB", (8, 8))}, "as image="),
            ({"system": ["Be brief."]}, "system must be a string"),
            ({"image": np.zeros((8, 8, 3))}, "not ndarray"),
            ({"image": [7]}, "not int"),
            ({"max_tokens": 7}, "max_new_tokens"),
        ):
            with pytest.raises(UserError, match=cause):
                model.ask(**wrong)
        with pytest.raises(UserError, match="top_p"):
            model.ask("Why?", top_p=2)
        with pytest.raises(UserError, match="torchrun"):
            nemo_vlm.load(folder / "run", "trainer.devices=2")
        assert nemo_vlm.load(folder / "run").ask(image=str(folder / "blue.png")) == "blue"

    result = RunningCommand(use, []).wait()  # a fork, as the model joins a process group
    assert result.code == 0, result.err
