"""Defines the mixture of experts, on megatron-core's router and token dispatchers.

Tensor parallelism never splits an expert. Its ranks route different rows instead, as they do in
Megatron with `expert_tensor_parallel_size=1`.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from nemo_vlm.config.experts import MoESpec, Routed
from nemo_vlm.config.model import Activation
from nemo_vlm.nn.attention import AttentionMetadata
from nemo_vlm.nn.compiled import maybe_compile
from nemo_vlm.nn.grouped import GroupedLinear
from nemo_vlm.nn.layer import Keep
from nemo_vlm.nn.mlp import activated
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel.groups import ALONE
from nemo_vlm.parallel.sharding import ShardedParameter


class RoutedExperts(nn.Module):
    def __init__(self, routed: Routed, setup: ModelSetup) -> None:
        super().__init__()
        stack, group = routed.stack, setup.groups.expert
        self.stack, self.groups, self.compiles = stack, setup.groups, setup.compiles
        config = setup.replicated().megatron_config(
            hidden_size=stack.hidden_size,
            num_moe_experts=routed.experts,
            moe_ffn_hidden_size=routed.width,
            moe_router_topk=routed.topk,
            moe_router_load_balancing_type="none",  # see nn.load_balance
            add_bias_linear=False,
        )

        alone = dict.fromkeys(("tp", "cp", "tp_cp", "tp_dp_cp", "expt_tp"), ALONE)
        groups = ProcessGroupCollection(**alone, ep=group, tp_ep=group)
        self.router = TopKRouter(config, groups)
        nn.init.zeros_(self.router.weight)
        stds = {"experts_up": stack.init_method_std, "experts_down": stack.output_std}
        self.experts_up, self.experts_down = (
            GroupedLinear(name, routed.weights()[f"{name}.weight"].shape, std, setup)
            for name, std in stds.items()
        )
        own = routed.experts // group.size()
        # With no ranks to exchange with, the all-gather one sorts the rows only once.
        kind = (
            token_dispatcher.MoEAlltoAllTokenDispatcher
            if group.size() > 1
            else token_dispatcher.MoEAllGatherTokenDispatcher
        )
        indexes = list(range(own * group.rank(), own * (group.rank() + 1)))
        self._dispatcher = partial(kind, own, indexes, config, groups)

    def route(self, rows: Tensor, metadata: AttentionMetadata, keep: Keep) -> tuple[Tensor, Tensor]:
        """Returns the kept rows' weight for each expert, and which experts they go to."""
        # The router's own `gating` needs Transformer Engine in megatron-core 0.16.
        logits = F.linear(rows.float(), self.router.weight.float())
        if metadata.observe_router:
            logits = metadata.observe_router(logits, self.router.topk)
        return self.router.routing(keep(logits))

    def forward(self, rows: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Returns the weighted sum of each row's experts, as `[rows, width]`."""
        group = self.groups.tensor
        if group.size() == 1 or self.groups.sequence_parallel:
            return self._dispatched(rows, weights, chosen)
        rows, weights = (
            tensor_parallel.scatter_to_sequence_parallel_region(each, group)
            for each in (rows, weights)
        )
        own = self._dispatched(rows, weights, chosen.chunk(group.size())[group.rank()])
        return tensor_parallel.gather_from_sequence_parallel_region(own, False, group)

    def _dispatched(self, rows: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        dispatcher = self._dispatcher()  # one that stayed would keep its last pack's tensors alive
        sent = dispatcher.token_dispatch(*dispatcher.dispatch_preprocess(rows, chosen, weights))
        rows, counts, weights = dispatcher.dispatch_postprocess(*sent)
        counts = counts.tolist()
        raised = self.experts_up(rows, counts)
        inner = maybe_compile(_weighted, self.compiles)(raised, weights, self.stack.activation)
        results = dispatcher.combine_preprocess(self.experts_down(inner, counts))
        return dispatcher.combine_postprocess(dispatcher.token_combine(results))

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        std = self.stack.init_method_std
        yield ShardedParameter.replicated(f"{path}.router.weight", self.router.weight, std)


def _weighted(raised: Tensor, weights: Tensor, activation: Activation) -> Tensor:
    return activated(raised, activation) * weights.to(raised.dtype)[:, None]


class MoE(nn.Module):
    def __init__(self, spec: MoESpec, setup: ModelSetup) -> None:
        super().__init__()
        self.dropout = spec.stack.hidden_dropout
        self.routed = RoutedExperts(spec.routed, setup)
        self.shared = spec.shared.build(setup) if spec.shared else None
        if self.shared:
            self.shared_gate = nn.Linear(spec.stack.hidden_size, 1, bias=False, **setup.factory)

    def forward(
        self, rows: Tensor, residual: Tensor, metadata: AttentionMetadata, keep: Keep
    ) -> Tensor:
        routing, rows = self.routed.route(rows, metadata, keep), keep(rows)
        update = self.routed(rows, *routing)
        if self.shared:
            update = torch.addcmul(update, self.shared(rows), self.shared_gate(rows).sigmoid())
        return keep(residual) + F.dropout(update, self.dropout, self.training)
