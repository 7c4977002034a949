"""Defines Gated DeltaNet: a short convolution, the gated delta rule, and a gated norm."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_vlm.config.gated_delta_net import GatedDeltaNetSpec
from nemo_vlm.nn.attention import AttentionMetadata
from nemo_vlm.nn.compiled import maybe_compile
from nemo_vlm.nn.delta_rule import Tokens, can_fuse, chunked_rule, fused_rule
from nemo_vlm.nn.linear import ColumnLinear, RowLinear
from nemo_vlm.nn.norms import rms_norm
from nemo_vlm.nn.segments import plan_segments
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel import ulysses
from nemo_vlm.parallel.sharding import ShardedParameter


class GatedDeltaNet(nn.Module):
    """Tensor- and context-parallel ranks both split it by key head."""

    def __init__(self, spec: GatedDeltaNetSpec, setup: ModelSetup) -> None:
        super().__init__()
        stack, group = spec.stack, setup.groups.tensor
        self.spec, self.groups, self.compiles = spec, setup.groups, setup.compiles
        self.heads, hidden = spec.num_key_heads // group.size(), stack.hidden_size

        def parameter(values: Tensor) -> nn.Parameter:
            return nn.Parameter(values.chunk(group.size())[group.rank()].to(setup.dtype, copy=True))

        self.inputs = ColumnLinear(hidden, spec.projections, False, stack.init_method_std, setup)
        self.conv = parameter(torch.zeros(sum(spec.convolutions.values()), 1, spec.conv_kernel_dim))
        self.A_log = parameter(torch.empty(spec.num_value_heads).uniform_(0.01, 16).log())
        # The paper's time steps. With transformers' bias of 1 a new layer forgets within a token.
        steps = 10 ** torch.empty(spec.num_value_heads).uniform_(-3, -1)
        self.dt_bias = parameter(steps.expm1().log())
        self.norm = nn.Parameter(torch.ones(spec.value_head_dim, **setup.factory))
        values = spec.projections["in_v"]
        self.out = RowLinear("out", values, hidden, False, stack.output_std, setup)
        sizes = spec.key_head_dim, spec.value_head_dim
        self.fuses = can_fuse(*sizes, setup.dtype, setup.device)

    def forward(self, rows: Tensor, metadata: AttentionMetadata) -> Tensor:
        columns, core = self.inputs(rows), partial(self._core, metadata)
        if self.spec.stack.recompute_granularity == "selective" and columns.requires_grad:
            # The weights stay outside, where DDP sees their gradients arrive once.
            return self.out(tensor_parallel.checkpoint(core, False, columns, *self._weights()))
        return self.out(core(columns, *self._weights()))

    def _weights(self) -> tuple[Tensor, ...]:
        """Returns `_core`'s weights. All heads share the norm's, so ranks sum its gradient."""
        norm: Tensor = self.norm
        if self.groups.tensor.size() > 1 and not self.groups.sequence_parallel:
            norm = tensor_parallel.copy_to_tensor_model_parallel_region(norm, self.groups.tensor)
        return self.conv, self.A_log, self.dt_bias, norm

    def _core(
        self,
        metadata: AttentionMetadata,
        columns: Tensor,
        conv: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        norm: Tensor,
    ) -> Tensor:
        widths, context = self.inputs.widths, self.groups.context
        mixed, gate, rate, decay = columns.split([sum(widths[:3]), *widths[3:]], dim=1)
        rate, log_decay = rate.sigmoid(), -a_log.float().exp() * F.softplus(decay.float() + dt_bias)
        if context.size() == 1:
            output = self._mix(metadata, mixed, conv, log_decay, rate)
        else:
            *parts, log_decay, rate = map(
                self._traded, (*mixed.split(widths[:3], 1), log_decay, rate)
            )
            conv = torch.cat([self._own_channels(part) for part in conv.split(widths[:3])])
            output = self._mix(metadata, torch.cat(parts, dim=1), conv, log_decay, rate)
            output = ulysses.gather_heads(output, widths[-1], context)
        epsilon = self.spec.stack.layernorm_epsilon
        return maybe_compile(_gated_norm, self.compiles)(output, gate, (norm,), epsilon)

    def _traded(self, columns: Tensor) -> Tensor:
        """Trades this context-parallel rank's rows of all heads for all rows of its own heads."""
        by_head = columns.unflatten(1, (self.heads, -1))
        return ulysses.scatter(by_head, self.groups.context).flatten(1)

    def _own_channels(self, conv: Tensor) -> Tensor:
        group = self.groups.context
        padding = -self.heads % group.size() * len(conv) // self.heads
        return F.pad(conv, (0, 0, 0, 0, 0, padding)).chunk(group.size())[group.rank()]

    def _mix(
        self,
        metadata: AttentionMetadata,
        mixed: Tensor,
        conv: Tensor,
        log_decay: Tensor,
        rate: Tensor,
    ) -> Tensor:
        """Takes all rows of some heads, and returns `[rows, value heads, value size]`."""
        spec, boundaries, cache = self.spec, metadata.boundaries, metadata.cache
        segments = plan_segments(boundaries, spec.conv_kernel_dim - 1, mixed.device)
        rows, padding = len(segments.places), len(mixed) - len(segments.places)
        if padding:
            mixed, log_decay, rate = mixed[:rows], log_decay[:rows], rate[:rows]
        states, earlier = None, mixed.new_zeros(1, mixed.shape[1])
        if cache and segments.resumed:
            states, earlier = map(
                torch.stack, zip(*cache.resume(self, segments.resumed), strict=True)
            )
        mixed = torch.cat([mixed, earlier.view(-1, mixed.shape[1])])
        convolved = _convolve(mixed.index_select(0, segments.windows), conv)
        convolved = F.silu(convolved.index_select(0, segments.convolved))
        values = rate.shape[1] * spec.value_head_dim
        keys = (mixed.shape[1] - values) // 2
        query, key, value = convolved.split([keys, keys, values], dim=1)
        query, key = (each.unflatten(1, (-1, spec.key_head_dim)) for each in (query, key))
        tokens = Tokens(query, key, value.unflatten(1, (rate.shape[1], -1)), log_decay, rate)
        if self.fuses and not cache:
            output = fused_rule(tokens, boundaries)
        else:
            output, finals = chunked_rule(tokens, segments, states, keeps=bool(cache))
        if cache:
            kept = zip(finals, mixed[segments.tails], strict=True)
            cache.suspend(self, dict(zip(segments.ends, kept, strict=True)), bool(segments.resumed))
        return F.pad(output, (0, 0, 0, 0, 0, padding)) if padding else output

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        spec, split = self.spec, partial(ShardedParameter.split, dim=0, group=self.groups.tensor)
        lengths = {f"{path}.{name}.weight": width for name, width in spec.convolutions.items()}
        yield split(self.conv, lengths, std=(3 * spec.conv_kernel_dim) ** -0.5)
        yield split(self.A_log, {f"{path}.A_log": spec.num_value_heads})
        yield split(self.dt_bias, {f"{path}.dt_bias": spec.num_value_heads})
        yield ShardedParameter.replicated(f"{path}.norm.weight", self.norm)


def _convolve(rows: Tensor, weight: Tensor) -> Tensor:
    """Convolves each column of `[rows, channels]`, as an image whose channels come last."""
    image = rows[None, :, None].permute(0, 3, 1, 2)
    return F.conv2d(image, weight[..., None], groups=len(weight)).permute(0, 2, 3, 1).flatten(0, 2)


def _gated_norm(output: Tensor, gate: Tensor, weight: tuple[Tensor], epsilon: float) -> Tensor:
    """The weight is in a tuple, as a compiled region takes each tensor's first axis for rows."""
    return rms_norm(output, *weight, epsilon).flatten(1) * F.silu(gate)
