"""Wraps megatron-core's AdamW in the optimizer interface that Lightning expects."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import optimizer as megatron
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from torch import Tensor

from nemo_vlm.config.errors import require
from nemo_vlm.config.parts import PARTS
from nemo_vlm.config.run import OptimConfig
from nemo_vlm.models.interface import VisionLanguageModel
from nemo_vlm.parallel.device.backend import building_optimizer
from nemo_vlm.parallel.device.compat import grads_for_norm
from nemo_vlm.parallel.mappings import start_copy_to_host
from nemo_vlm.parallel.sharding import Shard, ShardedParameter
from nemo_vlm.training import low_memory_adam

MOMENTS = low_memory_adam.MOMENTS


def learning_rate(optim: OptimConfig, step: int, total_steps: int) -> float:
    """Returns the learning rate of `step`, which counts from 1: a linear warm-up, then a decay.

    It depends only on its arguments, so a checkpoint needs no scheduler state.
    """
    warmup_ratio = 0.03 if optim.warmup_ratio is None else optim.warmup_ratio
    warmup = round(warmup_ratio * total_steps) if optim.warmup_steps is None else optim.warmup_steps
    if step <= warmup:
        return optim.lr * step / warmup
    progress = (step - 1 - warmup) / (total_steps - warmup)
    decay = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return optim.min_lr + (optim.lr - optim.min_lr) * decay[optim.schedule]


class Optimizer(torch.optim.Optimizer):
    """AdamW over fp32 master weights, with gradient clipping and fp16 loss scaling.

    Args:
        model: The model, already wrapped by `wrap_in_ddp`.
        optim: The config's `optim` section.

    Attributes:
        updates: The number of updates applied so far. Skipped steps do not count.
        updated: Whether the last step changed the weights.
        has_labels: False if the step had only bad samples, and so nothing to learn from.
        loss: The last step's loss.
        grad_norm: The last step's gradient norm, before clipping.
        loss_scale: The last step's loss scale.
        clipped_by: The factor by which clipping multiplied the last step's gradients.
        metrics: The objective's metrics. They stay on the device until `step` reads them.
    """

    def __init__(self, model: VisionLanguageModel, optim: OptimConfig) -> None:
        super().__init__([torch.zeros(1)], {})
        self.model, self.optim = model, optim
        with low_memory_adam.freed_gradient_buffers(model, optim):
            # megatron-core builds a separate optimizer for the experts.
            self.chained = _build_megatron_optimizers(model, optim)
            for sharded, master, _ in self._masters():
                self.state[master] = low_memory_adam.new_state(
                    master, sharded.parameter, self.optim
                )
        self.megatron = self.chained[0]
        self._trainable = [
            (p.parameter, p.parameter.requires_grad) for p in model.sharded_parameters
        ]
        # Maps each master to the flat slice of the model's weight that it updates.
        self._model_weights = {
            master: sharded.parameter.detach().view(-1)[start : start + master.numel()]
            for sharded, master, start in self._masters()
        }
        self.param_groups = [group for inner in self.chained for group in inner.param_groups]
        self.updates = 0
        self.has_labels = True
        self.loss = self.grad_norm = math.nan
        self.loss_scale = 1.0
        self.clipped_by = 1.0
        self.metrics: dict[str, Any] = {}
        self.updated = False
        for group in self.param_groups:
            group["weight_decay"] = self.optim.weight_decay * group["wd_mult"]
            group["fused"] = True
        for inner in self.chained:
            inner.optimizer.state.update({m: self.state[m] for m in inner.get_parameters()})
        self._set_step_counters()
        model.megatron_config.grad_scale_func = self.megatron.scale_loss if self.scaler else None

    @property
    def scaler(self) -> Any:
        """The dynamic loss scaler in fp16, and otherwise None."""
        return getattr(self.megatron, "grad_scaler", None)

    def set_lr(self, lr: float) -> None:
        """Sets the learning rate, scaled for each part of the model by `optim.lr_scale`."""
        for group in self.param_groups:
            group["lr"] = lr * getattr(self.optim.lr_scale, group["part"])

    def start_step(self, lr: float) -> None:
        """Sets the learning rate and zeroes the gradients, before a step's first micro-batch."""
        require(  # The matmuls add to DDP's buffers, whatever `requires_grad` has become.
            all(weight.requires_grad == was_trainable for weight, was_trainable in self._trainable),
            "A weight's requires_grad changed after the optimizer was built, which is not "
            "supported. Set model.freeze, and train in stages with model.pretrained.",
        )
        self.set_lr(lr)
        self.metrics = {}
        for chunk in self.model.chunks:
            chunk.zero_grad_buffer()  # type: ignore[operator]
        for inner in self.chained:
            inner.zero_grad()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Does nothing. Lightning calls it after the step's backward pass has already run."""

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Clips the gradients and updates the weights, unless the loss or a gradient is not finite.

        Both decisions are made on the device, so the update is queued before the host waits for any
        result. megatron-core's `step` checks for overflow only in fp16, and otherwise writes NaNs.
        """
        loss = closure()
        for inner in self.chained:
            # `prepare_grads` would unscale the gradients in an extra pass, and make the host wait.
            if self.scaler:
                inner._copy_model_grads_to_main_grads()
            else:
                inner.prepare_grads()
        squared_norm = torch.stack([self._squared_norm(inner) for inner in self.chained]).sum()
        scale = self.scaler.scale[0] if self.scaler else torch.ones_like(squared_norm)
        norm, device_loss = squared_norm.sqrt() / scale, loss.to(squared_norm)
        clip_factor = torch.ones_like(norm)
        if self.optim.clip_grad:
            clip_factor = (self.optim.clip_grad / (norm + 1e-6)).clamp(max=1)
        on_device = {name: value for name, value in self.metrics.items() if torch.is_tensor(value)}
        read = start_copy_to_host(
            torch.stack([norm, device_loss, scale, clip_factor, *on_device.values()])
        )
        if self.has_labels:
            self._update(
                divisor=(scale / clip_factor).float(), skip=~(norm + device_loss).isfinite()
            )
        self.grad_norm, self.loss, self.loss_scale, self.clipped_by, *means = read()
        self.metrics |= dict(zip(on_device, means, strict=True))
        if self.scaler:
            self.scaler.update(not math.isfinite(self.grad_norm))
        self.updated = self.has_labels and math.isfinite(self.grad_norm + self.loss)
        self.updates += self.updated
        return loss

    def _squared_norm(self, inner: Any) -> Tensor:
        """Returns the squared norm of one megatron-core optimizer's gradients, over all ranks.

        Without Apex, megatron-core's version makes the host wait for each weight in turn.
        """
        norm = torch.nn.utils.get_total_norm(grads_for_norm(inner))
        square = norm.to(self.model.device).square()  # with no gradients it is on the host
        all_ranks = self.model.run.strategy.fsdp
        dist.all_reduce(square, group=None if all_ranks else inner.get_grad_stats_parallel_group())
        return square.double()

    def _update(self, divisor: Tensor, skip: Tensor) -> None:
        """Runs fused AdamW on the gradients divided by `divisor`, unless `skip` is true."""
        self.model.await_weights()
        scaling = {"grad_scale": divisor, "found_inf": skip.float()}
        if low_memory_adam.is_needed(self.optim):
            for group in self.param_groups:
                for master in group["params"]:
                    weight, state = self._model_weights[master], self.state[master]
                    low_memory_adam.update(master, weight, state, group, self.updates, scaling)
        else:
            for inner in self.chained:
                vars(inner.optimizer).update(scaling)
                inner.optimizer.step()
            half_precision = {
                w: m.detach().view(-1) for m, w in self._model_weights.items() if w.dtype != m.dtype
            }
            if half_precision:
                torch._foreach_copy_(list(half_precision), list(half_precision.values()))
        for chunk in self.model.chunks:
            chunk.start_gathering_weights()  # type: ignore[operator]

    def state_dict(self) -> dict[str, Any]:
        """Returns the step count and the loss scaler. `shards` has the tensors."""
        scaler = self.scaler.state_dict() if self.scaler else {}
        return {"updates": self.updates, "scaler": {k: float(v) for k, v in scaler.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.updates = state_dict["updates"]
        self._set_step_counters()
        if self.scaler and (saved := state_dict["scaler"]):
            self.scaler._scale = torch.full_like(self.scaler.scale, saved["scale"])
            self.scaler._growth_tracker = int(saved["growth_tracker"])
            self.scaler._hysteresis_tracker = int(saved["hysteresis_tracker"])

    def _set_step_counters(self) -> None:
        """Sets torch's per-weight step counters to `updates`."""
        for master in self._model_weights:  # each counter must be a separate tensor
            self.state[master]["step"] = master.new_tensor(self.updates)

    def shards(self, kind: str) -> list[Shard]:
        """Returns this rank's shards of one kind of state, named `optimizer.<kind>.<weight>`.

        Args:
            kind: "exp_avg", "exp_avg_sq", "master" or "gradient".
        """
        sharded_by_data = self.model.run.strategy.distributes_optimizer
        return [
            shard
            for sharded, master, start in self._masters()
            for shard in sharded.shards(
                {"master": master, "gradient": master.grad, **self.state[master]}[kind],
                start,
                prefix=f"optimizer.{kind}.",
                replica=self.model.replica(sharded, sharded_by_data),
            )
        ]

    def _masters(self) -> Iterator[tuple[ShardedParameter, Tensor, int]]:
        """Yields each trainable weight, this rank's fp32 master of it, and the master's offset.

        The offset is into the flattened weight, of which the distributed optimizer holds a slice.
        """
        trained = {
            p.parameter: p for p in self.model.sharded_parameters if p.parameter.requires_grad
        }
        if not self.model.run.strategy.distributes_optimizer:
            yield from (
                (p, getattr(weight, "main_param", weight), 0) for weight, p in trained.items()
            )
            return
        for inner in self.chained:
            weights = chain(*inner.model_fp32_groups, *inner.model_float16_groups)
            shards = chain(*inner.shard_fp32_groups, *inner.shard_fp32_from_float16_groups)
            for weight, shard in zip(weights, shards, strict=True):
                local_range = inner._get_model_param_range_map(weight)["param"]
                yield trained[weight], shard, local_range.start


