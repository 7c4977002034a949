"""Runs whole steps of full-size models on one rank of a layout, with the real data pipeline."""

import json
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
import triton
from PIL import Image
from torch.testing._internal.distributed.fake_pg import FakeStore

from nemo_vlm.building import make_loader
from nemo_vlm.config.objective import ObjectiveConfig
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.models.native import decoding
from nemo_vlm.models.native.model import NativeModel
from nemo_vlm.nn.decode_kernels import TritonDecodeStep
from nemo_vlm.objectives.runtime.batch import RunProgress
from nemo_vlm.objectives.runtime.loss import step_loss_async
from nemo_vlm.objectives.runtime.runner import ObjectiveRunner
from nemo_vlm.parallel.groups import initialize_model_parallel
from nemo_vlm.resolve import load_config
from nemo_vlm.training.gradients import wrap_in_ddp
from nemo_vlm.training.optimizer import Optimizer
from tests.cuda.fake.h100 import COUNTS, Watch, fake_tensors, in_a_fork
from tests.support.commands import run_command
from tests.support.layouts import layout

GRPO = "objective=grpo objective.num_generations=2 objective.max_completion_length=3"


def overrides(folder, model, settings, samples):
    """Writes samples of a 608 by 640 image, a question and an answer. Returns the overrides."""
    random, lines = np.random.default_rng(0), []
    for number in range(samples):
        picture = random.integers(0, 256, (608, 640, 3), dtype=np.uint8)
        Image.fromarray(picture).save(folder / f"{number}.jpg")
        turns = [("user", "<image>What is in it?"), ("assistant", "Noise, in every colour.")]
        record = {"messages": [{"role": role, "content": text} for role, text in turns]}
        record |= {"rejected_response": "A cat."} if "dpo" in settings else {}
        lines.append(json.dumps(record | {"images": [f"{number}.jpg"]}) + "\n")
    (data := folder / "train.jsonl").write_text("".join(lines))
    return [
        *(f"model={model}", "model.pretrained=null", "model.compile=false", f"data.train={data}"),
        *(f"data.global_batch_size={samples}", "data.num_workers=0", "data.val_fraction=0"),
        *layout(settings),
    ]


class Outcome(NamedTuple):
    passes: Counter  # the counts of the forward and backward passes and the update
    before: Counter  # the counts of the objective's work before those passes
    peak: int


def run_step(arguments, rank):
    distills = "objective=distill" in arguments
    config = load_config(
        [argument for argument in arguments if argument != "objective=distill"], "plan"
    )
    if distills:  # from a teacher of the student's own size, which needs no download
        objective = ObjectiveConfig.from_settings({"type": "distill", "teacher": "twin"})
        needs = replace(objective.requirements, teacher="")
        config = replace(config, objective=replace(objective, requirements=needs))
    ranks = config.trainer.world_size
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    groups, encoder = initialize_model_parallel(config.strategy), SampleEncoder(config)
    dataset, _ = open_datasets(config, encoder)
    prompts = config.data.holds == "prompts"
    loader = make_loader(dataset, encoder, config, training=True, prompts=prompts)
    with fake_tensors(), Watch() as watch:
        wrap_in_ddp(model := NativeModel(config, groups))
        optimizer, runner = Optimizer(model, config.optim), ObjectiveRunner(model, encoder, None)
        if prompts:
            decode_as_on_a_gpu(model)
        watch.peak = watch.live
        COUNTS.clear()
        if runner.precomputed:
            runner.precomputed.precompute("train", loader, 1, dataset.fingerprint)
        steps = loader.steps(0, 1)
        step, loss_inputs, _ = runner.prepare(next(steps), dataset, True, RunProgress())
        before = COUNTS.copy()
        optimizer.start_step(1e-5)
        totals = step_loss_async(model, step, backward=True, loss_inputs=loss_inputs)
        optimizer.metrics = totals.metrics
        optimizer.step(lambda: torch.as_tensor(totals.loss))
    assert totals.labels and optimizer.updates == 1
    return Outcome(COUNTS - before, before, watch.peak)


