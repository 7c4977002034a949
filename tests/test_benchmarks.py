import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.nn.test_packed_attention import one_query_at_a_time
from tests.support.layouts import examples_of
from tests.support.published import tiny_checkpoint
from tests.support.reference import Inputs, load_model

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from contest import report

    return report


def trial(trainer, **changes):
    return {
        "workload": "full",
        "trainer": trainer,
        "micro_batch": 1,
        "attention": "sdpa",
        "began": 0,
        "conditions": {"precision": "32"},
        "overrides": [],
        "lora": False,
        "tokens": [100, 100],
        "flops": [1, 1],
        "seconds": [9, 1],
        "losses": [2.0, 1.0],
        "grad_norms": [4.0, 3.0],
        "memory_gb": 1,
        "peak_flops": 1,
    } | changes


@pytest.mark.parametrize("kind", ["losses", "grad_norms"])
@pytest.mark.parametrize("factor", [1.001, math.nan])
def test_a_peer_that_computes_something_else_is_reported(report, kind, factor):
    ours, peer = trial("nemo-vlm"), trial("transformers")
    assert not report.disagreements(report.standings([ours, peer]))
    peer[kind][1] *= factor
    (problem,) = report.disagreements(report.standings([ours, peer]))
    assert kind in problem


def test_a_run_with_overrides_stands_beside_the_plain_one(report):
    trials = [
        trial("nemo-vlm"),
        trial("transformers", seconds=[9, 2]),
        trial("transformers", seconds=[9, 8], micro_batch=2),
        trial("nemo-vlm", seconds=[9, 4], began=1, overrides=["data.packing=false"]),
    ]
    table = report.table(report.standings(trials))
    assert "| nemo-vlm | 100 (100–100; 1) | 2.00× |" in table
    assert "| nemo-vlm data.packing=false | 25 (25–25; 1) | 0.50× |" in table


def test_a_trainer_is_not_charged_for_the_others_turns(report):
    from contest.watch import discount_pauses

    rows = [{"perf/step_s": 7}, {"perf/step_s": 4}]  # from 9 to 16, and from 16 to 20
    discount_pauses(rows, 20, [(5, 7), (10, 12), (13, 15), (17, 19.5)])
    assert rows == [{"perf/step_s": 3}, {"perf/step_s": 1.5}]


@pytest.mark.exhaustive
@pytest.mark.parametrize("workload", ["full", "internvl-full"])
def test_the_contest_runs_and_agrees_with_transformers(workload, report, tmp_path):
    if report.WORKLOADS[workload].lacks_torchvision:
        pytest.skip("it needs torchvision")
    records = []
    for number in range(8):
        Image.effect_noise((112, 140), 10 + number).save(image := tmp_path / f"{number}.png")
        turns = [("user", f"<image>Is it {number}?"), ("assistant", "Noise.")]
        messages = [{"role": role, "content": text} for role, text in turns]
        records.append(json.dumps({"messages": messages, "images": [str(image)]}) + "\n")
    (data := tmp_path / "train.jsonl").write_text("".join(records))
    options = (
        f"--size toy --workloads {workload} --trainers nemo-vlm transformers --micro-batches 2"
    )
    options += " --steps 1 --set data.global_batch_size=2" * (workload != "full")
    command = [sys.executable, BENCHMARKS / "speed.py", *options.split(), "--repeats", "1"]
    subprocess.run([*command, "--data", data, "--out", tmp_path / "out"], check=True)
    ours, peer = json.loads((tmp_path / "out/trials.json").read_text())
    assert ours["grad_norms"] == pytest.approx(peer["grad_norms"], rel=1e-4)


@pytest.mark.slow
def test_transformers_gets_the_same_results_from_torchs_flash_operator(
    report, tmp_path, monkeypatch
):
    """Only a GPU has that operator, so a plain loop stands in for it. The batch has padding."""
    from contest.peer import use_torch_flash
    from transformers import modeling_flash_attention_utils as utilities

    def kernel(q, k, v, cu_q, cu_k, _longest_q, _longest_k, _dropout, causal, _debug, scale):
        calls.append(cu_q is None)
        if cu_q is None:
            cu_q, cu_k = (torch.arange(len(t) + 1) * t.shape[1] for t in (q, k))
        flat = (t.flatten(0, -3) for t in (q, k, v))
        return [one_query_at_a_time(*flat, cu_q, cu_k, -1, 0 if causal else -1, scale).view_as(q)]

    def results():
        labels = inputs["input_ids"].clone()
        labels[:, :2] = -100  # the padding predicts nothing
        loss = model(**inputs, labels=labels).loss
        answers = model.generate(**inputs, max_new_tokens=3, do_sample=False, min_new_tokens=3)
        return loss, torch.autograd.grad(loss, list(model.parameters())), answers

    source, calls = tiny_checkpoint("qwen3_vl", tmp_path), []
    model, prompt = load_model(source), Inputs(source).prompt(examples_of("qwen3_vl")[4])
    inputs = {name: torch.cat([tensor, tensor]) for name, tensor in prompt.items()}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    inputs["attention_mask"][0, 0] = 0
    expected = results()
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", kernel)
    monkeypatch.setattr(utilities, "_lazy_imports", utilities._lazy_imports)  # to restore it
    use_torch_flash(model)
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-5)
    assert calls


@pytest.mark.exhaustive
def test_the_decoding_benchmark_runs_the_current_loop():
    command = [sys.executable, BENCHMARKS / "host.py", "--workloads", "decode"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "| 256 | 2000 |" in result.stdout


@pytest.mark.exhaustive
def test_the_leak_benchmark_reads_a_run_that_validates_before_training():
    command = [sys.executable, BENCHMARKS / "steady.py", "memory", "--steps=20", "logger=none"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    step, mebibytes, files = result.stdout.splitlines()[-1].split()
    assert step == "20" and float(mebibytes) > 0 and int(files) > 0
