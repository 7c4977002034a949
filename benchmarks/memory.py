"""Measures each rank's tensor memory in real training steps on a CPU, beside the estimate.

python benchmarks/memory.py [--only CASE ...]

It counts the allocator's bytes, so other work on the machine does not change the figures.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from lightning.pytorch import Callback
from torch._C._profiler import _EventType
from torch.profiler import ProfilerActivity, profile, record_function

from nemo_vlm.cli.launcher.launch import launch
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.batching.sample_sizes import measure_sample_sizes
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.parallel.groups import initialize_model_parallel
from nemo_vlm.planning.memory import StageMemory, estimate_memory
from nemo_vlm.planning.parameters import stage_parameters
from nemo_vlm.planning.stages import plan_stages
from nemo_vlm.resolve import load_config
from nemo_vlm.training.data_module import OpenedDataModule
from nemo_vlm.training.module import VLMModule
from nemo_vlm.training.trainer import make_trainer

TOLERANCE = 0.15
_SIZES = (
    "vision.num_layers=4 vision.hidden_size=64 vision.ffn_hidden_size=172 "
    "vision.num_attention_heads=4 decoder.num_layers=4 decoder.hidden_size=128 "
    "decoder.ffn_hidden_size=512 decoder.num_attention_heads=4 decoder.num_query_groups=2 "
    "decoder.kv_channels=32 decoder.vocab_size=4096"
)
_QWEN = f"{_SIZES} pretrained=null decoder.mrope_section=[4,6,6]"
_EXPERTS = "decoder.feed_forward.num_experts=16 decoder.feed_forward.moe_ffn_hidden_size=48"
MODELS = {
    "qwen2.5": ("qwen2_5_vl_3b", f"{_QWEN} vision.full_attention_layers=[3]"),
    "qwen2": ("qwen2_vl_7b", _QWEN),
    "qwen3": ("qwen3_vl_8b", f"{_QWEN} vision.deepstack_layers=[1,2] vision.position_table_size=8"),
    "experts": (
        "qwen3_vl_30b_a3b",
        f"{_QWEN} vision.deepstack_layers=[1,2] vision.position_table_size=8 {_EXPERTS}",
    ),
    "qwen3.5": (
        "qwen3_5_2b",
        f"{_SIZES} pretrained=null decoder.mrope_section=[2,1,1] vision.position_table_size=8 "
        "decoder.mixer.layers=[0,1,2] decoder.mixer.num_key_heads=2 "
        "decoder.mixer.num_value_heads=4 decoder.mixer.key_head_dim=64 "
        "decoder.mixer.value_head_dim=64",
    ),
    "gemma": (
        "gemma4_e2b",
        f"{_SIZES} pretrained=null vision.position_table_size=256 decoder.sliding_window=64 "
        "decoder.sliding_window_layers=[0,2] decoder.mixer.num_kv_shared_layers=2 "
        "decoder.mixer.global_head_dim=64 decoder.feed_forward.double_wide_layers=2 "
        "decoder.feed_forward.hidden_size_per_layer_input=16",
    ),
    "perceiver": ("perceiver_tiny", f"{_SIZES} vision.image_size=128"),
}
_STRATEGY = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "sp": "sequence_parallel",
    "distributed": "use_distributed_optimizer",
}
_EACH_STACK = {
    "selective": "recompute_granularity=selective",
    "full": "recompute_granularity=full",
    "uniform2": "recompute_granularity=full recompute_num_layers=2",
    "block2": "recompute_granularity=full recompute_method=block recompute_num_layers=2",
    "custom": "recompute_granularity=full recompute_method=custom custom_recompute_split=[1,4]",
    "split": "recompute_granularity=full distribute_saved_activations=true",
    "dropout": "hidden_dropout=0.1 attention_dropout=0.1 ffn_dropout=0.1",
}
_OTHERS = {
    "lora": "peft=lora",
    "nf4": "model.quantize=nf4",
    "int8": "model.quantize=int8",
    "moments": "optim.moments=bf16",
    "frozen": "model.freeze=[vision]",
    "bf16": "trainer.precision=bf16-mixed",
    "unpacked": "data.packing=false",
    "compiled": "model.compile=true",
    "vocabulary": "model.decoder.vocab_size=131072",  # so that the loss is taken in chunks
    "grouped": "data.group_by_media=true data.global_batch_size=4",
}
RECOMPUTE_CASES = (
    "",
    "selective",
    "block2",
    "full",
    "uniform2",
    "custom",
    "tp=2 full",
    "tp=2 split",
)
PARALLEL_CASES = ("", "tp=2", "tp=2 sp", "pp=2", "cp=2", "dp=2", "dp=2 distributed")
CASES = (
    *dict.fromkeys(RECOMPUTE_CASES + PARALLEL_CASES),
    *("pp=2 vpp=2", "pp=4", "tp=4 sp", "cp=2 distributed full", "tp=2 sp pp=2 selective"),
    *("lora", "lora full", "lora tp=2 sp", "lora pp=2", "frozen", "dropout", "unpacked", "bf16"),
    *("qwen2", "qwen3", "qwen3 pp=2 full", "qwen3 lora cp=2", "perceiver"),
    *("experts", "experts dp=2 ep=2 distributed", "experts lora tp=2 sp ep=2"),
    *("qwen3.5", "qwen3.5 selective cp=2", "gemma", "gemma pp=2 full"),
    *("vocabulary", "vocabulary lora", "vocabulary qwen2 dp=2 distributed"),
    *("lora nf4", "lora int8 tp=2", "experts lora nf4 full", "moments"),
    *("qwen3 bf16", "qwen3 bf16 compiled"),
)
BOUNDED = ("grouped",)  # the estimate takes no credit for shared images: it need only not be low


@dataclass(frozen=True)
class Measured:
    """Bytes on one rank."""

    resting: int  # as the step begins: weights, gradients and optimizer state
    saved: int  # what the first pack's forward pass added
    peak: int


def write_data(folder: Path) -> Path:
    """Eight exchanges of about 190 bytes: about eight images, and about two of them."""
    random = np.random.default_rng(0)
    for number in range(8):
        pixels = random.integers(256, size=(224, 224, 3), dtype=np.uint8)
        PIL.Image.fromarray(pixels).save(folder / f"{number}.jpg")
    for name, images in ("apart", 8), ("grouped", 2):
        with (folder / f"{name}.jsonl").open("w") as file:
            for number in range(8):
                question = f"{number}. " + "What is there? " * (6 + number % 2)
                record = {"question": question, "answer": "Only noise. " * 8}
                print(json.dumps({"image": f"{number % images}.jpg", **record}), file=file)
    return folder


def configure(case: str, folder: Path) -> RunConfig:
    """A case is words of the tables above, such as `qwen3 tp=2 sp full`."""
    words = dict(word.partition("=")[::2] for word in case.split())
    preset, sizes = MODELS[next((word for word in words if word in MODELS), "qwen2.5")]
    ranks = {word: int(words.get(word, 1)) for word in ("dp", "tp", "pp", "cp")}
    overrides = [
        f"model={preset}",
        *(f"model.{size}" for size in sizes.split()),
        f"trainer.devices={np.prod(list(ranks.values()))}",
        # Two samples fill a pack, and a pipeline gets a pack for each stage.
        f"data.global_batch_size={2 * ranks['dp'] * ranks['pp']}",
        f"data.train={folder}/{'grouped' if 'grouped' in words else 'apart'}.jsonl",
        *("data.pack_length=720", "data.num_workers=0", "trainer.max_steps=1", "logger=none"),
        *(f"run_dir={folder}/run", f"cache_dir={folder}/cache"),
    ]
    for word, value in words.items():
        if word in _STRATEGY:
            overrides.append(f"strategy.{_STRATEGY[word]}={value or 'true'}")
        elif word in _EACH_STACK:
            settings = _EACH_STACK[word].split()
            overrides += [f"model.{part}.{s}" for part in ("vision", "decoder") for s in settings]
        elif word not in (*MODELS, "dp"):
            overrides += _OTHERS[word].split()
    return load_config(overrides)


def estimate(config: RunConfig) -> list[StageMemory]:
    sample_sizes = measure_sample_sizes(config, SampleEncoder(config))
    chunks = plan_stages(config, sample_sizes.workload)
    return estimate_memory(config, sample_sizes, chunks, stage_parameters(config, chunks), "cpu")


def measure(config: RunConfig) -> list[Measured]:
    """Of the rank with the highest peak in each pipeline stage."""
    folder = Path(config.run_dir)
    folder.mkdir(exist_ok=True)
    if launch(config, _train):
        raise RuntimeError("training failed")
    stages: dict[int, list[Measured]] = {}
    for rank in range(config.trainer.world_size):
        stage, found = json.loads((folder / f"memory-{rank}").read_text())
        stages.setdefault(stage, []).append(Measured(**found))
    return [max(stages[stage], key=lambda rank: rank.peak) for stage in sorted(stages)]


class _Marks(Callback):
    """Leaves marks among the profiler's events."""

    def on_train_batch_start(self, _: Any, module: Any, *__: Any) -> None:
        self.mark("step")
        module.model.bare_chunks[0].register_forward_hook(lambda *_: self.mark("forward done"))

    def mark(self, name: str) -> None:
        with record_function(name):
            pass


