"""The `nemo-vlm-verify` command: it checks a parallel layout against a single process."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

from nemo_vlm.cli.app import command
from nemo_vlm.cli.launcher.cluster import count_gpus, local_ranks
from nemo_vlm.cli.launcher.launch import launch
from nemo_vlm.cli.verification.comparison import Comparison, compare
from nemo_vlm.config.errors import require
from nemo_vlm.config.parts import PARTS, PartConfig
from nemo_vlm.config.run import MemoryConfig, PipelineLayers, RunConfig
from nemo_vlm.parallel.importing import importing_megatron
from nemo_vlm.planning.scale_down import scaled_down
from nemo_vlm.planning.shapes import weight_shapes

_NUM_ERRORS_SHOWN = 5
_MAX_RANKS = 8  # above this, data parallelism is reduced to two replicas
_DROPOUT_KEYS = ("hidden_dropout", "attention_dropout", "ffn_dropout")


@dataclass(frozen=True)
class VerifyConfig:
    """The `verify.*` settings."""

    steps: int
    tolerance: float  # the largest relative error that passes
    max_parameters: float  # a larger model is replaced by a scaled-down one


@dataclass(frozen=True)
class VerifyOptions:
    """The keys that only `nemo-vlm-verify` has."""

    verify: VerifyConfig


@command("verify", VerifyOptions)
def main(config: RunConfig, options: VerifyOptions) -> int:
    """Check that a parallel layout computes the same losses and gradients as one process.

    Give it a training command's settings. It runs a few steps both ways on this machine, in fp32
    and without dropout, and exits with 1 if they differ.

    examples:
      nemo-vlm-verify trainer.devices=4 strategy.tensor_model_parallel_size=2
      nemo-vlm-verify experiment=qwen3_vl_8b_full data.train=train.jsonl verify.steps=2
    """
    settings = options.verify
    require(
        settings.steps > 0 and settings.tolerance > 0,
        "verify.steps and verify.tolerance must be above 0.",
    )
    # NVIDIA's container image turns on TF32, which rounds fp32 matmuls to 10 bits.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    parallel_config = _shrink_to_this_machine(comparable_config(config, settings.steps), settings)
    with tempfile.TemporaryDirectory(prefix="nemo-vlm-verify-") as scratch:
        folders = Path(scratch, "layout"), Path(scratch, "one process")
        for run, folder in zip(
            (parallel_config, single_process_config(parallel_config)), folders, strict=True
        ):
            print(
                f"Training {settings.steps} step(s) on {run.trainer.devices} process(es).",
                flush=True,
            )
            if status := launch(replace(run, run_dir=str(folder)), _trace):
                return status
        return _print_comparisons(compare(*folders), settings.tolerance)


def comparable_config(config: RunConfig, steps: int) -> RunConfig:
    """Returns the config without the settings that make two correct runs differ.

    These are low precision, dropout, and a small Adam epsilon, which amplifies the rounding noise
    of gradients that are zero in theory. The returned config trains for `steps` steps.
    """
    config = _replace_in_parts(
        config, lambda part: {key: 0.0 for key in _DROPOUT_KEYS if hasattr(part, key)}
    )
    config = _replace_in_parts(config, lambda part: {"fp8": False} if hasattr(part, "fp8") else {})
    return replace(
        config,
        model=replace(config.model, attention_backend="auto"),
        objective=config.objective.for_verification(),
        peft=config.peft and replace(config.peft, dropout=0.0),
        optim=replace(
            config.optim,
            eps=max(config.optim.eps, 1e-4),
            warmup_steps=0,
            warmup_ratio=None,
            moments="fp32",
        ),
        memory=MemoryConfig(fit=False),
        trainer=replace(config.trainer, max_steps=steps, precision="32", profile=False),
    )


def single_process_config(config: RunConfig) -> RunConfig:
    """Returns the config of the reference run, which trains in one process.

    It has no sequence packing, sharding, feature cache or gradient checkpointing.
    """
    config = _replace_in_parts(config, lambda _: vars(PartConfig()))
    return replace(
        config,
        model=replace(config.model, compile=False),
        trainer=replace(config.trainer, devices=1, num_nodes=1),
        data=replace(config.data, packing=False),
        optim=replace(config.optim, offload=False),
        feature_cache=replace(config.feature_cache, enabled=False),
        strategy=replace(
            config.strategy,
            tensor_model_parallel_size=1,
            pipeline_model_parallel_size=1,
            virtual_pipeline_model_parallel_size=None,
            context_parallel_size=1,
            expert_model_parallel_size=1,
            sequence_parallel=False,
            tp_comm_overlap=False,
            fsdp=False,
            use_distributed_optimizer=False,
            pipeline_num_layers=PipelineLayers(vision=None, decoder=None),
        ),
    )


def _replace_in_parts(
    config: RunConfig, changes: Callable[[PartConfig], dict[str, Any]]
) -> RunConfig:
    """Applies `changes(part)` to the configs of the vision encoder, connector and decoder."""
    parts: dict[str, Any] = {name: config.model.part(name) for name in PARTS}
    changed = {name: replace(part, **changes(part)) for name, part in parts.items()}
    return replace(config, model=replace(config.model, **changed))


def _shrink_to_this_machine(config: RunConfig, settings: VerifyConfig) -> RunConfig:
    """Shrinks the run to fit this machine, and prints each change that it makes."""
    if config.trainer.world_size > _MAX_RANKS and config.data_parallel_size > 2:
        config = _with_fewer_replicas(config)
    ranks = config.trainer.world_size
    config = replace(config, trainer=replace(config.trainer, devices=ranks, num_nodes=1))
    require(
        local_ranks(config.trainer).master is None,
        "nemo-vlm-verify starts its own processes. Run it once, without torchrun or srun.",
    )
    if 0 < count_gpus() < ranks:
        print(f"This machine has fewer than {ranks} GPUs, so the check runs on its CPU.")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    parameters = sum(map(math.prod, weight_shapes(config.model).values()))
    if parameters <= settings.max_parameters:
        return config
    require(
        not config.model.uses_transformers,
        f"The model has {parameters:,} parameters, more than verify.max_parameters, and only a "
        "native model can be scaled down. Raise verify.max_parameters, or name a smaller model.",
    )
    print(
        f"The model has {parameters:,} parameters, more than verify.max_parameters. Checking a "
        "scaled-down model of the same family in the same layout: the same layers and heads, but "
        "narrow, with random weights and small images."
    )
    return scaled_down(config)


def _with_fewer_replicas(config: RunConfig) -> RunConfig:
    """Reduces data parallelism to two replicas.

    It keeps more if that is needed for the experts to be both sharded and replicated.
    """
    strategy, data_parallel_size = config.strategy, config.data_parallel_size
    expert_size = strategy.expert_model_parallel_size
    # The ranks that one replica has in one pipeline stage.
    stage_ranks = strategy.ranks_per_replica // strategy.pipeline_model_parallel_size
    common_divisor = math.gcd(expert_size, 2 * stage_ranks)
    new_expert_size = expert_size if common_divisor == 1 else common_divisor
    expert_copies = min(data_parallel_size * stage_ranks // expert_size, 2)
    replicas = next(
        n
        for n in count(2)
        if n * stage_ranks >= new_expert_size * expert_copies
        and n * stage_ranks % new_expert_size == 0
    )
    print(f"Checking {replicas} data-parallel replicas in place of {data_parallel_size}.")
    if new_expert_size < expert_size:
        print(f"Checking {new_expert_size} expert-parallel ranks in place of {expert_size}.")
    return replace(
        config,
        strategy=replace(strategy, expert_model_parallel_size=new_expert_size),
        trainer=replace(config.trainer, devices=replicas * strategy.ranks_per_replica, num_nodes=1),
    )


def _trace(config: RunConfig) -> None:
    """Imports and runs the traced training on one rank, with fixed expert routing."""
    with importing_megatron():
        from nemo_vlm.cli.verification.tracing import trace

    trace(config, fixed_routing=True)


def _print_comparisons(comparisons: Iterable[Comparison], tolerance: float) -> int:
    """Prints the comparisons, and returns the exit status.

    It stops at the first mismatch, because everything after that differs too.
    """
    for comparison in comparisons:
        if comparison.stage == "weights":
            print("\nThe weights at the end")
        else:
            loss, expected = comparison.numbers["loss"]
            step = comparison.stage.removeprefix("step-")
            print(
                f"\nStep {step}: loss {loss:.6f}, and {expected:.6f} in one process. The gradients"
            )
        for name, error in islice(comparison.errors.items(), _NUM_ERRORS_SHOWN):
            print(f"  {error:8.1e}  {name}{'  MISMATCH' if error > tolerance else ''}")
        if mismatches := sum(error > tolerance for error in comparison.errors.values()):
            total = len(comparison.errors)
            print(
                f"\nFAILED: {mismatches} of {total} differ by more than {tolerance:g} (relative)."
            )
            return 1
    print(f"\nOK: this layout agrees with one process to {tolerance:g} (relative).")
    return 0
