"""Under a kernel memory limit, a run finishes with the same losses as without the limit."""

import json
import sys

import pytest

from nemo_vlm.cli.launcher import restarts
from tests.support.commands import run_command
from tests.support.layouts import model_and_data
from tests.support.objectives import write_jsonl
from tests.support.runs import Run, exhaustive_case, free_port, inject_fault, wait_for_command

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA")]

# A sample's activations take about 45 MB, and its weights and their state 10.
WIDE = (
    *("model.decoder.hidden_size=16", "model.decoder.ffn_hidden_size=2048"),
    *("model.decoder.num_layers=6", "model.decoder.activation=swiglu", "data.system=" + "x" * 200),
    *("data.share_prefixes=false", "data.global_batch_size=8", "trainer.max_steps=3"),
    *(
        "trainer.val_generate_samples=0",
        "checkpoint.every_n_steps=1",
        "checkpoint.background=false",
    ),
)
BY_TOKENS = "tests.support.objectives.by_tokens"
SHORT_ANSWERS = "objective.max_completion_length=3"


def wide(folder, *overrides, **options):
    return Run(folder, *WIDE, *overrides, dropout=False, **options)


def assert_same_losses(run, uncapped):
    for metric in "train/loss", "train/grad_norm", "val/loss":
        actual, expected = (list(filter(None, r.column(metric))) for r in (run, uncapped))
        assert actual == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def assert_like_uncapped(tmp_path_factory):
    uncapped = wide(tmp_path_factory.mktemp("uncapped"))
    uncapped.finish()
    return lambda run: assert_same_losses(run, uncapped)


def test_the_plan_chooses_settings_that_fit(tmp_path, assert_like_uncapped):
    cap = inject_fault("CapMemoryAtStart", step=1, mb=250)
    run = wide(tmp_path / "planned", cap, "memory.fit=true")
    result = run.finish()
    assert "memory.fit chose data.pack_length=" in result.out and "Warning" not in result.err
    assert_like_uncapped(run)
    assert "pack_length: null" in (run.path / "config.yaml").read_text()
    assert "ran out of memory" in wide(tmp_path / "plain", cap, "trainer.max_steps=1").finish().err


def test_one_process_retries_in_place_and_keeps_the_measures_on_resume(tmp_path):
    # A sample takes over 135 MB, or up to 80 with recompute. The cap is far from both, because the
    # heap's fragmentation depends on the tests that ran before.
    deep, cap = "model.decoder.num_layers=18", {"mb": 110, "onednn": False}
    (uncapped := wide(tmp_path / "uncapped", deep)).finish()
    run = wide(tmp_path / "capped", deep, "memory.fit=false", "data.num_workers=1")
    stop = inject_fault("Signal", step=2, name="SIGTERM", to="rank")
    first = run.attempt(inject_fault("CapMemory", step=1, **cap), stop)
    assert first.code == 143 and first.err.count("Warning") == 1, first.err
    assert "Step 1 ran out of memory" in first.err and "full recompute" in first.err
    second = run.finish(inject_fault("CapMemory", step=3, **cap))
    assert "since it ran out" in second.out and "Warning" not in second.err
    assert_same_losses(run, uncapped)
    counts = set(run.column("perf/out_of_memory"))
    assert len(counts) == 1 and min(counts) > 1
    assert len(json.loads((run.path / "run.json").read_text())["starts"]) == 2


@pytest.mark.exhaustive
def test_two_ranks_restart_when_only_one_runs_out_of_memory(tmp_path, assert_like_uncapped):
    run = wide(tmp_path, devices=2)
    result = run.finish(inject_fault("CapMemory", step=1, rank=1, mb=130))
    assert result.err.count("Warning") == result.err.count("A rank ran out of memory") > 0
    assert_like_uncapped(run)
    assert run.column("perf/out_of_memory")[-1] == result.err.count("Warning")


