"""What `nemo-vlm-plan` found, as plain data and as text."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from nemo_vlm.config.run import RunConfig
from nemo_vlm.planning.advice import overrides
from nemo_vlm.planning.search import Estimate, Planner

_SHOWN = 8
_KINDS = ("weights", "gradients", "optimizer", "vision", "decoder", "working", "total")
_ONLY_IN_REPORT = ("activations", "offloaded")
_SIZES = ("tensor", "pipeline", "context", "data")

Findings = dict[str, Any]


def describe(estimate: Estimate, planner: Planner, given: RunConfig) -> Findings:
    config, strategy = estimate.config, estimate.config.strategy
    return {
        "fits": planner.fits(estimate),
        "tensor": strategy.tensor_model_parallel_size,
        "pipeline": strategy.pipeline_model_parallel_size,
        "context": strategy.context_parallel_size,
        "data": config.data_parallel_size,
        "expert": strategy.expert_model_parallel_size,
        "sequence_parallel": strategy.sequence_parallel,
        "distributed_optimizer": strategy.use_distributed_optimizer,
        "recompute": {
            part: stack.recompute_granularity for part, stack in config.model.stacks.items()
        },
        "step_s": estimate.seconds,
        "peak_gb": estimate.peak / 1e9,
        "fullest_pack": asdict(planner.sample_sizes.fullest_pack(config)[0]),
        "stages": [
            {f"{kind}_gb": getattr(stage, kind) / 1e9 for kind in (*_KINDS, *_ONLY_IN_REPORT)}
            | {"in_flight": stage.in_flight}
            for stage in estimate.stages
        ],
        "overrides": overrides(given, config),
    }


def as_text(found: Findings) -> Iterator[str]:
    given, layouts, room = found["given"], found["layouts"], found["room_gb"]
    gpus, memory = found["gpus"], found["gpu_memory_gb"]
    yield f"{gpus} GPU(s) of {memory:g} GB, {room:.4g} GB of it for tensors."
    yield "\nAssumed:"
    yield from (f"  - {line}" for line in found["assumptions"])
    if "refused" in given:
        yield f"\nThe layout as given cannot run: {given['refused']}"
    else:
        yield f"\nThe layout as given {'fits' if given['fits'] else 'DOES NOT FIT'}."
        yield from _details(given)
    if not layouts:
        yield "\nNo layout fits. The leanest:"
        yield from _details(found["leanest"])
        if found["remedies"]:
            yield "\nAny one of these changes lets a layout fit:"
            yield from (f"  {change}" for change in found["remedies"])
        else:
            yield "\nNo one change is enough. Use larger GPUs, a smaller model or smaller images."
        return
    yield f"\n{len(layouts)} layout(s) fit. The fastest first:"
    sizes = (*_SIZES, *["expert"] * any(layout["expert"] > 1 for layout in layouts))
    yield from _table(
        (*sizes, "recompute", "GB", "s/step"),
        [
            (
                *(layout[size] for size in sizes),
                _recompute(layout),
                f"{layout['peak_gb']:.1f}",
                f"{layout['step_s']:.3g}",
            )
            for layout in layouts[:_SHOWN]
        ],
    )
    if not layouts[0]["overrides"]:
        yield "\nThe fastest is the layout as given."
        return
    yield "\nThe fastest:"
    yield from _details(layouts[0])
    yield "\nAdd to the training command:"
    yield "  " + " ".join(layouts[0]["overrides"])


def _details(layout: Findings) -> Iterator[str]:
    pack = layout["fullest_pack"]
    switches = [key for key in ("sequence_parallel", "distributed_optimizer") if layout[key]]
    if layout["expert"] > 1:
        switches.insert(0, f"experts split {layout['expert']} ways")
    words = [" × ".join(f"{size} {layout[size]}" for size in _SIZES), *switches]
    yield f"  {', '.join(words).replace('_', ' ')}; recompute: {_recompute(layout)}"
    yield (
        f"  About {layout['step_s']:.3g} s a step. The fullest pack has {pack['tokens']:,} tokens "
        f"and {pack['patches']:,} patches. GB on each rank:"
    )
    yield from _table(
        ("stage", *_KINDS, "packs in flight"),
        [
            (number, *(f"{stage[f'{kind}_gb']:.2f}" for kind in _KINDS), stage["in_flight"])
            for number, stage in enumerate(layout["stages"])
        ],
    )
    if offloaded := max(stage["offloaded_gb"] for stage in layout["stages"]):
        yield f"  The optimizer takes up to {offloaded:.3g} GB of host memory for each rank."


def _recompute(layout: Findings) -> str:
    modes = [f"{part} {mode}" for part, mode in layout["recompute"].items() if mode]
    return ", ".join(modes) or "none"


def _table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [titles, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))
