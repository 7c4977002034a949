"""Defines what training, objectives, generation and checkpoints need of a model."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig
from numpy.typing import NDArray
from torch import Tensor, nn

from nemo_vlm.config.model import AttentionBackend
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.batching.pack import Ints, Pack
from nemo_vlm.data.conversation import Conversation
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.nn.embedding import LazyLogits, PerToken
from nemo_vlm.nn.kv_cache import KVCache, Prefill
from nemo_vlm.nn.moe.load_balance import LoadBalance
from nemo_vlm.nn.quantized import dequantized_values
from nemo_vlm.parallel.groups import ProcessGroups
from nemo_vlm.parallel.sharding import Shard, ShardedParameter


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a built model supports in its present parallel layout.

    Attributes:
        generation: It can decode with a KV cache.
        branches: A sample may have several answers after one prompt, as rollouts do.
        shared_prefixes: Samples that begin alike can store that prefix once in a pack.
        feature_cache: Its vision encoder's outputs can be cached and reused exactly.
        gradient_checkpointing: `recompute_fully` lowers its activation memory.
    """

    generation: bool
    branches: bool
    shared_prefixes: bool
    feature_cache: bool
    gradient_checkpointing: bool


class ModelOutput(NamedTuple):
    """The last pipeline stage's output for one pack."""

    values: Tensor  # what the `PackLoss` returns, or with a KV cache the logits
    sample_mask: Tensor  # [samples]: a loss mask, 0 for a sample whose media could not be read


class OutputHead(Protocol):
    """Turns the final hidden states at a pack's labels into losses or log-probabilities."""

    def loss(self, hidden: Tensor, pack: Pack, sample_mask: Tensor) -> Tensor:
        """Returns this context-parallel rank's summed cross-entropy and label count, as `[2]`."""

    def token_log_probs(
        self,
        hidden: Tensor,
        pack: Pack,
        per_token: PerToken | None,
        temperature: float = 1,
        teacher: LazyLogits | None = None,
    ) -> dict[str, Tensor]:
        """Returns `log_probs` and the results of `per_token`, each `[labels]` on every rank."""

    def lazy_logits(self, hidden: Tensor) -> LazyLogits:
        """Returns what is needed to compute the logits later, a few tokens at a time."""


# Computes a pack's output on the last pipeline stage. It takes the head, the hidden states at the
# labels, the pack, and a `[samples]` mask that is 0 where a sample's media could not be read.
PackLoss = Callable[[OutputHead, Tensor, Pack, Tensor], Tensor]


def cross_entropy(head: OutputHead, hidden: Tensor, pack: Pack, sample_mask: Tensor) -> Tensor:
    """The default `PackLoss`: the head's fused cross-entropy."""
    return head.loss(hidden, pack, sample_mask)


