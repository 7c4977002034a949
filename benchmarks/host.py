"""How long does the host take to launch a pack, or to decode a token? It needs no GPU.

    python benchmarks/host.py [--workloads full lora decode] [overrides]

The model has Qwen3-VL-2B's layer counts at width 16, in bf16, so its arithmetic is negligible.
FlashAttention gets a stand-in that computes nothing, so both trainers take a GPU's branches. A
shared machine's speed drifts, so the trainers are separate processes that take turns of one step.
Times are the main thread's CPU time.
"""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import lightning
import numpy as np
import peft
import torch
import transformers
from contest import checkpoint
from contest.inputs import batch
from contest.peer import use_torch_flash
from PIL import Image
from torch import Tensor, nn

import nemo_vlm
from nemo_vlm.config.run import GenerationConfig, RunConfig
from nemo_vlm.data.batching.pack import DUMMY_PACK, Pack, PackedSample
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.generation.loop import generate_all
from nemo_vlm.generation.sampling import SamplingOptions
from nemo_vlm.models.interface import ModelOutput, VisionLanguageModel
from nemo_vlm.models.native import parallelize
from nemo_vlm.models.native.decoding import Decoding
from nemo_vlm.models.native.model import NativeModel
from nemo_vlm.nn import matmul
from nemo_vlm.nn.attention import packed as packed_attention
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel.groups import ProcessGroups
from nemo_vlm.resolve import load_config

PACKS, SAMPLES_IN_PACK, WARM_UP = 2, 2, 2
_OPERATORS = torch.library.Library("aten", "IMPL")


class Clock:
    """Times a trainer's steps, each once it is that trainer's turn."""

    def __init__(self, parent: Connection, steps: int) -> None:
        self.parent, self.steps, self.seconds = parent, WARM_UP + steps, []

    @contextmanager
    def step(self) -> Iterator[None]:
        if len(self.seconds) == WARM_UP:
            gc.collect()
            gc.freeze()  # as our command does once the layers are compiled
        self.parent.send(None)
        self.parent.recv()
        began = time.thread_time()
        yield
        self.seconds.append(time.thread_time() - began)


def stand_in_for_flash() -> None:
    def forward(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> tuple[Any, ...]:
        state, unused = torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64)
        return q.clone(), torch.empty(q.shape[1], q.shape[0]), state, unused, q.new_empty(0)

    def backward(gradient: Any, q: Any, k: Any, v: Any, *_: Any, **__: Any) -> tuple[Any, ...]:
        return torch.empty_like(q).copy_(gradient), k.clone(), v.clone()

    _OPERATORS.impl("_flash_attention_forward", forward, "CPU")
    _OPERATORS.impl("_flash_attention_backward", backward, "CPU")


def prepare(folder: Path) -> list[str]:
    """Writes the model and its data, and returns the overrides that train it."""
    random, records = np.random.default_rng(0), []
    for number in range(56):
        picture = random.integers(0, 256, (32, 32, 3), dtype=np.uint8)
        Image.fromarray(picture).save(folder / f"{number}.png")
        turns = [{"role": "user", "content": "<image>a"}, {"role": "assistant", "content": "b"}]
        records.append(json.dumps({"messages": turns, "images": [f"{number}.png"]}) + "\n")
    (data := folder / "train.jsonl").write_text("".join(records))
    model = checkpoint.make_checkpoint("qwen3-vl-2b-thin", [data], folder / "model")
    return [
        *("model=auto", f"model.pretrained={model}", f"data.train={data}", "logger=none"),
        *("trainer.precision=bf16-mixed", "model.compile=true", "feature_cache.enabled=false"),
        *("data.min_pixels=1024", "data.max_pixels=1024", "data.num_workers=1"),
        f"data.pack_length={SAMPLES_IN_PACK * 17}",
        f"data.global_batch_size={PACKS * SAMPLES_IN_PACK}",
    ]


def train_ours(config: RunConfig, clock: Clock) -> None:
    packed_attention.can_flash = lambda *_: True
    parallelize.choose_backend = lambda *_: ("flash2", "")
    matmul.add_matmul = lambda _, left, right: torch.mm(left, right)  # one call, as on a GPU
    run_packs = NativeModel.run_packs

    def timed(model: NativeModel, packs: list[Any], *arguments: Any, **named: Any) -> None:
        assert len(packs) == PACKS
        with clock.step():
            run_packs(model, packs, *arguments, **named)

    NativeModel.run_packs = timed
    trainer = lightning.Trainer(
        strategy=nemo_vlm.MegatronStrategy(), max_steps=clock.steps, barebones=True
    )
    trainer.fit(nemo_vlm.VLMModule(config), nemo_vlm.VLMDataModule(config))


