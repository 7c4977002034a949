"""Formats the results of `nemo-vlm-plan` as JSON data and as text."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from nemo_vlm.config.run import RunConfig
from nemo_vlm.planning.advice import layout_overrides
from nemo_vlm.planning.search import LayoutEstimate, Planner

_MAX_LAYOUTS_SHOWN = 8
_MEMORY_KINDS = ("weights", "gradients", "optimizer", "vision", "decoder", "working", "total")
_JSON_ONLY_KINDS = ("activations", "offloaded")
_SHARDING = ("data", "distributed_optimizer", "fsdp")  # all that the transformers backend has
_PARALLEL_SIZES = ("tensor", "pipeline", "context", "data")

PlanReport = dict[str, Any]


def describe_layout(estimate: LayoutEstimate, planner: Planner, given: RunConfig) -> PlanReport:
    """Returns one layout's entry in the report, with its overrides relative to `given`."""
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
        "fsdp": strategy.fsdp,
        "recompute": {
            part: stack.recompute_granularity for part, stack in config.model.stacks.items()
        },
        "step_s": estimate.step_seconds,
        "peak_gb": estimate.peak / 1e9,
        "fullest_pack": asdict(planner.sample_sizes.fullest_pack(config)[0]),
        "stages": [
            {
                f"{kind}_gb": getattr(stage, kind) / 1e9
                for kind in (*_MEMORY_KINDS, *_JSON_ONLY_KINDS)
            }
            | {"in_flight": stage.in_flight}
            for stage in estimate.stages
        ],
        "overrides": layout_overrides(given, config),
    }


def as_text(report: PlanReport) -> Iterator[str]:
    """Yields the lines that `nemo-vlm-plan` prints for a report."""
    given, layouts, usable_gb = report["given"], report["layouts"], report["room_gb"]
    gpus, memory = report["gpus"], report["gpu_memory_gb"]
    yield f"{gpus} GPU(s) of {memory:g} GB, {usable_gb:.4g} GB usable after headroom."
    yield "\nAssumed:"
    yield from (f"  - {line}" for line in report["assumptions"])
    if "refused" in given:
        yield f"\nThe layout as given cannot run: {given['refused']}"
    else:
        yield f"\nThe layout as given {'fits' if given['fits'] else 'DOES NOT FIT'}."
        yield from _details(given)
    if not layouts:
        yield "\nNo layout fits. The one with the least memory:"
        yield from _details(report["leanest"])
        if report["remedies"]:
            yield "\nAny one of these changes lets a layout fit:"
            yield from (f"  {change}" for change in report["remedies"])
        else:
            yield "\nNo single change is enough. Use larger GPUs, or a smaller model or images."
        return
    yield f"\n{len(layouts)} layout(s) fit. The fastest first:"
    splits_experts = any(layout["expert"] > 1 for layout in layouts)
    sizes: Sequence[str] = (*_PARALLEL_SIZES, "expert") if splits_experts else _PARALLEL_SIZES
    sizes = _SHARDING if any(layout["fsdp"] for layout in layouts) else sizes
    yield from _table(
        (*sizes, "recompute", "GB", "s/step"),
        [
            (
                *(layout[size] for size in sizes),
                _recompute(layout),
                f"{layout['peak_gb']:.1f}",
                f"{layout['step_s']:.3g}",
            )
            for layout in layouts[:_MAX_LAYOUTS_SHOWN]
        ],
    )
    if not layouts[0]["overrides"]:
        yield "\nThe fastest is the layout as given."
        return
    yield "\nThe fastest:"
    yield from _details(layouts[0])
    yield "\nAdd to the training command:"
    yield "  " + " ".join(layouts[0]["overrides"])


def _details(layout: PlanReport) -> Iterator[str]:
    """Yields one layout's description and its table of memory per stage."""
    pack = layout["fullest_pack"]
    switches = [
        key for key in ("sequence_parallel", "distributed_optimizer", "fsdp") if layout[key]
    ]
    if layout["expert"] > 1:
        switches.insert(0, f"experts split {layout['expert']} ways")
    words = [" × ".join(f"{size} {layout[size]}" for size in _PARALLEL_SIZES), *switches]
    yield f"  {', '.join(words).replace('_', ' ')}; recompute: {_recompute(layout)}"
    yield (
        f"  About {layout['step_s']:.3g} s a step. The fullest pack has {pack['tokens']:,} tokens "
        f"and {pack['patches']:,} patches. GB on each rank:"
    )
    yield from _table(
        ("stage", *_MEMORY_KINDS, "packs in flight"),
        [
            (number, *(f"{stage[f'{kind}_gb']:.2f}" for kind in _MEMORY_KINDS), stage["in_flight"])
            for number, stage in enumerate(layout["stages"])
        ],
    )
    if offloaded := max(stage["offloaded_gb"] for stage in layout["stages"]):
        yield f"  The optimizer takes up to {offloaded:.3g} GB of host memory for each rank."


def _recompute(layout: PlanReport) -> str:
    """Formats a layout's recompute modes, such as "vision full, decoder selective"."""
    modes = [f"{part} {mode}" for part, mode in layout["recompute"].items() if mode]
    return ", ".join(modes) or "none"


def _table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """Yields the lines of a table with right-aligned columns."""
    cells = [titles, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))
