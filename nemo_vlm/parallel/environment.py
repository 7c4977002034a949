"""Sets the environment variable that CUDA reads at start-up, without importing torch."""

import logging
import os
import sys

from nemo_vlm.config.run import StrategyConfig

logger = logging.getLogger(__name__)

_QUEUES_VARIABLE = "CUDA_DEVICE_MAX_CONNECTIONS"


def set_cuda_queues(strategy: StrategyConfig) -> None:
    """Sets CUDA_DEVICE_MAX_CONNECTIONS=1 for tensor or context parallelism, unless it is set.

    Call this before importing megatron-core, which starts CUDA. With one queue, a collective starts
    before the matmul that is meant to overlap it. Other layouts keep the default, which lets their
    streams run concurrently.
    """
    sizes = (strategy.tensor_model_parallel_size, strategy.context_parallel_size)
    if max(sizes) == 1 or _QUEUES_VARIABLE in os.environ:
        return
    os.environ[_QUEUES_VARIABLE] = "1"
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        logger.warning(
            "This layout is faster with %s=1, but CUDA has already started. Set it in the "
            "environment before you start Python.",
            _QUEUES_VARIABLE,
        )