def train_transformers(config: RunConfig, clock: Clock) -> None:
    """Runs in plain bf16, as autocast would only add to its time."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        config.model.pretrained, dtype=torch.bfloat16
    )
    use_torch_flash(model)
    if config.peft:
        layers = r".*language_model\..*_proj"
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=config.peft.rank, target_modules=layers)
        )
    encoder = SampleEncoder(config)
    dataset, _ = open_datasets(config, encoder)
    inputs = batch([encoder.encode(dataset[i]) for i in range(SAMPLES_IN_PACK)], config)
    inputs["attention_mask"][0, -1] = 0  # real micro-batches have padding
    for _ in range(clock.steps):
        model.train().zero_grad()
        with clock.step():
            for _ in range(PACKS):
                model(**inputs, use_cache=False, num_items_in_batch=9).loss.backward()


Trainer = Callable[[RunConfig, Clock], None]


def in_turns(entrants: list[tuple[Trainer, list[str]]], steps: int) -> list[float]:
    """Returns the median seconds of each one's steps."""

    def run(trainer: Trainer, overrides: list[str], parent: Connection) -> None:
        trainer(load_config(overrides), clock := Clock(parent, steps))
        parent.send(median(clock.seconds[WARM_UP:]))

    children, results = [], []
    for entrant in entrants:
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=run, args=(*entrant, theirs)).start()
        theirs.close()
        children.append(ours)
        results.append(ours.recv())
    while None in results:
        for place, child in enumerate(children):
            if results[place] is None:
                child.send(None)
                results[place] = child.recv()
    return results


def compare_packs(name: str, overrides: list[str], steps: int) -> str:
    entrants = [
        (train_ours, overrides),
        (train_ours, [*overrides, "model.compile=false"]),
        (train_transformers, overrides),
    ]
    ours, plain, theirs = (1e3 * each / PACKS for each in in_turns(entrants, steps))
    return f"| {name} | {ours:.1f} | {plain:.1f} | {theirs:.1f} | {ours / theirs:.2f} |"


def time_decoding(answers: int, prompt: int, tokens: int = 64) -> str:
    """Times the real loop around a replayed graph, whose stand-in has eight words and no layers."""

    def prefill(packs: list[Pack], _: Any, finish: Any, **__: Any) -> None:
        for each in packs:
            finish(each, ModelOutput(torch.zeros(1, 8), torch.ones(1)))

    def logits(inputs: Tensor) -> Tensor:
        ticks.append(time.thread_time())
        return made

    made, ticks, rows = torch.zeros(answers, 8), [], np.arange(prompt)
    replays = SimpleNamespace(replays={answers: logits})
    decoding = Decoding(ModelSetup(), nn.Identity())  # type: ignore[arg-type]
    decoding.captures, decoding._graphs = True, replays  # type: ignore[assignment]
    model = NativeModel.__new__(NativeModel)  # its real methods, without building any layer
    run = MagicMock(seed=0, model=SimpleNamespace(fp8_stacks=[]))
    VisionLanguageModel.__init__(model, run, ProcessGroups())
    model.device, model.decoding, model.run_packs = torch.device("cpu"), decoding, prefill
    one = replace(DUMMY_PACK, tokens=rows, positions=np.tile(rows, (3, 1)), label_samples=rows[:1])
    packs = [replace(one, samples=(PackedSample(i, rows),)) for i in range(answers // 8)]
    settings = GenerationConfig(max_new_tokens=tokens, temperature=1, top_p=1, top_k=0)
    batches, draws = [(packs, iter(packs))], SamplingOptions(copies=8, step=0, banned=(0, 1))
    assert len(list(generate_all(model, batches, [99], settings, answers, draws))) == answers
    return f"| {answers} | {prompt} | {1e3 * median(np.diff(ticks)):.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*")
    workloads = ["full", "lora", "decode"]
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--steps", type=int, default=40, help="timed steps")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    stand_in_for_flash()
    with tempfile.TemporaryDirectory() as folder:
        overrides = [*prepare(Path(folder)), *options.overrides]
        print("| A pack | Compiled, ms | Plain | transformers | Share |\n|---|--:|--:|--:|--:|")
        for name, own in {"full": [], "lora": ["peft=lora"]}.items():
            if name in options.workloads:
                print(compare_packs(name, [*overrides, *own], options.steps), flush=True)
    if "decode" in options.workloads:
        print("\n| Answers | Keys | A token, ms |\n|--:|--:|--:|")
        for answers, keys in (8, 700), (256, 700), (256, 2000):
            print(time_decoding(answers, keys))


if __name__ == "__main__":
    main()
