"""Trains a few steps and writes down what each rank computed, for `comparison` to read."""

import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from nemo_vlm.config.progress import progress
from nemo_vlm.config.run import RunConfig
from nemo_vlm.hf.load import check_weights
from nemo_vlm.parallel.groups import join
from nemo_vlm.parallel.pieces import Piece
from nemo_vlm.parallel.waiting import on_rank_zero
from nemo_vlm.training.comparison import Values
from nemo_vlm.training.data_module import DataModule
from nemo_vlm.training.module import VLMModule
from nemo_vlm.training.reports import StepCallback, StepReport
from nemo_vlm.training.trainer import make_trainer


def trace(config: RunConfig) -> None:
    """Writes `<stage>/<rank>` under `run_dir`, for each step and then for the weights."""
    join(config)
    on_rank_zero(lambda: check_weights(config.model))
    data = DataModule(config, validates=False)
    module = VLMModule(config, data)
    with progress("Training", data.total_steps, "steps") as advance:
        tracer = _Tracer(module, advance)
        trainer = make_trainer(config, data, callbacks=[tracer], logger=False, checkpoint_io=None)
        trainer.fit(module, datamodule=data)


class _Tracer(StepCallback):
    def __init__(self, module: VLMModule, advance: Callable[[int], None]) -> None:
        self.module, self.advance = module, advance

    def on_step_end(self, trainer: Trainer, report: StepReport) -> None:
        model, optimizer = self.module.model, self.module.optimizer
        numbers = {
            name: report.metrics[f"train/{name}"] for name in ("loss", "grad_norm", "tokens")
        }
        # Before clipping, which would spread one weight's error over all the others.
        gradients = _values(optimizer.pieces("gradient"), 1 / optimizer.clipped_by)
        self._write(f"step-{report.step}", numbers, gradients)
        self.advance(1)
        if report.step == report.total_steps:
            trained = model.pieces(p for p in model.placements if p.parameter.requires_grad)
            self._write("weights", {}, _values(trained))

    def _write(self, stage: str, *contents: Any) -> None:
        path = Path(self.module.config.run_dir, stage, str(self.module.global_rank))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(contents))


def _values(pieces: Iterable[Piece], scale: float = 1.0) -> list[Values]:
    return [
        Values(
            piece.name.removeprefix("optimizer.gradient."),
            piece.shape,
            piece.region,
            piece.data.float().cpu().numpy() * scale,
        )
        for piece in pieces
    ]
