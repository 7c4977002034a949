"""Creates the process groups of a parallel layout."""

import os
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from nemo_vlm.config.run import StrategyConfig
from nemo_vlm.parallel import collectives
from nemo_vlm.parallel.device.backend import DISTRIBUTED_BACKEND, HAS_GPU
from nemo_vlm.parallel.environment import set_cuda_queues
from nemo_vlm.parallel.network import set_gloo_interface, tcp_keepalive

ProcessGroup = Any  # a torch.distributed.ProcessGroup, or ALONE


class _SingleProcessGroup:
    """A group that holds only this process, and works without torch.distributed."""

    def size(self) -> int:
        return 1

    def rank(self) -> int:
        return 0


ALONE = _SingleProcessGroup()


@dataclass(frozen=True)
class ProcessGroups:
    """A rank's process groups, one for each kind of parallelism.

    The defaults describe a single process, for a layer that is built outside a parallel layout.
    """

    tensor: ProcessGroup = ALONE
    context: ProcessGroup = ALONE
    pipeline: ProcessGroup = ALONE
    data: ProcessGroup = ALONE
    tensor_and_context: ProcessGroup = ALONE  # the tensor rank varies fastest
    data_and_context: ProcessGroup = ALONE  # the ranks that hold the same weights
    sequence_parallel: bool = False
    expert: ProcessGroup = ALONE  # the ranks that split the experts and exchange tokens
    expert_data: ProcessGroup = ALONE  # the ranks that hold the same experts

    @property
    def rows(self) -> ProcessGroup:
        """The group over which a pack's tokens are sharded, contiguously, between layers."""
        return self.tensor_and_context if self.sequence_parallel else self.context

    @property
    def pixel_shard(self) -> tuple[int, int] | None:
        """The (index, count) of the shard of image patches that this rank decodes.

        It is None after the first pipeline stage, as only that stage needs pixels.
        """
        if self.pipeline.rank() > 0:
            return None
        return self.tensor_and_context.rank(), self.tensor_and_context.size()


def destroy_model_parallel() -> None:
    """Destroys this process's groups, so that it can join another set of ranks."""
    initialize_model_parallel.cache_clear()
    collectives.disconnect()
    parallel_state.destroy_model_parallel()
    if dist.is_initialized():
        dist.destroy_process_group()


@lru_cache(maxsize=1)  # megatron-core holds one layout at a time
def initialize_model_parallel(strategy: StrategyConfig) -> ProcessGroups:
    """Starts torch.distributed if needed, and returns the groups for `strategy`'s layout.

    Every rank must call this. The ranks come from torchrun's environment variables. A later call
    with the same layout returns the same groups.
    """
    timeout = timedelta(minutes=strategy.timeout_minutes)
    set_cuda_queues(strategy)
    with tcp_keepalive(timeout):
        if not dist.is_initialized():
            _init_process_group(timeout)
        collectives.connect(timeout)
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=strategy.tensor_model_parallel_size,
            pipeline_model_parallel_size=strategy.pipeline_model_parallel_size,
            virtual_pipeline_model_parallel_size=strategy.virtual_pipeline_model_parallel_size,
            context_parallel_size=strategy.context_parallel_size,
            expert_model_parallel_size=strategy.expert_model_parallel_size,
            expert_tensor_parallel_size=1,
            distributed_timeout_minutes=strategy.timeout_minutes,
            create_gloo_process_groups=False,
        )
    return ProcessGroups(
        tensor=parallel_state.get_tensor_model_parallel_group(),
        context=parallel_state.get_context_parallel_group(),
        pipeline=parallel_state.get_pipeline_model_parallel_group(),
        data=parallel_state.get_data_parallel_group(),
        tensor_and_context=parallel_state.get_tensor_and_context_parallel_group(),
        data_and_context=parallel_state.get_data_parallel_group(with_context_parallel=True),
        sequence_parallel=strategy.sequence_parallel,
        expert=parallel_state.get_expert_model_parallel_group(),
        expert_data=parallel_state.get_expert_data_parallel_group(),
    )


def _init_process_group(timeout: timedelta) -> None:
    """Selects this rank's GPU, and joins the other ranks in the default process group."""
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if HAS_GPU:
        # Under SLURM, each task may see only its own GPU.
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    store: dist.Store
    if world_size == 1:
        store = dist.HashStore()
    elif path := os.environ.pop("NEMO_VLM_STORE", None):  # a store file can be used only once
        store = dist.FileStore(path, world_size)
    else:
        shared, _, _ = next(dist.rendezvous("env://", rank, world_size, timeout=timeout))
        store = dist.PrefixStore("default_pg", shared)  # as in torch: torchrun has keys there too
    store.set_timeout(timeout)
    set_gloo_interface(store)
    dist.init_process_group(
        DISTRIBUTED_BACKEND, store=store, rank=rank, world_size=world_size, timeout=timeout
    )
