"""Runs micro-batches through megatron-core's pipeline schedules."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func, p2p_communication
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from nemo_vlm.device.backend import current_device
from nemo_vlm.parallel.groups import ALONE, Groups


class _Communicator(p2p_communication.P2PCommunicator):
    """Exchanges shapes in the order of the tensors that they describe.

    On two stages the next rank is also the previous one, and the stock order hands a forward
    tensor's shape to a backward tensor.
    """

    def _communicate_shapes(
        self, to_next: Tensor | None, to_prev: Tensor | None, recv_prev: bool, recv_next: bool
    ) -> tuple[list[int], list[int]]:
        def shape(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else torch.tensor(tensor.shape, device=tensor.device)

        from_prev, from_next = torch.zeros(2, 3, dtype=torch.int64, device=current_device())
        requests = p2p_communication._p2p_ops(
            tensor_send_prev=(sent_back := shape(to_prev)),
            tensor_recv_prev=from_prev if recv_prev else None,
            tensor_send_next=(sent_on := shape(to_next)),
            tensor_recv_next=from_next if recv_next else None,
            group=self.pp_group,
            prev_pipeline_rank=self.prev_rank,
            next_pipeline_rank=self.next_rank,
        )
        for request in requests.values():
            request.wait()
        del sent_back, sent_on  # alive until they were sent
        return from_prev.tolist(), from_next.tolist()


def run_schedule(
    chunks: Sequence[nn.Module],
    batches: Sequence[Iterator[Any]],
    count: int,
    forward: Callable[[nn.Module, Any], Tensor],
    groups: Groups,
    forward_only: bool,
) -> None:
    """Passes `count` micro-batches through each of this rank's chunks, each from its own iterator.

    The last chunk's output is the loss to differentiate, as it stands.
    """

    def forward_step(batch: Iterator[Any], chunk: nn.Module) -> tuple[Tensor, Callable[..., Any]]:
        return forward(chunk, next(batch)), lambda loss: (loss, 0, None)

    collection = ProcessGroupCollection(
        tp=groups.tensor,
        cp=groups.context,
        pp=groups.pipeline,
        dp_cp=groups.data_and_context,
        # megatron-core looks for tied embeddings on the first stage; ours may be on any.
        embd=ALONE,
        pos_embd=ALONE,
    )
    pipelined = groups.pipeline.size() > 1
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=list(batches) if len(chunks) > 1 else batches[0],
        model=list(chunks),
        num_microbatches=count,
        seq_length=1,  # unused: shapes travel with the tensors
        micro_batch_size=1,
        forward_only=forward_only,
        p2p_communicator=_Communicator(groups.pipeline, chunks[0].config) if pipelined else None,
        pg_collection=collection,
    )
