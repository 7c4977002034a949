"""The Lightning strategy that trains on megatron-core."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from nemo_vlm.checkpoint.tensors import Reader, load_pieces
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.loader import Step
from nemo_vlm.device.backend import current_device
from nemo_vlm.inference.loading import unsourced
from nemo_vlm.models.loss import Totals, queue_loss
from nemo_vlm.models.model import Model
from nemo_vlm.parallel.groups import join
from nemo_vlm.parallel.pieces import Piece
from nemo_vlm.training.gradients import wrap_in_ddp
from nemo_vlm.training.optimizer import MOMENTS, Optimizer


class _Ranks(TorchElasticEnvironment):
    """The ranks have been started already, and torchrun's variables, if set, say which this is."""

    def __init__(self, config: RunConfig) -> None:
        self._trainer = config.trainer

    def world_size(self) -> int:
        return self._trainer.world_size

    def global_rank(self) -> int:
        return int(os.environ.get("RANK", 0))

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    def node_rank(self) -> int:
        return self.global_rank() // self._trainer.devices

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """The launcher has."""


class MegatronStrategy(DDPStrategy):
    """Runs megatron-core's schedules, DDP, optimizer and distributed checkpoints.

    A Lightning batch is a whole step: this rank's packs of it.
    """

    def __init__(self, config: RunConfig, checkpoint_io: CheckpointIO | None = None) -> None:
        super().__init__(cluster_environment=_Ranks(config), checkpoint_io=checkpoint_io)
        self.config = config

    @property
    def root_device(self) -> torch.device:
        return current_device()

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        data = join(self.config).data
        return {"num_replicas": data.size(), "rank": data.rank()}

    @property
    def _vlm(self) -> Model:
        return cast(Any, self.lightning_module).model

    @property
    def _optimizer(self) -> Optimizer:
        return cast(Optimizer, self.optimizers[0])

    def setup_distributed(self) -> None:
        join(self.config)
        self.set_world_ranks()

    def configure_ddp(self) -> None:
        wrap_in_ddp(self._vlm)

    def forward_backward(self, step: Step, lr: float) -> Totals:
        """What the module's `training_step` calls. The optimizer's step then reads the loss."""
        self._optimizer.start_step(lr)
        totals = queue_loss(self._vlm, step, backward=True)
        self._optimizer.has_labels = totals.labels > 0
        return totals

    def backward(self, closure_loss: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """The schedule has done it."""
        return closure_loss

    def lightning_module_state_dict(self) -> list[Piece]:  # type: ignore[override]
        model, optimizer = self._vlm, self._optimizer
        kinds = MOMENTS if model.setup.dtype == torch.float32 else (*MOMENTS, "master")
        return self._saved_weights() + [piece for kind in kinds for piece in optimizer.pieces(kind)]

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Every rank writes its own pieces."""
        self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        """The tensors stay on disk until `load_model_state_dict` says which blocks it needs."""
        rest = self.checkpoint_io.load_checkpoint(checkpoint_path)
        return {**rest, "state_dict": Path(checkpoint_path)}

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        path, optimizer = checkpoint["state_dict"], self._optimizer
        saved = Reader(path).shapes
        masters = [  # an fp32 run saves none: its weights are its masters
            piece if piece.name in saved else replace(piece, name=piece.name.split(".", 2)[2])
            for piece in optimizer.pieces("master")
        ]
        moments = [piece for kind in MOMENTS for piece in optimizer.pieces(kind)]
        load_pieces(path, self._saved_weights())
        load_pieces(path, masters + moments)

    def _saved_weights(self) -> list[Piece]:
        """With adapters, what the base model supplies unchanged is left to it."""
        model = self._vlm
        if not self.config.peft:
            return model.pieces()
        own = set(unsourced(model))
        return model.pieces(p for p in model.placements if p.parameter.requires_grad or p in own)

    def teardown(self) -> None:
        """Lightning's would move the model to the host, which may have no room for it."""
        self.checkpoint_io.teardown()