def _build_megatron_optimizers(model: VisionLanguageModel, optim: OptimConfig) -> list[Any]:
    """Builds megatron-core's optimizers, with parameter groups by model part and weight decay."""
    dtype = model.dtype
    config = megatron.OptimizerConfig(
        lr=optim.lr,
        adam_beta1=optim.betas[0],
        adam_beta2=optim.betas[1],
        adam_eps=optim.eps,
        fp16=dtype == torch.float16,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        initial_loss_scale=optim.initial_loss_scale,
        min_loss_scale=optim.min_loss_scale,
        hysteresis=1,
        use_distributed_optimizer=model.run.strategy.distributes_optimizer,
    )
    groups: dict[ParamKey, dict[str, Any]] = {
        ParamKey(predicate=ParamPredicate("norms and biases", lambda p: p.ndim <= 1)): {
            "wd_mult": 0
        },
        **{ParamKey(predicate=_in_part(part)): {"part": part} for part in PARTS},
    }
    # megatron-core would choose Transformer Engine's or Apex's Adam, neither of which can skip a
    # step on the device.
    megatron.Adam = megatron.distrib_optimizer.Adam = torch.optim.AdamW
    megatron.USING_PYTORCH_OPTIMIZER = True
    with building_optimizer():
        chained = megatron.get_megatron_optimizer(
            config, list(model.chunks), groups, use_gloo_process_groups=False
        )
    return [inner for inner in chained.chained_optimizers if inner.optimizer is not None]


def _in_part(part: str) -> ParamPredicate:
    """Returns a predicate that selects the parameters of one model part."""
    return ParamPredicate(part, lambda parameter: parameter.part == part)
