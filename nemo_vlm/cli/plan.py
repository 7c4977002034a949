"""Implements nemo-vlm-plan, which finds the parallel layouts in which a run fits its GPUs."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from math import inf
from pathlib import Path

from nemo_vlm.cli.app import command
from nemo_vlm.cli.check_data import write_output
from nemo_vlm.config.checks import check_config
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.run import RunConfig
from nemo_vlm.models.registry import media_rules
from nemo_vlm.planning.advice import changes_that_fit
from nemo_vlm.planning.report import PlanReport, as_text, describe_layout
from nemo_vlm.planning.sample_sizes import SampleSizes, worst_case_sample_sizes
from nemo_vlm.planning.search import Planner, with_gpu_count
from nemo_vlm.planning.step_time import HardwareSpeeds
from nemo_vlm.resolve import teacher_config


@dataclass(frozen=True)
class PlanConfig:
    """The `plan.*` keys, which describe the hardware."""

    gpus: int | None
    gpu_memory_gb: float
    headroom: float
    gpus_per_node: int
    tflops: float
    node_gb_per_s: float
    network_gb_per_s: float


@dataclass(frozen=True)
class PlanOptions:
    """The keys that only nemo-vlm-plan has."""

    plan: PlanConfig
    report: Path | None


@command("plan", PlanOptions)
def main(config: RunConfig, options: PlanOptions) -> int:
    """Estimate each rank's memory, and rank the layouts that fit. Exit 1 if none does.

    It takes a training run's overrides, and needs no GPU and no weights.

    examples:
      nemo-vlm-plan model=qwen3_vl_8b data.train=train.jsonl plan.gpus=8 plan.gpu_memory_gb=80
      nemo-vlm-plan experiment=qwen2_5_vl_72b report=plan.json
    """
    report = plan(config, options.plan)
    print("\n".join(as_text(report)))
    if options.report:
        write_output("report", options.report, json.dumps(report, indent=2) + "\n")
    return 0 if report["layouts"] else 1


def plan(given: RunConfig, settings: PlanConfig) -> PlanReport:
    """Returns the report on the layout as given and on every layout that fits."""
    _validate(settings)
    config = with_gpu_count(
        given, settings.gpus or given.trainer.world_size, settings.gpus_per_node
    )
    speeds = HardwareSpeeds(settings.tflops, settings.node_gb_per_s, settings.network_gb_per_s)
    usable_bytes = settings.gpu_memory_gb * (1 - settings.headroom) * 1e9

    teacher = teacher_config(config).model if config.objective.requirements.teacher else None

    def planner_of(run: RunConfig) -> Planner:
        """Builds a planner for `run`, with that run's sample sizes."""
        return Planner(run, _sample_sizes(run), speeds, usable_bytes, teacher)

    planner = planner_of(config)
    ranked = planner.search_layouts(config)
    # A mistake that no layout fixes, such as a run that trains nothing, ends the command.
    check_config(ranked[0].config, training=True, runs_model=True)
    try:
        check_config(config, training=True, runs_model=True)
        as_given = planner.estimate(config)
    except UserError as error:
        verdict: PlanReport = {"fits": False, "refused": str(error)}
    else:
        verdict = describe_layout(as_given, planner, given)
        if all(as_given.config != other.config for other in ranked):
            ranked = planner.ranked([*ranked, as_given])
    report: PlanReport = {
        "gpus": config.trainer.world_size,
        "gpu_memory_gb": settings.gpu_memory_gb,
        "room_gb": usable_bytes / 1e9,
        "assumptions": list(_assumptions(config, planner.sample_sizes, settings)),
        "given": verdict,
        "layouts": [
            describe_layout(estimate, planner, given)
            for estimate in ranked
            if planner.fits(estimate)
        ],
    }
    if not report["layouts"]:
        replan = None if config.data.train else planner_of
        report["leanest"] = describe_layout(ranked[0], planner, given)
        report["remedies"] = changes_that_fit(planner, settings.gpus_per_node, replan)
    return report


def _validate(settings: PlanConfig) -> None:
    """Raises `UserError` if a `plan.*` value is out of range."""
    numbers = asdict(settings)
    require(0 <= numbers.pop("headroom") < 1, "plan.headroom must be at least 0 and below 1.")
    for key, number in numbers.items():
        require(number is None or 0 < number < inf, f"plan.{key} is {number}. Set it above 0.")


def _sample_sizes(config: RunConfig) -> SampleSizes:
    """Measures the training data, or assumes the worst case if there is none."""
    if config.data.train:
        from nemo_vlm.data.batching.sample_sizes import measure_sample_sizes
        from nemo_vlm.data.encoding.encoder import open_encoder

        return measure_sample_sizes(config, open_encoder(config))
    return worst_case_sample_sizes(config, media_rules(config.model, config.data))


def _assumptions(
    config: RunConfig, sample_sizes: SampleSizes, settings: PlanConfig
) -> Iterator[str]:
    """Yields the assumptions behind the estimates, as they are printed."""
    model, data = config.model, config.data
    if model.pretrained and model.tokenizer == "bytes":
        yield "The model's tokenizer is not used: each byte of text counts as a token."
    if data.train:
        yield (
            f"Of {len(sample_sizes.tokens):,} samples the largest have "
            f"{sample_sizes.tokens[0]:,} tokens and {sample_sizes.patches[0]:,} patches. "
            "At worst, one replica gets the largest in one step."
        )
    else:
        yield (
            f"No data.train, so the worst case: every sample has {data.seq_length:,} tokens, all "
            "of them from images and all with a loss."
        )
    if sample_sizes.keys_per_token > 1:
        yield "Samples share prefixes, so activations are only an upper bound."
    if model.uses_transformers:
        yield (
            "transformers runs this model. Its weights are counted, but its activations are those "
            "of a plain transformer with the sizes in its config.json."
        )
    if model.connector.is_black_box:
        yield "The custom connector's weights and inner activations are unknown, and left out."
    yield (
        f"Precision {config.trainer.precision or 'bf16-mixed'}, fp32 gradients and AdamW, "
        f"{data.global_batch_size} samples a step, {config.trainer.devices} GPU(s) in a node."
    )
    yield (
        f"A GPU sustains {settings.tflops:g} TFLOP/s, and sends {settings.node_gb_per_s:g} GB/s in "
        f"its node and {settings.network_gb_per_s:g} GB/s between nodes, without overlap."
    )
    if config.memory.fit:
        yield "As the run starts, memory.fit may shorten the packs or add recompute to make it fit."
    if data.holds == "prompts":
        yield "Every completion has objective.max_completion_length tokens."
    if config.objective.requirements.teacher or config.reference:
        yield "The weights include a teacher or reference model, whose passes are not timed."
    yield (
        "Use the step times only to compare layouts. "
        "They leave out shared prefixes, cached features and offloading."
    )
    yield "The memory estimate has been checked on CPUs, and never on a GPU."
