"""Tests compiled layers with the real Inductor."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch._dynamo.utils import counters

from nemo_vlm.cli.verification.comparison import compare
from nemo_vlm.data.batching.pack import Boundaries
from nemo_vlm.nn.attention.module import AttentionMetadata
from nemo_vlm.nn.compiled import prepare_compiler
from nemo_vlm.nn.layer import Layer
from nemo_vlm.nn.rotary import text_rotation
from nemo_vlm.nn.setup import ModelSetup
from tests.support.answers import answers, transformers_answers
from tests.support.layouts import (
    assert_like_one_process,
    compiled_cache,
    examples_of,
    tiny_config,
    traced,
)
from tests.support.objectives import write_jsonl
from tests.support.published import FAMILIES, NEWER
from tests.support.ranks import run_ranks
from tests.support.runs import Run, exhaustive_case
from tests.training.test_host_syncs import Reads, fit

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
LONG_TIMEOUT = "strategy.timeout_minutes=20"  # stages compile one after another
RECOMPUTE = "model.vision.recompute_granularity=full model.decoder.recompute_granularity=selective"


def compiling(tmp_path, model, settings=""):
    config = tiny_config(tmp_path, model, f"{settings} model.compile {LONG_TIMEOUT}")
    return replace(config, cache_dir=compiled_cache())


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen3_vl", "dp=1"),
        exhaustive_case("qwen3_vl", "pp=2 cp=2"),
        *(
            exhaustive_case(model, settings)
            for model in (*FAMILIES, *NEWER, "perceiver")
            for settings in ("dp=1", "tp=2 sp pp=2 cp=2")
            if (model, settings) != ("qwen3_vl", "dp=1")
        ),
        exhaustive_case("qwen3_vl", f"pp=2 {RECOMPUTE}"),
        exhaustive_case("qwen3_vl", "tp=4"),
        exhaustive_case("qwen3_vl", "dp=2 zero peft=lora"),
        exhaustive_case("qwen3_vl", "peft=lora model.quantize=nf4"),
        exhaustive_case("qwen3_vl", "model.freeze=[vision] model.decoder.fp32_residual_connection"),
        exhaustive_case("qwen3_vl_moe", "dp=2 ep=2"),
    ],
)
def test_compiled_gradients_match_uncompiled(tmp_path, model, settings):
    assert_like_one_process(compiling(tmp_path, model, settings))
    assert list(Path(compiled_cache(), "compiled").rglob("*.so"))


@pytest.mark.exhaustive
def test_shared_prefixes_give_the_gradients_of_separate_samples(tmp_path):
    record = examples_of("qwen3_vl")[4].record()
    question, answer = record["messages"]
    turns = ([question, answer | {"content": f"no. {number}"}] for number in range(4))
    data = write_jsonl([record | {"messages": item} for item in turns], tmp_path / "same.jsonl")
    assert_like_one_process(compiling(tmp_path, "qwen3_vl", f"data.train={data}"))


@pytest.mark.exhaustive
def test_recompute_draws_the_same_dropout_again(tmp_path):
    dropout = "model.decoder.hidden_dropout=0.2 model.freeze=[vision] trainer.max_steps=1"
    plain, recomputed = (
        traced(compiling(tmp_path, "qwen2_vl", f"{dropout} {more}"), tmp_path / name)
        for name, more in (("plain", ""), ("again", "model.decoder.recompute_granularity=full"))
    )
    assert all(item.worst < 1e-4 for item in compare(recomputed, plain))


@pytest.mark.parametrize(
    "model", ["qwen3_vl", exhaustive_case("qwen3_5_moe"), exhaustive_case("gemma4_small")]
)
def test_compiled_answers_equal_transformers(tmp_path, model):
    config = compiling(tmp_path, model)
    assert answers(config) == transformers_answers(model, config.model.pretrained)


@pytest.mark.parametrize("fp8", [False, exhaustive_case(True)])
def test_layers_share_one_graph_and_no_new_length_compiles_again(tmp_path, fp8):
    def graphs_after_each_pack(config):
        prepare_compiler(compiled_cache())
        counters.clear()  # an earlier test may have compiled something in the parent
        decoder, graph_counts = replace(config.model.decoder, ffn_hidden_size=96), []
        layers = [
            Layer(decoder, index, ModelSetup(use_compile=True, fp8=fp8)) for index in range(3)
        ]
        lengths = 64, 65, 1, 2, 3, 8, 16, 17, 32, 100, 128, 255, 256, 513, 1024, 5000
        for rows in *lengths, *range(40, 44):
            hidden = torch.randn(rows, decoder.hidden_size, requires_grad=True)
            rotation = text_rotation(torch.zeros(rows, 3), decoder)
            metadata = AttentionMetadata(Boundaries.of([rows]), rotation, causal=True)
            for layer in layers:
                hidden = layer(hidden, metadata)
            hidden.sum().backward()
            graph_counts.append(counters["stats"]["unique_graphs"])
        return graph_counts, dict(counters["graph_break"])

    [(graph_counts, breaks)] = run_ranks(tiny_config(tmp_path, "qwen3_vl"), graphs_after_each_pack)
    # FP8 adds a graph for each weight shape. Here qkv has gate-up's shape, and o has down's.
    assert graph_counts == [1 + 2 * fp8] * 20 and not breaks


class Graphs(Callback):
    """Records, for each step, how many graphs have been compiled and how many ran."""

    def __init__(self):
        self.compiled, self.ran = [], []

    def on_train_batch_start(self, *_):
        self.profile = torch.profiler.profile().__enter__()

    def on_train_batch_end(self, *_):
        self.profile.__exit__(None, None, None)
        self.ran.append(sum("Call CompiledFxGraph" in e.name for e in self.profile.events()))
        self.compiled.append(counters["stats"]["unique_graphs"])


def one_pack_a_step(tmp_path, steps):
    """Each step is one sample, with a text of another length and an image of two sizes in turn."""
    records = [example.record() for example in examples_of("qwen3_vl")[4:6]]
    for number in range(steps):
        question, *_, answer = (record := records[number % 2])["messages"]
        records.append(record | {"messages": [question, answer | {"content": "a b " * number}]})
    data = write_jsonl(records[3:], tmp_path / "lengths.jsonl")
    return f"data.train={data} data.global_batch_size=1 trainer.max_steps={steps - 1}"


@pytest.mark.exhaustive
def test_twenty_packs_compile_nothing_after_the_second(tmp_path):
    config = compiling(tmp_path, "qwen3_vl", one_pack_a_step(tmp_path, 21))
    [compiled] = run_ranks(config, lambda config: fit(config, Graphs()).compiled)
    assert len(compiled) == 20 and compiled[1] == compiled[-1] > 0


@pytest.mark.exhaustive
def test_qwen3_vl_2b_depth_runs_at_most_130_graphs_and_synchronizes_once(tmp_path):
    config = compiling(tmp_path, "qwen3_vl", one_pack_a_step(tmp_path, 4))
    vision = replace(config.model.vision, num_layers=24, pretrained=None)
    decoder = replace(config.model.decoder, num_layers=28, pretrained=None)
    tokenizer = config.model.pretrained
    model = replace(
        config.model, vision=vision, decoder=decoder, pretrained=None, tokenizer=tokenizer
    )

    def counts(config):
        return fit(config, Graphs()).ran[-1], fit(config, Reads()).steps[-1]

    [(graphs, waits)] = run_ranks(replace(config, model=model), counts)
    assert 2 * (24 + 28) <= graphs <= 130 and waits == ["step"]


@pytest.mark.exhaustive
def test_a_missing_compiler_error_says_how_to_disable_compiling(tmp_path):
    command = [sys.executable, "train.py", *Run(tmp_path).arguments("model.compile=true")]
    environment = os.environ | {"CXX": str(tmp_path / "none"), "XDG_CACHE_HOME": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "model.compile=false" in result.stderr and "Traceback" not in result.stderr