def decode_as_on_a_gpu(model):
    """Takes the path of the Triton kernels and, where one rank has the decoder, of CUDA graphs."""

    def launch(_, *arguments, grid, warmup, **named):
        assert all(argument.is_cuda for argument in arguments if torch.is_tensor(argument))
        COUNTS["kernels"] += 1

    def capture(_, function, inputs):
        function(inputs)
        before = COUNTS.copy()
        output = function(inputs)
        assert (COUNTS - before).keys() == {"kernels"}, "a graph cannot capture the host's work"
        COUNTS["graphs"] += 1
        return lambda _: output

    triton.JITFunction.run, decoding.Graphs.capture = launch, capture
    torch.cuda.graph_pool_handle = torch.Tensor.data_ptr = lambda *_: 0
    model.decoding._step, model.decoding.cache.has_addresses = TritonDecodeStep, True
    model.decoding.captures = model.decoding.decoder is not None


def step(folder, model, settings="", rank=0, samples=2):
    return in_a_fork(run_step, overrides(folder, model, settings, samples), rank)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen2_vl_2b", "trainer.precision=16-mixed"),
        ("qwen2_5_vl_3b", "model.decoder.recompute_granularity=full"),
        ("qwen3_vl_2b", "model.vision.fp8 model.decoder.fp8"),
        ("qwen3_vl_30b_a3b", "peft=lora"),
        pytest.param("qwen3_5_0_8b", "", marks=pytest.mark.exhaustive),
        ("qwen3_5_35b_a3b", "model.freeze=[vision]"),
        pytest.param("gemma4_e2b", "", marks=pytest.mark.exhaustive),
        ("gemma4_26b_a4b", "model.freeze=[vision]"),
        ("smolvlm_256m", ""),
        pytest.param("smolvlm2_256m", "peft=lora", marks=pytest.mark.exhaustive),
        ("perceiver_tiny", ""),
    ],
)
def test_each_model_family_synchronizes_once_per_step(tmp_path, model, settings):
    assert step(tmp_path, model, settings).passes["waits"] == 1


@pytest.mark.parametrize(
    ("model", "settings", "rank"),
    [
        ("qwen3_vl_2b", "dp=2 zero", 1),
        ("qwen3_vl_2b", "tp=2 sp cp=2", 3),
        ("qwen3_vl_2b", "tp=2 sp pp=2 strategy.tp_comm_overlap", 0),
        ("qwen3_vl_2b", "tp=2 pp=2 vpp=2", 3),
        ("qwen3_5_0_8b", "cp=2 pp=2", 3),
        ("qwen3_vl_30b_a3b", "dp=2 pp=4 ep=2", 7),
    ],
)
def test_each_layout_communicates_on_the_device(tmp_path, model, settings, rank):
    passes = step(tmp_path, model, settings, rank).passes
    assert passes["collectives"] > 2
    assert passes["waits"] == 1 or "ep=" in settings  # the experts' ranks exchange their counts


@pytest.mark.parametrize(
    "settings",
    ["objective=dpo", "objective=distill", "objective._target_=examples.focal_loss.FocalLoss"],
)
def test_each_objective_synchronizes_once_per_step(tmp_path, settings):
    assert step(tmp_path, "smolvlm_256m", settings).passes["waits"] == 1


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen3_vl_2b", ""),
        pytest.param("qwen3_5_0_8b", "model.freeze=[vision]", marks=pytest.mark.exhaustive),
        pytest.param("gemma4_e2b", "peft=lora", marks=pytest.mark.exhaustive),
        pytest.param("smolvlm_256m", "tp=3", marks=pytest.mark.exhaustive),
    ],
)
def test_grpo_synchronizes_once_per_token_and_can_be_captured(tmp_path, model, settings):
    outcome = step(tmp_path, model, f"{GRPO} objective.beta=0.04 {settings}")
    assert (outcome.before["waits"], outcome.passes["waits"]) == (3, 1)
    assert outcome.before["kernels"] and outcome.before["graphs"] == ("tp=" not in settings)


@pytest.mark.parametrize("settings", ["", "peft=lora"])
@pytest.mark.parametrize("model", ["qwen3_vl_2b", "qwen3_vl_8b"])
def test_planned_memory_is_within_a_tenth_of_the_peak(tmp_path, model, settings):
    arguments, report = overrides(tmp_path, model, settings, samples=18), tmp_path / "plan.json"
    result = run_command("plan", *arguments, "plan.gpu_memory_gb=400", f"report={report}")
    assert result.code == 0, result.err
    (stage,) = json.loads(report.read_text())["given"]["stages"]
    peak = in_a_fork(run_step, arguments, 0).peak / 1e9
    assert stage["total_gb"] == pytest.approx(peak, rel=0.1)