def _train(config: RunConfig) -> None:
    groups, data = (
        initialize_model_parallel(config.strategy),
        OpenedDataModule(config, validates=False),
    )
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        trainer = make_trainer(config, data, callbacks=[_Marks()], logger=False, checkpoint_io=None)
        trainer.fit(VLMModule(config, data), datamodule=data)
    assert profiler.profiler is not None
    found = _replay(profiler.profiler.kineto_results.experimental_event_tree())
    path = Path(config.run_dir, f"memory-{torch.distributed.get_rank()}")
    path.write_text(json.dumps([groups.pipeline.rank(), asdict(found)]))


def _replay(roots: list[Any]) -> Measured:
    def walk(events: list[Any]) -> Iterator[Any]:
        for event in events:
            yield event
            yield from walk(event.children)

    live: dict[int, int] = {}
    marks: dict[str, int] = {}
    total = peak = 0
    for event in sorted(walk(roots), key=lambda event: event.start_time_ns):
        if event.tag == _EventType.Allocation:
            address, size = event.extra_fields.ptr, event.extra_fields.alloc_size
            total += max(size, 0) - live.pop(address, 0)
            if size > 0:
                live[address] = size
            peak = max(peak, total * ("step" in marks))
        elif event.name in ("step", "forward done"):
            marks.setdefault(event.name, total)
    return Measured(marks["step"], marks["forward done"] - marks["step"], peak)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="CASE", help="such as 'qwen3 tp=2 sp full'")
    only = parser.parse_args().only
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "KINETO_LOG_LEVEL": "6"}  # a silent profiler
    with tempfile.TemporaryDirectory() as folder:
        data = write_data(Path(folder))
        measured = cache(lambda case: measure(configure(case, data)))
        worst = 0.0
        _head("Case", "Stage", "Measured peak (MB)", "Estimate (MB)", "Error", "Activations")
        for case in only or CASES + BOUNDED:
            pairs = zip(measured(case), estimate(configure(case, data)), strict=True)
            for stage, (real, guess) in enumerate(pairs):
                error, share = guess.total / real.peak - 1, 1 - real.resting / real.peak
                worst = max(worst, -error if case in BOUNDED else abs(error))
                sizes = _mb(real.peak), _mb(guess.total)
                name = f"{case} (an upper bound)" if case in BOUNDED else case or "plain"
                _row(name, stage, *sizes, f"{error:+.1%}", f"{share:.0%}")
        if not only:
            _head("Case", "Saved by one pack (MB)", "Of plain")
            for case in RECOMPUTE_CASES:
                saved = measured(case)[0].saved
                _row(case or "plain", _mb(saved), f"{saved / measured('')[0].saved:.2f}")
            _head("Case", "At rest (MB)", "Of plain", "Saved by one pack (MB)", "Of plain")
            for case in PARALLEL_CASES:
                cells = []
                for kind in ("resting", "saved"):
                    mean = np.mean([getattr(stage, kind) for stage in measured(case)])
                    cells += [_mb(mean), f"{mean / getattr(measured('')[0], kind):.2f}"]
                _row(case or "plain", *cells)
    print(f"\nThe worst error, but for upper bounds, is {worst:.1%}; the limit is {TOLERANCE:.0%}.")
    return int(worst > TOLERANCE)


def _head(*titles: str) -> None:
    print()
    _row(*titles)
    print("|---" * len(titles) + "|")


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _mb(size: Any) -> str:
    return f"{size / 1e6:.1f}"


if __name__ == "__main__":
    raise SystemExit(main())
