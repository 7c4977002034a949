"""Data parallelism: reduces gradients across ranks, and all-gathers the updated weights."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import distributed
from megatron.core.tensor_parallel import layers
from torch import nn

from nemo_vlm.models.interface import VisionLanguageModel
from nemo_vlm.parallel import collectives
from nemo_vlm.parallel.device.kernels import patch_gradient_accumulation_fusion
from nemo_vlm.parallel.groups import ProcessGroup


class _DataParallel(distributed.DistributedDataParallel):
    """megatron-core's DDP, adapted to compiled layers and fused gradient accumulation.

    Args:
        layers: The modules that each wait for their own weights' all-gather before they run.
    """

    def __init__(self, layers: set[nn.Module], *args: Any, **kwargs: Any) -> None:
        self._layers = layers  # first, as the constructor registers the forward hooks
        super().__init__(*args, **kwargs)
        if self.ddp_config.overlap_grad_reduce:
            _OrderedReductions(self.bucket_groups)
            _OrderedReductions(self.expert_parallel_bucket_groups)

    def finish_grad_sync(self, *args: Any, **kwargs: Any) -> None:
        """Waits for the gradient reductions, skipping those whose group has only one rank."""
        if self.dp_cp_group.size() > 1:  # even in a group of one, gloo copies every gradient
            super().finish_grad_sync(*args, **kwargs)
        elif self.expt_dp_group.size() > 1:  # tensor-parallel ranks hold the same experts
            for buckets in self.expert_parallel_bucket_groups:
                buckets.finish_grad_sync(*args, **kwargs)

    def scale_gradients(self, scaling_factor: float) -> None:
        """Multiplies the gradients by a factor. megatron-core 0.21 requires it to be a tensor."""
        super().scale_gradients(torch.tensor(scaling_factor, dtype=torch.float64))

    def _make_backward_post_hook(self, weight: Any) -> Callable[..., None]:
        """Returns the hook that adds a weight's gradient to DDP's buffer and marks it ready.

        megatron-core's version needs a dummy `.grad` after fused gradient accumulation.
        """

        def hook(*_: Any) -> None:
            """Accumulates the gradient into `main_grad`, and marks it ready to be reduced."""
            if weight.grad is not None and not weight.grad_added_to_main_grad:
                weight.main_grad.add_(weight.grad)
            weight.grad = None
            if self.ddp_config.overlap_grad_reduce:
                self.param_to_bucket_group[weight].register_grad_ready(
                    weight, self.force_all_reduce
                )

        return hook

    def enable_forward_pre_hook(self) -> None:
        """Makes each layer wait for its weights' all-gather, and the chunk for all other weights.

        megatron-core's version hooks every module instead. That is not enough, because a compiled
        region or the loss reads a weight without calling its module.
        """
        chunk_layers = [module for module in self.module.modules() if module in self._layers]
        in_layers = {weight for layer in chunk_layers for weight in layer.parameters()}
        weights_of = {self.module: [w for w in self.module.parameters() if w not in in_layers]}
        weights_of |= {layer: list(layer.parameters()) for layer in chunk_layers}
        for module, weights in weights_of.items():
            module.register_forward_pre_hook(partial(_wait_for_all_gathers, self._buckets(weights)))
        self._buckets_by_first_use = self._buckets(
            w for weights in weights_of.values() for w in weights
        )

    def _buckets(self, weights: Iterable[nn.Parameter]) -> list[Any]:
        """Returns the bucket groups that hold the trainable `weights`, in order, each once."""
        return list(
            dict.fromkeys(self.param_to_bucket_group[w] for w in weights if w.requires_grad)
        )

    def start_gathering_weights(self) -> None:
        """Starts the distributed optimizer's all-gathers, and waits for them if overlap is off."""
        if self.use_forward_hook:
            for bucket in self._buckets_by_first_use:
                bucket.start_param_sync()
        elif self.ddp_config.use_distributed_optimizer:
            self.start_param_sync()


