"""Shards a transformers model with torch's FSDP2, and keeps its ranks in step.

Each decoder layer is gathered only while it runs. Everything else is gathered for a whole pack,
since a rank may encode any number of images, or none. Ranks that run the decoder fewer times than
others make up for it with dummy passes.

The rest of nemo-vlm sees each rank's shards as ordinary parameters, so the optimizer and the
checkpoints are the same as without FSDP.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from nemo_vlm.models.transformers.layers import WithGradients
from nemo_vlm.models.transformers.structure import find_decoder
from nemo_vlm.parallel import collectives
from nemo_vlm.parallel.network import tcp_keepalive


class _Root(nn.Module):
    """Holds the model, and runs a function while the weights outside its layers are gathered."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class Sharded:
    """A model whose parameters are sharded by rows over all ranks. They start as zeros.

    Args:
        model: transformers' model, with its parameters on the meta device.
        device: This rank's device.
        timeout: How long a collective may wait for the other ranks.
    """

    def __init__(self, model: Any, device: torch.device, timeout: timedelta) -> None:
        self._model, self._device, self.root = model, device, _Root(model)
        with tcp_keepalive(timeout):
            self.group = dist.new_group(backend=dist.get_backend(), timeout=timeout)
        self._is_dummy_pass = False
        # Each stand-in, and the memory that FSDP reads.
        self._shards: dict[nn.Parameter, Tensor] = {}
        for weight in model.parameters():
            if not weight.ndim:  # FSDP has no scalars
                weight.data = weight.data.view(1)
        layers = find_decoder(model)[1]
        # A cross-attention layer is skipped for text, so it stays outside the sharded layers.
        self._layers = [layer for layer in layers if "Cross" not in type(layer).__name__]
        mesh = DeviceMesh.from_group(self.group, device.type)
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        for layer in self._layers:
            layer.register_forward_hook(_reach_all_weights)
        self._units: list[Any] = [*self._layers, self.root]
        for unit in self._units:
            fully_shard(unit, mesh=mesh, mp_policy=policy)
            unit.set_gradient_divide_factor(1.0)  # the loss is already a mean over all ranks
            unit.set_force_sum_reduction_for_comms(True)
        self._layers[0].register_forward_pre_hook(self._begin_pass, prepend=True, with_kwargs=True)
        buffers = [(module, dict(module._buffers)) for module in model.modules()]
        self.root.to_empty(device=device)
        for module, before in buffers:
            module._buffers.update({k: v if v is None else v.to(device) for k, v in before.items()})
        with torch.no_grad():
            for weight in model.parameters():
                weight.zero_()
            self.root(lambda: None)  # FSDP may move its shards on the first call
        self._reshard()

    def local_parameter(self, sharded: Any) -> nn.Parameter:
        """Returns a parameter that shares its memory with this rank's rows of a sharded one."""
        rows = sharded.detach().to_local()
        local = nn.Parameter(rows, sharded.requires_grad)
        self._shards[local] = rows
        if sharded.requires_grad:
            sharded.register_post_accumulate_grad_hook(partial(_move_gradient, local))
        return local

    @contextmanager
    def running(self) -> Iterator[None]:
        """Makes FSDP compute with the stand-ins' values, which a reference model swaps out."""
        swapped = [(w, rows) for w, rows in self._shards.items() if w.data_ptr() != rows.data_ptr()]
        _exchange(swapped)
        try:
            yield
        finally:
            self._reshard()
            _exchange(swapped)

    def catch_up(self) -> list[Tensor]:
        """Runs dummy passes until no rank has a real one left, and returns their outputs."""
        outputs = []
        while collectives.any_rank(False):
            outputs.append(self.dummy_pass())
        return outputs

    def dummy_pass(self) -> Tensor:
        """Runs the model on two tokens. Every other rank must be in a pass through its decoder."""
        ids = torch.zeros(1, 2, dtype=torch.int64, device=self._device)
        answer = {"decoder_input_ids": ids} if self._model.config.is_encoder_decoder else {}
        self._is_dummy_pass = True
        try:
            return self._model(input_ids=ids, use_cache=False, **answer).logits
        finally:
            self._is_dummy_pass = False

    def _begin_pass(self, _: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        """Tells idle ranks to join, and gives every rank's backward pass the same collectives."""
        if not self._is_dummy_pass:
            collectives.any_rank(True)
        hidden = args[0] if args else kwargs["hidden_states"]
        if torch.is_grad_enabled() and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()
        return ((hidden, *args[1:]), kwargs) if args else ((), kwargs | {"hidden_states": hidden})

    def _reshard(self) -> None:
        for unit in self._units:
            unit.reshard()


def _reach_all_weights(layer: nn.Module, _: Any, output: Any) -> Any:
    """Gives each of a layer's weights a gradient, as some have experts for images only."""
    trained = [weight for weight in layer.parameters() if weight.requires_grad]
    if isinstance(output, Tensor):
        return WithGradients.apply(output, True, *trained)
    return WithGradients.apply(output[0], True, *trained), *output[1:]


def _move_gradient(local: Any, sharded: Any) -> None:
    """Adds a pack's reduced gradient to the fp32 buffer that the optimizer reads."""
    if local.numel():
        local.main_grad.add_(sharded.grad.to_local())
    sharded.grad = None


@torch.no_grad()
def _exchange(pairs: list[tuple[nn.Parameter, Tensor]]) -> None:
    for one, other in pairs:
        kept = one.clone()
        one.copy_(other)
        other.copy_(kept)
