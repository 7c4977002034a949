"""Compiled layers, with the real Inductor."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from nemo_vlm.data.pack import Boundaries
from nemo_vlm.nn.attention import AttentionMetadata
from nemo_vlm.nn.compiled import prepare_compiler
from nemo_vlm.nn.layer import Layer
from nemo_vlm.nn.rotary import text_rotation
from nemo_vlm.nn.setup import ModelSetup
from tests.support.layouts import assert_like_one_process, compiled_cache, tiny_config
from tests.support.ranks import run_ranks
from tests.support.runs import Run, extra

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
RECOMPUTE = "model.vision.recompute_granularity=full model.decoder.recompute_granularity=selective"


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen3_vl", "dp=1"),
        extra("qwen3_vl", f"pp=2 {RECOMPUTE}"),
        extra("qwen3_vl", "tp=2 sp cp=2"),
        extra("qwen3_vl", "tp=4"),
        extra("qwen3_vl", "cp=3"),
        extra("qwen3_vl", "dp=2 zero peft=lora"),
        extra("qwen3_vl", "model.freeze=[vision] model.decoder.fp32_residual_connection"),
        *(extra(model, "dp=1") for model in ("qwen2_vl", "qwen2_5_vl", "smolvlm", "perceiver")),
    ],
)
def test_every_gradient_is_the_plain_paths(tmp_path, model, settings):
    config = tiny_config(tmp_path, model, f"{settings} model.compile")
    assert_like_one_process(replace(config, cache_dir=compiled_cache()))
    assert list(Path(compiled_cache(), "compiled").rglob("*.so"))


def test_layers_share_their_graphs_and_no_new_length_compiles_again(tmp_path):
    def graphs_after_each_pack(config):
        prepare_compiler(compiled_cache())
        decoder, made = config.model.decoder, []
        layers = [Layer(decoder, index, ModelSetup(compiles=True)) for index in range(3)]
        for rows in [
            64,
            65,
            1,
            2,
            3,
            8,
            16,
            17,
            32,
            100,
            128,
            255,
            256,
            513,
            1024,
            5000,
            *range(40, 44),
        ]:
            hidden = torch.randn(rows, decoder.hidden_size, requires_grad=True)
            rotation = text_rotation(np.zeros((rows, 3), int), decoder, hidden.device)
            for layer in layers:
                hidden = layer(
                    hidden, AttentionMetadata(Boundaries.of([rows]), rotation, causal=True)
                )
            hidden.sum().backward()
            made.append(counters["stats"]["unique_graphs"])
        return made, dict(counters["graph_break"])

    [(made, breaks)] = run_ranks(tiny_config(tmp_path, "qwen3_vl"), graphs_after_each_pack)
    assert made == [4] * 20 and not breaks  # a norm, the heads, a sum and a norm, the activation


@pytest.mark.exhaustive
def test_without_a_compiler_the_message_names_the_way_out(tmp_path):
    command = [sys.executable, "train.py", *Run(tmp_path).arguments("model.compile=true")]
    environment = os.environ | {"CXX": str(tmp_path / "none"), "XDG_CACHE_HOME": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "model.compile=false" in result.stderr and "Traceback" not in result.stderr
