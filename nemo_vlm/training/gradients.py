"""Sums gradients over the ranks that hold the same weights."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from megatron.core import distributed
from megatron.core.tensor_parallel import layers
from torch import nn

from nemo_vlm.models.model import Model
from nemo_vlm.parallel import waiting
from nemo_vlm.parallel.groups import Group


class _DataParallel(distributed.DistributedDataParallel):
    def finish_grad_sync(self, *arguments: Any, **named: Any) -> None:
        if self.dp_cp_group.size() > 1:  # even with nobody to sum with, gloo copies every gradient
            super().finish_grad_sync(*arguments, **named)


def wrap_in_ddp(model: Model) -> None:
    """Gives each chunk megatron-core's DDP, and tells the schedule how to finish a step."""
    strategy, groups = model.run.strategy, model.groups
    settings = distributed.DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=strategy.overlap_grad_reduce and groups.data_and_context.size() > 1,
        use_distributed_optimizer=strategy.use_distributed_optimizer,
    )
    chunks = [
        _DataParallel(model.config, settings, chunk, disable_bucketing=index > 0)
        for index, chunk in enumerate(model.chunks)
    ]
    model.chunks = nn.ModuleList(chunks)
    for layer in model.modules():
        if isinstance(layer, layers.ColumnParallelLinear | layers.RowParallelLinear):
            # Now that DDP has given it a buffer, its product can add the weight's gradient there.
            layer.gradient_accumulation_fusion = layers._grad_accum_fusion_available
    tied = [p for p in model.parameters() if p.requires_grad and vars(p)["shared_embedding"]]
    tied_group = _tied_group(model)

    def finalize(wrapped: list[nn.Module], _tokens: Any, **named: Any) -> None:
        distributed.finalize_model_grads(wrapped, None, **named)
        gradients = [vars(table)["main_grad"] for table in tied]
        if len(gradients) == 2:  # in two virtual chunks of this rank
            gradients[1].copy_(gradients[0].add_(gradients[1]))
        elif gradients:
            dist.all_reduce(gradients[0], group=tied_group)

    model.config.finalize_model_grads_func = finalize
    model.config.no_sync_func = (
        [c.no_sync for c in chunks] if len(chunks) > 1 else chunks[0].no_sync
    )


def _tied_group(model: Model) -> Group:
    """The rank with the embedding and the one with its copy. All ranks make every such group."""
    stages = model.groups.pipeline.size()
    holder = next(index for index, chunk in enumerate(model.plan) if chunk.has_embedding) % stages
    if holder == stages - 1 or not model.run.model.decoder.share_embeddings_and_output_weights:
        return None
    ranks = dist.get_process_group_ranks(model.groups.pipeline)
    pairs = sorted(set(waiting.gather((ranks[holder], ranks[-1]))))
    timeout = timedelta(minutes=model.run.strategy.timeout_minutes)
    return dist.new_subgroups_by_enumeration([list(pair) for pair in pairs], timeout)[0]
