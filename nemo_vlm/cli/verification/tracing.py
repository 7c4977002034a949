"""Trains for a few steps and saves what each rank computed, for `comparison` to read."""

import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from nemo_vlm.checkpoint.hf.load import check_weights
from nemo_vlm.cli.verification.comparison import TracedShard
from nemo_vlm.cli.verification.routing import use_fixed_routing
from nemo_vlm.config.progress import progress
from nemo_vlm.config.run import RunConfig
from nemo_vlm.parallel.collectives import on_rank_zero
from nemo_vlm.parallel.groups import initialize_model_parallel
from nemo_vlm.parallel.sharding import Shard
from nemo_vlm.reporting.reports import StepCallback, StepReport
from nemo_vlm.training.data_module import OpenedDataModule
from nemo_vlm.training.module import VLMModule
from nemo_vlm.training.trainer import make_trainer

# Compared too, if the run has them.
_OPTIONAL_METRICS = ("moe_aux_loss", "expert_imbalance", "reward")


def trace(config: RunConfig, fixed_routing: bool = False) -> None:
    """Trains, and saves each step's gradients and the final weights as `run_dir/<stage>/<rank>`.

    Args:
        config: The run to train.
        fixed_routing: Whether to route tokens to fixed pseudo-random experts. See `routing`.
    """
    initialize_model_parallel(config.strategy)
    on_rank_zero(lambda: check_weights(config.model))
    data = OpenedDataModule(config, validates=False)
    module = VLMModule(config, data)
    with progress("Training", data.total_steps, "steps") as advance:
        tracer = _Tracer(module, advance, fixed_routing)
        trainer = make_trainer(config, data, callbacks=[tracer], logger=False, checkpoint_io=None)
        trainer.fit(module, datamodule=data)


class _Tracer(StepCallback):
    """Saves this rank's metrics and gradients after each step, and its weights after the last."""

    def __init__(
        self, module: VLMModule, advance: Callable[[int], None], fixed_routing: bool
    ) -> None:
        self.module, self.advance, self.fixed_routing = module, advance, fixed_routing

    def on_train_start(self, *_: Any) -> None:
        is_native = not self.module.config.model.uses_transformers
        for chunk in self.module.model.chunks if self.fixed_routing and is_native else ():
            chunk.register_forward_pre_hook(use_fixed_routing)

    def on_step_end(self, trainer: Trainer, report: StepReport) -> None:
        model, optimizer = self.module.model, self.module.optimizer
        numbers = {
            name: report.metrics[f"train/{name}"] for name in ("loss", "grad_norm", "tokens")
        }
        numbers |= {
            name: optimizer.metrics[name] for name in _OPTIONAL_METRICS if name in optimizer.metrics
        }
        # Undo gradient clipping, which would spread one weight's error over all the others.
        gradients = _to_traced_shards(optimizer.shards("gradient"), 1 / optimizer.clipped_by)
        self._write(f"step-{report.step}", numbers, gradients)
        self.advance(1)
        if report.step == report.total_steps:
            trained = model.shards(p for p in model.sharded_parameters if p.parameter.requires_grad)
            self._write("weights", {}, _to_traced_shards(trained))

    def _write(self, stage: str, *contents: Any) -> None:
        """Pickles `contents` into this rank's file for `stage`."""
        path = Path(self.module.config.run_dir, stage, str(self.module.global_rank))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(contents))


def _to_traced_shards(shards: Iterable[Shard], scale: float = 1.0) -> list[TracedShard]:
    return [
        TracedShard(
            shard.name.removeprefix("optimizer.gradient."),
            shard.shape,
            shard.region,
            shard.data.float().cpu().numpy() * scale,
        )
        for shard in shards
    ]