@pytest.mark.exhaustive
def test_two_nodes_restart_from_the_last_checkpoint(tmp_path, assert_like_uncapped):
    run = wide(tmp_path, "trainer.num_nodes=2", inject_fault("ExhaustInPacks", step=3))
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    nodes = [
        run.start(f"run_dir={run.path}{'-2' * n}", env=rendezvous | {"NODE_RANK": n})
        for n in (0, 1)
    ]
    results = [wait_for_command(node) for node in nodes]
    assert [result.code for result in results] == [0, 0], results
    assert_like_uncapped(run)
    starts = json.loads((run.path / "run.json").read_text())["starts"]
    assert [start["after_step"] for start in starts] == [0, 2]
    assert not list(run.path.glob(".restart*"))


def test_a_rank_killed_by_the_oom_killer_restarts(tmp_path, monkeypatch, assert_like_uncapped):
    monkeypatch.setattr(restarts, "_VMSTAT", vmstat := tmp_path / "vmstat")
    vmstat.write_text("oom_kill 0\n")
    run = wide(tmp_path)
    result = run.finish(inject_fault("KillForMemory", step=2, vmstat=vmstat))
    assert "with a pack for each sample" in result.err
    assert_like_uncapped(run)


def test_a_run_that_cannot_fit_fails_before_training(tmp_path):
    result = wide(tmp_path, "memory.limit_gb=0.1").attempt()
    assert result.code == 1 and "GB too little" in result.err and "Traceback" not in result.err
    assert not list((tmp_path / "run").glob("checkpoints/step-*"))


@pytest.mark.exhaustive
def test_a_retry_with_gradient_checkpointing_uses_the_same_dropout_masks(tmp_path):
    overrides = "data.packing=false", "trainer.max_steps=2"
    plain, short = (Run(tmp_path / name, *overrides) for name in ("plain", "short"))
    plain.finish()
    assert "with full recompute" in short.finish(inject_fault("ExhaustOnce", step=1)).err
    assert short.column("train/loss") == pytest.approx(plain.column("train/loss"), rel=1e-6)


@pytest.mark.parametrize(
    ("settings", "metric"),
    [
        (f"objective=grpo objective.rewards={BY_TOKENS} {SHORT_ANSWERS}", "train/grad_norm"),
        exhaustive_case("trainer.val_generate_samples=2", "val/exact_match"),
    ],
)
def test_generation_falls_back_to_one_pack_at_a_time(tmp_path, settings, metric):
    overrides = *settings.split(), "trainer.max_steps=2"
    plain, short = (Run(tmp_path / name, *overrides, dropout=False) for name in ("plain", "short"))
    plain.finish()
    result = short.finish(inject_fault("CapKeys", step=1))
    assert "generation a pack at a time" in result.err and "recompute" not in result.err
    assert short.column(metric)[-1] == pytest.approx(plain.column(metric)[-1], rel=1e-4)


@pytest.mark.exhaustive
def test_teacher_oom_is_attributed_to_the_teachers_pack(tmp_path):
    model = model_and_data("smolvlm")
    overrides = [
        *model,
        model[1].replace("model.pretrained", "objective.teacher"),
        "objective=distill",
    ]
    overrides += ["objective.on_policy=true", SHORT_ANSWERS, "data.pack_length=4000", "logger=none"]
    overrides += [
        "trainer.max_steps=1",
        f"run_dir={tmp_path}",
        inject_fault("ExhaustTeacher", step=1),
    ]
    result = run_command("train", *{word.partition("=")[0]: word for word in overrides}.values())
    assert result.code == 0, result.err
    assert json.loads((tmp_path / "memory.json").read_text())["pack_length"] > 10


def test_dpo_reference_pass_is_retried_with_shorter_packs(tmp_path):
    overrides = "objective=dpo", "data.pack_length=2000", "trainer.max_steps=2"
    plain, short = (Run(tmp_path / name, *overrides, dropout=False) for name in ("plain", "short"))
    for file in tmp_path.glob("*/data/*.jsonl"):
        records = map(json.loads, file.read_text().splitlines())
        write_jsonl([record | {"rejected": "none"} for record in records], file)
    plain.finish()
    assert (
        "The reference model's pass ran out" in short.finish(inject_fault("ExhaustInLongPacks")).err
    )
    for metric in "train/loss", "train/grad_norm":
        assert short.column(metric) == pytest.approx(plain.column(metric), rel=1e-4)