class _OrderedReductions:
    """Makes gradient buckets start their reductions in the same order on every rank.

    megatron-core starts each bucket as soon as its gradients are ready. A compiled layer finishes
    its gradients in a different order from an eager one, and a rank with a one-token dummy pack
    runs the eager one.
    """

    def __init__(self, buckets: list[Any]) -> None:
        self._starts = [bucket.start_grad_sync for bucket in buckets]
        self._waiting: dict[int, Callable[[], None]] = {}
        self._next = 0
        for index, bucket in enumerate(buckets):
            bucket.start_grad_sync = partial(self._request, index)

    def _request(self, index: int, *args: Any, **kwargs: Any) -> None:
        """Queues bucket `index`, and starts every queued bucket whose turn has come."""
        self._waiting[index] = partial(self._starts[index], *args, **kwargs)
        while self._next in self._waiting:
            self._waiting.pop(self._next)()
            self._next = (self._next + 1) % len(self._starts)


def _wait_for_all_gathers(buckets: Iterable[Any], *_: Any) -> None:
    """Waits for the buckets' all-gathers. On a GPU only the stream waits, not the host."""
    for bucket in buckets:
        if bucket.param_gather_handle is not None:
            bucket.start_param_sync(force_sync=True)


def wrap_in_ddp(model: VisionLanguageModel) -> None:
    """Wraps each model chunk in megatron-core's DDP, in place.

    It also turns on fused gradient accumulation, and gives the pipeline schedule the function that
    finishes a step's gradients, which includes summing those of tied embeddings.
    """
    strategy = model.run.strategy
    replicated = model.groups.data_and_context.size() > 1 and not strategy.fsdp
    sharded = replicated and strategy.distributes_optimizer
    settings = distributed.DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=strategy.overlap_grad_reduce and replicated,
        use_distributed_optimizer=strategy.distributes_optimizer,
        overlap_param_gather=strategy.overlap_param_gather and sharded,
    )
    chunks = [
        _DataParallel(
            set(model.layers), model.megatron_config, settings, chunk, disable_bucketing=index > 0
        )
        for index, chunk in enumerate(model.chunks)
    ]
    model.chunks = nn.ModuleList(chunks)
    buckets = [b for c in chunks for b in c.bucket_groups + c.expert_parallel_bucket_groups]
    model.await_weights = partial(_wait_for_all_gathers, buckets)
    patch_gradient_accumulation_fusion()
    for layer in model.modules():
        if isinstance(layer, layers.ColumnParallelLinear | layers.RowParallelLinear):
            # The weight now has a DDP buffer, so the backward matmul can accumulate straight into
            # it.
            layer.gradient_accumulation_fusion = True
    tied = [p for p in model.parameters() if p.requires_grad and vars(p)["shared_embedding"]]
    tied_group = _tied_embedding_group(model)

    def finalize(wrapped: list[nn.Module], _tokens: Any, **kwargs: Any) -> None:
        """Reduces the gradients across ranks, then sums those of tied embeddings."""
        if strategy.fsdp:  # it has reduced them already
            return
        distributed.finalize_model_grads(wrapped, None, **kwargs)
        gradients = [vars(table)["main_grad"] for table in tied]
        if len(gradients) == 2:  # both copies are on this rank, in two virtual pipeline chunks
            gradients[1].copy_(gradients[0].add_(gradients[1]))
        elif gradients:
            dist.all_reduce(gradients[0], group=tied_group)

    model.megatron_config.finalize_model_grads_func = finalize
    model.megatron_config.no_sync_func = (
        [c.no_sync for c in chunks] if len(chunks) > 1 else chunks[0].no_sync
    )


def _tied_embedding_group(model: VisionLanguageModel) -> ProcessGroup:
    """Returns the group of the two pipeline ranks that hold the tied embedding, if it is split.

    Every rank must call this, because torch needs all ranks to create each group.
    """
    stages = model.groups.pipeline.size()
    embedding_stage = model.embedding_stage
    if (
        embedding_stage == stages - 1
        or not model.run.model.decoder.share_embeddings_and_output_weights
    ):
        return None
    ranks = dist.get_process_group_ranks(model.groups.pipeline)
    pairs = sorted(set(collectives.all_gather_object((ranks[embedding_stage], ranks[-1]))))
    timeout = timedelta(minutes=model.run.strategy.timeout_minutes)
    return dist.new_subgroups_by_enumeration([list(pair) for pair in pairs], timeout)[0]
