"""Defines Gated DeltaNet: a short convolution, the gated delta rule, and a gated norm."""

import weakref
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_vlm.data.batching.pack import Boundaries
from nemo_vlm.nn.attention.module import AttentionMetadata
from nemo_vlm.nn.decode_step import DecodeStep
from nemo_vlm.nn.gated_delta_net.delta_rule import Tokens, can_fuse, chunked_rule, fused_rule
from nemo_vlm.nn.gated_delta_net.segments import plan_segments
from nemo_vlm.nn.gated_delta_net.spec import GatedDeltaNetSpec
from nemo_vlm.nn.kv_cache import Prefill
from nemo_vlm.nn.linear import ColumnLinear, RowLinear
from nemo_vlm.nn.norms import rms_norm
from nemo_vlm.nn.opaque import make_handle, opaque
from nemo_vlm.nn.recompute import selectively_recomputed
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel import ulysses
from nemo_vlm.parallel.mappings import to_device
from nemo_vlm.parallel.sharding import ShardedParameter


class GatedDeltaNet(nn.Module):
    """A linear-attention token mixer. Tensor and context parallelism both shard it by key head."""

    def __init__(self, spec: GatedDeltaNetSpec, setup: ModelSetup) -> None:
        super().__init__()
        stack, group = spec.stack, setup.groups.tensor
        self.spec, self.groups, self.handle = spec, setup.groups, make_handle(weakref.ref(self))
        self.heads, hidden = spec.num_key_heads // group.size(), stack.hidden_size

        def parameter(values: Tensor) -> nn.Parameter:
            """Returns this tensor-parallel rank's shard of `values` as a parameter."""
            return nn.Parameter(values.chunk(group.size())[group.rank()].to(setup.dtype, copy=True))

        self.inputs = ColumnLinear(hidden, spec.projections, False, stack.init_method_std, setup)
        self.conv = parameter(torch.zeros(sum(spec.convolutions.values()), 1, spec.conv_kernel_dim))
        self.A_log = parameter(torch.empty(spec.num_value_heads).uniform_(0.01, 16).log())
        # Initialize the time steps as in the paper. With transformers' bias of 1, a new layer would
        # forget its state within one token.
        steps = 10 ** torch.empty(spec.num_value_heads).uniform_(-3, -1)
        self.dt_bias = parameter(steps.expm1().log())
        self.norm = nn.Parameter(torch.ones(spec.value_head_dim, **setup.factory))
        values = spec.projections["in_v"]
        self.out = RowLinear("out", values, hidden, False, stack.output_std, setup)
        sizes = spec.key_head_dim, spec.value_head_dim
        self.fuses = can_fuse(*sizes, setup.dtype, setup.device)

    def forward(self, rows: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Maps `[rows, width]` to the same shape."""
        # The weights are passed as inputs, so that DDP sees each gradient arrive only once under
        # recompute. All heads share the norm's weight.
        weights = (
            self.conv,
            self.A_log,
            self.dt_bias,
            self.inputs.region.with_grad_all_reduce(self.norm),
        )
        core, columns = partial(self._core, metadata), self.inputs(rows)
        return self.out(selectively_recomputed(self.spec.stack, core, columns, *weights))

    def _core(
        self,
        metadata: AttentionMetadata,
        columns: Tensor,
        conv: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        norm: Tensor,
    ) -> Tensor:
        """Computes everything between the projections, which selective recompute runs twice."""
        widths = self.inputs.widths
        qkv, gate, rate, decay = columns.split([sum(widths[:3]), *widths[3:]], dim=1)
        rate, log_decay = rate.sigmoid(), -a_log.float().exp() * F.softplus(decay.float() + dt_bias)
        output = self._mix_over_ranks(metadata, qkv, conv, log_decay, rate)
        return rms_norm(output, norm, self.spec.stack.layernorm_epsilon).flatten(1) * F.silu(gate)

    @opaque(lambda self, *inputs: (*inputs[-1].shape, self.spec.value_head_dim))
    def _mix_over_ranks(
        self,
        metadata: AttentionMetadata,
        qkv: Tensor,
        conv: Tensor,
        log_decay: Tensor,
        rate: Tensor,
    ) -> Tensor:
        """Runs `_mix`, with the Ulysses all-to-all before and after under context parallelism."""
        widths, context = self.inputs.widths, self.groups.context
        if context.size() == 1:
            return self._mix(metadata, qkv, conv, log_decay, rate)
        *parts, log_decay, rate = map(
            self._scatter_heads, (*qkv.split(widths[:3], 1), log_decay, rate)
        )
        conv = torch.cat([self._local_conv_channels(part) for part in conv.split(widths[:3])])
        output = self._mix(metadata, torch.cat(parts, dim=1), conv, log_decay, rate)
        return ulysses.gather_heads(output, widths[-1], context)

    def _scatter_heads(self, columns: Tensor) -> Tensor:
        """Exchanges this rank's rows of all heads for all rows of this rank's heads."""
        by_head = columns.unflatten(1, (self.heads, -1))
        return ulysses.scatter(by_head, self.groups.context).flatten(1)

    def _local_conv_channels(self, conv: Tensor) -> Tensor:
        """Returns the convolution weights of this context-parallel rank's heads."""
        group = self.groups.context
        padding = -self.heads % group.size() * len(conv) // self.heads
        return F.pad(conv, (0, 0, 0, 0, 0, padding)).chunk(group.size())[group.rank()]

    def _mix(
        self,
        metadata: AttentionMetadata,
        qkv: Tensor,
        conv: Tensor,
        log_decay: Tensor,
        rate: Tensor,
    ) -> Tensor:
        """Applies the convolution and delta rule. Returns `[rows, value heads, value size]`."""
        rows = int(metadata.boundaries.cu_seqlens_q[-1])
        if padding := len(qkv) - rows:
            qkv, log_decay, rate = qkv[:rows], log_decay[:rows], rate[:rows]
        if isinstance(step := metadata.cache, DecodeStep):
            window = step.extend_window((self, "window"), qkv)
            convolved = (window.float() * conv[:, 0].T).sum(dim=1).to(qkv.dtype)
            output = step.delta_rule((self, "state"), self._tokens(convolved, log_decay, rate))
        else:
            output = self._mix_pack(metadata.boundaries, step, qkv, conv, log_decay, rate)
        return F.pad(output, (0, 0, 0, 0, 0, padding)) if padding else output

    def _mix_pack(
        self,
        boundaries: Boundaries,
        prefill: Prefill | None,
        qkv: Tensor,
        conv: Tensor,
        log_decay: Tensor,
        rate: Tensor,
    ) -> Tensor:
        """Processes whole sequences. With `prefill`, it also caches each prompt's final state."""
        windows, states = (
            prefill.past_states((self, name)) if prefill else None for name in ("window", "state")
        )
        history, has_past = self.spec.conv_kernel_dim - 1, windows is not None
        segments = plan_segments(boundaries, history, qkv.device, has_past)
        qkv = F.pad(qkv, (0, 0, 0, 1)) if windows is None else torch.cat([qkv, *windows])
        convolved = _convolve(qkv.index_select(0, segments.windows), conv)
        tokens = self._tokens(convolved.index_select(0, segments.convolved), log_decay, rate)
        if self.fuses and not prefill:
            return fused_rule(tokens, boundaries)
        output, finals = chunked_rule(tokens, segments, bool(prefill), states)
        if prefill:
            last = [segments.by_end[row] for row in prefill.prompt_ends.tolist()]
            tails = segments.tails[to_device(np.array(last), qkv.device)]
            prefill.save_states((self, "window"), qkv[tails])
            prefill.save_states((self, "state"), torch.stack([finals[item] for item in last]))
        return output

    def _tokens(self, convolved: Tensor, log_decay: Tensor, rate: Tensor) -> Tokens:
        """Applies SiLU, and splits the convolution's output into query, key and value heads."""
        values = rate.shape[1] * self.spec.value_head_dim
        keys = (convolved.shape[1] - values) // 2
        query, key, value = F.silu(convolved).split([keys, keys, values], dim=1)
        query, key = (item.unflatten(1, (-1, self.spec.key_head_dim)) for item in (query, key))
        return Tokens(query, key, value.unflatten(1, (rate.shape[1], -1)), log_decay, rate)

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        spec, split = self.spec, partial(ShardedParameter.split, dim=0, group=self.groups.tensor)
        lengths = {f"{path}.{name}.weight": width for name, width in spec.convolutions.items()}
        yield split(self.conv, lengths, std=(3 * spec.conv_kernel_dim) ** -0.5)
        yield split(self.A_log, {f"{path}.A_log": spec.num_value_heads})
        yield split(self.dt_bias, {f"{path}.dt_bias": spec.num_value_heads})
        yield ShardedParameter.replicated(f"{path}.norm.weight", self.norm)


def _convolve(rows: Tensor, weight: Tensor) -> Tensor:
    """Applies a depthwise convolution to `[rows, channels]`, viewed as a channels-last image."""
    image = rows[None, :, None].permute(0, 3, 1, 2)
    return F.conv2d(image, weight[..., None], groups=len(weight)).permute(0, 2, 3, 1).flatten(0, 2)