class VisionLanguageModel(nn.Module, ABC):
    """One rank's share of a model. `NativeModel` and `TransformersModel` implement it.

    Checkpoints and exports know a model only through `sharded_parameters`, which gives every weight
    a name and a shape that are the same in every parallel layout. Each parameter must also carry
    the attributes `part` (whose learning rate it takes), `shared_embedding` (it is a tied embedding
    on another pipeline stage too) and `shared` (it is the second copy of that).

    Attributes:
        run: The config that it was built from.
        groups: This rank's process groups.
        device: Where its weights are.
        dtype: The dtype of its weights.
        attention_backend: The attention kernel that it uses.
        megatron_config: The settings that megatron-core's DDP and schedules read.
        chunks: One module for each virtual pipeline stage on this rank. Training wraps each in DDP.
        sharded_parameters: Each parameter, and where it lies in the unsharded weights.
        await_weights: Waits until the distributed optimizer has all-gathered the newest weights.
        in_flight: The pack being computed, so that an out-of-memory error can name it.
        answering: The newest prompts, while it generates.
        generates_by_pack: Whether to save memory by keeping one pack's keys and values at a time.
    """

    device: torch.device
    dtype: torch.dtype
    attention_backend: AttentionBackend
    megatron_config: ModelParallelConfig
    chunks: nn.ModuleList
    sharded_parameters: list[ShardedParameter]

    def __init__(self, config: RunConfig, groups: ProcessGroups) -> None:
        super().__init__()
        self.run, self.groups = config, groups
        self.await_weights: Callable[[], None] = lambda: None
        self.in_flight: Pack | None = None
        self.answering: Sequence[Pack] = ()
        self.generates_by_pack = False

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities:
        """What the model supports."""

    @abstractmethod
    def notes(self) -> list[str]:
        """Returns sentences about how the model was built, to print when a run starts."""

    def check_shortcuts(
        self, encoder: SampleEncoder | None, samples: Sequence[Conversation]
    ) -> None:
        """Finds out which `capabilities` are exact, if that is not known. All ranks must call it.

        Args:
            encoder: The run's encoder, if one is open.
            samples: A few of the user's samples, which are the same on every rank.
        """

    # Forward and backward passes

    @abstractmethod
    def run_packs(
        self,
        packs: Sequence[Pack],
        loaded: Iterator[Pack],
        finish: Callable[[Pack, ModelOutput], Tensor],
        *,
        backward: bool = False,
        caches: Sequence[Prefill] | None = None,
        loss: PackLoss = cross_entropy,
        balance: LoadBalance | None = None,
    ) -> None:
        """Runs micro-batches through the model. Every rank must call this together.

        Args:
            packs: This replica's micro-batches, without pixels.
            loaded: The same packs with their pixels. Only the first pipeline stage reads them.
            finish: Called with each pack's output on the last stage, dummy packs included.
                It returns the tensor to differentiate.
            backward: Whether to accumulate gradients.
            caches: To prefill prompts, where each pack writes to `kv_cache`. The outputs are then
                logits, and `loss` is not called. A pack may also continue answers that are in the
                cache: see `Prefill.past`.
            loss: Computes each pack's output.
            balance: Collects the experts' load, from `load_balance`.
        """

    @contextmanager
    def running(self, backward: bool) -> Iterator[None]:
        """Sets up autograd for some passes through the model, during which no weight changes."""
        # A collection would find only live autograd graphs here, and would stall every rank.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            # A caller may be in inference mode, whose tensors would need separate compiled graphs.
            with torch.inference_mode(False), torch.set_grad_enabled(backward):
                yield
        finally:
            if was_collecting:
                gc.enable()

    def load_balance(self, tokens: float, backward: bool) -> LoadBalance | None:
        """Returns a collector of the experts' load over a step of `tokens`, if it has experts."""
        return None

    @abstractmethod
    def recompute_fully(self) -> None:
        """Turns on gradient checkpointing for every layer, whatever the config says."""

    @property
    def is_last_stage(self) -> bool:
        """Whether this rank computes the loss."""
        return self.groups.pipeline.rank() == self.groups.pipeline.size() - 1

    def from_last_stage(self, values: Tensor) -> Tensor:
        """Broadcasts `values` from the last pipeline stage to the others, in place."""
        group = self.groups.pipeline
        if group.size() > 1:
            dist.broadcast(values, group=group, group_src=group.size() - 1)
        return values

    # Generation

    @property
    @abstractmethod
    def kv_cache(self) -> KVCache:
        """The keys and values of the answers in progress."""

    @abstractmethod
    def start_generation(self) -> None:
        """Prepares to decode with the current weights."""

    @abstractmethod
    def decode_step(self, inputs: Ints, choose: Callable[[Tensor], Tensor]) -> Tensor:
        """Feeds one more token of each answer, and returns the next tokens on every stage.

        Args:
            inputs: `[fields, answers]`, from `Slots.step_inputs`: each answer's newest token, its
                position, and its place in the cache.
            choose: Maps `[answers, vocabulary]` logits to `[answers]` tokens.
        """

    @abstractmethod
    def finish_generation(self) -> None:
        """Keeps serving other ranks that need this one's weights, until all have finished."""

    # The cache of vision features

    @abstractmethod
    def use_feature_cache(self, recurring: NDArray[np.bool_] | None = None) -> None:
        """Caches vision features where that is exact, for the `recurring` samples or for all."""

    @property
    @abstractmethod
    def feature_cache(self) -> Any:
        """The `FeatureCache` in use on this rank, or None."""

    @abstractmethod
    def drop_feature_cache(self) -> None:
        """Stops using the cache, whose entries are named after the weights that computed them."""

    def flush_features(self) -> None:
        """Writes the features that are still only in memory."""
        if cache := self.feature_cache:
            cache.flush()

    # Weights

    @property
    @abstractmethod
    def layers(self) -> list[nn.Module]:
        """The layers on this rank. Each waits for its own weights' all-gather before it runs."""

    @property
    @abstractmethod
    def embedding_stage(self) -> int:
        """The pipeline stage that holds the token embedding."""

    @property
    @abstractmethod
    def vocab_size(self) -> int:
        """The number of logits."""

    @abstractmethod
    def current_buffers(self) -> Iterator[ShardedParameter]:
        """Yields the persistent buffers. A module may have assigned new tensors to them."""

    @abstractmethod
    def set_frozen_adapters(self, rank: Callable[[str], int | None]) -> set[str]:
        """Gives linear layers a frozen LoRA adapter of zeros, to load an earlier run's into.

        Args:
            rank: Maps a layer's name to its adapter's rank: 0 for none, or None for no change.

        Returns:
            The names of the layers that got an adapter.
        """

    def shards(self, weights: Iterable[ShardedParameter] | None = None) -> list[Shard]:
        """Returns the checkpoint shards of `weights`, or by default of all this rank's weights.

        The shards of a quantized weight hold a dequantized copy.
        """
        self.await_weights()
        return [
            shard
            for sharded in (self.sharded_parameters if weights is None else weights)
            for shard in sharded.shards(
                dequantized_values(sharded.parameter), replica=self.replica(sharded)
            )
        ]

    def replica(self, sharded: ShardedParameter, sharded_by_data: bool = False) -> int:
        """Numbers this rank among those that hold the same shard. Only number 0 saves it.

        Args:
            sharded: The parameter.
            sharded_by_data: Whether data-parallel ranks split it, as they do optimizer state.
        """
        groups = self.groups
        if sharded.expert_parallel:
            return 0 if sharded_by_data else groups.expert_data.rank()
        data = 0 if sharded_by_data else groups.data_and_context.rank()
        tensor = 0 if sharded.tensor_parallel else groups.tensor.rank()
        return (data * groups.tensor.size() + tensor) * 2 + sharded.parameter.__dict__["shared"]
